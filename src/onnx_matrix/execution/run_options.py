"""Per-execution options, which are not part of a case."""

from typing import Any, NamedTuple


class RunOptions(NamedTuple):
    """Overrides for one execution of a case. The defaults run it as its backend's rules say."""

    backend_options: dict[str, Any] = {}  # For `prepare`. They override the backend's options.
    timeout: float | None = None  # In seconds. It overrides the backend's timeout.
    skips_transform: bool = False  # Whether a backend that has a transform runs without it.
    exposed: tuple[tuple[str, int], ...] = ()  # Intermediate tensors to output, with their types.


DEFAULT_OPTIONS = RunOptions()
