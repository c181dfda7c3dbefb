"""One suite for each file in rules/ that defines `cases`, named after the file."""

from pathlib import Path

from onnx_matrix.cases.generated import find_generated_suites

SUITES = find_generated_suites(Path(__file__).with_name("rules"))
