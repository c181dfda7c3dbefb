"""What a record keeps of the owner's measures, and of the errors in each sample."""

from collections.abc import Sequence

import msgspec

# The sign test needs this many lost labels to reach its level of 0.5%, even if none is gained.
_MIN_SIGNIFICANT_LOSS = 8


class Quantiles(msgspec.Struct, frozen=True, gc=False):
    """The distribution of one number for each of `count` samples."""

    count: int
    min: float
    median: float
    p95: float
    max: float


class Score(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """An accuracy, the recall of a class or a metric. See docs/reference/records.md."""

    name: str
    value: float
    output: str = ""
    label: str | None = None  # The class of a recall.
    count: int = 0  # Of the labels.
    other: str = ""  # The name of the other side.
    other_value: float | None = None
    lost: int = 0  # The labels that only the other side gets right.
    gained: int = 0
    p_value: float | None = None
    distribution: Quantiles | None = None  # Of a metric that scores each sample.
    beyond_count: int | None = None  # The samples that are beyond its `min` or `max`.
    failure: str = ""  # The limit that it misses.


def has_untested_label_loss(
    before: Sequence[Score], after: Sequence[Score], before_name: str
) -> bool:
    """Return whether `after` may have lost significantly many of the labels that `before` gets.

    A score whose other side is `before_name` was paired with it, and so has had its test.
    """
    old_values = {(item.name, item.output, item.label): item.value for item in before}
    return any(
        round((old_values.get((item.name, item.output, item.label), 0) - item.value) * item.count)
        >= _MIN_SIGNIFICANT_LOSS
        for item in after
        if item.other != before_name
    )


class SampleErrors(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """The relative L2 errors of the samples of one output."""

    output: str
    distribution: Quantiles
    worst: int  # The index of the sample with the largest error.
    failed: int | None = None  # None if a mismatch cannot be attributed to samples.
