"""The rule by which scripts/fuse-suites passes a mount."""

import unittest

from mounted.suites import documented_exceptions, judge
from support.process import Failure

CASES = {f"group::case{number}" for number in range(100)}


class Judging(unittest.TestCase):
    def test_a_lost_case_needs_a_documented_reason(self) -> None:
        page = "| `group::case1` | The kernel cannot. |\n| `group::case2` |  |\n"
        self.assertIn("99 of the 100", judge(CASES, CASES - {"group::case1"}, documented_exceptions(page)))
        with self.assertRaisesRegex(Failure, "group::case2"):
            judge(CASES, CASES - {"group::case2"}, documented_exceptions(page))

    def test_reasons_excuse_no_more_than_one_case_in_a_hundred(self) -> None:
        lost = {"group::case1", "group::case2"}
        with self.assertRaisesRegex(Failure, "more than 1%"):
            judge(CASES, CASES - lost, lost)

    def test_a_run_of_nothing_is_no_pass(self) -> None:
        with self.assertRaises(Failure):
            judge(set(), set(), set())
