"""Tests of `expect check`."""

from support import get_fake_adapter, select_node_cases


def test_check_accepts_an_updated_file_and_reports_misspelt_repeated_and_stale_entries(project):
    project.configure_backend("fake", adapter=get_fake_adapter("WiderType"))
    cases = select_node_cases("test_abs", "test_neg")
    assert "onnx-matrix expect update fake" in project("run", "fake", *cases, status=1).text
    assert "untriaged" in project("expect", "update", status=0).text
    project("run", "fake", *cases, status=0)
    project("expect", "check", status=0)

    project.configure_backend("fake", adapter=get_fake_adapter("Correct"))
    assert (
        "node/test_neg  pass (expected mismatch)" in project("run", "fake", *cases, status=1).text
    )
    project.write(
        "expectations/fake.toml",
        project.read("expectations/fake.toml")
        + '[[expect]]\noutcome = "unsupported"\nreason = "Why."\nops = ["Rellu"]\n'
        + 'cases = ["node/test_abss", "node/test_neg"]\n',
    )
    text = project("expect", "check", "fake", status=1).text
    assert 'no case is named "node/test_abss". Did you mean "node/test_abs"?' in text
    assert '"node/test_neg" is listed 2 times' in text
    assert '"node/test_abs" is stale: expected mismatch, last pass' in text
    assert 'no case has the operator "Rellu". Did you mean "Relu"?' in text
