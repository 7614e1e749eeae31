"""Every target of docs/performance.md, measured in one run and printed as that page's table."""

import json
import random
import shutil
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from benchmark import measure
from benchmark.cases import CLONE_CRATES, MBIT, OURS, REFERENCE_FILES, SAVES, Bench, ready, take_turns
from benchmark.measure import Daemon
from benchmark.table import rounded
from mounted import speed
from mounted.mount import ask
from mounted.mount import run as run_command
from support import binaries
from support.mirror import scratch, sha256_of, temporary_mirror
from support.process import Failure, wait_until
from support.service import Service, fixture

CONCURRENCY = 8
FAST_MBIT = 1000
PUBLISHED_FILES, PUBLISHED_BYTES = 1000, 500_000
BULK_FILES = 5000
BRANCH_CHANGES, MARKED_CHANGES = 100, 10
LARGE_FILES, LARGE_BYTES, LARGE_MBIT = 10, 8_000_000, 50
HASHED_FILES, HASHED_BYTES, HASHING_REST_SECONDS = 20, 120_000_000, 0.5
LOG_BYTES, LOG_LINES, LOG_SECONDS = 800_000, 100, 5
IDLE_SECONDS = 30
BULK_SECONDS = 600


@dataclass(frozen=True)
class Limit:
    """A figure that should not pass `most`. Both are shown with `unit` after them."""

    figure: float
    most: float
    unit: str


@dataclass(frozen=True)
class Row:
    case: str
    limits: list[Limit]
    detail: str = ""

    def markdown(self) -> str:
        target = "; ".join(f"{rounded(it.most)}{it.unit}" for it in self.limits)
        measured = "; ".join(f"{rounded(it.figure)}{it.unit}" for it in self.limits)
        detail = f" ({self.detail})" if self.detail else ""
        met = "yes" if all(it.figure <= it.most for it in self.limits) else "no"
        return f"| {self.case} | {target} | {measured}{detail} | {met} |"


def _beside_the_floor(case: str, ours: measure.Figures, most: float, *more: Limit) -> Row:
    detail = f"{rounded(ours['ready s'])} s, {rounded(ours['wire MiB'])} MiB on the wire"
    return Row(case, [Limit(ours["x floor"], most, "× the floor"), *more], detail)


def _bootstraps(bench: Bench) -> Iterator[Row]:
    files = bench.scaled(REFERENCE_FILES)
    for profile in ("go", "hosted"):
        ours = ready(replace(bench, mbit=MBIT), profile, REFERENCE_FILES).rows[OURS]
        case = f"{files:,} files at {MBIT} Mbit/s, `{profile}`"
        yield _beside_the_floor(case, ours, 1.2, Limit(ours["peak MiB"], 40, " MiB"))
    for link, mbit, most in (("at 1 Gbit/s", FAST_MBIT, 1.15), ("with no limit", None, 1.2)):
        ours = ready(replace(bench, mbit=mbit), "go", REFERENCE_FILES).rows[OURS]
        yield _beside_the_floor(f"{files:,} files {link}", ours, most, Limit(ours["peak MiB"], 40, " MiB"))


def _shared_cache(bench: Bench) -> Iterator[Row]:
    files, limited = bench.scaled(REFERENCE_FILES), replace(bench, mbit=MBIT)
    with limited.serve("go", files) as service, scratch() as folder:
        manifest, option = service.manifest(), f"--shared-cache={folder}/cache"
        measure.bootstrap(bench.built.mount, service, manifest, option)
        ours = take_turns(limited, service, manifest, option)[OURS]
    yield _beside_the_floor(f"{files:,} files at {MBIT} Mbit/s, with a filled shared cache", ours, 0.4)


def _source_tree(bench: Bench) -> Iterator[Row]:
    with scratch() as folder:
        source = bench.source or binaries.copy_sources(CLONE_CRATES, Path(folder))
        for limited in (replace(bench, mbit=MBIT), replace(bench, mbit=FAST_MBIT)):
            with fixture(bench.built.fixture, *limited.link("go"), "--from", source) as service:
                manifest = service.manifest()
                ours = take_turns(limited, service, manifest)[OURS]
            yield _beside_the_floor(f"A source tree of {len(manifest):,} files at {limited.mbit:,} Mbit/s", ours, 1.4)


