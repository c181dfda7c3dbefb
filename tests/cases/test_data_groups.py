"""Each data or settings file of a model is read, or refused by name."""

import io
import json
import tarfile

from case_directories import (
    MODEL_BYTES,
    SINGLE_MODEL_FILES,
    TWO_MODEL_FILES,
    Y,
    make_data_set,
    write_tree,
)
from sample_models import A, B, make_case_files, serialize_tensor, write_files
from serialized_files import make_external_data_model, make_npy, make_npz, make_tar, make_zip


def make_tar_with_link():
    """Return a .tar.gz archive that has a model and a symbolic link in place of a data set."""
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w:gz") as archive:
        entry = tarfile.TarInfo("model.onnx")
        entry.size = len(MODEL_BYTES)
        archive.addfile(entry, io.BytesIO(MODEL_BYTES))
        link = tarfile.TarInfo("test_data_set_1")
        link.type, link.linkname = tarfile.SYMTYPE, "elsewhere"
        archive.addfile(link)
    return stream.getvalue()


def test_data_is_read_under_any_directory_name(project):
    # The wrong expected output in each of these directories gives a mismatch only if it is read.
    names = ["test_data_0", "test_data_set_1 (copy)", "Copy of set", "data/test_data_set_0"]
    mismatching = {
        f"wrong{index}": make_case_files() | make_data_set(f"{name}/", Y + 1)
        for index, name in enumerate(names)
    }
    mismatching["samples"] = SINGLE_MODEL_FILES | {
        "samples/0.npz": make_npz(a=A, b=B, y=Y),
        "samples/1.npz": make_npz(a=A, b=B, y=Y + 1),
    }
    mismatching["named"] = SINGLE_MODEL_FILES | {
        "a.pb": serialize_tensor(A),
        "b.pb": serialize_tensor(B),
        "y.pb": serialize_tensor(Y + 1),
    }
    unrelated = {
        "config.json": json.dumps({"model_type": "bert", "ir_version": 8, "graph": {}}),
        "summary.json": json.dumps({"ir_version": 8, "inputs": ["a", "b"]}),
        "config.pbtxt": 'name: "net"\nplatform: "onnxruntime_onnx"',
        "saved_model.pb": b"\x08\x01\x12\x00",
        "voices/one.npy": make_npy(A),
        "test_data/cat.jpg": "",
        "test_data_set_0/README.txt": "",
        "test_data_set_0/output_0.pb.bak": "",
        "reports/ort-cpu/inputs/0123/test_data_set_0/input_0.pb": serialize_tensor(A),
    }
    correct = {
        "ort": make_case_files(data_directory="test_data_0/"),
        "unrelated": make_case_files() | unrelated,
        "test_data_set_7": make_case_files(),
        "weights": {
            "model.onnx": make_external_data_model("w.npy"),
            "w.npy": A.tobytes(),
            "data.npz": make_npz(x=B[0], y=A[0] + B[0]),
        },
    }
    write_tree(project, mismatching | correct)
    write_tree(
        project, {"flat": TWO_MODEL_FILES | make_data_set("a/") | make_data_set("b_data/", Y + 1)}
    )
    project.write("tree/packed.zip", make_zip(mismatching["wrong1"]))
    project("run", "ort-cpu", "--cases=tree", "-n1", status=1)
    assert project.read_outcomes() == (
        dict.fromkeys([*mismatching, "packed", "flat/b"], "invalid")
        | dict.fromkeys([*correct, "flat/a"], "pass")
    )


