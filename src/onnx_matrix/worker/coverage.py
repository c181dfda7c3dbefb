"""Calls an adapter's optional coverage hooks."""

from __future__ import annotations

from typing import Any

from ..protocol.messages import ListCoverage, TraceCoverage


class CoverageHooks:
    """Calls the hooks, and remembers which names they have returned in this process."""

    def __init__(self) -> None:
        self._reached: set[str] = set()

    def list_features(
        self, backend: Any, device: str, request: ListCoverage
    ) -> dict[str, list[str]] | None:
        """Return every feature of `backend` by kind, or None if it does not list them."""
        # An inherited hook does not count, since a subclass may prepare models in another way.
        if isinstance(backend, type) and "list_coverage" not in vars(backend):
            return None
        hook = getattr(backend, "list_coverage", None)
        return _convert_features(hook(device, **request.options) or {}) if hook else None

    def trace_model(
        self, backend: Any, device: str, request: TraceCoverage, model: Any
    ) -> dict[str, list[str]]:
        """Return the features of `backend` that `model` reaches, by kind."""
        features = _convert_features(
            backend.trace_coverage(model, self._reached, device, **request.options)
        )
        self._reached.update(*features.values())
        return features


def _convert_features(features: Any) -> dict[str, list[str]]:
    return {str(kind): list(map(str, names)) for kind, names in features.items()}
