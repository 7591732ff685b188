"""Bounding what an OpenQASM program expands to, in one pass over its text.

Qiskit's importers allocate registers and copy gate definitions as they parse, so a short program
can exhaust memory before there is a circuit to inspect.
"""

import re
from dataclasses import dataclass

from flwr_faaa.data import limits
from flwr_faaa.data.limits import check_limit
from flwr_faaa.errors import InputError

_COMMENT_PATTERN = re.compile(r'"[^"\n]*"?|//[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)
_REGISTER_PATTERN = re.compile(
    r"\b(?:(qubit|bit)\s*\[([^\]]*)\]\s*(\w*)|(qreg|creg)\s+(\w+)\s*\[([^\]]*)\])"
)
_RANGE_PATTERN = re.compile(r"\bin\s*\[([^\]]*)\]")
_SET_PATTERN = re.compile(r"\bin\s*\{([^{}]*)\}")
_IDENTIFIER_PATTERN = re.compile(r"(?<![\w.])[^\W\d]\w*")
_MAX_EXPRESSION_OPERATORS = 200
_MAX_CONCATENATIONS = 8


@dataclass
class _Scope:
    """The statements between a pair of braces."""

    repeats: int = 1
    gate_name: str | None = None
    operation_count: int = 0
    depth: int = 0


def strip_comments(text: str) -> str:
    """`text` without comments and strings."""
    return _COMMENT_PATTERN.sub(" ", text)


def check_qasm_limits(program: str) -> None:
    """Raise `InputError` if `program`, which has no comments, exceeds a limit for circuits."""
    _check_syntax_depth(program)
    register_sizes = _measure_registers(program)
    # A loop over a set counts like one over a range, and its braces open no scope.
    program = _SET_PATTERN.sub(lambda match: f"in [0:{match[1].count(',')}]", program)
    gates: dict[str, _Scope] = {}
    scopes, definition_count = [_Scope()], 0
    parts = re.split(r"([;{}])", program)
    for statement, terminator in zip(parts[::2], parts[1::2], strict=False):
        if terminator == "{":
            definition = re.search(r"\bgate\s+(\w+)", statement)
            scopes.append(_Scope(_count_repeats(statement), definition[1] if definition else None))
        elif terminator == ";":
            in_gate = any(scope.gate_name for scope in scopes)
            _add_statement(statement, scopes[-1], gates, None if in_gate else register_sizes)
        elif len(scopes) > 1:
            scope = scopes.pop()
            if scope.gate_name:
                gates[scope.gate_name] = scope
                definition_count += scope.operation_count
            else:
                scopes[-1].operation_count += scope.repeats * max(scope.operation_count, 1)
                scopes[-1].depth = max(scopes[-1].depth, scope.depth + 1)
        count = max(scopes[-1].operation_count, definition_count)
        check_limit(count, limits.MAX_CIRCUIT_OPERATIONS, "operations after expansion")
        check_limit(scopes[-1].depth, limits.MAX_CIRCUIT_NESTING, "levels of nesting")


def _check_syntax_depth(program: str) -> None:
    """Parsers recurse for each bracket and for each operator of an expression."""
    depth = operator_count = 0
    for match in re.finditer(r"[][(){};,+*/^!~@-]|\b(?:if|for|while)\b", program):
        token = match[0]
        if token in "([{":
            depth += 1
        elif token in ")]}":
            depth = max(depth - 1, 0)
        else:
            operator_count = 0 if token in ";," else operator_count + 1
        check_limit(depth, limits.MAX_CIRCUIT_NESTING, "levels of nesting")
        check_limit(operator_count, _MAX_EXPRESSION_OPERATORS, "operators in an expression")
    check_limit(program.count("++"), _MAX_CONCATENATIONS, "concatenations of registers")
    longest = max(map(len, re.split("[;{}]", program)))
    check_limit(longest, limits.MAX_QASM_STATEMENT, "characters in a statement")


def _measure_registers(program: str) -> dict[str, int]:
    sizes: dict[str, int] = {}
    physical_qubits = (_parse_integer(index) + 1 for index in re.findall(r"\$(\d+)", program))
    totals = {"q": max(physical_qubits, default=0), "c": 0}
    for statement in program.split(";"):
        if match := _REGISTER_PATTERN.search(statement):
            size = sizes[match[3] or match[5]] = _parse_integer(match[2] or match[6] or "")
            totals["q" if (match[1] or match[4]).startswith("q") else "c"] += abs(size)
    check_limit(max(totals.values()), limits.MAX_CIRCUIT_BITS, "qubits or classical bits")
    return sizes


def _count_repeats(statement: str) -> int:
    """The product of the lengths of the loops that `statement` opens."""
    repeats = 1
    for bounds in _RANGE_PATTERN.findall(statement):
        start, *middle = map(_parse_integer, bounds.split(":"))
        step = middle[0] if len(middle) > 1 else 1
        repeats *= max(([start, *middle][-1] - start) // (step or 1) + 1, 1)
    return repeats


def _add_statement(
    statement: str, scope: _Scope, gates: dict[str, _Scope], register_sizes: dict[str, int] | None
) -> None:
    """Count `statement` in `scope`. `register_sizes` is None inside a gate's definition."""
    names = _IDENTIFIER_PATTERN.findall(statement)
    count = _count_repeats(statement)
    for gate in {name: gates[name] for name in names if name in gates}.values():
        count *= max(gate.operation_count, 1)
        scope.depth = max(scope.depth, gate.depth + 1)
        if register_sizes is None:
            # Substitution copies a parameter's expression once for each of its occurrences.
            arguments = statement.partition("(")[2].rpartition(")")[0].split(",")
            count *= max(1, *(len(_IDENTIFIER_PATTERN.findall(text)) for text in arguments))
    if register_sizes is not None and not _REGISTER_PATTERN.search(statement):
        whole_registers = re.findall(r"\b(\w++)(?!\s*\[\s*\d+\s*\])", statement)
        count *= max([1, *(register_sizes.get(name, 1) for name in whole_registers)])
    scope.operation_count += count


def _parse_integer(text: str) -> int:
    if not re.fullmatch(r"\s*-?[0-9][0-9_]{0,40}\s*", text):
        raise InputError(
            "the size of a register and the bounds of a loop must be plain integers, so that "
            "they can be checked against the limits."
        )
    return int(text.replace("_", ""))
