"""Atomic writes."""

import resource

from case_selections import SIX_CASES
from support import get_fake_adapter


def test_failed_write_leaves_expectation_file_unchanged(project):
    project("run", get_fake_adapter("Refuses"), *SIX_CASES, status=1)
    original_text = "# User comment.\n"
    path = project.write("expectations/misbehaving.Refuses.toml", original_text)

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (64, 64))

    project.env["PYTHONDONTWRITEBYTECODE"] = "1"
    assert path.name in project("expect", "update", preexec_fn=limit_file_size, status=3).text
    assert path.read_text() == original_text
    assert list(path.parent.iterdir()) == [path]
