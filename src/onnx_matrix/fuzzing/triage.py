"""From a failing graph to a finding: it is shrunk, diagnosed, matched and stored."""

import shutil
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from onnx_matrix.cases.case import Case
from onnx_matrix.cases.selection import Selection
from onnx_matrix.fuzzing.campaign import FuzzJob, FuzzStatistics, ProgressMessage
from onnx_matrix.fuzzing.duplicates import DuplicateDetector, KnownFinding
from onnx_matrix.fuzzing.guide import Guide
from onnx_matrix.fuzzing.naming import (
    diagnose_failure,
    make_finding_name,
)
from onnx_matrix.fuzzing.proposal import Proposal
from onnx_matrix.fuzzing.signatures import ShrunkFailures, Signature, compute_signature
from onnx_matrix.fuzzing.transfer import pack_files
from onnx_matrix.generation.graph_case import GraphCase
from onnx_matrix.records.findings import FINDING_FILE, Finding, compute_example_id, publish_finding
from onnx_matrix.records.pins import merge_pins
from onnx_matrix.records.result import (
    FATAL_OUTCOMES,
    MismatchKind,
    Outcome,
    Result,
)
from onnx_matrix.reduction.bug import SPECIFICATION_ORIGIN, collect_bug
from onnx_matrix.reduction.bug_report import sanitize_result, write_bug_report
from onnx_matrix.reduction.editing import list_all_nodes
from onnx_matrix.reduction.lossy import (
    LossyRewrite,
    find_lossy_rewrite,
    is_lossy_by_design,
    run_with_options,
)
from onnx_matrix.reduction.realism import measure_realism
from onnx_matrix.reduction.shrinker import Shrinker
from onnx_matrix.reduction.symptoms import (
    OptimizerBisection,
    bisect_optimizers,
    is_same_failure_kind,
)
from onnx_matrix.reduction.trials import Trials
from onnx_matrix.runner.scheduler import Scheduler

_MAX_SHRINK_SECONDS = 20
_RACE_RUN_COUNT = 40


