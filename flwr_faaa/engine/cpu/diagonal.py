"""Applies a long run of diagonal rotations, as in a ZZ feature map, in one pass over the state.

The run multiplies each amplitude by a phase. The phase angles are the Walsh transform of the
rotations' angles, placed at their Z masks, and are computed for one cache-sized chunk at a time.
"""

from itertools import groupby
from typing import Any

from flwr_faaa.engine.cpu.blocks import clear_buffer
from flwr_faaa.engine.cpu.rotations import get_lane_signs, get_vector_sign
from flwr_faaa.engine.cpu.simd import (
    LANES,
    fma,
    load,
    negate,
    noinline,
    offset_pointer,
    store,
)
from flwr_faaa.engine.cpu.tape_evaluation import SLOT_SIZE, compute_cos_sin
from flwr_faaa.engine.ir.scheduling import Schedule

_CHUNK_SIZE = 2048
SCRATCH_SIZE = _CHUNK_SIZE + 2 * LANES
_MIN_RUN_LENGTH = 20  # a run costs about as much as ten rotations


def mark_diagonal_runs(schedule: Schedule, num_qubits: int) -> None:
    """Set the `run_length` of the first rotation of each long diagonal run in the encoding."""
    encoding, start = schedule.rotations[: schedule.encoding_length], 0
    for is_diagonal, run in groupby((encoding["x"] == 1 << num_qubits).tolist()):
        length = len([*run])
        if is_diagonal and length >= _MIN_RUN_LENGTH:
            encoding["run_length"][start] = length
        start += length


@noinline
def apply_diagonal_run(
    rotations: Any, slots: Any, scratch: Any, state: Any, size: int, width: int, start: int
) -> None:
    """Apply the run that begins at rotation `start`. `scratch` holds `SCRATCH_SIZE` values."""
    imaginary_offset = size >> 1
    chunk_size, cos_sin = min(imaginary_offset, _CHUNK_SIZE), offset_pointer(scratch, _CHUNK_SIZE)
    for chunk in range(imaginary_offset // chunk_size):
        origin = chunk * chunk_size
        clear_buffer(scratch, chunk_size)
        for index in range(start, start + rotations[start].run_length):
            rotation = rotations[index]
            z = rotation.z * width
            position = z & (chunk_size - LANES)
            scale = get_lane_signs(z, 0.5 * rotation.sign) * get_vector_sign(origin, z)
            angle = load(slots, rotation.node * SLOT_SIZE)
            store(scratch, position, fma(scale, angle, load(scratch, position)))
        distance = LANES
        while distance < chunk_size:
            for pair in range(chunk_size // (2 * LANES)):
                low = pair * LANES + (pair * LANES & -distance)
                a, b = load(scratch, low), load(scratch, low + distance)
                store(scratch, low, a + b)
                store(scratch, low + distance, a - b)
            distance *= 2
        for vector in range(chunk_size // LANES):
            compute_cos_sin(load(scratch, vector * LANES), cos_sin)
            cosine, sine = load(cos_sin, 0), load(cos_sin, LANES)
            position = origin + vector * LANES
            real, imaginary = load(state, position), load(state, position + imaginary_offset)
            store(state, position, fma(sine, imaginary, cosine * real))
            store(state, position + imaginary_offset, fma(negate(sine), real, cosine * imaginary))
