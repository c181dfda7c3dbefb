"""Markdown output that escapes text from users, models and backends."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from onnx_matrix.system.text import escape_control_characters

# Underscores inside a word mean nothing to Markdown, and case names are full of them.
_SPECIAL_CHARACTERS = re.compile(r"[\\`*\[\]<>|&~$!#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


def escape_text(raw_text: str) -> str:
    """Return `raw_text` on one line, with Markdown syntax, mentions and autolinks escaped."""
    return _SPECIAL_CHARACTERS.sub(
        r"\\\g<0>", " ".join(escape_control_characters(raw_text).split())
    )


def format_code_block(content: str) -> str:
    """Return `content` in a code fence that is longer than any run of backticks in it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", content))])
    return f"{fence}\n{escape_control_characters(content)}\n{fence}"


def format_table(rows: Sequence[Sequence[str | int]]) -> str:
    """Return `rows` as a Markdown table. The first row is the header; integers align right."""
    separator = [
        "---:" if any(isinstance(cell, int) for cell in column) else "---"
        for column in zip(*rows, strict=True)
    ]
    cells = [
        [f"{cell:,}" if isinstance(cell, int) else escape_text(cell) for cell in row]
        for row in rows
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in [cells[0], separator, *cells[1:]])


def get_github_links() -> dict[str, str]:
    """Return the URLs of the GitHub Actions run and its commit by label, or {} outside Actions."""
    names = ("SERVER_URL", "REPOSITORY", "RUN_ID", "SHA")
    server, repository, run, commit = (os.environ.get(f"GITHUB_{name}", "") for name in names)
    links = {
        f"run {run}": run and f"{server}/{repository}/actions/runs/{run}",
        f"commit {commit[:7]}": commit and f"{server}/{repository}/commit/{commit}",
    }
    return {name: link for name, link in links.items() if re.fullmatch(r"https?://[\w./:-]+", link)}


def append_to_step_summary(page: str) -> None:
    """Append `page` to the GitHub Actions step summary, if there is one."""
    if target := os.environ.get("GITHUB_STEP_SUMMARY"):
        with Path(target).open("a", encoding="utf-8") as file:
            file.write(f"{page}\n")
