"""A repository laid out like the ONNX Model Zoo, with the real git-lfs and a local remote."""

import json
import shutil
import subprocess

import pytest
from sample_models import make_case_files, make_model
from serialized_files import make_tar

from onnx_matrix.system.cache import get_cache_directory

pytestmark = pytest.mark.skipif(not shutil.which("git-lfs"), reason="needs git-lfs")
FAMILY_DIRECTORY = "validated/vision/classification/net/model"


@pytest.mark.slow
@pytest.mark.longest
def test_lfs_pointers_are_fetched_without_modifying_checkout(project):
    def run_git(*arguments, **env):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
        command = ["git", *identity, *arguments]
        return subprocess.check_output(
            command, cwd=project.directory, env=project.env | env, text=True
        )

    unique_model = make_model()
    unique_model.doc_string = str(project.directory)
    manifest = [
        {"model": "Net", "model_path": f"{FAMILY_DIRECTORY}/net-{opset}.onnx"}
        for opset in (7, 8, 9)
    ]
    project.write("source/ONNX_HUB_MANIFEST.json", json.dumps(manifest))
    project.write(f"source/{FAMILY_DIRECTORY}/net-7.onnx", make_model().SerializeToString())
    project.write(
        f"source/{FAMILY_DIRECTORY}/net-7.tar.gz",
        make_tar(make_case_files("net-7/", model_name="net-7.onnx")),
    )
    project.write(f"source/{FAMILY_DIRECTORY}/net-8.onnx", unique_model.SerializeToString())
    project.write("source/.lfsconfig", "[lfs]\nfetchexclude = *.onnx,*_model.zip\n")
    run_git("init", "-q", "--bare", "-b", "main", "remote.git")
    run_git("init", "-q", "-b", "main", "source")
    for step in ("lfs install --local", "lfs track *.onnx *.tar.gz", "add .", "commit -qm Models"):
        run_git("-C", "source", *step.split())
    run_git("-C", "source", "push", "-q", (project.directory / "remote.git").as_uri(), "main")
    run_git("clone", "-q", "remote.git", "zoo", GIT_LFS_SKIP_SMUDGE="1")
    modification_times = {
        path: path.stat().st_mtime_ns for path in (project.directory / "zoo").rglob("*")
    }

    listing = project("list", "cases", "--cases", "zoo", status=0).text
    assert (
        f"{FAMILY_DIRECTORY}/net-7  (" in listing
        and "2 cases, " in listing
        and "to download" in listing
    )
    assert (
        "lacks this model" in project("list", "cases", "--cases", "zoo/ONNX_HUB_MANIFEST.json").text
    )
    assert "Fetching net-7.tar.gz" in project("run", "ort-cpu", "--cases", "zoo", status=0).text
    assert project.read_outcomes() == {
        f"{FAMILY_DIRECTORY}/net-7": "pass",
        f"{FAMILY_DIRECTORY}/net-8": "pass",
    }
    assert {line["notes"]["family"] for line in project.read_results().values()} == {"Net"}
    assert modification_times == {
        path: path.stat().st_mtime_ns for path in (project.directory / "zoo").rglob("*")
    }
    assert run_git("-C", "zoo", "status", "--porcelain") == ""

    net_8_arguments = ["run", "ort-cpu", "--cases", "zoo", "--include", "net-8"]
    assert "Fetching" in project(*net_8_arguments, "--keep-downloads", status=0).text
    assert "Fetching" not in project(*net_8_arguments, status=0).text
    digest = project.read(f"zoo/{FAMILY_DIRECTORY}/net-8.onnx").split("sha256:")[1][:64]
    shutil.rmtree(get_cache_directory() / "downloads" / digest)

    (lfs_object,) = project.directory.glob(f"remote.git/lfs/objects/*/*/{digest}")
    content = lfs_object.read_bytes()
    lfs_object.unlink()
    lfs_object.write_bytes(content[::-1])
    project("run", "ort-cpu", "--cases", "zoo", status=1)
    assert project.read_outcomes() == {
        f"{FAMILY_DIRECTORY}/net-7": "pass",
        f"{FAMILY_DIRECTORY}/net-8": "invalid",
    }
