"""The adapter for ONNX's checker and shape inference."""


def test_static_shapes_option_applies_only_to_cases_of_its_rule(project):
    rule = {"include": ["sequence_model1"], "options": {"static_shapes": True}}
    project.configure_backend("checker", rules=[rule])
    project("run", "checker", "--include", "sequence_model[12]|squeezenet", status=1)
    assert project.read_outcomes() == {
        "simple/test_sequence_model1": "error",
        "simple/test_sequence_model2": "unverified",
        "real/test_squeezenet": "unverified",
    }
