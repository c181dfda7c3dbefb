"""`ort-webgpu` on SwiftShader: the choice of a driver, and the detection of fallback to the CPU."""

import json
import subprocess
import sys

import numpy as np
import pytest
from gpu_stubs import needs_compiler
from native_libraries import (
    INPUT,
    SWIFTSHADER_MANIFEST,
    compile_scale_operator,
    needs_swiftshader,
    write_case,
)
from support import ROOT, select_node_cases

pytestmark = [pytest.mark.slow, needs_swiftshader]
SOFTWARE_VARIABLE = "ONNX_MATRIX_SOFTWARE_GPU"
SWIFTSHADER_LIBRARY = SWIFTSHADER_MANIFEST.with_name("libvk_swiftshader.so")
MOCK_GPU_LIBRARY = SWIFTSHADER_MANIFEST.with_name("libVkICD_mock_icd.so")
HARDMAX_OUTPUT = [[0, 1], [0, 1]]  # Of abs(INPUT). The provider has no kernel for Hardmax.
BRANCHES = """s = ReduceSum<keepdims = 0>(x) zero = Constant<value = float {{0}}>()
    c = Greater(s, zero) a = Abs(x) y = If(c) <
    then_branch = t () => (float[2, 2] r) {{ r = {}(a) }},
    else_branch = e () => (float[2, 2] q) {{ q = Neg(a) }}>"""


@pytest.fixture
def software_project(project):
    """A project that asks for the software driver, and does not select one."""
    for name in ("VK_DRIVER_FILES", "VK_ICD_FILENAMES"):
        project.env.pop(name, None)
    project.env[SOFTWARE_VARIABLE] = "1"
    return project


def write_manifest(project, name, library):
    """Write the manifest `name` for the Vulkan driver `library`, and return its path."""
    driver = {"library_path": str(library), "api_version": "1.1.0"}
    return str(project.write(name, json.dumps({"file_format_version": "1.0.0", "ICD": driver})))


def read_messages(project):
    """Return the message of each case, or "pass"."""
    results = project.read_results()
    return {name: result.get("message") or result["outcome"] for name, result in results.items()}


@pytest.mark.parametrize("manifest_name", ["vk_swiftshader_icd.json", "renamed.json"])
def test_software_driver_is_refused_unless_requested(project, manifest_name):
    project.env |= {
        "VK_DRIVER_FILES": write_manifest(project, manifest_name, SWIFTSHADER_LIBRARY),
        "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1",
        SOFTWARE_VARIABLE: "0",
    }
    text = project("run", "ort-webgpu", *select_node_cases("test_abs"), status=3).text
    assert "WebGPU needs a GPU" in text and f"{SOFTWARE_VARIABLE}=1" in text
    assert not list(project.directory.glob("reports/**/results.jsonl"))


