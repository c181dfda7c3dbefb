"""`onnx-matrix debug`: run one case in a debugger."""

import shlex
import shutil
from argparse import Namespace

from onnx_matrix.backends.catalog import find_backend
from onnx_matrix.cases.selection import make_selection
from onnx_matrix.cases.suite import get_single_case
from onnx_matrix.config.project import find_project
from onnx_matrix.expectations.file import load_effective_expectations
from onnx_matrix.records.result import NON_FAILING_OUTCOMES, Outcome
from onnx_matrix.runner.default_selection import add_findings
from onnx_matrix.runner.plan import Plan
from onnx_matrix.runner.scheduler import Scheduler
from onnx_matrix.system.errors import ExitStatus, UsageError
from onnx_matrix.system.text import escape_control_characters


def main(options: Namespace) -> ExitStatus:
    """Run the selected case under pdb or the --under command, and print its outcome."""
    backend = find_backend(project := find_project(), options.backend, options.python)
    expectations = load_effective_expectations(project, backend.name)
    debugger_command = shlex.split(options.under)
    if debugger_command and not shutil.which(debugger_command[0]):
        raise UsageError(f'--under: there is no program "{debugger_command[0]}"')
    plan = Plan(
        subject=backend,
        selection=add_findings(project, backend, expectations, make_selection(options)),
        should_retry=False,
        shows_values=True,  # It writes no record.
        debugger=tuple(debugger_command),
    )
    case = get_single_case(plan.select_cases().cases)
    with Scheduler(plan) as scheduler:
        result = scheduler.run_case(case)
    print(escape_control_characters(f"{case.id}: {result.outcome}\n{result.message}".strip()))
    if result.outcome is Outcome.INVALID:
        return ExitStatus.USAGE
    return ExitStatus.OK if result.outcome in NON_FAILING_OUTCOMES else ExitStatus.FAILED
