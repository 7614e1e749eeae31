//! What a change of one path on disk is to be, as functions of values.

use std::io;

use bytes::Bytes;
use relayfile_state::{
    Hash, RelPath,
    row::{Content, Intent, Kind, Revision},
};

use super::{
    Copy,
    aside::{Keep, name_aside},
};
use crate::{
    chores::Put,
    clock::Tick,
    local::Semblance,
    local::{NewMode, Node, SYMLINK_IN_THE_WAY},
    paths::{Case, Trust},
};

/// What shows that the service has moved on from a file's bytes, and has not lost them.
#[derive(Debug, Clone, Copy, Default)]
pub struct Succession {
    /// No event has shown it, and none is to come.
    pub is_unannounced: bool,
    /// Set if an event is still to come for what replies had shown by this tick.
    pub awaited: Option<Tick>,
    /// The user has renamed the file onto its twin, so the service has never had this one here.
    pub is_unsent_name: bool,
}

/// What becomes of local bytes that are unchanged or merged, when `new` replaces them.
pub fn keep_for(case: &Case, succession: Succession, new: Option<&[u8]>) -> Keep {
    let Succession { is_unannounced, awaited, is_unsent_name } = succession;
    let is_unsent = is_unsent_name && case.local == case.base;
    let is_appended_to = || match (case.node, case.local, new) {
        (Node::File(stamp), Some(local), Some(new)) => {
            new.get(..stamp.size as usize).is_some_and(|start| Hash::of(start) == local.hash)
        }
        _ => false,
    };
    match (case.trust, awaited) {
        (Trust::Refused, _) => Keep::As(Copy::Invalid),
        (Trust::Leftover, _) => Keep::As(Copy::Conflict),
        (Trust::Agreed, None) if !is_unannounced && !is_unsent => Keep::Spare,
        _ if is_appended_to() => Keep::Spare,
        (trust, _) if is_unsent || trust == Trust::EarlierHistory => Keep::As(Copy::Conflict),
        (Trust::Agreed, Some(tick)) if !is_unannounced => Keep::Until(tick),
        _ => Keep::Pinned,
    }
}

/// A file to put at a path, and the remote version that it stands for.
#[derive(Debug)]
pub struct Replacement {
    pub bytes: Bytes,
    pub mode: NewMode,
    pub local: Content,
    pub remote: Bytes,
    pub base: Content,
    pub revision: Revision,
}

impl Replacement {
    /// Puts `remote`, or its merge, in the place of the case's file. `new_mode` says what permission bits
    /// become there. Nothing, if the remote version is not known.
    pub fn new(
        case: &Case,
        remote: &Bytes,
        merged: Option<Vec<u8>>,
        new_mode: impl FnOnce(Option<u16>) -> NewMode,
    ) -> Option<Self> {
        let (base, version) = case.remote.zip(case.row.remote.version())?;
        // A file keeps its mode unless the service has changed it.
        let kind_of = |side: Option<Content>| side.map(|content| content.kind);
        let unchanged = version.mode.is_none() || kind_of(case.base) == kind_of(case.remote);
        let (bits, kind) = match kind_of(case.row.local.content()) {
            Some(kept) if unchanged && kept != Kind::Symlink => (None, kept),
            _ => (version.mode, Kind::of_file(version.mode.unwrap_or(0).into())),
        };
        let kind = if version.symlink { Kind::Symlink } else { kind };
        Some(Self {
            mode: NewMode { durable: merged.is_some(), ..new_mode(bits) },
            local: Content { hash: merged.as_ref().map_or(base.hash, Hash::of), kind },
            bytes: merged.map_or_else(|| remote.clone(), Bytes::from),
            remote: remote.clone(),
            base,
            revision: version.revision.clone(),
        })
    }

    pub fn is_merge(&self) -> bool {
        self.local.hash != self.base.hash
    }
}

/// A change of one path, from its first note until its outcome is known.
#[derive(Debug)]
pub struct Swap {
    /// As it was planned from.
    pub case: Case,
    pub new: Option<Replacement>,
    pub aside: Option<String>,
    pub keep: Keep,
    /// Whether the service was reset while a chore was making it.
    pub outlived_history: bool,
}

