//! How a guest process hands a request to a directory's owner.
//!
//! A connection carries lines of JSON: one [`Call`] from the guest, then [`Frame`]s from the owner,
//! the last of which is an answer or a refusal. If it closes before that, the guest starts over.
//! No token crosses it.

mod address;
mod admission;
mod guest;
mod host;
mod server;

use std::{io, path::PathBuf, time::Duration};

use relayfile_state::{RelPath, RemoteRoot, changes::Start};
use relayfile_syncer::{
    config::SyncMode,
    history::Restoration,
    request::{Conflict, Goal, Patience, Resolution},
    seal::SealTerms,
};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWrite, AsyncWriteExt};

pub use self::{
    guest::{Guest, Handover},
    host::Host,
    server::{AFTER_FAILED_ACCEPT, Server},
};
use crate::{log, progress::Pulse, settings::Choices};

const PROTOCOL_VERSION: u32 = 1;
/// As much as a command line can hold.
const MAX_CALL_BYTES: u64 = 2 << 20;
/// Room for the names of half a million held deletes.
const MAX_FRAME_BYTES: u64 = 64 << 20;
/// An owner sends a pulse this often, so that silence means that it is frozen.
const PULSE_EVERY: Duration = Duration::from_millis(200);
/// The same for a guest that only watches, of which there may be thousands.
const WATCHERS_PULSE_EVERY: Duration = Duration::from_secs(2);
/// How long either side waits for the other's next line.
const SILENCE_LIMIT: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Request {
    /// Answered by a [`Tenure`].
    Tenure,
    /// Has a daemon leave the directory to its guest, with any mount up and without a drain. A guest
    /// that reports to a service manager gives its pid. Answered by a [`Tenure`].
    StepAside(Option<u32>),
    /// Answered by an `Outcome`, as are `Resolve` and `Verify`.
    Reach(Goal, Patience),
    /// Answered by an `Outcome`, once the service's changes up to now are on disk and any mount is up.
    Current(Patience),
    /// Answered by an `Explanation`.
    Explain(RelPath),
    /// Answered by an `Unresolved`.
    Unresolved,
    Resolve(Resolution),
    Verify,
    /// Answered by an `Outcome`, once the providers have answered for what is stored.
    Delivered(Patience),
    /// A flush that keeps both sides of each conflict. Answered by an `Outcome`, as are the next three.
    FlushBoth(Patience),
    /// A flush before the sandbox goes.
    Teardown(Goal, Patience),
    KeepBoth(Vec<Conflict>),
    Publish(Vec<RelPath>, Patience),
    /// Answered by a list of `Summary`, or the `Outcome` that prevented it.
    Branches(Patience),
    /// Of a branch. Answered by an `Outcome`, as is the next.
    Discard(String, Patience),
    Revert(String, Patience),
    /// Releases what is kept local at these paths. Answered by an `Outcome`.
    Add(Vec<RelPath>),
    /// Answered by a `Page`, or why there is none. If it `waits`, an empty one takes some seconds.
    Changes {
        start: Start,
        waits: bool,
    },
    /// Answered by a file that matches these patterns, if any, and whether a daemon has been watching
    /// for one; or by the `Outcome` that prevented a look.
    Find(Vec<String>, Patience),
    /// Answered by a `Restored`.
    Restore(Restoration),
    /// Answered by the kept `Version`s of these paths, or the `Outcome` that prevented a look.
    Versions(Vec<RelPath>),
    /// Each is answered by an `Outcome`.
    Mark(String),
    Unmark(String),
    /// Answered by the `Mark`s, or the `Outcome` that prevented a look.
    Marks,
    /// Answered by the `Differences` after the given path, or the `Outcome` that prevented them. With
    /// `true`, each patch names its file from the top of the workspace.
    Diff(Vec<RelPath>, Option<RelPath>, bool),
    /// Answered by the service's seal, or the `Outcome` that prevented it.
    Seal(SealTerms),
}

impl Request {
    /// Whether it sets no work going, and may wait for long.
    fn only_watches(&self) -> bool {
        matches!(self, Self::Changes { waits: true, .. } | Self::Find(..))
    }
}

/// Whether an owner is worth waiting out.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Tenure {
    /// A daemon.
    Lasting,
    /// A one-shot run, or a daemon that is stopping.
    Passing,
}

/// The mirror that a guest's flags describe. An owner that keeps a different one refuses.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Expectation {
    pub workspace: String,
    pub root: RemoteRoot,
    /// The service's address, unless it was left at its default.
    #[serde(default)]
    pub server: Option<String>,
    /// Given where success means that changes travelled in each of this mode's directions.
    pub sync_mode: Option<SyncMode>,
    /// Whether the guest counts on nothing being sent.
    #[serde(default)]
    pub review: bool,
    /// Where it counts on the changes being stored.
    #[serde(default)]
    pub branch: Option<String>,
    /// What the guest counts on being left alone.
    #[serde(default)]
    pub exclude: Vec<String>,
    /// Given by `run`, whose command would work under the daemon's flags in place of its own.
    #[serde(default)]
    pub safeguards: Option<Wanted>,
}

/// The flags that `run` was given to limit what its command can do.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Wanted {
    pub choices: Choices,
    pub sync_mode: Option<SyncMode>,
    pub max_delete: Option<f64>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Call {
    version: u32,
    dir: PathBuf,
    /// Still matches where a container shows the directory under another path.
    dir_id: address::DirId,
    expects: Option<Expectation>,
    request: Request,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Frame {
    Log(log::Line),
    Pulse(Pulse),
    /// The owner has no room for one more who waits, so the guest does its waiting itself.
    Crowded,
    Answer(serde_json::Value),
    /// Keeps this shape in every version, so that a mismatch can be explained.
    Refusal(String),
}

async fn send(stream: &mut (impl AsyncWrite + Unpin), message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    tokio::time::timeout(SILENCE_LIMIT, stream.write_all(&line)).await?
}

/// The next line. `UnexpectedEof` if the peer has gone, and `TimedOut` if it is silent.
async fn receive(stream: &mut (impl AsyncBufRead + Unpin), limit: u64) -> io::Result<Vec<u8>> {
    let mut line = Vec::new();
    tokio::time::timeout(SILENCE_LIMIT, stream.take(limit).read_until(b'\n', &mut line)).await??;
    match line.last() {
        Some(b'\n') => Ok(line),
        _ if (line.len() as u64) < limit => Err(io::ErrorKind::UnexpectedEof.into()),
        _ => Err(io::Error::new(
            io::ErrorKind::InvalidData,
            format!("a message is longer than {limit} bytes"),
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_line_is_whole_and_bounded_or_an_error() {
        let read =
            async |mut bytes: &[u8]| receive(&mut bytes, 4).await.map_err(|error| error.kind());
        assert_eq!(read(b"abc\nd").await, Ok(b"abc\n".to_vec()));
        assert_eq!(read(b"ab").await, Err(io::ErrorKind::UnexpectedEof));
        assert_eq!(read(b"abcd\n").await, Err(io::ErrorKind::InvalidData));
    }
}
