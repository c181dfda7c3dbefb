"""Measures the accuracy and cost of output comparison on real models, with no tolerance set.

The subjects are correct backends, and ONNX Runtime with injected faults. These environment
variables select a subset, each as a comma-separated list:

    JUDGE_PARTS     of correct, faults, layers, data-sets and cost
    JUDGE_MODELS    of the names in judge_catalog.py
    JUDGE_BACKENDS  of the correct backends. A model's noise is measured on these alone
    JUDGE_SPLITS    of tuned and heldout. `tuned` alone runs no held-out model or fault

Each verdict is a line of verdicts.jsonl in the section's temporary directory, or of the file that
JUDGE_VERDICTS names.
"""

import os
import sys
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from benchmarks.judge_catalog import MODELS
from benchmarks.judge_cost import COST_MODELS, measure_cost_rows
from benchmarks.judge_faults import HELD_OUT_FAULTS, LAYER_FAULTS, MODEL_FAULTS
from benchmarks.judge_trials import CORRECT_BACKENDS, ORACLE, Trial, TrialRunner, Verdict
from benchmarks.timing import Row
from onnx_matrix import Outcome
from onnx_matrix.reports.console import format_table

_PARTS = ("correct", "faults", "layers", "data-sets", "cost")
_SPLIT_LABELS = {False: "tuned on", True: "held out"}
# A fault is large if its distance is at least this multiple of every correct backend's.
_NOISE_FACTOR = 10
_DATA_SET_COUNT = 200
_COMPARED_OUTCOMES = (Outcome.PASS, Outcome.UNVERIFIED, Outcome.MISMATCH)

Verdicts = dict[Trial, Verdict]


def measure_rows(directory: Path) -> Iterator[Row]:
    """Yield the rows of the selected parts, and print the outcomes for each model."""
    parts = _read_selection("JUDGE_PARTS", _PARTS)
    backends = _read_selection("JUDGE_BACKENDS", CORRECT_BACKENDS)
    splits = _read_selection("JUDGE_SPLITS", ("tuned", "heldout"))
    selected_models = [
        name
        for name in _read_selection("JUDGE_MODELS", MODELS)
        if "heldout" in splits or not MODELS[name].is_held_out
    ]
    models = [
        name
        for name in selected_models
        if {"correct", "faults"}.intersection(parts)
        or ("layers" in parts and MODELS[name].is_quantized)
        or ("data-sets" in parts and MODELS[name].is_small)
    ]
    faults = [
        *(MODEL_FAULTS if "faults" in parts or "data-sets" in parts else ()),
        *(LAYER_FAULTS if "layers" in parts else ()),
    ]
    faults = [name for name in faults if "heldout" in splits or name not in HELD_OUT_FAULTS]

    if models:
        log_path = Path(os.environ.get("JUDGE_VERDICTS") or directory / "verdicts.jsonl").absolute()
        runner = TrialRunner(directory, models, log_path)
        if faults:
            runner.measure_distances([*backends, *faults])
        trials = [
            trial
            for trial in (Trial(model, name) for name in (*backends, *faults) for model in models)
            if "tuned" in splits or trial.is_held_out
        ]
        yield from _measure_accuracy(runner, trials, parts)
        print(f"Wrote each verdict to {log_path}. Set JUDGE_VERDICTS to choose the file.")
    if "cost" in parts:
        yield from measure_cost_rows(
            directory, [name for name in COST_MODELS if name in selected_models]
        )


def _read_selection(variable: str, choices: Collection[str]) -> list[str]:
    """Return the `choices` that the environment variable `variable` lists, or all if unset."""
    names = {name.strip() for name in os.environ.get(variable, "").split(",")} - {""}
    if unknown_names := sorted(names.difference(choices)):
        sys.exit(f"{variable} has {', '.join(unknown_names)}; expected any of {', '.join(choices)}")
    return [name for name in choices if name in names or not names]


