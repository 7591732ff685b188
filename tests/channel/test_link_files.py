"""Presets, link files and recorded telemetry."""

import numpy as np
import pytest
from pytest import approx

from flwr_faaa.channel import Uplink
from flwr_faaa.channel.links import DepolarizingLink, FiberLink
from flwr_faaa.channel.topology import load_topology
from flwr_faaa.errors import InputError

VALID_LINK = "[[link]]\ndepolarizing = 0.02\ncopies = 2048\n"
HEADER = "round,client,fidelity,latency,instability\n"
TELEMETRY = HEADER + "1,2,0.95,0.5,1e-4\n1,10,0.8,0.25,0.002\n2,2,0.9,1.5,0\n2,10,,,\n"


@pytest.fixture
def write_file(tmp_path):
    def write_file(name, text):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return write_file


@pytest.mark.parametrize(
    ("preset", "depolarizing", "copies", "drift"),
    [
        ("low", [0.01, 0.015, 0.02, 0.025, 0.03], [1024] * 5, [0] * 5),
        ("medium", [0.03, 0.045, 0.06, 0.075, 0.09], [1024] * 5, [0] * 5),
        ("high", [0.06, 0.09, 0.12, 0.15, 0.18], [1024] * 5, [0] * 5),
        ("metro", [0.02, 0.02, 0.06, 0.12, 0.12], [4096, 2048, 512, 64, 16], [1, 1, 3, 10, 20]),
        ("two-bad", [0.02] * 3 + [0.5] * 2, [2048] * 3 + [16] * 2, [1, 1, 1, 50, 50]),
        ("mostly-bad", [0.02] + [0.4] * 4, [2048] + [16] * 4, [1] + [40] * 4),
        ("slow-clean", [0.02] * 5, [2048] * 5, [1] * 5),
    ],
)
def test_presets_have_the_documented_values(preset, depolarizing, copies, drift):
    links = [load_topology(preset).get_link(client, 1) for client in range(5)]
    assert [link.depolarizing for link in links] == approx(depolarizing)
    assert [link.copies for link in links] == copies
    assert [100 * link.drift for link in links] == approx(drift)
    slowdown = [1, 1, 1, 100, 100] if preset == "slow-clean" else [1] * 5
    assert [link.latency * link.copies for link in links] == approx(slowdown)


def test_links_of_both_kinds_repeat_over_the_clients(write_file):
    text = VALID_LINK + "[[link]]\nlength-km = 25\ndetector_efficiency = 0.8\ncopies = 64\n"
    topology = load_topology(write_file("links.toml", "\ufeff" + text.replace("\n", "\r\n")))
    assert [topology.get_link(client, 7) for client in range(4)] == 2 * [
        DepolarizingLink(depolarizing=0.02, copies=2048),
        FiberLink(length_km=25, detector_efficiency=0.8, copies=64),
    ]


def test_edited_file_is_read_again(write_file):
    load_topology(write_file("links.toml", VALID_LINK))
    assert (
        load_topology(write_file("links.toml", VALID_LINK.replace("2048", "16")))
        .get_link(0, 1)
        .copies
        == 16
    )


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("depolarizing = 1.5\ncopies = 8", "depolarizing = 1.5"),
        ("depolarizing = nan\ncopies = 8", "depolarizing = nan"),
        ("depolarizing = 0.1\ncopies = 0", "copies = 0"),
        ("depolarizing = 0.1\ncopies = 8.5", "copies = 8.5"),
        ("depolarizing = 0.1", "copies is missing"),
        ("depolarizing = 0.1\ncopies = 8\ndrift = -1", "drift = -1"),
        ("depolarizing = 0.1\ncopies = 8\nlatency = 'slow'", "latency = 'slow'"),
        ("depolarising = 0.1\ncopies = 8", "Did you mean 'depolarizing'"),
        ("length-km = -5\ncopies = 8", "length-km = -5"),
        ("length-km = 5\ncopies = 8\ndetector-efficiency = 90", "detector-efficiency = 90"),
        ("length-km = 5\ncopies = 8\nmemory-coherence = 0", "memory-coherence = 0"),
        ("length-km = 5\ncopies = 8\ndepolarizing = 0.1", "Unknown key 'depolarizing'"),
        ("pair-fidelity = 0.9\ncopies = 8", "length-km is missing"),
    ],
)
def test_invalid_link_error_names_its_index_and_field(write_file, table, message):
    with pytest.raises(InputError, match=f"(?s)links.toml, link 2: .*{message}"):
        load_topology(write_file("links.toml", f"{VALID_LINK}[[link]]\n{table}"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VALID_LINK + "drift = 0,1\n", "line 4"),
        ("", r"one \[\[link\]\] table per client"),
        ("[link]\ncopies = 8", r"one \[\[link\]\] table per client"),
        (VALID_LINK.replace("link", "links"), "Found instead: links"),
        ("link = [1]", "link 1"),
    ],
)
def test_invalid_link_file_raises(write_file, text, message):
    with pytest.raises(InputError, match=message):
        load_topology(write_file("links.toml", text))


