"""The command line of scripts/prove-readiness, and the report that it saves."""

import argparse
import json
import os
import tempfile
import traceback
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from functools import cache
from pathlib import Path

from proof.arm import Conditions, run_arm
from proof.verdict import Evidence, Outcome, Verdict, judge
from support import binaries
from support.process import Failure
from support.service import Service, fixture

REPORT_VERSION = 1
ONE_CYCLE = ("--max-cycles", "1")

# Built at most once, and not at all when both binaries and the service are the user's.
_ours = cache(binaries.ours)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description="Runs a control and a candidate on a workspace larger than one cycle's budget. The control must "
        "leave the guard at 75, and the candidate must reach 0 with every file. Exits 0 held, 1 refuted, 2 unknown."
    )
    parser.add_argument("--candidate", type=Path, help="the binary to prove (default: this checkout's)")
    parser.add_argument("--control", type=Path, help="the binary that falls short (default: ours, held to one cycle)")
    parser.add_argument("--budget", type=int, default=2000, help="files a cycle (default: %(default)s)")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for each arm (default: %(default)s)")
    parser.add_argument("--out", type=Path, help="a new or empty folder for the evidence (default: a temporary one)")
    parser.add_argument(
        "--guard", type=Path, default=Path(__file__).with_name("guard.py"), help="another copy of the pinned guard"
    )
    binaries.add_option(parser)
    generated = parser.add_argument_group("against the fixture")
    generated.add_argument("--files", type=int, default=5685, help="files to generate (default: %(default)s)")
    generated.add_argument("--profile", default="go", help="go, hosted, bulk-only or bare (default: %(default)s)")
    own = parser.add_argument_group("against your own service, with the token in RELAYFILE_TOKEN")
    own.add_argument("--base-url", help="the service's address")
    own.add_argument("--workspace", help="the workspace's id")
    own.add_argument("--remote-path", help="the directory to mirror (default: /)")
    return parser


def _parse() -> argparse.Namespace:
    parser = _parser()
    options = parser.parse_args()
    if options.budget < 1:
        parser.error("--budget must be at least 1")
    # An unset shell variable must not turn a proof about a service into one about the fixture.
    names_a_service = any(value is not None for value in (options.base_url, options.workspace, options.remote_path))
    if names_a_service and not (options.base_url and options.workspace and os.environ.get("RELAYFILE_TOKEN")):
        parser.error("your own service needs --base-url, --workspace and a token in RELAYFILE_TOKEN")
    if options.out and options.out.is_dir() and any(options.out.iterdir()):
        parser.error(f"{options.out} is not empty, and old evidence could pass for new")
    return options


def _service(options: argparse.Namespace) -> AbstractContextManager[Service]:
    if options.base_url:
        root = "/" + (options.remote_path or "").strip("/")
        return nullcontext(Service(options.base_url, options.workspace, root, os.environ["RELAYFILE_TOKEN"]))
    return fixture(_ours(options.bin_dir).fixture, "--files", options.files, "--profile", options.profile)


def _gather(options: argparse.Namespace, out: Path) -> Evidence:
    control_binary = (options.control or _ours(options.bin_dir).mount).resolve()
    candidate_binary = (options.candidate or _ours(options.bin_dir).mount).resolve()
    with _service(options) as service:
        manifest = service.manifest()
        conditions = Conditions(service, manifest, options.budget, options.timeout, options.guard)
        control = run_arm(conditions, control_binary, () if options.control else ONE_CYCLE, out / "control")
        candidate = run_arm(conditions, candidate_binary, (), out / "candidate")
        return Evidence(options.budget, len(manifest), service.manifest() != manifest, control, candidate)


def main() -> int:
    options = _parse()
    out = options.out or Path(tempfile.mkdtemp(prefix="readiness-proof-"))
    out.mkdir(parents=True, exist_ok=True)
    evidence = None
    try:
        evidence = _gather(options, out)
        verdict = judge(evidence)
    except Exception as error:
        # Left to itself Python would exit with 1, which here means "refuted".
        if not isinstance(error, Failure):
            traceback.print_exc()
        verdict = Verdict(Outcome.UNKNOWN, (f"the proof could not be run: {error}",))

    outcome = verdict.outcome.name.lower()
    report = {
        "schema_version": REPORT_VERSION,
        "outcome": outcome,
        "reasons": verdict.reasons,
        "evidence": asdict(evidence) if evidence else None,
    }
    (out / "report.json").write_text(json.dumps(report, indent=2) + "\n")
    print(outcome.upper(), *(f"  {reason}" for reason in verdict.reasons), f"Evidence: {out}", sep="\n")
    return verdict.outcome
