"""The command line of scripts/bench-fuse. Each round visits the directories in turn, so that they share noise."""

import argparse
import json
import os
import shutil
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from benchmark.table import Table
from mounted.mount import MOUNT_SECONDS, ask, attempt, mounted, run
from mounted.tools import installed
from support import binaries
from support.mirror import Mirror, is_mounted, sha256_of, temporary_mirror
from support.process import Failure, running, wait_until
from support.service import fixture

RESULTS_VERSION = 1
PLAIN, OURS, RCLONE = "plain", "ours", "rclone"
GIT = ["git", "-c", "user.name=bench", "-c", "user.email=bench@example.com", "-c", "gc.auto=0"]
MEGABYTE = 1_000_000
# In .git/, it is no part of the other cases, and stays local.
LARGE_FILE = ".git/large.bin"
# The first round fills the caches, and the second whatever the first has outdated, such as git's index.
WARMING_ROUNDS = 2
# A round of a few milliseconds varies by a quarter, and it takes a hundred or so to steady their median.
READING_ROUNDS = 101
# A directory that has had this long for a case sits out the other rounds, if it has had --runs of them.
SECONDS_A_CASE = 10


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Measures a FUSE mount, a plain directory and rclone, in TMPDIR.")
    parser.add_argument(
        "--runs",
        type=int,
        default=3,
        help=f"to take a median of; a case that only reads gets up to {READING_ROUNDS} (default: %(default)s)",
    )
    parser.add_argument("--files", type=int, default=5685, help="in the workspace (default: %(default)s)")
    parser.add_argument("--megabytes", type=int, default=200, help="of the large file (default: %(default)s)")
    parser.add_argument("--rtt", type=int, default=40, help="round trip in ms (default: %(default)s)")
    parser.add_argument("--no-rclone", action="store_true", help="leave out rclone, which takes most of the time")
    parser.add_argument("--json", type=Path, help="also save the tables in this file")
    binaries.add_option(parser)
    options = parser.parse_args()
    if min(options.runs, options.files, options.megabytes) < 1:
        parser.error("--runs, --files and --megabytes must be above 0")
    return options


def _milliseconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return (time.perf_counter() - start) * 1000


@dataclass(frozen=True)
class Contest:
    places: dict[str, Path]
    runs: int

    def reading_row(self, action: Callable[[Path], object]) -> dict[str, float]:
        for place in list(self.places.values()) * WARMING_ROUNDS:
            action(place)
        times: dict[str, list[float]] = {name: [] for name in self.places}
        for number in range(max(self.runs, READING_ROUNDS)):
            for name, place in self._turns(number):
                if number < self.runs or sum(times[name]) < SECONDS_A_CASE * 1000:
                    times[name].append(_milliseconds(partial(action, place)))
        return _row(times)

    def writing_row(self, action: Callable[[Path, int], object], settle: Callable[[], None]) -> dict[str, float]:
        """`settle` waits for what an action has left running, so that the next is not charged for it."""
        times: dict[str, list[float]] = {name: [] for name in self.places}
        for number in range(self.runs):
            for name, place in self._turns(number):
                times[name].append(_milliseconds(partial(action, place, number)))
                settle()
        return _row(times)

    def _turns(self, number: int) -> list[tuple[str, Path]]:
        """Every other round goes backwards, so that no directory always follows the same one."""
        turns = list(self.places.items())
        return turns[::-1] if number % 2 else turns


def _row(times: dict[str, list[float]]) -> dict[str, float]:
    medians = {name: statistics.median(figures) for name, figures in times.items()}
    ratios = {f"{OURS} / {name}": medians[OURS] / median for name, median in medians.items() if name != OURS}
    return {f"{name}, ms": median for name, median in medians.items()} | ratios | {"our rounds": len(times[OURS])}


@contextmanager
def _rclone(home: Path, source: Path) -> Iterator[Path]:
    """Over a local directory, and uploading nothing while it is measured: its best case."""
    point = home / RCLONE
    point.mkdir()
    cache = ["--vfs-cache-mode", "full", "--vfs-write-back", "1h", "--cache-dir", str(home / "rclone-cache")]
    with running(["rclone", "mount", "--quiet", "--config", os.devnull, *cache, source, point]):
        try:
            wait_until("rclone has mounted", lambda: is_mounted(point), MOUNT_SECONDS)
            yield point
        finally:
            attempt("fusermount3", "-uzq", point)


def grep(place: Path) -> None:
    code, _output = attempt("grep", "-r", "--exclude-dir=.git", "--exclude-dir=.relay", "no such words", place)
    if code != 1:
        raise Failure(f"grep in {place} exited with {code}")


