"""The suites that a plan selects for a backend."""

from support import configure_faulty_backends


def test_backend_suites_take_precedence_over_required_suites(project):
    policy = {"required_suites": ["simple"]}
    configure_faulty_backends(
        project,
        policy,
        one="good",
        two={"options": {"fault": "good"}, "suites": ["pytorch-operator"]},
    )
    project("run", "one", "two")
    assert [list(project.read_record_lines(name)[0]["corpus"]) for name in ("one", "two")] == [
        ["simple"],
        ["pytorch-operator"],
    ]