class Triage:
    """Turns the failures of the subject of `job` into findings, for `send_message`."""

    def __init__(
        self,
        job: FuzzJob,
        scheduler: Scheduler,
        baseline: Scheduler | None,
        send_message: Callable[[ProgressMessage], None],
        timeout: float,
        allowed_ops: Sequence[str] | None,
        guide: Guide | None,
    ) -> None:
        """`timeout` is that of `scheduler`. A shrunk graph has only any `allowed_ops`."""
        self._job, self._scheduler, self._baseline = job, scheduler, baseline
        self._send_message, self._timeout = send_message, timeout
        self._allowed_ops, self._guide = allowed_ops, guide
        self._run_context = scheduler.provenance.environment.get_run_context(Selection())
        self._duplicates = DuplicateDetector(job, self._run_context, scheduler)
        self._shrunk_failures, self._statistics = ShrunkFailures(), FuzzStatistics()
        self._reported_causes: set[str] = set()
        self._reported_rewrites: set[str] = set()  # The descriptions of lossy ones.
        self.crash_counts: Counter[Signature] = Counter()

    def take_statistics(self) -> FuzzStatistics:
        """Return the counts of the failures that gave no finding since the previous call."""
        statistics, self._statistics = self._statistics, FuzzStatistics()
        return statistics

    def triage_failure(
        self, proposal: Proposal, result: Result, graph_count: int, is_late: bool
    ) -> None:
        """Shrink `proposal` if its failure looks new, or if it is the turn of a duplicate.

        `graph_count` graphs have run. With `is_late`, only count a new failure as unexplained.
        """
        graph_case = proposal.graph_case
        # Each wrong output may have a different cause.
        outputs = [item.output for item in result.differences if item.output in graph_case.outputs]
        new_outputs, culprits = list[str](), dict[Signature, str]()
        for group in [[name] for name in outputs] or [list(graph_case.outputs)]:
            culprits |= (matches := self._shrunk_failures.match_failure(graph_case, result, group))
            new_outputs += [] if matches else group
        if result.outcome in FATAL_OUTCOMES:
            self.crash_counts.update(culprits.keys())
        elif not new_outputs and "" not in culprits.values():  # A kernel cannot be disabled.
            new_outputs = self._find_unexplained_outputs(proposal, result, {*culprits.values()})
        if self._guide and not new_outputs:
            self._guide.learn_from_duplicate(proposal, set().union(*culprits))
        if is_late:
            self._statistics.unexplained_count += bool(new_outputs)
        elif new_outputs:
            self._shrink_and_record(proposal, result, new_outputs[:1] if outputs else [])
        elif result.outcome not in FATAL_OUTCOMES and self._shrunk_failures.take_recheck_turn(
            culprits.keys(), graph_count
        ):
            self._shrink_and_record(proposal, result, [])

    def _find_unexplained_outputs(
        self, proposal: Proposal, result: Result, culprits: set[str]
    ) -> list[str]:
        """Return the outputs that still fail as in `result` without the optimisers `culprits`."""
        options, outputs = {"disabled_optimizers": sorted(culprits)}, proposal.graph_case.outputs
        remaining = run_with_options(self._scheduler, proposal.make_case(), options)
        if not is_same_failure_kind(result, remaining):
            return []
        return [x.output for x in remaining.differences if x.output in outputs] or list(outputs)

    def passes_on_baseline(self, case: Case) -> bool:
        """Return whether `case` passes on the baseline, or True if there is no baseline."""
        return not self._baseline or self._baseline.run_case(case).outcome is Outcome.PASS

    def _shrink_and_record(
        self, proposal: Proposal, original_failure: Result, outputs: list[str]
    ) -> None:
        """Shrink `proposal`, record its finding, and add its signature to the known failures."""
        if not proposal.evaluator.is_valid(graph_case := proposal.graph_case):
            self._statistics.invalid_count += 1
            self._statistics.node_count -= len(graph_case.nodes)
            return
        lossy = LossyRewrite()
        if any(node.op == "DequantizeLinear" for node in list_all_nodes(graph_case)):
            lossy = find_lossy_rewrite(self._scheduler, proposal.make_case(), original_failure)
        if lossy.is_within_bound and lossy.description in self._reported_rewrites:
            return  # The graph passes without that rewrite, so it has no other failure.
        # No bound is derived inside a subgraph, so that is done once shrinking has extracted it.
        has_subgraphs = any(node.subgraphs for node in graph_case.nodes)
        is_lossy = lossy.is_within_bound or bool(lossy.description and has_subgraphs)
        if not (shrunk := self._shrink_failure(proposal, original_failure, outputs, is_lossy)):
            self._statistics.unexplained_count += 1
            return
        graph_case, failure, unsimplified = shrunk
        proposal = proposal._replace(graph_case=graph_case)
        bisection = OptimizerBisection()
        if not self._job.ops or any(
            node.qualified_op in self._job.ops for node in graph_case.nodes
        ):
            scheduler = self._get_shrinking_scheduler(failure)
            bisection = bisect_optimizers(scheduler, proposal.make_case(), failure)
            if not self._record_finding(proposal, failure, bisection):
                return
        if bisection.lossy.is_within_bound:
            self._reported_rewrites.add(bisection.lossy.description)
            return
        signature = compute_signature(graph_case, graph_case.nodes)
        for result in (original_failure, failure):
            self._shrunk_failures.add_signature(result, signature, bisection.optimizer)
        # Simplification may replace a type or a node, which the next such graph then lacks too.
        if not signature <= (original := compute_signature(unsimplified, unsimplified.nodes)):
            self._shrunk_failures.add_signature(original_failure, original, bisection.optimizer)
        if failure.outcome in FATAL_OUTCOMES:
            self.crash_counts[signature] += 2

    def _shrink_failure(
        self, proposal: Proposal, failure: Result, outputs: list[str], is_lossy: bool
    ) -> tuple[GraphCase, Result, GraphCase] | None:
        """Return the smallest failing case, its result, and the case before it was simplified.

        Return None if `failure` does not reproduce. The first candidate has only `outputs`.
        Shrinking stops after _MAX_SHRINK_SECONDS, and ends at a failure that is lossy by design
        only if `is_lossy` is true.
        """
        deadline = time.monotonic() + _MAX_SHRINK_SECONDS
        graph_case, evaluator = proposal.graph_case, proposal.evaluator

        def is_failing(candidate: GraphCase) -> bool:
            """Return whether `candidate` reproduces `failure`, and if so update `failure`."""
            nonlocal failure
            if time.monotonic() > deadline:
                raise TimeoutError
            ops = {node.op for node in candidate.graph.iterate_nodes()}
            if self._allowed_ops is not None and not ops.issubset(self._allowed_ops):
                return False
            case = evaluator.make_case(candidate, "graph")
            result = self._get_shrinking_scheduler(failure).run_case(case)
            # A node may raise, or compute wrong values, only because an input has the wrong shape.
            is_root_cause = failure.outcome in (Outcome.ERROR, Outcome.MISMATCH) and any(
                MismatchKind.SHAPE in item.wrong for item in result.differences
            )
            if not (is_root_cause or is_same_failure_kind(failure, result)):
                return False
            # A bug must not shrink to a failure that is exempt.
            if not is_lossy and is_lossy_by_design(self._scheduler, case, result):
                return False
            if is_regression := self.passes_on_baseline(case):
                failure = result
            return is_regression

        if failure.is_race:
            graph_case = graph_case._replace(runs=_RACE_RUN_COUNT)
        shrinker, unsimplified = Shrinker(graph_case, is_failing, evaluator), graph_case
        with suppress(TimeoutError):
            shrinker.select_outputs(outputs)
            shrinker.drop_nodes()
            if shrinker.best is graph_case and not is_failing(graph_case):
                return None
            unsimplified = shrinker.best
            shrinker.simplify_case()
        return shrinker.best, failure, unsimplified

    def _get_shrinking_scheduler(self, failure: Result) -> Scheduler:
        """Return the scheduler, with a tenth of the timeout if `failure` is a timeout.

        The finding is later confirmed with the full timeout.
        """
        if failure.outcome is Outcome.TIMEOUT:
            return self._scheduler.copy_with_options(timeout=self._timeout / 10)
        return self._scheduler

    def _record_finding(
        self, proposal: Proposal, failure: Result, bisection: OptimizerBisection
    ) -> bool:
        """Report `failure`, and store it if its cause is new. Return whether it is confirmed."""
        graph_case, evaluator = proposal.graph_case, proposal.evaluator
        job, scheduler = self._job, self._get_shrinking_scheduler(failure)
        diagnosis = diagnose_failure(scheduler, graph_case, failure, bisection, evaluator)
        cause, adopted, expected = self._duplicates.identify_failure(diagnosis)
        if cause in self._reported_causes:
            return True
        if not (stored := self._duplicates.find_stored(cause, failure)):
            self._scheduler.replace_worker()  # A new finding is confirmed in a fresh worker.
        name = make_finding_name(diagnosis)
        result = self._scheduler.run_case(case := proposal.make_case(name))
        if not is_same_failure_kind(failure, result):
            self._statistics.unexplained_count += 1
            return False
        finding = Finding(
            name=name,
            backend=job.subject.name,
            circumstances=self._run_context,
            seed=job.seed,
            ops=tuple(node.op for node in graph_case.nodes),
            optimizer=bisection.optimizer,
            lossy=bisection.lossy.description if bisection.lossy.is_within_bound else "",
            result=replace(sanitize_result(result), pin=merge_pins([result.pin, failure.pin])),
            cause=cause,
            duplicate_of=adopted.example_id if adopted else "",
            expected_case=expected.case if expected else "",
            expected_pin=expected.pin if expected else "",
        )
        archive = b""
        if not stored:
            origin = f"{proposal.describe_origin(job.seed)} {SPECIFICATION_ORIGIN}"
            directory = (
                Path(job.staging_directory) / f"{job.worker_index}-{len(self._reported_causes)}"
            )
            shutil.rmtree(directory, ignore_errors=True)
            bug = collect_bug(self._scheduler, job.subject, case, result, bisection, origin)
            bug = bug._replace(baseline_name=job.baseline.name if job.baseline else "")
            if not (adopted or expected or finding.lossy):
                realism = measure_realism(Trials(self._scheduler, result, evaluator), graph_case)
                bug = bug._replace(realism=realism)
            write_bug_report(directory, bug)
            finding = replace(finding, example=compute_example_id(directory, finding.result))
            stored = self._store_finding(finding, directory, failure, adopted)
            archive = pack_files(stored.directory, [stored.directory]) if job.archives else b""
        self._reported_causes.add(cause)
        if self._guide and not finding.lossy:
            self._guide.learn_from_finding(proposal)
        finding = replace(finding, name=stored.name, example=stored.example_id)
        self._send_message(ProgressMessage(finding=finding, archive=archive))
        return True

    def _store_finding(
        self, finding: Finding, directory: Path, failure: Result, adopted: KnownFinding | None
    ) -> KnownFinding:
        """Move `finding` from `directory` into the output directory, under an unused name.

        Return it as stored, or the finding of the same cause that another process stored first.
        """
        self._duplicates.cache_result(finding)
        # Another process may take the name between the check and the rename.
        while not (stored := self._duplicates.find_stored(finding.cause, failure)):
            name = self._duplicates.choose_name(finding, adopted)
            encoded = msgspec.json.encode(replace(finding, name=name))
            (directory / FINDING_FILE).write_bytes(msgspec.json.format(encoded))
            if publish_finding(directory, destination := Path(self._job.output_directory) / name):
                return KnownFinding(name, finding.example, finding.result.pin, destination)
        return stored
