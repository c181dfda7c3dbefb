"""What `support` concludes from synthetic records."""

import itertools

import hypothesis
import hypothesis.strategies as st
import pytest
from msgspec.structs import replace
from sample_records import MARKUP, make_record, make_result

from onnx_matrix import analyze_support, format_support_markdown
from onnx_matrix.capabilities.rows import format_types, make_rows
from onnx_matrix.cases.case import ModelMetadata, OperatorUsage
from onnx_matrix.records.result import Outcome, Stage

case_numbers = itertools.count()


def make_case(
    ops, outcome="pass", message="no", *, types="T=float32", attributes=(), version=13, **fields
):
    """Return the result of a graph of the space-separated `ops`, each at `version`."""
    names = ops.split()
    facts = ModelMetadata(
        subject=names[0] if len(names) == 1 else "",
        ops=dict.fromkeys(names, version),
        opset=fields.pop("opset", version),
        usages=dict.fromkeys(names, OperatorUsage((types,), attributes)),
    )
    case_id = fields.pop("case", f"node/test_{next(case_numbers)}")
    result = make_result(case_id, outcome, message, facts=facts, **fields)
    has_outputs = outcome in ("pass", "mismatch", "unverified")
    return replace(result, stage=Stage.COMPARE) if has_outputs else result


def refuse(ops, message="no", **fields):
    return make_case(ops, "unsupported", message, **fields)


def analyze(*results, **header_fields):
    return analyze_support(make_record("mine", list(results), **header_fields))


def list_gaps(support):
    return [(gap.name, len(gap.unlocked_cases), gap.blocked_case_count) for gap in support.gaps]


def list_entries(support):
    return [(item.operator, item.opsets, item.status) for item in support.entries]


def test_case_that_needs_two_operators_is_unlocked_by_neither():
    support = analyze(
        make_case("Abs"),
        *(refuse(ops) for ops in ["Erf", "Sin", "Sin Abs", "Cos", *["Erf Cos"] * 3, "Erf Sin"]),
    )
    assert list_gaps(support) == [("Sin", 2, 3), ("Erf", 1, 5), ("Cos", 1, 4)]
    assert {gap.evidence for gap in support.gaps} == {"isolated"}


def test_models_outrank_cases_and_list_all_that_they_need():
    support = analyze(
        make_case("Abs"),
        *(refuse(op) for op in ("Sin", "Sin", "Sin", "Erf", "Cos")),
        refuse("Abs Erf", case="a.onnx", needs_proof=True),
        refuse("Abs Cos Sin", case="b.onnx", needs_proof=True),
    )
    assert [(gap.name, gap.unlocked_models) for gap in support.gaps] == [
        ("Erf", ("a.onnx",)),
        ("Sin", ()),
        ("Cos", ()),
    ]
    assert support.blocked_models[1].gaps == ("Sin", "Cos")
    assert ".onnx" not in format_support_markdown(support)


def test_operator_that_never_ran_alone_is_still_needed():
    support = analyze(make_case("Abs"), refuse("Sin"), refuse("Sin Cos"))
    assert list_gaps(support) == [("Sin", 1, 2), ("Cos", 0, 1)]
    assert support.gaps[1].evidence == "untested"


def test_types_attributes_and_versions_are_gaps_of_their_own():
    support = analyze(
        make_case("Resize"),
        make_case("Abs", types="T=int8", opset=19),
        refuse("Resize", types="T=int8"),
        refuse("Resize", attributes=("mode=cubic",)),
        refuse("Resize", attributes=("mode=cubic",), types="T=int8"),
        refuse("Resize", version=19),
        refuse("Resize", types="T=string"),
        refuse("Abs", types="T=string"),
    )
    assert sorted(list_gaps(support)) == [
        ("Resize T=int8", 1, 2),
        ("Resize mode=cubic", 1, 2),
        ("Resize-19", 1, 1),
        ("string", 2, 2),
    ]


