"""Bisection over the commits of a source tree."""

import pytest
from source_trees import commit_all
from support import select_node_cases


@pytest.mark.longest
@pytest.mark.slow
def test_bisect_finds_first_failing_commit(project):
    commits = []
    project.write("tree/pyproject.toml", '[project]\nname = "tiny"\nversion = "1"\n')
    project.write(
        "mine.py",
        "import tiny, types\n"
        "def prepare(*_): return types.SimpleNamespace(run=lambda x: [tiny.sign * abs(x[0])])",
    )
    for index, sign in enumerate((1, 1, -1, -1)):
        project.write("tree/tiny.py", f"# {index}\nsign = {sign}\n")
        commits.append(commit_all(project.directory / "tree")[:10])
    project.configure_backend("mine", adapter="mine.py", package="tiny", requirements=["./tree"])
    output = project(
        "bisect", "mine", *select_node_cases("test_abs"), "--from=HEAD~3", "--to=HEAD", status=0
    ).text
    assert f"{commits[1]} pass -> {commits[2]} mismatch" in output and "values differ" in output
    project("run", "mine@./tree#HEAD~3", *select_node_cases("test_abs"), status=0)
    assert project.read_record_lines()[0]["environment"]["details"]["commit"].startswith(commits[0])
