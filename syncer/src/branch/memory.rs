//! What a mirror and its branch last agreed on.
//!
//! It is kept in `.relay/`, so that a wipe or a rollback takes it along with the files. Without it every
//! difference counts as a change of both sides, which loses nothing.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use relayfile_state::{Hash, RelPath, row::Revision};
use serde::{Deserialize, Serialize};

use super::{
    envelope::Envelope,
    registry::Record,
    shelf::{Markers, Slot},
};
use crate::{engine::branch::Change, remote::Failure};

pub const FILE: &str = "branch-v1.json";

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Memory {
    pub name: String,
    pub is_loaded: bool,
    pub record: Option<Record>,
    pub paths: BTreeMap<RelPath, Known>,
    /// Whether the fork has been looked at since the start, and since anything went wrong.
    #[serde(skip)]
    pub is_fresh: bool,
    /// How many goals had been asked for when the last such look began.
    #[serde(skip)]
    pub asks_seen: u64,
    #[serde(skip)]
    pub markers: Markers,
    /// Those that have been read, and may yet be adopted.
    #[serde(skip)]
    pub envelopes: BTreeMap<RelPath, Envelope>,
    /// The paths that the token may not read.
    #[serde(skip)]
    pub hidden: BTreeSet<RelPath>,
    /// Those whose envelopes the service takes only without their bases.
    #[serde(skip)]
    pub too_large: BTreeSet<RelPath>,
    /// The changes that the service will not take. Only a flush tries them again.
    #[serde(skip)]
    pub refused: BTreeMap<RelPath, (Option<Change>, Failure)>,
    /// What the file holds.
    #[serde(skip)]
    pub saved: Option<Hash>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Known {
    pub agreed: Option<Change>,
    /// A write that is not confirmed, and whose path must be read before the next.
    pub sending: Option<Sending>,
    pub shelved: Option<Shelved>,
}

#[derive(Serialize, Deserialize)]
pub struct Sending {
    pub change: Option<Change>,
}

/// What the fork shows at a path.
#[derive(Serialize, Deserialize)]
pub struct Shelved {
    pub change: Option<Change>,
    pub revision: Option<Revision>,
    /// The hash that its marker should have. Nothing, where the fork shows the workspace.
    pub mark: Option<Hash>,
}

impl Memory {
    pub fn new(name: &str) -> Self {
        Self { name: name.into(), ..Self::default() }
    }

    pub fn recall(json: &[u8], name: &str, is_trusted: bool) -> Result<Option<Self>, String> {
        match serde_json::from_slice::<Self>(json).ok() {
            Some(memory) if memory.name == name && is_trusted => Ok(Some(memory)),
            Some(Self { name: other, paths, .. })
                if other != name && paths.values().any(|it| it.agreed.is_some()) =>
            {
                Err(format!(
                    "the mirror has the changes of branch {other}; pass --branch {other}, or use \
                     another --local-dir"
                ))
            }
            _ => Ok(None),
        }
    }

    /// Whether the branch is loaded, and when it expires.
    pub fn status(&self) -> (bool, Option<Timestamp>) {
        (self.is_loaded, self.record.as_ref().map(|it| it.fork.expires_at))
    }

    pub fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("its keys are strings")
    }

    /// A fork of another line has never had our changes, so it cannot have dropped them.
    pub fn follow(&mut self, record: Record) {
        let earlier = self.record.as_ref();
        if earlier.is_none_or(|it| it.line != record.line) {
            self.paths.clear();
        }
        if earlier.is_none_or(|it| it.fork.id != record.fork.id) {
            self.paths.values_mut().for_each(|known| known.shelved = None);
        }
        self.record = Some(record);
    }

    /// The paths that must be read, now that these are the markers.
    pub fn unread(&self, markers: &Markers) -> Vec<RelPath> {
        let is_stale = |path: &RelPath| {
            let Some(Known { sending: None, shelved: Some(shelved), agreed }) =
                self.paths.get(path)
            else {
                return true;
            };
            let is_at_hand = shelved.change == *agreed || self.envelopes.contains_key(path);
            !is_at_hand || shelved.mark != markers.get(path).and_then(|it| it.hash)
        };
        let paths: BTreeSet<_> = markers.keys().chain(self.paths.keys()).collect();
        paths.into_iter().filter(|path| is_stale(path)).cloned().collect()
    }

    pub fn take_in(&mut self, path: RelPath, slot: Slot) {
        self.hidden.remove(&path);
        let known = self.paths.entry(path.clone()).or_default();
        let sending = known.sending.take();
        known.shelved = match slot {
            Slot::Envelope(envelope, revision, mark) => {
                let change = envelope.change.clone();
                if sending.is_some_and(|it| it.change == change) {
                    known.agreed = change.clone();
                }
                self.envelopes.extend((change != known.agreed).then_some((path, envelope)));
                Some(Shelved { change, revision: Some(revision), mark: Some(mark) })
            }
            // An envelope is never removed, so this one was lost, and not dropped.
            Slot::Empty(revision) => {
                known.agreed = None;
                Some(Shelved { change: None, revision, mark: None })
            }
            Slot::Hidden => {
                self.hidden.insert(path);
                None
            }
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_opens_whole() {
        let json = include_bytes!("memory-v1.json");
        let memory: Memory = serde_json::from_slice(json).unwrap();
        let value = |json| serde_json::from_slice::<serde_json::Value>(json).unwrap();
        assert_eq!(value(&memory.to_json()), value(json));
    }
}
