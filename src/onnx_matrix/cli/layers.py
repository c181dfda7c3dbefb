"""`onnx-matrix layers`: show where in a graph a backend or a changed model loses accuracy."""

import json
import math
import shlex
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import msgspec

from onnx_matrix.cases.case import MODELS_SUITE, Case
from onnx_matrix.cases.suite import get_single_case
from onnx_matrix.config.project import find_project
from onnx_matrix.records.layers import (
    WRONG_OUTCOMES,
    CopyLoss,
    Layer,
    LayerComparison,
    store_layers,
)
from onnx_matrix.records.result import Outcome
from onnx_matrix.reports import console
from onnx_matrix.reports.commands import format_case_pattern
from onnx_matrix.runner.plan import Plan, make_plan, parse_options
from onnx_matrix.system.errors import ExitStatus, UsageError
from onnx_matrix.system.text import escape_control_characters, format_count

_PLOT_WIDTH, _PLOT_DECADES, _MAX_TABLE_ROWS = 72, 8, 8


def main(options: Namespace) -> ExitStatus:
    """Compare the intermediate tensors of one case with the exact ones, and store the result.

    Return FAILED if the outputs or a tensor are wrong, and OK only if all were verified.
    """
    plan = make_plan(find_project(), options.backend, **parse_options(options))
    if plan.oracle.is_source:
        raise UsageError("layers compares inner tensors, so its --original must be an ONNX model")
    case = get_single_case(plan.select_cases().cases)
    with ExitStack() as stack:
        workers = list(map(stack.enter_context, plan.launch_workers(len(plan.backends))))
        # numpy and onnx are imported here, so that it overlaps with the workers' start-up.
        from onnx_matrix.diagnosis.layers.analysis import analyze_layers

        comparison = analyze_layers(plan, case, workers)
    store_layers(comparison, Path(plan.output_directory))
    if options.json:
        print(msgspec.json.format(msgspec.json.encode(comparison)).decode())
    else:
        print(
            escape_control_characters(
                "\n".join(_format_comparison(plan, case, comparison)).lstrip("\n")
            )
        )
    if comparison.first or comparison.outcome in WRONG_OUTCOMES:
        return ExitStatus.FAILED
    is_verified = comparison.outcome is Outcome.PASS and not comparison.failure
    return ExitStatus.OK if is_verified else ExitStatus.UNFINISHED


def _format_comparison(plan: Plan, case: Case, comparison: LayerComparison) -> Iterator[str]:
    """Yield the lines of the plot and the table of each side, and the conclusion."""
    yield from _format_layers(comparison.backend, comparison.layers)
    if comparison.other:
        yield from _format_layers(comparison.other.name, comparison.other.layers)
    if loss := comparison.loss:
        yield from _format_loss(loss)
    tensors = format_count(len(comparison.layers), "tensor")
    yield f"\nCompared: {tensors}, on data set {comparison.data_set}."
    yield from comparison.iterate_conclusions()
    if comparison.vanishes and not plan.oracle.original:
        suite = [] if case.suite == MODELS_SUITE else ["--suite", case.suite]
        selection = [*suite, "--include", format_case_pattern(case.id)]
        command = ["onnx-matrix", "reduce", *plan.command, *selection, "--out", "bug"]
        yield f"To find its nodes: {shlex.join(command)}"
    if loss and loss.keep_float32:
        yield "\nFor node_block_list or nodes_to_exclude:"
        yield json.dumps(loss.keep_float32, ensure_ascii=False)
    if loss and not all(item.node for item in loss.nodes):
        yield "Nodes without a name cannot be excluded. Name them in the original."


def _format_layers(backend: str, layers: list[Layer]) -> Iterator[str]:
    """Yield the plot of the errors of `backend`, and the nodes that add the most."""
    if not layers:
        return
    yield f"\nThe error of {backend} from the exact answer:"
    yield from _format_error_plot([(layer.error, layer.is_beyond_noise) for layer in layers])
    first = next((layer for layer in layers if layer.is_beyond_noise), None)
    ranked = sorted(layers, key=lambda x: (x is not first, not x.is_beyond_noise, -x.own))
    yield from _format_table(
        "The nodes that add the most error:",
        ["tensor", "operator", "error", "inherited", "own", ""],
        [
            [x.tensor, x.op, x.error, x.inherited, x.own, "beyond the noise" * x.is_beyond_noise]
            for x in ranked
            if x.own or x.is_beyond_noise
        ],
    )


def _format_loss(loss: CopyLoss) -> Iterator[str]:
    """Yield the plot of a copy's loss, the nodes that lose the most, and those that matter."""
    if loss.tensors:
        yield f"\nThe loss of the copy's arithmetic against the original, {loss.original}:"
        kept = {item.tensor for item in loss.nodes}
        yield from _format_error_plot([(x.simulated, x.tensor in kept) for x in loss.tensors])
    ranked = sorted(loss.tensors, key=lambda item: -item.own)
    yield from _format_table(
        "The nodes that lose the most:",
        ["tensor", "operator", "exact", "simulated", "own"],
        [[x.tensor, x.op, x.exact, x.simulated, x.own] for x in ranked if x.own],
    )
    yield from _format_table(
        "The nodes that must stay float32:",
        ["node", "operator", "reason", "output error"],
        [[x.node or x.tensor, x.op, x.reason, x.output_error or ""] for x in loss.nodes],
    )


def _format_table(
    title: str, headings: list[str], rows: Sequence[Sequence[str | float]]
) -> Iterator[str]:
    """Yield `title` and a table of the first of `rows`, unless there are none."""
    if rows:
        cells = [[x if isinstance(x, str) else f"{x:.2g}" for x in row] for row in rows]
        yield f"\n{title}\n{console.format_table([headings, *cells[:_MAX_TABLE_ROWS]])}"


def _format_error_plot(points: list[tuple[float, bool]]) -> Iterator[str]:
    """Yield the lines of a logarithmic bar chart. Each of `points` is an error and a flag.

    On the axis, "^" marks each column with a flag.
    """
    count = math.ceil(len(points) / _PLOT_WIDTH)
    columns = [points[start : start + count] for start in range(0, len(points), count)]
    for decade in range(_PLOT_DECADES):
        marks = (" #"[max(column)[0] >= 10.0**-decade] for column in columns)
        yield f"{f'1e-{decade}' if decade else '1':>5} |{''.join(marks)}".rstrip()
    marks = ("-^"[any(is_marked for _, is_marked in column)] for column in columns)
    yield f"      +{''.join(marks)}"
