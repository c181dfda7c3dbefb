"""Tests of labels, `--metric` and `--inputs file.py:function`, through the commands."""

import json

import numpy as np
import pytest
from sample_models import make_model
from support import configure_faulty_ort, parse_printed_command

GRAPH = "(float[n, 4] x) => (float[n, 4] logits) { logits = Tanh(x) }"
X = np.random.default_rng(0).standard_normal((200, 4), np.float32)
FUNCTIONS = """
import os, time
import numpy as np

def samples():
    with open("calls.txt", "a") as file:
        file.write("call\\n")
    for row in np.random.default_rng().standard_normal((24, 1, 4)):
        yield {"x": row.tolist()}, int(row.argmax())

def confidence(outputs, labels):
    return [row["logits"][0, label] for row, label in zip(outputs, labels)]
"""


def write_labelled_case(project, settings=None):
    """Write a case to m/ whose labels are the top classes of its exact answer."""
    project.write("m/model.onnx", make_model(GRAPH).SerializeToString())
    project.write("m/data.json", json.dumps(settings or {}))
    np.savez(project.directory / "m/data.npz", x=X, labels=X.argmax(1))


def read_measures(project, *location):
    return project.read_results(*location)["m"]["measures"]


def test_loss_of_recall_blocks_a_candidate_that_is_within_tolerance(project):
    write_labelled_case(project, {"atol": 1})
    configure_faulty_ort(project, biased={"output": "y - [0, 0, 0.5, 0]"})
    pair = ["--baseline=ort-cpu", "--candidate=biased", "--cases=m", "--out=q"]
    text = project("qualify", *pair, status=1).text
    assert "recall of class 2" in text and "a significant loss" in text
    accuracy = read_measures(project, "biased", "q")["scores"][0]
    expected = ((np.tanh(X) - [0, 0, 0.5, 0]).argmax(1) == X.argmax(1)).mean()
    assert (accuracy["value"], accuracy["other_value"], accuracy["other"]) == (
        expected,
        1,
        "ort-cpu",
    )
    again = parse_printed_command(text, "again")
    project(*again, status=1)
    project(*again, "--max-accuracy-loss=0.9", status=0)


def test_wrong_samples_are_counted(project):
    write_labelled_case(project)
    configure_faulty_ort(project, rows={"output": "y * (1 + (np.arange(200) % 50 == 7)[:, None])"})
    text = project("run", "rows", "--cases=m", status=1).text
    (errors,) = read_measures(project)["samples"]
    assert (errors["failed"], errors["worst"] % 50, errors["distribution"]["max"]) == (4, 7, 1)
    assert "Over 200 samples" in text and "4 fail" in text


def test_input_function_runs_once_and_feeds_a_metric_that_blocks_both_sides(project):
    project.write("m.onnx", make_model(GRAPH).SerializeToString())
    project.write("f.py", FUNCTIONS)
    configure_faulty_ort(project, same={})
    options = ["--cases=m.onnx", "--inputs=f.py:samples", "--metric=f.py:confidence,min=0.99"]
    text = project("qualify", "--baseline=same", "--candidate=ort-cpu", *options, status=1).text
    assert "below the min of 0.99" in text and "accuracy 1 on 24 labels" in text
    assert project.read("calls.txt") == "call\n"


@pytest.mark.slow
@pytest.mark.longest
def test_metric_is_held_to_the_other_side_and_repeated_by_failed(project):
    write_labelled_case(project, {"atol": 1})
    project.write("f.py", "def mean(outputs):\n    return outputs[0]['logits'].mean()\n")
    configure_faulty_ort(project, low={"output": "y - 0.1"})
    run = ["run", "low", "--cases=m", "--against=ort-cpu"]
    project(*run, "--metric=f.py:mean,max-drop=0.11,max-rise=0", status=0)
    project(*run, "--metric=f.py:mean,max-drop=0.09", status=1)
    assert "beyond the max-drop of 0.09" in project("run", "low", "--failed", status=1).text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("definition", "message"),
    [
        ("(outputs): raise KeyError('k')", "it raised KeyError, at f.py line 2"),
        ("(outputs): return float('nan')", "NaN"),
        ("(outputs): return '1'", "must be a number"),
        ("(outputs): pass", "None"),
        ("(outputs): sys.exit(0)", "SystemExit"),
        ("(outputs): time.sleep(99)", "no answer within 5 s"),
        ("(y_pred): return 1", '"y_pred" is none of outputs'),
    ],
)
def test_broken_metric_is_never_a_pass(project, definition, message):
    write_labelled_case(project)
    project.write("f.py", f"import sys, time\ndef score{definition}\n")
    text = project("run", "ort-cpu", "--cases=m", "--metric=f.py:score,min=0", "--timeout=5").text
    assert project.read_outcomes() == {"m": "invalid"} and message in text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("yield [[1, 2, 3, 4]]; 1 / 0", "it raised ZeroDivisionError"),
        ("yield [[1, 2, 3, 4]]; os._exit(0)", "it crashed"),
        ("yield [[float('nan')] * 4]", "has NaN"),
        ("yield {'x': None}", '"x" of item 0 is None'),
        ("yield [[1], [1, 2], [3]]", "different lengths"),
        ("return []", "yields nothing"),
        ("return 1", "must yield each data set"),
        ("time.sleep(99)", "no answer within 5 s"),
    ],
)
def test_broken_input_function_is_a_usage_error(project, body, message):
    write_labelled_case(project)
    project.write("f.py", f"import os, time\ndef load():\n    {body}\n")
    arguments = ["run", "ort-cpu", "--cases=m", "--inputs=f.py:load", "--timeout=5"]
    assert message in project(*arguments, status=2).text


def test_labels_in_a_file_of_their_own_are_never_ignored(project):
    model = make_model("(float[n, 2] x) => (float[n, 2] y) { y = Neg(x) }").SerializeToString()
    inputs, tree = np.float32([[1, 2], [4, 3]]), project.directory / "tree"
    for name in ("beside", "text"):
        project.write(f"tree/{name}/model.onnx", model)
    np.savez(tree / "beside/test.npz", x=inputs)
    np.save(tree / "beside/labels.npy", [0, 0])
    project.write("tree/text/test_data_set_0/labels.csv", "0\n0\n")
    np.save(tree / "text/test_data_set_0/x.npy", inputs)
    text = project("run", "ort-cpu", "--cases=tree", status=1).text
    assert project.read_outcomes() == {"beside": "pass", "text": "invalid"}
    assert "accuracy 0.5 on 2 labels" in text and "labels.csv cannot be read" in text
