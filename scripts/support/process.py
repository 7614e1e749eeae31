"""Child processes that cannot outlive the script, and the error that scripts report in one line."""

import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

# A daemon promises to stop within ten seconds.
STOP_SECONDS = 12


class Failure(Exception):
    """Something that the user can act on. Its message names the cause."""


@contextmanager
def running(
    command: Sequence[str | Path],
    *,
    stdout: IO[bytes] | int | None = None,
    stderr: IO[bytes] | None = None,
    env: Mapping[str, str] | None = None,
) -> Iterator[subprocess.Popen[bytes]]:
    """Runs a command in a session of its own, so that Ctrl-C reaches only us and we stop things in order."""
    try:
        child = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, env=env, start_new_session=True
        )
    except OSError as error:
        raise Failure(f"cannot run {command[0]}: {error.strerror}") from error
    with child:
        try:
            yield child
        finally:
            _stop(child)


def _stop(child: subprocess.Popen[bytes]) -> None:
    for request in (signal.SIGTERM, signal.SIGKILL):
        if child.poll() is None:
            os.killpg(child.pid, request)
            with suppress(subprocess.TimeoutExpired):
                child.wait(STOP_SECONDS)


def exit_code(child: subprocess.Popen[bytes], seconds: float) -> int:
    """Returns as soon as the child has ended. With a limit, `Popen.wait` looks only every 50 ms."""
    with os.fdopen(os.pidfd_open(child.pid)) as ending:
        if not select.select([ending], [], [], seconds)[0]:
            raise Failure(f"{child.args!r} did not end within {seconds:g} s")
    return child.wait()


def wait_until(what: str, holds: Callable[[], bool], seconds: float, pause: float = 0.02) -> None:
    deadline = time.monotonic() + seconds
    while not holds():
        if time.monotonic() > deadline:
            raise Failure(f"gave up after {seconds:g} s of waiting until {what}")
        time.sleep(pause)


def run_script(main: Callable[[], int], failure_code: int = 1) -> None:
    """Exits with the code of `main`. Signals unwind it like Ctrl-C does, so that it always cleans up."""
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    try:
        sys.exit(main())
    except (Failure, OSError, KeyboardInterrupt) as error:
        print(f"{Path(sys.argv[0]).name}: {str(error) or 'interrupted'}", file=sys.stderr)
        sys.exit(failure_code)
