"""Reads a case's data.json, and applies it to the case."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import onnx
from msgspec.structs import replace

from onnx_matrix.cases.case import (
    DEFAULT_ATOL,
    DEFAULT_RTOL,
    Allowance,
    Bound,
    Case,
    OutputOverrides,
    RequestedSize,
)
from onnx_matrix.cases.content import BrokenCaseError
from onnx_matrix.cases.output_rules import infer_output_rules
from onnx_matrix.protocol.model_backend import get_required_inputs
from onnx_matrix.system.errors import format_suggestion
from onnx_matrix.system.sizes import parse_size
from onnx_matrix.system.validation import format_validation_error

_Size = Annotated[int, msgspec.Meta(ge=0)]
_SizeRange = Annotated[str, msgspec.Meta(pattern=r"^\d+:\d+$")]


class Settings(msgspec.Struct, forbid_unknown_fields=True):
    """The keys of data.json."""

    rtol: Bound | None = None
    atol: Bound | None = None
    precision: Literal["", "float32", "float16", "bfloat16", "quantized"] = ""
    shapes: dict[str, tuple[_Size | _SizeRange, ...] | _Size | _SizeRange] = {}
    ranges: dict[str, tuple[float, float]] = {}
    outputs: dict[str, OutputOverrides] = {}
    allowance: Allowance | None = None
    runs: Annotated[int, msgspec.Meta(ge=1, le=1000)] | None = None
    # onnx writes these for its `real` cases, to say where the model is from.
    url: str | None = None
    model_name: str | None = None

    def __post_init__(self) -> None:
        if self.precision and (self.rtol, self.atol) != (None, None):
            raise ValueError('"precision" replaces "rtol" and "atol". Give one or the other.')
        self.parse_shapes()

    def parse_shapes(self) -> dict[str, tuple[RequestedSize, ...]]:
        """Return `shapes` in the form of `--shape`. Raise ValueError for an invalid range."""
        return {
            name: tuple(
                parse_size(str(x)) for x in (shape if isinstance(shape, tuple) else [shape])
            )
            for name, shape in self.shapes.items()
        }

    def apply_to(self, case: Case, is_user_model: bool = False) -> Case:
        """Return `case` with these settings. A user's model has no default `rtol` and `atol`."""
        has_explicit_tolerance = self.rtol is not None or self.atol is not None
        return replace(
            case,
            rtol=DEFAULT_RTOL if self.rtol is None else self.rtol,
            atol=DEFAULT_ATOL if self.atol is None else self.atol,
            has_derived_tolerance=bool(self.precision)
            or (is_user_model and not has_explicit_tolerance),
            precision=self.precision,
            allowance=self.allowance or case.allowance,
            runs=self.runs or case.runs,
        )

    def apply_with_output_rules(self, case: Case, model: onnx.ModelProto) -> Case:
        """Return the `case` of a user's `model` with these settings and a rule for each output.

        Raise BrokenCaseError if `outputs` names an output or a mask that `model` lacks.
        """
        rules, input_names = (
            infer_output_rules(model),
            [value.name for value in get_required_inputs(model.graph)],
        )
        case = self.apply_to(case, is_user_model=True)
        for name, overrides in _expand_patterns(self.outputs, list(rules)).items():
            if overrides.mask and overrides.mask not in input_names:
                hint = format_suggestion(overrides.mask, input_names)
                raise BrokenCaseError(
                    f'data.json: the model has no input "{overrides.mask}".{hint}'
                )
            rules[name] = replace(
                rules[name],
                overrides=overrides,
                mask_input=input_names.index(overrides.mask) if overrides.mask else None,
            )
        return replace(case, outputs=rules)


def _expand_patterns(
    rules: dict[str, OutputOverrides], names: list[str]
) -> dict[str, OutputOverrides]:
    """Return the rule of each of the outputs `names` that a key of `rules` matches.

    In a key, "*" matches any text. An output's own name comes first, and then the key with the most
    other characters. Raise BrokenCaseError for a key that matches nothing, or for a tie.
    """
    keys_by_name = defaultdict[str, list[str]](list)
    for key in rules:
        pattern = re.compile(".*".join(map(re.escape, re.split(r"\*+", key))), re.DOTALL)
        if not (matches := [key] if key in names else list(filter(pattern.fullmatch, names))):
            subject = "output that matches" if "*" in key else "output"
            raise BrokenCaseError(
                f'data.json: the model has no {subject} "{key}".{format_suggestion(key, names)}'
            )
        for name in matches:
            keys_by_name[name].append(key)
    expanded = {}
    for name, keys in keys_by_name.items():
        ranks = {key: (key == name, len(key.replace("*", ""))) for key in keys}
        best, *tied = (key for key in keys if ranks[key] == max(ranks.values()))
        if other := next((key for key in tied if rules[key] != rules[best]), None):
            raise BrokenCaseError(
                f'data.json: "{best}" and "{other}" both match the output "{name}". Give it a rule '
                "under its own name."
            )
        expanded[name] = rules[best]
    return expanded


def read_settings(paths: Iterable[Path]) -> Settings:
    """Return the settings in the data.json among `paths`, or the defaults if there is none.

    Raise BrokenCaseError if it is invalid.
    """
    if not (files := [path for path in paths if path.name.casefold() == "data.json"]):
        return Settings()
    file, *duplicates = files
    if duplicates:
        raise BrokenCaseError(f"{file.name} is there twice, in different letter case")
    try:
        text = file.read_text("utf-8-sig")
        settings = msgspec.json.decode(text, type=Settings)
        json.loads(text, object_pairs_hook=_check_unique_keys)  # msgspec keeps a key's last value.
    except msgspec.ValidationError as error:
        raise BrokenCaseError(f"{file.name}: {format_validation_error(error, Settings)}") from error
    except ValueError as error:
        raise BrokenCaseError(f"{file.name}: {error}") from error
    return settings


def _check_unique_keys(pairs: list[tuple[str, Any]]) -> None:
    """Raise ValueError if a key occurs twice in the JSON object `pairs`."""
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f'duplicate key "{key}"')
