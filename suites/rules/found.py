"""One small case for each runtime bug that `fuzz` has found, or that others have reported.

found.txt has the graphs in ONNX's text syntax. Each input is fed its initializer's value.
"""

import re
from collections.abc import Iterator
from pathlib import Path

import onnx
from kit import Case, make_bounded_case
from onnx_matrix_worker.reference.graph import from_proto


def cases() -> Iterator[Case]:
    text = Path(__file__).with_suffix(".txt").read_text(encoding="utf-8")
    for block in re.split(r"\n{2,}", text.strip()):
        model = onnx.parser.parse_model(block)
        graph = from_proto(model.graph)
        inputs = {name: graph.constants[name] for name in graph.inputs}
        weights = [tensor for tensor in model.graph.initializer if tensor.name not in inputs]
        model.graph.ClearField("initializer")
        model.graph.initializer.extend(weights)
        # Two data sets, since a bug may depend on state from the first run.
        yield make_bounded_case(model.graph.name, model, [list(inputs.values())] * 2)