def test_attribute_is_not_blamed_for_a_message_that_also_occurs_without_it():
    support = analyze(
        make_case("LSTM"),
        refuse("LSTM", "weights must be constant"),
        refuse("LSTM", "weights must be constant", attributes=("clip",)),
    )
    assert list_gaps(support) == [("LSTM: weights must be constant", 2, 2)]


def test_restriction_of_several_operators_is_not_blamed_on_their_versions():
    ops, message = ("ReduceMax", "ReduceMin", "ReduceSum"), "axes must be constant"
    refusals = [refuse(op, message, version=version) for op in ops for version in (13, 18)]
    support = analyze(make_case("Abs", opset=18), *map(make_case, ops), *refusals)
    assert list_gaps(support) == [(f"{op}: {message}", 2, 2) for op in ops]


def test_attribute_that_only_occurs_with_a_missing_type_is_not_blamed():
    float8 = {"types": "T=float8_e5m2"}
    refusals = refuse("Cast", attributes=("saturate=0",), **float8), refuse("Cast", **float8)
    assert list_gaps(analyze(make_case("Cast"), *refusals)) == [("float8_e5m2", 2, 2)]


def test_type_is_not_blamed_if_the_operator_ran_only_in_larger_graphs():
    message = "Unsupported DatumType in the public API TDim"
    support = analyze(
        make_case("Abs"),
        make_case("Size Abs", types="T=int64"),
        refuse("Size", message),
        refuse("Size", message, attributes=("mode=fast",)),
    )
    assert list_gaps(support) == [(f"Size: {message}", 2, 2)]


@pytest.mark.parametrize(
    ("message", "evidence"),
    [("Axes must be a constant", "inferred"), ("tensor is I32", "message"), ("no", "isolated")],
)
def test_type_is_a_guess_if_a_specific_message_does_not_name_it(message, evidence):
    support = analyze(
        make_case("Pad"),
        make_case("Abs", types="T=int32"),
        *map(refuse, ("Sin", "Cos", "Tan")),
        refuse("Pad", message, types="T=int32"),
    )
    assert {gap.name: gap.evidence for gap in support.gaps}["Pad T=int32"] == evidence


def test_operator_with_skipped_cases_is_not_claimed_as_supported():
    support = analyze(make_case("Abs"), make_case("Abs", "skipped"), make_case("Neg", "skipped"))
    (row,) = make_rows(support.entries)
    assert (row.status, row.pass_count, row.case_count) == ("partial", 1, 2)
    assert row.limitations == ("skipped",) and not support.gaps


def test_refused_opset_is_not_blamed_on_operators():
    ops = ("Abs", "Sin", "Cos")
    support = analyze(*map(make_case, ops), *(refuse(op, version=22) for op in ops))
    assert [gap.name for gap in support.version_gaps] == ["opset 22"] and not support.gaps
    assert {item.opsets for item in support.entries} == {(13, 13)}


def test_opset_that_only_a_missing_operator_uses_is_not_blamed():
    support = analyze(make_case("Abs"), refuse("Sin", version=22))
    assert list_gaps(support) == [("Sin", 1, 1)] and not support.version_gaps


def test_message_on_one_operator_at_an_opset_blames_its_version():
    support = analyze(make_case("Scan"), refuse("Scan", "no Scan at opset 8", version=8))
    assert list_gaps(support) == [("Scan-8", 1, 1)] and not support.version_gaps


def test_rows_keep_apart_signatures_that_differ_by_an_optional_input():
    results = make_case("Attention"), refuse("Attention", types="T=float32 U=float32")
    assert [(row.types, row.status) for row in make_rows(analyze(*results).entries)] == [
        ("T=float32", "supported"),
        ("T=float32 U=float32", "unsupported"),
    ]


