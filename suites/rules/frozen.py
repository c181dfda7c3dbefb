"""Reads the graphs that `nox -s freeze` has kept, and computes their expected values.

An archive has `NAME/model.onnx`, and for each data set `NAME/N.pb`, a sequence of input tensors.
"""

import itertools
import tarfile
from collections.abc import Iterator
from pathlib import Path

import onnx
from kit import Case, make_bounded_case


def read_frozen_cases(rules_path: str) -> Iterator[Case]:
    """Yield the cases in the archive that has the name of the file `rules_path`."""
    with tarfile.open(Path(rules_path).with_suffix(".tar.xz")) as archive:
        for name, members in itertools.groupby(archive, lambda x: x.name.partition("/")[0]):
            model_bytes, *input_sets = (archive.extractfile(x).read() for x in members)  # type: ignore[union-attr]
            inputs = [onnx.SequenceProto.FromString(data).tensor_values for data in input_sets]
            feeds = [[*map(onnx.numpy_helper.to_array, tensors)] for tensors in inputs]
            yield make_bounded_case(name, onnx.ModelProto.FromString(model_bytes), feeds)
