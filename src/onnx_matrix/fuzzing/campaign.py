"""A fuzzing campaign: it starts a runner process for each core and collects their findings."""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from onnx_matrix.backends import machine
from onnx_matrix.backends.backend import Backend
from onnx_matrix.config.project import Project
from onnx_matrix.expectations.file import ExpectationFile, get_project_expectations_path
from onnx_matrix.expectations.findings import get_example_directory
from onnx_matrix.fuzzing.transfer import pack_files, store_remote_finding, unpack_files
from onnx_matrix.records.coverage import Coverage
from onnx_matrix.records.findings import Finding, read_findings
from onnx_matrix.records.result import Outcome
from onnx_matrix.runner.plan import Plan
from onnx_matrix.runner.processes import LOCAL, RunnerProcess, receive_until, stop_processes
from onnx_matrix.runner.remote import expand_specs
from onnx_matrix.system.declarations import DEFAULTS_DIRECTORY
from onnx_matrix.system.errors import UsageError
from onnx_matrix.system.files import format_path

if TYPE_CHECKING:
    from onnx_matrix.fuzzing.seeds import Seed

_TARGET = "onnx_matrix.fuzzing.search:run_fuzz_job"


class FuzzJob(msgspec.Struct, frozen=True, kw_only=True):
    """The parameters that a FuzzWorker process receives at start-up."""

    subject: Backend
    baseline: Backend | None  # If set, only a graph that passes on it can be a finding.
    expectations: ExpectationFile = ExpectationFile()
    expectations_directory: str = ""
    seed: int
    budget: float  # In seconds.
    ops: tuple[str, ...]
    is_blind: bool = False  # Whether it neither traces nor mutates generated graphs.
    seeds: Sequence[Seed] = ()  # If there are any, they replace generated graphs.
    output_directory: str
    staging_directory: str
    worker_count: int = 1  # On its machine.
    worker_index: int = 0
    # For another machine, which has neither directory: archives of their findings, in that order.
    archives: tuple[bytes, bytes] | None = None
    defaults_directory: str = str(DEFAULTS_DIRECTORY)


class FuzzStatistics(msgspec.Struct, omit_defaults=True):
    """Counts of the graphs that were run, and of the failures that gave no finding."""

    outcome_counts: dict[Outcome, int] = {}
    node_count: int = 0  # Of the graphs that were compared.
    ops: set[str] = set()
    unexplained_count: int = (
        0  # Failures not reproduced, past the deadline, or with an internal error.
    )
    invalid_count: int = 0  # Failures on a graph that onnx's checker rejects.
    internal_error_count: int = 0  # Graphs whose generation or shrinking raised an exception.
    internal_error: str = ""
    rejection_message: str = ""  # The message of one graph that was not compared.
    coverage: Coverage = msgspec.field(default_factory=Coverage)

    @property
    def compared_count(self) -> int:
        """The number of valid graphs that passed or failed."""
        uncompared = (Outcome.UNSUPPORTED, Outcome.UNVERIFIED, Outcome.SKIPPED)
        counts = (
            count for outcome, count in self.outcome_counts.items() if outcome not in uncompared
        )
        return sum(counts) - self.invalid_count

    def add(self, other: FuzzStatistics) -> None:
        """Add the counts of `other` in place. Existing sample messages take precedence."""
        for outcome, count in other.outcome_counts.items():
            self.outcome_counts[outcome] = self.outcome_counts.get(outcome, 0) + count
        self.node_count += other.node_count
        self.ops |= other.ops
        self.coverage.add(other.coverage)
        self.unexplained_count += other.unexplained_count
        self.invalid_count += other.invalid_count
        self.internal_error_count += other.internal_error_count
        self.internal_error = self.internal_error or other.internal_error
        self.rejection_message = self.rejection_message or other.rejection_message


class ProgressMessage(msgspec.Struct, omit_defaults=True):
    """What a FuzzWorker reports to the host."""

    statistics: FuzzStatistics | None = None  # Since the previous message.
    finding: Finding | None = None
    archive: bytes = b""  # The directory of `finding`, if another machine has just stored it.
    is_done: bool = False


class FuzzResult(msgspec.Struct):
    """The combined statistics and findings of a campaign."""

    statistics: FuzzStatistics = msgspec.field(default_factory=FuzzStatistics)
    findings: dict[str, Finding] = {}  # By name. Includes stored ones that were found again.
    is_interrupted: bool = False


