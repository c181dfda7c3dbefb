"""A vendor's operators are generated only for a backend that declares their domain."""

from random import Random

from onnx_matrix.fuzzing.unsupported import UnsupportedKernels


def test_vendor_kernel_is_avoided_unless_its_domain_is_declared():
    vendor_kernel, ml_kernel = ("com.microsoft.Gelu", 1, "float32"), ("ai.onnx.ml.Scaler", 1, "")
    undeclared = UnsupportedKernels(Random(0), None)
    assert vendor_kernel in undeclared and ml_kernel not in undeclared
    assert vendor_kernel not in UnsupportedKernels(Random(0), None, ["com.microsoft"])
