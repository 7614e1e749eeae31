//! The one step that changes a path on disk, with the notes that let a restart tell whether it happened.

use std::{io, task::Poll};

use relayfile_state::{
    RelPath,
    row::{Intent, Local, Stamp, UNKNOWN_REVISION},
};

use super::{Copy, Keep, Replacement, Swap};
use crate::{
    Engine, Passage,
    local::{Node, Semblance},
    merge::leading_lines,
    paths::Case,
    plan::same_bytes,
    schedule::agenda::{Gate, Standing},
};

/// Where the link is faster than the disk, files would pile up in memory. With this many bytes waiting
/// for chores, the engine writes the next file itself, and so holds the transfers back.
const MAX_BACKLOG: usize = 32 << 20;

impl Engine {
    /// A read must not look like a change, to an editor or to `make`.
    fn look_of_gap(&self, path: &RelPath, new: &Replacement) -> Option<Semblance> {
        match self.placer.evicted_files.of(path) {
            Some(evicted) if evicted.hash == Some(new.local.hash) => {
                Some(Semblance::Evicted(evicted.look))
            }
            // Other bytes have come than the gap stood for.
            Some(evicted) if evicted.hash.is_some() || evicted.revision != new.revision => None,
            Some(changed) => Some(Semblance::Listed(changed.look.mtime)),
            None if self.scope.is_lazy(path) && self.paths.row(path).base.is_none() => {
                self.placer.gap_time.map(Semblance::Listed)
            }
            None => None,
        }
    }

    /// Puts `new`, or nothing, at the path.
    pub(super) fn swap(
        &mut self,
        path: &RelPath,
        case: &Case,
        new: Option<Replacement>,
        keep: Keep,
    ) -> io::Result<Standing> {
        let swap = Swap::new(path, case.clone(), new, keep, self.clock.rng().u32(..));
        self.ledger.note(&self.paths.note_as(path, false, |row| {
            row.intent = Some(Box::new(swap.intent(false)));
        }));
        let is_behind = self.placer.swaps.values().map(Swap::size).sum::<usize>() > MAX_BACKLOG;
        let put = swap.put(path, |new| self.look_of_gap(path, new));
        let outcome = match (put, &swap.aside) {
            (Some(put), _) if is_behind => Poll::Ready(put.run(self.disk.as_mut())),
            (Some(put), _) => self.chores.put(self.disk.as_mut(), put),
            (None, Some(aside)) => {
                Poll::Ready(self.disk.rename(path.as_str(), aside).map(|()| None))
            }
            (None, None) => Poll::Ready(Ok(None)),
        };
        if let Poll::Ready(outcome) = outcome {
            return self.end_swap(path, swap, outcome);
        }
        // A commit clears the journal, so the row must say it too.
        self.paths.set_intent(path, Some(swap.intent(false)));
        self.placer.swaps.insert(path.clone(), swap);
        Ok(Standing::Behind(Gate::Chore))
    }

    /// A chore has tried to put a file at the path.
    pub(crate) fn on_put(
        &mut self,
        path: &RelPath,
        outcome: io::Result<Option<Stamp>>,
    ) -> io::Result<()> {
        let Some(swap) = self.placer.swaps.remove(path) else { return Ok(()) };
        self.paths.set_sending(path, swap.case.row.sending().cloned());
        self.end_swap(path, swap, outcome).map(drop)
    }

