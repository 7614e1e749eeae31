"""A throw-away mirror, driven only by the flags and variables that upstream's binary knows too."""

import hashlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from support.process import Failure, running
from support.service import Service


@dataclass(frozen=True)
class Comparison:
    """How many of the service's files a mirror holds."""

    matching: int
    missing: int
    wrong: int


@dataclass(frozen=True)
class Mirror:
    service: Service
    home: Path

    @property
    def directory(self) -> Path:
        return self.home / "mirror"

    @property
    def state_file(self) -> Path:
        return self.directory / ".relay/state.json"

    @property
    def log(self) -> Path:
        return self.home / "log"

    @property
    def environment(self) -> dict[str, str]:
        """Nothing else is inherited, so that no variable of the user's changes the outcome."""
        return {
            "PATH": os.environ.get("PATH", os.defpath),
            "HOME": str(self.home),
            "RELAYFILE_TOKEN": self.service.token,
        }

    @property
    def arguments(self) -> list[str]:
        return [
            *("--base-url", self.service.url, "--workspace", self.service.workspace),
            *("--remote-path", self.service.root),
            *("--local-dir", str(self.directory), "--state-dir", str(self.home / "state")),
        ]

    @contextmanager
    def start(self, command: Sequence[str | Path], **variables: str) -> Iterator[subprocess.Popen[bytes]]:
        """Runs `command` with this mirror's arguments after it, and its output going to the log."""
        environment = self.environment | variables
        with (
            self.log.open("ab") as log,
            running([*command, *self.arguments], stdout=log, stderr=log, env=environment) as child,
        ):
            yield child

    def failure(self, what: str) -> Failure:
        last_lines = self.log.read_text(errors="replace").splitlines()[-10:]
        return Failure("\n".join([f"{what}; its log ends:", *last_lines]))

    def compare(self, manifest: Mapping[str, str]) -> Comparison:
        """Hashes the regular files on disk. No name from the service is ever joined to a path."""
        matching = wrong = 0
        for folder, _, names in os.walk(self.directory):
            for path in (Path(folder, name) for name in names):
                expected = manifest.get(str(path.relative_to(self.directory)))
                if expected is None:
                    continue
                if path.is_file() and not path.is_symlink() and sha256_of(path) == expected:
                    matching += 1
                else:
                    wrong += 1
        return Comparison(matching, len(manifest) - matching - wrong, wrong)


def sha256_of(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def scratch() -> AbstractContextManager[str]:
    """On some disks, removing a mirror takes longer than a measurement, and slows the next one."""
    if os.environ.get("RELAYFILE_KEEP_SCRATCH"):
        return nullcontext(tempfile.mkdtemp(prefix="relayfile-"))
    return tempfile.TemporaryDirectory(prefix="relayfile-")


@contextmanager
def temporary_mirror(service: Service) -> Iterator[Mirror]:
    with scratch() as home:
        mirror = Mirror(service, Path(home).resolve())
        mirror.directory.mkdir()
        try:
            yield mirror
        finally:
            _detach(mirror.directory)


def is_mounted(directory: Path) -> bool:
    """Asks the kernel's table, which unlike `stat` works on a dead mount."""
    points = (line.split()[4] for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines())
    return str(directory).replace(" ", r"\040") in points


def _detach(directory: Path) -> None:
    if is_mounted(directory):
        detach = ["fusermount3", "-uz"] if shutil.which("fusermount3") else ["umount", "--lazy"]
        subprocess.run([*detach, str(directory)], check=True)
