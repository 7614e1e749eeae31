"""Every command through the binary, in both modes and at two sizes, beside the tool that one would otherwise use.

Work is timed in CPU as well, that of the command and of its daemon together, since a round trip hides much of it.
"""

import itertools
import os
import resource
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from benchmark import measure, soak
from benchmark.cases import CLONE_CRATES, Bench
from benchmark.measure import Daemon, Figures
from benchmark.table import Table
from mounted.mount import COMMAND_SECONDS
from support import binaries
from support.mirror import Mirror, scratch, temporary_mirror
from support.process import Failure, exit_code, running
from support.service import Service, fixture

SIZES = (2_000, 20_000)
MODES = {"plain": "poll", "fuse": "fuse"}
LARGEST_FILE = 32 << 10
WRITE_BATCH, WRITERS = 25, 8
GIT = ("git", "-c", "user.name=bench", "-c", "user.email=bench@example.com", "-c", "gc.auto=0", "--no-pager")

Command = Sequence[str | Path]


def _plant(source: Path, files: int, top: Path) -> list[str]:
    """Fills `top/src` with the source's text files, over and over. A first line makes each unlike all others."""
    found = (it for it in sorted(source.rglob("*")) if it.is_file() and it.stat().st_size <= LARGEST_FILE)
    texts = [(it.relative_to(source), it.read_bytes()) for it in found if it.suffix in (".rs", ".c", ".h", ".md")]
    if not texts:
        raise Failure(f"{source} has no source files")
    names = []
    for number, (name, text) in zip(range(files), itertools.cycle(texts)):
        names.append(f"src/{number // len(texts)}/{name}")
        (top / names[-1]).parent.mkdir(parents=True, exist_ok=True)
        (top / names[-1]).write_bytes(b"// %d\n" % number + text)
    return names


def _edit(top: Path, names: Sequence[str], text: str) -> None:
    for name in names:
        with (top / name).open("a") as file:
            file.write(f"// {text}\n")


def _cpu_of_children() -> float:
    """Of those that have ended."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


@dataclass
class Trial:
    """One mode at one size. `tree` has what the service begins with, and `repository` the same under git."""

    bench: Bench
    service: Service
    mode: str
    tree: Path
    repository: Path
    names: list[str]
    rows: dict[str, Figures] = field(default_factory=dict)
    daemons: list[Daemon] = field(default_factory=list)

    @property
    def tenth(self) -> list[str]:
        return self.names[::10]

    def cpu_seconds(self) -> float:
        return _cpu_of_children() + sum(daemon.cpu_seconds() for daemon in self.daemons)

    @contextmanager
    def timing(self, name: str, *tool: str | Path) -> Iterator[None]:
        os.sync()
        began, before = time.perf_counter(), self.cpu_seconds()
        yield
        row = self.rows[name] = {"s": time.perf_counter() - began, "CPU s": self.cpu_seconds() - before}
        if tool:
            before = _cpu_of_children()
            _execute(tool)
            row["x the tool"] = row["CPU s"] / (_cpu_of_children() - before)

    def ask(self, *command: str | Path) -> None:
        """Runs a command on the newest mirror."""
        mirror = self.daemons[-1].mirror
        place = mirror.arguments if command[0] == "run" else ["--local-dir", str(mirror.directory)]
        _execute([self.bench.built.mount, command[0], *place, *command[1:]], mirror)

    def time(self, name: str, *command: str | Path, beside: Command = ()) -> None:
        with self.timing(name, *beside):
            self.ask(*command)

    @contextmanager
    def mirror(self, *options: str, row: str = "", beside: Command = ()) -> Iterator[Path]:
        """A daemon's directory, once it is ready. That time is a `row`, if it has a name."""
        with temporary_mirror(self.service) as mirror, ExitStack() as stack:
            with self.timing(row, *beside) if row else nullcontext():
                child = stack.enter_context(mirror.start([self.bench.built.mount, "--mode", self.mode, *options]))
                self.daemons.append(Daemon(mirror, child.pid))
                stack.callback(self.daemons.pop)
                self.ask("ready", "--wait", "--current", f"--timeout={COMMAND_SECONDS}s")
            yield mirror.directory

    def copy(self) -> Command:
        return ("cp", "-r", self.tree, self.tree.with_name(f"copy-{time.monotonic_ns()}"))

    def git(self, *arguments: str) -> Command:
        return (*GIT, "-C", self.repository, *arguments)

    def write_as_peer(self, names: Sequence[str], text: str) -> None:
        def write(start: int) -> None:
            batch = names[start : start + WRITE_BATCH]
            self.service.write_all({it: text + (self.tree / it).read_text(errors="replace") for it in batch})

        with ThreadPoolExecutor(WRITERS) as pool:
            list(pool.map(write, range(0, len(names), WRITE_BATCH)))


def _execute(command: Command, mirror: Mirror | None = None) -> None:
    """Its output goes nowhere, so that no reader's work is counted."""
    if mirror is None:
        with running(command, stdout=subprocess.DEVNULL) as child:
            if exit_code(child, COMMAND_SECONDS) != 0:
                raise Failure(f"{command[0]} exited with {child.returncode}")
        return
    with (
        mirror.log.open("ab") as log,
        running(command, stdout=subprocess.DEVNULL, stderr=log, env=mirror.environment) as child,
    ):
        if exit_code(child, COMMAND_SECONDS) != 0:
            raise mirror.failure(f"{command[1]} exited with {child.returncode}")


