"""A compiled custom operator, stored cases, and the software Vulkan driver, for adapters' tests."""

import subprocess
from ctypes.util import find_library
from pathlib import Path

import numpy as np
import pytest
from onnx import numpy_helper
from sample_models import make_model

SWIFTSHADER_MANIFEST = Path("/usr/lib/chromium/vk_swiftshader_icd.json")
needs_swiftshader = pytest.mark.skipif(
    not (SWIFTSHADER_MANIFEST.is_file() and find_library("vulkan")),
    reason="needs the packages chromium and libvulkan1",
)
INPUT = np.float32([[1, -2], [3, 4]])


def compile_scale_operator(path, factor):
    """Compile the operator test.custom.Scale, which multiplies by `factor`, to `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    source = Path(__file__).with_name("custom_operator.c")
    subprocess.run(["cc", "-shared", "-fPIC", f"-DFACTOR={factor}", "-o", path, source], check=True)


def write_case(project, name, nodes, expected, element_type="float"):
    """Write the case cases/`name`, whose `nodes` compute y from x = INPUT and give `expected`."""
    model = make_model(f"({element_type}[2, 2] x) => ({element_type}[2, 2] y) {{ {nodes} }}")
    model.opset_import.add(domain="test.custom", version=1)
    project.write(f"cases/{name}/model.onnx", model.SerializeToString())
    dtype = {"float": np.float32, "float16": np.float16}[element_type]
    for file_name, array in (("input_0.pb", INPUT), ("output_0.pb", expected)):
        tensor = numpy_helper.from_array(np.asarray(array, dtype))
        project.write(f"cases/{name}/test_data_set_0/{file_name}", tensor.SerializeToString())
