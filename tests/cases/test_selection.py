"""Selection of cases by pattern, operator and shard."""

import pytest

from onnx_matrix.cases.selection import Selection, Shard
from onnx_matrix.cases.suite import select_cases


def select_case_ids(device="CPU", **selection_fields):
    """Return the ids of the cases that `selection_fields` select for `device`."""
    return [case.id for case in select_cases(Selection(**selection_fields), device).cases]


@pytest.mark.parametrize(
    "pattern", ["test_abs_cpu", "^test_abs_cuda$", "^test_abs$", "^node/test_abs$"]
)
def test_backend_test_patterns_select_the_same_case(pattern):
    assert select_case_ids(include=(pattern,)) == ["node/test_abs"]


def test_excluding_another_device_excludes_nothing():
    assert len(select_case_ids(exclude=("_cuda$",))) == 2377
    assert "node/test_abs" not in select_case_ids("CUDA", exclude=("test_abs_cuda",))


def test_op_filter_accepts_any_spelling_and_selects_expanded_cases():
    assert select_case_ids(ops=("softsign",), suites=("NODE",), include=("example",)) == [
        "node/test_softsign_example",
        "node/test_softsign_example_expanded_ver18",
    ]
    assert select_case_ids(ops=("Binarizer",)) == select_case_ids(ops=("ai.onnx.ml.Binarizer",))


@pytest.mark.parametrize("shard_count", [1, 2, 3, 7])
def test_shards_partition_cases(shard_count):
    cases = select_cases(Selection()).cases
    sharded_ids = [
        case.id
        for index in range(shard_count)
        for case in Shard(index + 1, shard_count).select_cases(cases)
    ]
    assert sorted(sharded_ids) == sorted(case.id for case in cases)