def test_range_has_no_untested_version_and_no_refused_opset():
    support = analyze(
        *(make_case("Relu", version=version) for version in (6, 14)),  # There is a version 13.
        *(make_case("Sub", version=version) for version in (7, 13, 14)),
        *(make_case("Abs", opset=opset) for opset in (13, 15, 17)),
        refuse("Abs", "opset 16 is not supported", opset=16),
    )
    assert [(item.operator, item.opsets) for item in support.entries] == [
        ("Abs", (13, 15)),
        ("Abs", (17, 17)),
        ("Relu", (6, 6)),
        ("Relu", (14, 14)),
        ("Sub", (7, 14)),
    ]


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({}, "supported"),
        ({"against": "float64"}, "supported"),
        ({"outcome": "unverified"}, "unverified"),
        ({"fallback": ("Abs y",)}, "unverified"),
        ({"against": "tract"}, "unverified"),
        ({"relaxed": "It is imprecise."}, "faulty"),
        ({"outcome": "mismatch", "expected": (Outcome.MISMATCH,)}, "faulty"),
        ({"outcome": "flaky"}, "faulty"),
        ({"outcome": "error"}, "unsupported"),
    ],
)
def test_only_a_compared_pass_on_the_device_is_support(fields, status):
    assert list_entries(analyze(make_case("Abs", **fields))) == [("Abs", (13, 13), status)]


def test_larger_graphs_and_expanded_bodies_claim_nothing():
    expanded = make_case("Mul")
    expanded = replace(expanded, facts=replace(expanded.facts, subject="Gelu"))
    support = analyze(expanded, make_case("Abs Neg"))
    assert not support.entries and support.indirect_operators == ("Abs", "Mul", "Neg")


def test_results_of_another_build_are_left_out():
    earlier = make_record("mine", [], version="0.9").header
    support = analyze(make_case("Abs"), make_case("Neg", run=1), earlier=(earlier,))
    assert [item.operator for item in support.entries] == ["Abs"] and support.stale_count == 1


def test_entry_has_the_worst_error_of_its_passes():
    (entry,) = analyze(make_case("Sin", ulps=1), make_case("Sin", ulps=3), refuse("Sin")).entries
    assert (entry.status, entry.max_ulps, entry.pass_count) == ("partial", 3, 2)


def test_old_record_claims_only_the_combination_of_types_that_ran():
    facts = ModelMetadata(subject="Gather", ops={"Gather": 13}, types=("float32", "int64"))
    (entry,) = analyze(make_result("node/test_gather", facts=facts)).entries
    assert (entry.types, entry.max_ulps) == ({"": "float32+int64"}, None)


def test_message_stays_text_in_markdown():
    page = format_support_markdown(analyze(make_case("Abs"), refuse("Abs", MARKUP)))
    assert r"\<img" in page and r"\| \*\*bold" in page


@hypothesis.given(st.sets(st.tuples(*[st.sampled_from("abc")] * 3), min_size=1))
def test_joined_types_are_exactly_the_signatures(signatures):
    listed = set()
    for part in format_types([dict(zip("TUV", x, strict=True)) for x in signatures]).split("; "):
        if "=" in part:
            listed.update(itertools.product(*(item[2:].split(",") for item in part.split())))
        else:
            listed.update((name,) * 3 for name in part.split(", "))
    assert listed == signatures


@hypothesis.settings(max_examples=40)
@hypothesis.given(
    st.sets(st.sampled_from("ABCDEF"), max_size=4),
    st.lists(st.sets(st.sampled_from("ABCDEF"), min_size=1, max_size=3), max_size=12),
)
def test_unlocked_cases_are_those_that_run_once_the_operator_is_added(removed, graphs):
    graphs = [*graphs, *map(set, "ABCDEF")]
    results = [(refuse if ops & removed else make_case)(" ".join(ops)) for ops in graphs]
    assert {gap.name: len(gap.unlocked_cases) for gap in analyze(*results).gaps} == {
        op: sum(ops & removed == {op} for ops in graphs) for op in removed
    }
