import unittest
from dataclasses import replace
from pathlib import Path

from proof import guard
from proof.verdict import PINNED_GUARD_SHA256, Arm, Evidence, Outcome, judge
from support.mirror import Comparison, sha256_of

CANDIDATE = Arm(
    command=("relayfile-mount", "--once"),
    version="1.0",
    binary_sha256="b" * 64,
    exit_code=0,
    service_errors=(),
    state_sha256="5" * 64,
    guard_sha256=PINNED_GUARD_SHA256,
    guard_exit_code=0,
    files=Comparison(matching=30, missing=0, wrong=0),
)
CONTROL = replace(CANDIDATE, exit_code=75, guard_exit_code=75, files=Comparison(10, 20, 0))
SOUND = Evidence(budget=10, workspace_files=30, workspace_changed=False, control=CONTROL, candidate=CANDIDATE)


class VerdictTest(unittest.TestCase):
    def expect(self, evidence: Evidence, outcome: Outcome, reason: str) -> None:
        verdict = judge(evidence)
        self.assertEqual(verdict.outcome, outcome)
        self.assertIn(reason, " ".join(verdict.reasons))

    def test_a_short_control_and_a_complete_candidate_hold(self) -> None:
        self.expect(SOUND, Outcome.HELD, "all 30 files")

    def test_a_control_may_exit_0_so_long_as_the_guard_refuses(self) -> None:
        self.expect(replace(SOUND, control=replace(CONTROL, exit_code=0)), Outcome.HELD, "all 30 files")

    def test_a_candidate_that_falls_short_is_refuted(self) -> None:
        for reason, candidate in {
            "guard at 75": replace(CANDIDATE, guard_exit_code=75),
            "exited with 1": replace(CANDIDATE, exit_code=1),
            "1 are missing": replace(CANDIDATE, files=Comparison(29, 1, 0)),
            "1 have the wrong hash": replace(CANDIDATE, files=Comparison(29, 0, 1)),
            "mirrored 0 of 30": replace(CANDIDATE, files=Comparison(0, 30, 0)),
        }.items():
            with self.subTest(reason):
                self.expect(replace(SOUND, candidate=candidate), Outcome.REFUTED, reason)

    def test_a_flaw_in_either_arm_is_unknown(self) -> None:
        for name, arm in (("control", CONTROL), ("candidate", CANDIDATE)):
            for reason, flawed in {
                "timed out": replace(arm, exit_code=None),
                "left no state file": replace(arm, state_sha256=None),
                "met 1 service errors, first HTTP 503": replace(arm, service_errors=("HTTP 503",)),
                "was judged by a guard other than the pinned one": replace(arm, guard_sha256="0" * 64),
                "made the guard exit with 1": replace(arm, guard_exit_code=1),
            }.items():
                with self.subTest(f"{name} {reason}"):
                    evidence = replace(SOUND, control=flawed) if arm is CONTROL else replace(SOUND, candidate=flawed)
                    self.expect(evidence, Outcome.UNKNOWN, f"the {name} {reason}")

    def test_a_flaw_in_the_experiment_is_unknown(self) -> None:
        for reason, evidence in {
            "control passed": replace(SOUND, control=CANDIDATE),
            "control mirrored nothing": replace(SOUND, control=replace(CONTROL, files=Comparison(0, 30, 0))),
            "fit one cycle": replace(SOUND, budget=30),
            "workspace changed": replace(SOUND, workspace_changed=True),
        }.items():
            with self.subTest(reason):
                self.expect(evidence, Outcome.UNKNOWN, reason)

    def test_an_empty_workspace_is_never_a_pass(self) -> None:
        candidate = replace(CANDIDATE, files=Comparison(0, 0, 0))
        self.expect(replace(SOUND, workspace_files=0, candidate=candidate), Outcome.UNKNOWN, "fit one cycle")

    def test_a_candidate_is_not_blamed_for_the_services_failure(self) -> None:
        candidate = replace(CONTROL, service_errors=("HTTP 401",))
        self.expect(replace(SOUND, candidate=candidate), Outcome.UNKNOWN, "HTTP 401")

    def test_the_pin_is_that_of_the_guard(self) -> None:
        self.assertEqual(sha256_of(Path(guard.__file__)), PINNED_GUARD_SHA256)
