"""The options `custom_op_library` and `provider_library`, and subclasses of the adapter."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import tomlkit
from gpu_stubs import needs_compiler
from native_libraries import INPUT, compile_scale_operator, write_case
from sample_models import make_model
from support import select_node_cases

import onnx_matrix
from onnx_matrix.backends.backend import Backend
from onnx_matrix.backends.catalog import find_backend
from onnx_matrix.backends.digests import compute_backend_digests
from onnx_matrix.backends.machine import ensure_interpreter
from onnx_matrix.config.project import find_project
from onnx_matrix.protocol.native_code import list_linked_libraries
from onnx_matrix.reduction.harness import make_harness
from onnx_matrix.runner.provenance import get_current_build
from onnx_matrix.worker.libraries import compute_library_digests

CUSTOM_OPERATOR_PROJECT = """
[tool.onnx-matrix]
required_backends = ["mine"]
backends.mine = { extends = "ort-cpu", options = { custom_op_library = "build/libscale.so" } }
"""
SUBCLASS_SOURCE = """
# /// script
# [tool.onnx-matrix]
# extends = "ort-cpu"
# ///
from pathlib import Path
from ort_backend import OrtBackend

class Mine(OrtBackend):
    @classmethod
    def make_session_options(cls, device, **options):
        session_options = super().make_session_options(device, **options)
        session_options.register_custom_ops_library(LIBRARY_PATH)
        return session_options
