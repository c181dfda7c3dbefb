"""`onnx-matrix compare` on sharded records."""

import pytest
from support import configure_faulty_backends, select_node_cases


@pytest.mark.slow
def test_compare_accepts_only_equal_shards(project):
    configure_faulty_backends(project, old="good", new="negates")
    project(
        "run", "old", "new", *select_node_cases("test_abs", "test_add", "test_neg"), "--shard=1/2"
    )
    project("compare", "old", "new", status=1)
    project("run", "new", *select_node_cases("test_abs", "test_add", "test_neg"), "--shard=2/2")
    project("compare", "old", "new", status=3)
