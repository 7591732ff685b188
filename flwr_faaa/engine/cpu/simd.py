"""Eight float64 values that Numba keeps in vector registers, and pointer arithmetic.

The vectors are explicit because LLVM does not vectorise loops whose addresses come from XOR masks.
It splits them to fit narrower registers, and the order of every sum stays the same.
"""

import gc
import operator
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from flwr_faaa.engine.resources import hash_sources

LANE_BITS = 3
LANES = 1 << LANE_BITS

_VECTOR = ir.VectorType(ir.DoubleType(), LANES)
_INDEX_VECTOR = ir.VectorType(ir.IntType(32), LANES)
_INTEGERS = types.CPointer(types.int64)
_POINTER = types.CPointer(types.float64)
_OPTIONS: dict[str, Any] = {
    "_nrt": False,
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    "no_rewrites": True,
}
_INTERNAL_OPTIONS: dict[str, Any] = {**_OPTIONS, "no_cpython_wrapper": True}

inline: Any = njit(forceinline=True, **_INTERNAL_OPTIONS)
"""Compiles a function that is inlined into kernels. It must not allocate: there is no runtime."""


noinline: Any = njit(**_INTERNAL_OPTIONS)
"""Like `inline`, for a large function with several call sites."""


class _KernelCache(FunctionCache):
    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Numba's version first loads its compiler, which a kernel without NRT does not need."""
        with self._guard_against_spurious_io_errors():
            return self._load_overload(sig, target_context)


def compile_kernel(function: Any, *argument_types: Any) -> Any:
    """Compile `function`, or load it from disk. The result does not check its arguments."""
    # Numba's cache watches one file, but a kernel is made of several.
    function.__qualname__ = f"{function.__name__}_{hash_sources(Path(__file__).parent)}"
    dispatcher = njit(nogil=True, **_OPTIONS)(function)
    try:
        dispatcher._cache = _KernelCache(function)
    except RuntimeError:
        warnings.warn(
            "No directory can hold the compiled simulator, so each process spends seconds on "
            "compiling it. Set NUMBA_CACHE_DIR to a writable directory.",
            stacklevel=2,
        )
    was_gc_enabled = gc.isenabled()
    gc.disable()  # the compiler's many objects would trigger scans of Qiskit's objects
    try:
        return dispatcher.compile(argument_types)
    finally:
        if was_gc_enabled:
            gc.enable()


