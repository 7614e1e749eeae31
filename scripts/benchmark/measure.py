"""Single measurements. A run that fails, or leaves a wrong byte, yields no figure."""

import gzip
import json
import os
import shutil
import statistics
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from proof.guard import is_ready
from support.mirror import Mirror, scratch, temporary_mirror
from support.process import Failure, running, wait_until
from support.service import Service

# Upstream needs minutes for the reference workspace.
PATIENCE_SECONDS = 1800
# Between saves, so that each is timed on its own.
SAVE_PAUSE_SECONDS = 0.03
# Both ends of a save: long enough for their sockets to open after the guard has passed.
CONNECT_SECONDS = 1

Figures = dict[str, float]


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    peak_mib: float


def once(binary: Path, mirror: Mirror, *options: str) -> Cost:
    """Times `--once`. GNU time reads the peak, because a direct child of Python inherits Python's own."""
    usage = mirror.home / "usage"
    began = time.perf_counter()
    with mirror.start(["time", "--format=%U %S %M", f"--output={usage}", binary, "--once", *options]) as child:
        code = child.wait()
        seconds = time.perf_counter() - began
    if code != 0 or not is_ready(mirror.state_file):
        raise mirror.failure(f"{binary} --once exited with {code}, not ready")
    user, system, peak_kib = map(float, usage.read_text().split())
    return Cost(seconds, user + system, peak_kib / 1024)


def verify(mirror: Mirror, manifest: Mapping[str, str]) -> None:
    files = mirror.compare(manifest)
    if files.matching != len(manifest):
        raise mirror.failure(f"a mirror said ready with {files.missing} files missing and {files.wrong} wrong")


def bootstrap(binary: Path, service: Service, manifest: Mapping[str, str], *options: str) -> Figures:
    """A cold `--once`, then a second one with nothing to do."""
    with temporary_mirror(service) as mirror:
        os.sync()
        before = [service.statistic(name) for name in ("requests", "bytesDown")]
        cold = once(binary, mirror, *options)
        requests, carried = service.statistic("requests") - before[0], service.statistic("bytesDown") - before[1]
        verify(mirror, manifest)
        return {
            "ready s": cold.seconds,
            "requests": requests,
            "wire MiB": carried / 2**20,
            "CPU s": cold.cpu_seconds,
            "peak MiB": cold.peak_mib,
            "disk MiB": sum(path.lstat().st_blocks for path in mirror.home.rglob("*")) / 2048,
            "warm s": once(binary, mirror, *options).seconds,
        }


def floor(service: Service) -> Figures | None:
    """One download of all content, an untar of the same files and a sync. None if the service will not export."""
    with scratch() as folder:
        archive, unpacked = Path(folder, "files.tar"), Path(folder, "unpacked")
        unpacked.mkdir()
        with service.send(
            "GET", service.target("fs/export", format="tar", path=service.root), service.headers
        ) as reply:
            if reply.status != 200:
                return None
            with gzip.open(reply) as plain, archive.open("wb") as file:
                shutil.copyfileobj(plain, file)
        os.sync()
        began = time.perf_counter()
        if not _succeeds(*_curl(service, "json"), "--output", os.devnull):
            return None
        if not (_succeeds("tar", "-xf", archive, "-C", unpacked) and _succeeds("sync", "--file-system", unpacked)):
            raise Failure(f"cannot unpack the floor's archive in {folder}")
        return {"ready s": time.perf_counter() - began, "requests": 1}


def piped_floor(service: Service) -> Figures | None:
    """The floor of a limited link: the compressed archive, unpacked as it arrives, and a sync."""
    with scratch() as folder:
        os.sync()
        began = time.perf_counter()
        pipe = 'set -o pipefail; "$@" | tar -xzm -C "$0" 2>/dev/null && sync --file-system "$0"'
        if not _succeeds("bash", "-c", pipe, folder, *_curl(service, "tar")):
            return None
        return {"ready s": time.perf_counter() - began, "requests": 1}


