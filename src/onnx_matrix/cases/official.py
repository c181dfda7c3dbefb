"""The suites that ship with onnx, read from a release in a separate environment."""

from packaging.version import Version

from onnx_matrix.cases.pack import PackSpec
from onnx_matrix.cases.selection import Selection
from onnx_matrix.cases.suite import PackedSuite


def make_official_suite(name: str, last_shipped_in: str = "") -> PackedSuite:
    """Return onnx's suite `name`. `last_shipped_in` is the last release that has it, if any."""

    def make_pack_spec(selection: Selection) -> PackSpec:
        """Return the pack of the onnx release that `selection` requests."""
        release = min(Version(selection.release), Version(last_shipped_in or selection.release))
        return PackSpec(name, str(release), ("official", name))

    return PackedSuite(name, make_pack_spec, is_default=True)
