"""What a project adds to a selection: its suites, its models and its adopted findings."""

from msgspec.structs import replace

from onnx_matrix.backends.backend import Backend
from onnx_matrix.cases.case import FUZZ_SUITE
from onnx_matrix.cases.selection import Selection, resolve_cases_argument
from onnx_matrix.cases.suite import load_all_suites
from onnx_matrix.config.project import Project
from onnx_matrix.expectations.file import ExpectationFile, get_project_expectations_path
from onnx_matrix.expectations.findings import get_example_directory, list_examples


def complete_selection(
    project: Project, backend: Backend, expectations: ExpectationFile, selection: Selection
) -> Selection:
    """Return `selection` with the project's defaults, if it names no suite and no model."""
    selection = add_findings(project, backend, expectations, selection)
    if selection.suites or selection.cases:
        return selection
    suites = backend.suites or project.settings.required_suites
    cases = tuple(map(resolve_cases_argument, project.case_locations))
    if cases and not suites:
        suites = tuple(name for name, suite in load_all_suites().items() if suite.is_default)
    return replace(selection, suites=suites, cases=cases)


def add_findings(
    project: Project, backend: Backend, expectations: ExpectationFile, selection: Selection
) -> Selection:
    """Return `selection` with the findings in `expectations`, unless it names only other cases."""
    names = {name.strip().casefold() for name in selection.suites}
    if selection.findings or ((names or selection.cases) and names.isdisjoint({"all", FUZZ_SUITE})):
        return selection
    root = get_project_expectations_path(project, backend.name).parent
    findings = {
        case_id: str(get_example_directory(root, example))
        for case_id, example in sorted(list_examples(expectations).items())
    }
    return replace(selection, findings=findings)
