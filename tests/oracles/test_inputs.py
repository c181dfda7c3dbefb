"""Tests of the generated or supplied inputs of models that have no data."""

import numpy as np
from sample_models import EMBEDDING_GRAPH, TANH_GRAPH, A, B, generate_inputs, make_model


def test_generated_inputs_are_varied_in_range_and_deterministic():
    input_sets = generate_inputs(make_model(EMBEDDING_GRAPH)).input_sets

    assert len({ids.shape for ids, _, _ in input_sets}) == len(input_sets) > 1
    assert len(input_sets[-1][0]) == 1
    for ids, kinds, mask in input_sets[:3]:
        assert ids.shape == kinds.shape == mask.shape
        assert 1 < ids.shape[0] != ids.shape[1] > 1
        assert ids.min() >= 0 and 1 < ids.max() <= 4 and set(kinds.flat) == {0, 1}
        assert mask[0].all() and not mask[1:, -1].any() and mask[:, 0].all()
    np.testing.assert_equal(generate_inputs(make_model(EMBEDDING_GRAPH)).input_sets, input_sets)


def test_generated_inputs_have_the_requested_shapes_and_ranges():
    model = make_model(EMBEDDING_GRAPH)
    for ids, kinds, _ in generate_inputs(model, {"ids": (5, 3)}, {"ids": (2, 2)}).input_sets:
        assert kinds.shape == (5, 3) and set(ids.flat) == {2}
    assert generate_inputs(model, {"length": (9,)}).input_sets[0][0].shape == (2, 9)


def test_inputs_option_supplies_inputs_and_expected_outputs(project):
    project.write("net.onnx", make_model().SerializeToString())
    np.savez(project.directory / "data.npz", a=A, b=B, y=B - A)
    project("run", "ort-cpu", "--cases", "net.onnx", "--inputs", "data.npz", status=0)
    assert project.read_outcomes() == {"net": "pass"}


def test_inputs_option_takes_one_array_of_any_name_for_a_model_with_one_input(project):
    project.write("net.onnx", make_model(TANH_GRAPH).SerializeToString())
    image = np.linspace(-1, 1, 48, dtype=np.float32).reshape(3, 16)
    np.save(project.directory / "cat.npy", image)
    np.savez(project.directory / "dog.npz", image=image)
    for name in ("cat.npy", "dog.npz"):
        project("run", "ort-cpu", "--cases=net.onnx", f"--inputs={name}", status=0)
        result = project.read_results()["net"]
        assert result["outcome"] == "pass"
        assert result["notes"]["coverage"]["sizes"] == [{"n": 3}]
