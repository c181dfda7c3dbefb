"""Format the error for a user's file that does not match its msgspec type."""

import re

import msgspec

from onnx_matrix.system.errors import format_suggestion


def format_validation_error(error: msgspec.ValidationError, target_type: type) -> str:
    """Return the location and cause of `error`, with the closest key or value in `target_type`."""
    message, _, location = str(error).partition(" - at `$")
    if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", message):
        hint = format_suggestion(unknown[1], _list_keys_and_values(target_type) - {unknown[1]})
        message = f'unknown key "{unknown[1]}".{hint}'
    elif invalid := re.fullmatch(r"Invalid enum value '(.*)'", message):
        hint = format_suggestion(invalid[1], _list_keys_and_values(target_type))
        message = f'unknown value "{invalid[1]}".{hint}'
    location = re.sub(r"\[(\d+)\]", lambda match: f" no. {int(match[1]) + 1}", location.strip(".`"))
    return f"{location}: {message}" if location else message


def _list_keys_and_values(target_type: type) -> set[str]:
    """Return every key and enumerated value that `target_type` allows, at any depth."""
    tables = msgspec.json.schema(target_type)["$defs"].values()
    return {name for table in tables for name in table.get("properties") or table.get("enum", ())}
