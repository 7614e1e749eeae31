"""What the benchmark can measure. Each case starts the services that it needs and returns a table."""

import random
import statistics
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchmark import measure, soak
from benchmark.measure import Figures
from benchmark.table import Table, medians
from support import binaries
from support.mirror import scratch, sha256_of, temporary_mirror
from support.process import Failure, wait_until
from support.service import Service, fixture, stored_name

OURS = "relayfile-mount"
UPSTREAM = f"upstream {binaries.UPSTREAM_VERSION}"
FLOOR = "floor: curl, tar, sync"

MBIT = 100
REFERENCE_FILES = 5685
REFERENCE_BYTES = 13_400
SMALL_WORKSPACE = 100
BIG_FILE_BYTES = 60_000_000
SAVES = 50
# Two of the daemon's default intervals, so that its periodic work is included.
IDLE_SECONDS = 60
CROWD = 30
SOAK_SECONDS = 20 * 60
HEAD, NEXT_HEAD = "a" * 40, "b" * 40
# Their sources are on any machine that has built this project.
CLONE_CRATES = ("nix", "ring", "rustls", "tokio")
CLONE_FILES = 1000
CLONE_REQUESTS = 30
CLONE_RATIO = 1.5


@dataclass(frozen=True)
class Bench:
    built: binaries.Binaries
    with_upstream: bool
    round_trip_ms: int
    mbit: int | None
    runs: int
    scale: float
    source: Path | None

    def scaled(self, size: int) -> int:
        return max(2, round(size * self.scale))

    def serve(self, profile: str, files: int, *options: str | int) -> AbstractContextManager[Service]:
        return fixture(self.built.fixture, *self.link(profile), "--files", files, *options)

    def link(self, profile: str) -> list[str | int]:
        """On a limited link, the hosted profiles have a front that compresses, as the hosted service does."""
        options: list[str | int] = ["--rtt", self.round_trip_ms, "--profile", profile]
        if self.mbit:
            options += ["--mbit", self.mbit, *(["--compress"] if profile in ("hosted", "bulk-only") else [])]
        return options

    def contenders(self) -> dict[str, Path]:
        return {OURS: self.built.mount} | ({UPSTREAM: binaries.upstream()} if self.with_upstream else {})

    def title(self, subject: str) -> str:
        return f"{subject}, {self.round_trip_ms} ms round trip" + (f", {self.mbit:,} Mbit/s" if self.mbit else "")


def take_turns(bench: Bench, service: Service, manifest: Mapping[str, str], *options: str) -> dict[str, Figures]:
    """The medians of our binary and, if the service has one, of the floor."""
    if bench.mbit:
        measure.build_exports(service)
    floor = measure.piped_floor if bench.mbit else measure.floor
    bootstrap = partial(measure.bootstrap, bench.built.mount, service, manifest, *options)
    turns = [(floor(service), bootstrap()) for _ in range(bench.runs)]
    ours = medians([ours for _, ours in turns])
    if not (floors := [floor for floor, _ in turns if floor]):
        return {OURS: ours}
    least = medians(floors)
    return {OURS: ours | {"x floor": ours["ready s"] / least["ready s"]}, FLOOR: least}


def ready(
    bench: Bench, profile: str, files: int, mean_bytes: int = REFERENCE_BYTES, flat: bool = False, race: bool = False
) -> Table:
    """The floor and our binary take turns. In a race upstream runs too, only once because it takes minutes."""
    files = bench.scaled(files)
    with bench.serve(profile, files, "--mean-bytes", mean_bytes, *(["--flat"] if flat else [])) as service:
        manifest = service.manifest()
        rows = take_turns(bench, service, manifest)
        if race and bench.with_upstream:
            rows[UPSTREAM] = measure.bootstrap(binaries.upstream(), service, manifest)
    shape = " in one directory" if flat else ""
    return Table(bench.title(f"{files:,} files of {mean_bytes / 1000:g} KB{shape}, profile {profile}"), rows)


def clone(bench: Bench) -> Table:
    """The same files under plain names and as a clone take turns. The plain listing is the judge of both."""
    with ExitStack() as stack:
        source = bench.source or binaries.copy_sources(CLONE_CRATES, Path(stack.enter_context(scratch())))
        options = (*bench.link("hosted"), "--from", source)
        plain = stack.enter_context(fixture(bench.built.fixture, *options))
        cloned = stack.enter_context(fixture(bench.built.fixture, *options, "--clone", HEAD))
        manifest = plain.manifest()
        turns = [
            [measure.bootstrap(bench.built.mount, it, manifest) for it in (plain, cloned)] for _ in range(bench.runs)
        ]
        by_name, as_clone = (medians(runs) for runs in zip(*turns, strict=True))
        _edit_across_a_push(bench, cloned)
    ratio = as_clone["ready s"] / by_name["ready s"]
    holds = len(manifest) > CLONE_FILES and as_clone["requests"] <= CLONE_REQUESTS and ratio <= CLONE_RATIO
    goal = f"over {CLONE_FILES:,} files, {CLONE_REQUESTS} requests and {CLONE_RATIO}x"
    subject = f"A source tree of {len(manifest):,} files (the goal, {goal}, is {'met' if holds else 'missed'})"
    return Table(bench.title(subject), {"plain names": by_name, "as a clone": as_clone | {"x plain": ratio}})


def _edit_across_a_push(bench: Bench, service: Service) -> None:
    name = "pushed [1].md"
    with measure.daemon(bench.built.mount, service) as sender, measure.daemon(bench.built.mount, service) as receiver:
        sent, received = sender.mirror.directory / name, receiver.mirror.directory / name
        service.push(NEXT_HEAD, {name: "pushed"})
        wait_until("a pushed file arrives", sent.exists, 60)
        sent.write_text("edited")
        wait_until("its edit arrives", lambda: received.exists() and received.read_text() == "edited", 60)
        if service.manifest()[stored_name(name, NEXT_HEAD)] != sha256_of(sent):
            raise Failure("the edit is not stored under the new head")


