"""Check version specifiers, and parse backend names that include a release."""

import functools
from typing import NamedTuple

from packaging.specifiers import InvalidSpecifier, SpecifierSet


@functools.cache
def matches_specifier(version: str, specifier: str) -> bool:
    """Return whether `version` matches a `specifier` such as ">=2.4". "2.4" means "==2.4".

    An empty `specifier` matches everything, and an empty `version` matches no other.
    """
    if not specifier:
        return True
    specifier_set = SpecifierSet(f"=={specifier}" if specifier[0].isdigit() else specifier)
    return bool(version) and specifier_set.contains(version, prereleases=True)


def check_specifiers(*specifiers: str) -> None:
    """Raise ValueError if any of `specifiers` is invalid."""
    for specifier in specifiers:
        try:
            matches_specifier("0", specifier)
        except InvalidSpecifier:
            raise ValueError(f'"{specifier}" is no version range such as ">=13,<18"') from None


class BackendName(NamedTuple):
    """A backend's name in parts: `ort-cpu@1.28.0` is release 1.28.0 of the family `ort-cpu`."""

    family: str
    release: str

    @classmethod
    def parse(cls, name: str) -> BackendName:
        """Split `name` at the first "@". Without one, the release is empty."""
        family, _, release = name.partition("@")
        return cls(family, release)
