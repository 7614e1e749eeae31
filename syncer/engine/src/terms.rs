//! Starting under other patterns than the rows were kept under, and storing the new ones.
//!
//! The row of an excluded file is not loaded, so nothing can happen to it. It stays in the index if it
//! has a base or an unfinished step, by which a later run without the pattern tells an edit from an old copy.

use std::collections::BTreeSet;

use relayfile_state::{
    RelPath,
    coverage::Terms,
    index::{Batch, Snapshot},
    row::{Awaited, Remote, Row},
};

use super::{execute::place::eviction, paths::Paths, scan::is_unchanged};
use crate::{
    Ledger,
    config::Config,
    local::{Disk, Node},
    patterns::Patterns,
    policy::refusal,
    scope::Scope,
};

/// What the next commit must bring to the index, beside the rows in memory.
#[derive(Debug, Default)]
pub struct Amendments {
    terms: Option<Terms>,
    rows: Vec<(RelPath, Option<Box<Row>>)>,
}

impl Amendments {
    /// Fits the snapshot to the scope, which gets its pins back. Returns also whether the patterns are others.
    pub fn adopt(
        (config, scope): (&Config, &mut Scope),
        ledger: &dyn Ledger,
        (snapshot, noted): (&mut Snapshot, &BTreeSet<RelPath>),
        disk: &mut dyn Disk,
    ) -> (Self, bool) {
        let (old, boot) = (snapshot.terms.clone(), ledger.boot());
        if old.lazy == scope.coverage().lazy {
            for pin in &old.pins {
                scope.pin(pin);
            }
        }
        let new = scope.terms();
        let has_changed = (&old.lazy, &old.exclude) != (&new.lazy, &new.exclude);
        let mut amendments = Self { terms: (new != old).then_some(new), rows: Vec::new() };
        // Such a path may have been synced before it was known for what it is. Both sides keep what they have.
        let is_barred = |path: &RelPath| refusal(path, &config.credential_files).is_some();
        let barred = snapshot.rows.extract_if(.., |(path, _)| is_barred(path));
        amendments.rows.extend(barred.map(|(path, _)| (path, None)));
        amendments.set_aside_excluded(scope, (snapshot, noted), disk);
        // Patterns that were stored were sound.
        let was_excluded = Patterns::new(&old.exclude).unwrap_or_default();
        for (path, row) in &mut snapshot.rows {
            let mark = snapshot.cache.get(path).filter(|it| it.may_go);
            let may_be_evicted = mark.is_some() && !noted.contains(path);
            let is_let_in = was_excluded.matches(path);
            if !may_be_evicted && !is_let_in {
                continue;
            }
            if is_let_in {
                // No event has been followed for it.
                row.unvouched |= row.awaited.take() == Some(Awaited::Write) && row.base.is_some();
                (row.remote, row.unconfirmed, row.held) = (Remote::Unknown, false, false);
            }
            match disk.stat(path.as_str()) {
                Ok(node @ (Node::File(_) | Node::Symlink(_))) => {
                    // A power cut can take the note of an eviction, and this may be a new file.
                    let has_rebooted = mark.is_some_and(|it| boot.is_none() || it.boot != boot);
                    let is_trusted = snapshot.meta.suspicion.is_none();
                    if may_be_evicted
                        && has_rebooted
                        && is_trusted
                        && !is_unchanged(row.local, node)
                    {
                        row.intent = Some(Box::new(eviction(row)));
                        row.base = None;
                    }
                }
                _ if !is_let_in && ledger.was_removed(path) => {}
                _ => {
                    **row = Row {
                        remote: row.remote.clone(),
                        unconfirmed: row.unconfirmed,
                        awaited: row.awaited,
                        ..Row::default()
                    }
                }
            }
            amendments.rows.push((path.clone(), (!row.is_spent()).then(|| row.clone())));
        }
        (amendments, has_changed)
    }

    fn set_aside_excluded(
        &mut self,
        scope: &Scope,
        (snapshot, noted): (&mut Snapshot, &BTreeSet<RelPath>),
        disk: &mut dyn Disk,
    ) {
        for (path, row) in snapshot.rows.extract_if(.., |(path, _)| scope.excludes(path)) {
            let is_of_use =
                row.moving_to().is_none() && (row.base.is_some() || row.intent.is_some());
            // No scan will compare it with a directory that may have been rolled back.
            let mut is_as_stored = || {
                Paths::is_in_sync(&row)
                    && disk.stat(path.as_str()).is_ok_and(|it| is_unchanged(row.local, it))
            };
            let stays = is_of_use && (snapshot.meta.suspicion.is_none() || is_as_stored());
            if noted.contains(&path) || !stays {
                self.rows.push((path, stays.then_some(row)));
            }
        }
    }

    /// Among them are the excluded paths that an earlier run was at work on.
    pub fn paths(&self) -> impl Iterator<Item = &RelPath> {
        self.rows.iter().map(|(path, _)| path)
    }

    pub fn set_terms(&mut self, terms: Terms) {
        self.terms = Some(terms);
    }

    pub fn is_empty(&self) -> bool {
        self.terms.is_none() && self.rows.is_empty()
    }

    /// Its rows go first, since those in memory are newer.
    pub fn add_to(&mut self, batch: &mut Batch) {
        batch.rows.splice(..0, std::mem::take(&mut self.rows));
        batch.terms = self.terms.take();
    }
}