def test_replay_reports_the_record_and_corrupts_the_angles_to_match(write_file):
    uplink, zeros = Uplink(write_file("t.csv", TELEMETRY), seed=0), {"a": np.zeros(20_000)}
    for client, server_round, expected in [
        (0, 1, (0.95, 0.5, 1e-4)),
        (1, 1, (0.8, 0.25, 0.002)),
        (0, 2, (0.9, 1.5, 0)),
        (1, 3, (0.8, 0.25, 0.002)),
    ]:
        received, telemetry = uplink.send(zeros, zeros, client, server_round)
        reported = [telemetry[key] for key in ("fidelity", "latency", "instability")]
        assert reported == approx(expected)
        assert np.var(received["a"]) == approx(telemetry["noise-variance"], rel=0.7)
    with pytest.raises(ConnectionError):
        uplink.send(zeros, zeros, 1, 2)


def test_replaying_a_links_telemetry_recovers_its_noise(write_file):
    angles = {"a": np.random.default_rng(0).uniform(-2, 2, 5000)}
    link = "[[link]]\ndepolarizing = 0.1\ncopies = 1024\ndrift = 0.3"
    original = Uplink(write_file("links.toml", link), seed=0)
    rows = [original.send({"a": np.zeros(1)}, {}, 0, number)[1] for number in range(200)]
    fidelity, instability = (np.mean([row[k] for row in rows]) for k in ("fidelity", "instability"))
    replay = Uplink(write_file("t.csv", f"{HEADER}1,a,{fidelity},0,{instability}"), seed=1)
    noise = [np.var(u.send(angles, angles, 0, 1)[0]["a"] - angles["a"]) for u in (original, replay)]
    assert noise[1] == approx(noise[0], rel=0.2)


@pytest.mark.parametrize(
    "transform",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"),
        lambda text: text.replace(",", ";").replace(".", ","),
        lambda text: text.replace(",", "\t"),
        lambda text: "Testbed, March\n" + text.upper(),
        lambda text: "\n".join(",".join(["x", *row.split(",")[::-1]]) for row in text.split()),
        lambda text: text.replace("0.95", '"0,95"').replace("2,10,,,\n", ""),
    ],
    ids=["BOM, CRLF", "semicolons", "tabs", "title", "other columns", "quotes, missing row"],
)
def test_telemetry_csv_dialects_give_the_same_topology(write_file, transform):
    clean = load_topology(write_file("clean.csv", TELEMETRY))
    assert (
        load_topology(write_file("saved.csv", transform(TELEMETRY))).compute_digest()
        == clean.compute_digest()
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs a header"),
        (HEADER, "no rows"),
        (TELEMETRY + "3,2,95,0,0", "line 6: fidelity = '95'"),
        (TELEMETRY + "3,2,0.9,-1,0", "line 6: latency = '-1'"),
        (TELEMETRY + "x,2,0.9,0,0", "line 6: .* whole number for round"),
        (TELEMETRY + "1,2,0.9,0,0", "line 6: client 2 has two rows for round 1"),
        (TELEMETRY + "3,2,0,9,0,5,0", "line 6: there are more cells than columns"),
        (TELEMETRY.replace("latency", "latency_ms"), "line 1: .*'latency_ms' meant as 'latency'"),
        (TELEMETRY.replace("instability", "instabilty"), "meant as 'instability'"),
        ('round,client,fidelity,copies\n1,a,0.9,"2,000"', "line 2: copies = '2,000'"),
    ],
)
def test_invalid_telemetry_error_names_its_line(write_file, text, message):
    with pytest.raises(InputError, match=message):
        load_topology(write_file("t.csv", text))
