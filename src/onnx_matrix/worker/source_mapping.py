"""Matches the inputs and outputs of an exported model to those of its source."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .user_code import UserCodeError

_INPUT_ADVICE = "Return a function whose parameters have the names of the model's inputs."
_OUTPUT_ADVICE = "Return a dict whose keys are the names of the model's outputs."


def match_parameters(names: Sequence[str], signature: inspect.Signature) -> list[str] | None:
    """Return the keyword for each of the inputs `names`, or None if they are positional arguments.

    Raise UserCodeError if neither the names nor the order settle it.
    """
    parameters = list(signature.parameters.values())
    kinds = {item.kind for item in parameters}
    named = [x for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
    keywords = {item.name for item in named if item.kind is not item.POSITIONAL_ONLY}
    required = [item.name for item in named if item.default is item.empty]
    has_varargs = inspect.Parameter.VAR_POSITIONAL in kinds
    # Beside an unused parameter, **kwargs would swallow an input that was meant for it.
    takes_rest = (
        inspect.Parameter.VAR_KEYWORD in kinds
        and not has_varargs
        and all(item.name in names for item in named)
    )
    if set(required) <= set(names) and (takes_rest or set(names) <= keywords):
        return list(names)
    positional = [item.name for item in named if item.kind is not item.KEYWORD_ONLY]
    count = len(names)
    # If some optional parameters are left out, nothing shows which.
    has_count = count in (1, len(required), len(positional)) or count > len(positional)
    is_bindable = set(required) <= set(positional[:count]) and (
        has_varargs or count <= len(positional)
    )
    if has_count and is_bindable and _is_order_consistent(names, [x.name for x in named]):
        return None
    raise UserCodeError(
        f"the model's inputs ({', '.join(names)}) match its parameters "
        f"({', '.join(item.name for item in parameters)}) neither by name nor by order. "
        f"{_INPUT_ADVICE}"
    )


def select_outputs(names: Sequence[str], ignored: Sequence[str], result: Any) -> list[Any]:
    """Return the value in the nested `result` for each of the outputs `names`.

    One of `ignored` that has no value is None. Raise UserCodeError if neither the names nor the
    order settle it.
    """
    leaves = list(_iterate_leaves(result, ()))
    paths = [".".join(path) for path, _ in leaves]
    candidates = {
        name: [i for i, path in enumerate(paths) if path == name]
        or [i for i, path in enumerate(paths) if path.endswith(f".{name}")]
        for name in names
    }
    # A path such as "0" is only a position, and an exporter may number outputs as it likes.
    indices = {
        x: found[0] for x, found in candidates.items() if len(found) == 1 and not x.isdigit()
    }
    needed = [name for name in names if name not in ignored]
    if all(name in indices for name in needed):
        return [leaves[indices[name]][1] if name in indices else None for name in names]
    for order in (names, needed):
        if len(order) == len(leaves) and all(indices.get(x, i) == i for i, x in enumerate(order)):
            values = {name: value for name, (_, value) in zip(order, leaves)}
            return [values.get(name) for name in names]
    returned = ", ".join(path or "one value" for path in paths[:8]) + ", ..." * (len(paths) > 8)
    raise UserCodeError(
        f"the model's outputs ({', '.join(names[:8])}{', ...' * (len(names) > 8)}) match what it "
        f"returns ({returned or 'nothing'}) neither by name nor by order. {_OUTPUT_ADVICE}"
    )


def _is_order_consistent(names: Sequence[str], parameters: list[str]) -> bool:
    """Return whether each of `names` that is among `parameters` has the same index there."""
    return all(parameters.index(x) == index for index, x in enumerate(names) if x in parameters)


def _iterate_leaves(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield the path and the value of each leaf of `value` but None, in the exporters' order."""
    if isinstance(value, Mapping):
        items = list(value.items())
    elif dataclasses.is_dataclass(value):
        items = [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    elif isinstance(value, (tuple, list)):
        items = list(zip(getattr(value, "_fields", range(len(value))), value))
    else:
        if value is not None:
            yield path, value
        return
    for key, item in items:
        yield from _iterate_leaves(item, (*path, str(key)))
