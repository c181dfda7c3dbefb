"""Merging the records of shards."""

import dataclasses

import pytest
from case_selections import NODE_SAMPLE
from msgspec.structs import replace
from sample_records import make_record, make_result

from onnx_matrix.cases.selection import Shard
from onnx_matrix.records.loading import _merge_shards, load_records
from onnx_matrix.records.record import Environment


@pytest.mark.slow
def test_merged_shards_equal_unsharded_run(project):
    project("run", "ort-cpu", *NODE_SAMPLE, status=0)
    for index in (1, 2, 3):
        project(
            "run",
            "ort-cpu",
            *NODE_SAMPLE,
            "--shard",
            f"{index}/3",
            "--out",
            f"shards/{index}",
            status=0,
        )

    (merged,) = load_records([project.directory / "shards"])
    assert {result.name: result.outcome for result in merged.results} == project.read_outcomes()
    assert not merged.incomplete and len(set(project.read_outcomes().values())) > 2
    project("report", "shards", "--out", "merged", status=0)
    assert (
        "shard 2/3 is missing"
        in project("report", "shards/1", "shards/3", "--out", "m", status=3).text
    )
    assert 'type="incomplete"' in project.read("m/junit.xml")

    # Simulate a corpus built on another processor, whose expected values differ in their last bits.
    path = project.find_record_path(out="shards/2")
    path.write_text(path.read_text().replace('"fingerprint":"', '"fingerprint":"x'))
    project("compare", "ort-cpu", "shards", status=0)
    project.write("shards/4/ort-cpu/results.jsonl", path.read_text())
    assert "shard 2/3 is there twice" in project("report", "shards", "--out", "m", status=3).text


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"environment": Environment(version="1.0", processor="other")}, ""),
        ({"environment": Environment(version="1.0", packages={"kernels": "2"})}, "packages"),
        ({"environment": Environment(version="1.0", details={"driver_name": "other"})}, "drivers"),
        ({"environment": Environment(version="1.0", machine="aarch64")}, "platforms"),
        ({"command": ("mine", "--original", "model.onnx")}, "uses of --original"),
    ],
)
def test_later_shard_must_match_the_first(fields, expected):
    first, second = (
        make_record("mine", [make_result(f"node/{i}", "pass")], shard=Shard(i, 2), cases_digest="")
        for i in (1, 2)
    )
    second = dataclasses.replace(second, header=replace(second.header, **fields))
    problem = _merge_shards([first, second]).incomplete
    assert problem == (expected and f"the shards have different {expected}")
