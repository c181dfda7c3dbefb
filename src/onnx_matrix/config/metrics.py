"""Parses the argument of `--metric`: a function, and its limits."""

import argparse
import math
from pathlib import Path

import msgspec

_EXAMPLE = "file.py:function,min=0.9. The limits are min, max, max-drop and max-rise"


class Metric(msgspec.Struct, frozen=True):
    """A function that scores a model's outputs, and the limits on that score."""

    target: str
    min: float | None = None
    max: float | None = None
    # These are relative to the score of the other side.
    max_drop: float | None = None
    max_rise: float | None = None

    def __str__(self) -> str:
        limits = [
            f"{key.replace('_', '-')}={value!r}"
            for key, value in msgspec.structs.asdict(self).items()
            if key != "target" and value is not None
        ]
        return ",".join([self.target, *limits])


def parse_metric(text: str) -> Metric:
    """Parse FILE.py:FUNCTION,LIMIT=X[,LIMIT=X...]. Raise ArgumentTypeError if it is invalid."""
    path, _, rest = text.rpartition(".py:")
    name, *items = (item.strip() for item in rest.split(","))
    if not path or not name or not items:
        raise argparse.ArgumentTypeError(f'"{text}" needs a function and a limit, as in {_EXAMPLE}')
    limits: dict[str, float] = {}
    for item in items:
        key, _, number = (part.strip() for part in item.partition("="))
        field = key.casefold().replace("-", "_")
        try:
            value = float(number)
        except ValueError:
            value = math.nan
        if field not in Metric.__struct_fields__[1:] or not math.isfinite(value):
            raise argparse.ArgumentTypeError(f'"{item}" is no limit such as that in {_EXAMPLE}')
        if field in limits:
            raise argparse.ArgumentTypeError(f'"{text}" gives {key} twice')
        limits[field] = value
    if limits.get("min", -math.inf) > limits.get("max", math.inf):
        raise argparse.ArgumentTypeError(f'in "{text}", min is above max')
    return Metric(f"{Path(path + '.py').expanduser().absolute()}:{name}", **limits)