def test_unread_data_and_settings_make_a_case_invalid(project):
    def make_case_with_settings(text):
        return make_case_files() | {"data.json": text}

    refused = {
        "key": (
            make_case_with_settings('{"output": {}}'),
            'unknown key "output". Did you mean "outputs"?',
        ),
        "inner-key": (make_case_with_settings('{"outputs": {"y": {"topk": 1}}}'), 'mean "top_k"?'),
        "duplicate": (make_case_with_settings('{"atol": 0, "atol": 9}'), 'duplicate key "atol"'),
        "both": (
            make_case_with_settings('{"atol": 0, "precision": "float16"}'),
            '"precision" replaces',
        ),
        "deep": (
            make_case_with_settings('{"shapes": {"a":' + "[" * 10**5),
            "Expected `int | str`, got `array`",
        ),
        "shape": (make_case_with_settings('{"shapes": {"n": 4}}'), '"n" is given as [4]'),
        "range": (make_case_with_settings('{"ranges": {"a": [0, 1]}}'), '"a" is not within'),
        "name": (make_case_with_settings('{"ranges": {"n": [0, 1]}}'), 'no input "n"'),
        "sizes": (
            SINGLE_MODEL_FILES | {"data.json": '{"shapes": {"n": [2, 3]}}'},
            '"n" takes one size',
        ),
        "conflict": (
            SINGLE_MODEL_FILES | {"data.json": '{"shapes": {"n": 3, "a": [4, 2]}}'},
            "given as [3]",
        ),
        "overflow": (
            SINGLE_MODEL_FILES | {"data.json": '{"ranges": {"a": [0, 1e39]}}'},
            "cannot hold",
        ),
        "misplaced": (make_case_files() | {"test_data_set_0/data.json": "{}"}, "set_0/data.json"),
        "suffix": (make_case_files() | {"data.json.txt": "{}"}, "data.json.txt"),
        "typo": (
            make_case_files() | {"test_data_set_0/ouput_1.pb": serialize_tensor(Y)},
            '"ouput_1.pb"',
        ),
        "loose-typo": (
            SINGLE_MODEL_FILES | {"ouput_0.pb": serialize_tensor(Y)},
            'Did you mean "output_0.pb"?',
        ),
        "loose-tensor": (make_case_files() | {"expected.pb": serialize_tensor(Y)}, '"expected.pb"'),
        "npy": (make_case_files() | {"golden.npy": make_npy(Y)}, '"golden.npy"'),
        "empty-npz": (SINGLE_MODEL_FILES | {"data.npz": make_npz()}, "data.npz holds no arrays"),
        "raw": (SINGLE_MODEL_FILES | {"input_0.bin": A.tobytes()}, "input_0.bin"),
        "zipped": (
            SINGLE_MODEL_FILES | {"test_data_set_0.zip": make_zip(make_data_set(""))},
            "set_0.zip",
        ),
        "malformed": (make_data_set("test_data_0/") | {"model.json": "// {}"}, "model.json: "),
        "third-level": (make_case_files() | make_data_set("data/nightly/a/"), "data/nightly/a is"),
        "golden": (make_case_files() | {"regression/expected.npy": make_npy(Y)}, '"expected.npy"'),
        "safetensors": (make_case_files() | {"test_data_set_1.safetensors": ""}, "1.safetensors"),
        "dangling": (SINGLE_MODEL_FILES, "test_data_set_0"),
    }
    write_tree(project, {name: files for name, (files, _) in refused.items()})
    (project.directory / "tree/dangling/test_data_set_0").symlink_to("absent")
    correct = {
        "onnx": make_case_with_settings('{"url": "", "model_name": "net", "rtol": 0.1, "atol": 0}'),
        "agreeing": make_case_with_settings('{"shapes": {"n": 1}, "ranges": {"a": [1, 2]}}'),
    }
    per_model_data = {"a.npz": make_npz(a=A, b=B), "b.npz": make_npz(a=A, b=B)}
    write_tree(project, correct | {"settings": TWO_MODEL_FILES | {"data.json": "{}"}})
    write_tree(
        project, {"per-model": TWO_MODEL_FILES | per_model_data | make_data_set("test_data_0/")}
    )
    project.write("tree/link.tgz", make_tar_with_link())
    project.write(
        "tree/apart.tgz", make_tar({"onnx/net.onnx": MODEL_BYTES} | make_data_set("test_data_0/"))
    )
    messages = {name: message for name, (_, message) in refused.items()} | {
        **dict.fromkeys(["settings/a", "settings/b"], "directory with data.json"),
        **dict.fromkeys(["per-model/a", "per-model/b"], "directory with test_data_0"),
        "link": '"test_data_set_1" is a link',
        "apart": "test_data_0 is not beside onnx/net.onnx",
    }
    project("run", "ort-cpu", "--cases=tree", "-n1", status=1)
    assert project.read_outcomes() == dict.fromkeys(messages, "invalid") | dict.fromkeys(
        correct, "pass"
    )
    results = project.read_results()
    for name, message in messages.items():
        assert message in results[name]["message"]


def test_inputs_option_reads_or_refuses_each_file(project):
    write_files(project, TWO_MODEL_FILES | make_data_set("data/0/"))
    project("run", "ort-cpu", "--cases=a.onnx", "--inputs=data", "--shape=n=1", status=0)
    assert project.read_outcomes() == {"a": "pass"}
    project.write("data/0/ouput_0.npy", make_npy(Y))
    assert (
        "ouput_0.npy" in project("run", "ort-cpu", "--cases=a.onnx", "--inputs=data", status=1).text
    )