class _Lanes(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Lanes")


_LANES = _Lanes()


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


def _define_operator(symbol: Any, instruction: str) -> None:
    type_callable(symbol)(lambda _: lambda a, b: _LANES if a == b == _LANES else None)
    lower_builtin(symbol, _Lanes, _Lanes)(
        lambda _context, builder, _signature, values: getattr(builder, instruction)(*values)
    )


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


def _define_intrinsic(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Wrap a function that emits LLVM instructions as a Numba intrinsic."""

    def define(emit: Callable[..., Any]) -> Any:
        def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
            return emit(builder, *values)

        typers = {
            1: lambda _, a: (signature, generate),
            2: lambda _, a, b: (signature, generate),
            3: lambda _, a, b, c: (signature, generate),
        }
        return intrinsic(typers[len(signature.args)])

    return define


def _call_llvm(builder: Any, name: str, *values: Any) -> Any:
    signature = ir.FunctionType(values[0].type, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def _shuffle(builder: Any, vector: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, _INDEX_VECTOR(order))


def _broadcast(builder: Any, value: Any) -> Any:
    empty = ir.VectorType(value.type, LANES)(None)
    return _shuffle(builder, builder.insert_element(empty, value, ir.IntType(32)(0)), [0] * LANES)


def _shuffle_xor(builder: Any, vector: Any, mask: int) -> Any:
    return _shuffle(builder, vector, [lane ^ mask for lane in range(LANES)])


def _get_vector_pointer(builder: Any, pointer: Any, offset: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [offset]), _VECTOR.as_pointer())


def _get_pointer(_: Any, array: Any) -> Any:
    """The first element of a contiguous array, for indexing without checks."""

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return context.make_array(array)(context, builder, values[0]).data

    return types.CPointer(array.dtype)(array), generate


get_pointer: Any = intrinsic(_get_pointer)


@_define_intrinsic(_POINTER(_POINTER))
def align_pointer(builder: Any, pointer: Any) -> Any:
    """The next cache line boundary; buffers hold `LANES` extra values to allow for it."""
    address = builder.ptrtoint(pointer, ir.IntType(64))
    padding = builder.and_(builder.neg(address), address.type(8 * LANES - 1))
    return builder.gep(pointer, [builder.lshr(padding, address.type(3))])


@_define_intrinsic(_POINTER(_POINTER, types.int64))
def offset_pointer(builder: Any, pointer: Any, offset: Any) -> Any:
    return builder.gep(pointer, [offset])


@_define_intrinsic(_INTEGERS(_POINTER))
def cast_to_int_pointer(builder: Any, pointer: Any) -> Any:
    return builder.bitcast(pointer, ir.IntType(64).as_pointer())


@_define_intrinsic(_LANES(_POINTER, types.int64))
def load(builder: Any, pointer: Any, offset: Any) -> Any:
    return builder.load(_get_vector_pointer(builder, pointer, offset), align=8)


@_define_intrinsic(_LANES(_POINTER, types.int64, _LANES))
def store(builder: Any, pointer: Any, offset: Any, vector: Any) -> Any:
    builder.store(vector, _get_vector_pointer(builder, pointer, offset), align=8)
    return vector


@_define_intrinsic(_LANES(types.float64))
def splat(builder: Any, value: Any) -> Any:
    return _broadcast(builder, value)


@_define_intrinsic(_LANES(_LANES, _LANES, _LANES))
def fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """a·b + c"""
    return _call_llvm(builder, f"llvm.fmuladd.v{LANES}f64", a, b, c)


@_define_intrinsic(_LANES(_LANES))
def negate(builder: Any, vector: Any) -> Any:
    return builder.fneg(vector)


@_define_intrinsic(_LANES(_LANES))
def sqrt(builder: Any, vector: Any) -> Any:
    return _call_llvm(builder, f"llvm.sqrt.v{LANES}f64", vector)


@_define_intrinsic(_LANES(_LANES))
def round_to_integer(builder: Any, vector: Any) -> Any:
    return _call_llvm(builder, f"llvm.rint.v{LANES}f64", vector)


@_define_intrinsic(_LANES(_LANES, _LANES, _LANES))
def select_equal(builder: Any, a: Any, b: Any, vector: Any) -> Any:
    """`vector` in the lanes where a equals b, zero in the others."""
    return builder.select(builder.fcmp_ordered("==", a, b), vector, _VECTOR(None))


@_define_intrinsic(_LANES(_LANES, types.int64))
def permute_xor(builder: Any, vector: Any, mask: Any) -> Any:
    """Lane i takes the value of lane i XOR mask."""
    for bit in (1 << index for index in range(LANE_BITS)):
        is_set = builder.icmp_unsigned("!=", builder.and_(mask, mask.type(bit)), mask.type(0))
        vector = builder.select(
            _broadcast(builder, is_set), _shuffle_xor(builder, vector, bit), vector
        )
    return vector


@_define_intrinsic(_POINTER(_POINTER, _INTEGERS, _POINTER))
def transpose(builder: Any, source: Any, row_offsets: Any, target: Any) -> Any:
    """Write eight vectors whose lane i holds the eight values from `source[row_offsets[i]]`."""
    integer = ir.IntType(64)
    offsets = [builder.load(builder.gep(row_offsets, [integer(lane)])) for lane in range(LANES)]
    rows = [
        builder.load(_get_vector_pointer(builder, source, offset), align=8) for offset in offsets
    ]
    for bit in (1 << index for index in range(LANE_BITS)):
        rows = [
            builder.shuffle_vector(
                rows[row & ~bit],
                rows[row | bit],
                _INDEX_VECTOR(
                    [LANES * bool(lane & bit) + (lane & ~bit | row & bit) for lane in range(LANES)]
                ),
            )
            for row in range(LANES)
        ]
    for row, vector in enumerate(rows):
        builder.store(vector, _get_vector_pointer(builder, target, integer(row * LANES)), align=8)
    return target


@_define_intrinsic(types.float64(_LANES))
def sum_lanes(builder: Any, vector: Any) -> Any:
    for bit in range(LANE_BITS):
        vector = builder.fadd(vector, _shuffle_xor(builder, vector, 1 << bit))
    return builder.extract_element(vector, ir.IntType(32)(0))


@_define_intrinsic(types.int64(types.int64))
def parity(builder: Any, bits: Any) -> Any:
    return builder.and_(builder.ctpop(bits), bits.type(1))