"""


@pytest.mark.slow
@needs_compiler
def test_custom_operator_runs_and_its_content_identifies_the_build(project):
    library = project.directory / "build/libscale.so"
    compile_scale_operator(library, 2)
    write_case(project, "scale", "y = test.custom.Scale(x)", 2 * INPUT)
    project.write("pyproject.toml", CUSTOM_OPERATOR_PROJECT)
    project("run", "mine", "--cases=cases", status=0)
    assert project.read_outcomes() == {"scale": "pass"}
    header = project.read_record_lines()[0]
    assert header["options"] == {"custom_op_library": "libscale.so"}
    assert list(header["environment"]["libraries"]) == ["libscale.so"]

    compile_scale_operator(library, 3)
    text = project("qualify", "--cases=cases", "--records=reports", status=3).text
    assert "has changed since its record was made, in its libraries" in text
    project("run", "mine", "--cases=cases", status=1)
    assert project.read_outcomes() == {"scale": "mismatch"}


@pytest.mark.slow
@needs_compiler
def test_library_from_package_is_identified_by_content(project, monkeypatch):
    library = project.directory / "site/scale_operator/libscale.so"
    source = f"def get_library_path(): return {str(library)!r}"
    project.write("site/scale_operator/__init__.py", source)
    project.configure_backend(
        "mine",
        extends="ort-cpu",
        options={"custom_op_library": ["scale-operator"]},
        env={"PYTHONPATH": str(library.parents[1])},
    )
    monkeypatch.chdir(project.directory)
    builds = []
    for factor in (2, 3):
        compile_scale_operator(library, factor)
        builds.append(get_current_build(find_backend(find_project(), "mine")))
    assert "libraries" in builds[0].find_differences(builds[1])


@needs_compiler
@pytest.mark.parametrize("search_path", [None, ".", ":"])
def test_dependency_linked_by_path_or_found_by_relative_path_is_listed(
    tmp_path, monkeypatch, search_path
):
    monkeypatch.chdir(tmp_path)
    compile_scale_operator(dependency := tmp_path / "libscale.so", 2)
    arguments = ["-L.", "-lscale"] if search_path else [dependency]
    command = ["cc", "-shared", "-o", "plugin.so", "-Wl,--no-as-needed", *arguments]
    subprocess.run(command, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", search_path or "")
    assert list_linked_libraries(str(tmp_path / "plugin.so")) == [dependency]


def collect_digests(plugin, directory, values=()):
    """Return the digests after adding libscale.so, adding libunused.so and changing libscale.so."""
    adapter = SimpleNamespace(list_libraries=lambda device: [plugin])
    request = SimpleNamespace(options={}, required_options={}, device="CPU", setting_values=values)
    digests = []
    for file_name, content in (("libscale.so", "1"), ("libunused.so", "1"), ("libscale.so", "2")):
        (directory / file_name).write_text(content)
        digests.append(compute_library_digests(adapter, request))
    return digests


@needs_compiler
@pytest.mark.parametrize(
    ("name", "directory"),
    [("libscale.so", "."), ("scale", "."), ("libscale.so", "search"), ("{}/libscale.so", "other")],
)
def test_library_that_a_plugin_opens_is_in_its_digest(tmp_path, monkeypatch, name, directory):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path / "search"))
    name, plugin = name.format(tmp_path / directory), tmp_path / "plugin.so"
    source = f'#include <dlfcn.h>\nvoid *open_kernels(void) {{ return dlopen("{name}", 2); }}'
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", plugin]
    subprocess.run(command, input=source, text=True, check=True)
    (tmp_path / directory).mkdir(exist_ok=True)
    digests = collect_digests(plugin, tmp_path / directory)
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.parametrize(
    ("setting", "directory"),
    [
        ("{}/libscale.so", "other"),
        ("other/libscale.so", "other"),
        ("libscale.so", "plugins"),
        ("scale", "plugins"),
        ("libscale.so", "search"),
        ("a.so;{}/libscale.so", "other"),
        ('{{"kernels": "{}/libscale.so"}}', "other"),
        ("", "inherited"),
    ],
)
def test_library_that_a_setting_names_is_in_the_digests(tmp_path, monkeypatch, setting, directory):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path / "search"))
    monkeypatch.setenv("MY_KERNELS", str(tmp_path / "inherited/libscale.so"))
    monkeypatch.setenv("UNREAD", str(tmp_path / directory / "libunused.so"))
    for name in {"plugins", directory}:
        (tmp_path / name).mkdir()
    (plugin := tmp_path / "plugins/plugin.so").write_bytes(b"\0MY_KERNELS\0")
    values = ("fp16", setting.format(tmp_path / directory))
    digests = collect_digests(plugin, tmp_path / directory, values)
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.parametrize(
    ("key", "is_input"),
    [
        *((key, True) for key in ("kernels", "framework_dir", "template_dir", "LD_LIBRARY_PATH")),
        *((key, False) for key in ("cache_dir", "TMPDIR", "ep.workDir", "output_path")),
    ],
)
def test_libraries_in_an_output_directory_are_not_in_the_digests(tmp_path, key, is_input):
    backend = Backend(name="mine", adapter="mine.py", options={"config": {key: [str(tmp_path)]}})
    before = compute_backend_digests(backend)
    (tmp_path / "compiled.so").write_text("1")
    assert (compute_backend_digests(backend) != before) is is_input


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize(
    "keys",
    [
        {"options": {"session_config": {"ep.mine.kernels": "build/libscale.so"}}},
        pytest.param({"env": {"MY_KERNELS": "build/libscale.so"}}, marks=pytest.mark.longest),
        pytest.param({"env": {"LD_LIBRARY_PATH": "build"}}, marks=pytest.mark.longest),
    ],
    ids=str,
)
def test_record_is_refused_once_a_library_in_a_setting_has_changed(project, keys):
    compile_scale_operator(library := project.directory / "build/libscale.so", 2)
    settings = {"required_backends": ["mine"], "backends": {"mine": {"extends": "ort-cpu", **keys}}}
    project.write("pyproject.toml", tomlkit.dumps({"tool": {"onnx-matrix": settings}}))
    cases = select_node_cases("test_abs")
    project("run", "mine", *cases, status=0)
    project("qualify", *cases, "--records=reports", status=0)
    compile_scale_operator(library, 3)
    text = project("qualify", *cases, "--records=reports", status=3).text
    assert "has changed since its record was made, in its librar" in text


def test_cpu_provider_is_rejected_on_another_device(project):
    options = {"provider": "CPUExecutionProvider"}
    project.configure_backend("mine", extends="ort-cpu", device="NPU", options=options)
    text = project("run", "mine", *select_node_cases("test_abs"), status=2).text
    assert 'CPUExecutionProvider cannot compute on the device "NPU"' in text


def test_library_paths_are_relative_to_the_declaring_file(project, monkeypatch):
    rule = {"suites": ["node"], "options": {"custom_op_library": ["a.so", "some_package"]}}
    project.configure_backend(
        "mine", extends="ort-cpu", options={"provider_library": "lib/ep"}, rules=[rule]
    )
    monkeypatch.chdir(project.write("subdirectory/file", "").parent)
    backend = find_backend(find_project(), "mine")
    assert backend.options == {"provider_library": str(project.directory / "lib/ep")}
    assert backend.rules[0].options == {
        "custom_op_library": [str(project.directory / "a.so"), "some_package"]
    }


def test_invalid_library_is_usage_error(tmp_path):
    backend = onnx_matrix.backend("ort-cpu")
    model = make_model("(float[1] x) => (float[1] y) { y = Abs(x) }")
    (text_file := tmp_path / "text.so").write_text("not a library")
    for options, expected in [
        ({"custom_op_library": "absent.so"}, "there is no file absent.so"),
        ({"custom_op_library": str(text_file)}, "text.so does not load"),
        ({"custom_op_library": [3]}, "takes a path or the name of a package, not 3"),
        ({"provider_library": str(text_file)}, "text.so does not load"),
        ({"provider_library": "absent-plugin"}, 'no package "absent-plugin" is installed'),
        ({"provider_library": "numpy"}, "has no get_library_path"),
        ({"custom_op_library": ".plugin"}, '".plugin" names no package'),
    ]:
        with pytest.raises(onnx_matrix.MatrixError, match=expected) as caught:
            backend.prepare(model, **options)
        assert caught.value.status == 2


@pytest.mark.slow
@needs_compiler
def test_project_adapter_subclasses_built_in_adapter(project, monkeypatch, tmp_path_factory):
    compile_scale_operator(library := project.directory / "libscale.so", 2)
    write_case(project, "scale", "y = test.custom.Scale(x)", 2 * INPUT)
    source = SUBCLASS_SOURCE.replace("LIBRARY_PATH", repr(str(library)))
    project.write("adapters/mine_backend.py", source)
    project("run", "mine", "--cases=cases", status=0)
    assert project.read_outcomes() == {"scale": "pass"}

    # A bug report's script must carry the base class too.
    monkeypatch.chdir(project.directory)
    backend, directory = find_backend(find_project(), "mine"), tmp_path_factory.mktemp("repro")
    for name, content in make_harness(backend, "scale", "feeds")[2].items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    command = [ensure_interpreter(backend), "-c", "import mine_backend"]
    subprocess.run(command, cwd=directory / "project", check=True)


@pytest.mark.slow
def test_sibling_of_adapter_takes_precedence_over_built_in_module(project):
    project.write("optimisers.py", "")
    project.write("mine.py", "import optimisers\nraise SystemExit(optimisers.__file__)")
    arguments = ["run", "mine.py", "--python", sys.executable, *select_node_cases("test_abs")]
    assert str(project.directory / "optimisers.py") in project(*arguments, status=3).text
