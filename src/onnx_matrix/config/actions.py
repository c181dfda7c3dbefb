"""argparse actions that reject a repeated option whose values conflict."""

import argparse
from typing import Any

# Comparing with the default would miss `--threads 1 --threads 4`.
_PARSED_OPTIONS = "onnx_matrix_parsed_options"


class StoreOnce(argparse.Action):
    """Store a value. The option may be repeated only with an equal one."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        parsed_options = getattr(namespace, _PARSED_OPTIONS, ())
        if self.dest in parsed_options and (previous := getattr(namespace, self.dest)) != values:
            raise argparse.ArgumentError(
                self, f'given twice, as "{previous}" and "{values}". It takes one value.'
            )
        setattr(namespace, _PARSED_OPTIONS, (*parsed_options, self.dest))
        setattr(namespace, self.dest, values)


class AppendOncePerName(argparse.Action):
    """Append a (name, value) pair. A name may be repeated only with an equal value."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        name, value = values
        pairs = getattr(namespace, self.dest)
        if (previous := dict(pairs).get(name, value)) != value:
            raise argparse.ArgumentError(
                self,
                f'"{name}" is given twice, as {list(previous)} and {list(value)}. '
                "A run takes one value for each name.",
            )
        setattr(namespace, self.dest, [*pairs, values])