@contextmanager
def create_staging_directory(output_directory: Path, backend_name: str) -> Iterator[Path]:
    """Yield a temporary subdirectory of `output_directory`, in which to write findings.

    One atomic rename can then publish each. Raise UsageError if `output_directory` cannot be a
    directory, or holds findings of a backend other than `backend_name`.
    """
    if any(path.is_file() for path in (output_directory, *output_directory.parents)):
        raise UsageError(
            f"{format_path(output_directory)} cannot be a directory: it or a parent is a file"
        )
    read_findings(output_directory, backend_name)
    output_directory.mkdir(parents=True, exist_ok=True)
    staging_directory = Path(tempfile.mkdtemp(prefix=".staging-", dir=output_directory))
    try:
        yield staging_directory
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def run_campaign(
    project: Project,
    plan: Plan,
    output_directory: Path,
    budget: float,
    seed: int,
    ops: Sequence[str] = (),
    worker_count: int | None = None,
    baseline: Backend | None = None,
    on_progress: Callable[[FuzzResult, Finding | None], None] = lambda *_: None,
    seeds: Sequence[Seed] = (),
    is_blind: bool = False,
) -> FuzzResult:
    """Fuzz the subject of `plan` for `budget` seconds, or until KeyboardInterrupt.

    Each finding is written to `output_directory` as soon as it is confirmed. `on_progress` receives
    the result so far, and each finding the first time that it is reported. `seeds` and `is_blind`
    are as in `FuzzJob`.
    """
    subject, specs = plan.subject, expand_specs(plan.remotes)
    if not specs:
        backends = list(filter(None, [subject, baseline]))
        max_worker_count = machine.compute_max_worker_count(backends)
        for backend in backends:
            machine.ensure_interpreter(backend)  # Installation does not count against the budget.
        worker_count = worker_count or max_worker_count
        specs = [(LOCAL, worker_count)] * worker_count
    result, processes = FuzzResult(), list[RunnerProcess[ProgressMessage]]()
    with create_staging_directory(output_directory, subject.name) as staging_directory:
        expectations_directory = get_project_expectations_path(project, subject.name).parent
        job = FuzzJob(
            subject=_remove_case_filters(subject),
            expectations=plan.expectations,
            expectations_directory=str(expectations_directory),
            baseline=baseline and _remove_case_filters(baseline),
            seed=seed,
            budget=budget,
            ops=tuple(ops),
            is_blind=is_blind,
            seeds=seeds,
            output_directory=str(output_directory),
            staging_directory=str(staging_directory),
        )
        job = replace(job, archives=_pack_known_findings(job) if plan.remotes else None)
        may_fork = subject.device == "CPU" and (not baseline or baseline.device == "CPU")
        remote_findings: dict[str, Finding] = {}  # By cause.

        def add_message(message: ProgressMessage) -> None:
            """Add `message` to `result`, and store a finding that another machine has made."""
            if message.statistics:
                result.statistics.add(message.statistics)
            if (finding := message.finding) and message.archive:
                if finding.cause not in remote_findings:
                    directory = staging_directory / str(len(remote_findings))
                    remote_findings[finding.cause] = store_remote_finding(
                        finding, unpack_files(message.archive, directory), output_directory
                    )
                stored = remote_findings[finding.cause]
                finding = replace(finding, name=stored.name, example=stored.example)
            is_first = finding and result.findings.setdefault(finding.name, finding) is finding
            on_progress(result, finding if is_first else None)

        try:
            for index, (spec, count) in enumerate(specs):
                worker_job = replace(job, worker_index=index, worker_count=count)
                processes.append(
                    RunnerProcess(spec, _TARGET, worker_job, ProgressMessage, may_fork)
                )
            for message in receive_until(processes, lambda item: item.is_done, "fuzzing"):
                add_message(message)
        except KeyboardInterrupt:
            result.is_interrupted = True
        finally:
            for message in stop_processes(processes):
                add_message(message)
    return result


def _pack_known_findings(job: FuzzJob) -> tuple[bytes, bytes]:
    """Return `FuzzJob.archives`: the cases of the adopted findings, and the stored findings."""
    root, output_directory = Path(job.expectations_directory), Path(job.output_directory)
    examples = {pin.example for entry in job.expectations.expect for pin in entry.pins} - {""}
    stored = read_findings(output_directory, job.subject.name)
    return (
        pack_files(root, (get_example_directory(root, example) for example in examples)),
        pack_files(output_directory, (output_directory / finding.name for finding in stored)),
    )


def _remove_case_filters(backend: Backend) -> Backend:
    """Return `backend` without `include` and `exclude`, which match the names of suites' cases."""
    return replace(backend, include={}, exclude={})