@needs_compiler
def test_every_fallback_is_unsupported_and_record_names_driver(software_project):
    """The CPU provider computes each expected output, so a missed fallback would be a pass."""
    project = software_project
    compile_scale_operator(project.directory / "libscale.so", 2)
    project.configure_backend(
        "ort-webgpu",
        options={"custom_op_library": "libscale.so"},
        rules=[
            {
                "include": ["forced"],
                "options": {"provider_options": {"forceCpuNodeNames": "second"}},
            }
        ],
    )
    write_case(project, "device", "a = Abs(x) y = Neg(a)", -abs(INPUT))
    write_case(project, "name_of_output", "[y] a = Abs(x) y = Neg(a)", -abs(INPUT))
    write_case(project, "forced", "a = Abs(x) [second] y = Neg(a)", -abs(INPUT))
    write_case(project, "whole", "y = Hardmax(x)", [[1, 0], [0, 1]])
    write_case(project, "partial", "a = Abs(x) y = Hardmax(a)", HARDMAX_OUTPUT)
    write_case(project, "half", "a = Abs(x) y = Hardmax(a)", HARDMAX_OUTPUT, "float16")
    write_case(project, "custom", "a = Abs(x) y = test.custom.Scale(a)", 2 * abs(INPUT))
    write_case(project, "branch", BRANCHES.format("Hardmax"), HARDMAX_OUTPUT)
    write_case(project, "device_branch", BRANCHES.format("Sqrt"), np.sqrt(abs(INPUT)))
    folded = "c = Constant<value = float[2, 2] {1, 2, 3, 4}>() y = Neg(c)"
    write_case(project, "folded", folded, -abs(INPUT))
    project("run", "ort-webgpu", "--cases=cases", status=1)
    assert read_messages(project) == {
        "device": "pass",
        "device_branch": "pass",
        "name_of_output": "pass",
        "forced": "fell back to the CPU: Neg",
        "custom": "fell back to the CPU: Scale",
        "folded": "no node ran on the device",
        **dict.fromkeys(("whole", "partial", "half", "branch"), "fell back to the CPU: Hardmax"),
    }
    environment = project.read_record_lines()[0]["environment"]
    assert environment["details"]["driver_name"] == "SwiftShader"
    assert environment["details"]["gpu"].startswith("software: SwiftShader")
    assert "libonnxruntime_providers_webgpu.so" in environment["libraries"]


def test_software_record_does_not_qualify_a_gpu(software_project):
    selection = select_node_cases("test_abs")
    software_project("run", "ort-webgpu", *selection, status=0)
    del software_project.env[SOFTWARE_VARIABLE]
    software_project.write("pyproject.toml", 'tool.onnx-matrix.required_backends = ["ort-webgpu"]')
    arguments = ["qualify", *selection, "--records=reports"]
    assert "in its software_driver" in software_project(*arguments, status=3).text


@pytest.mark.longest
def test_fallback_that_old_assignment_api_omits_is_detected(software_project):
    """In 1.24 it reports neither the provider's nodes, nor a float16 node between casts."""
    project = software_project
    requirements = ["onnxruntime-ep-webgpu==0.6.0", "onnxruntime==1.24.4", "onnx==1.24.0"]
    project.configure_backend("ort-webgpu", requirements=requirements)
    write_case(project, "device", "a = Abs(x) y = Neg(a)", -abs(INPUT))
    write_case(project, "half", "a = Abs(x) y = Hardmax(a)", HARDMAX_OUTPUT, "float16")
    project("run", "ort-webgpu", "--cases=cases", status=1)
    assert read_messages(project) == {"device": "pass", "half": "fell back to the CPU: Hardmax"}


@pytest.mark.skipif(not MOCK_GPU_LIBRARY.is_file(), reason="needs Vulkan's mock driver")
@pytest.mark.parametrize(
    ("software_manifest_name", "is_requested", "expected"),
    [
        ("vk_swiftshader_icd.json", "0", "devices: ['Vulkan Mock Device']"),
        ("renamed.json", "0", 'Vulkan also offers "SwiftShader Device'),
        ("vk_swiftshader_icd.json", "1", 'Vulkan also offers "Vulkan Mock Device"'),
    ],
)
def test_provider_never_chooses_between_gpu_and_software(
    project, software_manifest_name, is_requested, expected
):
    """The mock driver lists a device that is not a CPU, and computes nothing."""
    manifests = [
        write_manifest(project, "mock.json", MOCK_GPU_LIBRARY),
        write_manifest(project, software_manifest_name, SWIFTSHADER_LIBRARY),
    ]
    script = "import ort_webgpu; print('devices:', [x.name for x in ort_webgpu.select_drivers()])"
    process = subprocess.run(
        [sys.executable, "-c", script],
        cwd=ROOT / "adapters",
        env={"VK_DRIVER_FILES": ":".join(manifests), SOFTWARE_VARIABLE: is_requested},
        capture_output=True,
        text=True,
    )
    assert expected in process.stdout + process.stderr
