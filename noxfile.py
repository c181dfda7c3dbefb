"""One session for each backend, and the project's own checks. It needs nothing but nox.

onnx-matrix keeps each backend's environment, since nox would reuse one whose requirements changed.
"""

import hashlib
import sys
from pathlib import Path

import nox

ROOT = Path(__file__).parent
HOST = ROOT / ".nox" / "host"
PYPROJECT = ROOT / "pyproject.toml"


def host(session: nox.Session, *command: str, dev: bool = False) -> None:
    """Run a program of the host environment, which is reinstalled when pyproject.toml changes."""
    stamp = HOST / ("dev.stamp" if dev else "run.stamp")
    wanted = hashlib.sha256(PYPROJECT.read_bytes() + f"{ROOT}{sys.version}".encode()).hexdigest()
    if not stamp.exists() or stamp.read_text() != wanted:
        python = str(HOST / "bin" / "python")
        session.run_install(sys.executable, "-m", "venv", "--upgrade", str(HOST))
        session.run_install(python, "-m", "pip", "install", "--quiet", "uv", silent=True)
        install = ["pip", "install", "--quiet", "--compile-bytecode", "--python", python]
        group = ["--group", "dev"] if dev else []
        session.run_install(python, "-m", "uv", *install, "--editable", str(ROOT), *group)
        session.run_install(python, "-m", "compileall", "-q", "src", "adapters")
        stamp.write_text(wanted)
    session.run(str(HOST / "bin" / command[0]), *command[1:])


def add_backend(name: str, table: dict[str, object]) -> None:
    def run(session: nox.Session) -> None:
        host(session, "onnx-matrix", "run", name, *session.posargs)

    run.__doc__ = str(table.get("description", name))
    nox.session(name=name, venv_backend="none", default=bool(table.get("default")))(run)


backends = {path.stem: nox.project.load_toml(path) for path in ROOT.glob("adapters/*.toml")}
for name, table in (
    nox.project.load_toml(PYPROJECT)["tool"]["onnx-matrix"].get("backends", {}).items()
):
    backends[name] = backends.get(name, {}) | table
for name in sorted(backends):
    add_backend(name, backends[name])


@nox.session(venv_backend="none", default=False)
def tests(session: nox.Session) -> None:
    """Test onnx-matrix itself."""
    host(session, "pytest", "-n", "auto", "--dist", "worksteal", *session.posargs, dev=True)


@nox.session(venv_backend="none", default=False)
def lint(session: nox.Session) -> None:
    """Run ruff on all code, and mypy on the source."""
    host(session, "ruff", "check", dev=True)
    host(session, "ruff", "format", "--check", dev=True)
    host(session, "mypy", dev=True)


@nox.session(venv_backend="none", default=False)
def bench(session: nox.Session) -> None:
    """Time onnx-matrix beside onnx's own runner."""
    host(session, "python", "-m", "benchmarks", *session.posargs, dev=True)
