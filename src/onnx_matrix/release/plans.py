"""Chooses the cases of a qualification, and makes the plan of each of its backends."""

from collections.abc import Sequence

from msgspec.structs import replace

from onnx_matrix.backends.catalog import find_backend, list_backend_names
from onnx_matrix.cases.case import FUZZ_SUITE
from onnx_matrix.cases.selection import PINNED_ONNX, Selection, resolve_cases_argument
from onnx_matrix.cases.suite import load_all_suites
from onnx_matrix.config.project import Project
from onnx_matrix.expectations.file import load_effective_expectations
from onnx_matrix.runner.default_selection import add_findings
from onnx_matrix.runner.plan import Plan, PlanOptions, make_plan, make_plans
from onnx_matrix.system.errors import UsageError, resolve_name


def add_required_cases(
    project: Project, selection: Selection, has_original: bool, takes_all_suites: bool
) -> Selection:
    """Return `selection` with the project's required suites, and its models if it names none.

    With `takes_all_suites`, a `selection` that names no suite and no model gets every suite.
    """
    is_default_selection = not selection.suites and not selection.cases and not has_original
    suites = (
        ("all",)
        if is_default_selection and takes_all_suites
        else (*(() if has_original else project.settings.required_suites), *selection.suites)
    )
    if is_default_selection and project.case_locations and not suites:
        suites = tuple(name for name, suite in load_all_suites().items() if suite.is_default)
    suites += (FUZZ_SUITE,) * (is_default_selection and bool(suites))
    return replace(
        selection,
        suites=suites,
        cases=selection.cases or tuple(map(resolve_cases_argument, project.case_locations)),
    )


def make_qualification_plans(
    project: Project,
    pair: tuple[str, str] | None,
    backends: Sequence[str],
    options: PlanOptions,
    is_stored: bool,
) -> list[Plan]:
    """Return the plans of the baseline and the candidate in `pair`, or else of each backend.

    A pair has the candidate's selection. That includes the baseline's adopted findings, unless the
    evidence `is_stored`, since `run` does not give those to the candidate.
    Raise UsageError if no backend is named, or if `pair` names one backend twice.
    """
    if not pair:
        if not (names := backends or project.settings.required_backends):
            raise UsageError(
                "name a --baseline and a --candidate, or list required_backends under "
                "[tool.onnx-matrix] in pyproject.toml"
            )
        return make_plans(project, names, **options)
    # --python applies to a candidate that was built from source; the baseline is a release.
    baseline, candidate = (
        find_backend(project, pair[0]),
        find_backend(project, pair[1], options.get("python", "")),
    )
    if baseline == candidate:
        raise UsageError("the baseline and the candidate are the same backend")
    record_name = f"{candidate.name}@candidate" if candidate.name == baseline.name else ""
    selection = make_plan(project, pair[1], **options).selection
    if baseline.onnx and not selection.onnx:
        selection = replace(selection, onnx=PINNED_ONNX)
    if not is_stored:
        expectations = load_effective_expectations(project, baseline.name)
        own = add_findings(project, baseline, expectations, replace(selection, findings={}))
        selection = replace(selection, findings=own.findings | selection.findings)
    options["selection"] = selection
    baseline_plan = make_plan(project, pair[0], **options | {"python": ""})
    plan = make_plan(project, pair[1], baseline=pair[0], recorded_as=record_name, **options)
    # `make_plan` adds the baseline's own suites and findings to a selection that has none.
    return [replace(baseline_plan, selection=plan.selection), plan]


def validate_pass_rate_names(project: Project, plans: list[Plan]) -> None:
    """Raise UsageError if a key of `min_pass_rate` names no backend, and so would never apply."""
    rates = project.settings.min_pass_rate
    names = {*list_backend_names(project), *(plan.subject.family for plan in plans)}
    for key in rates if isinstance(rates, dict) else ():
        resolve_name("backend", key, names, location=f"{project.settings_location}.min_pass_rate")
