"""The directory layouts in which `--cases` finds models and their data."""

import numpy as np
import onnx
import pytest
from case_directories import write_and_stat_tree
from onnx import numpy_helper
from sample_models import A, B, make_case_files, make_model, serialize_tensor
from serialized_files import make_external_data_model, make_npy, make_npz, make_tar, make_zip


def test_supported_layouts_are_read_and_not_modified(project):
    model_bytes, y = make_model().SerializeToString(), B - A
    input_names = ", ".join(f"x{index}" for index in range(12))
    input_declarations = ", ".join(f"float[1] x{index}" for index in range(12))
    initializer_input_model = make_model(
        "(float[2] w, float[2] x) => (float[2] y) <float[2] w = {1, 2}> { y = Add(x, w) }"
    )
    zipmap = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17, "ai.onnx.ml" : 2]>
        g (float[1, 2] x) => (seq(map(int64, float)) y) {
            y = ai.onnx.ml.ZipMap<classlabels_int64s = [4, 5]>(x)
        }""")
    scores = {np.int64(4): np.array(1, np.float32), np.int64(5): np.array(2, np.float32)}
    files = {
        **make_case_files("usual/"),
        **make_case_files("loose/", data_directory=""),
        **make_case_files("Cafe\u0301 v1.2/", "Test_Data_Set_00/", "My Net.v2.ONNX"),
        "usual/._model.onnx": b"ignored",
        "usual/test_data_set_0/._input_0.pb": b"ignored",
        **make_case_files("named/"),
        "named/test_data_set_0/input_0.pb": serialize_tensor(B, "b"),
        "named/test_data_set_0/input_1.pb": serialize_tensor(A, "a"),
        **make_case_files("misnamed/"),
        "misnamed/test_data_set_0/input_0.pb": serialize_tensor(A, "b"),
        "misnamed/test_data_set_0/input_1.pb": serialize_tensor(B, "other"),
        "flat/one.onnx": model_bytes,
        "flat/one.npz": make_npz(b=B, a=A, y=y),
        "flat/two.onnx": model_bytes,
        "flat/two.npz": make_npz(inputs=[A, B], outputs=[y]),
        "npy/model.onnx": model_bytes,
        **{f"npy/{name}.npy": make_npy(value) for name, value in {"a": A, "b": B, "y": y}.items()},
        "twelve/model.onnx": make_model(
            f"({input_declarations}) => (float[12] y) {{ y = Concat<axis = 0>({input_names}) }}"
        ).SerializeToString(),
        **{
            f"twelve/input_{index}.pb": serialize_tensor(np.float32([index])) for index in range(12)
        },
        "twelve/output_0.pb": serialize_tensor(np.arange(12, dtype=np.float32)),
        "weights-as-inputs/model.onnx": initializer_input_model.SerializeToString(),
        "weights-as-inputs/input_0.pb": serialize_tensor(B[0]),
        "weights-as-inputs/output_0.pb": serialize_tensor(A[0] + B[0]),
        "maps/model.onnx": zipmap.SerializeToString(),
        "maps/input_0.pb": serialize_tensor(A),
        "maps/output_0.pb": numpy_helper.from_list([scores]).SerializeToString(),
        "external/model.onnx": make_external_data_model("sub/w.bin"),
        "external/sub/w.bin": A.tobytes(),
        "external/data.npz": make_npz(x=B[0], y=A[0] + B[0]),
        **make_case_files("tolerant/", y=y + 1),
        "tolerant/data.json": b'\xef\xbb\xbf{"atol": 1.5,\r\n"model_name": "x"}',
        "zoo/net.onnx": model_bytes,
        "zoo/net.tar.gz": make_tar(
            make_case_files("./net/", model_name="net.onnx") | {"net/._x.onnx": b""}
        ),
        "many.ZIP": make_zip(make_case_files("first/") | make_case_files("second/")),
    }
    for index in range(12):
        files |= make_case_files("last-set-wrong/", f"test_data_set_{index}/", y=y + (index == 11))
    modification_times = write_and_stat_tree(project, files)
    project("run", "ort-cpu", "--cases", "tree", status=1)

    passing = [
        *("usual", "loose", "Café v1.2", "named", "misnamed", "flat/one", "flat/two", "npy"),
        *("twelve", "weights-as-inputs", "maps", "external", "tolerant", "zoo/net"),
        *("many/first", "many/second"),
    ]
    assert project.read_outcomes() == dict.fromkeys(passing, "pass") | {"last-set-wrong": "invalid"}
    assert "\ndata set 11," in project.read_results()["last-set-wrong"]["message"]
    assert write_and_stat_tree(project, {}) == modification_times

    def list_cases(*arguments):
        return project("list", "cases", "--cases", *arguments, status=0).text.splitlines()[:-1]

    assert list_cases("tree/usual") == list_cases("tree/usual/model.onnx") == ["usual"]
    assert list_cases("tree/flat/one.onnx") == ["one"]
    assert list_cases("tree/zoo/net.tar.gz") == ["net"]
    assert list_cases("tree", "--op", "concat") == ["twelve"]
    project("run", "checker", "reference", "--cases", "tree/external", "--out", "other", status=0)


@pytest.mark.slow
def test_opencv_layout_is_read(project):
    negation = make_model("(float[1, 2] x) => (float[1, 2] y) { y = Neg(x) }")
    files = {
        "models/sub.onnx": make_model().SerializeToString(),
        "data/input_sub_0.npy": make_npy(A),
        "data/input_sub_1.npy": make_npy(B),
        "data/output_sub.npy": make_npy(B - A),
        "models/sub_2.onnx": negation.SerializeToString(),
        "data/input_sub_2.pb": serialize_tensor(A),
        "data/output_sub_2.pb": serialize_tensor(-A),
        "models/text.onnxtxt": onnx.printer.to_text(negation).encode(),
        "data/input_text.npy": make_npy(A),
        "data/Output_Text.NPY": make_npy(A),  # Wrong, which shows that it is read.
        "data/input_other.npy": make_npy(A),
    }
    project.write("packed.zip", make_zip(files))
    for name, content in files.items():
        project.write(f"tree/{name}", content)
        project.write(f"capitalized/{name[0].upper()}{name[1:]}", content)
        project.write(f"linked/{name}".replace("linked/models", "store/files"), content)
    (project.directory / "linked/models").symlink_to("../store/files")
    (project.directory / "alias").symlink_to("tree/models")
    project("list", "cases", "--cases=tree", status=0)
    for argument in ("capitalized", "tree/models", "packed.zip", "linked", "alias"):
        project("run", "ort-cpu", "--cases", argument, status=1)
        results = {key.rpartition("/")[2]: item for key, item in project.read_results().items()}
        assert {key: item["outcome"] for key, item in results.items()} == {
            "sub": "pass",
            "sub_2": "pass",
            "text": "invalid",
        }
        assert "stored outputs are not" in results["text"]["message"]
