"""The command that is printed to reproduce a failure."""

from support import get_fake_adapter, parse_printed_command, select_node_cases


def test_printed_rerun_command_reproduces_mismatch(project):
    output = project(
        "run", get_fake_adapter("OneNan"), *select_node_cases("test_abs", "test_abs_.*"), status=1
    ).text
    arguments = parse_printed_command(output, "again")

    assert "worst at [1,2,3]: actual nan" in project(*arguments, status=1).text
    assert project.read_outcomes() == {"test_abs": "mismatch"}
