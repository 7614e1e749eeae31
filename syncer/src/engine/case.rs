//! What a step is planned from: one row's three trees, and whatever came with the latest report.

use bytes::Bytes;
use relayfile_state::{
    Hash, RelPath,
    row::{Content, Kind, Row, Version},
};

use super::Engine;
use crate::{
    local::Node,
    plan::{Action, plan, same_bytes},
};

/// What came with the report that has a path considered.
#[derive(Debug, Default)]
pub struct News {
    /// Content, and its hash. It is used only while that is the hash of the row's remote version.
    content: Option<(Hash, Bytes)>,
    /// Whether the path has just been read from the service.
    pub looked: bool,
}

impl News {
    /// The content that came with `version`, if any did.
    pub fn of(version: &Version, bytes: Option<Bytes>) -> Self {
        Self { content: version.hash.zip(bytes), looked: false }
    }

    pub fn looked(self, looked: bool) -> Self {
        Self { looked, ..self }
    }

    pub fn has_content(&self) -> bool {
        self.content.is_some()
    }

    pub fn bytes_for(&self, row: &Row) -> Option<&Bytes> {
        let (hash, bytes) = self.content.as_ref()?;
        (row.remote.version()?.hash == Some(*hash)).then_some(bytes)
    }
}

/// A row as the planner sees it, and what is on disk at its path.
#[derive(Debug)]
pub struct Case {
    pub row: Row,
    pub node: Node,
    pub remote: Option<Content>,
    pub base: Option<Content>,
    pub local: Option<Content>,
}

impl Case {
    /// Unvouched bytes are no edit, so the remote side wins; they are kept as a copy.
    pub fn action(&self) -> Action {
        let doubted = self.row.unvouched && !same_bytes(self.remote, self.local);
        plan(self.remote, if doubted { self.local } else { self.base }, self.local)
    }
}

impl Engine {
    pub(super) fn case(&self, path: &RelPath, node: Node) -> Case {
        let row = self.table.row(path).clone();
        let [mut remote, base, local] =
            row.trees().map(|side| side.map(|content| self.as_sent(content)));
        // A service that did not mention the mode did not change it.
        if let Some(remote) = &mut remote
            && row.remote.version().is_some_and(Version::omits_mode)
            && let Some(known) = base.or(local).filter(|known| known.kind != Kind::Symlink)
        {
            remote.kind = known.kind;
        }
        Case { row, node, remote, base, local }
    }

    /// Without its mode, where modes do not travel.
    pub(super) fn as_sent(&self, content: Content) -> Content {
        let plain = content.kind == Kind::Executable && !self.modes_travel();
        if plain { Content { kind: Kind::File, ..content } } else { content }
    }

    pub(super) fn modes_travel(&self) -> bool {
        self.features.is_some_and(|features| features.symlinks)
    }
}

/// Whether a stored row needs no work, as far as it knows. Modes are looked at once they travel.
pub fn is_in_sync(row: &Row) -> bool {
    let [remote, base, local] = row.trees();
    let plain = !row.unconfirmed && !row.unvouched && !row.held && row.intent.is_none();
    plain && base.is_some() && remote == base && same_bytes(local, base)
}
