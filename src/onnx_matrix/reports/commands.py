"""The command lines that reports print. Each must reproduce the result that it is printed with."""

import re
import shlex
from collections.abc import Sequence

from onnx_matrix.backends.user_code import is_source_reference
from onnx_matrix.cases.case import FILES_SOURCE, FUZZ_SUITE
from onnx_matrix.records.changes import Change, RecordComparison
from onnx_matrix.records.record import Header
from onnx_matrix.records.result import FAULT_OUTCOMES, REFERENCE_NAME, Outcome, Result
from onnx_matrix.system.text import escape_control_characters

_RUN_FLAGS = {"--metric", "--max-accuracy-loss"}  # `reduce` and `bisect` do not take them.
_MODEL_FLAGS = {"--shape", "--range", "--inputs", "--original", *_RUN_FLAGS}


def format_case_command(
    run: Header, result: Result, subcommand: str = "run", against: str = ""
) -> str:
    """Return the command that applies `subcommand` to the case of `result`, as `run` ran it."""
    if result.after and subcommand == "run":
        # It failed only after another case, so both must go to one worker.
        suite_arguments = [
            argument
            for name, source in run.corpus.items()
            if source != FILES_SOURCE and name != result.suite
            for argument in ("--suite", name)
        ]
        pattern = f"^({_escape_pattern(result.after)}|{_escape_pattern(result.case)})$"
        arguments = [*suite_arguments, "--include", pattern, "-n", "1"]
        return f"{format_base_command(run, result)} {shlex.join(arguments)}"
    pattern = shlex.quote(format_case_pattern(result.case))
    return f"{format_base_command(run, result, subcommand, against)} --include {pattern}"


def format_case_pattern(case_id: str) -> str:
    """Return the `--include` pattern that matches only `case_id`."""
    return f"^{_escape_pattern(case_id)}$"


def format_base_command(
    run: Header, result: Result, subcommand: str = "run", against: str = ""
) -> str:
    """Return `format_case_command` without its `--include`, so that many cases can share it."""
    against = against or (run.baseline if _depends_on_baseline(result) else "")
    name, *arguments = run.command or [""]
    pairs = list(zip(arguments[::2], arguments[1::2], strict=False))
    has_oracle = "--against" in arguments or is_source_reference(dict(pairs).get("--original", ""))
    oracle_arguments = ["--against", against] if against and not has_oracle else []
    command, omitted_flags = run.command, set() if subcommand == "run" else set(_RUN_FLAGS)
    # A suite's case runs without the user's models, which the reader of a report may not have.
    is_in_suite = run.corpus.get(result.suite, FILES_SOURCE) != FILES_SOURCE
    if is_in_suite and not result.after and _MODEL_FLAGS.isdisjoint(arguments):
        omitted_flags.add("--cases")
    if not omitted_flags.isdisjoint(arguments):
        command = (name, *(x for pair in pairs if pair[0] not in omitted_flags for x in pair))
    is_named_by_path = run.corpus.get(result.suite) == FILES_SOURCE and result.suite != FUZZ_SUITE
    suite_arguments = [] if is_named_by_path else ["--suite", result.suite]
    return shlex.join(["onnx-matrix", subcommand, *command, *oracle_arguments, *suite_arguments])


def format_reduce_hint(run: Header, result: Result, against: str = "") -> list[str]:
    """Return a list of one line, the `reduce` command for `result`, or [] if none applies."""
    # `reduce` uses the suite's expected values, which `--against` may have overridden.
    if (
        result.raw_outcome not in FAULT_OUTCOMES
        or result.facts.nodes < 2
        or result.has_oracle_override
    ):
        return []
    if "--original" in run.command or result.has_failed_score:  # `reduce` has neither.
        return []
    return [f"shrink: {format_case_command(run, result, 'reduce', against)} --out bug"]


def format_next_steps(comparison: RecordComparison, changes: Sequence[Change]) -> list[str]:
    """Return the rerun, `reduce` and `bisect` commands, each for its first suitable change."""
    pairs = [(change.before, change.after) for change in changes if change.before and change.after]
    runs = [
        (
            comparison.before.get_run_header(before),
            before,
            comparison.after.get_run_header(after),
            after,
        )
        for before, after in pairs
    ]
    lines = [
        f"again: {format_case_command(new_run, after)}"
        for _, _, new_run, after in runs
        if after.surprise
    ][:1]
    for _, before, new_run, after in runs:
        against = new_run.baseline if before.raw_outcome is Outcome.PASS else ""
        if reduce_hint := format_reduce_hint(new_run, after, against):
            lines += reduce_hint
            break
    for old_run, _, new_run, after in runs[:1]:
        versions = old_run.environment.version, new_run.environment.version
        is_published = not any(
            run.environment.code or "wheel" in run.digests for run in (old_run, new_run)
        )
        if (
            is_published
            and not (after.has_failed_score or "--original" in new_run.command)
            and old_run.family == new_run.family
            and old_run.build.find_differences(new_run.build)
            in (["version"], ["version", "libraries"])
        ):
            command = format_case_command(new_run, after, "bisect")
            lines.append(f"which release: {command} --from {versions[0]} --to {versions[1]}")
    return list(map(escape_control_characters, lines))


def _depends_on_baseline(result: Result) -> bool:
    """Return whether `qualify` used the baseline to check `result` or its generated inputs."""
    has_generated_inputs = result.notes is not None and bool(result.notes.generated)
    differs_from_baseline = result.measures is not None and result.measures.agrees is False
    is_delegated = result.measures is not None and bool(result.measures.delegated)
    return (
        result.against not in ("", REFERENCE_NAME)
        or is_delegated
        or has_generated_inputs
        or differs_from_baseline
        or result.has_failed_score
    )


def _escape_pattern(case_id: str) -> str:
    """Return a regular expression that matches `case_id` literally.

    Unlike `re.escape`, leave `-` and spaces readable.
    """
    return re.sub(r"[.^$*+?{}\[\]\\|()]", r"\\\g<0>", case_id)
