"""Draws the values of one generated data set, as each input's type, name and domain suggest."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from onnx_matrix.cases.content import Array, BrokenCaseError
from onnx_matrix.cases.models import sampling
from onnx_matrix.cases.models.input_options import Ranges
from onnx_matrix.cases.models.value_domains import MAX_SCALE_ELEMENTS, KeySet, ValueDomain
from onnx_matrix.cases.usages import get_element_type_name

_WORDS = ["one", "two", "three words here", "é"]
_SEQUENCE_LENGTH, _MAX_MAP_SIZE = 3, 256
_WORDS_PER_TEXT, _WORDS_PER_PHRASE = 12, 4
_UNKNOWN_KEY_RATE = 0.1
_TOKEN_TYPE_NAME = re.compile(r"(?i)token_?type|segment_?id|type_ids")


class ValueStyle(NamedTuple):
    """One heuristic for the values of inputs."""

    floats: str = "normal"  # A kind of `sampling.draw_floats`.
    has_small_integers: bool = False


def generate_data_set(
    inputs: Sequence[onnx.ValueInfoProto],
    shapes: Sequence[Sequence[int]],
    domains: Mapping[str, ValueDomain],
    ranges: Ranges,
    seed: int,
    style: ValueStyle = ValueStyle(),  # noqa: B008
) -> list[Any]:
    """Return a value for each of `inputs`, with its entry of `shapes`.

    The seeds 0 and 1 give the highest and the lowest value of each range of integers.
    """
    max_length = max(1, min((shape[1] for shape in shapes if len(shape) > 1), default=2))
    sampler = _Sampler(seed, style, max_length)
    values = {
        value.name: sampler.draw_value(
            value.name,
            value.type,
            list(shape),
            ranges.get(value.name),
            domains.get(value.name, ValueDomain()),
        )
        for value, shape in zip(inputs, shapes, strict=True)
    }
    tensors = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
    for name, tensor in tensors.items():
        is_token_type = _TOKEN_TYPE_NAME.search(name) and tensor.dtype.kind in "iu"
        if is_token_type and tensor.ndim == 2 and name not in ranges:
            masks = [x for key, x in tensors.items() if _is_mask(key) and x.shape == tensor.shape]
            high = (domains.get(name, ValueDomain()).index_range or (0, 1))[1]
            mask = masks[0] if masks else np.ones(tensor.shape)
            values[name] = sampling.draw_token_types(mask, tensor.dtype, high, sampler.random)
    return list(values.values())


def _is_mask(name: str) -> bool:
    return "mask" in name.casefold()


class _Sampler:
    """Draws the inputs of the data set `seed`. `max_length` limits an input of lengths."""

    def __init__(self, seed: int, style: ValueStyle, max_length: int) -> None:
        self.random = np.random.default_rng(seed)
        self._seed, self._style, self._max_length = seed, style, max_length

    def draw_value(
        self,
        name: str,
        declared: onnx.TypeProto,
        shape: list[int],
        bounds: tuple[float, float] | None,
        domain: ValueDomain,
    ) -> Any:
        """Return a tensor, sequence or map of the type `declared`, for the input `name`."""
        match declared.WhichOneof("value"):
            case "optional_type":
                return self.draw_value(
                    name, declared.optional_type.elem_type, shape, bounds, domain
                )
            case "sequence_type":
                element = declared.sequence_type.elem_type
                return [
                    self.draw_value(name, element, shape, bounds, domain)
                    for _ in range(_SEQUENCE_LENGTH)
                ]
            case "map_type":
                return self._draw_map(name, declared.map_type, domain)
            case "sparse_tensor_type":
                raise BrokenCaseError(f'input "{name}" is sparse. Give the model real inputs.')
        dtype = _get_dtype(name, declared.tensor_type.elem_type)
        if bounds:
            return self._draw_in_range(name, shape, dtype, bounds)
        tensor = self._draw_tensor(name, shape, dtype, domain)
        for key_set in domain.key_sets:
            if isinstance(key_set.keys[0], str) == (dtype.kind == "O"):
                self._insert_keys(tensor, key_set, domain.key_sets)
        tensor.flat[sorted(domain.noise_scales)] = np.zeros((), dtype)
        return tensor

    def _draw_map(self, name: str, declared: Any, domain: ValueDomain) -> dict[Any, Any]:
        """Return a map with most of the keys that the model knows, and a scalar for each."""
        has_string_keys = declared.key_type == onnx.TensorProto.STRING
        keys = [
            key
            for key_set in domain.key_sets
            for key in key_set.keys
            if isinstance(key, str) == has_string_keys
        ] or (_WORDS if has_string_keys else list(range(len(_WORDS))))
        dtype = _get_dtype(name, declared.value_type.tensor_type.elem_type)
        # ONNX does not say which string stands for a missing key.
        omitted_count = (
            0 if dtype.kind == "O" or not domain.key_sets else self._seed * len(keys) // 4
        )
        indices = self.random.permutation(len(keys))[min(omitted_count, len(keys) - 1) :]
        indices = np.sort(indices if dtype.kind == "O" else indices[:_MAX_MAP_SIZE])
        values = self.random.integers(1, 100, len(indices))
        items = values.astype(str) if dtype.kind == "O" else (values / 8 + 1).astype(dtype)
        return {
            keys[index]: np.array(item, dtype)
            for index, item in zip(indices, items.tolist(), strict=True)
        }

    def _draw_in_range(
        self, name: str, shape: list[int], dtype: np.dtype[Any], bounds: tuple[float, float]
    ) -> Array:
        """Return a tensor of uniform values within `bounds`."""
        if _is_float(dtype):
            return sampling.draw_uniform(shape, dtype, min(bounds), max(bounds), self.random)
        low, high = math.ceil(bounds[0]), math.floor(bounds[1])
        if not -(2**63) <= low <= high < 2**63:
            raise BrokenCaseError(f'the range of "{name}" holds no 64-bit integers')
        tensor = sampling.draw_integers(shape, dtype, low, high, self.random)
        if self._seed < 2:  # The first element is never padding.
            tensor.flat[:1] = np.array((high, low)[self._seed]).astype(dtype)
        return tensor

    def _draw_tensor(
        self, name: str, shape: list[int], dtype: np.dtype[Any], domain: ValueDomain
    ) -> Array:
        """Return a tensor for the input `name`, which has no requested range."""
        random, lowercase_name = self.random, name.casefold()
        if dtype.kind == "O":
            words = np.array(_WORDS, dtype)
            return sampling.fill_tensor(shape, dtype, lambda x: random.choice(words, len(x)))
        if _is_mask(name) and len(shape) in (2, 3):
            return sampling.draw_mask(shape, dtype, random, pads_single_row=self._seed in (1, 2))
        if domain.index_range and not _is_float(dtype):
            low, high = domain.index_range
            max_value = np.iinfo(dtype).max if dtype.kind in "iu" else 1
            return self._draw_in_range(
                name, shape, dtype, (min(low, max_value), min(high, max_value))
            )
        if _is_float(dtype):
            if domain.index_range and domain.is_only_indices:  # Keras declares ids as floats.
                ids = self._draw_in_range(name, shape, np.dtype(np.int64), domain.index_range)
                return ids.astype(dtype)
            # Scalars and short vectors are mostly scales and rates, which must be positive.
            if len(shape) < 2 and math.prod(shape) <= MAX_SCALE_ELEMENTS:
                return sampling.draw_uniform(shape, dtype, 0.5, 1, random)
            return sampling.draw_floats(shape, dtype, self._style.floats, random)
        if re.search(r"(^|_)len(gth)?s?$", lowercase_name):
            lengths = sampling.draw_integers(shape, dtype, 1, self._max_length, random)
            lengths.flat[:1] = np.array(self._max_length).astype(dtype)
            return lengths
        if re.fullmatch(r"sr|sampl\w+_rate", lowercase_name):
            return np.full(shape, np.array(16000).astype(dtype))
        if lowercase_name == "position_ids" and shape:
            return np.broadcast_to(np.arange(shape[-1]), shape).astype(dtype, order="C")
        # Long rows of integers that are not indices are mostly bytes.
        is_long = bool(shape) and shape[-1] >= 256 and not self._style.has_small_integers
        high = 255 if dtype.kind != "b" and (dtype.itemsize == 1 or is_long) else 1
        return sampling.draw_integers(shape, dtype, 0, high, random)

    def _insert_keys(self, tensor: Array, key_set: KeySet, key_sets: list[KeySet]) -> None:
        """Write keys of `key_set` into the columns of `tensor` that its encoder reads.

        Some elements stay unknown, unless one of `key_sets`, those of the input, rejects that.
        """
        rows = tensor.reshape(-1, tensor.shape[-1] if tensor.ndim and tensor.size else 1)
        columns = list(key_set.source.columns or range(rows.shape[1]))
        peers = [item for item in key_sets if item.source.columns == key_set.source.columns]
        strict_peers = [item for item in peers if item.is_strict]
        if strict_peers and key_set is not strict_peers[0]:
            return
        shape = (len(rows), len(columns))
        keys = self._draw_keys(key_set, math.prod(shape)).reshape(shape)
        # Encoders that read the same columns get equal shares of them.
        rank = next(index for index, item in enumerate(peers, 1) if item is key_set)
        rate = 1 if strict_peers else (1 - _UNKNOWN_KEY_RATE) / rank
        is_replaced = self.random.random(shape) < rate
        drawn, kept = keys.astype(tensor.dtype), rows[:, columns]
        replaced = np.where(is_replaced, drawn, kept)
        rows[:, columns] = replaced

    def _draw_keys(self, key_set: KeySet, count: int) -> Array:
        """Return `count` keys of `key_set`, or texts of them if the model tokenizes its input."""
        keys = np.array(key_set.keys, object)
        word_count = _WORDS_PER_TEXT if key_set.source.is_tokenized else 1
        run_length = _WORDS_PER_PHRASE if key_set.has_ngrams else 1
        starts = self.random.integers(len(keys), size=-(-count * word_count // run_length))
        indices = (starts[:, None] + np.arange(run_length)).ravel()[: count * word_count]
        words = keys[indices % len(keys)]
        if not isinstance(key_set.keys[0], str):
            return np.array(words.tolist()) - key_set.source.offset
        return np.array([" ".join(row) for row in words.reshape(count, word_count)], object)


def _is_float(dtype: np.dtype[Any]) -> bool:
    return "float" in dtype.name or dtype.kind == "c"


def _get_dtype(name: str, element_type: int) -> np.dtype[Any]:
    """Return `element_type`, of the input `name`. Raise BrokenCaseError if it is undefined."""
    if get_element_type_name(element_type) == "undefined":
        raise BrokenCaseError(f'input "{name}" has no element type')
    return onnx.helper.tensor_dtype_to_np_dtype(element_type)
