"""Named data sets that are downloaded once, verified and cached."""

import gzip
import hashlib
import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

from flwr_faaa.errors import InputError

# Genomic Benchmarks (Grešová et al. 2023, CC BY 4.0), on the Hugging Face Hub.
REPOSITORY = "genomic-benchmarks/genomic-benchmarks"
REVISION = "b34495fb23f26518c74eec4af66295c63331f3f1"

# SHA-256 of each training and test file, from the publisher's metadata.
GENOMIC_CHECKSUMS = {
    "demo_coding_vs_intergenomic_seqs": (
        "e6faefb84b9e7e5f793862a449c21a65c4c2d12bd406634e6002958b8129a6dd",
        "214480f6e9e1d82cc3a6794cb14d1cb8ba3e6406e2e73b3dcb399f2b7663c903",
    ),
    "demo_human_or_worm": (
        "c0370831eb537f37056ad3c89d87386a33cbd70cd87ffaf766f09cbc0b4c8aae",
        "d6faaf9172322d70dc54dd2eb61f40daeb5bab1dc43de297ee6b1ddaf4272a87",
    ),
    "drosophila_enhancers_stark": (
        "086d8c6d62d3ca7b81dcc69c6dd1a7780d19fcd8c79f67c70ef395064bcb6482",
        "ab9695cc2039270f4e978a4f18d349eb4a5cbfb3de5483c64b63b9b9272d82eb",
    ),
    "human_enhancers_cohn": (
        "3d119e13b3d54ed4ea57b104e44c9321d412db58c43e2485a9c80f4e7b96c52a",
        "70d23184d72891ae2353d8cb09d45dc0c0bc241ceb490561b0ca0462c01ad946",
    ),
    "human_enhancers_ensembl": (
        "f76698e68b51518c2fb73befedabe82e7c6210a2f330040d267588fb0f55eaaf",
        "4d32b32478fdbd60311e7f26aaf50ea1b223781cae0a9e0f8f029c3bebf39689",
    ),
    "human_nontata_promoters": (
        "b4183948118723573fd438452e3f813e386e73aecad5f48352c109f04be2ab52",
        "fdcaa3931d715f491083170f1756a4c93dec28b57e12ed45f8fd3b133575f325",
    ),
    "human_ocr_ensembl": (
        "25f45e2f61f9d64effcf7241c2ac597580ca25c371293c9b72fd4fb299f98d9d",
        "e571df6c21012350f115ef74e07c8ce2b241a89306e405e6bdbc7ecd757a86f5",
    ),
}

# MNIST (LeCun, Cortes and Burges) and Fashion-MNIST (Zalando, MIT license).
IDX_FILE_NAMES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)
IDX_URLS = {
    "mnist": "https://ossci-datasets.s3.amazonaws.com/mnist",
    "fashion_mnist": "https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion",
}
# SHA-256 of the decompressed files, since mirrors compress them differently.
IDX_CHECKSUMS = {
    "mnist": (
        "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
        "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
        "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
        "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
    ),
    "fashion_mnist": (
        "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
        "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
        "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
        "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
    ),
}
_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class _RemoteFile:
    path: Path
    checksum: str
    is_checksum_of_content: bool
    get_url: Callable[[], str]
    download: Callable[[Path], Path]
    """Saves the file in a directory, and returns its path."""

    def is_valid(self, path: Path) -> bool:
        if not path.is_file():
            return False
        status = path.stat()
        signature = status.st_ctime_ns, status.st_size
        return _compute_checksum(path, self.is_checksum_of_content, signature) == self.checksum


def list_dataset_names() -> list[str]:
    """The names that `fetch_dataset` takes."""
    return [*(name.replace("_", "-") for name in IDX_URLS), *GENOMIC_CHECKSUMS]


def get_cache_directory() -> Path:
    from platformdirs import user_cache_path

    # platformdirs honors XDG_CACHE_HOME on some platforms only.
    parent = os.environ.get("XDG_CACHE_HOME")
    return Path(parent, "flwr-faaa") if parent else user_cache_path("flwr-faaa", appauthor=False)


def fetch_dataset(name: str) -> list[Path] | None:
    """The files of the data set `name`, downloaded unless valid copies are cached.

    Returns:
        The training and the test file (for IDX, of the images), or None for an unknown name.
    """
    key = name.replace("-", "_")
    if key in IDX_URLS:
        files = _list_idx_files(key)
    elif key in GENOMIC_CHECKSUMS:
        files = _list_genomic_files(key)
    else:
        return None
    missing = [file for file in files if not file.is_valid(file.path)]
    for index, file in enumerate(missing):
        try:
            _download_file(file)
        except Exception as error:  # the libraries pass on the errors of their HTTP clients
            reason = error if isinstance(error, InputError | OSError) else type(error).__name__
            steps = [f"save {other.get_url()} as {other.path}" for other in missing[index:]]
            raise InputError(
                f"Could not download {file.path.name} ({reason}). Try again. "
                f"Without a network, {' and '.join(steps)}."
            ) from error
    return [file.path for file in files if "labels" not in file.path.name]


def _download_file(file: _RemoteFile) -> None:
    """Only a verified file enters the cache, so a failed download never blocks the next."""
    file.path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".download-", dir=file.path.parent) as directory:
        downloaded = file.download(Path(directory))
        if not file.is_valid(downloaded):
            raise InputError(f"it is not the published file, whose SHA-256 is {file.checksum}")
        downloaded.replace(file.path)


def _list_genomic_files(name: str) -> list[_RemoteFile]:
    def get_url(file_name: str) -> str:
        from huggingface_hub import hf_hub_url

        return hf_hub_url(REPOSITORY, file_name, repo_type="dataset", revision=REVISION)

    def download(file_name: str, directory: Path) -> Path:
        from huggingface_hub import hf_hub_download

        return Path(
            hf_hub_download(
                REPOSITORY,
                file_name,
                repo_type="dataset",
                revision=REVISION,
                local_dir=directory,
                token=False,
            )
        )

    file_names = [f"v1/{name}/{name}_{split}.csv.gz" for split in ("train", "test")]
    return [
        _RemoteFile(
            get_cache_directory() / file_name,
            checksum,
            is_checksum_of_content=False,
            get_url=partial(get_url, file_name),
            download=partial(download, file_name),
        )
        for file_name, checksum in zip(file_names, GENOMIC_CHECKSUMS[name], strict=True)
    ]


def _list_idx_files(name: str) -> list[_RemoteFile]:
    def get_url(file_name: str) -> str:
        return f"{IDX_URLS[name]}/{file_name}"

    def download(file_name: str, directory: Path) -> Path:
        import httpx

        response = httpx.get(get_url(file_name), follow_redirects=True, timeout=_TIMEOUT_SECONDS)
        (directory / file_name).write_bytes(response.raise_for_status().content)
        return directory / file_name

    return [
        _RemoteFile(
            get_cache_directory() / name.replace("_", "-") / file_name,
            checksum,
            is_checksum_of_content=True,
            get_url=partial(get_url, file_name),
            download=partial(download, file_name),
        )
        for file_name, checksum in zip(IDX_FILE_NAMES, IDX_CHECKSUMS[name], strict=True)
    ]


@lru_cache(maxsize=32)
def _compute_checksum(path: Path, is_compressed: bool, signature: tuple[int, int]) -> str | None:
    try:
        with gzip.open(path) if is_compressed else path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except (gzip.BadGzipFile, EOFError, zlib.error):
        return None
