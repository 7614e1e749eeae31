//! Opening a mirror: judging whether the directory and the index belong together, and building the engine.

use std::{
    fs::DirBuilder,
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use relayfile_state::{
    RELAY_DIR, RemoteRoot,
    identity::{self, Epoch, Identity, Lineage},
    index::{Batch, Index, IndexError, Snapshot},
    journal,
    meta::{Meta, Suspicion},
    ownership::RelayDir,
    report,
};
use serde::Deserialize;

use super::{
    driver::{Inbox, now},
    keeper::Keeper,
    relocate,
    rooting::Rooting,
    takeover::take_over,
};
use crate::{
    config::Config,
    engine::{Engine, Ledger, Past},
    local::{self, Directory, Root, Rules, Watcher},
    upstream::{self, Legacy},
};

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(
        "{dir} mirrors {root} of workspace {workspace}; use another --local-dir, or empty this one, .relay/ included"
    )]
    Foreign { dir: PathBuf, workspace: String, root: RemoteRoot },
    #[error("{0} was written by a newer relayfile-mount; run that one")]
    Newer(PathBuf),
    #[error("{0}")]
    Rules(String),
    #[error(transparent)]
    Index(#[from] IndexError),
    #[error("cannot use {0}: {1}; check its permissions and free space")]
    Io(PathBuf, #[source] io::Error),
}

impl StartError {
    pub(super) fn at(path: &Path) -> impl Fn(io::Error) -> Self {
        |error| Self::Io(path.to_owned(), error)
    }
}

pub struct Opened {
    pub engine: Engine,
    pub rooting: Arc<Rooting>,
    /// What was taken over from upstream's binary, and is now in the index.
    pub adopted: Option<Legacy>,
}

pub fn open(
    config: &Config,
    root: &Root,
    relay: &RelayDir,
    inbox: &Inbox,
) -> Result<Opened, StartError> {
    let folder = config.state_folder();
    let (in_mirror, in_state) = (StartError::at(&config.local_dir), StartError::at(&folder));
    let rules = Rules::new(&config.ignore, config.gitignore).map_err(StartError::Rules)?;
    let identity = Rooting::read(relay).map_err(&in_mirror)?;
    refuse_foreign(config, relay, identity.as_ref())?;
    DirBuilder::new().recursive(true).mode(0o700).create(&folder).map_err(&in_state)?;
    if let Some(previous) = identity.as_ref().map(|identity| &identity.state_folder) {
        relocate::carry_over(previous, &folder).map_err(&in_state)?;
    }
    let (mut index, stored) = Index::open(&folder)?;
    let mut disk = Directory::new(root.clone(), config.permissions, watcher(config, inbox))
        .map_err(&in_mirror)?;
    let rooting = Arc::new(Rooting::new(config, relay.clone()));
    let adopted = upstream::load(config, root).map_err(&in_mirror)?;
    let known = Known {
        index: stored.as_ref().map(|stored| stored.meta.epoch),
        journal: journal::latest(&folder).map_err(&in_state)?,
        // With no identity, nothing was ever synced.
        synced_until: root
            .stat(&Path::new(RELAY_DIR).join(identity::FILE_NAME))
            .map_or(i64::MIN, |stat| local::stamp(&stat).mtime),
    };
    let suspicion = suspicion(&folder, &known, identity.as_ref());

    let mut bases = Vec::new();
    let past = match (stored, &adopted) {
        (Some(snapshot), None) if suspicion.is_none() => {
            identity
                .map_or(Ok(()), |found| rooting.write(found.epoch, found.stepped))
                .map_err(&in_mirror)?;
            Past {
                notes: journal::read(&folder, snapshot.meta.epoch.generation).map_err(&in_state)?,
                snapshot,
            }
        }
        (stored, legacy) => {
            let stored = stored.unwrap_or_default();
            let (snapshot, batch) = match legacy {
                Some(legacy) => take_over(config, root, &mut disk, legacy, stored, &mut bases)
                    .map_err(&in_mirror)?,
                None => start_over(config, stored, suspicion),
            };
            journal::remove(&folder, |_| true).map_err(&in_state)?;
            // Whichever is written second, a crash in between must lead to this same judgement.
            if snapshot.meta.suspicion.is_none() {
                rooting.write(snapshot.meta.epoch, false).map_err(&in_mirror)?;
            }
            index.commit(&batch)?;
            rooting.write(snapshot.meta.epoch, false).map_err(&in_mirror)?;
            Past { snapshot, notes: Vec::new() }
        }
    };
    let epoch = past.snapshot.meta.epoch;
    let mut keeper =
        Keeper::start(&folder, index, epoch, root.clone(), rooting.clone(), inbox.clone())
            .map_err(&in_state)?;
    bases.into_iter().for_each(|(path, bytes)| keeper.save_base(&path, Some(bytes)));
    let engine = Engine::new(
        config.clone(),
        rules,
        Box::new(disk),
        Box::new(keeper),
        past,
        now(),
        fastrand::u64(..),
    );
    Ok(Opened { engine, rooting, adopted })
}

fn watcher(config: &Config, inbox: &Inbox) -> Option<Watcher> {
    let inbox = inbox.clone();
    let started = config
        .live
        .then(|| Watcher::start(move |hints| inbox.tell(|engine| engine.on_hints(hints))))?;
    let remedy = "local changes are found by slower scans; raise fs.inotify.max_user_instances";
    started
        .inspect_err(|error| tracing::warn!("cannot watch the directory ({error}), so {remedy}"))
        .ok()
}

/// Upstream's binary leaves no identity, but its `state.json` names the same two things.
fn refuse_foreign(
    config: &Config,
    relay: &RelayDir,
    identity: Option<&Identity>,
) -> Result<(), StartError> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Owner {
        workspace_id: String,
        remote_root: RemoteRoot,
    }
    let dir = config.local_dir.clone();
    let owner = match identity {
        Some(identity) if identity.version > identity::FORMAT_VERSION => {
            return Err(StartError::Newer(dir));
        }
        Some(identity) => Some(Owner {
            workspace_id: identity.workspace_id.clone(),
            remote_root: identity.remote_root.clone(),
        }),
        None => relay
            .read(report::FILE_NAME)
            .map_err(StartError::at(&dir))?
            .and_then(|state| serde_json::from_slice(&state).ok()),
    };
    match owner
        .filter(|owner| owner.workspace_id != config.workspace || owner.remote_root != config.root)
    {
        Some(Owner { workspace_id: workspace, remote_root: root }) => {
            Err(StartError::Foreign { dir, workspace, root })
        }
        None => Ok(()),
    }
}

