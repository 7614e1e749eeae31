//! `.relay/identity.json`, which ties a directory to its index and names its owner's state folder.
//!
//! It advances just before each commit of the index, and before the first step after one. So a
//! directory whose identity is missing, older or foreign was wiped, rolled back or reused.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::RemoteRoot;

pub const FORMAT_VERSION: u32 = 1;
/// Marks a cloned repository that is shown under its real names. The fields are those of format 1,
/// whose builds would take every file for renamed, and so must refuse the directory.
pub const REAL_NAMES_VERSION: u32 = 2;
/// The file's name inside `.relay/`.
pub const FILE_NAME: &str = "identity.json";

/// Whoever can write in the mirror can write this file: check what it names before trusting it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Identity {
    pub version: u32,
    pub workspace_id: String,
    pub remote_root: RemoteRoot,
    #[serde(flatten)]
    pub epoch: Epoch,
    /// Whether a step has been journalled since that commit.
    #[serde(default)]
    pub stepped: bool,
    /// Holds the index, and the control socket while a process owns the directory.
    pub state_folder: PathBuf,
}

/// One commit of one index.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Epoch {
    pub index_id: u32,
    pub generation: u64,
}

/// How a directory stands to an index.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Lineage {
    Same,
    /// The directory was wiped, rolled back or reused: gaps are not deletions, nor old bytes edits.
    DirectoryBehind,
    /// The index was rolled back, so its bases are out of date.
    IndexBehind,
}

impl Epoch {
    pub fn lineage_of(self, directory: Epoch) -> Lineage {
        let ours = Some(directory).filter(|directory| directory.index_id == self.index_id);
        match ours.and_then(|directory| directory.generation.checked_sub(self.generation)) {
            None => Lineage::DirectoryBehind,
            // One ahead is a crash between the two writes.
            Some(0 | 1) => Lineage::Same,
            Some(_) => Lineage::IndexBehind,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_same_or_next_generation_of_the_same_index_is_trusted() {
        let epoch = |index_id, generation| Epoch { index_id, generation };
        for (directory, lineage) in [
            (epoch(1, 5), Lineage::Same),
            (epoch(1, 6), Lineage::Same),
            (epoch(1, 7), Lineage::IndexBehind),
            (epoch(1, 4), Lineage::DirectoryBehind),
            (epoch(2, 5), Lineage::DirectoryBehind),
        ] {
            assert_eq!(epoch(1, 5).lineage_of(directory), lineage, "{directory:?}");
        }
    }
}
