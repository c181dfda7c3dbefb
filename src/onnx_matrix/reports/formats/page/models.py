"""The page's data on whole models: each side's error, the shapes covered, and divergence."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from onnx_matrix.cases.case import InputCoverage
from onnx_matrix.records.result import REFERENCE_NAME, STORED_NAME, UNBOUNDED, Outcome, Result
from onnx_matrix.reports.decoders import format_divergence
from onnx_matrix.reports.formats.models import Table, make_model_tables
from onnx_matrix.reports.input_coverage import format_omissions, get_coverage
from onnx_matrix.reports.matrix import Matrix
from onnx_matrix.system.text import format_truncated_list

_ERROR_HEADINGS = ("model", "side", "outcome", "worst relative L2 error", "from", "limit")
_SHAPE_HEADINGS = ("model", "backend", "inputs", "sizes that ran", "values", "not covered")
_EXACT_ANSWER = "the exact answer"
_MAX_LISTED_INPUTS, _MAX_LISTED_SIZES = 6, 12


def serialize_tables(matrix: Matrix) -> list[dict[str, Any]]:
    """Return the tables of the section Models. An open case repeats its rows if `is_per_case`."""
    errors, shapes = list[list[str | int]](), list[list[str | int]]()
    for case, results in _iterate_measured_rows(matrix):
        errors += ([case, *cells] for cells in _list_errors(results))
        backends_by_cells = defaultdict(list)
        for backend, result in results.items():
            if (coverage := get_coverage(result)) and coverage.shapes:
                backends_by_cells[_format_shapes(coverage)].append(backend)
        shapes += ([case, ", ".join(names), *cells] for cells, names in backends_by_cells.items())
    per_case = [
        Table("Error from the exact answer", _ERROR_HEADINGS, errors),
        Table("Shapes covered", _SHAPE_HEADINGS, shapes),
    ]
    return [
        table._asdict() | {"is_per_case": table in per_case}
        for table in [*make_model_tables(matrix, is_for_page=True), *per_case]
        if table.rows
    ]


def serialize_divergences(matrix: Matrix) -> list[dict[str, Any]]:
    """Return the divergence of each decoder on each backend."""
    return [
        {
            "case": case,
            "backend": backend,
            "against": _name_oracle(result),
            "text": ". ".join(format_divergence(divergence)),
            "series": divergence.series,
        }
        for case, results in _iterate_measured_rows(matrix)
        for backend, result in results.items()
        if result.measures and (divergence := result.measures.divergence)
    ]


def _iterate_measured_rows(matrix: Matrix) -> Iterator[tuple[str, dict[str, Result]]]:
    """Yield each of the user's models, with its results by backend."""
    for case, row in matrix.rows.items():
        if any(result and result.notes for result in row):
            yield case, {name: x for name, x in zip(matrix.backends, row, strict=True) if x}


def _name_oracle(result: Result) -> str:
    """Return what the errors of `result` are measured from."""
    return _EXACT_ANSWER if result.against == REFERENCE_NAME else result.against or "stored outputs"


def _list_errors(results: dict[str, Result]) -> list[tuple[str, ...]]:
    """Return a row for each backend of one model, and for each other side that they compared."""
    rows, other_rows = list[tuple[str, ...]](), dict[str, tuple[str, ...]]()
    for backend, result in results.items():
        if not (metrics := result.measures) or metrics.l2_error is None:
            continue
        error = _format_error(metrics.l2_error)
        if any(item.got or item.abs_error >= UNBOUNDED for item in result.differences):
            error = _format_error(UNBOUNDED)
        rows.append((backend, result.outcome, error, _name_oracle(result), metrics.limit))
        splits = [(x.runtime_l2_error, x.copy_l2_error) for x in metrics.outputs]
        if pairs := [(a, b) for a, b in splits if a is not None and b is not None]:
            runtime_error, copy_error = (_format_error(max(x)) for x in zip(*pairs, strict=True))
            rows.append((f"{backend} alone", "", runtime_error, "the model's own exact answer", ""))
            other_rows[""] = ("the model alone", "", copy_error, result.against, "")
        for side in metrics.others:
            name = "stored outputs" if side.name == STORED_NAME else side.name
            outcome = Outcome.MISMATCH if side.is_wrong else ""
            other_rows[name] = (name, outcome, _format_error(side.l2_error), _EXACT_ANSWER, "")
    measured_sides = {(row[0], row[3]) for row in rows}
    return [*rows, *(x for x in other_rows.values() if (x[0], x[3]) not in measured_sides)]


def _format_error(error: float) -> str:
    return "a wrong type or shape, or not finite" if error >= UNBOUNDED else f"{error:.2g}"


def _format_shapes(coverage: InputCoverage) -> tuple[str, ...]:
    """Return the cells of _SHAPE_HEADINGS that follow the backend."""
    inputs = [f"{name}[{', '.join(map(str, dims))}]" for name, dims in coverage.shapes.items()]
    ranges = [f"{name} in {low}:{high}" for name, (low, high) in coverage.ranges.items()]
    sizes = [f"({text})" for text in dict.fromkeys(coverage.list_descriptions()) if text]
    is_static = not any(isinstance(x, str) for dims in coverage.shapes.values() for x in dims)
    if len(sizes) > _MAX_LISTED_SIZES:  # Such as a decoder's steps.
        values = defaultdict[str, set[int]](set)
        for name, size in (item for row in coverage.sizes for item in row.items()):
            values[name].add(size)
        sizes = [f"{name} = {_format_sizes(sorted(x))}" for name, x in values.items()]
    return (
        format_truncated_list(inputs, _MAX_LISTED_INPUTS),
        "; ".join(sizes) or ("as declared" if is_static else "none"),
        format_truncated_list(ranges, _MAX_LISTED_INPUTS),
        format_omissions(coverage).removeprefix("not covered: "),
    )


def _format_sizes(sizes: list[int]) -> str:
    """Return the sorted `sizes`, or their number and range if they are many."""
    if len(sizes) > _MAX_LISTED_SIZES:
        return f"{len(sizes):,} sizes from {sizes[0]} to {sizes[-1]}"
    return ", ".join(map(str, sizes))
