"""`ort-cuda` on stub libraries, with no GPU: node placement, refusals and start-up errors."""

import os
import subprocess

import gpu_stubs
import pytest
from class_token_graph import CLASS_TOKEN_GRAPH
from gpu_stubs import needs_compiler
from sample_models import make_model
from support import FAKES_DIRECTORY, ROOT, select_node_cases

MISSING_CUDNN_SOURCE = """
import ctypes, sys
sys.path.append({adapter_directory!r})
from ort_backend import OrtBackend

class LoaderWithoutCudnn(ctypes.CDLL):
    def __init__(self, name, *arguments):
        super().__init__("absent.so" if "cudnn" in str(name) else name, *arguments)
    def __getitem__(self, name):
        return super().__getitem__("absent" if "cudnn" in name else name)

ctypes.CDLL = LoaderWithoutCudnn
"""


@pytest.fixture(scope="module")
def stub_interpreter(tmp_path_factory):
    """An interpreter that runs onnxruntime-gpu on the stub libraries."""
    return gpu_stubs.build_interpreter(tmp_path_factory.mktemp("stubs"))


@pytest.fixture
def stub_run_arguments(project, stub_interpreter):
    """The arguments that run `ort-cuda` on the stub libraries."""
    project.env["LD_LIBRARY_PATH"] = str(stub_interpreter.with_name("driver"))
    return ["run", "ort-cuda", "--python", stub_interpreter]


@pytest.mark.slow
@needs_compiler
class TestOnStubs:
    @pytest.mark.longest
    def test_case_unsupported_on_cpu_is_not_error_on_cuda(self, project, stub_run_arguments):
        # Without kernels, these read a count from poisoned memory and are slow to fail.
        selection = [
            "--suite=node",
            "--exclude=compress|nonzero|window(_symmetric)?_expanded|range_.*expanded|nonmax|unique",
        ]
        project("run", "ort-cpu", *selection, status=0)
        project(*stub_run_arguments, *selection, "--shard=1/8", "--timeout=5", status=1)
        cpu_outcomes, cuda_results = (
            project.read_outcomes("ort-cpu"),
            project.read_results("ort-cuda"),
        )
        errors = {
            name
            for name, result in cuda_results.items()
            if result["outcome"] == "error" and cpu_outcomes[name] == "unsupported"
        }
        # CUDA has this kernel, and it fails on a padded mask as the CPU's does in float32.
        assert errors <= {
            "test_attention_4d_causal_padded_kv_bf16",
            "test_attention_4d_padded_kv_bf16",
        }
        prepare_stage_results = [
            result for result in cuda_results.values() if result["stage"] == "prepare"
        ]
        assert len(prepare_stage_results) > 70 and not [
            result["case"] for result in prepare_stage_results if result.get("surprise")
        ]
        assert not [
            result["case"]
            for result in cuda_results.values()
            if result.get("expected") and result["stage"] != "prepare"
        ]

        pattern = "^test_(basic_conv_with_padding|group_normalization_example|shape|det_2d|abs)$"
        project(*stub_run_arguments, "--suite=node", "--include", pattern, "--out=subset", status=1)
        cuda_results = project.read_results(out="subset")
        # A cuDNN failure is an error and not a refusal.
        assert cuda_results["test_basic_conv_with_padding"]["outcome"] == "error"
        assert cuda_results["test_group_normalization_example"]["stage"] != "prepare"
        assert cuda_results["test_shape"]["outcome"] == "pass"
        assert cuda_results["test_det_2d"]["outcome"] == "unsupported"
        assert "actual 1.5365222e+16" in cuda_results["test_abs"]["message"]  # Poisoned memory.

    def test_broken_cudnn_stops_run(self, project, stub_run_arguments):
        project.env["STUB_CUDNN_STATUS"] = "1008"
        assert (
            "cuDNN 9 is missing or broken"
            in project(*stub_run_arguments, *select_node_cases("test_abs"), status=3).text
        )

    def test_missing_cudnn_stops_run(self, project, stub_run_arguments):
        """The library is hidden from the loader, as if the package were not installed."""
        project.write(
            "missing_cudnn.py",
            MISSING_CUDNN_SOURCE.format(adapter_directory=str(ROOT / "adapters")),
        )
        project.configure_backend("ort-cuda", adapter="missing_cudnn.py:OrtBackend")
        assert (
            "Install nvidia-cudnn-cu13"
            in project(*stub_run_arguments, *select_node_cases("test_abs"), status=3).text
        )

    def test_old_driver_stops_run_with_explicit_interpreter(self, project, stub_run_arguments):
        project.env["STUB_CUDA"] = "12040"
        assert (
            "built for CUDA 13"
            in project(*stub_run_arguments, *select_node_cases("test_abs"), status=3).text
        )

    def test_class_token_shape_arithmetic_may_fall_back(self, project, stub_run_arguments):
        project.write("net.onnx", make_model(CLASS_TOKEN_GRAPH).SerializeToString())
        project.configure_backend(
            "ort-cuda", adapter=f"{FAKES_DIRECTORY / 'prepare_only.py'}:PrepareOnly"
        )
        project(*stub_run_arguments, "--cases=net.onnx", status=0)
        assert project.read_results()["net"]["fallback"]

    def test_tensorrt_gets_device_index_libraries_and_tf32_override(
        self, stub_interpreter, tmp_path
    ):
        """TensorRT itself is absent, so this stops before a session."""
        script = """if True:
            import os, ort_providers
            options = {"provider": ort_providers.TENSORRT}
            options["provider_options"] = {"trt_fp16_enable": True}
            print(ort_providers.resolve_provider("CUDA:1", options).options)
            print(os.environ["NVIDIA_TF32_OVERRIDE"])"""

        def run_script():
            return subprocess.run(
                [stub_interpreter, "-c", script],
                cwd=ROOT / "adapters",
                env={"LD_LIBRARY_PATH": str(tmp_path), "ORT_DISABLE_TELEMETRY": "1"},
                capture_output=True,
                text=True,
            )

        assert "Add tensorrt-cu13-libs==10.* to `requirements`" in run_script().stderr
        for name in ("libnvinfer.so.10", "libnvinfer_plugin.so.10", "libnvonnxparser.so.10"):
            subprocess.run(["cc", "-shared", "-xc", os.devnull, "-o", tmp_path / name], check=True)
        assert run_script().stdout.splitlines()[-2:] == [
            "{'device_id': 1, 'trt_fp16_enable': 'true'}",
            "0",
        ]