def _scale(bench: Bench) -> Iterator[Row]:
    runs = []
    for files in map(bench.scaled, (REFERENCE_FILES, 10 * REFERENCE_FILES)):
        with replace(bench, mbit=MBIT).serve("go", files) as service:
            measure.build_exports(service)
            runs.append(measure.bootstrap(bench.built.mount, service, service.manifest()))
    small, large = runs
    limits = [
        Limit(large["ready s"] / small["ready s"], 11, "× the time of a tenth"),
        Limit(large["peak MiB"], 100, " MiB"),
    ]
    yield Row(f"{files:,} files at {MBIT} Mbit/s", limits, f"{rounded(large['ready s'])} s")


def _link_seconds(directory: Path) -> float:
    """What the link needs for these files in JSON: text escaped, anything else as base64, and their names."""
    size = 0
    for path in directory.rglob("*"):
        if path.is_file() and ".relay" not in path.parts:
            content = path.read_bytes()
            try:
                size += len(json.dumps(content.decode(), ensure_ascii=False).encode())
            except UnicodeDecodeError:
                size += len(content) * 4 // 3
            size += len(str(path.relative_to(directory)))
    return size * 8 / (MBIT * 1e6)


def _import(bench: Bench) -> Iterator[Row]:
    files = bench.scaled(REFERENCE_FILES)
    with bench.serve("go", files) as full, temporary_mirror(full) as source:
        measure.once(bench.built.mount, source)
        with replace(bench, mbit=MBIT).serve("go", 0) as empty, temporary_mirror(empty) as mirror:
            shutil.rmtree(source.directory / ".relay")
            shutil.copytree(source.directory, mirror.directory, dirs_exist_ok=True)
            seconds = measure.once(bench.built.mount, mirror).seconds
            if empty.manifest() != full.manifest():
                raise mirror.failure("the service did not get the files")
            limit = Limit(seconds / _link_seconds(mirror.directory), 1.3, "× their time on the link")
    yield Row(f"Importing {files:,} files at {MBIT} Mbit/s", [limit], f"{rounded(seconds)} s")


@contextmanager
def _sender(bench: Bench, service: Service, *more: str) -> Iterator[tuple[Daemon, Callable[[], float]]]:
    """A daemon, and a timed save from it to a second one, which mirrors only the directory of the saves."""
    service.write("saves/first", "")
    options = ("--concurrency", str(CONCURRENCY), "--max-delete", "100%", *more)
    with (
        measure.daemon(bench.built.mount, service, *options) as sender,
        measure.daemon(bench.built.mount, replace(service, root=f"{service.root}/saves")) as receiver,
    ):
        yield sender, lambda: measure.save(sender.mirror.directory / "saves", receiver.mirror.directory)


def _beside(service: Service, work: Callable[[], object], writes: int, save: Callable[[], float]) -> list[float]:
    """Saves until `work` has caused that many writes. Returns the time of each save."""
    times: list[float] = []
    goal = service.statistic("writes") + writes

    def is_done() -> bool:
        times.append(save())
        return service.statistic("writes") - len(times) >= goal

    work()
    wait_until("the service has every change", is_done, BULK_SECONDS, pause=0)
    return times


def _saves_row(case: str, times: list[float], most_ms: float) -> Row:
    slow = sorted(times)[round(0.95 * (len(times) - 1))]
    return Row(
        case, [Limit(1000 * slow, most_ms, " ms at p95")], f"median {rounded(1000 * statistics.median(times))} ms"
    )


def _bulk(bench: Bench) -> Iterator[Row]:
    files = bench.scaled(BULK_FILES)
    ideal = files * bench.round_trip_ms / 1000 / CONCURRENCY
    options = ("--flat", "--mean-bytes", 1000, "--root", "/work/old")
    with (
        replace(bench, mbit=MBIT).serve("go", files, *options) as service,
        _sender(bench, replace(service, root="/work")) as (sender, save),
    ):
        yield _saves_row("A small save, idle", [save() for _ in range(bench.scaled(SAVES))], bench.round_trip_ms + 10)
        old, new = sender.mirror.directory / "old", sender.mirror.directory / "new"
        for name, work, writes, least in (
            ("Moving", lambda: old.rename(new), 2 * files, ideal + _link_seconds(old)),
            ("Deleting", lambda: shutil.rmtree(new), files, ideal),
        ):
            began = time.perf_counter()
            times = _beside(service, work, writes, save)
            seconds = time.perf_counter() - began
            yield Row(f"{name} {files:,} files", [Limit(seconds / least, 1.2, "× the ideal")], f"{rounded(seconds)} s")
            yield _saves_row("A small save meanwhile", times, 3 * bench.round_trip_ms)


