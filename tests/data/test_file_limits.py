"""Circuit and TOML files are read within their limits, and rejected at once beyond them."""

import contextlib
import io
import struct
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from qiskit import QuantumCircuit, qasm2, qasm3, qpy
from qiskit.circuit import ParameterVector
from qiskit.circuit.library import real_amplitudes
from qiskit.quantum_info import Operator

from flwr_faaa.config.toml_files import parse_toml, read_toml
from flwr_faaa.data.readers.circuits import read_circuit
from flwr_faaa.data.readers.qasm_limits import check_qasm_limits, strip_comments
from flwr_faaa.errors import InputError

QASM_3 = 'OPENQASM 3.0;\ninclude "stdgates.inc";\ninput float w;\n'
QASM_2 = 'OPENQASM 2.0;\ninclude "qelib1.inc";\n'


def dump_qpy(circuit):
    stream = io.BytesIO()
    qpy.dump(circuit, stream)
    return stream.getvalue()


def define_gates(count, body):
    gates = [f"gate g{i + 1}(a) q {{ {body.format(f'g{i}')} }}\n" for i in range(count)]
    return "".join(["gate g0(a) q { ry(a) q; }\n", *gates])


@pytest.mark.parametrize("dump", [dump_qpy, qasm2.dumps, qasm3.dumps])
def test_exported_circuit_is_read(write_file, dump):
    circuit = QuantumCircuit(3)
    circuit.append(real_amplitudes(2, reps=1).assign_parameters([1, 2, 3, 4]).to_gate(), [2, 0])
    circuit.rzz(0.5, 0, 1)
    assert Operator(read_circuit(write_file(dump(circuit), "circuit"))).equiv(Operator(circuit))


def test_loops_comments_and_nested_gates_within_limits_are_read(write_file):
    body = "// qubit[999999999] {{{\nqubit[4] q;"
    body += "for int i in [0:2:98] { for int j in {1, 2} { g5(w) q; } }"
    path = write_file(QASM_3 + define_gates(5, "{0}(a) q; {0}(2 * a) q;") + body, "a.qasm")
    assert read_circuit(path).count_ops() == {"for_loop": 1}


EXCESSIVE_PROGRAMS = {
    "wide": (QASM_3 + "qubit[1000000000] q;", "256 qubits"),
    "wide QASM 2": (QASM_2 + "creg c[1000000000];", "256 qubits"),
    "physical qubit": (QASM_3 + "x $1000000000;", "256 qubits"),
    "computed width": (QASM_3 + "qubit[99999 * 99999] q;", "plain integers"),
    "loop": (QASM_3 + "qubit q; for int i in [0:1000000000] { ry(w) q; }", "100,000 operations"),
    "loops without braces": (
        QASM_3 + "qubit q; " + "for int i in [0:99] " * 4 + "x q;",
        "100,000 operations",
    ),
    "doubling": (QASM_3 + define_gates(30, "{0}(a) q; {0}(a) q;"), "100,000 operations"),
    "doubling QASM 2": (QASM_2 + define_gates(30, "{0}(a) q; {0}(a) q;"), "100,000 operations"),
    "doubling argument": (QASM_3 + define_gates(30, "{0}(a + a) q;"), "100,000 operations"),
    "gate chain": (QASM_3 + define_gates(500, "{0}(a) q;"), "32 levels"),
    "brackets": (QASM_2 + "qreg q[1]; ry(" + "(" * 9000 + "1" + ")" * 9000 + ") q;", "32 levels"),
    "expression": (QASM_2 + "qreg q[1]; ry(" + "-" * 9000 + "1) q;", "200 operators"),
    "aliases": (
        QASM_3 + "".join(f"let a{i + 1} = a{i} ++ a{i};" for i in range(40)),
        "8 concatenations",
    ),
    "size": (QASM_3 + "x q;" * 300_000, "1,048,576 bytes"),
}


@pytest.mark.parametrize(("text", "limit"), EXCESSIVE_PROGRAMS.values(), ids=EXCESSIVE_PROGRAMS)
def test_qasm_beyond_limit_is_rejected_before_parsing(write_file, monkeypatch, text, limit):
    for module in (qasm2, qasm3):
        monkeypatch.delattr(module, "loads")
    with pytest.raises(InputError, match=limit):
        read_circuit(write_file(text, "a.qasm"))


def test_newer_qpy_version_is_named(write_file):
    content = bytearray(dump_qpy(QuantumCircuit(1)))
    content[6] = qpy.QPY_VERSION + 1
    with pytest.raises(InputError, match=f"QPY version {qpy.QPY_VERSION + 1}.*Save it again"):
        read_circuit(write_file(bytes(content), "a.qpy"))


def test_qpy_beyond_limit_is_rejected(write_file):
    looped = QuantumCircuit(1)
    with looped.for_loop(range(10**9)):
        looped.x(0)
    for circuit, limit in ((looped, "100,000 operations"), (QuantumCircuit(300), "256 qubits")):
        with pytest.raises(InputError, match=limit):
            read_circuit(write_file(dump_qpy(circuit), "a.qpy"))


def test_qpy_with_damaged_nested_width_is_rejected(write_file):
    circuit = QuantumCircuit(77)
    inner = QuantumCircuit(76)
    inner.ry(ParameterVector("θ", 1)[0], 0)
    circuit.append(inner.to_gate(), range(76))
    content = dump_qpy(circuit).replace(struct.pack("!II", 76, 0), struct.pack("!II", 2**31, 0))
    with pytest.raises(InputError, match="damaged"):
        read_circuit(write_file(content, "a.qpy"))


@pytest.mark.parametrize("name", ["a.qpy", "a.qasm"])
@pytest.mark.parametrize("content", [b"QISKIT", b"\xff\0", b"OPENQASM 2.0; qreg"])
def test_invalid_circuit_file_is_rejected(write_file, name, content):
    with pytest.raises(InputError, match="is not a QPY"):
        read_circuit(write_file(content, name))


QASM_TOKENS = [
    *"{}[]();:,$-@",
    "gate g",
    "g",
    "q",
    " in ",
    "for ",
    "qubit",
    "qreg ",
    "7",
    "0",
    "/*",
    '"',
]


@given(st.lists(st.lists(st.sampled_from(QASM_TOKENS), max_size=30), min_size=25))
def test_qasm_scan_raises_only_input_error(programs):
    for tokens in programs:
        with contextlib.suppress(InputError):
            assert check_qasm_limits(strip_comments("".join(tokens))) is None


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("a = " + "[" * 5000 + "]" * 5000, "32 levels"),
        ("a = " + "{b = " * 5000, "32 levels"),
        ("a" + '."b"' * 100_000 + " = 1", "32 levels"),
        ("#" * 5_000_000, "4,194,304 bytes"),
    ],
    ids=["arrays", "tables", "key", "size"],
)
def test_toml_beyond_limit_is_rejected(write_file, text, limit):
    with pytest.raises(InputError, match=f"a.toml exceeds the limit of {limit}"):
        read_toml(write_file(text, "a.toml"))


def test_brackets_in_toml_strings_and_comments_do_not_count():
    noise = "[{." * 99
    text = f"# {noise}\na = \"\\\"{noise}\"\nb = '''\n{noise}''''\nc = [{'0.5, ' * 99}]\n"
    assert parse_toml(text, "text") == tomllib.loads(text)