    fn end_swap(
        &mut self,
        path: &RelPath,
        swap: Swap,
        outcome: io::Result<Option<Stamp>>,
    ) -> io::Result<Standing> {
        let (Swap { case, new, .. }, failed) = (&swap, outcome.is_err());
        let standing = match outcome {
            Ok(stamp) => {
                let base = new.as_ref().map(|new| new.base);
                // A file is also removed where it may not be read.
                if base.is_some() || case.is_remote_absent() {
                    let local = new.as_ref().map(|new| new.local);
                    self.ledger.witness(path, Passage::placed(&case.row, base, local));
                } else if let Some(seen) = Passage::seen(case.row.local, Local::Absent) {
                    self.ledger.witness(path, seen);
                }
                // A save that crossed the swap has left the base as the last copy of that version.
                if let Some((aside, old)) = swap.aside.as_ref().zip(case.base)
                    && !self.disk.stat(aside).is_ok_and(|moved| swap.has_moved_as_planned(moved))
                {
                    self.ledger.witness(path, Passage::Superseded(old));
                }
                Ok(self.record_swap(path, &swap, stamp))
            }
            Err(error) => {
                // The step did not happen, so a crash must not find it in the journal.
                self.ledger.note(&self.paths.note(path));
                if swap.is_outdated_by(&error) { Ok(self.look_again(path)) } else { Err(error) }
            }
        };
        // Even a failed exchange may have moved the old file, whose edits are then nowhere else.
        if let Some((aside, old)) = swap.aside.clone().zip(case.local) {
            let is_only_copy = failed && !same_bytes(case.local, case.base);
            let keep = if is_only_copy { Keep::As(Copy::Conflict) } else { swap.keep };
            let is_merged = !failed && swap.new.as_ref().is_some_and(Replacement::is_merge);
            let aside = if is_merged { self.relabel(path, aside, old.hash, keep) } else { aside };
            self.hold_displaced(path, aside, (old.hash, keep), case.row.base_revision.clone());
        }
        standing
    }

    fn record_swap(&mut self, path: &RelPath, swap: &Swap, stamp: Option<Stamp>) -> Standing {
        let new = swap.new.as_ref();
        self.paths.note_placed(
            path,
            new.map_or(Local::Absent, |new| Local::File { content: new.local, stamp }),
        );
        self.paths.agree(path, new.map(|new| new.base), new.map(|new| new.revision.clone()));
        if swap.outlived_history {
            self.paths.distrust_base(path, false);
        }
        // From here on, an edit is of the new file, even if a crash comes first.
        self.ledger.note(
            &self.paths.note_as(path, true, |row| row.intent = Some(Box::new(swap.intent(true)))),
        );
        self.ledger.save_base(path, new.map(|new| new.remote.clone()));
        if !new.is_some_and(Replacement::is_merge) {
            let has_lost = new.is_none() || matches!(swap.keep, Keep::As(_));
            self.agenda.push_all(self.departures.note_replaced(path, has_lost));
        }
        if let Some(new) = new {
            self.outlet.count().files_downloaded += 1;
            self.outlet.count().bytes_downloaded += new.remote.len() as u64;
        }
        self.outlet.note_progress();
        self.outlet.changed(path);
        self.placer.writers.remove(path);
        self.placer.done.push((path.clone(), new.is_some()));
        // Putting the old file away may change the new one.
        let is_final = |new: &Replacement| {
            new.local == new.base && swap.case.base.is_none() && swap.aside.is_none()
        };
        if new.is_some_and(is_final) { Standing::Settled } else { Standing::Again }
    }

    /// Finds out whether a swap that a crash interrupted had reached the disk.
    pub(crate) fn finish_placing(&mut self, path: &RelPath, case: &Case) -> io::Result<Standing> {
        let Some(Intent::Place { local, base, revision, doubt, is_done }) =
            case.row.intent.as_deref().cloned()
        else {
            return Ok(Standing::Again);
        };
        let is_there = case.row.local != Local::Opaque && same_bytes(case.local, local);
        // Somebody may have removed the new file before this start, or appended to it.
        let was_there = match local.filter(|_| !is_there && !same_bytes(case.local, case.base)) {
            Some(_) if case.local.is_none() => is_done,
            Some(placed) => self
                .read_text(path.as_str())?
                .is_some_and(|it| leading_lines(&it, placed.hash).is_some()),
            None => false,
        };
        self.witness_replacing(path, case);
        if is_there && same_bytes(local, base) {
            self.keep_base_from_disk(path, case)?;
        }
        self.paths.set_sending(path, doubt);
        if is_there || was_there {
            self.ledger.witness(path, Passage::arrival(&case.row, base, true));
            self.paths.agree(path, base, revision.or(Some(UNKNOWN_REVISION.into())));
            // The service was reset after the step had begun.
            if case.row.unvouched && !same_bytes(case.remote, base) {
                self.paths.distrust_base(path, false);
            }
        } else if local.is_some()
            && case.local != case.base
            && matches!(case.node, Node::Absent | Node::File(Stamp { size: 0, .. }))
        {
            // A crash between two renames has left no file, or a power cut an empty one. No user did that.
            self.paths.drop_base(path);
        }
        Ok(Standing::Again)
    }
}
