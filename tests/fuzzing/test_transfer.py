"""`fuzz --tx` brings the findings of other machines into the local directory."""

import pytest
from fuzzing_setup import fuzz_operator
from support import configure_faulty_ort


@pytest.mark.longest
@pytest.mark.slow
def test_remote_finding_is_stored_once_and_can_be_adopted(project):
    configure_faulty_ort(project, subject={"replace": {"Floor": "Ceil"}})
    for _ in range(2):
        assert "new    Floor-wrong\n" in fuzz_operator(project, "Floor", "--tx=2*popen", status=1)
        (finding,) = (project.directory / "reports/fuzz/subject").glob("Floor-wrong*")
        assert (finding / "repro.py").exists() and (finding / "test_data_set_0").is_dir()
    project("expect", "update", "subject", "--findings=reports/fuzz/subject", status=0)
    text = fuzz_operator(project, "Floor", "--tx=popen", "--out=other", status=0)
    assert "known  Floor-wrong\n" in text
