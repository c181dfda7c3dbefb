"""A generated corpus's id depends on its cases, and not on the source text of its rules."""

import pytest
from support import TemporaryProject, configure_faulty_backends

RULES = """\
import numpy as np
from kit import one_node


def cases():
    data = np.float32([1, 2, -3, np.inf])
    expected = np.float32([1, 2, -1.5, np.inf])
    yield one_node("leaky", "LeakyRelu", 16, [data], [expected], alpha=0.5)

    indices = np.int64([100000])
    yield one_node("integers", "Abs", 13, [indices], [indices], settings={"rtol": 1e-4})

    weights, difference = np.float32([5, 6]), np.float32([0, 2])
    yield one_node("weights", "Sub", 13, [np.float32([5, 8]), weights], [difference], constants=1)

    yield one_node("rows", "Flatten", 13, [np.float32([[7]])], [np.float32([[7]])], axis=1)

    yield one_node("mixed", "Abs", 13, [np.float32([30000, 2])], [np.float32([30000, 2])])
"""
EQUIVALENT_EDITS = {
    "unchanged": ("data", "data"),
    "renamed_variable": ("data", "input_values"),
    "added_comment": ("def cases():", "# A comment.\ndef cases():"),
    "last_bit_of_output": ("-1.5,", "-1.5000001,"),
    "sign_of_rounding_error": ("[0, 2]", "[-1e-9, 2]"),
}
SIGNIFICANT_EDITS = {
    "input_value": ("-3,", "-4,"),
    "last_bit_of_initializer": ("[5, 6]", "[5, 6.0000005]"),
    "input_sign_next_to_large_value": ("[30000, 2])], [", "[30000, -2])], ["),
    "output_next_to_large_value": ("[30000, 2])])", "[30000, 2.01])])"),
    "input_order": ("1, 2, -3", "2, 1, -3"),
    "input_shape": ("[np.float32([[7]])], [", "[np.float32([[[7]]])], ["),
    "output_value": ("-1.5,", "-2.5,"),
    "output_infinity": ("-1.5, np.inf", "-1.5, np.nan"),
    "initializer_value": ("[5, 6]", "[5, 7]"),
    "integer_value": ("100000", "100001"),
    "float_attribute": ("alpha=0.5", "alpha=0.25"),
    "integer_attribute": ("axis=1", "axis=0"),
    "op_type": ('"Abs"', '"Neg"'),
    "tolerance": ("1e-4", "1e-5"),
    "case_name": ('"leaky"', '"leaky_relu"'),
}


@pytest.fixture(scope="module")
def corpus_ids(tmp_path_factory):
    """The corpus id that a run records for each edit of RULES. Each is a separate suite."""
    project = TemporaryProject(tmp_path_factory.mktemp("project"))
    configure_faulty_backends(project, fake="good")
    edits = EQUIVALENT_EDITS | SIGNIFICANT_EDITS
    for name, (old, new) in edits.items():
        assert old in RULES
        project.write(f"suites/rules/{name}.py", RULES.replace(old, new))
    project("run", "fake", *(f"--suite={name}" for name in edits), "--include=test_rows")
    return project.read_record_lines()[0]["corpus"]


@pytest.mark.parametrize("edit", EQUIVALENT_EDITS)
def test_equivalent_cases_keep_the_id(corpus_ids, edit):
    assert corpus_ids[edit] == corpus_ids["unchanged"]


@pytest.mark.parametrize("edit", SIGNIFICANT_EDITS)
def test_changing_a_case_changes_the_id(corpus_ids, edit):
    assert corpus_ids[edit] != corpus_ids["unchanged"]
