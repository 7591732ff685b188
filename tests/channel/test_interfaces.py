"""The `Link`, `Topology` and `AngleCodec` contracts, and users' implementations."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from pytest import approx
from qiskit.quantum_info import DensityMatrix, Kraus, Statevector, state_fidelity

from flwr_faaa.aggregation.angles import TWO_PI, compute_wrapped_delta, wrap_angle
from flwr_faaa.channel import (
    DepolarizingLink,
    EncodedAngles,
    FiberLink,
    LinkUnavailableError,
    Transmission,
    Uplink,
)
from flwr_faaa.channel.codecs import CODECS
from flwr_faaa.channel.format_1 import format_links
from flwr_faaa.channel.links import RecordedLink
from flwr_faaa.channel.options import LinkOptions
from flwr_faaa.channel.presets import PRESETS
from flwr_faaa.channel.topology import load_topology
from flwr_faaa.errors import InputError

EXAMPLE_DIRECTORY = Path(__file__).parents[2] / "examples" / "plugins"
DampingLink = runpy.run_path(str(EXAMPLE_DIRECTORY / "damping_link.py"))["DampingLink"]
PLUGIN = "python:damping_link:DampingLink"
ANGLES = {"a": np.linspace(-3, 3, 50)}


@pytest.fixture(autouse=True)
def add_example_to_path(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE_DIRECTORY)


class OffsetLink:
    def __init__(self, offset=0.1):
        self.offset = np.array(offset)

    def transmit_phases(self, phases, rng):
        return Transmission(wrap_angle(phases + self.offset), {"fidelity": np.float32(0.5)}, 2)


class AlternatingTopology:
    """Client 0 is unreachable in even rounds, and the others are classical."""

    def get_link(self, client_index, server_round):
        outage = 1 - server_round % 2
        return None if client_index else DepolarizingLink(depolarizing=0, copies=8, outage=outage)

    def compute_digest(self):
        return "alternating"


@pytest.mark.parametrize(
    "link",
    [
        DepolarizingLink(depolarizing=0.1, copies=512, drift=0.05),
        FiberLink(length_km=20, copies=512),
        RecordedLink(fidelity=0.9, latency=0.1),
        load_topology(LinkOptions(links="low", copies_scale=0.5)).get_link(0, 1),
        DampingLink(),
    ],
    ids=lambda link: type(link).__name__,
)
def test_link_contract(link):
    phases = np.linspace(-3, 3, 2000)
    phases.flags.writeable = False
    first, repeated, other = (
        link.transmit_phases(phases, np.random.default_rng(seed)) for seed in (0, 0, 1)
    )
    assert np.array_equal(first.phases, repeated.phases)
    assert (first.telemetry, first.duration) == (repeated.telemetry, repeated.duration)
    assert not np.array_equal(first.phases, other.phases)
    assert np.abs(first.phases).max() <= np.pi
    assert first.duration > 0 and 0.5 < first.telemetry["fidelity"] <= 1
    variance = np.mean(wrap_angle(first.phases - phases) ** 2)
    assert first.telemetry["noise-variance"] == approx(variance, rel=0.6)
    assert link.transmit_phases(np.empty(0), np.random.default_rng(0)).phases.shape == (0,)


def test_damping_link_has_the_fidelity_of_its_kraus_operators():
    state = Statevector(np.array([1, np.exp(0.7j)]) / np.sqrt(2))
    channel = Kraus([np.diag([1, np.sqrt(0.6)]), np.array([[0, np.sqrt(0.4)], [0, 0]])])
    expected = state_fidelity(state, DensityMatrix(state).evolve(channel))
    uplink = Uplink(PLUGIN, links_options={"damping": 0.4, "copies": 10**6}, seed=0)
    assert uplink.send(ANGLES, ANGLES, 0, 1)[1]["fidelity"] == approx(expected, abs=1e-3)


TOPOLOGY_ARGUMENTS = [
    *(({"links": name}, None) for name in PRESETS),
    ({"copies-scale": 2}, None),
    ({"links": PLUGIN}, None),
    ({"links": PLUGIN, "links-options": {"damping": 0.1}}, None),
    ({"links": f"python:{__name__}:AlternatingTopology"}, None),
    ({}, OffsetLink(0.1)),
    ({}, OffsetLink(0.2)),
    ({}, [OffsetLink(0.1), None]),
    ({}, AlternatingTopology()),
]


def compute_digests():
    return [
        load_topology(LinkOptions.parse(v), links).compute_digest()
        for v, links in TOPOLOGY_ARGUMENTS
    ]


@pytest.mark.parametrize(("values", "links"), TOPOLOGY_ARGUMENTS)
def test_topology_contract(values, links):
    topology = load_topology(LinkOptions.parse(values), links)
    digest = topology.compute_digest()
    for client_index, server_round in [(0, 1), (1, 1), (999, 77)]:
        received, telemetry = Uplink(topology, seed=0).send(
            ANGLES, ANGLES, client_index, server_round
        )
        is_classical = topology.get_link(client_index, server_round) is None
        assert np.array_equal(received["a"], ANGLES["a"]) == is_classical
        assert {type(value) for value in telemetry.values()} == {float}
    assert topology.compute_digest() == digest


def test_digests_differ_between_topologies_and_not_between_processes():
    digests = compute_digests()
    assert len(set(digests)) == len(digests)
    code = "from channel.test_interfaces import compute_digests; print(*compute_digests())"
    path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    environment = os.environ | {"PYTHONPATH": path, "PYTHONHASHSEED": "1"}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert output.split() == digests


@pytest.mark.parametrize("codec", CODECS.values(), ids=CODECS)
@pytest.mark.parametrize("deviation", [0, 0.01, 10])
def test_codec_contract(codec, deviation):
    rng, periods = np.random.default_rng(0), np.tile([TWO_PI, 2 * TWO_PI, 1.0], 10)
    base = rng.normal(0, 10, 30)
    angles = base + rng.normal(0, deviation, 30)
    encoded = codec.encode_angles(angles, base, periods)
    assert np.abs(encoded.phases).max() <= np.pi
    errors = compute_wrapped_delta(angles, encoded.decode(encoded.phases + 0.01), periods)
    assert errors * TWO_PI / periods == approx(0.01 / encoded.gain, abs=1e-12)


def test_uplink_takes_a_link_and_a_codec_as_objects():
    class NegatingCodec:
        def encode_angles(self, angles, base, periods):
            return EncodedAngles(-angles, np.negative)

    received, telemetry = Uplink(OffsetLink(), uplink=NegatingCodec()).send(ANGLES, ANGLES, 0, 1)
    assert received["a"] == approx(ANGLES["a"] - 0.1)
    assert telemetry == {"fidelity": 0.5, "link-seconds": 2}


def test_copies_scale_applies_once_to_a_users_topology():
    topology = load_topology(LinkOptions(copies_scale=2), AlternatingTopology())
    assert Uplink(topology).send(ANGLES, ANGLES, 0, 1)[1]["bell-pairs"] == (50 + 48) * 16
    with pytest.raises(LinkUnavailableError):
        Uplink(topology).send(ANGLES, ANGLES, 0, 2)


@pytest.mark.parametrize(
    ("values", "links", "message"),
    [
        ({"links": "python:no_such_module:Link"}, None, "cannot be imported"),
        ({"links": "python:pathlib:Path"}, None, "lacks transmit_phases"),
        ({"links": PLUGIN, "links-options": {"damping": 2}}, None, "damping must be from 0 to 1"),
        ({"links": PLUGIN, "links-options": {"dampening": 0}}, None, "'dampening'"),
        ({}, [None, "metro"], r"links=\[1\] does not implement Link"),
        ({}, [], "is empty"),
        ({}, OffsetLink, r"write OffsetLink\(\)"),
        ({"links": "low"}, OffsetLink(), "links cannot be used together"),
        ({"copies-scale": 2}, OffsetLink(), "only to built-in links, not to OffsetLink"),
    ],
)
def test_invalid_links_raise_when_loaded(values, links, message):
    with pytest.raises(InputError, match=message):
        load_topology(LinkOptions.parse(values), links)


def test_link_that_returns_another_shape_is_named():
    with pytest.raises(InputError, match=r"OffsetLink.transmit_phases must return .*\(50,\)"):
        Uplink(OffsetLink([[0], [0]])).send(ANGLES, ANGLES, 0, 1)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        (
            "links.toml",
            "[[link]]\nlength-km = 25\ncopies = 64\noutage = 0.1\n",
            "[[PhysicalLink(copies=64, drift=0.0, outage=0.1, length_km=25.0, attenuation=0.2, "
            "detector_efficiency=0.9, source_rate=1000000.0, memory_coherence=1.0, "
            "pair_fidelity=0.98)]]",
        ),
        (
            "telemetry.csv",
            "round,client,fidelity,latency\n1,a,0.95,0.5\n2,a,,\n",
            "[[RecordedLink(copies=1024, drift=0.0, outage=0.0, fidelity=0.95, latency=0.5, "
            "instability=0.0)], "
            "[NoisyLink(copies=2, drift=0.0, outage=1.0, depolarizing=1.0, latency=None)]]",
        ),
    ],
)
def test_format_1_text_is_that_of_release_0_1(tmp_path, name, text, expected):
    (tmp_path / name).write_text(text)
    assert format_links(LinkOptions(links=str(tmp_path / name))) == expected
    assert format_links(LinkOptions(links="ideal")) == "[[None]]"
