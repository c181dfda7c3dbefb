"""Updating an expectation file to match a record, preserving its comments and users' reasons."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

import msgspec
import tomlkit

from onnx_matrix.cases.case import FUZZ_SUITE
from onnx_matrix.expectations import editing, reasons
from onnx_matrix.expectations.file import (
    FORMAT,
    Condition,
    ExpectationFile,
    ExpectEntry,
    parse_expectations,
)
from onnx_matrix.expectations.findings import list_examples
from onnx_matrix.expectations.verdict import (
    Expectations,
    has_unpinned_answer,
    has_unpinned_crash,
    is_unexpected_result,
)
from onnx_matrix.records.causes import compute_display_key, describe_cause
from onnx_matrix.records.crashes import list_crash_signatures
from onnx_matrix.records.equivalence import ERROR_GROWTH, RACE_COUNT_GROWTH, RACE_ERROR_GROWTH
from onnx_matrix.records.pins import is_variable
from onnx_matrix.records.record import RunContext
from onnx_matrix.records.result import (
    NON_FAILING_OUTCOMES,
    REFERENCE_NAME,
    UNBOUNDED,
    MismatchKind,
    Outcome,
    Result,
    Stage,
)

# Between these multiples of the tolerance, an error may cross it on another processor: the same
# case has been measured at 0.2 on one and 1.15 on another. Above the last ratio it is unexpected.
_BORDERLINE_MIN_RATIO, _BORDERLINE_MAX_RATIO, _BORDERLINE_ACCEPTED_RATIO = 1 / 6, 3, 4
# Users' files contain these reasons, by which generated entries are recognised. Do not edit them.
_BORDERLINE_REASON = (
    "The measured error is so near the tolerance that another processor may cross it."
)
_PASS_REASON = "These pass, and must not fall back to `unverified`."
_FIXED_REASON = "A finding of `fuzz` that is fixed. Its case stays as a regression test."
_MIN_SELECTOR_CASES = 10
_SELECTOR_KEYWORDS = {"ir_version": ("ir_version", "ir version"), "opset": ("opset",)}

PinKeys = Mapping[str, dict[str, str]]  # By case id.


@dataclass
class ExpectationUpdate:
    """The new text of an expectation file, and the ids of the cases that changed in it."""

    text: str
    added: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    pinned: list[str] = field(default_factory=list)


class _GroupKey(NamedTuple):
    """What the results that go into one entry have in common."""

    outcomes: tuple[Outcome, ...]
    cause: str
    wrong: tuple[MismatchKind, ...] = ()
    replaced_reason: str = ""  # The user's reason, from the entry that its cases have left.


def update_expectations(
    text: str,
    results: list[Result],
    context: RunContext,
    condition: Condition,
    is_full_run: bool,
    inherited: ExpectationFile | None = None,
    pin_keys: PinKeys = MappingProxyType({}),
) -> ExpectationUpdate:
    """Return an update of the expectation file `text` after which none of `results` is unexpected.

    New entries get `condition`. If it is not empty, entries with another condition are not
    modified. `is_full_run` says that `results` cover enough cases to generalise a refusal to a
    selector. `inherited` has the entries that the file extends, and `pin_keys` additional keys for
    the pins of findings.

    If `context` has a driver, new entries hold for that driver alone, since it may be the cause.
    Refusals of `prepare` are the exception: they are decided before any kernel is compiled.
    """
    groups = [(condition, results)]
    if context.driver:
        groups = [
            (condition, [result for result in results if _is_refused_at_prepare(result)]),
            (
                msgspec.structs.replace(condition, driver=context.driver),
                [result for result in results if not _is_refused_at_prepare(result)],
            ),
        ]
    changes = ExpectationUpdate(text)
    for group_condition, members in groups:
        population = results if is_full_run else []
        _update_entries(changes, members, context, group_condition, population, inherited, pin_keys)
    return changes


def _is_refused_at_prepare(result: Result) -> bool:
    return result.attempt_outcomes == {Outcome.UNSUPPORTED} and result.stage is not Stage.RUN


def _can_modify_entry(entry: ExpectEntry, condition: Condition) -> bool:
    """Return whether results whose new entries get `condition` may remove cases from `entry`."""
    any_driver = msgspec.structs.replace(condition, driver="")
    if entry.outcomes == (Outcome.UNSUPPORTED,) and any_driver in (Condition(), entry.when):
        return True
    return condition in (Condition(), entry.when)


def _update_entries(
    changes: ExpectationUpdate,
    results: list[Result],
    context: RunContext,
    condition: Condition,
    population: list[Result],
    inherited: ExpectationFile | None,
    pin_keys: PinKeys,
) -> None:
    """Update `changes` for `results`, whose new entries get `condition`.

    A refusal is generalised to a selector only if it holds in `population`, which may be empty.
    """
    text = changes.text
    document = tomlkit.parse(text or f"format = {FORMAT}\n\n")

    def parse_document() -> tuple[tuple[ExpectEntry, ...], Expectations]:
        """Return the entries of `document`, and its expectations including the inherited ones."""
        file = parse_expectations(document.unwrap(), "the updated file")
        return file.expect, Expectations(
            file.concatenate_entries(inherited or ExpectationFile()), context
        )

    entries, expectations = parse_document()
    # A finding's entry names its stored case, which remains a test whatever its outcome becomes.
    examples = list_examples(
        ExpectationFile(expect=entries).concatenate_entries(inherited or ExpectationFile())
    )
    pin_keys = {case: {"example": example} for case, example in examples.items()} | {**pin_keys}
    matched = [(result, expectations.find_entry(result.partial_case)) for result in results]
    outdated_ids = {result.case for result, entry in matched if _needs_entry(result, entry)}
    modifiable_ids = {
        id(entry)
        for entry in entries
        if entry.when.matches(context) and _can_modify_entry(entry, condition)
    }
    outdated_ids.update(
        result.case
        for result, entry in matched
        if entry and id(entry) in modifiable_ids and _has_outdated_reason(result, entry)
    )
    if not outdated_ids and not any(
        _needs_pin(result, entry, pin_keys) for result, entry in matched
    ):
        return
    replaced_entries = {
        result.case: entry
        for result, entry in matched
        if entry and result.case in outdated_ids and _needs_triage(result, entry)
    }

    # Remove the outdated cases, and the entries that become empty.
    empty_indices = []
    for index, (table, entry) in enumerate(zip(document.get("expect", []), entries, strict=True)):
        if id(entry) in modifiable_ids:
            changes.removed += outdated_ids.intersection(entry.cases)
            editing.remove_cases(table, outdated_ids)
            if not table.get("cases") and not entry.has_selectors:
                empty_indices.append(index)
    document = editing.remove_entries(document, empty_indices)
    tables = document.get("expect", [])

    # Group the results that still need an entry, and find the entries that lack pins.
    entries, expectations = parse_document()
    groups: defaultdict[_GroupKey, list[Result]] = defaultdict(list)
    unpinned: defaultdict[ExpectEntry, list[Result]] = defaultdict(list)
    reusable_entries: dict[_GroupKey, tuple[ExpectEntry, Any]] = {}
    tables_by_id = {id(entry): table for entry, table in zip(entries, tables, strict=True)}
    for result in results:
        matched_entry = expectations.find_entry(result.partial_case)
        if _needs_entry(result, matched_entry) or result.case in replaced_entries:
            replaced = replaced_entries.get(result.case)
            reason = reasons.get_user_reason(replaced) if replaced else ""
            groups[_compute_group_key(result)._replace(replaced_reason=reason)].append(result)
            continue
        if (
            matched_entry
            and id(matched_entry) in tables_by_id
            and matched_entry.when == condition
            and _can_share_entry(result, matched_entry)
        ):
            reusable_entries.setdefault(
                _compute_group_key(result), (matched_entry, tables_by_id[id(matched_entry)])
            )
        if matched_entry and _needs_pin(result, matched_entry, pin_keys):
            unpinned[matched_entry].append(result)
    for entry, members in unpinned.items():
        changes.pinned += (member.case for member in members)
        if id(entry) in tables_by_id and condition in (Condition(), entry.when):
            # A case that has a pin already lacks only that of its crash.
            pins = _make_pins([x for x in members if not entry.find_pins(x.case)], pin_keys)
            pins += _make_crash_pins([x for x in members if entry.find_pins(x.case)])
            editing.add_pins(tables_by_id[id(entry)], pins)
        else:
            pins = _make_pins(members, pin_keys)
            pins += [
                x for member in members for x in _list_pins(entry, member.case) if x not in pins
            ]
            _add_pinned_copy(document, entry, pins, condition)

    # Add each group to a reusable entry, or else as a new entry.
    for group, members in sorted(
        groups.items(), key=lambda item: (item[0].outcomes, -len(item[1]))
    ):
        cases = [member.case for member in members]
        pins = [] if group.cause == _BORDERLINE_REASON else _make_pins(members, pin_keys)
        pins += [
            pin
            for member in members
            if (replaced := replaced_entries.get(member.case))
            for pin in _list_retained_pins(member, replaced, group)
            if pin not in pins
        ]
        changes.added += cases
        if group in reusable_entries and not any(
            is_unexpected_result(member, reusable_entries[group][0]) for member in members
        ):
            editing.add_cases(reusable_entries[group][1], cases)
            editing.add_pins(reusable_entries[group][1], pins)
            continue
        fields = _make_entry_fields(group, members)
        selector = _find_selector(group, members, population) if population else {}
        if group.replaced_reason:
            fields["untriaged"] = True
        if not selector and (fields.get("untriaged") or group.outcomes == (Outcome.UNSUPPORTED,)):
            fields |= reasons.make_reason_fields(
                fields["reason"], group.cause, group.replaced_reason
            )
        if condition != Condition():
            fields["when"] = msgspec.to_builtins(condition)
        fields |= selector or {"cases": cases, "pins": pins}
        editing.add_entry(document, fields)
    changes.text = tomlkit.dumps(document)


def _has_outdated_reason(result: Result, entry: ExpectEntry) -> bool:
    """Return whether `entry` has the outcome of `result`, and a draft for another cause."""
    return (
        bool(entry.draft)
        and result.attempt_outcomes == set(entry.outcomes)
        and reasons.describes_other_cause(entry, _compute_group_key(result).cause)
    )


def _list_retained_pins(result: Result, entry: ExpectEntry, group: _GroupKey) -> list[Any]:
    """Return the pins that `result` takes from `entry` to `group`, as another processor's may be.

    A pin that is untriaged, and that `result` contradicts, is dropped.
    """
    is_dropped = entry.untriaged and is_unexpected_result(result, entry)
    if is_dropped or set(entry.outcomes) != set(group.outcomes):
        return []
    return _list_pins(entry, result.case)


def _list_pins(entry: ExpectEntry, case_id: str) -> list[Any]:
    """Return the items of the `pins` of `entry` that are for the case `case_id`."""
    return [msgspec.to_builtins(failure) for failure in entry.pins if failure.case == case_id]


def _needs_pin(result: Result, entry: ExpectEntry | None, pin_keys: PinKeys) -> bool:
    """Return whether `entry` accepts the failure in `result`, and has no pin for it."""
    if entry and has_unpinned_crash(result, entry):
        return True
    if not entry or entry.find_pins(result.case):
        return False
    return result.case in pin_keys or (bool(result.pin) and has_unpinned_answer(result, entry))


def _make_pins(results: list[Result], pin_keys: PinKeys) -> list[dict[str, Any]]:
    """Return the items of an entry's `pins` that accept the failures in `results`."""
    pins: list[dict[str, Any]] = []
    for result in sorted(results, key=lambda result: result.case):
        if (result.pin and result.outcome not in NON_FAILING_OUTCOMES) or result.case in pin_keys:
            pin = {} if _is_fixed_finding(result) else {"pin": result.pin}
            pins.append({"case": result.case, **pin, **pin_keys.get(result.case, {})})
            if result.differences and result.case not in pin_keys:
                pins[-1] |= _compute_pin_bounds(result)
    return pins + _make_crash_pins(results)


