"""A selection loads only the suites that it can match."""

import pytest

from onnx_matrix.cases.selection import Selection
from onnx_matrix.cases.suite import select_cases
from onnx_matrix.system.errors import UsageError

SUITES = ("simple", "pytorch-operator")


@pytest.mark.parametrize(
    ("fields", "expected_suites"),
    [
        ({"include": ("^simple/test_sign",)}, ("simple",)),
        ({"include": (r"^pytorch\-operator/",)}, ("pytorch-operator",)),
        ({"exclude": ("^simple/",)}, ("pytorch-operator",)),
        ({"exclude": ("operator/",)}, ("simple",)),
        ({"exclude": ("^simple/test_sign",)}, SUITES),
        ({"include": ("^simple/", "^pytorch-operator/")}, SUITES),
        ({"include": ("^simple/", "add")}, SUITES),
        ({"include": ("^simple/|add",)}, SUITES),
        ({"include": ("^pytorch/?",)}, SUITES),
        ({"include": ("^pytorch/{0}",)}, SUITES),
        ({"include": ("^pytorch/(?#comment)?",)}, SUITES),
        ({"include": ("^simple/",), "ops": ("Sign", "Conv")}, SUITES),
    ],
)
def test_only_suites_that_can_match_are_loaded(fields, expected_suites):
    assert tuple(select_cases(Selection(suites=SUITES, **fields)).corpus_ids) == expected_suites


def test_ruling_out_every_suite_builds_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNX_MATRIX_CACHE", str(tmp_path))
    with pytest.raises(UsageError, match="none of the cases of simple, pytorch-operator"):
        select_cases(Selection(suites=SUITES, include=("^edges/",)))
    assert not list(tmp_path.iterdir())
