"""`onnx-matrix reduce`: shrink a failing case and write a bug report."""

import tempfile
from argparse import Namespace
from pathlib import Path

from onnx_matrix.cases.graphs import iterate_nodes
from onnx_matrix.cases.loading import open_case
from onnx_matrix.cases.suite import get_single_case
from onnx_matrix.config.project import find_project
from onnx_matrix.reduction.bug_report import describe_optimizer_bisection, write_bug_report
from onnx_matrix.reduction.realism import describe_realism
from onnx_matrix.reduction.reducer import NUMPY_BACKEND, StopReason, reduce_case
from onnx_matrix.reduction.release_section import format_bisect_command
from onnx_matrix.reports import messages
from onnx_matrix.runner.plan import make_plan, parse_options
from onnx_matrix.system.errors import ExitStatus, UsageError
from onnx_matrix.system.files import format_path
from onnx_matrix.system.text import escape_control_characters


def main(options: Namespace) -> ExitStatus:
    """Reduce the selected failing case, and write it with a bug report to --out.

    Return UNFINISHED if the search is interrupted. Raise UsageError if --out is not empty.
    """
    output_directory: Path = options.out.resolve()
    if output_directory.exists() and (
        output_directory.is_file() or any(output_directory.iterdir())
    ):
        raise UsageError(f"{format_path(output_directory)} is not empty. Name a new directory.")
    project = find_project()
    plan = make_plan(
        project, options.backend, **parse_options(options) | {"against": "", "out": None}
    )
    backend, oracle = plan.subject, NUMPY_BACKEND
    if options.against:
        oracle = make_plan(project, options.against, timeout=options.case_timeout).subject
    with open_case(get_single_case(plan.select_cases().cases)) as (case, case_data):
        reduction = reduce_case(
            backend, oracle, case, case_data, options.budget, prefers_oracle=bool(options.against)
        )
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(
        prefix=f".{output_directory.name}.", dir=output_directory.parent, ignore_cleanup_errors=True
    ) as temporary_directory:
        write_bug_report(bug_directory := Path(temporary_directory, "bug"), reduction.bug)
        # Move files instead of replacing the directory, which may be the working directory.
        output_directory.mkdir(exist_ok=True)
        for path in bug_directory.iterdir():
            path.replace(output_directory / path.name)
    nodes = list(iterate_nodes(reduction.bug.model.graph.node))
    ops = ", ".join(node.op_type for node in nodes[:8])
    lines = [
        f"{case.id}: {reduction.original_node_count:,} nodes -> {len(nodes):,} "
        f"({ops}), still {messages.format_outcome(reduction.bug.result)}",
        reduction.stop_reason
        and f"The search was ended by {reduction.stop_reason}; this is the best so far.",
        describe_optimizer_bisection(reduction.bug),
        " ".join(describe_realism(reduction.bug.realism)),
        f"The case, repro.py and report.md are in {format_path(output_directory)}",
        (command := format_bisect_command(backend, format_path(output_directory)))
        and f"To add the release in which it began: {command}",
    ]
    print(escape_control_characters("\n".join(filter(None, lines))))
    return (
        ExitStatus.UNFINISHED if reduction.stop_reason is StopReason.INTERRUPTION else ExitStatus.OK
    )
