//! Bringing remote changes to the disk.
//!
//! Nothing is overwritten: the old file is moved aside in the same step that places the new one, and
//! is examined afterwards, so a save that races the plan becomes a conflict copy and not a loss.

mod obstacles;
mod swap;

use std::io;

use bytes::Bytes;
use relayfile_state::{
    Hash, RelPath,
    row::{Content, Kind, Local, Version},
};

use self::swap::{Replacement, Swap};
use super::{
    Engine,
    agenda::{Problem, ProblemKind, Standing, Way},
    case::{Case, News},
    names::{LEADS_OUTSIDE, link_stays_inside},
};
use crate::{
    local::{NewFile, NewMode},
    merge::{leading_lines, merge},
    plan::same_bytes,
};

/// What becomes of the local bytes when a remote version arrives.
#[derive(Clone, Copy, PartialEq)]
enum Fate<'a> {
    /// The service has had them.
    Discarded,
    KeptAsCopy,
    /// They live on in this text, which takes the path.
    Merged(&'a [u8]),
}

impl Fate<'_> {
    /// For a file that the plan takes to be unchanged.
    fn of_unchanged(case: &Case) -> Self {
        if case.row.unvouched { Self::KeptAsCopy } else { Self::Discarded }
    }
}

impl Engine {
    pub(super) fn download(
        &mut self,
        path: &RelPath,
        case: &Case,
        news: &News,
    ) -> io::Result<Standing> {
        if self.leave_for_demand(path, &case.row) {
            return Ok(Standing::Settled);
        }
        if let Some(standing) = self.obstacle(path, case).or_else(|| self.await_writer(path, case))
        {
            return Ok(standing);
        }
        let within_budget = self.files_left_in_budget() != Some(0) || self.hydration.is_eager(path);
        match news.bytes_for(&case.row) {
            Some(bytes) if within_budget => self.place(path, case, bytes, Fate::of_unchanged(case)),
            _ => Ok(Standing::Wanted),
        }
    }

    pub(super) fn merge(
        &mut self,
        path: &RelPath,
        case: &Case,
        news: &News,
    ) -> io::Result<Standing> {
        if let Some(standing) = self.await_writer(path, case) {
            return Ok(standing);
        }
        let Some(remote) = news.bytes_for(&case.row) else { return Ok(Standing::Wanted) };
        let Some(base) = self.base_text(path, case, remote) else {
            return self.place(path, case, remote, Fate::KeptAsCopy);
        };
        let reading = match self.disk.read(path.as_str()) {
            Ok(reading) if same_bytes(Some(reading.content), case.local) => reading,
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => return Ok(self.look_again(path)),
        };
        let merged = reading.body.held().and_then(|local| merge(&base, local, remote));
        self.counters.merges += u64::from(merged.is_some());
        self.place(path, case, remote, merged.as_deref().map_or(Fate::KeptAsCopy, Fate::Merged))
    }

    /// A base that was not kept can still be found at the start of a file that was appended to.
    fn base_text(&mut self, path: &RelPath, case: &Case, remote: &[u8]) -> Option<Vec<u8>> {
        let mut sides = [case.remote, case.base, case.local].into_iter().flatten();
        if sides.any(|content| content.kind == Kind::Symlink) {
            return None;
        }
        let hash = case.base?.hash;
        self.ledger.load_base(path, hash).or_else(|| Some(leading_lines(remote, hash)?.to_vec()))
    }

    /// Makes `remote` the base, and puts it, or its merge, at the path.
    fn place(
        &mut self,
        path: &RelPath,
        case: &Case,
        remote: &Bytes,
        fate: Fate<'_>,
    ) -> io::Result<Standing> {
        let Some((base, version)) = case.remote.zip(case.row.remote.version()) else {
            return Ok(Standing::Wanted);
        };
        if version.symlink && !link_stays_inside(path, remote) {
            return Ok(self.refuse_link(path));
        }
        let (bytes, hash) = match fate {
            Fate::Merged(text) => (text, Hash::of(text)),
            Fate::Discarded | Fate::KeptAsCopy => (&remote[..], base.hash),
        };
        let (mode, kind) = self.mode_for(path, case, version);
        let local = Content { hash, kind };
        let file = NewFile { bytes, symlink: version.symlink, mode };
        let Swap::Done(stamp) =
            self.swap(path, case, Some(Replacement { file, local, base }), fate)?
        else {
            return Ok(self.look_again(path));
        };
        self.table.update(path, |row, sight| {
            row.local = Local::File { content: local, stamp };
            sight.examined = true;
        });
        self.set_base(path, Some(base));
        self.ledger.save_base(path, Some(remote.clone()));
        self.counters.files_downloaded += 1;
        self.counters.bytes_downloaded += remote.len() as u64;
        self.count_placed();
        self.after_change(path);
        // Putting the old file away may have changed the new one.
        let is_final = self.as_sent(local) == base && case.local.is_none();
        Ok(if is_final { Standing::Settled } else { Standing::Again })
    }

    /// A file keeps its mode unless the service has changed it.
    fn mode_for(&self, path: &RelPath, case: &Case, version: &Version) -> (NewMode, Kind) {
        let kind_of = |side: Option<Content>| side.map(|content| content.kind);
        let unchanged = version.mode.is_none() || kind_of(case.base) == kind_of(case.remote);
        let (bits, kind) = match kind_of(case.row.local.content()) {
            Some(kept) if unchanged && kept != Kind::Symlink => (None, kept),
            _ => (version.mode, Kind::of_file(version.mode.unwrap_or(0).into())),
        };
        (self.new_mode(path, bits), if version.symlink { Kind::Symlink } else { kind })
    }

    pub(super) fn refuse_link(&mut self, path: &RelPath) -> Standing {
        self.refuse(path, Way::In, Problem::new(ProblemKind::Unplaceable, LEADS_OUTSIDE));
        Standing::Wanted
    }

    pub(super) fn remove(&mut self, path: &RelPath, case: &Case) -> io::Result<Standing> {
        if let Some(standing) = self.await_writer(path, case) {
            return Ok(standing);
        }
        if self.swap(path, case, None, Fate::of_unchanged(case))? == Swap::NotAsPlanned {
            return Ok(self.look_again(path));
        }
        self.table.update(path, |row, _| row.local = Local::Absent);
        self.set_base(path, None);
        self.ledger.save_base(path, None);
        // The service has no empty directories.
        for dir in path.ancestors() {
            if self.shows_more(&dir, path) || !self.disk.remove_dir_if_empty(dir.as_str()) {
                break;
            }
            self.changed(&dir);
        }
        self.after_change(path);
        self.reconsider_obstructed(path);
        Ok(Standing::Settled)
    }

    pub(super) fn chmod(&mut self, path: &RelPath, case: &Case) -> io::Result<Standing> {
        let mode = self.new_mode(path, case.row.remote.version().and_then(|version| version.mode));
        self.disk.set_mode(path.as_str(), mode)?;
        self.set_base(path, case.remote);
        self.changed(path);
        Ok(self.look_again(path))
    }

    pub(super) fn new_mode(&self, path: &RelPath, bits: Option<u16>) -> NewMode {
        let may_send =
            self.config.sync_mode.pushes() && self.grants.may_write(&self.names.remote(path));
        NewMode { bits, read_only: !may_send }
    }

    fn after_change(&mut self, path: &RelPath) {
        self.writers.remove(path);
        self.note_progress();
        self.changed(path);
        self.reload_rules_at(path);
    }

    /// The disk is not as the row has it.
    fn look_again(&mut self, path: &RelPath) -> Standing {
        self.distrust_stamp(path);
        Standing::Again
    }
}
