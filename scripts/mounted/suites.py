"""The command line of scripts/fuse-suites."""

import argparse
import grp
import json
import os
import pwd
import re
import subprocess
from pathlib import Path

from mounted.mount import ask, attempt, mounted, run
from mounted.succession import under_succession
from support import binaries
from support.mirror import Mirror, sha256_of, temporary_mirror
from support.process import Failure, running
from support.service import fixture

VERSIONS = {"pjdfstest": "0.2.2", "fsx": "0.3.2"}
EXCEPTIONS_PAGE = binaries.REPOSITORY / "docs/fuse.md"
MAX_EXCEPTION_SHARE = 0.01
FULL_OPERATIONS = 100_000
SHORT_OPERATIONS = 5_000
FULL_SUCCESSIONS = 200
SHORT_SUCCESSIONS = 10
EVICTED_FILES = 60
# Together they cover creating, opening, renaming and removing, with and without permission.
SHORT_GROUPS = ["::open::", "::rename::", "::unlink::", "::mkdir::", "::chmod::", "::truncate::"]

PJDFSTEST_SETTINGS = """
[features]
posix_fallocate = {{}}
rename_ctime = {{}}
utime_now = {{}}
utimensat = {{}}
[settings]
naptime = 0.02
[dummy_auth]
entries = {users}
"""
FSX_SETTINGS = """
[weights]
close_open = 1
invalidate = 1
posix_fallocate = 1
punch_hole = 1
sendfile = 1
posix_fadvise = 1
copy_file_range = 1
"""


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description="Runs pjdfstest on a plain directory and on a mount, and fsx, also amid evictions and while "
        "the daemon is killed and replaced. Needs root."
    )
    parser.add_argument("--short", action="store_true", help=f"part of pjdfstest, and {SHORT_OPERATIONS} of fsx")
    parser.add_argument("--seed", type=int, default=1, help="for fsx (default: %(default)s)")
    parser.add_argument(
        "--tools",
        type=Path,
        default=binaries.REPOSITORY / "target/fuse-suites",
        help="where the suites are, or are to be installed (default: target/fuse-suites)",
    )
    binaries.add_option(parser)
    return parser.parse_args()


def _installed(tools: Path, name: str) -> Path:
    program = tools.resolve() / "bin" / name
    if not program.exists():
        run("cargo", "install", "--quiet", "--debug", "--root", tools, "--version", VERSIONS[name], name)
    return program


def _two_users() -> list[list[str]]:
    """pjdfstest acts as two users with a group each. Any that exist will do."""
    groups = {group.gr_gid: group.gr_name for group in grp.getgrall() if group.gr_gid != 0}
    by_group = {user.pw_gid: user.pw_name for user in pwd.getpwall() if user.pw_uid != 0 and user.pw_gid in groups}
    if len(by_group) < 2:
        raise Failure("pjdfstest needs two users besides root, in different groups; add them with useradd")
    return [[user, groups[gid]] for gid, user in list(by_group.items())[:2]]


def _passes(program: Path, settings: Path, directory: Path, groups: list[str]) -> set[str]:
    _, output = attempt("env", "NO_COLOR=1", program, "-c", settings, "-p", directory, *groups)
    if "\nSummary:" not in output:
        raise Failure(f"pjdfstest did not finish in {directory}:\n{output[-2000:]}")
    return set(re.findall(r"^(\S+) +ok$", output, re.MULTILINE))


def documented_exceptions(page: str) -> set[str]:
    """The cases that head a table row with a reason beside them."""
    return set(re.findall(r"^\| `(\w+(?:::\w+)+)` +\| +[^|\s]", page, re.MULTILINE))


def judge(plain: set[str], mount: set[str], exceptions: set[str]) -> str:
    """The verdict, given what passed on each file system."""
    lost = plain - mount
    if not plain:
        raise Failure("pjdfstest passed nothing even on the plain directory")
    if unexplained := sorted(lost - exceptions):
        raise Failure(f"these pass on the plain directory and not on the mount: {' '.join(unexplained)}")
    if len(lost) > MAX_EXCEPTION_SHARE * len(plain):
        raise Failure(f"{len(lost)} exceptions in {len(plain)} cases are more than {MAX_EXCEPTION_SHARE:.0%}")
    verdict = f"pjdfstest: the mount passes {len(plain & mount)} of the {len(plain)} cases that the plain one passes"
    return verdict + "".join(f"\n  documented exception: {case}" for case in sorted(lost))


