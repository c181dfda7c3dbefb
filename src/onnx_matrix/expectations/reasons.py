"""Tells the reasons that `expect update` generated from those that a user wrote or edited.

An entry's `draft` is `TEXT CAUSE`: the digests of its generated reason, and of the cause that the
reason describes. Any edit of the reason invalidates TEXT, and so makes the reason the user's.
"""

from onnx_matrix.expectations.file import ExpectEntry
from onnx_matrix.records.pins import compute_digest
from onnx_matrix.records.result import Outcome

_QUOTATION_PREFIX = ". Its earlier entry said: "


def make_reason_fields(description: str, cause: str, user_reason: str) -> dict[str, str]:
    """Return the `reason` and `draft` for a `description` of `cause`, quoting any `user_reason`."""
    if user_reason:
        description = f"{description.rstrip('.')}{_QUOTATION_PREFIX}{user_reason}"
    return {"reason": description, "draft": f"{_hash_text(description)} {_hash_text(cause)}"}


def get_user_reason(entry: ExpectEntry) -> str:
    """Return the part of the reason of `entry` that a user wrote or accepted, or ""."""
    return entry.reason.partition(_QUOTATION_PREFIX)[2] if _is_draft(entry) else entry.reason


def describes_other_cause(entry: ExpectEntry, cause: str) -> bool:
    """Return whether the reason of `entry` is a draft that was not generated for `cause`."""
    return _is_draft(entry) and entry.draft.partition(" ")[2] != _hash_text(cause)


def _is_draft(entry: ExpectEntry) -> bool:
    """Return whether `entry` has its generated reason, which a user has not accepted in triage."""
    is_accepted = not entry.untriaged and entry.outcomes != (Outcome.UNSUPPORTED,)
    return not is_accepted and entry.draft.partition(" ")[0] == _hash_text(entry.reason)


def _hash_text(text: str) -> str:
    return compute_digest(text.encode(errors="replace"))
