//! Names the commit being built, for `state.json` and the `version` command.

use std::{env, path::Path, process::Command};

/// Set this when building from a source archive, which has no history to ask.
const OVERRIDE: &str = "RELAYFILE_BUILD_COMMIT";

fn main() {
    println!("cargo::rerun-if-env-changed={OVERRIDE}");
    let given = env::var(OVERRIDE).ok().filter(|commit| !commit.is_empty());
    let commit = given.or_else(checked_out_commit).unwrap_or_else(|| "unknown".into());
    println!("cargo::rustc-env={OVERRIDE}={commit}");
}

fn checked_out_commit() -> Option<String> {
    // An archive that was unpacked inside some other repository must not take that one's commit.
    git(&["ls-files", "--error-unmatch", "build.rs"])?;
    let branch = git(&["symbolic-ref", "--quiet", "HEAD"]);
    for name in ["HEAD", "logs/HEAD"].into_iter().chain(branch.as_deref()) {
        let file = git(&["rev-parse", "--git-path", name])?;
        // Cargo takes a missing file for a changed one, on every build.
        if Path::new(&file).exists() {
            println!("cargo::rerun-if-changed={file}");
        }
    }
    git(&["rev-parse", "HEAD"])
}

fn git(args: &[&str]) -> Option<String> {
    let output =
        Command::new("git").args(args).output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}
