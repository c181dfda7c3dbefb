"""Models in onnx's text formats."""

import onnx
from case_directories import make_data_set, write_tree
from onnx.serialization import registry
from sample_models import A, B, make_case_files, make_model
from serialized_files import make_external_data_model, make_npz, make_tar

from onnx_matrix.cases.file_kinds import MODEL_EXTENSION


def serialize_model(extension, proto=None):
    """Return `proto`, or the default model, in the format of the file extension `extension`."""
    serializer = registry.get(registry.get_format_from_file_extension(extension))
    return serializer.serialize_proto(proto or make_model())


def test_models_run_in_each_format_of_onnx(project):
    extensions = [
        extension
        for name in ("protobuf", "textproto", "json", "onnxtxt")
        for extension in registry.get(name).file_extensions
    ]
    assert all(map(MODEL_EXTENSION.fullmatch, extensions))
    correct = {
        extension[1:]: make_data_set("test_data_set_0/")
        | {f"net{extension}": serialize_model(extension)}
        for extension in extensions
    }
    external_data_model = onnx.load_model_from_string(make_external_data_model("w.bin"))
    correct["external"] = {
        "model.json": b"\xef\xbb\xbf" + serialize_model(".json", external_data_model),
        "w.bin": A.tobytes(),
        "data.npz": make_npz(x=B[0], y=A[0] + B[0]),
    }
    add_model = make_model("(float[n, 2] a, float[n, 2] b) => (float[n, 2] y) { y = Add(a, b) }")
    write_tree(
        project,
        correct
        | {"two": make_case_files() | {"model.onnxtxt": serialize_model(".onnxtxt", add_model)}},
    )
    project.write("tree/packed.tgz", make_tar(correct["json"] | {"config.json": b"{}"}))
    project.write("tree/cut.textproto", serialize_model(".textproto")[:-30])
    project("run", "ort-cpu", "--cases=tree", "-n1", status=1)
    assert project.read_outcomes() == dict.fromkeys([*correct, "packed", "two"], "pass") | {
        "two/model.onnxtxt": "invalid",
        "cut": "invalid",
    }
    assert (
        project("list", "cases", "--cases=tree/json/net.json", "--op=Sub", status=0).text.split()[0]
        == "json"
    )
