"""fsx, git and a compiler at work in a mount whose daemon is killed or replaced at random moments."""

import json
import os
import random
import subprocess
import time
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from mounted.mount import MOUNT_SECONDS, ask, mounted, run
from support import binaries
from support.mirror import Mirror, sha256_of, temporary_mirror
from support.process import running, wait_until
from support.service import fixture

FILES = 40
# Most daemons get well into their work, and some die as they start.
LONGEST_LIFE_SECONDS = 0.6
# A call may need the engine, and a machine under load can be slow to start the next.
COMMON = ["--mode=fuse", "--timeout=2m", "--max-delete=100%"]
SMALL_CACHE = ["--lazy=**", "--cache-max-size=256K"]
# It ends after the round in which the file $1 appears. Any call that fails ends it at once.
WORK = """
set -eu
cd "$0"
git() { command git -c user.name=agent -c user.email=agent@example.com -c gc.auto=0 "$@"; }
git init --quiet .
printf '%s\\n' .relay 'fsx*' > .git/info/exclude
git add --all
git commit --quiet --message start
round=0
until [ -e "$1" ]; do
    round=$((round + 1))
    mkdir "new$round"
    echo "int f(void) { return $round; }" > "new$round/f.c"
    cc -c "new$round/f.c" -o "new$round/f.o"
    echo "$round" >> log
    if [ "$round" -gt 2 ]; then git rm --quiet -r "old$((round - 2))"; fi
    git add --all
    git mv "new$round" "old$round"
    git commit --quiet --message "$round"
    git checkout --quiet HEAD~1
    git checkout --quiet -
    git ls-files -z | xargs -0 cat > /dev/null
    git status --porcelain | diff /dev/null -
done
git fsck --no-dangling
echo "$round"
"""


def _writer(mirror: Mirror) -> int | None:
    with suppress(FileNotFoundError):
        return int(json.loads(mirror.state_file.read_text())["writer"]["pid"])
    return None


def _has_started(mirror: Mirror, daemon: subprocess.Popen[bytes]) -> bool:
    if daemon.poll() is not None:
        raise mirror.failure("a daemon ended as it started")
    return _writer(mirror) == daemon.pid


def _on_disk(mirror: Mirror) -> dict[str, str]:
    hashes = {}
    for folder, folders, names in os.walk(mirror.directory):
        folders[:] = set(folders) - {".git", ".relay"}
        for path in (Path(folder, name) for name in names):
            hashes[str(path.relative_to(mirror.directory))] = sha256_of(path)
    return hashes


def _succeed(mirror: Mirror, command: list[str | Path], daemons: ExitStack, count: int, seed: int) -> None:
    chance, last = random.Random(seed), daemons.enter_context(mirror.start([*command, "--replace"]))
    for _ in range(count):
        wait_until("a daemon has started", partial(_has_started, mirror, last), MOUNT_SECONDS)
        time.sleep(chance.uniform(0, LONGEST_LIFE_SECONDS))
        if is_killed := chance.random() < 0.5:
            last.kill()
            last.wait()
            time.sleep(chance.uniform(0, LONGEST_LIFE_SECONDS) / 4)
        former, last = last, daemons.enter_context(mirror.start([*command, *([] if is_killed else ["--replace"])]))
        if former.wait(MOUNT_SECONDS) != 0 and not is_killed:
            raise mirror.failure("a daemon that was replaced did not exit with 0")
    wait_until("a daemon has started", partial(_has_started, mirror, last), MOUNT_SECONDS)


def under_succession(
    fsx: list[str | Path], built: binaries.Binaries, count: int, seed: int, *, has_small_cache: bool
) -> str:
    """`fsx` is its command but for the file. The daemon changes `count` times."""
    options = [*COMMON, *(SMALL_CACHE if has_small_cache else [])]
    with (
        fixture(built.fixture, "--files", FILES, "--flat") as service,
        temporary_mirror(service) as mirror,
        mounted(mirror, built.mount, *options),
        ExitStack() as stack,
    ):
        ask(mirror, built.mount, "ready", "--wait")
        enough = mirror.home / "enough"
        commands: list[list[str | Path]] = [
            ["sh", "-c", WORK, mirror.directory, enough],
            [*fsx, "-P", mirror.home, mirror.directory / "fsx.bin"],
        ]
        tools = [stack.enter_context(running(command, stdout=subprocess.PIPE)) for command in commands]
        _succeed(mirror, [built.mount, *options], stack, count, seed)
        enough.touch()
        outputs = [tool.communicate()[0].decode(errors="replace") for tool in tools]
        if any(tool.returncode != 0 for tool in tools):
            raise mirror.failure(f"a call failed while daemons changed:\n{''.join(outputs)[-2000:]}")
        ask(mirror, built.mount, "flush")
        if different := set(_on_disk(mirror).items()) ^ set(service.manifest().items()):
            raise mirror.failure(f"the service and the mount differ in {sorted(dict(different))[:10]}")
        if status := run("git", "-C", mirror.directory, "status", "--porcelain"):
            raise mirror.failure(f"sync has changed what git committed:\n{status}")
    cache = " with a small cache" if has_small_cache else ""
    return f"fsx and {int(outputs[0]):,} rounds of git and cc{cache} are clean through {count} changes of daemon"