def _untar(archive: Path, place: Path, number: int) -> None:
    target = place / f"untar-{number}"
    target.mkdir()
    run("tar", "--extract", "--no-same-owner", "--file", archive, "--directory", target)


def _read(place: Path) -> None:
    with (place / LARGE_FILE).open("rb", buffering=0) as stream:
        buffer = bytearray(1 << 17)
        while stream.readinto(buffer):
            pass


def _prepare(mirror: Mirror, binary: Path, archive: Path, megabytes: int) -> None:
    """Fills the mirror, archives its files, and makes it a git repository with a large file."""
    with mirror.start([binary, "--once"]) as once:
        if once.wait() != 0:
            raise mirror.failure("the bootstrap failed")
    run("tar", "--create", "--exclude=.relay", "--file", archive, "--directory", mirror.directory, ".")
    for command in (["init", "--quiet"], ["add", "--all"], ["commit", "--quiet", "--message", "All"]):
        run(*GIT, "-C", mirror.directory, *command)
    (mirror.directory / LARGE_FILE).write_bytes(os.urandom(MEGABYTE) * megabytes)


def everyday(mirror: Mirror, binary: Path, runs: int, megabytes: int, with_rclone: bool) -> Table:
    archive = mirror.home / "tree.tar"
    _prepare(mirror, binary, archive, megabytes)
    places = {PLAIN: shutil.copytree(mirror.directory, mirror.home / PLAIN), OURS: mirror.directory}
    tools = installed(places[PLAIN], mirror.home)
    with ExitStack() as mounts:
        if with_rclone:
            source = shutil.copytree(mirror.directory, mirror.home / "source")
            places[RCLONE] = mounts.enter_context(_rclone(mirror.home, source))
        os.sync()
        mounts.enter_context(mounted(mirror, binary))
        flush = partial(ask, mirror, binary, "flush")
        flush()
        contest = Contest(places, runs)
        rows = {
            "find": contest.reading_row(lambda place: run("find", place, "-name", "no such file")),
            "git status": contest.reading_row(lambda place: run(*GIT, "-C", place, "status", "--short")),
            "grep -r": contest.reading_row(grep),
            f"read {megabytes} MB": contest.reading_row(_read),
            "untar": contest.writing_row(partial(_untar, archive), settle=flush),
        }
        rows |= {name: contest.writing_row(tool, settle=flush) for name, tool in tools.items()}
    return Table("Warm commands on the workspace, and tools that write", rows)


def _first_read(mirror: Mirror, binary: Path, name: str, expected: str) -> float:
    start = time.perf_counter()
    with mounted(mirror, binary):
        if sha256_of(mirror.directory / name) != expected:
            raise mirror.failure(f"{name} was read wrongly")
        return (time.perf_counter() - start) * 1000


def first_reads(built: binaries.Binaries, files: int, rtt: int, runs: int) -> Table:
    rows: dict[str, dict[str, float]] = {}
    for profile in ("go", "hosted"):
        with fixture(built.fixture, "--profile", profile, "--files", files, "--rtt", rtt) as service:
            manifest = service.manifest()
            names = {"deepest": max(manifest, key=lambda name: (name.count("/"), name)), "last": max(manifest)}
            rows[profile] = {}
            for label, name in names.items():
                times = []
                for _ in range(runs):
                    with temporary_mirror(service) as mirror:
                        times.append(_first_read(mirror, built.mount, name, manifest[name]))
                rows[profile][f"{label} file, ms"] = statistics.median(times)
    return Table(f"From starting the process to reading one of {files:,} files, at {rtt} ms", rows)


def main() -> int:
    options = _parse()
    tools = ["git", "tar"] if options.no_rclone else ["git", "tar", "rclone", "fusermount3"]
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        raise Failure(f"install these programs first: {' '.join(missing)}")
    built = binaries.ours(options.bin_dir)
    tables = {"first read": first_reads(built, options.files, options.rtt, options.runs)}
    with fixture(built.fixture, "--files", options.files) as service, temporary_mirror(service) as mirror:
        tables["everyday"] = everyday(mirror, built.mount, options.runs, options.megabytes, not options.no_rclone)
    for table in tables.values():
        print(table.markdown(), end="\n\n")
    if options.json:
        cases = {name: asdict(table) for name, table in tables.items()}
        options.json.write_text(json.dumps({"schema_version": RESULTS_VERSION, "cases": cases}, indent=2) + "\n")
    return 0
