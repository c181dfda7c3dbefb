"""Cases that are sent to a worker in one batch each get their own outcome and output."""

import pytest
from fakes import randomized
from support import FAKES_DIRECTORY

from onnx_matrix.cases.selection import Selection
from onnx_matrix.cases.suite import select_cases

pytestmark = pytest.mark.slow
CASE_PATTERN = "^test_(add|sub|mul|and|or|arg)"


@pytest.mark.parametrize(
    ("seed", "worker_count", "is_expected"),
    [pytest.param(3, 1, True, marks=pytest.mark.longest), (2, 2, False)],
)
def test_pipelined_case_gets_its_own_outcome_and_output(
    project, monkeypatch, seed, worker_count, is_expected
):
    monkeypatch.setenv("SEED", project.env.setdefault("SEED", str(seed)))
    cases = select_cases(Selection(suites=("node",), include=(CASE_PATTERN,))).cases
    expected = {
        case.name: randomized.OUTCOME_BY_BEHAVIOUR[randomized.choose_behaviour(case.name)]
        for case in cases
    }
    assert set(expected.values()) == set(randomized.OUTCOME_BY_BEHAVIOUR.values())
    # Without expectations, failures are retried, and the cases queued after them are resent.
    entries = (
        f'[[expect]]\noutcome = "{outcome}"\nreason = "Seeded."\ncases = ["node/{name}"]\n'
        for name, outcome in expected.items()
    )
    project.write("expectations/randomized.toml", "".join(entries) if is_expected else "")
    options = ["--suite=node", "--include", CASE_PATTERN, "--timeout=1.5", "-n", worker_count]
    project("run", FAKES_DIRECTORY / "randomized.py", *options, status=0 if is_expected else 1)

    assert project.read_outcomes() == expected
    for name, result in project.read_results().items():
        output_lines = [line for line in result.get("output", "").splitlines() if line[:1] != " "]
        steps = ["preparing"] if result["stage"] == "prepare" else ["preparing", "running"]
        has_output = result["outcome"] in ("error", "crash", "timeout")
        assert output_lines == [f"{step} {name}" for step in steps if has_output]
    assert not project.list_processes()
