"""Plans: which cases to run, on which backend, and against which oracle."""

import functools
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict, Unpack

import msgspec
from msgspec.structs import replace

from onnx_matrix.backends import machine
from onnx_matrix.backends.backend import Backend
from onnx_matrix.backends.catalog import find_backend
from onnx_matrix.backends.user_code import is_source_reference, make_user_backend
from onnx_matrix.cases.case import Case
from onnx_matrix.cases.selection import Selection, Shard, make_selection, resolve_cases_argument
from onnx_matrix.cases.suite import SelectedCases, load_all_suites, select_cases
from onnx_matrix.config.metrics import Metric
from onnx_matrix.config.project import Project
from onnx_matrix.execution.client import Worker
from onnx_matrix.expectations import file as expectation_file
from onnx_matrix.expectations.file import ExpectationFile
from onnx_matrix.expectations.verdict import Expectations
from onnx_matrix.records.record import RunContext
from onnx_matrix.records.result import REFERENCE_NAME
from onnx_matrix.runner.default_selection import complete_selection
from onnx_matrix.runner.input_function import resolve_input_function
from onnx_matrix.system.declarations import DEFAULTS_DIRECTORY
from onnx_matrix.system.errors import UsageError, resolve_name
from onnx_matrix.system.files import format_path
from onnx_matrix.system.sizes import format_shape


class OracleSettings(msgspec.Struct, frozen=True):
    """Where the expected outputs come from: those stored with each case, or another backend."""

    backend: Backend | None = None
    replaces_stored: bool = True  # Otherwise it runs only the cases that need an oracle.
    original: Case | None = None  # The model that it runs instead of each of the user's models.
    is_reference: bool = False  # Whether the exact answer replaces every stored output.
    is_source: bool = False  # Whether `backend` runs the source that the models were exported from.

    def applies_to(self, case: Case) -> bool:
        """Return whether `backend` computes the expected outputs of `case`."""
        return bool(self.backend) and (self.replaces_stored or case.needs_oracle)


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    """The immutable settings of one backend's run. `make_plan` validates them."""

    subject: Backend
    oracle: OracleSettings = OracleSettings()
    expectations: ExpectationFile = ExpectationFile()
    selection: Selection = Selection()
    shard: Shard = Shard()

    metrics: tuple[tuple[Metric, Backend], ...] = ()  # Each with the backend of its function.
    max_accuracy_loss: float | None = None
    timeout: float | None = None  # The user's --timeout, which the backends have too.
    worker_count: int | None = None  # The default suits the cases and the machine.
    remotes: tuple[str, ...] = ()  # Workers on other machines, as pytest-xdist specifies them.
    should_retry: bool = True  # Whether an unexpected result is retried in a fresh worker.
    shows_values: bool = False  # Whether the results of a user's cases quote their tensors.
    debugger: tuple[str, ...] | None = None  # A command to run the worker under; empty for pdb.

    output_directory: str = ""
    command: tuple[str, ...] = ()  # The arguments of `run` that reproduce a case's result.
    baseline: str = ""  # The `--baseline` of `qualify`, as the user typed it.
    # The parent of the built-in adapters' directory, on the machine that made the plan.
    defaults_directory: str = str(DEFAULTS_DIRECTORY)

    @property
    def record_directory(self) -> Path:
        """The directory of the subject's record."""
        return Path(self.output_directory, self.subject.name)

    def select_cases(self) -> SelectedCases:
        """Return all the selected cases, before `shard` is applied."""
        selection = resolve_input_function(self.selection, self.timeout)
        return select_cases(selection, self.subject.device)

    @property
    def backends(self) -> list[Backend]:
        """The subject, and then the oracle's backend if there is one."""
        return [self.subject, *filter(None, [self.oracle.backend])]

    def launch_workers(self, worker_count: int) -> list[Worker]:
        """Start and return the subject's worker and any oracle's, without waiting for them.

        `worker_count` workers share the machine. With a `debugger`, no process is started.
        """
        for backend in self.backends:
            machine.find_required_gpu(backend)
        workers = [Worker(backend, worker_count) for backend in self.backends]
        for worker in workers if self.debugger is None else ():
            worker.launch_process()
        return workers

    def resolve_expectations(self, run_context: RunContext) -> Expectations:
        """Return the expectations that apply in `run_context`, with the subject's `xfail`."""
        subject = self.subject
        xfail = functools.partial(subject.find_reason, subject.xfail) if subject.xfail else None
        return Expectations(self.expectations, run_context, xfail)


