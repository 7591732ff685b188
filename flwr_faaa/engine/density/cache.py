"""The encoded states of recent rows, within one memory limit for the whole process."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np

from flwr_faaa.engine.resources import get_memory_limit

_MEMORY_FRACTION = 0.25
_RESERVED_FRACTION = 0.15
_UNCHECKED_BYTES = 128 << 20
_ENTRY_OVERHEAD_BYTES = 512
_ADMISSION_INTERVAL = 16


class StoredState(NamedTuple):
    """Components of a state, and their address for the kernels."""

    address: int
    values: np.ndarray


def get_cache_capacity(byte_count: int) -> int:
    """The bytes that all `StateCache`s may hold together, given that they hold `byte_count`."""
    capacity = _MEMORY_FRACTION * get_memory_limit()
    if byte_count > _UNCHECKED_BYTES:  # other processes, such as a sweep's workers, have caches too
        import psutil

        spare = psutil.virtual_memory().available - _RESERVED_FRACTION * get_memory_limit()
        capacity = min(capacity, max(_UNCHECKED_BYTES, byte_count + spare))
    return int(capacity)


class _SharedStore:
    """Evicts the least recently used states, whichever program they belong to.

    A repeated scan of more rows than fit would evict each row before its next use. So only one new
    state in `_ADMISSION_INTERVAL` may evict a state of the same program.
    """

    def __init__(self) -> None:
        self.entries: OrderedDict[tuple[int, bytes], StoredState] = OrderedDict()
        self.byte_count = 0
        self.lock = threading.RLock()
        self._conflicts = count(1)

    def add_entry(self, key: tuple[int, bytes], state: StoredState, capacity: int) -> None:
        self.remove_entry(key)
        self.entries[key] = state
        self.byte_count += state.values.nbytes + len(key[1]) + _ENTRY_OVERHEAD_BYTES
        while self.byte_count > capacity:
            oldest = next(iter(self.entries))
            is_conflict = oldest[0] == key[0] and key in self.entries
            is_rejected = is_conflict and next(self._conflicts) % _ADMISSION_INTERVAL
            self.remove_entry(key if is_rejected else oldest)

    def remove_entry(self, key: tuple[int, bytes]) -> None:
        if (state := self.entries.pop(key, None)) is not None:
            self.byte_count -= state.values.nbytes + len(key[1]) + _ENTRY_OVERHEAD_BYTES

    def remove_owner(self, owner: int) -> None:
        with self.lock:
            for key in [*self.entries]:
                if key[0] == owner:
                    self.remove_entry(key)


_store = _SharedStore()
_owner_ids = count()


class StateCache:
    """One program's states by the bytes of their input rows. They are freed with the cache."""

    def __init__(self) -> None:
        self._owner = next(_owner_ids)
        weakref.finalize(self, _store.remove_owner, self._owner).atexit = False

    def get_states(self, rows: Iterable[bytes]) -> list[StoredState | None]:
        """The state of each row, or None."""
        states = []
        with _store.lock:
            for row in rows:
                states.append(state := _store.entries.get(key := (self._owner, row)))
                if state is not None:
                    _store.entries.move_to_end(key)
        return states

    def add_states(self, rows: Sequence[bytes], matrix: np.ndarray) -> list[StoredState]:
        """Store a copy of each row of `matrix`, so that each can be freed alone."""
        states = [StoredState(values.ctypes.data, values) for values in map(np.copy, matrix)]
        with _store.lock:
            capacity = get_cache_capacity(_store.byte_count)
            for row, state in zip(rows, states, strict=True):
                _store.add_entry((self._owner, row), state, capacity)
        return states


_caches: weakref.WeakValueDictionary[bytes, StateCache] = weakref.WeakValueDictionary()


def get_shared_cache(digest: bytes) -> StateCache:
    """The cache of all live simulators of one program, such as a server's and its clients'."""
    return _caches.setdefault(digest, StateCache())
