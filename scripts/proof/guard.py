"""The sandbox launchers' guard: `guard.py STATE_FILE` exits 0 for ready and 75 for anything else.

The proof pins this file by its SHA-256, in verdict.py.
"""

import json
import sys
from pathlib import Path


def is_ready(state_file: Path) -> bool:
    try:
        state = json.loads(state_file.read_bytes())
    except (OSError, ValueError):
        return False
    if not isinstance(state, dict) or state.get("bootstrap") is not None:
        return False
    reconciled = state.get("lastSuccessfulReconcileAt")
    return isinstance(reconciled, str) and reconciled.strip() != ""


if __name__ == "__main__" and not is_ready(Path(sys.argv[1])):
    print("relayfile initial sync paused before complete readiness", file=sys.stderr)
    sys.exit(75)
