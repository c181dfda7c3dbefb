"""Selectors in expectation files."""


def test_selectors_are_case_insensitive(project):
    selectors = 'ops = ["ai.onnx.preview.training.ADAM"]\ntypes = ["Float32"]'
    entry = f'[[expect]]\noutcome = "unsupported"\nreason = "None."\n{selectors}'
    project.write("expectations/ort-cpu.toml", entry)
    project("run", "ort-cpu", "--suite=node", "--include=^test_adam$", status=0)
    project("expect", "check", status=0)
    project.write("expectations/ort-cpu.toml", entry.replace("Float32", "String"))
    assert "match no case" in project("expect", "check", status=1).text
