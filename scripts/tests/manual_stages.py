"""What has happened before each example of the manual, by page and in the page's order."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Stage:
    """Shell that runs `before` and `after` the example, in which each of `swaps` is first made."""

    before: str = ""
    after: str = ""
    swaps: dict[str, str] = field(default_factory=dict)
    # What the example needs besides the binary: "fuse", "root" or a program.
    needs: tuple[str, ...] = ()


# The workspace at the start of each page.
FILES = {
    "README.md": "A shop.\n",
    "package.json": "{}\n",
    "notes.md": "- one\n",
    "docs/guide.md": "A guide.\n",
    "docs/logo.png": "A logo.\n",
    "src/app.ts": "one\n",
    "src/main.py": "one\n",
    "src/legacy.py": "one\n",
    "linear/issues/fix-login__42.json": "{}\n",
}
# Every example may use these. `agents SCRIPT` sets what the agents of the examples do.
FUNCTIONS = """
agents() {
    for name in agent my-agent other-agent; do printf '#!/bin/sh -e\\n%s\\n' "$1" > ~/bin/$name; done
    chmod +x ~/bin/*agent
}
up() { relayfile-mount --local-dir ~/here "$@" & relayfile-mount ready --wait --local-dir ~/here; cd ~/here; }
once() { relayfile-mount --once --local-dir ~/here; cd ~/here; }
peer() { relayfile-mount run --max-delete 100% --local-dir ~/peer -- sh -ec "$1"; }
"""
READY = "relayfile-mount ready --wait --local-dir {}"
CONFLICT = "echo ours > notes.md; peer 'echo theirs > notes.md'; relayfile-mount --once --local-dir ."
COMMIT = "git init -qb main; git add -A; git commit -qm work"
AS_PRINTED = {"--follow ": "--after 0 ", '--after "$(cat ~/seq 2>/dev/null || echo 0)" ': ""}

# A string says why an example cannot be run.
STAGES: dict[str, list[Stage | str]] = {
    "README.md": [
        Stage(
            'agents \'echo work > "$(basename "$PWD").md"\'',
            "test ! -e one.md",
            {"export RELAYFILE_BASE_URL=": ": "},
        )
    ],
    "docs/commands.md": [
        "it is a synopsis",
        Stage("unset RELAYFILE_REMOTE_PATH", swaps={"/slack": "/slack &"}),
    ],
    "docs/fuse.md": [
        Stage(after=READY.format("mirror") + "; old=$!", needs=("fuse",)),
        Stage(after='wait "$old"; cat mirror/notes.md', needs=("fuse",)),
    ],
    "docs/guides/changes.md": [
        Stage("up; peer 'mkdir handoff; echo {} > handoff/report.json'"),
        Stage(
            "peer 'mkdir issues; echo 1 > issues/52.json'; relayfile-mount ready --current\n"
            "echo 2 > issues/52.json; relayfile-mount flush",
            swaps=AS_PRINTED,
        ),
        Stage('triage() { echo "$1" > ~/seen; }', "grep issues/52.json ~/seen", AS_PRINTED, ("jq",)),
    ],
    "docs/guides/container.md": [Stage("agents 'echo work > result.md'", "peer 'cat result.md'")],
    "docs/guides/git.md": [
        Stage(
            f"up --protect 'linear/**'; {COMMIT}; git branch -m master\n"
            "peer 'echo {} > linear/issues/52.json'; relayfile-mount ready --current",
            "test -e linear/issues/52.json",
            {" two\n": " work\n"},
            ("git",),
        )
    ],
    "docs/guides/import.md": [
        Stage(
            "mkdir -p src/shop/src; (cd src/shop; echo dist > .gitignore; seq 9 | tee src/legacy.py > src/main.py)\n"
            "unset RELAYFILE_REMOTE_PATH",
        )
    ],
    "docs/guides/review.md": [
        Stage(
            "agents 'echo new > NOTES.md; rm src/legacy.py; echo two > src/main.py'",
            swaps={"other-agent at": "0 at", "my-agent at": "0 at"},
        ),
        Stage(after="peer 'cat NOTES.md src/legacy.py'"),
    ],
    "docs/handover.md": [
        Stage(
            "mkdir one; echo results.csv > one/.gitignore; agents 'touch results.csv\n"
            f'printf "#!/bin/sh\\necho built\\n" > build.sh; chmod +x build.sh; {COMMIT}\'',
            needs=("git",),
        )
    ],
    "docs/history.md": [
        Stage(
            "up; then=$(date -u +%FT%T.%NZ); peer 'rm -r docs'; relayfile-mount ready --current",
            swaps={"2026-12-26T11:18:02Z": '"$then"'},
        ),
        Stage(
            swaps={
                "$ relayfile-mount restore": "$ echo two | tee src/helpers.ts > src/app.ts\n$ relayfile-mount restore"
            }
        ),
        Stage(
            "echo sent > notes.md; relayfile-mount flush; cd; kill %1; wait; cd here\n"
            "echo dropped > notes.md; relayfile-mount restore notes.md\n"
            "id=$(relayfile-mount restore --list notes.md | awk '$3 == \"copy\" { print $1 }')",
            "grep dropped notes.md",
            {"--copy b5bb9d8014a0": '--copy "$id"'},
        ),
    ],
    "docs/lazy.md": [
        Stage(after=READY.format("~/work") + "; cat ~/work/notes.md", swaps={"/work": "/work &"}, needs=("fuse",))
    ],
    "docs/platforms.md": [
        "it shows another platform",
        Stage("agents 'cat notes.md'", "ls ~/var/cache/relayfile/files-v1"),
    ],
    "docs/privacy.md": [
        Stage("mkdir here; cd here; echo dist > .gitignore; agents 'mkdir dist; touch dist/a dist/b .env'"),
        Stage(after="relayfile-mount flush; peer 'cat .env dist/a'"),
        Stage("chmod 755 ~; agents 'echo work > result.md'", needs=("root", "setpriv")),
    ],
    "docs/providers.md": ["the fixture's program runs no provider"] * 2,
    "docs/repositories.md": [Stage(swaps={"README.md  package.json  src": "package.json"})],
    "docs/sync.md": [Stage("once"), Stage(CONFLICT, "relayfile-mount flush; peer 'grep ours notes.md'")],
    "docs/troubleshooting.md": [Stage("up", swaps={"DIR": ".", "PATH": "notes.md"})],
}
# The fixture's options, where a page needs other files than the workspace's own.
FIXTURES = {
    "docs/commands.md": ["--root", "/github/repos/acme/api"],
    "docs/repositories.md": ["--root", "/github/repos/acme/app", "--clone", "4f2a" * 10],
}
