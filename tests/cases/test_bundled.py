"""A bundled case is packed exactly as it would be from its own directory."""

import numpy as np
import onnx
import pytest

from onnx_matrix.cases.pack_writer import write_pack
from onnx_matrix.protocol.data_files import open_suite_writer, write_case

MODEL = onnx.parser.parse_model(
    '<ir_version: 8, opset_import: ["" : 13]> g (float[2] x) => (float[2] y) { y = Abs(x) }'
)
X = np.float32([1, 2])
DATA_SETS = {
    "regular": [([X], [X]), ([-X], [X])],
    "no_data_sets": [],
    "many_data_sets": [([X * index], [X * index]) for index in range(12)],
    "no_inputs": [([], [X])],
    "no_outputs": [([X], [])],
    "named_inputs": [({"x": X}, [X])],
    "wrong_type": [([X], [np.int64(X)])],
    "wrong_shape": [([X], [X[:1]])],
    "strings": [([X], [np.array(["a", "b"], object)])],
    "large": [([np.ones(100_000, np.float32)], [X])],
}


@pytest.mark.parametrize("kind", DATA_SETS)
def test_bundle_and_directory_give_the_same_pack(tmp_path, kind):
    arguments = MODEL, DATA_SETS[kind], {"rtol": 0.5}
    write_case(tmp_path / "directories" / "test_a", *arguments)
    with open_suite_writer(tmp_path / "bundle") as write_named_case:
        write_named_case("test_a", *arguments)
    pack_path = tmp_path / "cases.bin"
    expected, actual = (
        (write_pack("suite", tmp_path / name, pack_path, None, True), pack_path.read_bytes())
        for name in ("directories", "bundle")
    )
    assert actual == expected


def test_a_duplicate_name_is_an_error(tmp_path):
    with open_suite_writer(tmp_path / "bundle") as write_named_case:
        write_named_case("test_a", MODEL, [], {})
        with pytest.raises(FileExistsError, match="test_a"):
            write_named_case("test_a", MODEL, [], {})
