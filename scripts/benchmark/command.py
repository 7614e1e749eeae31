"""The command line of scripts/bench."""

import argparse
import json
import shutil
from dataclasses import asdict
from pathlib import Path

from benchmark import chart, commands, lazy, targets
from benchmark.cases import CASES, OURS, REFERENCE_FILES, Bench
from support import binaries
from support.process import Failure, running

RESULTS_VERSION = 1
COMMANDS, FUSE, TARGETS, LAZY = "commands", "fuse", "targets", "lazy"
FUSE_READ_MEGABYTES = 200
SUMMARIES = {name: case.summary for name, case in CASES.items()} | {
    COMMANDS: "every command in both modes, on 2,000 and 20,000 files, beside the obvious tool",
    FUSE: "the figures of scripts/bench-fuse",
    TARGETS: "the table of targets in docs/performance.md",
    LAZY: "the table of targets in docs/lazy.md; beside rclone, if that is installed",
}
DEFAULT_CASES = ["reference", "saves", FUSE]
README_CHART = binaries.REPOSITORY / "docs/ready.svg"


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description="Measures relayfile-mount against the fixture service.\n"
        "Mirrors go in TMPDIR, and stay there if RELAYFILE_KEEP_SCRATCH is set.",
        epilog="cases:\n" + "\n".join(f"  {name:14}{summary}" for name, summary in SUMMARIES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"or `all` (default: {' '.join(DEFAULT_CASES)})")
    parser.add_argument("--runs", type=int, default=3, help="bootstraps to take a median of (default: %(default)s)")
    parser.add_argument("--rtt", type=int, default=40, help="round trip in ms (default: %(default)s)")
    parser.add_argument("--mbit", type=int, help="bandwidth each way (default: no limit)")
    parser.add_argument(
        "--part",
        action="append",
        choices=[*targets.PARTS, *lazy.PARTS, *commands.PARTS, *commands.MODES],
        help="measure only this part of `targets`, `lazy` or `commands`; for the last, also a mode",
    )
    parser.add_argument("--scale", type=float, default=1, help="multiplies each case's size; try 0.02 for a quick look")
    parser.add_argument("--no-upstream", action="store_true", help=f"do not fetch or run {binaries.UPSTREAM_PACKAGE}")
    parser.add_argument(
        "--chart", type=Path, help="where to draw (default: docs/ready.svg, for a full comparison only)"
    )
    parser.add_argument(
        "--source",
        type=Path,
        help="the tree for `clone`, `commands` and `targets` (default: the sources of four dependencies)",
    )
    parser.add_argument("--json", type=Path, help="also save the tables in this file")
    binaries.add_option(parser)
    options = parser.parse_args()
    options.cases = list(SUMMARIES) if options.cases == ["all"] else options.cases or DEFAULT_CASES
    if unknown := [name for name in options.cases if name not in SUMMARIES]:
        parser.error(f"no case is called {unknown[0]}; choose from {', '.join(SUMMARIES)}")
    if options.runs < 1 or options.scale <= 0:
        parser.error("--runs and --scale must be above 0")
    if options.scale == 1 and not options.no_upstream and options.mbit is None:
        options.chart = options.chart or README_CHART
    return options


def _fuse(bench: Bench) -> None:
    options = {
        "--bin-dir": bench.built.mount.parent,
        "--runs": bench.runs,
        "--rtt": bench.round_trip_ms,
        "--files": bench.scaled(REFERENCE_FILES),
        "--megabytes": bench.scaled(FUSE_READ_MEGABYTES),
    }
    arguments = [f"{name}={value}" for name, value in options.items()]
    with running([binaries.REPOSITORY / "scripts/bench-fuse", *arguments]) as child:
        if child.wait() != 0:
            raise Failure(f"scripts/bench-fuse exited with {child.returncode}")


def main() -> int:
    options = _parse()
    if missing := [tool for tool in ("time", "curl", "tar", "git") if not shutil.which(tool)]:
        raise Failure(f"install these packages first: {' '.join(missing)}")
    built = binaries.ours(options.bin_dir)
    bench = Bench(
        built, not options.no_upstream, options.rtt, options.mbit, options.runs, options.scale, options.source
    )
    tables = {}
    for name in options.cases:
        if name == FUSE:
            _fuse(bench)
            continue
        if name == TARGETS:
            targets.run(bench, [it for it in targets.PARTS if it in (options.part or [it])])
            continue
        if name == LAZY:
            lazy.measure_all(bench, [it for it in lazy.PARTS if it in (options.part or [it])])
            continue
        table = commands.measure_all(bench, options.part or []) if name == COMMANDS else CASES[name].run(bench)
        print(table.markdown(), end="\n\n", flush=True)
        if name == "reference" and options.chart:
            options.chart.write_text(chart.draw(table, highlight=OURS))
        tables[name] = asdict(table)
        if options.json:
            options.json.write_text(json.dumps({"schema_version": RESULTS_VERSION, "cases": tables}, indent=2) + "\n")
    return 0
