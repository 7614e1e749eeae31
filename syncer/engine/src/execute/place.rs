//! Bringing remote changes to the disk.
//!
//! Nothing is overwritten: the old file is moved aside in the same step that places the new one, and
//! is examined afterwards, so a save that races the plan becomes a conflict copy and not a loss.
//!
//! `steps` and `aside` take values and return values. The rest is the engine carrying out what they say.

mod aside;
mod displaced;
mod eviction;
mod merging;
mod moved_gaps;
mod obstacles;
mod steps;
mod swap;

use std::{collections::BTreeMap, io, time::Instant};

use bytes::Bytes;
use relayfile_state::{RelPath, bases::MAX_BASE_BYTES, row::Kind};

use self::{
    aside::Keep,
    displaced::DisplacedFiles,
    steps::{Replacement, Succession, Swap},
};
pub use self::{aside::name_to_keep, displaced::Grace, eviction::eviction};
use super::copies::Copy;
use crate::{
    Engine, Passage,
    cache::EvictedFiles,
    local::{NewMode, Node},
    paths::Case,
    plan::same_bytes,
    policy::{LEADS_OUTSIDE, link_may_travel},
    problem::{Problem, ProblemKind},
    schedule::{
        agenda::{Queue, Standing, within},
        retries::Way,
    },
};

#[derive(Default)]
pub struct Placer {
    /// Since when a replacement has been waiting for each file's writer.
    writers: BTreeMap<RelPath, Instant>,
    /// Those that a chore is making.
    swaps: BTreeMap<RelPath, Swap>,
    displaced: DisplacedFiles,
    /// The paths that have been given a remote version, or with `false` been removed.
    done: Vec<(RelPath, bool)>,
    evicted_files: EvictedFiles,
    /// What the FUSE face shows for a gap, in nanoseconds.
    pub gap_time: Option<i64>,
}

impl Placer {
    pub fn new(evicted_files: EvictedFiles) -> Self {
        Self { evicted_files, ..Self::default() }
    }

    /// Whether a chore is placing a file at or below `path`.
    pub fn is_busy_within(&self, path: &RelPath) -> bool {
        !self.swaps.is_empty() && within(&self.swaps, path).next().is_some()
    }

    pub fn is_busy_with(&self, path: &RelPath) -> bool {
        self.swaps.contains_key(path)
    }

    pub fn take_done(&mut self) -> Vec<(RelPath, bool)> {
        std::mem::take(&mut self.done)
    }

    pub fn note_settled(&mut self, path: &RelPath) {
        self.writers.remove(path);
    }

    /// What was replaced on the word of a reply may have been replaced by a backup.
    pub fn on_reset(&mut self, now: Instant) {
        self.swaps.values_mut().for_each(Swap::on_reset);
        self.displaced.on_reset(now);
    }

    /// No event will show why these paths changed, so what they replaced is pinned. `None` means every path.
    pub fn on_unannounced(&mut self, paths: Option<&[RelPath]>) {
        let is_meant = |path: &RelPath| paths.is_none_or(|paths| paths.binary_search(path).is_ok());
        let swapping = self.swaps.iter_mut().filter(|(path, _)| is_meant(path));
        swapping.for_each(|(_, swap)| swap.keep.pin());
        self.displaced.pin(is_meant);
    }

    pub fn len(&self) -> usize {
        self.writers.len() + self.swaps.len() + self.displaced.len()
    }
}

impl Engine {
    /// Makes what both sides have the base.
    pub(crate) fn agree(&mut self, path: &RelPath, case: &Case) -> io::Result<()> {
        self.witness_replacing(path, case);
        self.keep_base_from_disk(path, case)?;
        if case.base != case.local {
            self.ledger.witness(path, Passage::arrival(&case.row, case.local, true));
        }
        self.paths.agree(path, case.local, None);
        // After a crash, an edit of this file must not look like a rival of the remote version.
        if case.row.base.is_some() || case.row.intent.is_some() {
            self.ledger.note(&self.paths.note(path));
        }
        self.outlet.note_progress();
        Ok(())
    }

    fn keep_base_from_disk(&mut self, path: &RelPath, case: &Case) -> io::Result<()> {
        let fits = matches!(case.node, Node::File(stamp) if stamp.size <= MAX_BASE_BYTES as u64);
        let bytes = match fits.then(|| self.disk.read(path.as_str())) {
            Some(Ok(reading)) => reading.body.held().cloned(),
            Some(Err(error)) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => None,
        };
        self.ledger.save_base(path, bytes);
        Ok(())
    }

