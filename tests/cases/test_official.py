"""The suites that ship with onnx."""

from collections import Counter

import pytest

from onnx_matrix.cases.pack import read_packed
from onnx_matrix.cases.selection import Selection
from onnx_matrix.cases.suite import select_cases


def test_official_suites_have_expected_case_counts_and_tolerances():
    cases = select_cases(Selection()).cases
    assert Counter(case.suite for case in cases) == {
        "node": 2228,
        "simple": 23,
        "real": 9,
        "pytorch-converted": 82,
        "pytorch-operator": 35,
    }
    custom_tolerance_cases = [
        case for case in cases if case.suite == "node" and (case.rtol, case.atol) != (1e-3, 1e-7)
    ]
    assert (
        len(custom_tolerance_cases),
        sum(case.atol == 0 for case in custom_tolerance_cases),
    ) == (83, 80)


def test_only_cases_with_random_outputs_are_marked_random():
    cases = select_cases(Selection(include=("dropout|bernoulli",))).cases
    random_case_names = {
        case.name for case in cases if read_packed(case.source).data_sets[0].allowed
    }
    assert random_case_names == {
        *(
            f"test_bernoulli{variant}{suffix}"
            for variant in ("", "_double", "_seed")
            for suffix in ("", "_expanded")
        ),
        *(
            f"test_training_dropout{variant}{suffix}"
            for variant in ("", "_default")
            for suffix in ("", "_mask")
        ),
    }


def test_no_input_comes_from_uninitialised_memory():
    (case,) = select_cases(Selection(include=("^test_groupedmatmul_transB_empty_2_0$",))).cases
    assert not read_packed(case.source).data_sets[0].inputs[0].any()


@pytest.mark.slow
def test_old_release_data_is_decoded_with_graph_types():
    selected = select_cases(
        Selection(onnx="1.17.0", suites=("node",), include=("FLOAT_to_BFLOAT16$",))
    )
    assert selected.corpus_ids == {"node": "onnx 1.17.0"}
    for case in selected.cases:
        (data_set,) = read_packed(case.source).data_sets
        assert data_set.outputs[0].dtype.name == "bfloat16"
        assert float(data_set.outputs[0].flat[0]) == pytest.approx(
            data_set.inputs[0].flat[0], rel=2**-7
        )
