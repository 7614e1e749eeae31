//! Running the migration of a clone's mirror to real names, in the order that a crash may interrupt.

use relayfile_state::{
    RelPath,
    identity::{self, Identity},
    index::Snapshot,
    journal,
    meta::Suspicion,
};

use super::{
    StartError,
    clones::migration::{Plan, draw_up},
};
use crate::{
    config::Config, engine::Ledger, local::Disk, remote::repository::Contents,
    running::commits::Committer,
};

/// What the opening of a mirror has found.
pub struct Found<'a> {
    pub identity: Option<&'a Identity>,
    pub stored: Option<&'a Snapshot>,
    pub suspicion: Option<Suspicion>,
}

pub struct Migrated {
    /// The index as it now is.
    pub snapshot: Snapshot,
    /// The old and the new path of each row.
    pub renamed: Vec<(RelPath, RelPath)>,
}

/// Nothing, for a mirror that needs no migration.
pub fn migrate(
    config: &Config,
    found: &Found<'_>,
    disk: &mut impl Disk,
    committer: &mut Committer,
) -> Result<Option<Migrated>, StartError> {
    let Some(contents) = Contents::at(&config.root) else { return Ok(None) };
    let Committer { folder, index, root, identity_file, .. } = committer;
    let (in_mirror, in_state) = (StartError::at(&config.local_dir), StartError::at(folder));
    let version = found.identity.map(|identity| identity.version);
    let has_begun = version == Some(identity::REAL_NAMES_VERSION);
    let unfinished = if has_begun { Plan::load(root).map_err(&in_mirror)? } else { None };
    if has_begun && unfinished.is_none() {
        return Ok(None);
    }
    let mut old = found.stored.cloned().unwrap_or_default();
    let notes = journal::read(folder, old.meta.epoch.generation).map_err(&in_state)?;
    // The journal names the old paths too, so its steps go into the rows.
    journal::replay(&mut old, notes);
    let mut plan = match unfinished {
        Some(plan) => plan,
        None => {
            let plan = draw_up(&contents, &old, version.is_some(), found.suspicion, config, disk);
            let Some(plan) = plan.map_err(&in_mirror)? else { return Ok(None) };
            tracing::info!("giving the files of this clone their real names");
            plan.save(root).map_err(&in_mirror)?;
            plan
        }
    };
    let epoch = plan.meta(&old.meta).epoch;
    identity_file.write(epoch, false).map_err(&in_mirror)?;
    let snapshot = match found.stored.filter(|stored| stored.meta.epoch == epoch) {
        Some(committed) => committed.clone(),
        None => {
            plan.move_files(&contents, root, disk).map_err(&in_mirror)?;
            let (snapshot, batch) = plan.rewrite(old, disk);
            index.commit(&batch)?;
            snapshot
        }
    };
    journal::remove(folder, |_| true).map_err(&in_state)?;
    Plan::retire(root).map_err(&in_mirror)?;
    let renamed = plan.renamed().map(|(from, to)| (from.clone(), to.clone())).collect();
    Ok(Some(Migrated { snapshot, renamed }))
}

/// Merge bases are kept by path.
pub fn move_bases(ledger: &mut impl Ledger, snapshot: &Snapshot, renamed: &[(RelPath, RelPath)]) {
    for (from, to) in renamed.iter().filter(|(from, to)| from != to) {
        let at = snapshot.rows.binary_search_by(|(path, _)| path.cmp(to));
        let base = at.ok().and_then(|at| snapshot.rows[at].1.base);
        if let Some(bytes) = base.and_then(|base| ledger.load_base(from, base.hash)) {
            ledger.save_base(to, Some(bytes.into()));
            ledger.save_base(from, None);
        }
    }
}
