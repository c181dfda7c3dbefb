"""Builds the data sets of one mode of a decoder, with inputs as a generation loop gives them."""

import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from onnx_matrix.cases.content import Array, DataSet, check_element_count
from onnx_matrix.cases.decoders.calls import Call, Padding
from onnx_matrix.cases.decoders.interface import Decoder, DecoderInput, Role, Size
from onnx_matrix.cases.decoders.modes import Mode
from onnx_matrix.protocol.call_state import StateLinks

SHORT_SOURCE_LENGTH = 21


class SequenceValues(NamedTuple):
    """What all calls of one sequence draw their inputs from."""

    seed: int
    token_range: tuple[int, int]  # Both ends are included.
    source_length: int = SHORT_SOURCE_LENGTH
    encoder_outputs: Mapping[str, Array] = {}  # By the name of the decoder's input.
    forced_tokens: Mapping[int, Array] = {}  # A token for each row, by position.
    mask: Array | None = None  # By row and position. It replaces the padding of the mode.


def build_sequence(decoder: Decoder, mode: Mode, values: SequenceValues) -> list[DataSet]:
    """Return a data set for each call of `mode`. Raise BrokenCaseError if one is too large."""
    builder, data_sets = _SequenceBuilder(decoder, mode, values), []
    starts = itertools.accumulate(mode.lengths, initial=mode.cache_length)
    kept_inputs, step = list[int](), 0
    for start, length in zip(starts, mode.lengths, strict=False):
        is_step = length == 1 and start > 0
        step += is_step
        # After the prompt, a merged model returns placeholders for the cache of cross-attention.
        kept = tuple(
            (item.output_index, index)
            for index, item in enumerate(decoder.inputs)
            if item.output_index is not None and (item.role is Role.CACHE or not start)
        )
        call = Call(
            mode=mode.name,
            links=StateLinks(tuple(kept_inputs), kept),
            step=step * is_step,
            padding=builder.find_padding(start, length),
            batch_size=mode.batch_size,
            start=start,
            length=length,
            logits=decoder.logits,
            is_greedy=mode.is_greedy,
            first_token=int(builder.tokens[0, start]),
            has_shared_text=mode.has_shared_text,
        )
        data_sets.append(DataSet(builder.make_inputs(call), None, {}, call=call))
        kept_inputs = kept_inputs or [index for _, index in kept]
    return data_sets


class _SequenceBuilder:
    """The tokens and the mask of a whole sequence, from which each call takes its part."""

    def __init__(self, decoder: Decoder, mode: Mode, values: SequenceValues) -> None:
        self._decoder, self._mode, self._values = decoder, mode, values
        check_element_count(max(map(self._count_elements, mode.lengths)))
        # Drawn by position, so that sequences with one seed agree where they overlap.
        shape, (low, high) = (mode.total_length, mode.batch_size), values.token_range
        self.tokens = np.random.default_rng(values.seed).integers(low, high, shape, endpoint=True).T
        ends = self.tokens[0, 1:3]
        ends[:] = (high, low)[: ends.size]
        for position, tokens in values.forced_tokens.items():
            self.tokens[:, position] = tokens
        self._mask = np.ones(self.tokens.shape, bool) if values.mask is None else values.mask
        if mode.is_padded:
            prompt_length = mode.cache_length or mode.lengths[0]
            prompt_mask = _make_right_padding(mode.batch_size, prompt_length)
            # Generation pads on the left, unless the kernel takes only each row's length.
            self._mask[:, :prompt_length] = prompt_mask[:, :: 1 if decoder.has_packed_cache else -1]

    def make_inputs(self, call: Call) -> list[Array]:
        """Return the inputs of `call`, with zeros for those that are fed."""
        inputs, fed = [], set(call.links.fed_inputs)
        for index, item in enumerate(self._decoder.inputs):
            shape = self._get_shape(item, call.start, call.length)
            if index in fed:
                inputs.append(np.zeros(shape, item.dtype))
            else:
                values = np.broadcast_to(self._compute_values(index, shape, call), shape)
                inputs.append(np.array(values, order="C").astype(item.dtype, copy=False))
        return inputs

    def find_padding(self, start: int, length: int) -> tuple[Padding, ...]:
        """Return the padding in the outputs of the call that has `length` tokens from `start`."""
        slots = self._mask[:, : start + length]
        if self._decoder.has_packed_cache:
            slots = np.arange(start + length) < slots.sum(1, keepdims=True)
        caches = [
            (item.output_index, item.dims.index(Size.BATCH), item.dims.index(Size.PAST))
            for item in self._decoder.inputs
            if item.output_index is not None and Size.PAST in item.dims
        ]
        rows = [(index, 0, 1) for index in self._decoder.token_outputs]
        return tuple(
            Padding(tuple(outputs), tuple(map(tuple, mask.tolist())))
            for outputs, mask in ((rows, self._mask[:, start : start + length]), (caches, slots))
            if not mask.all()
        )

    def _count_elements(self, length: int) -> int:
        """Return an upper bound on the size of the inputs of a call with `length` new tokens."""
        start, inputs = self._mode.total_length - length, self._decoder.inputs
        return sum(math.prod(self._get_shape(item, start, length)) for item in inputs)

    def _get_shape(self, item: DecoderInput, start: int, length: int) -> list[int]:
        sizes = {
            Size.BATCH: self._mode.batch_size,
            Size.NEW: length,
            Size.PAST: start,
            Size.TOTAL: start + length,
            Size.SOURCE: self._values.source_length,
        }
        return [sizes[size] if isinstance(size, Size) else size for size in item.dims]

    def _compute_values(self, index: int, shape: list[int], call: Call) -> Array | float:
        """Return the values of the input at `index` in `call`, which broadcast to `shape`."""
        item, start, end = self._decoder.inputs[index], call.start, call.start + call.length
        random = np.random.default_rng([self._values.seed, index])
        if item.name in self._values.encoder_outputs:
            return self._values.encoder_outputs[item.name]
        match item.role:
            case Role.TOKENS:
                return self.tokens[:, start:end]
            case Role.EMBEDDINGS:
                return random.standard_normal((end, shape[0], shape[2]))[start:].swapaxes(0, 1)
            case Role.MASK:
                return self._mask[:, :end]
            case Role.POSITIONS:
                return compute_positions(self._mask)[:, start:end]
            case Role.CACHE_POSITIONS:
                return np.arange(start, end)
            case Role.PAST_LENGTH:
                return start
            case Role.CACHE_BRANCH:
                return start > 0
            case Role.SOURCE_MASK:
                return _make_right_padding(*shape) if self._mode.is_padded or shape[0] > 1 else 1
            case Role.SOURCE | Role.SOURCE_CACHE:
                return random.standard_normal(shape, np.float32)
            case Role.CACHE if Size.PAST in item.dims:
                return random.standard_normal(shape, np.float32)
        return 0


def compute_positions(mask: Array) -> Array:
    """Return the position of each token in its row of `mask`, and 0 for padding."""
    return np.where(mask, mask.cumsum(1) - 1, 0)


def _make_right_padding(row_count: int, length: int) -> Array:
    """Return a mask whose rows are, in turn, full, about half padding, and one short."""
    lengths = np.resize([length, length // 2 + 1, max(1, length - 1)], row_count)
    return np.arange(length) < lengths[:, None]
