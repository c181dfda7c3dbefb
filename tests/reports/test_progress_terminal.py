"""The progress bar on a terminal."""

import os
import pty
import subprocess

from case_selections import MIXED_CASES
from support import COMMAND


def test_progress_bar_is_drawn_on_terminal(project):
    master_fd, slave_fd = pty.openpty()
    env = project.env | {"TERM": "xterm"}
    subprocess.run(
        [*COMMAND, "run", "ort-cpu", *MIXED_CASES],
        cwd=project.directory,
        env=env,
        stderr=slave_fd,
        check=True,
    )
    output = os.read(master_fd, 1 << 16).decode()
    assert "━" in output and "/4" in output
