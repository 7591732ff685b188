"""Named sets, against a local stand-in server. Nothing is really downloaded."""

import gzip
import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from huggingface_hub import constants

from flwr_faaa.data import DataOptions, downloads, load_federation
from flwr_faaa.errors import InputError

NAME = "demo_human_or_worm"
PINNED = "/datasets/genomic-benchmarks/genomic-benchmarks/resolve/" + downloads.REVISION


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append(self.path)
        content = self.server.files.get(self.path, b"")
        self.send_response(200 if content else 404)
        self.send_header("X-Repo-Commit", downloads.REVISION)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.server.files.get(self.path, b""))

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch, make_sequences):
    server = HTTPServer(("127.0.0.1", 0), Hub)
    server.requests, server.files = [], {}
    for split, count in (("train", 60), ("test", 20)):
        lines = [f"x{n},{n},{s},{n % 2}\n" for n, s in enumerate(make_sequences(count, seed=count))]
        content = gzip.compress("".join(["id,row_index,seq,label\n", *lines]).encode())
        server.files[f"{PINNED}/v1/{NAME}/{NAME}_{split}.csv.gz"] = content
    checksums = tuple(hashlib.sha256(content).hexdigest() for content in server.files.values())
    monkeypatch.setitem(downloads.GENOMIC_CHECKSUMS, NAME, checksums)

    endpoint = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    assert template.startswith(endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", constants.DEFAULT_ETAG_TIMEOUT)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_set_is_downloaded_once_and_used_whole(hub):
    federation = load_federation(DataOptions(data=NAME))
    assert [len(shard.train) for shard in federation.shards] == [12] * 5
    assert len(federation.test) == 20
    assert set(hub.requests) == set(hub.files)
    hub.requests.clear()
    assert load_federation(DataOptions(data="demo-human-or-worm", seed=1)).test is federation.test
    assert not hub.requests


def test_corrupt_download_is_not_cached_and_retry_succeeds(hub, tmp_path):
    published_files = hub.files
    hub.files = dict.fromkeys(hub.files, gzip.compress(b"seq,label\nACGT,0\n"))
    with pytest.raises(InputError, match="not the published file"):
        load_federation(DataOptions(data=NAME))
    assert not [path for path in (tmp_path / "flwr-faaa").rglob("*") if path.is_file()]
    hub.files = published_files
    assert len(load_federation(DataOptions(data=NAME)).test) == 20


def test_corrupt_cached_file_is_downloaded_again(hub, write_file):
    for url in hub.files:
        write_file("<html>Sign in</html>", "flwr-faaa" + url.removeprefix(PINNED))
    assert len(load_federation(DataOptions(data=NAME)).test) == 20


@pytest.mark.parametrize("name", ["mnist", "fashion-mnist"])
def test_idx_set_is_verified_by_decompressed_content(hub, monkeypatch, encode_idx, name):
    rng, key = np.random.default_rng(0), name.replace("-", "_")
    arrays = [rng.integers(256, size=(40, 28, 28)), np.arange(40) % 2]
    contents = list(map(encode_idx, [*arrays, arrays[0][:10], arrays[1][:10]]))
    checksums = [hashlib.sha256(content).hexdigest() for content in contents]
    monkeypatch.setitem(downloads.IDX_CHECKSUMS, key, checksums)
    monkeypatch.setitem(downloads.IDX_URLS, key, f"http://127.0.0.1:{hub.server_port}")
    paths = [f"/{file_name}" for file_name in downloads.IDX_FILE_NAMES]

    for response, reason in ((b"", "HTTPStatusError"), (b"<html>", "not the published file")):
        hub.files = dict.fromkeys(paths, response)
        with pytest.raises(InputError, match=reason):
            load_federation(DataOptions(data=name))
    hub.files = dict(zip(paths, map(gzip.compress, contents), strict=True))
    test = load_federation(DataOptions(data=name)).test
    assert (len(test), test.feature_shape) == (10, (16, 16))
    hub.requests.clear()
    load_federation(DataOptions(data=name, seed=1))
    assert not hub.requests


def test_offline_error_lists_urls_and_paths(hub, monkeypatch, write_file):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="Without a network") as raised:
        load_federation(DataOptions(data=NAME))
    for url, content in hub.files.items():
        path = write_file(content, "flwr-faaa" + url.removeprefix(PINNED))
        assert f"{url} as {path}" in str(raised.value)
    assert len(load_federation(DataOptions(data=NAME)).test) == 20
    assert not hub.requests
