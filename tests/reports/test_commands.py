"""Tests of the commands that reports print."""

from qualification_setup import qualify_faulty_backends
from sample_models import write_model_case
from support import configure_faulty_backends, parse_printed_command, select_node_cases


def test_printed_commands_reproduce_the_failure(project):
    no_data_case = write_model_case(project, "no_data")
    text = qualify_faulty_backends(project, "good", "negates", *no_data_case, status=1)
    assert "no_data  mismatch" in project(*parse_printed_command(text, "again"), status=1).text
    assert "still mismatch" in project(*parse_printed_command(text, "shrink"), status=0).text
    project(
        *parse_printed_command(
            project.read("reports/qualification/junit.xml").replace("</", "\n"), "again"
        ),
        status=1,
    )


def test_command_of_a_suites_case_does_not_need_the_users_models(project):
    configure_faulty_backends(project, subject="negates")
    selection = [*write_model_case(project, "own"), *select_node_cases("test_abs")]
    command = parse_printed_command(project("run", "subject", *selection, status=1).text, "again")
    assert "--suite" in command and "--cases" not in command
