"""Selection of a Python version for a backend's environment."""

import zipfile

import pytest
from packaging.version import Version
from support import select_node_cases

from onnx_matrix.system.python_versions import restrict_to_wheel_versions


@pytest.mark.slow
def test_environment_gets_python_that_its_wheels_support(project):
    project("run", "ort-cpu@1.17.3", *select_node_cases("test_abs"), status=0)
    assert Version(project.read_record_lines()[0]["environment"]["python"]) < Version("3.13")


@pytest.mark.longest
@pytest.mark.slow
def test_incompatible_python_or_unknown_requirement_is_reported(project):
    def run_backend(status, *extra_requirements, **settings):
        requirements = ["onnxruntime==1.20.1", *extra_requirements]
        project.configure_backend("mine", extends="ort-cpu", requirements=requirements, **settings)
        return project("run", "mine", *select_node_cases("test_abs"), status=status).text

    run_backend(0)
    assert "cp314" in run_backend(3, python="3.14")
    assert "numpy==99" in run_backend(3, "numpy==99")


def test_local_wheel_tag_narrows_python_version():
    wheels = ["/a-1-cp312-cp312-linux_x86_64.whl", "/b-1-cp39-abi3-linux_x86_64.whl", "onnx"]
    assert restrict_to_wheel_versions(">=3.10", wheels) == ">=3.10,==3.12.*"


def test_package_without_wheel_for_platform_is_reported(project):
    with zipfile.ZipFile(
        project.write("wheels/foreign-1-py3-none-win_arm64.whl", b""), "w"
    ) as wheel:
        wheel.writestr("foreign-1.dist-info/METADATA", "Name: foreign\nVersion: 1\n")
    project.env["UV_FIND_LINKS"] = str(project.directory / "wheels")
    project.write("uv.toml", "no-index = true\n")
    project.configure_backend("foreign", extends="ort-cpu", requirements=["foreign==1"], pins=[])
    project.write("wheels/onnx-1-py3-none-win_arm64.whl", b"")
    output = project("run", "foreign", "--op=Abs", status=3).text
    assert "foreign does not install on this machine" in output
