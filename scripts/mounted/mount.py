"""A mirror with the daemon mounted over it, and commands that cannot hang on it for ever."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from support.mirror import Mirror, is_mounted
from support.process import Failure, running, wait_until

MOUNT_SECONDS = 30
COMMAND_SECONDS = 1800
# Short enough not to show in the time to a first read.
MOUNT_POLL_SECONDS = 0.002


@contextmanager
def mounted(mirror: Mirror, binary: Path, *options: str) -> Iterator[int]:
    """Yields the daemon's process id as soon as the mount is up, which is before the bootstrap ends."""
    with mirror.start([binary, "--mode", "fuse", *options]) as daemon:

        def is_up() -> bool:
            if daemon.poll() is not None:
                raise mirror.failure("relayfile-mount ended before it had mounted")
            return is_mounted(mirror.directory)

        wait_until("the mount is up", is_up, MOUNT_SECONDS, MOUNT_POLL_SECONDS)
        yield daemon.pid


def ask(mirror: Mirror, binary: Path, *command: str) -> None:
    """Runs one of the binary's commands, such as `flush`, which must succeed."""
    run(binary, *command, "--timeout", f"{COMMAND_SECONDS}s", "--local-dir", mirror.directory)


def attempt(*command: str | Path) -> tuple[int, str]:
    """The exit code and standard output of a command."""
    with running(command, stdout=subprocess.PIPE) as child:
        try:
            output, _ = child.communicate(timeout=COMMAND_SECONDS)
        except subprocess.TimeoutExpired as error:
            raise Failure(f"{command[0]} did not end within {COMMAND_SECONDS} s") from error
    return child.returncode, output.decode(errors="replace")


def run(*command: str | Path) -> str:
    code, output = attempt(*command)
    if code != 0:
        raise Failure(f"`{' '.join(map(str, command))}` exited with {code}\n{output[-2000:]}")
    return output
