"""The cases that ship with onnx."""

from onnx_matrix.cases.official import make_official_suite

SUITES = [
    make_official_suite("node"),
    make_official_suite("simple"),
    make_official_suite("real"),
    make_official_suite("pytorch-converted", last_shipped_in="1.23.2"),
    make_official_suite("pytorch-operator", last_shipped_in="1.23.2"),
]
