"""The digests that bind a record to a backend's code."""

from onnx_matrix.backends.backend import Backend
from onnx_matrix.backends.digests import compute_backend_digests


def test_digest_covers_files_in_program_directory(tmp_path):
    backend = Backend(name="mine", adapter="", command=("sh", str(tmp_path / "main.sh")))
    for name in ("main.sh", "libkernels.so"):
        (tmp_path / name).write_text("one")
    original_digests = compute_backend_digests(backend)
    (tmp_path / "libkernels.so").write_text("two")
    assert compute_backend_digests(backend) != original_digests


def test_digest_of_possible_secret_is_truncated():
    program = Backend(name="", adapter="", command=("true", "hunter2"))
    adapter = Backend(name="", adapter=__file__, env={"KEY": "hunter2"})
    assert (
        len(compute_backend_digests(program)["command"])
        == len(compute_backend_digests(adapter)["adapter"])
        == 8
    )
