"""The targets of docs/lazy.md, measured in one run and printed as that page's table."""

import hashlib
import json
import os
import shutil
import statistics
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from benchmark import measure, rclone
from benchmark.cases import REFERENCE_FILES, Bench
from benchmark.measure import Daemon
from benchmark.table import rounded
from benchmark.targets import Limit, Row
from mounted.mount import ask, attempt, mounted, run
from proof.guard import is_ready
from support.mirror import Mirror, scratch, temporary_mirror
from support.process import Failure, wait_until
from support.service import Service, fixture

LAZY = ("--lazy", "**")
MANY_FILES = 500_000
CACHE_BYTES, CACHED_FILE_BYTES, CACHE_TIMES = 32 << 20, 1 << 20, 10
GIT_FILES = 500
PATIENCE_SECONDS = 120


def _ready(bench: Bench, service: Service) -> tuple[float, float]:
    """Seconds from the start until the guard passes, and the MiB that are resident then."""
    with temporary_mirror(service) as mirror:
        began = time.perf_counter()
        with mounted(mirror, bench.built.mount, *LAZY) as pid:
            wait_until("it is ready", lambda: is_ready(mirror.state_file), PATIENCE_SECONDS, 0.002)
            return time.perf_counter() - began, Daemon(mirror, pid).memory_mib()


def _readiness(bench: Bench) -> Iterator[Row]:
    few, many = bench.scaled(REFERENCE_FILES), bench.scaled(MANY_FILES)
    with bench.serve("go", few) as small, bench.serve("go", many, "--mean-bytes", 100) as large:
        turns = [[_ready(bench, service) for service in (small, large)] for _ in range(3 * bench.runs)]
    times = [statistics.median(seconds for seconds, _ in runs) for runs in zip(*turns, strict=True)]
    memory = max(mib for turn in turns for _, mib in turn)
    limits = [Limit(100 * (max(times) / min(times) - 1), 10, "% apart"), Limit(max(times), 0.35, " s")]
    yield Row(f"Ready, on {few:,} and on {many:,} files", [*limits, Limit(memory, 30, " MiB")])


def _grep(directory: Path) -> float:
    began = time.perf_counter()
    code, _ = attempt("grep", "-r", "--exclude-dir=.relay", "no file has this", directory)
    if code != 1:
        raise Failure(f"grep exited with {code} in {directory}")
    return time.perf_counter() - began


def _walks(bench: Bench) -> Iterator[Row]:
    files = bench.scaled(REFERENCE_FILES)
    for profile in ("go", "hosted"):
        turns = []
        with bench.serve(profile, files) as service:
            manifest = service.manifest()
            for _ in range(bench.runs):
                eager = measure.bootstrap(bench.built.mount, service, manifest)["ready s"]
                with temporary_mirror(service) as mirror, mounted(mirror, bench.built.mount, *LAZY):
                    ask(mirror, bench.built.mount, "ready", "--wait")
                    before = service.statistic("requests")
                    cold = _grep(mirror.directory)
                    requests = service.statistic("requests") - before
                    turns.append((cold, eager + _grep(mirror.directory), requests))
                    measure.verify(mirror, manifest)
        cold, floor, calls = (statistics.median(figures) for figures in zip(*turns, strict=True))
        limit = Limit(cold / floor, 3, "× a bootstrap and a warm one")
        yield Row(
            f"A cold `grep -r` of {files:,} files, `{profile}`", [limit], f"{rounded(cold)} s, {calls:.0f} requests"
        )


def _read_all(directory: Path, manifest: Mapping[str, str]) -> float:
    began = time.perf_counter()
    for name in sorted(manifest):
        if hashlib.sha256((directory / name).read_bytes()).hexdigest() != manifest[name]:
            raise Failure(f"{directory / name} has wrong bytes")
    return time.perf_counter() - began


@contextmanager
def _beneath(mirror: Mirror) -> Iterator[Path]:
    """The mirror's directory as it is on the disk. Must come before the mount."""
    descriptor = os.open(mirror.directory, os.O_RDONLY)
    try:
        yield Path(f"/proc/self/fd/{descriptor}")
    finally:
        os.close(descriptor)


