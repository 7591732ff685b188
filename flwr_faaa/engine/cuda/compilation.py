"""Compiles kernels to machine code, which needs no GPU, and caches the result on disk."""

import inspect
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

import platformdirs

from flwr_faaa.engine.cuda.arguments import MAX_TILE_BITS, REGISTER_BITS
from flwr_faaa.engine.resources import hash_sources


def compile_kernel(name: str, precision: str, capability: tuple[int, int]) -> tuple[str, bytes]:
    """The symbol and the cubin of the kernel `name`, for GPUs of this compute capability."""
    from numba_cuda_mlir import compiler, cuda, types

    from flwr_faaa.engine.cuda.kernels import get_kernels

    def convert_annotation(annotation: Any) -> Any:
        if annotation is int:
            return types.int64
        element = get_args(annotation)[1]
        return types.CPointer(getattr(types, precision if element == "precision" else element))

    kernel = get_kernels(precision)[name]
    structures = [
        parameter.annotation for parameter in inspect.signature(kernel).parameters.values()
    ]
    arguments = [
        types.BaseTuple.from_types([*map(convert_annotation, cls.__annotations__.values())], cls)
        for cls in structures
    ]
    max_threads = 1 << MAX_TILE_BITS - REGISTER_BITS
    compiled_kernel = cuda.jit(kernel, cc=capability, launch_bounds=max_threads)
    metadata = compiler.compile_result(compiled_kernel, types.void(*arguments)).metadata
    return metadata["func_name"], bytes(metadata["cubin"])


def load_kernel(name: str, precision: str, capability: tuple[int, int]) -> tuple[str, bytes]:
    """`compile_kernel`, cached in the user's cache directory if that is writable."""
    key = "{}-{}-sm{}{}-{}".format(
        name, precision, *capability, hash_sources(Path(__file__).parent)
    )
    path = platformdirs.user_cache_path("flwr-faaa") / "cuda" / key
    with suppress(OSError):
        encoded_symbol, _, cubin = path.read_bytes().partition(b"\n")
        return encoded_symbol.decode(), cubin
    symbol, cubin = compile_kernel(name, precision, capability)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(symbol.encode() + b"\n" + cubin)
        Path(file.name).replace(path)
    return symbol, cubin