def _looking(trial: Trial) -> None:
    with trial.mirror(row="a fresh mirror; `cp -r`", beside=trial.copy()):
        measure.verify(trial.daemons[-1].mirror, trial.service.manifest())
        trial.time("`status`", "status")
        trial.time("`ready --current`", "ready", "--current")
        trial.time("`flush`, with nothing to send; `git status`", "flush", beside=trial.git("status"))
        trial.time("`run -- true`", "run", "--", "true")
        trial.time("`wait`; `find`", "wait", trial.names[-1], beside=("find", trial.tree, "-name", "none"))
        hashing = ("find", trial.tree, "-type", "f", "-exec", "sha256sum", "{}", "+")
        trial.time("`verify`; `sha256sum`", "verify", beside=hashing)
        trial.time("`doctor`", "doctor")
    if trial.mode == MODES["fuse"]:
        with trial.mirror("--lazy", "**") as top, trial.timing("a lazy `ls -lR`; the same", "ls", "-lR", trial.tree):
            _execute(("ls", "-lR", top))


def _syncing(trial: Trial) -> None:
    with trial.mirror("--ignore", "*.out") as top:
        archive = ("tar", "-czf", trial.tree.with_name("tree.tgz"), "-C", trial.tree, ".")
        trial.time("a first `mark`; `tar cz`", "mark", "first", beside=archive)
        for directory in (top, trial.repository):
            _edit(directory, trial.names[:10], "ten")
        trial.time("`mark` after ten edits; `git commit -a`", "mark", "ten", beside=trial.git("commit", "-am", "ten"))
        with trial.timing("editing a tenth, and `flush`"):
            _edit(top, trial.tenth, "a tenth")
            trial.ask("flush")
        trial.time("`restore --to` the mark", "restore", top, "--to", "ten")
        trial.ask("flush")
        with trial.timing("a peer edits all; `cp -r`", *trial.copy()):
            trial.write_as_peer(trial.names, "// a peer\n")
            trial.ask("ready", "--current")
        trial.time("`log` of all that", "log", "--after", "0")
        trial.time("`restore --list`", "restore", "--list", top)
        for directory in (top, trial.repository):
            _edit(directory, [f"{it}.out" for it in trial.tenth], "ignored")
        trial.time("`add` of a tenth more; `git add`", "add", top / "src", beside=trial.git("add", "src"))


def _reviewing(trial: Trial) -> None:
    with trial.mirror("--review") as top:
        for directory in (top, trial.repository):
            _edit(directory, trial.names, "all")
        trial.ask("ready", "--current")
        trial.time("`diff` of all; `git diff`", "diff", beside=trial.git("diff"))
        trial.time("`restore` of all those edits; `cp -r`", "restore", top, beside=trial.copy())
        (top / "src").rename(top / "moved")
        trial.ask("ready", "--current")
        trial.time("`restore` of all, moved; `cp -r`", "restore", top, beside=trial.copy())
        measure.verify(trial.daemons[-1].mirror, trial.service.manifest())
        for name in trial.tenth:
            (top / name).write_text("mine\n")
        trial.write_as_peer(trial.tenth, "// theirs\n")
        trial.ask("ready", "--current")
        trial.time("`resolve` of a tenth", "resolve", "--keep", "local", "--all")
        trial.time("`publish` of those", "publish")


def _branching(trial: Trial) -> None:
    with trial.mirror("--branch", "bench") as top, trial.timing("editing a tenth on a branch, and `flush`"):
        _edit(top, trial.tenth, "a branch")
        trial.ask("flush")
    with trial.mirror("--branch", "bench", row="a fresh mirror of that branch; `cp -r`", beside=trial.copy()):
        trial.time("`branches`", "branches")
        trial.time("`publish` of the branch", "publish")
        trial.time("`revert` of it", "revert", "bench")
        trial.time("`discard`", "discard", "bench")


PARTS: dict[str, Callable[[Trial], None]] = {
    "look": _looking,
    "sync": _syncing,
    "review": _reviewing,
    "branch": _branching,
}


def _measure(bench: Bench, source: Path, files: int, cases: Sequence[tuple[str, str]]) -> dict[str, Figures]:
    """Each case is a mode and a part, and has a service and a repository of its own."""
    rows: dict[str, Figures] = {}
    with scratch() as folder:
        tree = Path(folder, "tree")
        names = _plant(source, files, tree)
        for mode, part in cases:
            repository = shutil.copytree(tree, Path(folder, f"{mode}-{part}"))
            with fixture(bench.built.fixture, *bench.link("go"), "--from", tree) as service:
                trial = Trial(bench, service, MODES[mode], tree, repository, names)
                for step in (("init", "--quiet"), ("add", "."), ("commit", "-m", "all")):
                    _execute(trial.git(*step))
                PARTS[part](trial)
            rows |= {f"{mode}: {name}": row for name, row in trial.rows.items()}
    return rows


def measure_all(bench: Bench, asked: Sequence[str]) -> Table:
    """Of the modes and the parts, those that are `asked` for, or else all."""
    modes = [it for it in MODES if it in asked] or list(MODES if soak.can_mount() else ["plain"])
    cases = list(itertools.product(modes, [it for it in PARTS if it in asked] or PARTS))
    few, many = map(bench.scaled, SIZES)
    with scratch() as folder:
        source = bench.source or binaries.copy_sources(CLONE_CRATES, Path(folder))
        small, large = (_measure(bench, source, files, cases) for files in (few, many))
    rows = {name: row | {f"x {few:,} files": row["CPU s"] / small[name]["CPU s"]} for name, row in large.items()}
    return Table(bench.title(f"Commands on {many:,} files; ratios are of CPU"), rows)
