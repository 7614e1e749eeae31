//! Opening a mirror: from what is stored to an engine.

mod clones;
mod lineage;
mod migrate;
mod relocate;
mod takeover;

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use jiff::Timestamp;
use relayfile_state::{
    RelPath, RemoteRoot,
    changes::{Change, Origin},
    files::make_private_dir,
    identity::Epoch,
    index::{Batch, Index, IndexError, Snapshot},
    journal,
    meta::{Meta, Suspicion},
    ownership::RelayDir,
};

use self::{
    lineage::{Known, refuse_foreign, suspicion},
    migrate::{Found, migrate, move_bases},
    takeover::take_over,
};
use crate::{
    config::Config,
    engine::{Engine, Ledger, Past},
    history::{FolderArchive, Recorder},
    local::{Directory, Watcher},
    mirror::{Shared, kept},
    patterns::Patterns,
    policy::{Memory, Rules},
    running::{Inbox, commits::Committer, identity_file::IdentityFile, ledger::FolderLedger, now},
    upstream::{self, LastRun, Legacy},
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
    pub(crate) fn at(path: &Path) -> impl Fn(io::Error) -> Self {
        |error| Self::Io(path.to_owned(), error)
    }
}

pub struct Opened {
    pub engine: Engine,
    pub identity_file: Arc<IdentityFile>,
    /// What was taken over from upstream's binary, and is now in the index.
    pub adopted: Option<Legacy>,
    /// For a single run, when the directory was last said to be ready, if the index does not know that.
    pub was_ready: Option<Timestamp>,
}

