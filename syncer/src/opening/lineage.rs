//! Judging whether a directory and an index belong together.

use std::{io, path::Path};

use relayfile_state::{
    RELAY_DIR, RemoteRoot,
    identity::{self, Epoch, Identity, Lineage},
    index::Snapshot,
    journal,
    meta::Suspicion,
    ownership::RelayDir,
    report,
};
use serde::Deserialize;

use super::StartError;
use crate::{
    config::Config,
    local::{Root, stamp},
};

/// What a directory says that it mirrors.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Claim {
    workspace_id: String,
    remote_root: RemoteRoot,
}

/// Upstream's binary leaves no identity, but its `state.json` names the same two things.
pub fn refuse_foreign(
    config: &Config,
    relay: &RelayDir,
    identity: Option<&Identity>,
) -> Result<(), StartError> {
    let dir = config.local_dir.clone();
    let claim = match identity.cloned() {
        Some(identity) if identity.version > identity::REAL_NAMES_VERSION => {
            return Err(StartError::Newer(dir));
        }
        Some(Identity { workspace_id, remote_root, .. }) => {
            Some(Claim { workspace_id, remote_root })
        }
        None => {
            let state = relay.read(report::FILE_NAME).map_err(StartError::at(&dir))?;
            state.and_then(|state| serde_json::from_slice(&state).ok())
        }
    };
    match claim {
        Some(Claim { workspace_id: workspace, remote_root: root })
            if workspace != config.workspace || root != config.root =>
        {
            Err(StartError::Foreign { dir, workspace, root })
        }
        _ => Ok(()),
    }
}

/// What a directory's identity is judged by.
pub struct Known {
    index: Option<Epoch>,
    /// The newest generation that steps were journalled after.
    journal: Option<u64>,
    /// When the identity was last written.
    synced_until: i64,
}

impl Known {
    pub fn gather(folder: &Path, root: &Root, stored: Option<&Snapshot>) -> io::Result<Self> {
        let identity = root.stat(&Path::new(RELAY_DIR).join(identity::FILE_NAME));
        Ok(Self {
            index: stored.map(|stored| stored.meta.epoch),
            journal: journal::latest(folder)?,
            // With no identity, nothing was ever synced.
            synced_until: identity.map_or(i64::MIN, |stat| stamp(&stat).mtime),
        })
    }
}

/// Nothing, for a directory that is as the index left it, and for a first run.
pub fn suspicion(folder: &Path, known: &Known, identity: Option<&Identity>) -> Option<Suspicion> {
    let Some(identity) = identity else { return known.index.map(|_| Suspicion::OldDirectory) };
    // A state folder's name is made from its directory's path.
    let made_here = identity.state_folder.file_name() == folder.file_name();
    let saw_every_step = known
        .journal
        .is_none_or(|latest| (identity.epoch.generation, identity.stepped) >= (latest, true));
    let old_index = Some(Suspicion::OldIndex { synced_until: known.synced_until });
    match known.index.map(|index| index.lineage_of(identity.epoch)) {
        Some(Lineage::Same) if saw_every_step => None,
        Some(Lineage::IndexBehind) => old_index,
        // The index is lost, or the directory has been run with another --state-dir since.
        None if made_here => old_index,
        Some(Lineage::DirectoryBehind) if made_here && identity.state_folder != folder => old_index,
        _ => Some(Suspicion::OldDirectory),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_directory_is_trusted_as_far_as_its_identity_goes() {
        let epoch = |index_id, generation| Epoch { index_id, generation };
        let (old_directory, old_index) =
            (Some(Suspicion::OldDirectory), Some(Suspicion::OldIndex { synced_until: 7 }));
        for (case, index, directory, expected) in [
            ("a first run", None, None, None),
            ("a restart", Some(epoch(1, 5)), Some((epoch(1, 5), "/state/id")), None),
            ("a lost index", None, Some((epoch(1, 5), "/state/id")), old_index),
            (
                "a rollback to before a journalled step",
                Some(epoch(3, 5)),
                Some((epoch(3, 5), "/state/id")),
                old_directory,
            ),
            ("a wiped directory", Some(epoch(1, 5)), None, old_directory),
            (
                "a directory rolled back",
                Some(epoch(1, 5)),
                Some((epoch(1, 4), "/state/id")),
                old_directory,
            ),
            ("a copy of another mirror", None, Some((epoch(2, 5), "/state/other")), old_directory),
            (
                "an index rolled back",
                Some(epoch(1, 5)),
                Some((epoch(1, 9), "/state/id")),
                old_index,
            ),
            (
                "a run with another state directory",
                Some(epoch(1, 5)),
                Some((epoch(2, 1), "/elsewhere/id")),
                old_index,
            ),
        ] {
            let identity = directory.map(|(epoch, folder)| Identity {
                version: identity::FORMAT_VERSION,
                workspace_id: "ws".into(),
                remote_root: RemoteRoot::new("/").unwrap(),
                epoch,
                stepped: false,
                state_folder: folder.into(),
            });
            let journal = case.contains("journalled").then_some(5);
            let known = Known { index, journal, synced_until: 7 };
            assert_eq!(
                suspicion("/state/id".as_ref(), &known, identity.as_ref()),
                expected,
                "{case}"
            );
        }
    }
}