    /// `remote` is the content, if it is at hand and may be placed now.
    pub(crate) fn download(
        &mut self,
        path: &RelPath,
        case: &Case,
        remote: Option<&Bytes>,
    ) -> io::Result<Standing> {
        if let Some(standing) = self.obstacle(path, case)?.or_else(|| self.await_writer(path, case))
        {
            return Ok(standing);
        }
        let Some(remote) = remote else { return Ok(Standing::Queued(Queue::Read)) };
        let keep = self.keep_for(path, case, Some(remote));
        self.place(path, case, (remote, None), keep)
    }

    fn keep_for(&mut self, path: &RelPath, case: &Case, new: Option<&[u8]>) -> Keep {
        let succession = Succession {
            is_unannounced: self.paths.sight(path).unannounced,
            awaited: Some(self.clock.tick()).filter(|now| self.paths.awaits_event(path, *now)),
            is_unsent_name: self.departures.is_unsent_name(path),
        };
        steps::keep_for(case, succession, new)
    }

    /// Makes `remote` the base, and puts it, or its merge, at the path.
    fn place(
        &mut self,
        path: &RelPath,
        case: &Case,
        (remote, merged): (&Bytes, Option<Vec<u8>>),
        keep: Keep,
    ) -> io::Result<Standing> {
        let Some(new) = Replacement::new(case, remote, merged, |bits| self.new_mode(path, bits))
        else {
            return Ok(Standing::Queued(Queue::Read));
        };
        if new.local.kind == Kind::Symlink && !link_may_travel(path, remote) {
            return Ok(self.refuse_link(path));
        }
        self.witness_replacing(path, case);
        self.swap(path, case, Some(new), keep)
    }

    fn new_mode(&self, path: &RelPath, bits: Option<u16>) -> NewMode {
        self.rights.new_mode(&self.names.remote(path), bits)
    }

    fn refuse_link(&mut self, path: &RelPath) -> Standing {
        let problem = Problem::new(ProblemKind::Unplaceable, LEADS_OUTSIDE);
        self.agenda.retries_mut().refuse(path, Way::In, problem, &self.clock);
        Standing::Queued(Queue::Read)
    }

    pub fn remove(&mut self, path: &RelPath, case: &Case) -> io::Result<Standing> {
        if let Some(standing) = self.await_writer(path, case) {
            return Ok(standing);
        }
        let keep = self.keep_for(path, case, None);
        self.witness_replacing(path, case);
        self.swap(path, case, None, keep)
    }

    fn witness_replacing(&mut self, path: &RelPath, Case { local, base, .. }: &Case) {
        if let Some(base) = base.filter(|_| !same_bytes(*local, *base)) {
            self.ledger.witness(path, Passage::Superseded(base));
        }
    }

    /// Removes a file that may no longer be read. Its row stays, and so it is asked for again.
    pub fn withdraw(&mut self, path: &RelPath, case: &Case) -> io::Result<Standing> {
        // Where another version has come with no event, the service may have lost this one.
        let may_be_lost = case.row.remote.version().is_some() && self.paths.sight(path).unannounced;
        let keep = if may_be_lost { Keep::Pinned } else { Keep::Denied };
        let standing = match self.await_writer(path, case) {
            Some(standing) => standing,
            None => self.swap(path, case, None, keep)?,
        };
        if self.paths.row(path).base.is_some() {
            return Ok(standing);
        }
        tracing::warn!("{path} may no longer be read, so it is removed from the disk");
        self.ledger.witness(path, Passage::Denied);
        self.paths.track(path, case.row.base_revision.clone());
        Ok(Standing::Again)
    }

    pub fn chmod(&mut self, path: &RelPath, case: &Case) -> io::Result<Standing> {
        let mode = self.new_mode(path, case.row.remote.version().and_then(|version| version.mode));
        self.disk.set_mode(path.as_str(), mode)?;
        self.paths.agree(path, case.remote, None);
        self.outlet.changed(path);
        Ok(self.look_again(path))
    }

    /// The service has no empty directories, so these, which are above a removed file, go if they can.
    pub fn remove_empty_dirs(&mut self, removed: &RelPath, dirs: &[RelPath]) {
        for dir in dirs {
            if self.disk.is_in_use(dir.as_str()) || !self.disk.remove_dir_if_empty(dir.as_str()) {
                break;
            }
            self.outlet.changed(dir);
        }
        self.agenda.clear_way(removed);
    }

    /// The disk is not as the row has it.
    fn look_again(&mut self, path: &RelPath) -> Standing {
        self.paths.forget_stamp(path);
        Standing::Again
    }
}
