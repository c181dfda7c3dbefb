"""Secrets reach no file and no log, and a backend's output cannot inject CI commands."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from loopback_server import serve_responses
from sample_models import make_case_files, write_files
from support import configure_faulty_backends

from onnx_matrix.backends.backend import Backend
from onnx_matrix.runner.provenance import make_build
from onnx_matrix.system.secrets import Secrets

OPTIONS_WITH_SECRETS = {
    "fault": "leaks",
    "accessKey": "hunter1hunter",
    "url": "https://example.com/run?a=1&token=hunter2hunter",
    "headers": ["Authorization: Bearer hunter3hunter"],
    "store": "s3://me:hunter4/hunter@hunter@example.com/bucket",
    "flags": ["--password", "hunter5hunter"],
    "tokenizer": "wordpiece",
}


def test_secrets_appear_in_no_file_or_log(project):
    leaking_settings = {
        "options": OPTIONS_WITH_SECRETS,
        "env": {"API_TOKEN": "hunter6-a-long-one-hunter"},
    }
    configure_faulty_backends(project, good="good", leaks=leaking_settings)
    write_files(project, make_case_files("net/"))
    commands = [
        "run good leaks --cases net",
        "expect update",
        "report",
        "compare good leaks",
        "compare good leaks --json",
        "compare good leaks --markdown",
        "qualify --baseline good --candidate leaks --cases net",
        "reduce leaks --cases net --out bug",
        "run good --cases net --against leaks",
    ]
    log = "".join(project(*command.split()).text for command in commands)

    files = [
        path
        for name in ("reports", "expectations", "bug")
        for path in (project.directory / name).rglob("*")
    ]
    assert (project.directory / "bug/report.md") in files and "401 for '(hidden)'" in log
    assert [path for path in files if path.is_file() and b"hunter" in path.read_bytes()] == []
    assert (
        "hunter" not in log
        and project.read_record_lines("leaks")[0]["options"]["tokenizer"] == "wordpiece"
    )
    assert "Forged" in log and not re.search(r"(?m)^\s*::|##\[", log)


@pytest.mark.parametrize(
    "url", ["me:hunter@127.0.0.1:1/a", "127.0.0.1:1/a?token=hunter", "me:a/hunter@127.0.0.1:1/a"]
)
def test_secrets_are_redacted_from_uv_errors(project, url):
    project.env["UV_HTTP_RETRIES"] = "0"
    configure_faulty_backends(
        project,
        mine={"requirements": [f"mine @ http://{url.replace('/a', '/mine-1-py3-none-any.whl')}"]},
    )
    write_files(project, make_case_files("net/"))
    output = project("run", "mine", "--cases", "net", status=3).text
    assert "could not install" in output and "hunter" not in output


@given(
    st.text("QZ@/: é'\"\\", min_size=4).map("Q{}Z".format), st.integers(0, 30), st.integers(0, 30)
)
def test_truncation_leaves_no_part_of_secret(secret, first, last):
    text = f"{'a' * 10}{secret}{'b' * 9}{secret!r}{'c' * 10}"
    assert not {"Q", "Z"} & set(Secrets({"ANY": secret}).redact(text, first, last))


@pytest.mark.parametrize(
    "value",
    [
        "Authorization: Negotiate SEKRET99",
        "https://bob:SEK'RET99@example.com",
        "https://SEK/RET99@example.com",
        "bob:SEKRET99@proxy:8080",
        "--verbose --password SEKRET99",
        "Cookie: a=b; sid=SEKRET99",
        "Ocp-Apim-Subscription-Key: SEKRET99",
        {"tokens": ["SEKRET99"]},
    ],
)
def test_secrets_in_option_values_are_redacted(value):
    secrets = Secrets(settings=value)
    assert "SEK" not in f"{secrets.redact_settings(value)} {secrets.redact(repr(value))}"


def test_variable_field_is_redacted_and_other_text_is_unchanged():
    secrets = Secrets({"DB": "Server=db;Extra=SEKRET99;Port=1"})
    public_text = "Unexpected token: Conv(11) at a.cc:12, see git+https://example.com/a/b@v1"
    assert secrets.redact(f"bad SEKRET99. {public_text}") == f"bad (hidden). {public_text}"


@pytest.mark.parametrize("value", ["hunter2", "/k9Xq+Zr/AbC3dE=", "test", "4711", "k9"])
def test_short_or_path_like_secret_variable_is_redacted(monkeypatch, tmp_path, value):
    public_variables = {
        "USE_AUTH": "true",
        "NO_AUTH": "1",
        "AUTH": "off",
        "TOKEN_DIR": str(tmp_path),
    }
    for name, variable_value in (public_variables | {"DB_PASSWORD": value}).items():
        monkeypatch.setenv(name, variable_value)
    public_text = f"in test_abs {' '.join(public_variables.values())}"
    assert Secrets().redact(f"bad {value} {public_text}") == f"bad (hidden) {public_text}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "requirement"),
    [
        ("mine", "rt @ URL/hunter/rt-1-py3-none-any.whl"),
        ("mine", "URL/hunter/rt-1-py3-none-any.whl"),
        ("mine", "/missing/hunter/rt-1-py3-none-any.whl"),
        ("mine", "rt @ git+URL/hunter/rt"),
        ("mine", "rt"),
        ("mine@URL/hunter/rt-1-py3-none-any.whl", "rt"),
        ("mine@/missing/hunter/rt-1-py3-none-any.whl", "rt"),
    ],
)
def test_error_for_a_missing_package_omits_its_directories(project, name, requirement):
    with serve_responses(project) as server:
        server.default_status = 500
        project.env["UV_DEFAULT_INDEX"] = f"{server.url}/hunter/simple"
        requirements = [requirement.replace("URL", server.url)]
        configure_faulty_backends(project, mine={"package": "rt", "requirements": requirements})
        write_files(project, make_case_files("net/"))
        result = project("run", name.replace("URL", server.url), "--cases=net")
    assert result.status in (2, 3) and "hunter" not in result.text
    assert re.search(r"/\.\.\./(rt|onnx)|takes no URL", result.text)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://h.test/t/{}/simple/rt-1.0.so", "https://h.test/(hidden)/rt-1.0.so"),
        ("https://h.test:8/hooks/{}", "https://h.test:8/(hidden)"),
        ("https://h.test/{}/", "https://h.test/(hidden)"),
        ("https://h.test/ab.{}", "https://h.test/(hidden)"),
        ("--url=s3://u:pw@b/{}/m.onnx?v=1", "--url=s3://(hidden)@b/(hidden)/m.onnx?v=1"),
        ("https://h.test/rt.so", "https://h.test/rt.so"),
        ("http://localhost:8000", "http://localhost:8000"),
    ],
)
def test_path_of_a_url_in_an_option_is_hidden_and_still_identifies_the_build(url, expected):
    first, second = (
        Backend(name="b", adapter="b", options={"server": url.format(token)})
        for token in ("Zq81abcdefghijklmnop", "otherToken")
    )
    assert first.public_options == second.public_options == {"server": expected}
    assert (make_build(first) != make_build(second)) == ("{}" in url)
    assert "{}" not in url or "Zq81" not in first.secrets.redact("404: /Zq81abcdefghijklmnop")
