"""The `Backend` type, whose fields are the configuration keys of a backend."""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from packaging.version import InvalidVersion, Version

from onnx_matrix.cases.case import VENDOR_SUITES, Case
from onnx_matrix.cases.selection import matches_any_pattern
from onnx_matrix.config import toml
from onnx_matrix.protocol.native_code import LIBRARY_OPTIONS, is_library_path
from onnx_matrix.system.errors import RunError
from onnx_matrix.system.secrets import Secrets
from onnx_matrix.system.snapshots import Snapshot
from onnx_matrix.system.versions import BackendName, check_specifiers
from onnx_matrix.worker.libraries import may_name_library

PositiveFloat = Annotated[float, msgspec.Meta(gt=0)]
Reasons = dict[str, Annotated[str, msgspec.Meta(pattern=r"\S")]]  # By pattern.
_DEFAULT_TIMEOUT_SECONDS = 120
INTERNAL_KEYS = ("inherited_tables", "snapshots")
OptionSets = dict[str, dict[str, Any]]  # By location, such as "levels.none".


def map_library_paths(options: dict[str, Any], convert: Callable[[str], str]) -> dict[str, Any]:
    """Return `options` with `convert` applied to each path in its `LIBRARY_OPTIONS`."""

    def map_value(value: Any) -> Any:
        """Return `value`, a library or a list of them, with its paths converted."""
        if isinstance(value, list):
            return list(map(map_value, value))
        return convert(value) if isinstance(value, str) and is_library_path(value) else value

    return options | {key: map_value(options[key]) for key in LIBRARY_OPTIONS if key in options}


