"""Sample expectation files, and functions that parse and update them in memory."""

import tomllib

from onnx_matrix.expectations.file import Condition, parse_expectations
from onnx_matrix.expectations.update import update_expectations
from onnx_matrix.expectations.verdict import Expectations, is_unexpected_result
from onnx_matrix.records.record import RunContext
from onnx_matrix.records.result import Outcome, Result, Stage

RUN_CONTEXT = RunContext("2.0", "1.24.0", "x86_64", "Linux")
OVERLAPPING_ENTRIES = """
[[expect]]
outcome = "unsupported"
reason = "selector"
ops = ["DFT", "STFT"]
opset = ">=20"

[[expect]]
outcome = "error"
reason = "named"
cases = ["a", "b"]

[[expect]]
outcome = "crash"
reason = "conditional"
when = { version = "<2.4", machine = "X86_64" }
cases = ["b"]
"""
COMMENTED_ENTRIES = """\
# Top.

# About the first.
[[expect]]
outcome = "error"
reason = "Fixed since."
cases = ["a"]

# About the second.
[[expect]]
outcome = "unsupported"
reason = "Écrit à la main."  # Inline.
cases = [
    "b",  # On b.
    "c",
    "never-ran",
]
"""


def make_minimal_result(case, outcome, message="", **fields):
    """Return a result with no suite or model metadata, unless `fields` sets them."""
    return Result(
        case=case, outcome=Outcome(outcome), stage=Stage.RUN, message=message, seconds=0, **fields
    )


def load_expectations(text, context=RUN_CONTEXT):
    """Return the expectations that the TOML `text` gives in `context`."""
    return Expectations(parse_expectations(tomllib.loads(text), "test"), context)


def find_unexpected_cases(text, results, context=RUN_CONTEXT):
    """Return the case ids of the `results` that the expectation file `text` does not accept."""
    expectations = load_expectations(text, context)
    return [
        r.case for r in results if is_unexpected_result(r, expectations.find_entry(r.partial_case))
    ]


def update_text(text, results, context=RUN_CONTEXT, when=None):
    """Return the expectation file `text`, updated with the `results` of a complete run."""
    return update_expectations(text, results, context, when or Condition(), is_full_run=True).text