def _large_uploads(bench: Bench) -> Iterator[Row]:
    size = bench.scaled(LARGE_BYTES)
    with (
        replace(bench, mbit=LARGE_MBIT).serve("go", 0, "--max-body", 2 * LARGE_BYTES) as service,
        _sender(bench, service) as (sender, save),
    ):
        drafts = sender.mirror.home / "large"
        drafts.mkdir()
        for number in range(LARGE_FILES):
            (drafts / f"{number}.bin").write_bytes(random.Random(number).randbytes(size))
        times = _beside(service, lambda: drafts.rename(sender.mirror.directory / "large"), LARGE_FILES, save)
    case = f"A small save beside {LARGE_FILES} uploads of {size / 1e6:g} MB at {LARGE_MBIT} Mbit/s"
    yield _saves_row(case, times, 3 * bench.round_trip_ms)


def _hashing(bench: Bench) -> Iterator[Row]:
    """Each save follows a new sparse file by less than it takes to hash that."""
    with bench.serve("go", 0) as service, _sender(bench, service, "--max-writeback-bytes", "0") as (sender, save):
        times = []
        for number in range(bench.scaled(HASHED_FILES)):
            large = sender.mirror.directory / f"{number}.bin"
            with large.open("wb") as file:
                file.truncate(HASHED_BYTES)
            times.append(save())
            large.unlink()
            time.sleep(HASHING_REST_SECONDS)
    yield _saves_row(f"A small save while {HASHED_BYTES / 1e6:g} MB are hashed", times, bench.round_trip_ms + 20)