def _iterate_strings(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yield the innermost key and the value of each string in the nested `value`."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from _iterate_strings(item, name)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _iterate_strings(item, key)


class Rule(toml.Table, frozen=True, omit_defaults=True):
    """The `options` and `timeout` for the cases that match both `include` and `suites`."""

    include: tuple[str, ...] = ()
    suites: tuple[str, ...] = ()
    options: dict[str, Any] = {}
    timeout: PositiveFloat | None = None


class ReleaseRequirements(toml.Table, frozen=True, omit_defaults=True):
    """The undeclared requirements of the runtime's releases that match `version`."""

    version: str
    requirements: tuple[str, ...] = ()
    python: str = ""
    cuda: int = 0

    def __post_init__(self) -> None:
        check_specifiers(self.version)


class ScriptParts(toml.Table, frozen=True):
    """A `script` that can run one prepared model several times."""

    prepare: str  # It runs once.
    run: str
    # Replaces `run` if an input or an output has a type that numpy lacks.
    run_small_types: str = ""


class Backend(toml.Table, frozen=True, omit_defaults=True):
    """The configuration of a backend. See docs/reference/configuration.md."""

    name: str
    adapter: str
    command: tuple[str, ...] = ()  # A program to run instead of an adapter. See the next four.
    files: Literal["pb", "npy"] = "pb"
    long_lived: bool = False
    version_command: tuple[str, ...] = ()
    npm: tuple[str, ...] = ()
    transform: str = ""  # If set, this function is under test.
    refusals: tuple[str, ...] = ()  # Patterns for an error's message, or for printed output.
    extends: str = ""
    description: str = ""
    default: bool = False  # Whether plain `nox` runs it.

    package: str = ""  # The runtime's distribution: its version is the backend's.
    requirements: tuple[str, ...] = ()
    pins: tuple[str, ...] = ()
    build_requirements: tuple[str, ...] = ()  # For a source tree that does not declare its own.
    system: dict[str, str] = {}  # Each program or file that installing needs, and its package.
    python: str = ""  # A version specifier.
    releases: tuple[ReleaseRequirements, ...] = ()
    oldest_release: str = ""  # Of `package`. The adapter does not work with an earlier one.
    interpreter: str = ""  # Used unchanged, instead of a cached environment.

    device: str = "CPU"
    cuda: int = 0  # The major release of CUDA that the requirements are built for.
    options: dict[str, Any] = {}
    env: dict[str, str] = {}
    timeout: PositiveFloat | None = None
    memory_gb: PositiveFloat | None = None
    rules: tuple[Rule, ...] = ()

    suites: tuple[str, ...] = ()  # The default selection of a run.
    onnx: str = ""  # The default release of the official cases.
    include: Reasons = {}
    exclude: Reasons = {}
    xfail: Reasons = {}
    only_ops: tuple[str, ...] | str | None = None  # A list, or a reference to code that has one.
    vendor_domains: tuple[str, ...] = ()  # The domains outside ONNX that it implements.
    set_up: str = ""
    tear_down: str = ""

    levels: dict[str, dict[str, Any]] = {}  # Options for each optimisation level, from none up.
    lossy: dict[str, dict[str, Any]] = {}  # Options that disable each intentionally lossy rewrite.
    script: str | ScriptParts = ""  # Python that computes `outputs` from "model.onnx" and `feeds`.

    # The rest are INTERNAL_KEYS, which no file may set.
    inherited_tables: tuple[str, ...] = ()  # Of `levels` and `lossy`, those for another adapter.
    snapshots: tuple[Snapshot, ...] = ()  # The state of `source_trees` that a run tests throughout.

    @property
    def family(self) -> str:
        """The name without its release. All releases share expectations, waivers and rates."""
        return BackendName.parse(self.name).family

    @property
    def source_trees(self) -> list[Path]:
        """The directories that its environment is built from."""
        paths = () if self.interpreter else map(Path, self.requirements)
        return [path for path in paths if path.is_absolute() and path.is_dir()]

    @property
    def is_from_npm(self) -> bool:
        """Whether `package` names one of the `npm` packages, and no Python distribution."""
        return any(
            item == self.package or item.startswith(f"{self.package}@")
            for item in self.npm
            if self.package
        )

    @property
    def hooks(self) -> dict[str, str]:
        """The references to user code that a worker loads in addition to the adapter, by key."""
        references = {
            "set_up": self.set_up,
            "tear_down": self.tear_down,
            "only_ops": self.only_ops,
            "transform": self.transform,
        }
        return {
            name: reference
            for name, reference in references.items()
            if reference and isinstance(reference, str)
        }

    @property
    def has_local_code(self) -> bool:
        """Whether it runs code that neither its requirements nor its adapter's file identify."""
        is_module = not self.adapter.partition(":")[0].endswith(".py")
        if self.command:
            return bool(self.interpreter or self.source_trees)  # The digests cover its files.
        return (
            bool(self.interpreter)
            or not self.requirements
            or bool(self.source_trees)
            or is_module
            or "PYTHONPATH" in self.env
        )

    @property
    def option_tables(self) -> list[dict[str, Any]]:
        """The tables of options in `options`, `levels`, `lossy` and `rules`."""
        rule_options = (rule.options for rule in self.rules)
        return [self.options, *self.levels.values(), *self.lossy.values(), *rule_options]

    @property
    def string_settings(self) -> tuple[tuple[str, str], ...]:
        """The key and the value of each string in `option_tables` and in `env`."""
        return tuple(_iterate_strings([self.option_tables, self.env]))

    @property
    def setting_values(self) -> tuple[str, ...]:
        return tuple(value for _, value in self.string_settings)

    @property
    def has_library_settings(self) -> bool:
        """Whether an option or a variable of `env` may name a native library, such as a plugin."""
        has_option = any(table.get(key) for table in self.option_tables for key in LIBRARY_OPTIONS)
        return has_option or any(map(may_name_library, self.setting_values))

    @property
    def secrets(self) -> Secrets:
        """The secrets in the backend's variables, options, requirements and commands."""
        # The paths of requirements stay, since their digest is of the redacted text.
        url_settings = [self.option_tables, self.command, self.version_command]
        return Secrets(self.env, [*url_settings, self.requirements], url_settings)

    @property
    def public_options(self) -> dict[str, Any]:
        """The options with secrets redacted, for records and reports."""
        return dict(self.secrets.redact_settings(self.options))

    @property
    def pinned_version(self) -> str:
        """The exact version of `package` in the requirements, or "" if they do not pin one."""
        exact_pin = re.compile(rf"{re.escape(self.package)}(?:\[.*\])?==([\w.+!-]+)", re.IGNORECASE)
        requirements = (*self.requirements, *(item.replace("@", "==") for item in self.npm))
        return next((match[1] for match in map(exact_pin.fullmatch, requirements) if match), "")

    def check_release(self, version: str) -> None:
        """Raise RunError if `version` of `package` is older than the adapter supports."""
        with suppress(InvalidVersion):
            if Version(Version(version).base_version) < Version(self.oldest_release or "0"):
                raise RunError(
                    f"the adapter of {self.family} supports {self.package} {self.oldest_release} "
                    f"and later, and not {version}"
                )

    def list_option_sets(self) -> tuple[OptionSets, OptionSets]:
        """Return the option sets that the adapter must accept, and those that it may reject."""
        required, inherited = {"options": self.options}, OptionSets()
        for index, rule in enumerate(self.rules, 1):
            if rule.options:
                required[f"rules no. {index}"] = self.options | rule.options
        for table in ("levels", "lossy"):
            for name, options in getattr(self, table).items():
                target = inherited if table in self.inherited_tables else required
                target[f"{table}.{name}"] = self.options | options
        return required, inherited

    def drop_option_sets(self, locations: Collection[str]) -> Backend:
        """Return a copy without the entries of `levels` and `lossy` at `locations`."""
        tables = {
            table: {
                name: options
                for name, options in getattr(self, table).items()
                if f"{table}.{name}" not in locations
            }
            for table in ("levels", "lossy")
        }
        return msgspec.structs.replace(self, **tables)

    def get_timeout(self) -> float:
        """Return the timeout of a case in seconds, before any rule applies."""
        return self.timeout or _DEFAULT_TIMEOUT_SECONDS

    def resolve_rule(self, case: Case) -> Rule:
        """Return the options and the timeout for `case`.

        Each matching rule overrides the backend's settings and earlier rules.
        """
        options, timeout = self.options, self.get_timeout()
        for rule in self.rules:
            suites = [name.strip().casefold() for name in rule.suites]
            is_in_suites = not suites or case.suite.casefold() in suites
            if is_in_suites and (
                not rule.include or matches_any_pattern(rule.include, case, self.device)
            ):
                options, timeout = options | rule.options, rule.timeout or timeout
        return Rule(options=options, timeout=timeout)

    def get_skip_reason(self, case: Case) -> str:
        """Return why `include`, `exclude` or `vendor_domains` skips `case`, or "" if none does."""
        if (domain := VENDOR_SUITES.get(case.suite)) and domain not in self.vendor_domains:
            return f"not among vendor_domains: {domain}"
        if self.include and not self.find_reason(self.include, case):
            return f"not included: {'; '.join(dict.fromkeys(self.include.values()))}"
        return self.find_reason(self.exclude, case)

    def find_reason(self, reasons: Reasons, case: Case) -> str:
        """Return the reason of the first pattern in `reasons` that matches `case`, or ""."""
        return next(
            (
                reason
                for pattern, reason in reasons.items()
                if matches_any_pattern([pattern], case, self.device)
            ),
            "",
        )
