"""The release gate. Only results that were compared and are correct can qualify a release."""

import itertools

from onnx_matrix.config.project import Settings
from onnx_matrix.records.changes import Change, ChangeKind, RecordComparison
from onnx_matrix.records.record import Record
from onnx_matrix.records.result import NON_FAILING_OUTCOMES, Outcome, Result, UnverifiedReason
from onnx_matrix.records.rounding import (
    is_approximately_correct,
    is_correct_up_to_rounding,
    is_rounding_miss,
    is_unexpected_by_rounding,
)
from onnx_matrix.release.findings import (
    FindingWriter,
    append_finding,
    collect_case_ids,
    wrap_results,
)
from onnx_matrix.release.scores import check_scores
from onnx_matrix.release.verdict import GateFinding, Verdict
from onnx_matrix.reports import messages
from onnx_matrix.reports.input_coverage import format_coverage
from onnx_matrix.system.text import format_count


class Gate:
    """Checks records against a project's `policy`, and adds the findings to `verdict`."""

    def __init__(self, policy: Settings, required_ops: set[str], verdict: Verdict) -> None:
        self._policy, self._required_ops, self._verdict = policy, required_ops, verdict
        self.writer = FindingWriter(policy, verdict)

    def check_pair(self, comparison: RecordComparison) -> None:
        """Check a candidate, `comparison.after`, against its baseline and against the policy."""
        baseline, candidate, changes = comparison.before, comparison.after, comparison.changes
        self.check_regressions(comparison)
        check_scores(self.writer, candidate)
        fixes = changes[ChangeKind.FIX]
        self.writer.add_note("fixed", [change for change in fixes if not change.latest.needs_proof])
        self.writer.add_note(
            "of your own fixed: the baseline is the wrong one",
            [change for change in fixes if change.latest.needs_proof],
            is_detailed=True,
        )
        self.writer.add_note(
            "past a tolerance, by no more than rounding",
            changes[ChangeKind.ROUNDING],
            is_detailed=True,
        )
        self.writer.add_gap(
            candidate, "changed on disk between the two runs", changes[ChangeKind.CHANGED]
        )
        one_sided = [*changes[ChangeKind.ADDED], *changes[ChangeKind.REMOVED]]
        self.writer.add_gap(candidate, "run on only one of the two backends", one_sided)
        self._add_model_notes(
            [change for change in comparison.unchanged if change.latest.needs_proof]
        )
        if (
            not baseline.header.build.find_differences(candidate.header.build)
            and baseline.header.environment.packages == candidate.header.environment.packages
        ):
            self._verdict.notes.append(
                GateFinding("the baseline and the candidate are the same build")
            )
        all_changes = [
            change
            for change in itertools.chain(comparison.unchanged, *changes.values())
            if change.after
        ]
        rounding_ids = {change.case for change in changes[ChangeKind.ROUNDING]}
        correct_ids = {
            change.case
            for change in all_changes
            if change.case in rounding_ids or is_correct_up_to_rounding(change.latest)
        }
        self._check_policy(candidate, correct_ids)
        self._check_evidence(candidate, all_changes, correct_ids)
        # If the baseline has no usable output, any failure of the candidate may be a regression.
        has_usable_baseline = any(
            result.outcome is Outcome.UNVERIFIED
            or is_approximately_correct(result)
            or is_correct_up_to_rounding(result)
            for result in baseline.results
        )
        if correct_ids and not has_usable_baseline:
            text = f"failing, and {baseline.header.backend} passes nothing to compare them with"
            self.writer.add_gap(
                candidate,
                text,
                [change for change in all_changes if change.case not in correct_ids],
            )

    def check_regressions(self, comparison: RecordComparison) -> None:
        """Block each regression, and each new mismatch, crash or timeout that is not expected.

        A change that may be a regression is a gap.
        """
        candidate, changes = comparison.after, comparison.changes
        self.writer.add_blocker(candidate, "regressed", changes[ChangeKind.REGRESSION])
        text = "changed by what may be a fault, rounding or a race, or in records too old to tell"
        self.writer.add_gap(candidate, text, changes[ChangeKind.UNCLEAR])
        expected = [change for change in changes[ChangeKind.WORSE] if _is_triaged(change.latest)]
        self.writer.add_note("newly wrong, crashing or hanging, as expected", expected)
        self._check_pins(candidate, [change.latest for change in expected])
        self.writer.add_blocker(
            candidate,
            "newly wrong, crashing or hanging, with no triaged expectation",
            [change for change in changes[ChangeKind.WORSE] if not _is_triaged(change.latest)],
        )

    def check_fuzz_results(
        self,
        candidate: Record,
        failures: list[Result],
        pass_count: int,
        unconfirmed_count: int,
        location: str,
    ) -> None:
        """Block on `failures`, the generated graphs that only the baseline computes correctly.

        If none blocks, a `pass_count` of 0 is a gap, and so is an `unconfirmed_count` above 0.
        `location` names the seed and the output directory.
        """
        blocking = self.writer.apply_waivers(candidate, wrap_results(failures))
        text = f"from fuzzing that only the baseline gets right ({location})"
        append_finding(self._verdict.blockers, text, blocking)
        if not pass_count and not blocking:
            self._verdict.gaps.append(
                GateFinding("the candidate passes no generated graph, so fuzzing shows nothing")
            )
        if unconfirmed_count and not blocking:
            graphs = format_count(unconfirmed_count, "generated graph")
            self._verdict.gaps.append(
                GateFinding(f"{graphs} failed, and could not be confirmed ({location})")
            )
        self._verdict.notes.append(
            GateFinding(f"{format_count(pass_count, 'generated graph')} passed ({location})")
        )

    def check_against_original(self, candidate: Record) -> None:
        """Block each model that mismatches its `--original`, whatever else accepts that."""
        mismatches = [
            result
            for result in candidate.results
            if Outcome.MISMATCH in {result.raw_outcome, *result.attempt_outcomes}
        ]
        self.writer.block_remaining(candidate, "beyond the tolerance of the original", mismatches)

    def check_unselected_models(self, records: list[Record]) -> None:
        """Add a gap for the user's models in `records`, which hold the unselected results.

        Without a model's files, nothing shows whether it has changed since it ran.
        """
        for record in records:
            models = wrap_results([result for result in record.results if result.needs_proof])
            self._verdict.uncompared_counts["model"] += len(models)
            self.writer.add_gap(
                record,
                "in the records, and not selected. Add --cases, or --suite to leave models out",
                models,
            )

    def check_required_backend(self, record: Record) -> None:
        """Check a `record` that has no baseline against its expectations and the policy."""
        self.check_expectations(record)
        check_scores(self.writer, record)
        correct_ids = {
            result.case
            for result in record.results
            if is_correct_up_to_rounding(result)
            or (
                result.relaxed
                and result.outcome is Outcome.PASS
                and is_approximately_correct(result)
            )
        }
        self._check_policy(record, correct_ids)
        self._check_evidence(record, wrap_results(record.results), correct_ids)

    def check_expectations(self, record: Record) -> None:
        """Block the results that are unexpected, untriaged, or relaxed by more than 1%.

        A result that is unexpected by rounding alone is a note, and an unpinned failure is a gap.
        Waivers do not apply to unexpected or untriaged results.
        """
        name = record.header.backend
        rounding_misses = [
            result for result in record.surprises if is_unexpected_by_rounding(result)
        ]
        self.writer.add_note(
            f"past a tolerance on {name}, by no more than rounding",
            wrap_results(rounding_misses),
            is_detailed=True,
        )
        unexpected = [
            result for result in record.surprises if not is_unexpected_by_rounding(result)
        ]
        append_finding(
            self._verdict.blockers, f"not as expected on {name}", wrap_results(unexpected)
        )
        over_relaxed = [
            result
            for result in record.results
            if result.relaxed and not result.surprise and not is_approximately_correct(result)
        ]
        self.writer.add_blocker(
            record,
            f"more than 1% off on {name}, beyond what a [[tolerance]] may accept",
            wrap_results(over_relaxed),
        )
        untriaged = [result for result in record.results if result.untriaged]
        append_finding(self._verdict.blockers, f"untriaged on {name}", wrap_results(untriaged))
        self._check_pins(record, [result for result in record.results if not result.untriaged])

    def _check_pins(self, record: Record, results: list[Result]) -> None:
        """Add a gap for those of `results` whose expectation would accept other failures too."""
        unpinned = [
            result for result in results if result.unpinned and not is_rounding_miss(result)
        ]
        name, advice = record.header.backend, messages.PIN_ADVICE
        text = f"failing on {name} under an entry that does not pin the failure ({advice})"
        self.writer.add_gap(record, text, wrap_results(unpinned))

    def _check_evidence(self, record: Record, changes: list[Change], correct_ids: set[str]) -> None:
        """Count the compared cases of `changes`, and set `has_evidence` if any is correct.

        An invalid case is a gap, and so is a user's model that was not compared, or an empty
        `correct_ids` with no waiver. Call this after the checks that may already report a case.
        """
        verdict, name = self._verdict, record.header.backend
        blocked_ids, gap_ids = map(collect_case_ids, (verdict.blockers, verdict.gaps))
        invalid_cases, uncompared_models = [], []
        for change in changes:
            result = change.latest
            is_compared = (
                change.case in correct_ids
                or result.outcome is Outcome.MISMATCH
                or (bool(result.differences) and result.doubt is not UnverifiedReason.ALLOWANCE)
            )
            noun = "model" if result.needs_proof else "case"
            (verdict.compared_counts if is_compared else verdict.uncompared_counts)[noun] += 1
            if not is_compared:
                verdict.uncompared_ids.add(change.case)
            if result.outcome is Outcome.INVALID and not result.has_wrong_stored_outputs:
                invalid_cases.append(change)
            elif (
                result.needs_proof
                and not is_compared
                and change.case not in blocked_ids
                and change.case not in gap_ids
            ):
                uncompared_models.append(change)
        self.writer.add_gap(record, f"broken, and so untested on {name}", invalid_cases)
        self.writer.add_gap(record, f"of your own not compared on {name}", uncompared_models)
        verdict.notes += (
            GateFinding(f"{change.case}: {text}", is_summarized=True)
            for change in changes
            if (text := format_coverage(change.latest))
        )
        waivers = self.writer.find_waivers(record)
        # A waiver with no cases exempts the backend from passing any.
        waiver_reason = next((waiver.reason for waiver in waivers if not waiver.cases), "")
        waived_ids = {case for waiver in waivers for case in waiver.cases}
        is_each_waived = bool(changes) and all(change.case in waived_ids for change in changes)
        if correct_ids or waiver_reason or is_each_waived:
            verdict.has_evidence = True
            if not correct_ids and waiver_reason:
                text = f"{name} passes nothing, which is waived ({waiver_reason})"
                verdict.notes.append(GateFinding(text, is_waiver=True))
        elif blocked_ids.isdisjoint(change.case for change in changes):
            text = f"{name} passes none of its {format_count(len(changes), 'case')}"
            verdict.gaps.append(GateFinding(text, changes, is_detailed=False))

    def _check_policy(self, record: Record, correct_ids: set[str]) -> None:
        """Check `record` against the policy's `required_ops` and `min_pass_rate`."""
        name, total = record.header.backend, len(record.results)
        required = [
            result for result in record.results if result.facts.subject in self._required_ops
        ]
        verified = [result for result in required if result.raw_outcome is not Outcome.UNVERIFIED]
        failing = [result for result in verified if result.case not in correct_ids]
        self.writer.add_blocker(
            record, f"of required operators failing on {name}", wrap_results(failing)
        )
        verified_ops = {result.facts.subject for result in verified}
        unverified = [result for result in required if result.facts.subject not in verified_ops]
        self.writer.add_gap(
            record,
            f"of required operators that nothing verifies on {name}",
            wrap_results(unverified),
        )
        min_rate = self._policy.get_min_pass_rate(record.header.family)
        pass_count = sum(result.raw_outcome is Outcome.PASS for result in record.results)
        if pass_count < min_rate * total:
            rates = f"({pass_count / total:.2%}), below the min_pass_rate of {float(min_rate):.2%}"
            self._verdict.blockers.append(
                GateFinding(f"{name} passes {pass_count:,} of {total:,} cases {rates}")
            )

    def _add_model_notes(self, unchanged: list[Change]) -> None:
        """Note which `unchanged` models mismatch, equal the baseline, or drift within tolerance."""
        self.writer.add_note(
            "wrong on both the baseline and the candidate",
            [change for change in unchanged if change.latest.raw_outcome is Outcome.MISMATCH],
            is_detailed=True,
        )
        self.writer.add_note(
            "computed correctly, whose stored outputs are wrong",
            [change for change in unchanged if change.latest.has_wrong_stored_outputs],
            is_detailed=True,
        )
        drifts = [
            (change, metrics.drift)
            for change in unchanged
            if change.latest.outcome is Outcome.PASS and (metrics := change.latest.measures)
        ]
        for text, changes in {
            "identical to the baseline's": [change for change, drift in drifts if drift == 0],
            "that moved, within tolerance": [change for change, drift in drifts if drift],
        }.items():
            if changes:
                heading = f"{format_count(len(changes), 'case')} with outputs {text}"
                self._verdict.notes.append(GateFinding(heading, changes, is_summarized=True))


def _is_triaged(result: Result) -> bool:
    """Return whether a triaged expectation, or a tolerance relaxed by at most 1%, accepts it."""
    if result.relaxed and result.outcome in NON_FAILING_OUTCOMES:
        return is_approximately_correct(result) and not result.surprise and not result.untriaged
    return bool(result.expected) and not result.surprise and not result.untriaged
