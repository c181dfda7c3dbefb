"""Workers that are reached through execnet, by socket or SSH."""

import os
import re
import shutil
import socket
import subprocess
import sys

import pytest
from case_selections import NODE_SAMPLE
from support import write_starter_noxfile

from onnx_matrix.system.cache import get_cache_directory

SOCKET_SERVER_SOURCE = """
from execnet.gateway_base import get_execmodel
from execnet.script import socketserver
socketserver.execmodel = get_execmodel("main_thread_only")
socketserver.startserver(socketserver.bind_and_listen(("127.0.0.1", 0), socketserver.execmodel))
"""


@pytest.fixture
def ssh_spec(tmp_path_factory):
    """The execnet specification of a worker behind an sshd on the loopback address."""
    if not (sshd := shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")):
        pytest.skip("needs OpenSSH's server")
    directory = tmp_path_factory.mktemp("ssh")
    for name in ("host", "user"):
        subprocess.run(
            ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", directory / name], check=True
        )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    (directory / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {directory}/host\n"
        f"AuthorizedKeysFile {directory}/user.pub\n"
        f"StrictModes no\nPasswordAuthentication no\nPidFile none\n"
        f"SetEnv ONNX_MATRIX_CACHE={get_cache_directory()}\n"
    )
    (directory / "known_hosts").write_text(
        f"[127.0.0.1]:{port} {(directory / 'host.pub').read_text()}"
    )
    (directory / "config").write_text(
        f"Host remote\nHostName 127.0.0.1\nPort {port}\nIdentityFile {directory}/user\n"
        f"IdentitiesOnly yes\nUserKnownHostsFile {directory}/known_hosts\nBatchMode yes\n"
    )
    with subprocess.Popen(
        [sshd, "-De", "-f", directory / "sshd_config"], stderr=subprocess.PIPE
    ) as server:
        try:
            assert b"listening" in (line := server.stderr.readline()), line
            yield f"ssh=remote//ssh_config={directory}/config//python={sys.executable}"
        finally:
            server.terminate()


@pytest.mark.slow
def test_socket_workers_give_same_outcomes_as_local_run(project, tmp_path_factory):
    remote_options = []
    for _ in range(2):
        server = subprocess.Popen(
            [sys.executable, "-u", "-c", SOCKET_SERVER_SOURCE],
            cwd=tmp_path_factory.mktemp("remote"),
            env=project.env,
            stdout=subprocess.PIPE,
            text=True,
        )
        port = re.search(r"127.0.0.1', (\d+)", server.stdout.readline())[1]
        remote_options += ["--tx", f"socket=127.0.0.1:{port}"]

    project("run", "ort-cpu", *NODE_SAMPLE, *remote_options, "--out", "remote", status=0)
    project("run", "ort-cpu", *NODE_SAMPLE, status=0)
    assert project.read_outcomes(out="remote") == project.read_outcomes()


@pytest.mark.slow
def test_ssh_workers_give_same_outcomes_as_local_run(project, ssh_spec):
    project("run", "ort-cpu", *NODE_SAMPLE, status=0)
    project("run", "ort-cpu", *NODE_SAMPLE, f"--tx=2*{ssh_spec}", "--out=command", status=0)
    nox_command = [sys.executable, "-m", "nox", "-s", "ort-cpu", "--"]
    write_starter_noxfile(project)
    project(*NODE_SAMPLE, "--tx", ssh_spec, "--out=nox", command=nox_command, status=0)
    assert (
        project.read_outcomes(out="command")
        == project.read_outcomes(out="nox")
        == project.read_outcomes()
    )
    missing_python_spec = ssh_spec.replace(sys.executable, "/no/python")
    assert (
        "could not start"
        in project("run", "ort-cpu", *NODE_SAMPLE, "--tx", missing_python_spec, status=3).text
    )


def test_unreachable_or_malformed_remote_gives_error(project):
    assert "127.0.0.1:1" in project("run", "ort-cpu", "--tx", "socket=127.0.0.1:1", status=3).text
    assert "--tx" in project("run", "ort-cpu", "--tx", "nonsense", status=2).text