class PlanOptions(TypedDict, total=False):
    """The keyword arguments of `make_plan` that all entry points share."""

    selection: Selection
    python: str
    against: str
    original: str
    metrics: tuple[Metric, ...]
    max_accuracy_loss: float | None
    timeout: float | None
    shard: Shard
    workers: int | None
    remotes: tuple[str, ...]
    out: Path | None
    show_values: bool


def make_plan(
    project: Project,
    name: str,
    *,
    baseline: str = "",
    recorded_as: str = "",
    builds_subject: bool = True,
    **options: Unpack[PlanOptions],
) -> Plan:
    """Return the plan for the backend `name`. Raise UsageError for bad options or configuration.

    This happens before any record is replaced. `baseline` is an oracle for only the cases that need
    one. `recorded_as` overrides the backend's name in the record. Source trees are built here, so
    that all workers get the same build. Set `builds_subject` to False if the subject will not run.
    """
    timeout, against = options.get("timeout"), options.get("against", "")
    subject = _override_timeout(find_backend(project, name, options.get("python", "")), timeout)
    for suite in (suite for rule in subject.rules for suite in rule.suites):
        resolve_name("suite", suite, load_all_suites(), location=f"the rules of {subject.name}")
    selection, oracle = options.get("selection", Selection()), OracleSettings()
    selection = replace(selection, onnx=selection.onnx or subject.onnx)
    expectations = expectation_file.load_effective_expectations(project, subject.name)
    selection = complete_selection(project, subject, expectations, selection)
    if against == REFERENCE_NAME:
        oracle = OracleSettings(is_reference=True)
    elif oracle_name := against or (selection.cases and baseline):
        oracle = OracleSettings(
            _override_timeout(find_backend(project, oracle_name), timeout), bool(against)
        )
        if against and oracle.backend == subject and not options.get("original"):
            raise UsageError(
                f"--against {against}: a backend proves nothing by agreeing with itself"
            )
    if location := options.get("original"):
        if not (requested := options.get("selection", Selection())).cases or requested.suites:
            raise UsageError(
                "--original is for the changed models that --cases names, and no suite"
            )
        selection = replace(selection, casts_inputs=bool(selection.inputs))
        if not is_source_reference(location):
            original = _select_original(location, resolve_input_function(selection, timeout))
            oracle = OracleSettings(oracle.backend or subject, True, original)
        elif against:
            raise UsageError("the source gives the expected outputs, so --against is not needed")
        else:
            source = make_user_backend(project, "--original", location, timeout)
            oracle = OracleSettings(source, is_source=True)
    if has_owner_limits(options) and not selection.cases:
        raise UsageError("--metric and --max-accuracy-loss are for the models that --cases names")
    metrics = tuple(
        (metric, make_user_backend(project, "--metric", metric.target, timeout))
        for metric in options.get("metrics", ())
    )
    subject = replace(subject, name=recorded_as or subject.name)
    if not options.get("remotes"):  # Another machine builds its own copy.
        subject = machine.pin_sources(subject) if builds_subject else subject
        oracle = replace(oracle, backend=oracle.backend and machine.pin_sources(oracle.backend))
    return Plan(
        subject=subject,
        oracle=oracle,
        expectations=expectations,
        selection=selection,
        shard=options.get("shard", Shard()),
        metrics=metrics,
        max_accuracy_loss=options.get("max_accuracy_loss"),
        timeout=timeout,
        worker_count=options.get("workers"),
        remotes=options.get("remotes", ()),
        shows_values=options.get("show_values", False),
        output_directory=str(options.get("out") or project.reports_directory),
        baseline=baseline,
        command=(name, *_format_arguments(options)),
    )


