"""Runs one arm of the proof in an empty directory, and saves what it leaves."""

import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from proof.verdict import Arm
from proof.witness import witnessing
from support.mirror import Mirror, sha256_of, temporary_mirror
from support.process import running
from support.service import Service

# What both arms are given, before the service's address and their own directories. The witness relays only HTTP.
ARGUMENTS = ("--once", "--websocket=false")
# For `--version` and the guard, which have nothing to wait for.
BRIEF_SECONDS = 10


@dataclass(frozen=True)
class Conditions:
    """The same for both arms."""

    service: Service
    manifest: Mapping[str, str]
    budget: int
    timeout: float
    guard: Path


def run_arm(conditions: Conditions, binary: Path, handicap: tuple[str, ...], folder: Path) -> Arm:
    """`handicap` goes before the shared arguments. The state file and the logs are saved in `folder`."""
    folder.mkdir()
    version, digest = _version(binary), sha256_of(binary)
    command = (str(binary), *handicap, *ARGUMENTS)
    with witnessing(conditions.service) as witness, temporary_mirror(witness.service) as mirror:
        exit_code = _run(conditions, mirror, command)
        shutil.copyfile(mirror.log, folder / "mount.log")
        # The guard judges the saved copy, so the evidence is exactly what was judged.
        state = folder / "state.json"
        if mirror.state_file.is_file():
            shutil.copyfile(mirror.state_file, state)
        return Arm(
            command=(*command, *mirror.arguments),
            version=version,
            binary_sha256=digest,
            exit_code=exit_code,
            service_errors=tuple(witness.errors),
            state_sha256=sha256_of(state) if state.exists() else None,
            guard_sha256=sha256_of(conditions.guard),
            guard_exit_code=_ask_guard(conditions.guard, state, folder / "guard.log"),
            files=mirror.compare(conditions.manifest),
        )


def _run(conditions: Conditions, mirror: Mirror, command: tuple[str, ...]) -> int | None:
    with mirror.start(command, RELAYFILE_BOOTSTRAP_MAX_FILES_PER_CYCLE=str(conditions.budget)) as child:
        try:
            return child.wait(conditions.timeout)
        except subprocess.TimeoutExpired:
            return None


def _ask_guard(guard: Path, state: Path, log: Path) -> int:
    with log.open("wb") as output, running([sys.executable, "-I", guard, state], stdout=output, stderr=output) as child:
        return child.wait(BRIEF_SECONDS)


def _version(binary: Path) -> str:
    with running([binary, "--version"], stdout=subprocess.PIPE, env={}) as child:
        output, _ = child.communicate(timeout=BRIEF_SECONDS)
    return output.decode(errors="replace").strip() if child.returncode == 0 else "unknown"