impl Swap {
    pub fn new(
        path: &RelPath,
        case: Case,
        new: Option<Replacement>,
        keep: Keep,
        random: u32,
    ) -> Self {
        // Until a merge is in place, the file that it replaces is the only one with the user's lines.
        let meanwhile = if new.as_ref().is_some_and(Replacement::is_merge) {
            Keep::As(Copy::Conflict)
        } else {
            keep
        };
        let new_hash = new.as_ref().map(|new| new.local.hash);
        let aside = case.local.map(|old| name_aside(path, (old.hash, new_hash), meanwhile, random));
        Self { case, new, aside, keep, outlived_history: false }
    }

    /// The write that makes it, unless it is a removal.
    pub fn put(
        &self,
        path: &RelPath,
        look: impl FnOnce(&Replacement) -> Option<Semblance>,
    ) -> Option<Put> {
        let new @ Replacement { bytes, mode, local, .. } = self.new.as_ref()?;
        Some(Put {
            path: path.clone(),
            bytes: bytes.clone(),
            symlink: local.kind == Kind::Symlink,
            mode: *mode,
            aside: self.aside.clone(),
            look: look(new),
        })
    }

    /// Whether the error only says that the disk is no longer as it was planned from.
    pub fn is_outdated_by(&self, error: &io::Error) -> bool {
        match error.kind() {
            io::ErrorKind::AlreadyExists | io::ErrorKind::NotFound => true,
            io::ErrorKind::NotADirectory => {
                self.case.node == Node::Absent && self.case.local.is_none()
            }
            _ => error.raw_os_error() == Some(SYMLINK_IN_THE_WAY),
        }
    }

    /// Whether the file that is now aside looks as it did in the plan. The move itself changes its ctime.
    pub fn has_moved_as_planned(&self, moved: Node) -> bool {
        let look = |node| match node {
            Node::File(it) | Node::Symlink(it) => Some((it.inode, it.size, it.mtime)),
            _ => None,
        };
        look(moved) == look(self.case.node)
    }

    pub fn on_reset(&mut self) {
        (self.keep, self.outlived_history) = (Keep::As(Copy::Conflict), true);
    }

    pub fn size(&self) -> usize {
        self.new.as_ref().map_or(0, |new| new.bytes.len())
    }

    pub fn aside(&self) -> Option<&String> {
        self.aside.as_ref()
    }

    pub fn intent(&self, is_done: bool) -> Intent {
        let (local, base) = self.new.as_ref().map(|new| (new.local, new.base)).unzip();
        let revision = self.new.as_ref().map(|new| new.revision.clone());
        Intent::Place {
            local,
            base,
            revision,
            doubt: self.case.row.sending().cloned().filter(|_| !is_done),
            is_done,
        }
    }
}

#[cfg(test)]
mod tests {
    use relayfile_state::row::{Local, Row, Stamp};

    use super::*;

    #[test]
    fn each_replaced_file_is_kept_as_it_needs() {
        let content = Content { hash: Hash::of("1\n"), kind: Kind::File };
        let row = Row {
            base: Some(content),
            local: Local::File { content, stamp: None },
            ..Row::default()
        };
        let node = Node::File(Stamp { inode: 1, size: 2, mtime: 0, ctime: 0 });
        let shown = Succession::default();
        let awaited = Succession { awaited: Some(7), ..shown };
        let unannounced = Succession { is_unannounced: true, ..awaited };
        let renamed = Succession { is_unsent_name: true, ..shown };
        let conflict = Keep::As(Copy::Conflict);
        for (name, trust, succession, new, keep) in [
            ("a peer's edit", Trust::Agreed, shown, "2\n", Keep::Spare),
            ("before its event", Trust::Agreed, awaited, "2\n", Keep::Until(7)),
            ("with no event", Trust::Agreed, unannounced, "2\n", Keep::Pinned),
            ("an append", Trust::Agreed, unannounced, "1\n2\n", Keep::Spare),
            ("over a twin", Trust::Agreed, renamed, "2\n", conflict),
            ("after a reset", Trust::EarlierHistory, shown, "2\n", conflict),
            ("a repeated write", Trust::Remembered, shown, "2\n", Keep::Pinned),
            ("a leftover", Trust::Leftover, shown, "1\n2\n", conflict),
        ] {
            let case = Case::new(row.clone(), node, trust);
            assert_eq!(keep_for(&case, succession, Some(new.as_bytes())), keep, "{name}");
        }
    }
}
