"""A backend at another release of its runtime."""

import subprocess
import sys
import zipfile

from support import get_fake_adapter, select_node_cases

from onnx_matrix.backends.catalog import find_backend
from onnx_matrix.backends.releases import query_git
from onnx_matrix.config.project import find_project
from onnx_matrix.system.processes import run_tool


def test_cuda_release_or_wheel_gets_matching_libraries(tmp_path):
    def get_requirements(release):
        return " ".join(find_backend(find_project(), f"ort-cuda@{release}").requirements)

    with zipfile.ZipFile(
        wheel := tmp_path / "onnxruntime_gpu-1.33.0-py3-none-any.whl", "w"
    ) as archive:
        metadata_lines = [
            "Name: onnxruntime-gpu",
            'Requires-Dist: nvidia-cudnn-cu14; extra == "cudnn"',
            'Requires-Dist: other; extra == "x"',
        ]
        archive.writestr("onnxruntime_gpu-1.33.0.dist-info/METADATA", "\n".join(metadata_lines))
    assert (
        "nvidia-cudnn-cu14" in get_requirements(wheel)
        and "other" not in get_requirements(wheel).split()
    )
    assert "nvidia-cudnn-cu12" in get_requirements("1.19.2") and "[cuda,cudnn]" in get_requirements(
        "1.28.0"
    )


def test_release_below_oldest_stops_run(project):
    output = project("run", "ort-cpu@1.14.1", *select_node_cases("test_abs"), status=3).text
    assert "supports onnxruntime 1.15.0 and later" in output and "Installing" not in output
    project.configure_backend(
        "future", adapter=get_fake_adapter("Correct"), package="onnx", oldest_release="99"
    )
    output = project(
        "run", "future", "--python", sys.executable, *select_node_cases("test_abs"), status=3
    ).text
    assert "supports onnx 99 and later" in output


def test_checkout_is_read_under_the_variables_of_a_git_hook(tmp_path, monkeypatch):
    for name in ("hooked", "runtime"):
        subprocess.run(["git", "init", "-q", tmp_path / name], check=True)
        identity = ["-c", "user.name=a", "-c", "user.email=a@example.com"]
        query_git(tmp_path / name, *identity, "commit", "--allow-empty", "-m", name)
    expected = query_git(tmp_path / "runtime", "rev-parse", "HEAD")
    monkeypatch.setenv("GIT_DIR", str(tmp_path / "hooked/.git"))
    backend = find_backend(find_project(), f"ort-cpu@{tmp_path / 'runtime'}")
    assert backend.requirements[0].endswith(expected)
    assert (
        run_tool(["git", "-C", tmp_path / "runtime", "rev-parse", "HEAD"], "").strip() == expected
    )
