"""Runs each example of the manual that calls the binary, and looks for the output that it shows."""

import os
import re
import shutil
import subprocess
import unittest
from pathlib import Path

from support import binaries
from support.mirror import scratch
from support.process import running
from support.service import fixture
from tests.manual_stages import FILES, FIXTURES, FUNCTIONS, STAGES, Stage

SECONDS_A_PAGE = 300
BLOCK = re.compile(r"^```(?:sh|console)\n(.*?)^```", re.MULTILINE | re.DOTALL)
CALL = re.compile(r"^(\$ )?relayfile-mount ", re.MULTILINE)
ABSOLUTE = re.compile(r" (/work|/workspace|/var/cache/relayfile)\b")
# However the script ends, its daemons are stopped, and so unmount.
START = "set -e; trap 'cd /; jobs -p | xargs -r kill 2> /dev/null || :; wait' EXIT; cd\n"


def examples(page: str) -> list[str]:
    return [block for block in BLOCK.findall((binaries.REPOSITORY / page).read_text()) if CALL.search(block)]


def as_pattern(line: str) -> str:
    """A word with a digit in it is a count, a time or an id, and stands for any word."""
    return " +".join(r"\S+" if re.search(r"\d", word) else re.escape(word) for word in line.split())


def split(example: str, stage: Stage) -> tuple[str, list[str]]:
    """The example's commands, and the lines that it shows them to print."""
    for old, new in stage.swaps.items():
        example = example.replace(old, new)
    example = ABSOLUTE.sub(r" ~\1", example)
    if not example.startswith("$ "):
        return example, []
    commands, shown = [], []
    for line in example.splitlines():
        if line.startswith("$ "):
            commands.append(line[2:])
        elif line != "...":
            shown.append(line)
            if line.startswith("error: "):
                commands[-1] = f"if {commands[-1]}; then false; fi"
    return "\n".join(commands), shown


class ManualTest(unittest.TestCase):
    built: binaries.Binaries

    @classmethod
    def setUpClass(cls) -> None:
        cls.built = binaries.unoptimised()

    def has(self, need: str) -> bool:
        if need == "fuse":
            doctor = subprocess.run([self.built.mount, "doctor"], capture_output=True, text=True, check=False)
            return "ok    fuse" in doctor.stdout
        return os.geteuid() == 0 if need == "root" else bool(shutil.which(need))

    def run_page(self, page: str, home: Path) -> None:
        script, expected = START + FUNCTIONS, []
        for example, stage in zip(examples(page), STAGES.get(page, []), strict=True):
            if isinstance(stage, str):
                continue
            if lacking := [need for need in stage.needs if not self.has(need)]:
                self.assertNotIn("CI", os.environ, f"an example needs {lacking}")
                print(f"SKIPPED an example of {page}: needs {lacking}")
                continue
            commands, shown = split(example, stage)
            script += f"{stage.before}\n{commands}\n{stage.after}\n"
            expected += shown
        for name, text in FILES.items():
            (home / "seed" / name).parent.mkdir(parents=True, exist_ok=True)
            (home / "seed" / name).write_text(text)
        (home / "bin").mkdir()
        (home / "bin/relayfile-mount").symlink_to(self.built.mount)
        (home / ".gitconfig").write_text("[user]\nname = agent\nemail = agent@example.com\n")
        with (
            fixture(self.built.fixture, "--from", home / "seed", *FIXTURES.get(page, ["--root", "/repo"])) as service,
            (home / "output").open("wb") as output,
        ):
            variables = {
                "HOME": str(home),
                "PATH": f"{home / 'bin'}:{os.environ['PATH']}",
                "RELAYFILE_BASE_URL": service.url,
                "RELAYFILE_WORKSPACE": service.workspace,
                "RELAYFILE_TOKEN": service.token,
                "RELAYFILE_REMOTE_PATH": service.root,
            }
            with running(["bash", "-c", script], stdout=output, stderr=output, env=variables) as shell:
                status = shell.wait(SECONDS_A_PAGE)
        printed = (home / "output").read_text()
        self.assertEqual(status, 0, printed)
        for line in expected:
            self.assertRegex(printed, as_pattern(line))

    def test_each_example_runs_and_prints_what_it_shows(self) -> None:
        root = binaries.REPOSITORY
        pages = [str(path.relative_to(root)) for path in [root / "README.md", *sorted(root.glob("docs/**/*.md"))]]
        for page in filter(examples, pages):
            with self.subTest(page), scratch() as home:
                self.run_page(page, Path(home).resolve())