def _make_crash_pins(results: list[Result]) -> list[dict[str, Any]]:
    """Return the items of an entry's `pins` that accept the crashes in `results`."""
    return [
        {"case": result.case, "crashes": signatures}
        for result in sorted(results, key=lambda result: result.case)
        if (signatures := list_crash_signatures(result))
    ]


def _compute_pin_bounds(result: Result) -> dict[str, float]:
    """Return the limits on a wrong answer. One that changes from run to run gets a margin."""
    wrong_count = result.wrong_value_count
    if not is_variable(result.pin):
        return {"max_wrong_values": wrong_count}
    value_count = sum(item.size for item in result.differences)
    max_count = max(wrong_count, min(RACE_COUNT_GROWTH * wrong_count, value_count // 2))
    # The deviation of a random draw changes by its sampling error alone, which is `l2_limit`.
    is_draw = all(item.worst and not item.worst.want for item in result.differences)
    growth = ERROR_GROWTH if is_draw else RACE_ERROR_GROWTH
    max_error = max(growth * item.l2_error + item.l2_limit for item in result.differences)
    if max_count >= value_count or max_error >= UNBOUNDED:
        return {}  # No bound would exclude anything.
    return {"max_wrong_values": max_count, "max_l2_error": float(f"{max_error:.3g}")}


def _add_pinned_copy(
    document: Any, entry: ExpectEntry, pins: list[dict[str, Any]], condition: Condition
) -> None:
    """Add a copy of `entry` with `pins`, since other backends or releases rely on the original."""
    cases = tuple(dict.fromkeys(pin["case"] for pin in pins))
    copy_condition = entry.when if condition == Condition() else condition
    copy = msgspec.structs.replace(entry, when=copy_condition, cases=cases, pins=())
    editing.add_entry(document, msgspec.to_builtins(copy) | {"pins": pins})


def _is_borderline(result: Result) -> bool:
    """Return whether the error in `result` may cross the tolerance on another processor."""
    if (
        result.outcome not in (Outcome.PASS, Outcome.MISMATCH)
        or result.suite == FUZZ_SUITE
        or not _BORDERLINE_MIN_RATIO <= result.excess <= _BORDERLINE_MAX_RATIO
    ):
        return False
    # The comparison already has a margin for the rounding of models and of half precision.
    is_half_precision = not {"float16", "bfloat16"}.isdisjoint(result.facts.types)
    has_margin = result.measures or is_half_precision
    return result.outcome is Outcome.MISMATCH or not has_margin


def _can_become_unverified(result: Result) -> bool:
    """Return whether `result` is a pass that a worse answer could turn into `unverified`."""
    has_backend_oracle = result.against not in ("", REFERENCE_NAME)
    if result.outcome is not Outcome.PASS or has_backend_oracle or result.relaxed:
        return False
    return result.needs_proof or result.facts.uses_operator("Bernoulli")


def _is_fixed_finding(result: Result) -> bool:
    return result.suite == FUZZ_SUITE and result.outcome is Outcome.PASS


def _needs_entry(result: Result, entry: ExpectEntry | None) -> bool:
    """Return whether `result` needs a different entry than `entry`, which now applies to it."""
    accepts_borderline = entry is not None and (
        entry.outcomes == (Outcome.PASS,) or {Outcome.PASS, Outcome.MISMATCH} <= set(entry.outcomes)
    )
    # Only its entry keeps a finding among the cases.
    is_unfailing_finding = result.suite == FUZZ_SUITE and result.outcome in (
        Outcome.PASS,
        Outcome.UNVERIFIED,
    )
    return (
        is_unexpected_result(result, entry)
        or (_is_borderline(result) and not accepts_borderline)
        or (entry is None and (_can_become_unverified(result) or is_unfailing_finding))
    )


def _needs_triage(result: Result, entry: ExpectEntry) -> bool:
    """Return whether a case that leaves `entry` needs review, with the entry's reason."""
    if result.case not in entry.cases or result.outcome is Outcome.PASS:
        return False
    if entry.outcomes == (Outcome.PASS,):
        return True
    is_refusal = Outcome.UNSUPPORTED in (result.outcome, entry.outcome)
    is_failure = not is_refusal and result.outcome is not Outcome.UNVERIFIED
    return is_failure and bool(reasons.get_user_reason(entry))


def _can_share_entry(result: Result, entry: ExpectEntry) -> bool:
    """Return whether other cases in the group of `result` may be added to its `entry`.

    A reason that a person wrote for one wrong answer does not explain another, which needs triage.
    """
    group = _compute_group_key(result)
    is_generated = entry.untriaged or entry.reason in (
        _BORDERLINE_REASON,
        _PASS_REASON,
        _FIXED_REASON,
    )
    return set(entry.outcomes) == set(group.outcomes) and (
        is_generated or result.outcome in (Outcome.UNSUPPORTED, Outcome.ERROR)
    )


def _compute_group_key(result: Result) -> _GroupKey:
    """Return the key that `result` shares with the results that belong in the same entry."""
    outcomes = tuple(outcome for outcome in Outcome if outcome in result.attempt_outcomes)
    if _is_fixed_finding(result):
        return _GroupKey(outcomes, _FIXED_REASON)
    if result.suite == FUZZ_SUITE:  # Each finding is a separate cause.
        return _GroupKey(outcomes, result.case)
    if _is_borderline(result):
        return _GroupKey((Outcome.PASS, Outcome.MISMATCH), _BORDERLINE_REASON)
    if result.outcome in NON_FAILING_OUTCOMES:
        return _GroupKey(outcomes, _PASS_REASON if _can_become_unverified(result) else "")
    mismatch_kinds = (
        kind for kind in MismatchKind if any(kind in item.wrong for item in result.differences)
    )
    return _GroupKey(outcomes, compute_display_key(result), tuple(mismatch_kinds))


def _make_entry_fields(group: _GroupKey, members: list[Result]) -> dict[str, Any]:
    """Return the outcome, reason and limits of a new entry for the `members` of `group`."""
    outcome_names = [outcome.value for outcome in group.outcomes]
    fields: dict[str, Any] = {
        "outcome": outcome_names if len(outcome_names) > 1 else outcome_names[0]
    }
    if group.cause == _BORDERLINE_REASON:
        return fields | {"reason": _BORDERLINE_REASON, "within": _BORDERLINE_ACCEPTED_RATIO}
    if group.cause in (_PASS_REASON, _FIXED_REASON):
        return fields | {"reason": group.cause}
    if not group.cause and group.replaced_reason:
        return fields | {"reason": "It no longer passes"}
    if not group.cause:
        return fields | {"reason": "Another entry covers these cases, but does not hold for them."}
    fields["reason"] = describe_cause(members) or "The backend gave no message."
    if group.wrong:
        fields["wrong"] = [kind.value for kind in group.wrong]
    # A refusal's message explains it, so it needs no triage.
    return fields if group.outcomes == (Outcome.UNSUPPORTED,) else fields | {"untriaged": True}


def _find_selector(
    group: _GroupKey, members: list[Result], results: list[Result]
) -> dict[str, Any]:
    """Return an `opset` or `ir_version` selector to use instead of listing `members`, or {}.

    The backend must refuse all `results` from that version on, with a message that names the field.
    """
    if group.outcomes != (Outcome.UNSUPPORTED,) or len(members) < _MIN_SELECTOR_CASES:
        return {}
    for key, keywords in _SELECTOR_KEYWORDS.items():
        min_version = min(getattr(member.facts, key) for member in members)
        newer_results = [result for result in results if getattr(result.facts, key) >= min_version]
        is_named = any(keyword in group.cause.casefold() for keyword in keywords)
        if (
            min_version
            and is_named
            and all(result.outcome is Outcome.UNSUPPORTED for result in newer_results)
        ):
            return {key: f">={min_version}"}
    return {}
