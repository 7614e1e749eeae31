//! What the engine tells its ledger for the history. No decision depends on any of it.

use relayfile_state::{
    Hash,
    changes::Origin,
    row::{Content, Kind, Revision, Row},
};

#[derive(Debug, Clone)]
pub enum Passage {
    /// The file on disk, if there is one, and the base are about to give way to the service's version.
    Replacing {
        local: Option<Content>,
        base: Option<Content>,
    },
    /// A write is about to destroy this version on the service.
    Sending {
        remote_path: String,
        hash: Hash,
        size: u64,
        is_delete: bool,
    },
    Agreed(Agreed),
    /// The service no longer lets the path be read.
    Denied,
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
}

impl Passage {
    /// For a row that is about to take the service's version, `after`, as its base.
    pub(super) fn arrival(row: &Row, after: Option<Content>, is_recovered: bool) -> Self {
        let revision = row.remote.revision().cloned();
        // A file whose delete was undone has no base, but is not new: it has been synced before.
        let before = match row.base {
            None if row.base_revision.is_empty() => None,
            None if after.is_none() || revision.as_ref() == Some(&row.base_revision) => after,
            None => Some(Content { hash: Hash::of_parts(&[b"unknown"]), kind: Kind::File }),
            base => base,
        };
        Self::Agreed(Agreed { from: Origin::Remote, before, after, revision, is_recovered })
    }
}

/// What a write of `content` replaces. A file that is put back after the service lost it replaces itself.
pub fn replaced_by(row: &Row, content: Option<Content>) -> Option<Content> {
    let is_put_back = !row.base_revision.is_empty();
    let stored = row.remote.content().filter(|it| row.base.is_none_or(|base| base.hash != it.hash));
    stored.or(row.base).or(content.filter(|_| is_put_back))
}
