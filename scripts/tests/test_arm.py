"""An arm reports what a binary did, whatever that binary claims. Small scripts stand in for binaries."""

import hashlib
import sys
import threading
import unittest
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from proof import guard
from proof.arm import Conditions, run_arm
from proof.verdict import Arm
from support.mirror import Comparison, scratch
from support.service import Service

MANIFEST = {name: hashlib.sha256(b"right").hexdigest() for name in ("a", "b", "c", "d")}
READY_STATE = '{"bootstrap":null,"lastSuccessfulReconcileAt":"2026-01-01T00:00:00Z"}'

PRELUDE = """
import contextlib, os, pathlib, sys, time, urllib.request
if "--version" in sys.argv:
    print("9.9")
    sys.exit()
def option(name): return sys.argv[sys.argv.index(name) + 1]
def get(path):
    with contextlib.suppress(Exception):
        urllib.request.urlopen(option("--base-url") + path).read()
def state(text): pathlib.Path(".relay/state.json").write_text(text)
os.chdir(option("--local-dir"))
os.mkdir(".relay")
"""


class Obliging(BaseHTTPRequestHandler):
    """Answers `/503` with 503, `/cut` with half a reply and `/drop` with nothing."""

    def do_GET(self) -> None:
        name = self.path[1:].partition("?")[0]
        if name != "drop":
            self.send_response_only(200 if name == "cut" else int(name))
            self.send_header("Content-Length", "9" if name == "cut" else "2")
            self.end_headers()
            self.wfile.write(b"{}")


@contextmanager
def obliging_service() -> Iterator[Service]:
    with HTTPServer(("127.0.0.1", 0), Obliging) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield Service(f"http://127.0.0.1:{server.server_port}", "ws", "/", "token")
        finally:
            server.shutdown()


def observe(behaviour: str, timeout: float = 30) -> Arm:
    with scratch() as folder, obliging_service() as service:
        binary = Path(folder, "binary")
        binary.write_text(f"#!{sys.executable}{PRELUDE}{behaviour}")
        binary.chmod(0o755)
        return run_arm(Conditions(service, MANIFEST, 1, timeout, Path(guard.__file__)), binary, (), Path(folder, "out"))


class ArmTest(unittest.TestCase):
    def test_files_are_hashed_whatever_the_state_says(self) -> None:
        arm = observe(
            f"state('{READY_STATE}')\n"
            "pathlib.Path('a').write_text('right'); pathlib.Path('b').write_text('wrong'); os.symlink('a', 'c')"
        )
        self.assertEqual((arm.version, arm.exit_code, arm.guard_exit_code), ("9.9", 0, 0))
        self.assertEqual(arm.state_sha256, hashlib.sha256(READY_STATE.encode()).hexdigest())
        self.assertEqual(arm.files, Comparison(matching=1, missing=1, wrong=2))

    def test_the_guard_refuses_anything_but_a_finished_reconcile(self) -> None:
        for text in (READY_STATE.replace("null", "{}"), READY_STATE[:-1], '{"lastSuccessfulReconcileAt":" "}', "[]"):
            with self.subTest(text):
                self.assertEqual(observe(f"state('{text}')").guard_exit_code, 75)

    def test_a_binary_that_hangs_has_no_exit_code(self) -> None:
        arm = observe("time.sleep(60)", timeout=0.2)
        self.assertEqual((arm.exit_code, arm.state_sha256), (None, None))

    def test_errors_are_seen_though_the_binary_hides_them(self) -> None:
        arm = observe("for path in '/200', '/404', '/501', '/401?token=secret', '/503', '/cut', '/drop': get(path)")
        self.assertEqual([error.split()[-1] for error in arm.service_errors], ["/401", "/503", "/cut", "/drop"])
