//! One write to the service, as functions of values: what it is to be, and what its outcome means.

use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;
use relayfile_state::{
    Hash, RelPath,
    bases::MAX_BASE_BYTES,
    row::{Content, Kind, Remote, Revision, Row, Sending, Version},
};

use crate::{
    clock::Tick,
    passage::replaced_by,
    paths::Case,
    policy::holds_private_key,
    remote::{Body, Failure, FailureKind, Stored},
};

/// Unanswered writes that are remembered for one path.
const MAX_EARLIER: usize = 8;
/// The service takes only whole files, so one that keeps changing is sent at this many bytes a second.
const PACE: u64 = 3 << 19;
const SHORTEST_PACE: Duration = Duration::from_millis(50);
const LONGEST_PACE: Duration = Duration::from_secs(10);

/// A write in flight.
#[derive(Debug)]
pub struct Write {
    pub path: RelPath,
    pub sending: Sending,
    /// When the file was read, or found gone.
    pub read_at: Tick,
    /// The next base, if it is small enough to have been held.
    pub bytes: Option<Bytes>,
    pub size: u64,
    pub mode: Option<u16>,
    /// Whether it has been sent before.
    pub repeat: bool,
    pub replaces: Option<Content>,
}

impl Write {
    /// Of `content`, or a delete. A repeat carries the first try's key, so that the service applies it once.
    pub fn new(
        (path, row): (RelPath, &Row),
        content: Option<Content>,
        (read_at, now): (Tick, Timestamp),
        random: u128,
    ) -> Self {
        let (revision, unanswered) = (row.remote.revision().cloned(), row.sending());
        let first_try = unanswered.filter(|unanswered| unanswered.content == content);
        let key = first_try.map_or_else(
            || new_key(&path, content, revision.as_deref(), (random, now)),
            |it| it.key.clone(),
        );
        let rivals = unanswered.filter(|unanswered| unanswered.revision == revision);
        let earlier =
            rivals.into_iter().flat_map(Sending::candidates).filter(|rival| *rival != content);
        let earlier = earlier.take(MAX_EARLIER).collect();
        let sending =
            Sending { content, revision, key, sent_at: now, earlier, ..Sending::default() };
        let (repeat, replaces) = (first_try.is_some(), replaced_by(row, content));
        Self { path, sending, read_at, bytes: None, size: 0, mode: None, repeat, replaces }
    }

    /// A service may store part of a batch, and then refuse the request as a whole.
    fn may_be_stored(&self, failure: &Failure) -> bool {
        match self.sending.content {
            Some(_) => !failure.concerns_the_path(),
            None => failure.is_transient() && failure.kind != FailureKind::Throttled,
        }
    }

    /// Whether this write or an earlier try may have been applied.
    pub fn is_in_doubt_after(&self, failure: &Failure) -> bool {
        self.may_be_stored(failure) || self.repeat || !self.sending.earlier.is_empty()
    }

    /// Its text, if a later merge may have to start from that.
    pub fn possible_base_after(&self, failure: &Failure) -> Option<&Bytes> {
        let is_edit = self.may_be_stored(failure) && self.sending.revision.is_some();
        self.bytes.as_ref().filter(|text| is_edit && text.len() <= MAX_BASE_BYTES)
    }

    /// Its revision, if the row has had that since it left. A commit names none, but its events are often
    /// quicker than its reply.
    pub fn shown_by(&self, row: &Row) -> Option<Revision> {
        let is_shown = !row.unconfirmed && row.remote.content()? == self.sending.content?;
        let is_new = |revision: &Revision| Some(revision) != self.sending.revision.as_ref();
        row.remote.revision().cloned().filter(|it| is_shown && is_new(it))
    }

    /// What the service has once it has applied this write.
    pub fn as_remote(&self, stored: &Stored) -> Remote {
        let Some(content) = self.sending.content else { return Remote::Absent };
        Remote::File(Version {
            revision: stored.revision.clone().unwrap_or_default(),
            hash: Some(content.hash),
            size: self.size,
            symlink: content.kind == Kind::Symlink,
            mode: self.mode,
        })
    }
}

/// Whether a file that has just been read may be sent on the strength of the plan, which may be older.
pub fn fits_plan(planned: &Case, content: Content, body: &Body) -> bool {
    planned.local.is_some_and(|local| {
        // A symlink and a key are judged by their bytes, so they are sent only exactly as planned.
        let is_judged_anew =
            || [local.kind, content.kind].contains(&Kind::Symlink) || holds_private_key(body);
        content == local || !(is_judged_anew() || Some(content) == planned.remote)
    })
}

/// How long a file of this size rests after it is sent, if that is worth a timer.
pub fn pace(size: u64) -> Option<Duration> {
    let pace = Duration::from_millis(size.saturating_mul(1000) / PACE).min(LONGEST_PACE);
    (pace >= SHORTEST_PACE).then_some(pace)
}

/// Two sandboxes that were cloned from one memory snapshot draw the same random numbers, and the
/// service drops a write whose key it has seen. So the write itself goes into its key.
fn new_key(
    path: &RelPath,
    content: Option<Content>,
    revision: Option<&str>,
    (random, now): (u128, Timestamp),
) -> String {
    let Hash(hash) = Hash::of_parts(&[
        &random.to_le_bytes(),
        &now.as_nanosecond().to_le_bytes(),
        path.as_str().as_bytes(),
        &content.map_or([0; 32], |content| content.hash.0),
        revision.unwrap_or_default().as_bytes(),
    ]);
    Sending::new_key(hash.iter().fold(0, |key, byte| key << 8 | u128::from(*byte)))
}
