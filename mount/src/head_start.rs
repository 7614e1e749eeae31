//! A first `state.json` for the TypeScript SDK, written before even the arguments are parsed.
//!
//! That launcher makes `.relay/`, starts us with variables alone, and reads the file a few milliseconds
//! later. If it is not there, any answer from the service counts as "ready". The engine's first write
//! comes too late for that. This one is often in time, which narrows the gap and cannot close it.

use std::{env, ffi::OsString, io, path::Path};

use relayfile_state::{
    RELAY_DIR, RemoteRoot, identity,
    ownership::Ownership,
    report::{self, Bootstrap, Report},
};

use crate::settings;

/// Says "bootstrapping" in a new mirror, if `words` and the variables are as that launcher gives them.
pub fn publish(words: &[OsString]) {
    let is_sdk_command = words.is_empty() || words == ["--once"];
    if let Some(report) = is_sdk_command.then(first_report).flatten() {
        // There is no log yet. The ordinary start meets the same obstacle, and names it.
        write_if_new(&report).ok();
    }
}

/// Nothing, unless `RELAYFILE_LOCAL_DIR` is itself the mirror of the one root.
fn first_report() -> Option<Report> {
    let is_exact = variable("RELAYFILE_MOUNT_LOCAL_LAYOUT").is_none_or(|layout| layout == "exact");
    if !is_exact || variable("RELAYFILE_MOUNT_PATHS_FILE").is_some() {
        return None;
    }
    let root = RemoteRoot::new(&variable("RELAYFILE_REMOTE_PATH").unwrap_or_default()).ok()?;
    Some(Report {
        schema_version: report::SCHEMA_VERSION,
        workspace_id: variable("RELAYFILE_WORKSPACE")?,
        remote_root: root.to_string(),
        local_root: variable("RELAYFILE_LOCAL_DIR")?.into(),
        writer: settings::this_writer(),
        bootstrap: Some(Bootstrap::default()),
        ..Report::default()
    })
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

fn write_if_new(report: &Report) -> io::Result<()> {
    let dir = &report.local_root;
    if !is_new(dir) {
        return Ok(());
    }
    let mut ownership = Ownership::acquire(dir).map_err(io::Error::other)?;
    // Another process may have written it between the first look and the lock.
    if is_new(dir) { ownership.publish(report, None) } else { Ok(()) }
}

/// Whether `.relay/` is there, and no mount has written in it.
fn is_new(dir: &Path) -> bool {
    let relay = dir.join(RELAY_DIR);
    let is_absent = |name| relay.join(name).try_exists().is_ok_and(|exists| !exists);
    relay.is_dir() && is_absent(report::FILE_NAME) && is_absent(identity::FILE_NAME)
}
