"""Adds cases to the archives that suites/rules/frozen.py reads."""

import io
import tarfile
from pathlib import Path

import onnx

from onnx_matrix.generation.graph_case import GraphCase

_RULES_DIRECTORY = Path(__file__).parents[1] / "suites" / "rules"
# A case belongs to the suite of the first of these domains that it uses.
_SUITES = {"com.microsoft": "contrib", "ai.onnx.ml": "ml", "": "coverage"}


class Archives:
    """The files of the frozen suites, in memory."""

    def __init__(self) -> None:
        self._files = {suite: _read_archive(_get_path(suite)) for suite in _SUITES.values()}

    def __contains__(self, name: str) -> bool:
        return any(f"{name}/model.onnx" in files for files in self._files.values())

    def add_case(self, name: str, graph_case: GraphCase) -> None:
        """Add the model and the inputs of `graph_case` to the suite for its domains."""
        model = graph_case.model
        domains = {item.domain for item in model.opset_import}
        files = self._files[next(suite for key, suite in _SUITES.items() if key in domains)]
        files[f"{name}/model.onnx"] = model.SerializeToString()
        for index, feed in enumerate(graph_case.feeds):
            inputs = onnx.SequenceProto(
                elem_type=onnx.SequenceProto.TENSOR,
                tensor_values=map(onnx.numpy_helper.from_array, feed.values()),
            )
            files[f"{name}/{index}.pb"] = inputs.SerializeToString()

    def write_files(self) -> None:
        """Write each archive. Its bytes depend only on its cases."""
        for suite, files in self._files.items():
            with tarfile.open(_get_path(suite), "w:xz", format=tarfile.USTAR_FORMAT) as archive:
                for name, content in files.items():
                    member = tarfile.TarInfo(name)
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))


def _get_path(suite: str) -> Path:
    return _RULES_DIRECTORY / f"{suite}.tar.xz"


def _read_archive(path: Path) -> dict[str, bytes]:
    """Return the files in the archive `path` by name, or none if it does not exist."""
    if not path.exists():
        return {}
    with tarfile.open(path) as archive:
        return {item.name: file.read() for item in archive if (file := archive.extractfile(item))}
