"""Benchmarks of onnx-matrix against baselines. `nox -s bench -- NAME...` selects sections.

A section is a module whose `measure_rows` takes an empty temporary directory and yields `Row`s.
"""
