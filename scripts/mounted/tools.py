"""What agents run most, each made to work with no network. A tool that is not installed is left out."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path

from mounted.mount import run

CRATES = 8
# Does its work in a new directory below the given one.
Tool = Callable[[Path, int], object]


def _new(place: Path, name: str, number: int) -> Path:
    folder = place / f"{name}-{number}"
    folder.mkdir()
    return folder


def _npm(source: Path, home: Path) -> Tool:
    package = shutil.copytree(source, home / "package", ignore=shutil.ignore_patterns(".git", ".relay"))
    (package / "package.json").write_text(json.dumps({"name": "workspace", "version": "1.0.0"}))
    tarball = home / "workspace.tgz"
    run("tar", "--create", "--gzip", "--file", tarball, "--directory", home, package.name)
    quiet: list[str | Path] = ["--offline", "--silent", "--no-audit", "--no-fund", "--cache", home / "npm-cache"]
    return lambda place, number: run("npm", "install", *quiet, "--prefix", _new(place, "npm", number), tarball)


def _cargo(place: Path, number: int) -> None:
    folder = _new(place, "cargo", number)
    names = [f"part{index}" for index in range(CRATES)]
    (folder / "Cargo.toml").write_text(f'[workspace]\nresolver = "2"\nmembers = {json.dumps(names)}\n')
    (folder / ".relayignore").write_text("target\n")
    for name in names:
        (folder / name / "src").mkdir(parents=True)
        (folder / name / "Cargo.toml").write_text(f'[package]\nname = "{name}"\nedition = "2021"\n')
        (folder / name / "src/main.rs").write_text('fn main() { println!("{:?}", std::env::vars()); }\n')
    run("cargo", "build", "--quiet", "--offline", "--manifest-path", folder / "Cargo.toml")


def installed(repository: Path, home: Path) -> dict[str, Tool]:
    """`repository` has the workspace's files, committed."""
    tools: dict[str, Tool] = {
        "git clone": lambda place, number: run(
            "git", "clone", "--quiet", "--no-hardlinks", repository, _new(place, "clone", number)
        )
    }
    if shutil.which("npm"):
        tools["npm install"] = _npm(repository, home)
    if shutil.which("cargo"):
        tools["cargo build"] = _cargo
    return tools
