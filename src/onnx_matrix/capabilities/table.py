"""Builds the table of operators, opset ranges and types from the cases that test one operator."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set

from onnx_matrix.capabilities.document import Entry, GapKind, Limitation, Status
from onnx_matrix.capabilities.features import (
    REJECTED_OUTCOMES,
    VERSION_KINDS,
    Feature,
    get_direct_operator,
    get_usages,
    list_cpu_operators,
)
from onnx_matrix.records.causes import compute_display_key, describe_cause
from onnx_matrix.records.result import REFERENCE_NAME, Outcome, Result

type _Needs = Mapping[str, Set[Feature]]  # By case id.

_FAULTY_STATUS_OUTCOMES = {Outcome.MISMATCH, Outcome.FLAKY, Outcome.CRASH, Outcome.TIMEOUT}


def make_entries(results: Sequence[Result], needs: _Needs) -> list[Entry]:
    """Return the entries for the `results` that test one operator, by operator, types and opset.

    A case whose whole opset or IR version is refused says nothing of its operator, and is left out.
    A skipped case is a limitation of an entry, since `exclude` is how a crash is usually silenced.
    """
    cells: defaultdict[tuple[str, str], defaultdict[int, list[Result]]]
    cells, refused_opsets = defaultdict(lambda: defaultdict(list)), set()
    versions = defaultdict(set)
    for result in results:
        features = needs.get(result.case, set())
        refused_opsets |= {item.version for item in features if item.kind is GapKind.OPSET}
        op = get_direct_operator(result.facts)
        if not op or result.outcome is Outcome.INVALID:
            continue
        versions[op].add(result.facts.ops[op])
        if not any(item.kind in VERSION_KINDS for item in features):
            for signature in get_usages(result.facts)[op].signatures or [""]:
                cells[op, signature][result.facts.ops[op]].append(result)
    entries: list[Entry] = []
    for (op, signature), by_version in sorted(cells.items()):
        all_versions = sorted(versions[op] | _list_versions().get(op, set()))
        for members in _merge_versions(by_version, all_versions, needs):
            entries += (
                _make_entry(op, signature, part, needs)
                for part in _split_at_opsets(members, set() if "." in op else refused_opsets)
                if any(result.outcome is not Outcome.SKIPPED for result in part)
            )
    return entries


def classify_evidence(result: Result) -> Outcome:
    """Return the outcome of `result` as evidence of support, which an exemption cannot improve."""
    if result.raw_outcome is not Outcome.PASS:
        return result.raw_outcome
    is_on_cpu = result.facts.subject in list_cpu_operators(result)
    return Outcome.UNVERIFIED if is_on_cpu or _has_backend_oracle(result) else Outcome.PASS


def _has_backend_oracle(result: Result) -> bool:
    return result.against not in ("", REFERENCE_NAME)


@functools.cache
def _list_versions() -> dict[str, set[int]]:
    """Return the versions that onnx defines of each operator."""
    import onnx.defs  # Deferred, to keep start-up fast.

    versions = defaultdict(set)
    for schema in onnx.defs.get_all_schemas_with_history():
        versions[f"{schema.domain}.{schema.name}".lstrip(".")].add(schema.since_version)
    return versions


def _merge_versions(
    by_version: Mapping[int, list[Result]], all_versions: list[int], needs: _Needs
) -> Iterator[list[Result]]:
    """Yield the results of each series of consecutive versions with equal status and limitations.

    A version that was not tested ends a series.
    """
    series: list[Result] = []
    previous_key = None
    for version in all_versions:
        results = by_version.get(version, [])
        key = results and (_get_status(results), _group_failures(results, needs).keys())
        if series and key != previous_key:
            yield series
            series = []
        series, previous_key = series + results, key
    if series:
        yield series


def _split_at_opsets(results: list[Result], refused_opsets: Set[int]) -> list[list[Result]]:
    """Return `results` in parts whose ranges of opsets contain none of `refused_opsets`."""
    parts = defaultdict(list)
    for result in results:
        parts[sum(opset < result.facts.opset for opset in refused_opsets)].append(result)
    return [part for _, part in sorted(parts.items())]


def _get_status(results: Sequence[Result]) -> Status:
    """Return the status that `results` show."""
    outcomes = set(map(classify_evidence, results))
    if outcomes & _FAULTY_STATUS_OUTCOMES:
        return Status.FAULTY
    if Outcome.PASS in outcomes:
        is_partial = outcomes & {*REJECTED_OUTCOMES, Outcome.SKIPPED}
        return Status.PARTIAL if is_partial else Status.SUPPORTED
    return Status.UNVERIFIED if Outcome.UNVERIFIED in outcomes else Status.UNSUPPORTED


def _group_failures(
    results: Sequence[Result], needs: _Needs
) -> dict[tuple[Outcome, str, str], list[Result]]:
    """Return the `results` that are no pass, by their outcome, a description and a message's key.

    The description is empty where only the message describes the failure.
    """
    groups = defaultdict(list)
    for result in results:
        if (outcome := classify_evidence(result)) is not Outcome.PASS:
            text = _describe_failure(result, outcome, needs.get(result.case, set()))
            groups[outcome, text, "" if text else compute_display_key(result)].append(result)
    return dict(sorted(groups.items()))


def _describe_failure(result: Result, outcome: Outcome, features: Set[Feature]) -> str:
    """Return why `result`, which needs `features`, is no pass, or "" if its message says why."""
    if outcome in REJECTED_OUTCOMES:
        if list_cpu_operators(result) or any(item.kind is GapKind.OTHER for item in features):
            return ""
        # The entry itself gives the operator, its version and its types.
        own_kinds = (GapKind.OPERATOR, GapKind.VERSION, GapKind.TYPE)
        names = [
            item.value if item.operator == result.facts.subject else str(item)
            for item in features
            if item.kind not in own_kinds or item.operator not in ("", result.facts.subject)
        ]
        if not names:
            return "refused" if outcome is Outcome.UNSUPPORTED else ""
        verb = "refused" if outcome is Outcome.UNSUPPORTED else "error"
        return f"{verb} with {', '.join(sorted(names))}"
    if outcome is Outcome.MISMATCH:
        kinds = " and ".join(result.differences[0].wrong) if result.differences else "output"
        return f"wrong {kinds}"
    if outcome is not Outcome.UNVERIFIED:
        return str(outcome)
    if result.raw_outcome is not Outcome.PASS:
        return f"not verified ({result.doubt})" if result.doubt else "not verified"
    return (
        f"compared only with {result.against}" if _has_backend_oracle(result) else "ran on the CPU"
    )


def _make_entry(op: str, signature: str, results: list[Result], needs: _Needs) -> Entry:
    """Return the entry of `results`. A claim of support extends only to opsets that passed."""
    passes = [result for result in results if classify_evidence(result) is Outcome.PASS]
    status = _get_status(results)
    # A record has the opset of the default domain only. An operator's version is an opset too.
    opsets = sorted(
        {
            result.facts.ops[op] if "." in op else result.facts.opset
            for result in (passes if passes and status is not Status.FAULTY else results)
        }
    )
    return Entry(
        operator=op,
        opsets=(opsets[0], opsets[-1]),
        tested_opsets=tuple(opsets),
        types=dict(binding.rpartition("=")[::2] for binding in signature.split()),
        status=status,
        case_count=len(results),
        pass_count=len(passes),
        max_ulps=max((result.ulps for result in passes if result.ulps is not None), default=None),
        limitations=tuple(
            Limitation(outcome, text or describe_cause(group), tuple(x.case for x in group))
            for (outcome, text, _), group in _group_failures(results, needs).items()
        ),
    )
