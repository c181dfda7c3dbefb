"""Tests of predictions from labels, and of the paired test of a loss."""

import numpy as np
import pytest

from onnx_matrix.cases.case import Case, OutputRule
from onnx_matrix.cases.content import BrokenCaseError, CaseData, DataSet
from onnx_matrix.comparison.accuracy import compute_loss_p_value, score_predictions
from onnx_matrix.comparison.predictions import find_predictions


def score_outputs(labels, *sides, max_loss=0, key=""):
    """Return the scores of `sides`, each a dict of outputs, by class. The accuracy is at None."""
    case = Case(id="m", suite="models", outputs=dict.fromkeys(sides[0], OutputRule()))
    content = CaseData(b"", list(sides[0]), [DataSet([], None, {}, labels={key: np.array(labels)})])
    predictions = find_predictions([[list(x.values())] for x in sides], key, case, content)
    return {x.label: x for x in score_predictions(predictions, "other", max_loss, 1)}


def test_p_value_is_that_of_mcnemars_exact_test():
    losses = np.array([1] * 9 + [-1] + [0] * 90)
    assert compute_loss_p_value(losses, 0) == pytest.approx(11 / 1024)


def test_equal_models_are_blocked_at_no_more_than_the_stated_rate():
    random, failure_count = np.random.default_rng(0), 0
    for _ in range(300):
        labels = random.integers(4, size=400)
        sides = [{"y": np.where(random.random(400) < 0.2, 9, labels)} for _ in range(2)]
        failure_count += any(x.failure for x in score_outputs(labels, *sides).values())
    assert failure_count <= 6


def test_loss_in_one_class_fails_though_others_gain_as_much():
    labels = np.repeat([0, 1], 50)
    before, after = labels.copy(), labels.copy()
    before[:15], after[50:65] = 1, 0
    scores = score_outputs(labels, {"y": after}, {"y": before})
    assert [bool(scores[x].failure) for x in (None, "0", "1")] == [False, False, True]
    assert (scores["1"].value, scores["1"].other_value, scores["1"].lost) == (0.7, 1, 15)


@pytest.mark.parametrize(("max_loss", "is_failure"), [(0, True), (0.005, True), (0.01, False)])
def test_only_a_loss_beyond_the_accepted_one_fails(max_loss, is_failure):
    labels = np.zeros(10_000, int)
    after = (np.arange(10_000) < 100).astype(int)
    scores = score_outputs(labels, {"y": after}, {"y": labels}, max_loss=max_loss)
    assert bool(scores[None].failure) == is_failure


def test_tokens_of_one_sample_are_not_independent_evidence():
    labels = np.zeros((10, 50), int)
    after = labels.copy()
    after[0] = 1
    assert score_outputs(labels, {"y": after}, {"y": labels})[None].p_value == 0.5


@pytest.mark.parametrize(
    ("labels", "output", "accuracy"),
    [
        ([1, 0], np.float32([[0, 1], [0, 1]]), 0.5),
        ([[1], [0]], np.float32([[0, 1], [np.nan, 0]]), 0.5),
        ([[1, -100]], np.float32([[[0, 1, 0], [0, 1, 0]]]), 1),
        ([0, 1], np.float32([[0.4], [0.6]]), 1),
        ([[0, 1, 0], [1, 0, 0]], np.float32([[-3, -1, -2], [-3, -1, -2]]), 0.5),
        ([[0, 1], [1, 1]], np.float32([[-1, 2], [-1, 2]]), 0.75),
        ([1, 0], np.float32([0.4, -3]), 1),
        (np.ones((1, 2, 2), int), np.float32([0, 1, 0]).reshape(1, 3, 1, 1) + np.zeros((2, 2)), 1),
        (np.array(["a", "b"], object), np.array(["a", "a"], object), 0.5),
    ],
)
def test_predictions_follow_the_form_of_the_output(labels, output, accuracy):
    assert score_outputs(labels, {"y": output})[None].value == accuracy


def test_labels_that_fit_several_outputs_must_name_one():
    outputs = {"a": np.float32([[0, 1]]), "b": np.float32([[1, 0]])}
    with pytest.raises(BrokenCaseError, match=r"labels\.a"):
        score_outputs([1], outputs)
    assert score_outputs([1], outputs, key="b")[None].value == 0


@pytest.mark.parametrize("labels", [[2], [0.5], [0, 1, 1]])
def test_labels_that_are_no_classes_of_an_output_are_an_error(labels):
    with pytest.raises(BrokenCaseError, match="need a --metric"):
        score_outputs(labels, {"y": np.float32([[0, 1]])})


@pytest.mark.parametrize("labels", ["an array of datetime64[D]", [np.inf, 0], [1j, 0]])
def test_labels_that_no_integer_holds_are_rejected(labels):
    with pytest.raises(BrokenCaseError, match="no integers or strings"):
        score_outputs(labels, {"y": np.float32([[0, 1], [0, 1]])})


def test_labels_that_start_at_one_are_rejected_with_their_range():
    with pytest.raises(BrokenCaseError, match="from 1 to 2"):
        score_outputs([1, 2], {"y": np.float32([[0, 1], [0, 1]])})