def _pjdfstest(program: Path, mirror: Mirror, groups: list[str]) -> str:
    settings = mirror.home / "pjdfstest.toml"
    settings.write_text(PJDFSTEST_SETTINGS.format(users=_two_users()))
    # As long a name as the mirror's, since some cases depend on the length of the path.
    plain = mirror.home / "plain".ljust(len(mirror.directory.name), "_")
    plain.mkdir()
    passes = (_passes(program, settings, directory, groups) for directory in (plain, mirror.directory))
    return judge(next(passes), next(passes), documented_exceptions(EXCEPTIONS_PAGE.read_text()))


def _fsx_command(program: Path, home: Path, operations: int, seed: int) -> list[str | Path]:
    settings = home / "fsx.toml"
    settings.write_text(FSX_SETTINGS)
    return [program, "-f", settings, "-N", str(operations), "-S", str(seed)]


def _fsx(program: Path, mirror: Mirror, binary: Path, operations: int, seed: int) -> str:
    file = mirror.directory / "fsx.bin"
    run(*_fsx_command(program, mirror.home, operations, seed), "-P", mirror.home, file)
    ask(mirror, binary, "flush")
    if mirror.service.manifest().get(file.name) != sha256_of(file):
        raise mirror.failure("after fsx and a flush, the service has other bytes than the mount")
    return f"fsx: {operations:,} operations with seed {seed} are clean, and the service has the same bytes"


def _fsx_amid_evictions(program: Path, built: binaries.Binaries, operations: int, seed: int) -> str:
    """Another process keeps reading a workspace that is several times the cache."""
    with (
        fixture(built.fixture, "--files", EVICTED_FILES, "--flat") as service,
        temporary_mirror(service) as mirror,
        mounted(mirror, built.mount, "--lazy=**", "--cache-max-size=256K"),
    ):
        loop = 'while find "$0" -name .relay -prune -o -type f ! -name "fsx*" -exec cat {} +; do :; done'
        with running(["sh", "-c", loop, mirror.directory], stdout=subprocess.DEVNULL) as reader:
            verdict = _fsx(program, mirror, built.mount, operations, seed)
            if reader.poll() is not None:
                raise mirror.failure("a read failed beside fsx")
        again = json.loads(mirror.state_file.read_text())["counters"]["filesDownloaded"] - EVICTED_FILES
        if again <= 0:
            raise mirror.failure("nothing was evicted beside fsx")
    return f"{verdict}, while {again:,} evicted files were fetched again"


def main() -> int:
    options = _parse()
    if os.geteuid() != 0:
        raise Failure("pjdfstest acts as several users; run this as root")
    pjdfstest, fsx = (_installed(options.tools, name) for name in VERSIONS)
    built = binaries.ours(options.bin_dir)
    groups, operations = (SHORT_GROUPS, SHORT_OPERATIONS) if options.short else ([], FULL_OPERATIONS)
    print(_fsx_amid_evictions(fsx, built, operations, options.seed), flush=True)
    with fixture(built.fixture, "--files", 20) as service, temporary_mirror(service) as mirror:
        mirror.home.chmod(0o755)
        with mounted(mirror, built.mount, "--allow-other"):
            ask(mirror, built.mount, "ready", "--wait")
            print(_fsx(fsx, mirror, built.mount, operations, options.seed), flush=True)
            print(_pjdfstest(pjdfstest, mirror, groups), flush=True)
        command = _fsx_command(fsx, mirror.home, operations, options.seed)
        count = SHORT_SUCCESSIONS if options.short else FULL_SUCCESSIONS
        for has_small_cache in (False, True):
            print(under_succession(command, built, count, options.seed, has_small_cache=has_small_cache), flush=True)
    return 0
