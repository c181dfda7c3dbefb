"""The suite of the findings that a backend's expectation file has adopted."""

from onnx_matrix.cases.adopted import load_findings
from onnx_matrix.cases.case import FUZZ_SUITE
from onnx_matrix.cases.suite import Suite

SUITES = [Suite(FUZZ_SUITE, load_findings)]
