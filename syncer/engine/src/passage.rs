//! What the engine tells its ledger for the history. No decision depends on any of it.

use relayfile_state::{
    Hash,
    changes::Origin,
    row::{Content, Kind, Local, Revision, Row},
};

#[derive(Debug, Clone)]
pub enum Passage {
    /// The disk has changed, and not by taking the service's version.
    Seen(Shown),
    /// A user has removed, emptied or renamed this file before it was fetched.
    Vacated(Option<Content>),
    /// This base is about to give way to another version, and is not what the disk has.
    Superseded(Content),
    /// The file has been read with this mode. Its base is `agreed`.
    Mode {
        hash: Hash,
        mode: u16,
        agreed: Option<Hash>,
    },
    /// An event says that the service has just created the file.
    Created,
    Agreed(Agreed),
    /// The service no longer lets the path be read.
    Denied,
}

/// What the disk showed at a path, and what it shows now.
#[derive(Debug, Clone, Copy)]
pub struct Shown {
    pub before: Option<Content>,
    pub after: Option<Content>,
}

/// Both sides now have `after`. It is told before the step can be committed.
#[derive(Debug, Clone)]
pub struct Agreed {
    pub from: Origin,
    pub before: Option<Content>,
    pub after: Option<Content>,
    pub revision: Option<Revision>,
    /// Whether an earlier run may have told it already, just before a crash.
    pub is_recovered: bool,
    /// Set if the step changed the disk.
    pub shown: Option<Shown>,
}

impl Passage {
    /// Nothing, if the two are the same.
    pub(super) fn seen(was: Local, now: Local) -> Option<Self> {
        let content =
            |local: Local| local.content().or_else(|| (local == Local::Opaque).then(unknown));
        let (before, after) = (content(was), content(now));
        (before != after).then_some(Self::Seen(Shown { before, after }))
    }

    /// For a row that is about to take the service's version, `after`, as its base.
    pub(super) fn arrival(row: &Row, after: Option<Content>, is_recovered: bool) -> Self {
        Self::Agreed(Agreed { is_recovered, ..arrival(row, after) })
    }

    /// Like an arrival, where `local` has just been put on the disk for it.
    pub(super) fn placed(row: &Row, after: Option<Content>, local: Option<Content>) -> Self {
        let agreed = arrival(row, after);
        // A file that was only not on the disk was there all the same.
        let before = row.local.content().or(agreed.before.filter(|_| row.base.is_none()));
        Self::Agreed(Agreed { shown: Some(Shown { before, after: local }), ..agreed })
    }
}

fn arrival(row: &Row, after: Option<Content>) -> Agreed {
    let revision = row.remote.revision().cloned();
    // A file whose delete was undone has no base, but is not new: it has been synced before.
    let before = match row.base {
        None if row.base_revision.is_empty() => None,
        None if after.is_none() || revision.as_ref() == Some(&row.base_revision) => after,
        None => Some(unknown()),
        base => base,
    };
    Agreed { from: Origin::Remote, before, after, revision, is_recovered: false, shown: None }
}

/// Stands for bytes that were never read, and so matches no version.
fn unknown() -> Content {
    Content { hash: Hash::of_parts(&[b"unknown"]), kind: Kind::File }
}

/// What a write of `content` replaces. A file that is put back after the service lost it replaces itself.
pub fn replaced_by(row: &Row, content: Option<Content>) -> Option<Content> {
    let is_put_back = !row.base_revision.is_empty();
    let stored = row.remote.content().filter(|it| row.base.is_none_or(|base| base.hash != it.hash));
    stored.or(row.base).or(content.filter(|_| is_put_back))
}
