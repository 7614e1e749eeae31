"""Where the programs come from: this checkout, or upstream's npm package."""

import argparse
import json
import shutil
import subprocess
import tarfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from support.process import Failure, running

REPOSITORY = Path(__file__).resolve().parents[2]
UPSTREAM_VERSION = "0.10.69"
UPSTREAM_PACKAGE = f"@relayfile/mount-linux-x64@{UPSTREAM_VERSION}"


@dataclass(frozen=True)
class Binaries:
    mount: Path
    fixture: Path


def add_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--bin-dir", type=Path, help="take relayfile-mount and relayfile-fixture from here instead of building them"
    )


def ours(bin_dir: Path | None) -> Binaries:
    if bin_dir is None:
        _output("cargo", "build", "--release", "--locked", "--workspace", "--manifest-path", REPOSITORY / "Cargo.toml")
        bin_dir = _target_directory() / "release"
    return Binaries(bin_dir.resolve() / "relayfile-mount", bin_dir.resolve() / "relayfile-fixture")


def unoptimised() -> Binaries:
    """For tests, which `cargo test` has built them for."""
    _output("cargo", "build", "--quiet", "--locked", "--workspace", "--manifest-path", REPOSITORY / "Cargo.toml")
    return ours(_target_directory() / "debug")


def upstream() -> Path:
    """Upstream's binary, fetched once into Cargo's target directory."""
    folder = _target_directory() / f"upstream-{UPSTREAM_VERSION}"
    binary = folder / "relayfile-mount"
    if not binary.exists():
        folder.mkdir(parents=True, exist_ok=True)
        packed = _output("npm", "pack", "--silent", "--pack-destination", folder, UPSTREAM_PACKAGE).strip()
        with tarfile.open(folder / packed) as archive:
            member = archive.extractfile("package/bin/relayfile-mount")
            if member is None:
                raise Failure(f"{UPSTREAM_PACKAGE} holds no binary")
            draft = binary.with_suffix(".part")
            draft.write_bytes(member.read())
        draft.chmod(0o755)
        draft.rename(binary)
    return binary


def copy_sources(crates: Collection[str], folder: Path) -> Path:
    """Copies the sources of these dependencies into `folder`, and returns it."""
    host = _output("rustc", "--print=host-tuple").strip()
    options = ("--format-version=1", "--locked", f"--filter-platform={host}")
    metadata = _output("cargo", "metadata", *options, "--manifest-path", REPOSITORY / "Cargo.toml")
    for package in json.loads(metadata)["packages"]:
        if package["name"] in crates:
            source = Path(package["manifest_path"]).parent
            shutil.copytree(source, folder / source.name)
    return folder


def _target_directory() -> Path:
    manifest = REPOSITORY / "Cargo.toml"
    metadata = _output("cargo", "metadata", "--format-version=1", "--no-deps", "--manifest-path", manifest)
    return Path(json.loads(metadata)["target_directory"])


def _output(*command: str | Path) -> str:
    with running(command, stdout=subprocess.PIPE) as child:
        output, _ = child.communicate()
    if child.returncode != 0:
        raise Failure(f"`{command[0]} {command[1]}` exited with {child.returncode}")
    return output.decode()
