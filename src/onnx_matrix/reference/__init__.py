"""ONNX's operators in numpy, written from the specification, with a bound on their rounding.

The generated suites import this package in another environment, so it needs only numpy and onnx.
"""
