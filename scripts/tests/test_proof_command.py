"""The proof's command line fails closed too."""

import os
import subprocess
import sys
import unittest

from proof.verdict import Outcome
from support.binaries import REPOSITORY
from support.mirror import scratch

SCRIPT = str(REPOSITORY / "scripts/prove-readiness")


class ProofCommandTest(unittest.TestCase):
    def test_a_service_that_is_half_named_is_never_replaced_by_the_fixture(self) -> None:
        for arguments in (["--base-url", "", "--workspace", "ws"], ["--workspace", "ws"], ["--remote-path", "/repo"]):
            with self.subTest(arguments), scratch() as empty:
                command = [sys.executable, SCRIPT, "--bin-dir", empty, "--out", empty]
                environment = os.environ | {"RELAYFILE_TOKEN": "token"}
                done = subprocess.run([*command, *arguments], env=environment, capture_output=True, text=True)
                self.assertEqual(done.returncode, Outcome.UNKNOWN)
                self.assertIn("needs --base-url", done.stderr)
