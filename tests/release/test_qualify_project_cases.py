"""`qualify` on the models that pyproject.toml names."""

from sample_models import A, make_case_files, write_files
from support import configure_faulty_backends, select_node_cases


def test_configured_cases_are_qualified(project):
    write_files(project, make_case_files("models/net/", y=A))
    configure_faulty_backends(
        project, {"required_backends": ["mine"], "cases": "models"}, mine="good"
    )
    assert "    net" in project("qualify", *select_node_cases("test_abs", "net"), status=1).text
