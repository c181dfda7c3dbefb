"""State corruption in an oracle's worker."""

from sample_models import make_model


def test_oracle_state_corruption_does_not_fail_backend(project):
    project.write(
        "oracle.py",
        "import types\nuses = []\ndef prepare(model, device):\n"
        "    uses.append(model.graph.name)\n    offset = len(set(uses)) - 1\n"
        "    return types.SimpleNamespace(run=lambda x: [-x[0] + offset])",
    )
    for name in "ab":
        proto = make_model("(float[3, 2] x) => (float[3, 2] y) { y = Neg(x) }")
        proto.graph.name = name
        project.write(f"nets/{name}.onnx", proto.SerializeToString())
    project("run", "ort-cpu", "--cases=nets", "--against=oracle.py", "-n1", status=0)
    assert list(project.read_outcomes().values()) == ["pass", "pass"]
