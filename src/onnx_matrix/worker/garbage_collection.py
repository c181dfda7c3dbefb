"""Runs the garbage collector at the end of each case, and rarely during one.

A model in a reference cycle must be freed during its case, so that a crash in freeing it is
attributed to that case. With the default threshold, a runtime written in Python spends a tenth of
its time on collection.
"""

import gc
from time import perf_counter

_ALLOCATION_THRESHOLD = 100_000
_YOUNG_GENERATION, _OLDEST_GENERATION = 0, 2
_FULL_COLLECTION_SECONDS = 2  # For objects that a backend releases only in a later case.


class GarbageCollector:
    """Raises the threshold of automatic collection, and collects explicitly after each case."""

    def __init__(self) -> None:
        gc.set_threshold(_ALLOCATION_THRESHOLD)
        self._last_full_time = perf_counter()
        self._counts_by_handle: dict[int, tuple[int, ...]] = {}

    def begin_case(self, handle: int) -> None:
        """Record the collection counts at the start of the case `handle`."""
        self._counts_by_handle[handle] = _get_collection_counts()

    def end_case(self, handle: int) -> None:
        """Collect the garbage of the case `handle`.

        Only the young generation is collected if no collection has promoted objects since the case
        began, and the last full collection is recent.
        """
        is_unpromoted = self._counts_by_handle.pop(handle, None) == _get_collection_counts()
        if is_unpromoted and perf_counter() - self._last_full_time < _FULL_COLLECTION_SECONDS:
            gc.collect(_YOUNG_GENERATION)
        else:
            gc.collect(_OLDEST_GENERATION)
            self._last_full_time = perf_counter()


def _get_collection_counts() -> tuple[int, ...]:
    """Return how many times each generation has been collected."""
    return tuple(generation["collections"] for generation in gc.get_stats())
