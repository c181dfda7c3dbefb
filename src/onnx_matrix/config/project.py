"""Find the user's project, and read its settings."""

from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any

import msgspec

from onnx_matrix.config import toml
from onnx_matrix.system.declarations import get_tool_table
from onnx_matrix.system.errors import UsageError
from onnx_matrix.system.files import format_path
from onnx_matrix.system.versions import check_specifiers, matches_specifier

PassRate = Annotated[float, msgspec.Meta(ge=0, le=1)]
RatioLimit = Annotated[float, msgspec.Meta(gt=0, le=1e6)]  # A ratio: 1.25 allows a quarter more.


class Waiver(toml.Table, frozen=True):
    """Cases that do not block a release. With no `cases`, a backend that need not pass any."""

    reason: Annotated[str, msgspec.Meta(pattern=r"\S")]
    cases: tuple[str, ...] = ()
    backend: str = ""
    version: str = ""

    def __post_init__(self) -> None:
        check_specifiers(self.version)
        if not self.cases and not self.backend:
            raise ValueError("a waiver needs cases, or a backend that need not pass any")


class Settings(toml.Table, frozen=True):
    """The table `[tool.onnx-matrix]`."""

    backends: dict[str, dict[str, Any]] = {}
    required_backends: tuple[str, ...] = ()
    required_suites: tuple[str, ...] = ()
    cases: tuple[str, ...] | str = ()  # The project's models, which `qualify` covers.
    required_ops: tuple[str, ...] = ()
    min_pass_rate: PassRate | dict[str, PassRate] = 0
    max_slowdown: RatioLimit | None = None
    max_memory_growth: RatioLimit | None = None
    waivers: tuple[Waiver, ...] = ()

    def get_min_pass_rate(self, family: str) -> Fraction:
        """Return the minimum pass rate of the backend `family`, or 0 if it has none.

        It is the exact decimal that the user wrote: as a float, 0.55 is greater than 55/100.
        """
        rates = self.min_pass_rate
        if isinstance(rates, dict):
            family_rates = (
                rates[key] for key in rates if key.strip().casefold() == family.casefold()
            )
            rates = max(family_rates, default=0)
        return Fraction(str(rates))

    def find_waivers(self, family: str, version: str) -> list[Waiver]:
        """Return the waivers that apply to `version` of the backend `family`."""
        return [
            waiver
            for waiver in self.waivers
            if waiver.backend.strip().casefold() in ("", family.casefold())
            and matches_specifier(version, waiver.version)
        ]


class Project(msgspec.Struct, frozen=True):
    """A project's root directory and its settings."""

    root: Path
    settings: Settings

    @property
    def reports_directory(self) -> Path:
        """The default directory of records and reports."""
        return self.root / "reports"

    @property
    def case_locations(self) -> list[str]:
        """The URLs and absolute paths in the `cases` setting."""
        setting = self.settings.cases
        locations = [setting] if isinstance(setting, str) else setting
        return [
            location if "://" in location else str(self.root / Path(location).expanduser())
            for location in locations
        ]

    @property
    def settings_location(self) -> str:
        """The location of the settings, for error messages."""
        return _format_settings_location(self.root)


def find_project() -> Project:
    """Return the project of the nearest pyproject.toml at or above the working directory.

    If there is none, or it has no `[tool.onnx-matrix]`, return the working directory with default
    settings.
    """
    working_directory = Path.cwd()
    for root in (working_directory, *working_directory.parents):
        if (file := root / "pyproject.toml").is_file():
            with toml.raise_as_usage_error():
                table = get_tool_table(toml.read_file(file), file)
            if table is not None:
                return Project(
                    root, toml.convert_table(table, Settings, _format_settings_location(root))
                )
            break
    return Project(working_directory, Settings())


def _format_settings_location(root: Path) -> str:
    """Return the location of the settings of the project in `root`, for error messages."""
    return f"{format_path(root / 'pyproject.toml')}: tool.onnx-matrix"


def find_project_root() -> Path:
    """Return the project's root directory, even if its settings are invalid."""
    try:
        return find_project().root
    except UsageError:
        working_directory = Path.cwd()
        return next(
            root
            for root in (working_directory, *working_directory.parents)
            if (root / "pyproject.toml").is_file()
        )
