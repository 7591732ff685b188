"""The sizes beyond which input is rejected. docs/data.md lists them."""

from flwr_faaa.errors import InputError

MAX_ROWS = 2_000_000
MAX_LENGTH = 100_000
MAX_COLUMNS = 16_383
MAX_BASES = 1_000_000_000
MAX_NUMBERS = 100_000_000
MAX_MAGNITUDE = 1e100  # its square must stay finite
MAX_CLASSES = 256
MAX_CATEGORIES = 100
MAX_LABEL_LENGTH = 100
MAX_CLIENTS = 10_000
MAX_QUBITS = 30
MAX_AMPLITUDE_QUBITS = 14
MAX_PCA_FEATURES = 1_024
MAX_ENCODED_VALUES = 2**29
MAX_LINE = 1_000_000
MAX_ARRAY_BYTES = 2**31
MAX_IMAGE_PIXELS = 64_000_000
MAX_KMER_LENGTH = MAX_AMPLITUDE_QUBITS // 2
MAX_IMAGE_SIZE = 2 ** (MAX_AMPLITUDE_QUBITS // 2)

MAX_QPY_BYTES = 16 << 20
MAX_QPY_SECONDS = 10
MAX_QPY_MEMORY_BYTES = 1 << 30
MAX_QASM_BYTES = 1 << 20
MAX_QASM_STATEMENT = 20_000
MAX_CIRCUIT_BITS = 256
MAX_CIRCUIT_NESTING = 32
MAX_CIRCUIT_OPERATIONS = 100_000


def check_limit(count: int, limit: int, unit: str) -> None:
    """Raise `InputError` if `count` exceeds `limit`."""
    if count > limit:
        raise InputError(f"more than the limit of {limit:,} {unit}.")
