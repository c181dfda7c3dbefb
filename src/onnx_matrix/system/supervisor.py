"""Run one program, and kill it and its descendants when it exits or the host process does.

The host cannot do this itself: after `kill -9` it runs no code. The supervisor detects that as the
end of its standard input. It is run by path, and exits with its program's status or signal. Each
worker waits for it to start, so it defers most imports until its program is running.
"""

import ctypes
import marshal
import os
import resource
import sys

_PR_SET_CHILD_SUBREAPER = 36


def main() -> None:
    """Read a command, its variables and its file descriptors from stdin, and supervise it."""
    try:
        command, env, fds = marshal.load(sys.stdin.buffer)
    except EOFError:
        sys.exit(1)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        # Adopt descendants that leave the process group, as daemons do.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    redirect_stdin = (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)
    try:
        process_id = os.posix_spawnp(command[0], command, env, file_actions=[redirect_stdin])
    except OSError as error:
        sys.exit(str(error))
    for descriptor in fds:
        os.close(descriptor)
    _supervise_process(process_id)


def _supervise_process(process_id: int) -> None:
    """Wait for `process_id` to exit, kill its descendants, and exit with its status."""
    import signal
    import threading
    from contextlib import suppress

    # If memory runs out, the kernel should kill the program and not the host.
    with suppress(OSError), open(f"/proc/{process_id}/oom_score_adj", "w") as score_file:  # noqa: PTH123
        score_file.write("1000")

    def kill_on_host_exit() -> None:
        """Kill the program when the host closes this process's stdin."""
        os.read(0, 1)
        with suppress(ProcessLookupError):
            os.kill(process_id if sys.platform == "linux" else 0, signal.SIGKILL)

    threading.Thread(target=kill_on_host_exit, daemon=True).start()
    status = os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1])
    with suppress(ChildProcessError):
        _kill_descendants()
    if status < 0:
        with suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


def _kill_descendants() -> None:
    """Kill and reap every descendant. Raise ChildProcessError when none is left."""
    while os.waitpid(-1, os.WNOHANG)[0]:  # A fork server leaves its last worker to be reaped.
        pass
    import site
    from contextlib import suppress

    site.main()  # Python was started with -S.
    import psutil

    while True:
        for descendant in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                descendant.kill()
        os.wait()


if __name__ == "__main__":
    main()
