"""Build environments from local source trees: one for each state of the trees."""

import functools
import hashlib
import json
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from onnx_matrix.system import cache
from onnx_matrix.system.errors import RunError
from onnx_matrix.system.files import format_path
from onnx_matrix.system.secrets import Secrets
from onnx_matrix.system.snapshots import Snapshot, take_snapshot
from onnx_matrix.system.source_files import find_source_root

logger = logging.getLogger(__name__)

_BUILD_VARIABLES = (
    *("CC", "CXX", "CFLAGS", "CXXFLAGS", "CPPFLAGS", "LDFLAGS", "CMAKE_ARGS", "CMAKE_BUILD_TYPE"),
    *("RUSTFLAGS", "MATURIN_PEP517_ARGS"),
)

# Fills an environment's directory, given the path of the copy of each tree.
Installer = Callable[[Path, Mapping[str, Path]], None]


def ensure_source_build(
    key: str,
    snapshots: Sequence[Snapshot],
    install: Installer,
    required_file: str,
    is_pinned: bool,
    description: str,
) -> tuple[Path, tuple[Snapshot, ...]]:
    """Return the environment's directory for `snapshots`, and the snapshots it was built from.

    `key` identifies its other requirements. See `cache.build_once` for `required_file` and
    `description`.

    A tree that has changed since its snapshot is built in its current state, and unused
    environments of other states are deleted. With `is_pinned`, such a tree raises RunError instead,
    and nothing is deleted.
    """
    trees_key = _hash_values([snapshot.tree for snapshot in snapshots])
    variant_key = _hash_values([key, *map(os.environ.get, _BUILD_VARIABLES)])

    def get_prefix(state: Sequence[Snapshot]) -> str:
        """Return the name prefix that all environments of the trees in `state` share."""
        return f"{trees_key}-{_hash_values([snapshot.digest for snapshot in state])}-"

    def get_directory(state: Sequence[Snapshot]) -> Path:
        """Return the cache entry of the environment for the trees in `state`."""
        return cache.get_cache_directory() / "environments" / f"{get_prefix(state)}{variant_key}"

    if not cache.lease_if_complete(get_directory(snapshots), required_file, description):
        # The path is the same for each build, since compilers write it into their output.
        build_directory = cache.get_cache_directory() / "sources" / trees_key
        with cache.lock_entry(build_directory):
            cache.delete_entry(build_directory)
            try:
                copied_snapshots, copies = _copy_trees(
                    snapshots, cache.claim_entry(build_directory)
                )
                if is_pinned and get_prefix(copied_snapshots) != get_prefix(snapshots):
                    raise RunError(
                        f"{format_path(Path(snapshots[0].tree))} has changed since this run "
                        "began, and its build is not in this machine's cache. Run it again."
                    )
                snapshots = copied_snapshots
                build = functools.partial(_build_trees, snapshots, copies, install)
                cache.build_once(get_directory(snapshots), build, required_file, description)
            finally:
                cache.delete_entry(build_directory)
    if not is_pinned:
        outdated_entries = [
            entry
            for entry in cache.list_section_entries("environments")
            if entry.name.startswith(f"{trees_key}-")
            and not entry.name.startswith(get_prefix(snapshots))
        ]
        if outdated_entries:
            cache.delete_unused_entries(outdated_entries)
    return get_directory(snapshots), tuple(snapshots)


def _build_trees(
    snapshots: Sequence[Snapshot], copies: Mapping[str, Path], install: Installer, directory: Path
) -> None:
    """Log each tree of `snapshots`, and call `install` to build their `copies` into `directory`."""
    for snapshot in snapshots:
        logger.info(
            "Building the source tree %s (digest %s, commit %s) from a copy in %s",
            Secrets().redact(snapshot.tree),
            snapshot.digest,
            snapshot.commit or "none",
            copies[snapshot.tree],
        )
    install(directory, copies)


def _copy_trees(
    snapshots: Sequence[Snapshot], directory: Path
) -> tuple[list[Snapshot], dict[str, Path]]:
    """Copy each tree into `directory`. Return the new snapshots, and each tree's copy."""
    copied_snapshots, copies = [], {}
    for index, snapshot in enumerate(snapshots):
        tree, project_root = Path(snapshot.tree), Path(snapshot.project_root)
        root = find_source_root(tree, project_root)
        destination = directory.resolve() / str(index) / root.name
        copied_snapshots.append(take_snapshot(tree, project_root, destination))
        copies[snapshot.tree] = destination / tree.relative_to(root)
    return copied_snapshots, copies


def _hash_values(values: Sequence[str | None]) -> str:
    """Return a 12-digit hexadecimal digest of `values`."""
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:12]
