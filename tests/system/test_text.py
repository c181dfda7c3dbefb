"""Escaping of a backend's text for the terminal."""

from support import get_fake_adapter, select_node_cases


def test_control_characters_are_escaped_in_console_output(project):
    output = project(
        "run", get_fake_adapter("Raises"), *select_node_cases("test_abs"), status=1
    ).text
    assert "\x1b" not in output and "\x00" not in output and "\\x00" in output
