"""`onnx-matrix cache`: show, prune or clear the cache."""

from argparse import Namespace
from pathlib import Path

from onnx_matrix.reports.console import format_table
from onnx_matrix.system import cache
from onnx_matrix.system.errors import ExitStatus, UsageError
from onnx_matrix.system.text import format_byte_size, format_count

_DEFAULT_UNUSED_DAYS = 30
_SECONDS_PER_DAY = 24 * 3600
_UV_HINT = "uv keeps its own downloads; `uv cache clean` frees those."


def main(options: Namespace) -> ExitStatus:
    """Print each cache section's disk usage, and then prune or clear it if `options` say so."""
    if options.days is not None and options.action != "prune":
        raise UsageError("--days is for `cache prune`")
    entries_by_section = {
        section: entries
        for section in cache.SECTIONS
        if (entries := cache.list_section_entries(section))
    }
    rows = (
        [section, format_byte_size(cache.compute_disk_usage(entries))]
        for section, entries in entries_by_section.items()
    )
    print(format_table([[str(cache.get_cache_directory()), ""], *rows]))
    if options.action == "prune":
        _prune_environments(_DEFAULT_UNUSED_DAYS if options.days is None else options.days)
    elif options.action == "clear":
        used_entries = {
            entry: ids
            for section in entries_by_section
            for entry, ids in cache.clear_section(section).items()
        }
        if used_entries:
            print(f"{_format_used_entries(used_entries)} Clear again when it has exited.")
        print(f"{'Cleared the rest' if used_entries else 'Cleared'}. {_UV_HINT}")
    return ExitStatus.OK


def _prune_environments(day_count: int) -> None:
    """Delete the environments that were last used over `day_count` days ago, and print a count."""
    candidates = cache.list_stale_entries("environments", day_count * _SECONDS_PER_DAY)
    if used_entries := cache.delete_unused_entries(candidates):
        print(_format_used_entries(used_entries))
    deleted_count = len(candidates) - len(used_entries)
    summary = (
        f"Deleted {format_count(deleted_count, 'environment')} "
        f"unused for {format_count(day_count, 'day')}."
    )
    print(f"{summary} {_UV_HINT}" if deleted_count else summary)


def _format_used_entries(used_entries: dict[Path, set[int]]) -> str:
    """Return the sentence about `used_entries`, which maps each kept entry to process IDs."""
    process_ids = ", ".join(map(str, sorted(set().union(*used_entries.values()))))
    return (
        f"Kept {format_count(len(used_entries), 'item')} "
        f"({format_byte_size(cache.compute_disk_usage(used_entries))}) in use by a "
        f"running onnx-matrix{process_ids and f' (process {process_ids})'}."
    )
