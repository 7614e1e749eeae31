"""What a mirror's history costs: beside a mirror that keeps no versions, and as its record grows."""

import hashlib
import json
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from datetime import datetime, timedelta, timezone
from functools import partial
from pathlib import Path

from benchmark import measure, soak
from benchmark.measure import Figures
from support.mirror import Mirror, temporary_mirror
from support.process import running
from support.service import Service

OFF = ("--history-max-size", "0")
# So many lines fill one file of the record.
LINES_A_FILE = 700
# The record names so many files, and the history has the last version of each.
PATHS = 5000


def _compared(turns: int, with_it: Callable[[], float], without: Callable[[], float]) -> Figures:
    """The medians of two measurements that take turns, each going first as often as the other."""
    times: dict[Callable[[], float], list[float]] = {with_it: [], without: []}
    for turn in range(turns):
        for take in (with_it, without)[:: 1 if turn % 2 else -1]:
            times[take].append(take())
    one, other = (1000 * statistics.median(times[take]) for take in (with_it, without))
    return {"ms": one, "ms without": other, "ratio": one / other}


def _timed(binary: Path, mirror: Mirror, *arguments: str) -> float:
    began = time.perf_counter()
    with mirror.start([binary, *arguments]) as child:
        if child.wait() != 0:
            raise mirror.failure(f"{arguments[0]} exited with {child.returncode}")
        return time.perf_counter() - began


def _cold_start(binary: Path, service: Service, manifest: Mapping[str, str], *options: str) -> float:
    with temporary_mirror(service) as mirror:
        os.sync()
        seconds = _timed(binary, mirror, "--once", *options)
        measure.verify(mirror, manifest)
        return seconds


def ready(binary: Path, service: Service, turns: int) -> Figures:
    start = partial(_cold_start, binary, service, service.manifest())
    return _compared(turns, start, partial(start, *OFF))


def saves(binary: Path, serve: Callable[[], AbstractContextManager[Service]], turns: int) -> Figures:
    with ExitStack() as stack:

        def pair(*options: str) -> Callable[[], float]:
            service = stack.enter_context(serve())
            ends = [stack.enter_context(measure.daemon(binary, service, *options)) for _ in range(2)]
            return partial(measure.save, ends[0].mirror.directory, ends[1].mirror.directory)

        return _compared(turns, pair(), pair(*OFF))


def follow(binary: Path, service: Service, turns: int) -> dict[str, Figures]:
    """From when the daemon has put a peer's file in place, which is the record's time, until its line is read."""
    rows = {}
    for mode in ("poll", "fuse") if soak.can_mount() else ("poll",):
        with measure.daemon(binary, service, "--mode", mode) as daemon:
            mirror, delays = daemon.mirror, []
            command: list[str | Path] = [binary, "log", "--follow", "--after=0", "--json"]
            with running(
                [*command, "--local-dir", mirror.directory], stdout=subprocess.PIPE, env=mirror.environment
            ) as reader:
                assert reader.stdout is not None
                with ThreadPoolExecutor(1) as peer:
                    for turn in range(turns + 1):
                        time.sleep(measure.SAVE_PAUSE_SECONDS)
                        written = peer.submit(service.write, "followed.md", f"{mode} {turn}\n")
                        line, now = reader.stdout.readline(), datetime.now(timezone.utc)
                        written.result()
                        delays.append(1000 * (now - _time_of(json.loads(line)["time"])).total_seconds())
        # The first includes the reader's start.
        del delays[0]
        p95 = statistics.quantiles(delays, n=20, method="inclusive")[-1]
        rows[f"log --follow, {'FUSE' if mode == 'fuse' else 'plain'}"] = {
            "ms": statistics.median(delays),
            "p95 ms": p95,
        }
    return rows


def _time_of(text: str) -> datetime:
    whole, _, fraction = text.removesuffix("Z").partition(".")
    return datetime.fromisoformat(f"{whole}+00:00") + timedelta(seconds=float(f"0.{fraction}0"))


def _age(mirror: Mirror, records: int) -> None:
    """Gives a new mirror the history of a busy day, in the formats that its next start takes in."""
    (first,) = mirror.home.glob("state/**/changes-v1-*")
    versions = first.with_name("history-v1")
    versions.mkdir(exist_ok=True)
    began, step = datetime.now(timezone.utc) - timedelta(hours=25), timedelta(hours=24) / records
    for start in range(0, records, LINES_A_FILE):
        lines: list[object] = [{"after": start, "began": (began + start * step).isoformat()}]
        for seq in range(start + 1, min(start + LINES_A_FILE, records) + 1):
            path, at = f"busy/{seq % PATHS}.md", (began + seq * step).isoformat()
            digest = hashlib.sha256(str(seq).encode()).hexdigest()
            content = {"hash": digest, "kind": "file"}
            change = {"change": "deleted", "from": "remote", "revision": None, "hash": None}
            lines.append({"seq": seq, "time": at, "made": at, "path": path, "before": content, "change": change})
            if seq > records - PATHS:
                (versions / f"{digest}.{hashlib.sha256(path.encode()).hexdigest()[:32]}").write_text(str(seq))
        file = first.with_name(f"changes-v1-{start // LINES_A_FILE + 1:010}")
        file.write_text("".join(json.dumps(line) + "\n" for line in lines))


def long_record(binary: Path, service: Service, records: int, turns: int) -> dict[str, Figures]:
    """Beside a mirror whose record has only the last minute's change."""
    with temporary_mirror(service) as old, temporary_mirror(service) as new:
        for mirror in (old, new):
            _timed(binary, mirror, "--once")
        _age(old, records)
        service.write("recent.md", "A change of the last minute.\n")
        os.sync()
        rows = {}
        for name, arguments in (("a start", ("--once",)), ("log --since 1m", ("log", "--since", "1m"))):
            both = (partial(_timed, binary, mirror, *arguments) for mirror in (old, new))
            rows[f"{name}, {records:,} records"] = _compared(turns, *both)
        if "recent.md" not in old.log.read_text():
            raise old.failure("the query did not find the change")
        return rows
