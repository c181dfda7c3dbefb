"""Tests of the small results that the cache keeps."""

import pytest

from onnx_matrix.system import cache, memos


@pytest.fixture(autouse=True)
def use_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "get_cache_directory", lambda: tmp_path)


def test_result_is_computed_once_for_each_kind_and_key():
    keys = [("a", "1"), ("a", "2"), ("b", "1")]
    assert [memos.memoize_result(*key, str, "".join(key).__str__) for key in keys] == [
        memos.memoize_result(*key, str, pytest.fail) for key in keys
    ] == ["a1", "a2", "b1"]  # fmt: skip


def test_none_and_a_corrupt_file_are_computed_again(tmp_path):
    assert memos.memoize_result("a", "key", int | None, lambda: None) is None
    assert memos.memoize_result("a", "key", int | None, lambda: 1) == 1
    (path,) = tmp_path.rglob("key")
    path.write_bytes(b"\0")
    assert memos.memoize_result("a", "key", int | None, lambda: 2) == 2


def test_result_that_took_too_long_is_returned_and_not_stored():
    assert memos.memoize_result("a", "key", int, lambda: 1, max_seconds=0) == 1
    assert memos.memoize_result("a", "key", int, lambda: 2) == 2