def _measure_accuracy(runner: TrialRunner, trials: list[Trial], parts: list[str]) -> Iterator[Row]:
    """Run the `trials` that `parts` need, and yield the rows of those parts."""
    correct = [trial for trial in trials if trial.subject in CORRECT_BACKENDS]
    # A fault that changes no output, or that the model has no parameter for, is not a trial.
    faults = [
        trial
        for trial in trials
        if trial not in correct and runner.distances.get((trial.model, trial.subject))
    ]
    large = [
        trial
        for trial in faults
        if runner.distances[trial.model, trial.subject]
        >= _NOISE_FACTOR * runner.compute_noise(trial.model)
    ]
    small = [trial for trial in faults if trial not in large and trial.subject in MODEL_FAULTS]
    groups: dict[str, Verdicts] = {}
    if "correct" in parts:
        groups["correct"] = runner.run_trials(correct)
        yield from _make_correct_rows(groups["correct"])
    if "faults" in parts:
        runner.run_trials([*large, *small])  # One run for each fault.
        for name, against in (("large faults", ""), ("large faults, --against", ORACLE)):
            groups[name] = runner.run_trials(trial._replace(against=against) for trial in large)
            yield from _make_large_fault_rows(name, groups[name])
        groups["smaller faults"] = runner.run_trials(small)
        for label, verdicts in _split_verdicts(groups["smaller faults"]):
            yield Row(f"{label}: smaller faults", _describe_outcomes(verdicts))
    if "layers" in parts:
        groups["one-layer faults"] = runner.run_trials(
            trial for trial in faults if trial.subject in LAYER_FAULTS
        )
        yield from _make_layer_rows(runner, groups["one-layer faults"])
    if "data-sets" in parts:
        yield from _measure_data_sets(runner, correct, large, small)
    if groups:
        print(
            "\nCounts are pass/unverified/mismatch/other.", _format_groups(runner, groups), sep="\n"
        )


def _split_verdicts(verdicts: Verdicts) -> Iterator[tuple[str, list[Verdict]]]:
    """Yield the label and the verdicts of each split that has any."""
    for is_held_out, label in _SPLIT_LABELS.items():
        if split := [item for trial, item in verdicts.items() if trial.is_held_out is is_held_out]:
            yield label, split


def _count_outcomes(verdicts: Iterable[Verdict]) -> list[int]:
    """Return the number of passes, unverified results, mismatches, and other outcomes."""
    counts = Counter(verdict.outcome for verdict in verdicts)
    compared_counts = [counts[outcome] for outcome in _COMPARED_OUTCOMES]
    return [*compared_counts, counts.total() - sum(compared_counts)]


def _describe_outcomes(verdicts: Iterable[Verdict]) -> str:
    """Return the nonzero outcome counts of `verdicts`, as in `3 pass, 1 mismatch`."""
    counts = zip(_count_outcomes(verdicts), (*_COMPARED_OUTCOMES, "other"), strict=True)
    return ", ".join(f"{count} {name}" for count, name in counts if count)


def _make_rate_row(label: str, count: int, total: int, min_rate: float | None) -> Row:
    """Return a row for `count` of `total`, with `min_rate` as its target, if any."""
    rate = count / max(1, total)
    row = Row(label, f"{count} of {total}", ratio=f"{rate:.1%}")
    return row._replace(target=f">= {min_rate:.0%}", is_met=rate >= min_rate) if min_rate else row


def _print_verdict(description: str, trial: Trial, verdict: Verdict) -> None:
    """Print one line for a `verdict` that is not the expected one."""
    message = verdict.message.partition("\n")[0][:200]
    held_out = " (held out)" * trial.is_held_out
    print(f"{description}: {trial.model}, {trial.subject}{held_out}: {verdict.outcome}: {message}")


