"""Tests of recognising duplicates before they are shrunk."""

from onnx_matrix.fuzzing.signatures import ShrunkFailures


def test_frequent_duplicate_leaves_recheck_turns_to_a_rare_one():
    failures, frequent, rare = ShrunkFailures(), frozenset(["Pad"]), frozenset(["LRN"])
    turn_count = sum(failures.take_recheck_turn([frequent], 300 * i) for i in range(100))
    assert turn_count == 4
    assert failures.take_recheck_turn([rare], 30_000)
    assert not failures.take_recheck_turn([frozenset(["Abs"])], 30_001)