def _growing_log(bench: Bench) -> Iterator[Row]:
    with replace(bench, mbit=MBIT).serve("go", 0) as service, measure.daemon(bench.built.mount, service) as sender:
        log = sender.mirror.directory / "agent.log"

        def wait_for_the_service() -> None:
            wait_until("the log is stored", lambda: service.manifest().get(log.name) == sha256_of(log), 60)

        log.write_text(("x" * 99 + "\n") * (LOG_BYTES // 100))
        wait_for_the_service()
        before = service.statistic("bytesUp")
        for number in range(LOG_LINES):
            time.sleep(LOG_SECONDS / LOG_LINES)
            with log.open("a") as file:
                file.write(f"line {number}\n")
        ended = time.perf_counter()
        wait_for_the_service()
        delay = time.perf_counter() - ended
        sent = service.statistic("bytesUp") - before
    limits = [Limit(sent / LOG_BYTES, 15, "× its size"), Limit(delay, 2, " s for the last line")]
    yield Row(f"An 800 KB log, appended to {LOG_LINES} times in {LOG_SECONDS} s", limits)


def _publication(bench: Bench) -> Iterator[Row]:
    files = bench.scaled(PUBLISHED_FILES)
    with bench.serve("go", 0) as service, measure.daemon(bench.built.mount, service, "--review") as sender:
        for number in range(files):
            (sender.mirror.directory / f"{number}.txt").write_text(str(number).ljust(PUBLISHED_BYTES, "x"))
        ask(sender.mirror, bench.built.mount, "publish")
        if len(service.manifest()) != files:
            raise sender.mirror.failure("the service did not get the files")
        peak = sender.memory_mib("VmHWM")
    yield Row(f"`publish` of {files * PUBLISHED_BYTES / 1e6:g} MB", [Limit(peak, 60, " MiB")])


def _seconds(bench: Bench, daemon: Daemon, *command: str, edited: Sequence[str] = ()) -> float:
    """Of a command, just after a line has been added to these files."""
    for name in edited:
        with (daemon.mirror.directory / name).open("a") as file:
            file.write(f"{time.time_ns()}\n")
    began = time.perf_counter()
    run_command(bench.built.mount, *command, "--local-dir", daemon.mirror.directory)
    return time.perf_counter() - began


def _branch(bench: Bench) -> Iterator[Row]:
    binary, changes = bench.built.mount, bench.scaled(BRANCH_CHANGES)
    with replace(bench, mbit=MBIT).serve("go", bench.scaled(REFERENCE_FILES)) as service:
        names = list(service.manifest())
        edited = names[:: len(names) // changes][:changes]
        with measure.daemon(binary, service, "--branch=bench") as agent:
            before = service.statistic("bytesUp")
            seconds = _seconds(bench, agent, "flush", edited=edited)
            seconds -= (service.statistic("bytesUp") - before) * 8 / (MBIT * 1e6)
        trips = Limit(1000 * seconds / max(bench.round_trip_ms, 1), 4, " round trips, beside their time on the link")
        yield Row(f"A flush of {changes} edits to a branch", [trips])
        measure.build_exports(service)
        with temporary_mirror(service) as plain, temporary_mirror(service) as branched:
            ratio = measure.once(binary, branched, "--branch=bench").seconds / measure.once(binary, plain).seconds
        yield Row("Ready on that branch", [Limit(ratio, 1.15, "× a plain start")])
        with measure.daemon(binary, service, "--branch=bench") as reviewer:
            seconds = _seconds(bench, reviewer, "publish")
        with measure.daemon(binary, service, "--review") as agent:
            ratio = seconds / _seconds(bench, agent, "publish", edited=edited)
        yield Row("`publish` of that branch", [Limit(ratio, 1.2, "× that of a review")], f"{rounded(seconds)} s")


def _marks(bench: Bench) -> Iterator[Row]:
    for files in map(bench.scaled, (REFERENCE_FILES, 10 * REFERENCE_FILES)):
        with bench.serve("go", files) as service, measure.daemon(bench.built.mount, service) as agent:
            edited, marks, flushes = list(service.manifest())[:MARKED_CHANGES], [], []
            _seconds(bench, agent, "mark", "first")
            for number in range(bench.runs):
                marks.append(_seconds(bench, agent, "mark", f"step{number}", edited=edited))
                _seconds(bench, agent, "flush")
                flushes.append(_seconds(bench, agent, "flush"))
        mark, flush = map(statistics.median, (marks, flushes))
        limit = Limit(mark / flush, 1.2, "× a flush with nothing to send")
        yield Row(f"`mark` of {len(edited)} changes in {files:,} files", [limit], f"{rounded(mark)} s")


def _fuse(bench: Bench) -> Iterator[Row]:
    files, binary = bench.scaled(REFERENCE_FILES), bench.built.mount
    first = speed.first_reads(bench.built, files, bench.round_trip_ms, bench.runs).rows["go"]["deepest file, ms"]
    yield Row("The deepest file through FUSE, from the start", [Limit(first / 1000, 0.35, " s")])
    with bench.serve("go", files) as service, measure.daemon(binary, service, "--mode=fuse") as idler:
        speed.grep(idler.mirror.directory)
        time.sleep(measure.CONNECT_SECONDS)
        idle = measure.idle_share(idler, bench.scaled(IDLE_SECONDS))
    yield Row("An idle FUSE daemon", [Limit(idle, 0.5, "% of a core")])


PARTS: dict[str, Callable[[Bench], Iterator[Row]]] = {
    "bootstrap": _bootstraps,
    "cache": _shared_cache,
    "source": _source_tree,
    "scale": _scale,
    "import": _import,
    "bulk": _bulk,
    "uploads": _large_uploads,
    "hashing": _hashing,
    "log": _growing_log,
    "publish": _publication,
    "branches": _branch,
    "marks": _marks,
    "fuse": _fuse,
}


def run(bench: Bench, parts: list[str]) -> None:
    """Prints each row as soon as it is measured. A part that fails does not stop the others."""
    print("| Case | Target | Measured | Met |\n|---|---|---|---|", flush=True)
    failures = []
    for name in parts:
        try:
            for row in PARTS[name](bench):
                print(row.markdown(), flush=True)
        except Failure as failure:
            failures.append(f"{name}: {failure}")
    if failures:
        raise Failure("\n".join(failures))
