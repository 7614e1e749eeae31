//! Starting under other patterns than the rows were kept under, and storing the new ones.
//!
//! The row of an excluded file is not loaded, so nothing can happen to it. It stays in the index if it
//! has a base, by which a later run without the pattern tells an edit from an old copy.

use std::collections::BTreeSet;

use relayfile_state::{
    Hash, RelPath,
    coverage::{Supplement, Terms},
    index::Batch,
    row::{Local, Row},
};

use super::Past;
use crate::{
    local::{Disk, Node},
    patterns::Patterns,
    scope::Scope,
};

/// What the next commit must bring to the index, beside the rows in memory.
#[derive(Debug, Default)]
pub struct Amendments {
    terms: Option<Terms>,
    rows: Vec<(RelPath, Option<Box<Row>>)>,
}

impl Amendments {
    /// Fits `past` to the scope, which gets its pins back. Returns also whether the patterns are others.
    pub fn adopt(
        scope: &mut Scope,
        stored: &Supplement,
        past: &mut Past,
        disk: &mut dyn Disk,
    ) -> (Self, bool) {
        let old = stored.terms.clone().unwrap_or_default();
        if old.lazy == scope.coverage().lazy {
            for pin in &old.pins {
                scope.pin(pin);
            }
        }
        let new = scope.terms();
        let has_changed = (&old.lazy, &old.exclude) != (&new.lazy, &new.exclude);
        let mut amendments = Self { terms: (new != old).then_some(new), rows: Vec::new() };
        amendments.set_aside_excluded(scope, past);
        // Patterns that were stored were sound.
        let was_excluded = Patterns::new(&old.exclude).unwrap_or_default();
        let noted: BTreeSet<_> = past.notes.iter().map(|note| &note.path).collect();
        for (path, row) in &mut past.snapshot.rows {
            let is_marked = stored.files.get(path).into_iter().flatten().any(|it| it.may_go);
            let may_be_evicted = is_marked && !noted.contains(path);
            let is_let_in = was_excluded.matches(path);
            if !may_be_evicted && !is_let_in {
                continue;
            }
            if is_let_in {
                // No event has been followed for it.
                let Row { base, base_revision, local, unvouched, .. } = *row.clone();
                **row = Row { base, base_revision, local, unvouched, ..Row::default() };
            }
            let was_empty = row.base.is_some_and(|base| base.hash == Hash::of([]));
            let is_there = match disk.stat(path.as_str()) {
                // A power cut can leave a file empty that was evicted and fetched again.
                Ok(Node::File(stamp)) => stamp.size > 0 || !may_be_evicted || was_empty,
                found => matches!(found, Ok(Node::Symlink(_))),
            };
            if !is_there {
                (row.base, row.local, row.unvouched) = (None, Local::Absent, false);
                row.base_revision.clear();
            }
            amendments.rows.push((path.clone(), (!row.is_spent()).then(|| row.clone())));
        }
        past.notes.retain(|note| !scope.excludes(&note.path) && !was_excluded.matches(&note.path));
        (amendments, has_changed)
    }

    fn set_aside_excluded(&mut self, scope: &Scope, Past { snapshot, notes }: &mut Past) {
        let noted: BTreeSet<_> = notes.iter().map(|note| &note.path).collect();
        let is_suspect = snapshot.meta.suspicion.is_some();
        for (path, row) in snapshot.rows.extract_if(.., |(path, _)| scope.excludes(path)) {
            if row.base.is_none() || row.intent.is_some() || noted.contains(&path) || is_suspect {
                self.rows.push((path, None));
            }
        }
    }

    pub fn set_terms(&mut self, terms: Terms) {
        self.terms = Some(terms);
    }

    pub fn is_empty(&self) -> bool {
        self.terms.is_none() && self.rows.is_empty()
    }

    /// Its rows go first, since those in memory are newer.
    pub fn add_to(&mut self, batch: &mut Batch) -> Option<Terms> {
        batch.rows.splice(..0, std::mem::take(&mut self.rows));
        self.terms.take()
    }
}
