"""Edits to an expectation file's TOML that preserve its comments and layout."""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

import tomlkit
from tomlkit.items import Array

_REMOVAL_MARKER = "onnx-matrix-removes-this"


def add_entry(document: Any, fields: dict[str, Any]) -> None:
    """Append an `expect` entry with `fields` to the tomlkit `document`."""
    tables = document.setdefault("expect", tomlkit.aot())
    table = tomlkit.inline_table() if isinstance(tables, Array) else tomlkit.table()
    for key, value in fields.items():
        if key == "cases":
            add_cases(table, value)
        elif key == "pins":
            add_pins(table, value)
        elif isinstance(value, dict):
            table[key] = tomlkit.inline_table()
            table[key].update(value)
        else:
            table[key] = value
    if tables and not isinstance(tables, Array) and not tables[-1].as_string().endswith("\n\n"):
        table.trivia.indent = "\n"
    tables.append(table)


def remove_entries(document: Any, indices: list[int]) -> Any:
    """Return `document` without the `expect` entries at `indices`, preserving their comments.

    tomlkit stores the comments that follow a table inside it, so the tables are cut from the text.
    `document` itself is modified too.
    """
    tables = document.get("expect", [])
    if isinstance(tables, Array):
        _remove_items(tables, indices)
        return document
    for index in indices:  # A unique reason makes the text of each table unique.
        tables[index]["reason"] = f"{_REMOVAL_MARKER}-{index}"
    text = tomlkit.dumps(document)
    for index in indices:
        before, body, after = text.partition(tables[index].as_string())
        assert body
        start = before.rindex("\n", 0, -1) + 1 if "\n" in before[:-1] else 0
        comments = _find_comments(before[start:] + body)
        # A blank line stays after them, unless the last one was directly above the next table.
        gap = "\n" if comments and not body.rstrip(" \t").endswith(f"{comments[-1]}\n") else ""
        text = before[:start] + "".join(f"{comment}\n" for comment in comments) + gap + after
    return tomlkit.parse(text)


def _find_comments(text: str) -> list[str]:
    """Return the comments in the TOML `text`, ignoring any `#` inside a string."""
    string_pattern = r'"""(?:\\.|[^\\])*?"{3,5}|\'\'\'.*?\'{3,5}|"(?:\\.|[^"\\])*"|\'[^\']*\''
    return list(filter(None, re.findall(rf"{string_pattern}|(#[^\r\n]*)", text, re.DOTALL)))


def add_cases(table: Any, cases: Iterable[str]) -> None:
    """Append `cases` to the entry `table`, and sort its list unless that has comments."""
    if "cases" not in table:
        table["cases"] = tomlkit.array()
    array = table["cases"]
    for case in cases:
        array.append(case)
    if len(array) > 1 and "#" not in array.as_string():
        table["cases"] = tomlkit.array()
        table["cases"].extend(sorted(map(str, array)))
        table["cases"].multiline(True)


def add_pins(table: Any, pins: Iterable[dict[str, Any]]) -> None:
    """Append `pins` to the entry `table`, each on a separate line."""
    for pin in pins:
        if "pins" not in table:
            table["pins"] = tomlkit.array().multiline(True)
        fields = (f"{key} = {tomlkit.item(value).as_string()}" for key, value in pin.items())
        table["pins"].append(tomlkit.value(f"{{ {', '.join(fields)} }}"))


def remove_cases(table: Any, cases: Collection[str]) -> None:
    """Remove `cases` and their pins from the entry `table`."""
    for key in ("cases", "pins"):
        items = table.get(key, [])
        is_removed = [(item["case"] if key == "pins" else item) in cases for item in items]
        if not any(is_removed):
            continue
        if _find_comments(text := items.as_string()):
            _remove_items(items, list(itertools.compress(itertools.count(), is_removed)))
        else:  # tomlkit takes linear time for each deletion.
            table[key] = tomlkit.array().multiline("\n" in text and not all(is_removed))
            table[key].extend(x for x, flag in zip(items, is_removed, strict=True) if not flag)
    if "pins" in table and not table["pins"] and "#" not in table["pins"].as_string():
        del table["pins"]


def _remove_items(array: Array, indices: list[int]) -> None:
    """Delete the items at the ascending `indices`, and restore the comments that tomlkit drops."""
    comments_before = Counter(_find_comments(array.as_string()))
    for index in reversed(indices):
        del array[index]
    for comment in (comments_before - Counter(_find_comments(array.as_string()))).elements():
        array.add_line(comment=comment.removeprefix("#").strip())
        array.add_line(indent="")
