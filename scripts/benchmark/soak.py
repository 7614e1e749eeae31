"""Two daemons under a long, light load. The tree stays the same size, so anything that grows is a leak."""

import hashlib
import itertools
import os
import random
import shutil
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from benchmark.measure import Daemon, Figures
from support.mirror import Mirror, sha256_of

# Each side changes something this often.
STEP_SECONDS = 0.1
# When to sample, as shares of the run. By the first, the tree has reached its size.
SAMPLES = {"early": 0.1, "midway": 0.5, "end": 1.0}
FOLDERS = 8
MOST_FILES = 60
MOST_WRITTEN_BYTES = 8000
CONVERGE_SECONDS = 120
CONVERGE_POLL_SECONDS = 0.5


def can_mount() -> bool:
    return os.access("/dev/fuse", os.R_OK | os.W_OK) and (os.geteuid() == 0 or bool(shutil.which("fusermount3")))


class Load:
    """Seeded changes below a directory that nobody else writes in. No name is used twice."""

    def __init__(self, mirror: Mirror, side: str) -> None:
        self._mirror = mirror
        self._top = mirror.directory / side
        self._random = random.Random(side)
        self._numbers = itertools.count()
        self._files: dict[Path, bytes] = {}
        self._folders = [self._new_name(self._top) for _ in range(FOLDERS)]
        for folder in self._folders:
            folder.mkdir(parents=True)

    def step(self) -> None:
        weights = {
            self._create: 12 if len(self._files) < MOST_FILES else 0,
            self._edit: 8,
            self._append: 8,
            self._rename: 4,
            self._delete: 3,
            self._rename_folder: 0.5,
            self._replace_folder: 0.5,
        }
        change = self._random.choices(list(weights), list(weights.values()))[0] if self._files else self._create
        change()

    def manifest(self) -> dict[str, str]:
        """What the changes so far should have left, by the load's own account."""
        return {
            str(path.relative_to(self._mirror.directory)): hashlib.sha256(content).hexdigest()
            for path, content in self._files.items()
        }

    def _new_name(self, parent: Path) -> Path:
        return parent / f"n{next(self._numbers)}"

    def _new_file(self) -> Path:
        return self._new_name(self._random.choice(self._folders))

    def _some_file(self) -> Path:
        return self._random.choice(list(self._files))

    def _text(self) -> bytes:
        return self._random.randbytes(self._random.randrange(MOST_WRITTEN_BYTES // 2)).hex().encode() + b"\n"

    def _write(self, path: Path) -> None:
        self._files[path] = self._text()
        path.write_bytes(self._files[path])

    def _create(self) -> None:
        self._write(self._new_file())

    def _edit(self) -> None:
        self._write(self._some_file())

    def _append(self) -> None:
        path, more = self._some_file(), self._text()
        with path.open("ab") as file:
            file.write(more)
        self._files[path] += more

    def _rename(self) -> None:
        old = self._some_file()
        self._files[old.rename(self._new_file())] = self._files.pop(old)

    def _delete(self) -> None:
        path = self._some_file()
        path.unlink()
        del self._files[path]

    def _succeed_folder(self) -> tuple[Path, Path]:
        """A folder that the caller must take away, and the name of the one that it must provide."""
        old, new = self._folders.pop(0), self._new_name(self._top)
        self._folders.append(new)
        return old, new

    def _rename_folder(self) -> None:
        old, new = self._succeed_folder()
        old.rename(new)
        self._files = {new / path.name if path.parent == old else path: it for path, it in self._files.items()}

    def _replace_folder(self) -> None:
        old, new = self._succeed_folder()
        shutil.rmtree(old)
        new.mkdir()
        self._files = {path: it for path, it in self._files.items() if path.parent != old}


def run(daemons: Mapping[str, Daemon], seconds: float) -> dict[str, Figures]:
    """Each daemon's use of resources. Fails unless all sides end with exactly what the loads wrote."""
    mirrors = [daemon.mirror for daemon in daemons.values()]
    expected = mirrors[0].service.manifest()
    loads = [Load(mirror, f"soak-{number}") for number, mirror in enumerate(mirrors)]
    rows: dict[str, Figures] = {name: {} for name in daemons}
    began = time.monotonic()
    for moment, share in SAMPLES.items():
        while time.monotonic() < began + share * seconds:
            for load in loads:
                load.step()
            time.sleep(STEP_SECONDS)
        for name, daemon in daemons.items():
            rows[name] |= {f"{moment} MiB": daemon.memory_mib(), f"{moment} descriptors": daemon.descriptors()}
    for load in loads:
        expected |= load.manifest()
    _converge(mirrors, expected)
    return rows


def _converge(mirrors: Sequence[Mirror], expected: Mapping[str, str]) -> None:
    def differences() -> list[str]:
        views = [mirrors[0].service.manifest(), *map(_on_disk, mirrors)]
        return sorted({name for view in views for name, _ in view.items() ^ expected.items()})

    deadline = time.monotonic() + CONVERGE_SECONDS
    while (differing := differences()) and time.monotonic() < deadline:
        time.sleep(CONVERGE_POLL_SECONDS)
    for mirror in mirrors:
        if copies := [path for path in (mirror.directory / ".relay/conflicts").rglob("*") if path.is_file()]:
            raise mirror.failure(f"the soak left {len(copies)} conflict files, first {copies[0].name}")
    if differing:
        raise mirrors[0].failure(f"{len(differing)} paths never converged, first {differing[0]}")


def _on_disk(mirror: Mirror) -> dict[str, str]:
    hashes = {}
    for folder, folders, names in os.walk(mirror.directory):
        folders[:] = [name for name in folders if name != ".relay"]
        for path in (Path(folder, name) for name in names):
            # A daemon that is still catching up may take a file away.
            with suppress(FileNotFoundError):
                hashes[str(path.relative_to(mirror.directory))] = sha256_of(path)
    return hashes