def saves(bench: Bench) -> Table:
    rows = {}
    for name, binary in bench.contenders().items():
        with (
            bench.serve("go", bench.scaled(SMALL_WORKSPACE)) as service,
            measure.daemon(binary, service) as sender,
            measure.daemon(binary, service) as receiver,
        ):
            rows[name] = measure.saves(sender, receiver, bench.scaled(SAVES))
    return Table(bench.title("A save from one mirror to another"), rows)


def idle(bench: Bench) -> Table:
    rows = {}
    for files in map(bench.scaled, (SMALL_WORKSPACE, 10 * REFERENCE_FILES)):
        with (
            bench.serve("go", files) as service,
            measure.daemon(bench.built.mount, service) as sender,
            measure.daemon(bench.built.mount, service) as receiver,
        ):
            share = measure.idle_share(sender, bench.scaled(IDLE_SECONDS))
            rows[f"{files:,} files"] = {"idle % of a core": share} | measure.saves(
                sender, receiver, bench.scaled(SAVES)
            )
    return Table(bench.title("An idle daemon, and then its saves"), rows)


def big_file(bench: Bench) -> Table:
    size = bench.scaled(BIG_FILE_BYTES)
    with bench.serve("go", 0, "--large-file", size) as service, temporary_mirror(service) as mirror:
        down = measure.once(bench.built.mount, mirror)
        measure.verify(mirror, service.manifest())
    costs = {
        "down": down,
        "up as JSON": _upload(bench, size, "--max-body", 2 * size + 4096),
        "up as plain bytes": _upload(bench, size, "--raw-uploads"),
    }
    rows = {name: {"s": it.seconds, "CPU s": it.cpu_seconds, "peak MiB": it.peak_mib} for name, it in costs.items()}
    return Table(bench.title(f"One binary file of {size / 1e6:g} MB"), rows)


def _upload(bench: Bench, size: int, *options: str | int) -> measure.Cost:
    with bench.serve("go", 0, *options) as service, temporary_mirror(service) as mirror:
        file = mirror.directory / "large.bin"
        file.write_bytes(random.Random(1).randbytes(size))
        cost = measure.once(bench.built.mount, mirror)
        if service.manifest() != {file.name: sha256_of(file)}:
            raise mirror.failure("the service did not get the file")
        return cost


def crowd(bench: Bench) -> Table:
    files = bench.scaled(REFERENCE_FILES)
    with bench.serve("hosted", files) as service, ExitStack() as stack:
        mirrors = [stack.enter_context(temporary_mirror(service)) for _ in range(CROWD)]
        with ThreadPoolExecutor(CROWD) as pool:
            times = [cost.seconds for cost in pool.map(partial(measure.once, bench.built.mount), mirrors)]
        requests, manifest = service.statistic("requests"), service.manifest()
        for mirror in mirrors:
            measure.verify(mirror, manifest)
    row: Figures = {"first s": min(times), "median s": statistics.median(times), "last s": max(times)}
    return Table(
        bench.title(f"{CROWD} mounts at once on {files:,} files, profile hosted"), {OURS: row | {"requests": requests}}
    )


def long_run(bench: Bench) -> Table:
    seconds = bench.scaled(SOAK_SECONDS)
    other, options = ("FUSE", ["--mode", "fuse"]) if soak.can_mount() else ("plain, for want of FUSE", [])
    with (
        bench.serve("go", SMALL_WORKSPACE) as service,
        measure.daemon(bench.built.mount, service) as first,
        measure.daemon(bench.built.mount, service, *options) as second,
    ):
        rows = soak.run({"plain": first, other: second}, seconds)
    return Table(bench.title(f"Two daemons under a light load for {seconds:,} s"), rows)


@dataclass(frozen=True)
class Case:
    summary: str
    run: Callable[[Bench], Table]


def _ready(summary: str, profile: str, files: int, mean_bytes: int = REFERENCE_BYTES, flat: bool = False) -> Case:
    return Case(summary, partial(ready, profile=profile, files=files, mean_bytes=mean_bytes, flat=flat))


CASES = {
    "reference": Case(
        f"5,685 files beside the floor and upstream, at {MBIT} Mbit/s unless told; draws the chart",
        lambda bench: ready(replace(bench, mbit=bench.mbit or MBIT), "go", REFERENCE_FILES, race=True),
    ),
    "saves": Case("a save from one mirror to another, beside upstream", saves),
    "go": _ready("5,685 files on the Go profile", "go", REFERENCE_FILES),
    "hosted": _ready("5,685 files on the hosted profile", "hosted", REFERENCE_FILES),
    "bulk-only": _ready("5,685 files with no export route", "bulk-only", REFERENCE_FILES),
    "clone": Case("a real source tree as a cloned repository, beside the same under plain names", clone),
    "large": _ready("56,850 files", "go", 10 * REFERENCE_FILES),
    "large-hosted": _ready("56,850 files, too many for one hosted export", "hosted", 10 * REFERENCE_FILES),
    "many": _ready("500,000 files of 1 KB", "go", 500_000, 1000),
    "flat": _ready("50,000 files of 1 KB in one directory", "go", 50_000, 1000, flat=True),
    "big-file": Case("one 60 MB file, down and up", big_file),
    "idle": Case("an idle daemon on 56,850 files, and its saves beside those on 100", idle),
    "crowd": Case("30 mounts starting at once on one hosted workspace", crowd),
    "soak": Case("memory and descriptors of two daemons over 20 minutes of changes", long_run),
}
