"""The Model Zoo's ONNX_HUB_MANIFEST.json, which lists its validated models by family."""

from pathlib import Path

import msgspec

from onnx_matrix.system.errors import UsageError
from onnx_matrix.system.files import format_path

NAME = "ONNX_HUB_MANIFEST.json"


class _Entry(msgspec.Struct):
    model: str
    model_path: str


def read_families(path: Path) -> dict[Path, str]:
    """Return each model's family from the nearest manifest at or above `path`, or {} if none."""
    explicit_files = [path] if path.name.casefold() == NAME.casefold() else []
    for file in (*explicit_files, *(directory / NAME for directory in (path, *path.parents))):
        if file.is_file():
            try:
                entries = msgspec.json.decode(file.read_text("utf-8-sig"), type=list[_Entry])
            except (ValueError, RecursionError) as error:
                raise UsageError(
                    f"{format_path(file)}: not a manifest of the Model Zoo: {error}"
                ) from error
            paths = {Path(entry.model_path): entry.model for entry in entries}
            return {
                file.parent / model: family
                for model, family in paths.items()
                if not model.is_absolute() and ".." not in model.parts
            }
    return {}
