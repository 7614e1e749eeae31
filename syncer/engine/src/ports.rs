//! What the engine's host gives it, and what it gets back.

use std::{collections::BTreeMap, time::Instant};

use bytes::Bytes;
use futures_channel::oneshot;
use jiff::Timestamp;
use relayfile_state::{Hash, RelPath, index::Batch, journal::Note, kept::Mark, row::Content};

#[cfg(doc)]
use super::Engine;
use super::{Passage, custody::Store};
use crate::{
    remote::{Call, Stored},
    request::Outcome,
};

pub type CallId = u64;

/// The `action` of an [`Effect::Denied`] for bytes that the service finds to break a schema.
pub const WRITE_INVALID: &str = "WRITE_INVALID";

#[derive(Debug, Clone, Copy)]
pub struct Now {
    pub instant: Instant,
    pub wall: Timestamp,
}

/// What the engine stores outside the mirror.
pub trait Ledger: Store {
    /// Must outlive the process once this returns.
    fn note(&mut self, note: &Note);

    /// Advances the directory's identity, flushes the batch's files and commits, in that order and in
    /// the background, until it succeeds. [`Engine::on_commit`] hears of each try.
    fn commit(&mut self, batch: Batch);

    fn save_base(&mut self, path: &RelPath, bytes: Option<Bytes>);

    /// Keeps the text of a write in doubt, which a merge may have to start from, until the path's next base.
    fn save_sent(&mut self, path: &RelPath, text: Bytes);

    /// Any kept bytes with this hash, such as the base of `path`.
    fn load_base(&mut self, path: &RelPath, hash: Hash) -> Option<Vec<u8>>;

    /// The bytes with this hash, if they are on this machine. Each file that a listing names is asked for
    /// once, before it is fetched.
    fn recall(&mut self, path: &RelPath, hash: Hash) -> Option<Bytes>;

    /// Whether even an empty mirror may find bytes that way, and so should list before it fetches.
    fn has_cache(&self) -> bool;

    /// Whether the directory has lost its identity since this was last asked.
    fn was_uprooted(&mut self) -> bool;

    /// Records whether a local user made the directory. It should outlive the process, like a note.
    fn note_directory(&mut self, dir: &RelPath, is_users: bool);

    /// The directories that are recorded as a user's.
    fn users_directories(&mut self) -> Vec<RelPath>;

    /// Records what the policy has come to remember. It must outlive the process, now or once there is room.
    fn note_marks(&mut self, marks: &[(RelPath, Option<Mark>)]);

    /// Has those outlive a power cut, as a commit does too.
    fn flush_marks(&mut self) -> std::io::Result<()>;

    /// The same number as in an earlier run says that all of that run's notes are there.
    fn boot(&self) -> Option<u32>;

    /// Whether a FUSE mount that has outlived the last run saw a user remove the file, which is missing
    /// and could have been evicted.
    fn was_removed(&self, path: &RelPath) -> bool;

    /// Hears what a history needs to know of the path.
    fn witness(&mut self, path: &RelPath, passage: Passage);

    /// What the history has last heard of the files that changed lately. It is asked once, at the start.
    fn last_shown(&mut self) -> BTreeMap<RelPath, Option<Content>>;
}

#[derive(Debug)]
pub enum Effect {
    /// To be answered by [`Engine::on_reply`], exactly once.
    Call {
        id: CallId,
        call: Call,
        urgent: bool,
    },
    /// To be answered by [`Engine::on_socket`], until it is told `Closed`.
    Listen {
        cursor: Option<String>,
    },
    /// To be sent once the current report is published.
    Answer(oneshot::Sender<Outcome>, Outcome),
    /// For the FUSE face, whose caches must forget this path.
    Changed(RelPath),
    /// The service has stored a write, or with an empty `key` a delete.
    Delivered {
        remote_path: String,
        hash: Hash,
        key: String,
        stored: Stored,
    },
    Denied {
        action: &'static str,
        remote_path: String,
        reason: String,
    },
}
