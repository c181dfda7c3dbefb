"""Opening users' models: valid files run, and malformed ones give `invalid`."""

import tarfile

import numpy as np
from case_directories import write_and_stat_tree, write_case
from sample_models import A, B, make_case_files, make_model, serialize_tensor, write_files
from serialized_files import LFS_POINTER, make_external_data_model, make_npz, make_tar


def test_malformed_cases_are_invalid_and_others_run(project):
    model_bytes = make_model().SerializeToString()
    oversized_entry = tarfile.TarInfo("model.onnx")
    oversized_entry.size = 2**40
    project.write("secret.bin", A.tobytes())
    malformed = {
        "cut": ({"cut/model.onnx": model_bytes[:-9]}, "truncated"),
        "empty": ({"empty.onnx": b""}, "truncated"),
        "wrong-type": (
            make_case_files("wrong-type/")
            | {"wrong-type/test_data_set_0/input_0.pb": serialize_tensor(A.astype(int))},
            'input "a" is int64[1,2], and the model declares float32[?,2]',
        ),
        "short": (dict(list(make_case_files("short/").items())[::3]), "no inputs"),
        "corrupt": (
            make_case_files("corrupt/") | {"corrupt/test_data_set_0/output_0.pb": b"\xff" * 9},
            "set_0",
        ),
        "json": (make_case_files("json/") | {"json/data.json": b'{"rtol": "big"}'}, "data.json"),
        "pickle": (
            {"pickle/model.onnx": model_bytes, "pickle/d.npz": make_npz(a=np.array([print]), b=B)},
            "allow_pickle",
        ),
        "up": ({"up/model.onnx": make_external_data_model("../../secret.bin")}, "outside"),
        "root": (
            {"root/model.onnx": make_external_data_model(str(project.directory / "secret.bin"))},
            "outside",
        ),
        "link": ({"link/model.onnx": make_external_data_model("w.bin")}, "outside"),
        "missing": ({"missing/model.onnx": make_external_data_model("w.bin")}, "is missing"),
        "traversal": (
            {"traversal.tgz": make_tar({"../../evil.onnx": model_bytes})},
            "reaches outside",
        ),
        "oversized": ({"oversized.tar.gz": oversized_entry.tobuf()}, "more than 20 GB"),
        "truncated": ({"truncated.tar.gz": make_tar(make_case_files())[:150]}, "corrupt"),
        "pointer": (
            {"pointer.onnx": LFS_POINTER},
            "Git LFS pointer",
        ),
        "ambiguous/a": (
            make_case_files("ambiguous/", model_name="a.onnx") | {"ambiguous/b.onnx": model_bytes},
            "not clear",
        ),
        "ambiguous/b": ({}, "not clear"),
    }
    write_and_stat_tree(
        project,
        make_case_files("good/")
        | {name: content for files, _ in malformed.values() for name, content in files.items()},
    )
    (project.directory / "tree/link/w.bin").symlink_to(project.directory / "secret.bin")
    project("run", "ort-cpu", "--cases", "tree", status=1)

    assert project.read_outcomes() == dict.fromkeys(malformed, "invalid") | {"good": "pass"}
    for name, (_, message) in malformed.items():
        assert message in project.read_results()[name]["message"]
    assert not list(project.directory.rglob("evil.onnx"))


def test_partial_outputs_overrides_and_symlinks_are_read_and_exported(project):
    two_output_graph = "(float[1, 2] x) => (float[1, 2] y, float[1, 2] z) { y = Neg(x) z = Abs(x) }"
    default_input_graph = """(float[2] w, float[2] x) => (float[2] y) <float[2] w = {1, 2}>
        { a = Add(x, w) y = Neg(a) }"""
    write_case(project, "tree/some", two_output_graph, x=-A, z=A)
    write_case(project, "tree/some-wrong", two_output_graph, x=-A, z=B)
    write_case(project, "tree/ignored", two_output_graph, x=-A, y=B, z=A)
    write_case(project, "tree/misspelt", two_output_graph, x=-A, z=A)
    write_case(project, "tree/override", default_input_graph, w=B[0], x=A[0], y=-A[0] - B[0])
    project.write("tree/ignored/data.json", '{"outputs": {"y": {"ignore": true}}}')
    project.write("tree/misspelt/data.json", '{"outputs": {"Y": {"ignore": true}}}')
    project.write("tree/phone.ort", "")
    write_files(
        project,
        {"tree/hub/blobs/1": make_external_data_model("w.bin"), "tree/hub/blobs/2": A.tobytes()},
    )
    project.write("tree/hub/snapshots/x/data.npz", make_npz(x=B[0], y=A[0] + B[0]))
    for name, blob in {"model.onnx": 1, "w.bin": 2}.items():
        (project.directory / "tree/hub/snapshots/x" / name).symlink_to(f"../../blobs/{blob}")

    assert "left out tree/phone.ort" in project("run", "ort-cpu", "--cases=tree", status=1).text
    passing = dict.fromkeys(["some", "ignored", "override", "hub/snapshots/x"], "pass")
    assert project.read_outcomes() == passing | {"some-wrong": "invalid", "misspelt": "invalid"}
    project("export", "copy", "--cases=tree", status=0)
    project("run", "ort-cpu", "--cases=copy", "--out=again", status=1)
    assert project.read_outcomes(out="again") == passing | {"some-wrong": "invalid"}
