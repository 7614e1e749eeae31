//! `--state-file`, a record of progress. Launchers watch only its mtime.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use jiff::Timestamp;
use relayfile_state::files;
use tokio::sync::watch;

use super::{Pulse, advance, bootstrap};
use crate::off_runtime;

const FORMAT_VERSION: u32 = 1;

/// Rewrites `file` whenever work advances.
pub async fn feed(file: PathBuf, mut board: watch::Receiver<Vec<Pulse>>) {
    let (mut fed, mut warned) = (None, false);
    while board.changed().await.is_ok() {
        let pulses = board.borrow_and_update().clone();
        // Until an engine has started, the file may be upstream's state, which that has yet to read.
        let has_started = pulses.iter().any(|pulse| !pulse.report.remote_root.is_empty());
        let advanced = Some(advance(&pulses));
        if !has_started || advanced == fed {
            continue;
        }
        fed = advanced;
        let path = file.clone();
        if let Err(error) = off_runtime(move || write(&path, &pulses)).await
            && !warned
        {
            tracing::warn!(
                "cannot write --state-file {}: {error}; a watchdog on it will fire",
                file.display()
            );
            warned = true;
        }
    }
}

fn write(file: &Path, pulses: &[Pulse]) -> io::Result<()> {
    let record = serde_json::json!({
        "version": FORMAT_VERSION,
        "at": Timestamp::now(),
        "bootstrap": bootstrap(pulses),
    });
    file.parent().map_or(Ok(()), fs::create_dir_all)?;
    files::replace(file, format!("{record}\n").as_bytes(), 0o666, false)
}
