"""From evidence to verdict, as a pure function. It fails closed: any doubt about the experiment is `UNKNOWN`."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

from support.mirror import Comparison

PINNED_GUARD_SHA256 = "dcf67afb787ad6b388cfa7dc0cea9641c9bbb6a254996af7307e2217e545814a"
READY = 0
NOT_READY = 75


class Outcome(IntEnum):
    """Each value is the script's exit code."""

    HELD = 0
    REFUTED = 1
    UNKNOWN = 2


@dataclass(frozen=True)
class Arm:
    """What was seen of one binary's run."""

    command: tuple[str, ...]
    version: str
    binary_sha256: str
    # None after a timeout.
    exit_code: int | None
    # Network, auth and server errors, whether or not the binary recovered from them.
    service_errors: tuple[str, ...]
    # None without a state file.
    state_sha256: str | None
    guard_sha256: str
    guard_exit_code: int
    files: Comparison


@dataclass(frozen=True)
class Evidence:
    budget: int
    workspace_files: int
    workspace_changed: bool
    control: Arm
    candidate: Arm


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    reasons: tuple[str, ...]


def judge(evidence: Evidence) -> Verdict:
    if doubts := tuple(_doubts(evidence)):
        return Verdict(Outcome.UNKNOWN, doubts)
    if faults := tuple(_faults(evidence)):
        return Verdict(Outcome.REFUTED, faults)
    files = evidence.workspace_files
    return Verdict(Outcome.HELD, (f"the control left the guard at 75; the candidate reached 0 with all {files} files",))


def _doubts(evidence: Evidence) -> Iterator[str]:
    """Reasons why the experiment says nothing about the candidate."""
    if evidence.workspace_files <= evidence.budget:
        yield f"the workspace's {evidence.workspace_files} files fit one cycle's budget of {evidence.budget}"
    if evidence.workspace_changed:
        yield "the workspace changed during the proof"
    for name, arm in (("control", evidence.control), ("candidate", evidence.candidate)):
        yield from (f"the {name} {doubt}" for doubt in _doubts_about(arm))
    if evidence.control.guard_exit_code == READY:
        yield "the control passed the guard, so this set-up does not tell the two apart"
    elif evidence.control.files.matching == 0:
        yield "the control mirrored nothing, so it was not the budget that stopped it"


def _doubts_about(arm: Arm) -> Iterator[str]:
    if arm.guard_sha256 != PINNED_GUARD_SHA256:
        yield "was judged by a guard other than the pinned one"
    if arm.guard_exit_code not in (READY, NOT_READY):
        yield f"made the guard exit with {arm.guard_exit_code}"
    if arm.exit_code is None:
        yield "timed out"
    if arm.state_sha256 is None:
        yield "left no state file"
    if arm.service_errors:
        yield f"met {len(arm.service_errors)} service errors, first {arm.service_errors[0]}"


def _faults(evidence: Evidence) -> Iterator[str]:
    candidate, files = evidence.candidate, evidence.candidate.files
    if candidate.guard_exit_code != READY:
        yield f"the candidate left the guard at {candidate.guard_exit_code}"
    if candidate.exit_code != 0:
        yield f"the candidate exited with {candidate.exit_code}"
    if files.matching != evidence.workspace_files:
        yield (
            f"the candidate mirrored {files.matching} of {evidence.workspace_files} files: "
            f"{files.missing} are missing and {files.wrong} have the wrong hash"
        )
