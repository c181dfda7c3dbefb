"""Chooses the sequences of calls that test a decoder, and names those that it cannot run."""

import itertools
import math
from typing import NamedTuple

from onnx_matrix.cases.content import BrokenCaseError
from onnx_matrix.cases.decoders.interface import Decoder, Role, Size

LONG_CONTEXT = "a long context"
_PROMPT_LENGTH, _GREEDY_STEP_COUNT = 17, 6
# Each size is just past a usual width of a kernel's tile, so that it has a remainder.
_LARGE_BATCH_SIZE, _SMALL_MODEL_BATCH_SIZE = 17, 65
# A prompt, a step, and a prompt that continues the cache. Steps then cross position 64, and 128.
_CONTINUED_LENGTHS, _SMALL_MODEL_LENGTHS = (5, 1, 57, 1, 1, 1), (61, 1, 1, 1)
_MAX_SMALL_MODEL_BYTES = 4 << 20
_MAX_CONTEXT_LENGTH, _MAX_CONTEXT_ELEMENTS = 4100, 1 << 22
_TILE_POSITION = 64
MIN_CACHE_LENGTH = 3  # It leaves room for padding.


class Mode(NamedTuple):
    """One sequence of calls."""

    name: str
    lengths: tuple[int, ...]  # The number of new tokens in each call.
    batch_size: int = 1
    cache_length: int = 0  # The first call gets a random cache of this length.
    is_padded: bool = False
    is_greedy: bool = False
    has_shared_text: bool = False  # As in `Call`.
    has_requested_prompt: bool = False  # Whether `--shape` gives the first of `lengths`.

    @property
    def total_length(self) -> int:
        return self.cache_length + sum(self.lengths)


def choose_modes(
    decoder: Decoder, model_bytes: int, takes_empty_cache: bool = True
) -> tuple[list[Mode], list[str]]:
    """Return the modes for `decoder`, whose size is `model_bytes`, and each omitted one with why.

    The first mode is the one that is timed. The last ends in a step far into its sequence. Raise
    BrokenCaseError if the requested prompt is longer than the model's positions.
    """
    check_prompt_length(decoder, decoder.prompt_length)
    is_small, omitted = model_bytes <= _MAX_SMALL_MODEL_BYTES, []
    continued = _CONTINUED_LENGTHS + _SMALL_MODEL_LENGTHS * is_small
    generation = (decoder.prompt_length or _PROMPT_LENGTH, *[1] * _GREEDY_STEP_COUNT)
    modes = [Mode("generation", generation, has_requested_prompt=bool(decoder.prompt_length))]
    has_mask = decoder.has_role(Role.MASK)
    if decoder.batch_size != 1:
        modes.append(Mode("a padded batch" if has_mask else "a batch", (9, 1, 1), 3, 0, has_mask))
    if decoder.batch_size:
        omitted.append(f"a batch of other than {decoder.batch_size} (its size is fixed)")
    else:
        size = _SMALL_MODEL_BATCH_SIZE if is_small else _LARGE_BATCH_SIZE
        modes.append(Mode("a large batch", (2, 1), size))
    if (context_length := _choose_context_length(decoder)) > sum(continued):
        modes.append(Mode(LONG_CONTEXT, (1,), cache_length=context_length))
    if not decoder.takes_prompts:
        omitted.append("prompts (it takes one token at a time)")
        modes.append(Mode("later steps", (_TILE_POSITION - 1, 1, 1, 1)))
    else:
        modes.append(Mode("a long prompt", (sum(continued), 1), has_shared_text=True))
        if decoder.has_packed_cache and decoder.batch_size > 1:
            omitted.append("a continued cache (GroupQueryAttention needs a batch of 1)")
        else:
            modes.append(Mode("a continued cache", continued, has_shared_text=True))
    if 0 < (limit := decoder.config.position_count) <= _TILE_POSITION:
        omitted.append(f"positions past {limit} (it has no more)")
    if not takes_empty_cache:
        omitted.append("an empty cache (the model rejects it)")
        modes = [x._replace(cache_length=x.cache_length or MIN_CACHE_LENGTH) for x in modes]
    return [_fit_mode(mode, decoder) for mode in modes], omitted


def check_prompt_length(decoder: Decoder, length: int) -> None:
    """Raise BrokenCaseError if `decoder` has fewer positions than `length`."""
    if 0 < (limit := decoder.config.position_count) < length:
        raise BrokenCaseError(
            f"a prompt of {length} tokens is requested, and the model has only {limit} positions"
        )


def _choose_context_length(decoder: Decoder) -> int:
    """Return the length of the longest cache that is cheap to compare, and that the model takes."""
    token_size = sum(
        math.prod(size for size in item.dims if isinstance(size, int))
        for item in decoder.inputs
        if Size.PAST in item.dims
    ) * (decoder.batch_size or 1)
    affordable_length = token_size and _MAX_CONTEXT_ELEMENTS // token_size
    return min(_MAX_CONTEXT_LENGTH, affordable_length, decoder.config.position_count - 1)


def _fit_mode(mode: Mode, decoder: Decoder) -> Mode:
    """Return `mode` within the batch size, the positions and the lengths that `decoder` takes."""
    lengths, limit = list(mode.lengths), decoder.config.position_count or mode.total_length
    if (excess := mode.total_length - limit) > 0:
        if not mode.has_requested_prompt:
            longest = lengths.index(max(lengths))
            lengths[longest] = max(1, lengths[longest] - excess)
        totals = itertools.accumulate(lengths, initial=mode.cache_length)
        lengths = lengths[: max(1, sum(total <= limit for total in totals) - 1)]
    mode = mode._replace(lengths=tuple(lengths), batch_size=decoder.batch_size or mode.batch_size)
    if not decoder.takes_prompts and lengths[0] > 1:
        # A random cache stands for the prompt.
        return mode._replace(lengths=mode.lengths[1:] or (1,), cache_length=lengths[0])
    return mode