/// What a directory's identity is judged by.
struct Known {
    index: Option<Epoch>,
    /// The newest generation that steps were journalled after.
    journal: Option<u64>,
    /// When the identity was last written.
    synced_until: i64,
}

fn suspicion(folder: &Path, known: &Known, identity: Option<&Identity>) -> Option<Suspicion> {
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

/// A new lineage, which no older copy of the directory can claim.
pub fn new_meta() -> Meta {
    Meta { epoch: Epoch { index_id: fastrand::u32(..), generation: 0 }, ..Meta::default() }
}

/// The rows stay, so that a file which still has its base's bytes needs no copy when it is replaced.
fn start_over(
    config: &Config,
    mut snapshot: Snapshot,
    suspicion: Option<Suspicion>,
) -> (Snapshot, Batch) {
    if suspicion == Some(Suspicion::OldDirectory) {
        let dir = config.local_dir.display();
        tracing::warn!(
            "{dir} was wiped, rolled back or reused; nothing in it is sent, and what differs goes to .relay/conflicts/"
        );
    }
    let sync_mode = std::mem::take(&mut snapshot.meta.sync_mode);
    snapshot.meta =
        Meta { suspicion: suspicion.max(snapshot.meta.suspicion), sync_mode, ..new_meta() };
    let batch = Batch { meta: snapshot.meta.clone(), ..Batch::default() };
    (snapshot, batch)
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
