"""Graphs with the operators of ai.onnx.ml: generated ones, and those that take a map."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from frozen import read_frozen_cases
from kit import ML, Case, evaluate, make_model
from onnx import TensorProto, helper


def cases() -> Iterator[Case]:
    yield from read_frozen_cases(__file__)
    yield from _iterate_vectorizer_cases()


def _iterate_vectorizer_cases() -> Iterator[Case]:
    """Yield a DictVectorizer for each type of key, since no generated graph has a map.

    A Reshape follows it, since ONNX's text and its converters differ on the rank of the output.
    """
    vocabularies: dict[str, list[Any]] = {
        "int64": [7, 2, 5],
        "string": ["cat", "a string of over 15 bytes", "b"],
    }
    for key_type, keys in vocabularies.items():
        vocabulary: dict[str, Any] = {f"{key_type}_vocabulary": keys}
        map_type = helper.make_map_type_proto(
            getattr(TensorProto, key_type.upper()),
            helper.make_tensor_type_proto(TensorProto.FLOAT, []),
        )
        graph = helper.make_graph(
            [
                helper.make_node("DictVectorizer", ["x"], ["row"], domain=ML, **vocabulary),
                helper.make_node("Reshape", ["row", "shape"], ["y"]),
            ],
            "g",
            [helper.make_value_info("x", map_type)],
            [helper.make_tensor_value_info("y", TensorProto.FLOAT, [len(keys)])],
            [helper.make_tensor("shape", TensorProto.INT64, [1], [-1])],
        )
        model = make_model(graph, 1, ML)
        inputs = [{keys[2]: np.float32(0.5), keys[0]: np.float32(-2)}]
        data_set = inputs, evaluate(model, inputs)
        yield Case(f"DictVectorizer_{key_type}", model, [data_set], {"rtol": 0, "atol": 0})
