"""Circuit files: QPY, OpenQASM 2 and OpenQASM 3, within limits of size, nesting and expansion."""

import io
import os
import re
import struct
import subprocess
import sys
from functools import lru_cache
from pathlib import Path

from qiskit import QuantumCircuit, qpy
from qiskit.circuit import ControlFlowOp, ControlledGate, ForLoopOp, Gate, Instruction

from flwr_faaa.data import limits
from flwr_faaa.data.limits import check_limit
from flwr_faaa.data.readers.qasm_limits import check_qasm_limits, strip_comments
from flwr_faaa.errors import InputError

_QPY_MAGIC = b"QISKIT"
_QPY_FILE_HEADER = struct.Struct("!6sBBBBQ")
_QPY_PROBE = f"""
import contextlib, io, sys
sys.path[:] = sys.argv[1:]
from qiskit import qpy
with contextlib.suppress(ImportError, ValueError, OSError):  # not every platform has the limits
    import resource
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, ({limits.MAX_QPY_SECONDS},) * 2)
    resource.setrlimit(resource.RLIMIT_DATA, ({limits.MAX_QPY_MEMORY_BYTES},) * 2)
try:
    qpy.load(io.BytesIO(sys.stdin.buffer.read()))
except BaseException as error:
    sys.exit(isinstance(error, MemoryError))
"""
_PROBE_TIMEOUT_SECONDS = 60


def read_circuit(path: Path) -> QuantumCircuit:
    """Read the one circuit in a QPY, OpenQASM 2 or OpenQASM 3 file.

    Raises:
        InputError: If the file is invalid, or exceeds one of the limits in docs/data.md.
    """
    try:
        with path.open("rb") as file:
            content = file.read(limits.MAX_QPY_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the circuit {path}: {error.strerror}.") from None
    is_qpy = content.startswith(_QPY_MAGIC) or path.suffix.lower() == ".qpy"
    try:
        circuit = _load_qpy(content) if is_qpy else _load_qasm(content)
        _count_operations(circuit, depth=0)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # the parsers raise many types, and a Rust panic is no Exception
        cause = str(error)[:200] or "a syntax error"
        raise InputError(f"{path} is not a QPY (.qpy) or OpenQASM circuit: {cause}") from None
    return circuit


def _load_qpy(content: bytes) -> QuantumCircuit:
    check_limit(len(content), limits.MAX_QPY_BYTES, "bytes in a QPY file")
    if not content.startswith(_QPY_MAGIC):
        raise ValueError("it does not start with QISKIT")
    _, version, major, minor, _, circuit_count = _QPY_FILE_HEADER.unpack_from(content)
    if version > qpy.QPY_VERSION:
        raise InputError(
            f"Qiskit {major}.{minor} wrote it in QPY version {version}, but the installed Qiskit "
            f"reads versions up to {qpy.QPY_VERSION}. Save it again with "
            f"qpy.dump(circuit, file, version={qpy.QPY_VERSION}), or as OpenQASM 3."
        )
    if circuit_count != 1:
        raise InputError(f"it holds {circuit_count} circuits; save one.")
    _check_qpy_width(content, version)
    _check_qpy_cost(content)
    return qpy.load(io.BytesIO(content))[0]


def _check_qpy_width(content: bytes, version: int) -> None:
    """Qiskit allocates the bits that the circuit's header announces before it reads further."""
    offset = _QPY_FILE_HEADER.size + (version >= 5) + (version >= 10)
    if version >= 16:
        (offset,) = struct.unpack_from("!Q", content, offset)
    counts = struct.unpack_from("!5xII" if version >= 2 else "!10xII", content, offset)
    check_limit(max(counts), limits.MAX_CIRCUIT_BITS, "qubits or classical bits")


@lru_cache(maxsize=4)
def _check_qpy_cost(content: bytes) -> None:
    """Load `content` in a child process first: Qiskit's Rust reader cannot be interrupted.

    One wrong byte in a nested circuit or a parameter vector can make it allocate without bound.
    """
    try:
        subprocess.run(
            [sys.executable, "-P", "-c", _QPY_PROBE, *sys.path],
            input=content,
            capture_output=True,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # each thread reserves memory
            timeout=_PROBE_TIMEOUT_SECONDS,
            check=True,
        )
    except subprocess.SubprocessError:
        raise InputError(
            f"loading it exceeds the limit of {limits.MAX_QPY_SECONDS} CPU seconds or "
            f"{limits.MAX_QPY_MEMORY_BYTES:,} bytes of memory. It is probably damaged."
        ) from None


def _load_qasm(content: bytes) -> QuantumCircuit:
    from qiskit import qasm2, qasm3

    check_limit(len(content), limits.MAX_QASM_BYTES, "bytes in an OpenQASM file")
    text = content.decode("utf-8-sig")
    program = strip_comments(text)
    check_qasm_limits(program)
    if re.match(r"\s*OPENQASM\s+2", program):
        instructions = qasm2.LEGACY_CUSTOM_INSTRUCTIONS  # the gates that Qiskit's exporter assumes
        return qasm2.loads(text, include_path=(), custom_instructions=instructions)
    return qasm3.loads(text)


def _count_operations(circuit: QuantumCircuit, depth: int) -> int:
    """The operations after unrolling loops and user-defined gates. Raises at a limit."""
    check_limit(depth, limits.MAX_CIRCUIT_NESTING, "levels of nesting")
    count = 0
    for instruction in circuit.data:
        count += 1 if instruction.is_standard_gate() else _expand(instruction.operation, depth + 1)
        check_limit(count, limits.MAX_CIRCUIT_OPERATIONS, "operations after expansion")
    return count


def _expand(operation: Instruction, depth: int) -> int:
    if isinstance(operation, ControlFlowOp):
        repeats = len(operation.params[0]) if isinstance(operation, ForLoopOp) else 1
        return repeats * max(sum(_count_operations(b, depth) for b in operation.blocks), 1)
    if type(operation) is ControlledGate:
        return _expand(operation.base_gate, depth)
    # A library gate would synthesize its definition on access; only users' gates store one.
    if type(operation) in (Gate, Instruction) and operation.definition is not None:
        return max(_count_operations(operation.definition, depth), 1)
    return 1