def _make_correct_rows(verdicts: Verdicts) -> Iterator[Row]:
    """Yield the rates of correct backends, on the models that they computed outputs for."""
    for trial, verdict in verdicts.items():
        if verdict.outcome is not Outcome.PASS:
            _print_verdict("correct backend", trial, verdict)
    for label, split in _split_verdicts(verdicts):
        pass_count, unverified_count, mismatch_count, _ = _count_outcomes(split)
        total = pass_count + unverified_count + mismatch_count
        yield Row(
            f"{label}: correct backends",
            _describe_outcomes(split),
            target="no mismatch",
            is_met=not mismatch_count,
        )
        yield _make_rate_row(f"{label}: correct backends, verified", pass_count, total, 0.95)


def _make_large_fault_rows(name: str, verdicts: Verdicts) -> Iterator[Row]:
    """Yield the outcomes of the large faults in `verdicts`, labelled `name`."""
    for trial, verdict in verdicts.items():
        if verdict.outcome is not Outcome.MISMATCH:
            _print_verdict(name, trial, verdict)
    for label, split in _split_verdicts(verdicts):
        has_pass = any(verdict.outcome is Outcome.PASS for verdict in split)
        yield Row(
            f"{label}: {name}", _describe_outcomes(split), target="no pass", is_met=not has_pass
        )


def _make_layer_rows(runner: TrialRunner, verdicts: Verdicts) -> Iterator[Row]:
    """Yield the rates at which faults in one quantized layer are detected, and located."""
    for (model, subject), distance in runner.distances.items():
        if subject in LAYER_FAULTS and not distance:
            print(f"not counted, since no output changes: {model}, {subject}")
    for trial, verdict in verdicts.items():
        if verdict.outcome is not Outcome.MISMATCH or not verdict.is_segment_correct:
            node_name = runner.targets[trial.model][trial.subject].node_name
            _print_verdict(f"fault in {node_name}", trial, verdict)
    for label, split in _split_verdicts(verdicts):
        mismatches = [verdict for verdict in split if verdict.outcome is Outcome.MISMATCH]
        named_count = sum(verdict.is_segment_correct for verdict in mismatches)
        for name, count in (("caught", len(mismatches)), ("caught and named", named_count)):
            yield _make_rate_row(f"{label}: one-layer faults, {name}", count, len(split), 0.9)


def _measure_data_sets(
    runner: TrialRunner, correct: Sequence[Trial], large: Sequence[Trial], small: Sequence[Trial]
) -> Iterator[Row]:
    """Yield how many trials of small models have the same outcome at 1 and at 200 data sets."""
    repeated = {
        trial: trial._replace(data_set_count=_DATA_SET_COUNT)
        for trial in (*correct, *large, *small)
        if MODELS[trial.model].is_small
    }
    verdicts = runner.run_trials([*repeated, *repeated.values()])
    changed = [
        trial
        for trial, other in repeated.items()
        if verdicts[trial].outcome is not verdicts[other].outcome
    ]
    for trial in changed:
        description = f"{verdicts[trial].outcome} at 1 data set, but at {_DATA_SET_COUNT}"
        _print_verdict(description, trial, verdicts[repeated[trial]])
    # More data may reveal a fault that is close to the noise, so smaller faults have no target.
    for name, trials, min_rate in (
        ("correct backends", correct, 1),
        ("large faults", large, 1),
        ("smaller faults", small, None),
    ):
        if total := sum(trial in repeated for trial in trials):
            equal_count = total - sum(trial in changed for trial in trials)
            label = f"equal at 1 and {_DATA_SET_COUNT} data sets: {name}"
            yield _make_rate_row(label, equal_count, total, min_rate)


def _format_groups(runner: TrialRunner, groups: dict[str, Verdicts]) -> str:
    """Return a table with the noise of each model, and its outcome counts in each of `groups`."""
    table: list[list[str | int]] = [["model", "noise", *groups]]
    for model in runner.targets:
        counts = (
            _count_outcomes(verdict for trial, verdict in group.items() if trial.model == model)
            for group in groups.values()
        )
        table.append(
            [
                model + " (held out)" * MODELS[model].is_held_out,
                f"{runner.compute_noise(model):.1g}" if runner.distances else "",
                *("/".join(map(str, items)) if any(items) else "" for items in counts),
            ]
        )
    return format_table(table)