def build_exports(service: Service) -> None:
    """Has a fixture on a limited link build its exports, which it then keeps. Nothing waits for their bodies."""
    for kind in ("tar", "json"):
        target = service.target("fs/export", format=kind, path=service.root)
        service.send("GET", target, service.headers | {"Accept-Encoding": "gzip"}).close()


def _curl(service: Service, kind: str) -> list[str]:
    headers = [word for name, value in service.headers.items() for word in ("--header", f"{name}: {value}")]
    url = service.url + service.target("fs/export", format=kind, path=service.root)
    return ["curl", "--silent", "--fail", "--noproxy", "*", *headers, url]


def _succeeds(*command: str | Path) -> bool:
    with running(command) as child:
        return child.wait() == 0


@dataclass(frozen=True)
class Daemon:
    mirror: Mirror
    pid: int

    def _processes(self) -> list[int]:
        """Under FUSE it has a child, which serves the mount."""
        found = [self.pid]
        for children in Path(f"/proc/{self.pid}/task").glob("*/children"):
            # A thread may end meanwhile.
            with suppress(FileNotFoundError, ProcessLookupError):
                found += map(int, children.read_text().split())
        return found

    def cpu_seconds(self) -> float:
        # The id that clock_getcpuclockid(3) gives. /proc counts only in hundredths of a second.
        return sum(time.clock_gettime((~pid << 3) | 2) for pid in self._processes())

    def memory_mib(self, kind: str = "VmRSS") -> float:
        """What is resident, or with `VmHWM` the most that has been."""
        texts = (Path(f"/proc/{pid}/status").read_text() for pid in self._processes())
        return sum(int(text.split(f"{kind}:")[1].split()[0]) for text in texts) / 1024

    def descriptors(self) -> int:
        return sum(len(list(Path(f"/proc/{pid}/fd").iterdir())) for pid in self._processes())


@contextmanager
def daemon(binary: Path, service: Service, *options: str) -> Iterator[Daemon]:
    """A daemon on a mirror of its own, ready and listening."""
    with temporary_mirror(service) as mirror, mirror.start([binary, *options]) as child:
        wait_until("a daemon is ready", lambda: _ready_or_dead(mirror, child), PATIENCE_SECONDS)
        time.sleep(CONNECT_SECONDS)
        yield Daemon(mirror, child.pid)


def _ready_or_dead(mirror: Mirror, child: subprocess.Popen[bytes]) -> bool:
    if child.poll() is not None:
        raise mirror.failure(f"a daemon exited with {child.returncode}")
    return is_ready(mirror.state_file)


def idle_share(idler: Daemon, seconds: float) -> float:
    """The percentage of one core that a daemon uses while nothing happens."""
    before = idler.cpu_seconds()
    time.sleep(seconds)
    return 100 * (idler.cpu_seconds() - before) / seconds


def saves(sender: Daemon, receiver: Daemon, count: int) -> Figures:
    """The time from a save in one mirror until its bytes are in the other."""
    figures = {}
    before = sender.cpu_seconds()
    for kind, draft in (("in place", None), ("by rename", sender.mirror.home / "draft")):
        times = [save(sender.mirror.directory, receiver.mirror.directory, draft) for _ in range(count)]
        figures[f"p95 ms {kind}"] = 1000 * statistics.quantiles(times, n=20, method="inclusive")[-1]
    return figures | {"CPU ms a save": 1000 * (sender.cpu_seconds() - before) / (2 * count)}


def save(source: Path, destination: Path, draft: Path | None = None) -> float:
    """Seconds until a file that is saved in one directory, by renaming `draft` if given, is in the other."""
    time.sleep(SAVE_PAUSE_SECONDS)
    text = json.dumps({"saved": time.time_ns(), "padding": "x" * 200})
    target, arrival = source / "saved.json", destination / "saved.json"
    if draft:
        draft.write_text(text)
        draft.rename(target)
    else:
        target.write_text(text)
    began = time.perf_counter()
    wait_until("a save arrives", lambda: arrival.exists() and arrival.read_text() == text, 60, pause=0.0005)
    return time.perf_counter() - began