def make_plans(
    project: Project, names: Sequence[str], **options: Unpack[PlanOptions]
) -> list[Plan]:
    """Return one plan for each distinct backend in `names`.

    If the oracle is one of several `names`, it is itself compared with the stored outputs. Raise
    UsageError if two backends would have the same record directory.
    """
    against, plans = options.get("against"), dict[Path, Plan]()
    oracle = (
        find_backend(project, against)
        if against and against != REFERENCE_NAME and len(set(names)) > 1
        else None
    )
    for name in names:
        is_oracle = oracle and oracle == find_backend(project, name, options.get("python", ""))
        plan = make_plan(project, name, **(options | {"against": ""} if is_oracle else options))
        if (other := plans.setdefault(plan.record_directory, plan)).subject != plan.subject:
            raise UsageError(
                f"{other.command[0]} and {name} would both be recorded as "
                f"{plan.record_directory.name}. "
                "Rename one, or run each with an --out of its own."
            )
    return list(plans.values())


def parse_options(parsed: Namespace) -> PlanOptions:
    """Return the plan options in `parsed`, from the command line or pytest. Some may be absent."""
    arguments = vars(parsed)
    return PlanOptions(
        selection=make_selection(parsed),
        python=arguments.get("python", ""),
        against=arguments.get("against", ""),
        original=resolve_cases_argument(arguments["original"]) if arguments.get("original") else "",
        metrics=tuple(arguments.get("metric", ())),
        max_accuracy_loss=arguments.get("max_accuracy_loss"),
        timeout=arguments.get("case_timeout"),
        shard=Shard(*arguments.get("shard", ())),
        workers=arguments.get("workers"),
        remotes=tuple(arguments.get("tx", ())),
        out=arguments.get("out"),
        show_values=arguments.get("show_values", False),
    )


def has_owner_limits(options: PlanOptions) -> bool:
    """Return whether `options` have --metric or --max-accuracy-loss."""
    return bool(options.get("metrics")) or options.get("max_accuracy_loss") is not None


def _select_original(location: str, selection: Selection) -> Case:
    """Return the one model at `location`, with the options for inputs that `selection` has."""
    if "://" not in location and not Path(location).exists():
        raise UsageError(f"--original {format_path(Path(location))}: no such file or directory")
    originals = select_cases(
        replace(selection, suites=(), cases=(location,), include=(), exclude=(), ops=())
    ).cases
    if len(originals) > 1:
        raise UsageError(
            f"--original takes one model, and {format_path(Path(location))} has {len(originals):,}"
        )
    return originals[0]


def _override_timeout(backend: Backend, timeout: float | None) -> Backend:
    """Return `backend` with `timeout`, if set, as the timeout of every case."""
    if not timeout:
        return backend
    rules = tuple(replace(rule, timeout=None) for rule in backend.rules)
    return replace(backend, timeout=timeout, rules=rules)


def _format_arguments(options: PlanOptions) -> list[str]:
    """Return the flags and values of `onnx-matrix run` that reproduce a case under `options`."""
    selection, timeout = options.get("selection", Selection()), options.get("timeout")
    max_loss = options.get("max_accuracy_loss")
    pairs = [
        ("--python", options.get("python")),
        ("--against", options.get("against")),
        ("--original", options.get("original")),
        *(("--metric", str(metric)) for metric in options.get("metrics", ())),
        ("--max-accuracy-loss", "" if max_loss is None else str(max_loss)),
        ("--onnx", selection.onnx),
        ("--timeout", f"{timeout:f}".rstrip("0").rstrip(".") if timeout else ""),
        *(
            ("--cases", location if "://" in location else format_path(Path(location)))
            for location in selection.cases
        ),
        *(
            ("--shape", f"{name}={format_shape(shape, ',')}")
            for name, shape in selection.shapes.items()
        ),
        *(("--range", f"{name}={low}:{high}") for name, (low, high) in selection.ranges.items()),
        ("--inputs", selection.inputs and format_path(Path(selection.inputs))),
    ]
    return [argument for flag, value in pairs if value for argument in (flag, value)]