@contextmanager
def _watching_disk(*tops: Path) -> Iterator[list[int]]:
    """Gathers how many bytes the files below `tops` take, every few milliseconds."""
    samples: list[int] = []
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.01):
            files = [Path(folder, name) for top in tops for folder, _, names in os.walk(top) for name in names]
            # A file that is evicted meanwhile spoils the sample.
            with suppress(FileNotFoundError):
                samples.append(sum(512 * file.lstat().st_blocks for file in files))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield samples
    finally:
        done.set()
        watcher.join()


def _cache(bench: Bench) -> Iterator[Row]:
    size = max(bench.scaled(CACHE_BYTES), 4 * CACHED_FILE_BYTES)
    with scratch() as folder:
        source = Path(folder)
        for number in range(CACHE_TIMES * size // CACHED_FILE_BYTES):
            (source / f"{number:04}.bin").write_bytes(os.urandom(CACHED_FILE_BYTES))
        with (
            fixture(bench.built.fixture, *bench.link("go"), "--from", source) as service,
            temporary_mirror(service) as mirror,
            _beneath(mirror) as disk,
            mounted(mirror, bench.built.mount, *LAZY, f"--cache-max-size={size}") as pid,
            _watching_disk(disk, mirror.home / "state") as samples,
        ):
            manifest = service.manifest()
            passes = [(_read_all(mirror.directory, manifest), Daemon(mirror, pid).memory_mib()) for _ in range(2)]
        ours, (first, second) = sum(seconds for seconds, _ in passes), (mib for _, mib in passes)
        limits = [Limit(100 * max(samples) / size, 110, "% on disk"), Limit(second / first, 1.2, "× the memory")]
        case = f"Reading {CACHE_TIMES} times a cache of {size >> 20} MiB, twice"
        yield Row(case, limits, f"{rounded(ours)} s; {rounded(first)} MiB, then {rounded(second)}")
        if shutil.which("rclone"):
            with rclone.mounted(source, size, bench.round_trip_ms) as directory:
                theirs = _read_all(directory, manifest) + _read_all(directory, manifest)
            yield Row(
                "The same, beside `rclone mount`", [Limit(ours / theirs, 1, "× its time")], f"{rounded(theirs)} s"
            )


def _git(bench: Bench) -> Iterator[Row]:
    files = bench.scaled(GIT_FILES)
    with bench.serve("go", files) as service, temporary_mirror(service) as mirror, _beneath(mirror) as disk:
        git = ("git", "-C", str(mirror.directory), "-c", "user.name=bench", "-c", "user.email=bench@example.com")
        with mounted(mirror, bench.built.mount, *LAZY):
            run(*git, "init", "--quiet")
            (mirror.directory / ".git/info/exclude").write_text(".relay\n")
            run(*git, "add", "--all")
            # Git reads again whatever was written in the second of its index.
            time.sleep(1)
            run(*git, "commit", "--quiet", "--message=all")
        manifest = service.manifest()
        with mounted(mirror, bench.built.mount, *LAZY, "--cache-max-size=0"):
            wait_until("all are evicted", lambda: not _any_bytes(disk, manifest), PATIENCE_SECONDS)
            changes = run(*git, "status", "--porcelain").splitlines()
            ask(mirror, bench.built.mount, "ready", "--current")
            fetched = json.loads(mirror.state_file.read_text())["counters"]["filesDownloaded"]
    limits = [Limit(len(changes), 0, " changes"), Limit(fetched, 0, " files fetched")]
    yield Row(f"`git status`, once {files:,} files are evicted", limits)


def _any_bytes(directory: Path, names: Mapping[str, str]) -> bool:
    """An empty file takes no room, and so is not evicted."""
    empty = hashlib.sha256().hexdigest()
    return any(digest != empty and (directory / name).exists() for name, digest in names.items())


PARTS = {"ready": _readiness, "walk": _walks, "cache": _cache, "git": _git}


def measure_all(bench: Bench, parts: list[str]) -> None:
    print(bench.title("With `--lazy '**'`"), "\n\n| Case | Target | Measured | Met |\n|---|---|---|---|")
    for part in parts:
        for row in PARTS[part](bench):
            print(row.markdown(), flush=True)