pub(crate) fn open(
    shared: &Arc<Shared>,
    relay: &RelayDir,
    inbox: &Inbox,
) -> Result<Opened, StartError> {
    let Shared { config, safeguards, root, repository, .. } = &**shared;
    let folder = config.state_folder();
    let (in_mirror, in_state) = (StartError::at(&config.local_dir), StartError::at(&folder));
    let protected = Patterns::new(&safeguards.protect).map_err(StartError::Rules)?;
    let identity = IdentityFile::read(relay).map_err(&in_mirror)?;
    refuse_foreign(config, relay, identity.as_ref())?;
    make_private_dir(&folder).map_err(&in_state)?;
    let has_moved = relocate::carry_over(config, identity.as_ref()).map_err(&in_state)?;
    let (mut index, mut stored) = Index::open(&folder)?;
    if let Some(snapshot) = stored.as_mut().filter(|_| has_moved) {
        index.commit(&relocate::forget_missing(root, snapshot))?;
    }
    let mut disk = Directory::new(root.clone(), config.permissions, watcher(config, inbox))
        .map_err(&in_mirror)?;
    let marks =
        kept::load((config, &shared.scope), stored.as_ref(), &mut disk).map_err(&in_state)?;
    let rules = Rules::new(config, &shared.scope, Memory::new(marks)).map_err(StartError::Rules)?;
    let identity_file = Arc::new(IdentityFile::new(config, relay.clone()));
    let mut committer = Committer {
        folder: folder.clone(),
        index,
        root: root.clone(),
        identity_file: identity_file.clone(),
        inbox: inbox.clone(),
    };
    let adopted = upstream::load(config, root).map_err(&in_mirror)?;
    let known = Known::gather(&folder, root, stored.as_ref()).map_err(&in_state)?;
    let suspicion = suspicion(&folder, &known, identity.as_ref());

    // A copy of a ready mirror may lack files.
    let ready_at = LastRun::read(root).ready_at(config.sync_mode).filter(|_| !has_moved);
    let found = Found { identity: identity.as_ref(), stored: stored.as_ref(), suspicion };
    let migrated = match adopted {
        Some(_) => None,
        None => migrate(config, &found, &mut disk, &mut committer)?,
    };
    let (migrated, renamed) = migrated.map(|it| (it.snapshot, it.renamed)).unzip();
    let is_inherited = adopted.is_some() || migrated.is_some();

    let mut bases = Vec::new();
    let mut past = match (stored, &adopted) {
        _ if let Some(snapshot) = migrated => Past { snapshot, notes: Vec::new() },
        (stored, Some(legacy)) => {
            let stored = stored.unwrap_or_default();
            let taken = take_over(config, root, &mut disk, legacy, stored, &mut bases);
            begin_lineage(config, &mut committer, taken.map_err(&in_mirror)?)?
        }
        (Some(snapshot), None) if suspicion.is_none() => {
            if let Some(found) = &identity {
                identity_file.write(found.epoch, found.stepped).map_err(&in_mirror)?;
            }
            let notes =
                journal::read(&folder, snapshot.meta.epoch.generation).map_err(&in_state)?;
            Past { snapshot, notes }
        }
        (stored, None) => {
            let afresh = start_over(config, stored.unwrap_or_default(), suspicion);
            begin_lineage(config, &mut committer, afresh)?
        }
    };
    let face = shared.clone();
    let announce = Box::new(move |path: &_, change| {
        face.mount.as_ref().inspect(|mount| mount.announce(path, change));
    });
    let Meta { epoch, bootstrapped, .. } = past.snapshot.meta;
    let mirror = shared.clone();
    // All that a mirror on a branch sends is a publication of it.
    let attribute = Box::new(move |path: &RelPath, change: &Change| match change.from {
        Origin::Local => mirror.safeguards.branch.clone(),
        Origin::Remote => {
            mirror.client.author_of(mirror.config.root.join(path.as_str()), change.hash)
        }
    });
    let archive = FolderArchive::new(shared.history.clone(), root.clone(), announce, attribute);
    let recorder =
        Recorder::new(Box::new(archive), &shared.scope, relocate::born(&folder), bootstrapped);
    let mut ledger = FolderLedger::start(committer, epoch, recorder, shared).map_err(&in_state)?;
    for (path, bytes) in bases {
        ledger.save_base(&path, Some(bytes));
    }
    move_bases(&mut ledger, &past.snapshot, &renamed.unwrap_or_default());
    let meta = &mut past.snapshot.meta;
    if let Some(repository) = repository {
        // No event says which files a new head has, so a run that ended early may have missed them.
        meta.listed_at = None;
        if meta.reconciled_at.is_some() {
            repository.allow_empty();
        }
        if is_inherited && ready_at.is_some() {
            repository.trust_count();
        }
    }
    let is_trusted = meta.suspicion.is_none() && (is_inherited || identity.is_some());
    let was_ready = ready_at.filter(|_| is_trusted && !meta.bootstrapped && !config.live);
    let (disk, ledger) = (Box::new(disk), Box::new(ledger));
    let mut engine = Engine::new(
        (config.clone(), shared.scope.clone()),
        rules,
        disk,
        ledger,
        past,
        now(),
        fastrand::u64(..),
    );
    engine.set_safeguards(safeguards.review, protected);
    Ok(Opened { engine, identity_file, adopted, was_ready })
}

/// Commits the batch that makes the index into the snapshot, and gives the directory its new identity.
fn begin_lineage(
    config: &Config,
    committer: &mut Committer,
    (snapshot, batch): (Snapshot, Batch),
) -> Result<Past, StartError> {
    let Committer { folder, index, identity_file, .. } = committer;
    let mark = || {
        identity_file.write(snapshot.meta.epoch, false).map_err(StartError::at(&config.local_dir))
    };
    journal::remove(folder, |_| true).map_err(StartError::at(folder))?;
    // Whichever is written second, a crash in between must lead to this same judgement.
    if snapshot.meta.suspicion.is_none() {
        mark()?;
    }
    index.commit(&batch)?;
    mark()?;
    Ok(Past { snapshot, notes: Vec::new() })
}

fn watcher(config: &Config, inbox: &Inbox) -> Option<Watcher> {
    if !config.live {
        return None;
    }
    let inbox = inbox.clone();
    let remedy = "local changes are found by slower scans; raise fs.inotify.max_user_instances";
    Watcher::start(move |hints| inbox.tell(|engine| engine.on_hints(hints)))
        .inspect_err(|error| tracing::warn!("cannot watch the directory ({error}), so {remedy}"))
        .ok()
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
