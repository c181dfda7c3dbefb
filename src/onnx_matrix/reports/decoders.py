"""Formatting of a decoder's divergence."""

from onnx_matrix.records.result import UNBOUNDED, Divergence
from onnx_matrix.system.text import format_count


def summarize_divergence(divergence: Divergence) -> str:
    """Return the mean KL divergence and the top-1 agreement, for a model's single line."""
    kl_text = f"{divergence.kl.value:.2g}" if divergence.max_kl < UNBOUNDED else "not finite"
    return f"KL {kl_text}, top-1 {divergence.top1.value:.1%}"


def format_divergence(divergence: Divergence) -> list[str]:
    """Return two lines: the KL divergence and the top-1 agreement, and what generation shows."""
    kl, top1, parts = divergence.kl, divergence.top1, []
    kl_text = f"{kl.value:.2g} ({kl.low:.2g} to {kl.high:.2g}), at most {divergence.max_kl:.2g}"
    if count := divergence.greedy_tokens:
        parts.append(
            f"greedy generation first differs at token {divergence.greedy_difference} of {count}"
            if divergence.greedy_difference
            else f"greedy generation agrees for {format_count(count, 'token')}"
        )
    if (stepping_kl := divergence.stepping_kl) is not None:
        parts.append(
            f"its steps are within a KL divergence of {stepping_kl:.2g} of one long prompt"
        )
    return [
        f"over {format_count(divergence.tokens, 'token')}: KL divergence "
        f"{kl_text if divergence.max_kl < UNBOUNDED else 'not finite'}; "
        f"top-1 agreement {top1.value:.1%} ({top1.low:.1%} to {top1.high:.1%})",
        *filter(None, ["; ".join(parts)]),
    ]
