"""A project's rules give all their cases, as they are now, or an error."""

import numpy as np
import pytest
from support import get_fake_adapter

RULES = """import sys
from pathlib import Path
import numpy as np
from kit import one_node

def make_case(name, expected=np.float32([1])):
    return one_node(name, "Abs", 13, [np.float32([-1])], [expected])

def cases():
    {body}
"""


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("yield from ()", "yields no case"),
        ("yield make_case('abs'); sys.exit()", "exited before its last case"),
        ("yield make_case('abs'); yield make_case('abs/neg')", 'has a "/"'),
        ("yield make_case('abs'); yield make_case('abs')", "is repeated"),
    ],
)
def test_rules_that_would_lose_a_case_give_an_error(project, body, message):
    project.write("suites/rules/subject.py", RULES.format(body=body))
    process = project.start("list", "cases", "--suite=subject")
    assert message in process.communicate()[0] and process.returncode == 3


def test_changed_data_file_rebuilds_the_suite(project):
    body = "yield make_case('abs', np.load(Path(__file__).with_name('expected.npy')))"
    rules = project.write("suites/rules/subject.py", RULES.format(body=body))
    for value, status in ((1, 0), (9, 1)):
        np.save(rules.with_name("expected.npy"), np.float32([value]))
        project("run", get_fake_adapter("Correct"), "--suite=subject", status=status)
