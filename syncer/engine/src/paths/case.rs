//! A row as it is planned from: its three sides in comparable form, and how far its base is trusted.

use relayfile_state::{
    Hash, RelPath,
    row::{Content, Kind, Remote, Row, UNKNOWN_REVISION, Version},
};

use super::Paths;
use crate::{
    local::Node,
    plan::{Action, plan, same_bytes},
};

/// Whether a difference from the base is a change that somebody made.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Trust {
    /// Both sides have had the base. Only such a base is merged from.
    #[default]
    Agreed,
    /// There is no base, and the file was found in a directory that was wiped or rolled back.
    Leftover,
    /// The service had the base before it was reset, and may have lost it.
    EarlierHistory,
    /// The service only said that it had seen the write before.
    Remembered,
    /// A provider's schema refused the local bytes.
    Refused,
}

#[derive(Debug, Clone)]
pub struct Case {
    pub row: Row,
    /// What is on disk at its path.
    pub node: Node,
    /// Nothing, too, where the side is not known.
    pub remote: Option<Content>,
    pub base: Option<Content>,
    pub local: Option<Content>,
    pub trust: Trust,
}

impl Case {
    pub fn new(row: Row, node: Node, trust: Trust) -> Self {
        let [mut remote, base, local] = row.trees();
        if let Some(version) = row.remote.version() {
            let is_base =
                |base| remote != Some(base) && trust == Trust::Agreed && is_stand_in(base, version);
            if base.is_some_and(is_base) {
                remote = base;
            }
            // A service that did not mention the mode did not change it.
            let known = base.filter(|known| known.kind != Kind::Symlink);
            if let Some((remote, known)) =
                remote.as_mut().zip(known).filter(|_| version.omits_mode())
            {
                remote.kind = known.kind;
            }
        }
        Self { row, node, remote, base, local, trust }
    }

    pub fn action(&self) -> Action {
        match self.plan() {
            // A service that was never told the mode has none to give.
            Action::Chmod if self.row.remote.version().is_some_and(Version::omits_mode) => {
                Action::Upload
            }
            action => action,
        }
    }

    /// Whether the service may not know yet that the file is of this kind.
    pub fn is_news(row: &Row, kind: Kind) -> bool {
        let Some(version) = row.remote.version() else { return kind != Kind::File };
        let may_be_other = version.omits_mode() && row.base.is_some_and(|base| base.kind != kind);
        may_be_other || version.kind() != kind
    }

    fn plan(&self) -> Action {
        let Self { remote, base, local, .. } = *self;
        match self.trust {
            Trust::Agreed => plan(remote, base, local),
            _ if remote == local => Action::Agree,
            _ if same_bytes(remote, local) => plan(remote, base, local),
            // These bytes are nobody's edit, so the remote side wins, and they are kept as a copy.
            Trust::Leftover | Trust::Refused => plan(remote, local, local),
            _ if same_bytes(local, base) => plan(remote, base, local),
            // A restored backup lacks lines of the base. A merge would take that for a peer's edit.
            Trust::EarlierHistory | Trust::Remembered => plan(remote, None, local),
        }
    }

    /// Whether the base's bytes have been written again, as by a peer that renamed its copy to this name.
    pub fn is_claimed(&self) -> bool {
        let Row { remote, base_revision, .. } = &self.row;
        !matches!(&**base_revision, "" | UNKNOWN_REVISION)
            && self.base.is_some()
            && remote.revision().is_some_and(|it| it != base_revision)
    }

    /// Whether the service is known to have no such file, or is about to be asked if that is so.
    pub fn is_remote_absent(&self) -> bool {
        self.row.remote == Remote::Absent
    }
}

impl Paths {
    pub fn case(&self, path: &RelPath, node: Node) -> Case {
        Case::new(self.row(path).clone(), node, self.trust(path))
    }

    pub fn trust(&self, path: &RelPath) -> Trust {
        let (row, sight) = (self.row(path), self.sight(path));
        match row.base {
            _ if sight.refused => Trust::Refused,
            _ if !row.unvouched => Trust::Agreed,
            None => Trust::Leftover,
            Some(_) if sight.remembered => Trust::Remembered,
            Some(_) => Trust::EarlierHistory,
        }
    }

    /// Whether the row needs no work, as far as it knows.
    pub fn is_in_sync(row: &Row) -> bool {
        let [remote, base, local] = row.trees();
        let plain =
            !row.unconfirmed && !row.unvouched && !row.held && !row.renamed && row.intent.is_none();
        let is_silent = row.remote.version().is_some_and(Version::omits_mode);
        let has_base = remote == base || (is_silent && same_bytes(remote, base));
        plain && base.is_some() && has_base && local == base
    }
}

/// A user can remove a gap whose listing gave no hash. Its base then gets a hash that stands for
/// "whatever this revision holds", and that no other revision will have.
pub(super) fn content_or_stand_in(version: &Version) -> Content {
    let kind = if version.symlink { Kind::Symlink } else { Kind::File };
    version.content().unwrap_or(Content { hash: stand_in(version), kind })
}

pub(super) fn is_stand_in(base: Content, version: &Version) -> bool {
    base.hash == stand_in(version)
}

fn stand_in(version: &Version) -> Hash {
    Hash::of_parts(&[b"unfetched", version.revision.as_bytes()])
}
