//! Bringing remote changes to the disk.
//!
//! Nothing is overwritten: the old file is moved aside in the same step that places the new one, and
//! is examined afterwards, so a save that races the plan becomes a conflict copy and not a loss.

use std::{ffi::OsString, io, time::Duration};

use bytes::Bytes;
use relayfile_state::{
    Hash, RelPath,
    bases::MAX_BASE_BYTES,
    journal::Note,
    row::{Content, Intent, Kind, Local, Revision, Sending, Stamp},
};

use super::{
    Engine,
    agenda::{Gate, Problem, ProblemKind, Standing, Way},
    consider::{Case, News},
    names::link_stays_inside,
};
use crate::{
    local::{NewFile, NewMode, Node},
    merge::{leading_lines, merge},
    plan::same_bytes,
};

/// How long a replacement waits for a writer to close the file. What is written later is a conflict.
const WRITER_PATIENCE: Duration = Duration::from_secs(1);
const WRITER_POLL: Duration = Duration::from_millis(20);

impl Engine {
    /// Makes what both sides have the base.
    pub(super) fn agree(&mut self, path: &RelPath, case: &Case) -> io::Result<Standing> {
        self.set_base(path, case.local);
        self.keep_base_from_disk(path, case)?;
        self.note_progress();
        Ok(Standing::Settled)
    }

    pub(super) fn set_base(&mut self, path: &RelPath, base: Option<Content>) {
        self.table.update(path, |row, _| {
            let revision = row
                .remote
                .version()
                .filter(|_| base.is_some())
                .map(|version| version.revision.clone());
            (row.base, row.base_revision) = (base, revision.unwrap_or_else(Revision::default));
            (row.unvouched, row.held, row.intent) = (false, false, None);
        });
    }

    fn keep_base_from_disk(&mut self, path: &RelPath, case: &Case) -> io::Result<()> {
        let bytes = match case.node {
            Node::File(stamp) if stamp.size <= MAX_BASE_BYTES as u64 => {
                match self.disk.read(path.as_str()) {
                    Ok(reading) => reading.body.held().cloned(),
                    Err(error) if error.kind() == io::ErrorKind::NotFound => None,
                    Err(error) => return Err(error),
                }
            }
            _ => None,
        };
        self.ledger.save_base(path, bytes);
        Ok(())
    }

    /// Finds out whether a step that a crash interrupted had reached the disk.
    pub(super) fn finish_placing(
        &mut self,
        path: &RelPath,
        case: &Case,
        local: Option<Content>,
        base: Option<Content>,
        doubt: Option<Sending>,
    ) -> io::Result<Standing> {
        self.table
            .update(path, |row, _| row.intent = doubt.map(|doubt| Box::new(Intent::Send(doubt))));
        if case.row.local != Local::Opaque && same_bytes(case.local, local) {
            self.set_base(path, base);
            if same_bytes(local, base) {
                self.keep_base_from_disk(path, case)?;
            }
        }
        Ok(Standing::Again)
    }

    pub(super) fn download(
        &mut self,
        path: &RelPath,
        case: &Case,
        news: &News,
    ) -> io::Result<Standing> {
        if self.is_left_for_demand(path, &case.row) {
            self.gaps.note_lazy(path, &self.config.root);
            return Ok(Standing::Settled);
        }
        if let Some(standing) = self.obstacle(path, case).or_else(|| self.await_writer(path, case))
        {
            return Ok(standing);
        }
        let within_budget = self.files_left_in_budget() != Some(0) || self.hydration.is_eager(path);
        let Some(bytes) = news.bytes_for(&case.row).filter(|_| within_budget) else {
            return Ok(Standing::Wanted);
        };
        self.place(path, case, bytes, None, case.row.unvouched)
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
        let plain = [case.remote, case.base, case.local]
            .iter()
            .flatten()
            .all(|content| content.kind != Kind::Symlink);
        let base = case.base.filter(|_| plain).and_then(|base| {
            self.ledger
                .load_base(path, base.hash)
                .or_else(|| leading_lines(remote, base.hash).map(<[u8]>::to_vec))
        });
        let Some(base) = base else { return self.place(path, case, remote, None, true) };
        let reading = match self.disk.read(path.as_str()) {
            Ok(reading) if same_bytes(Some(reading.content), case.local) => reading,
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => return Ok(self.look_again(path)),
        };
        let merged = reading.body.held().and_then(|local| merge(&base, local, remote));
        self.counters.merges += u64::from(merged.is_some());
        self.place(path, case, remote, merged.as_deref(), merged.is_none())
    }

    /// Makes `remote` the base, and puts it, or `merged`, at the path. `keep` saves what was there.
    fn place(
        &mut self,
        path: &RelPath,
        case: &Case,
        remote: &Bytes,
        merged: Option<&[u8]>,
        keep: bool,
    ) -> io::Result<Standing> {
        let Some((base, version)) = case.remote.zip(case.row.remote.version()) else {
            return Ok(Standing::Wanted);
        };
        if version.symlink && !link_stays_inside(path, remote) {
            let problem =
                Problem::new(ProblemKind::Unplaceable, "the symlink leads outside the mirror");
            self.refuse(path, Way::In, problem);
            return Ok(Standing::Wanted);
        }
        // A file keeps its mode unless the service has changed it.
        let old_file = case.row.local.content().filter(|old| old.kind != Kind::Symlink);
        let kept = old_file.filter(|_| {
            version.mode.is_none() || case.base.is_some_and(|old| old.kind == base.kind)
        });
        let mode = self.new_mode(path, version.mode.filter(|_| kept.is_none()));
        let kind = match kept {
            _ if version.symlink => Kind::Symlink,
            Some(old) => old.kind,
            None => Kind::of_file(mode.bits.unwrap_or(0).into()),
        };
        let local = Content { hash: merged.map_or(base.hash, Hash::of), kind };
        let file = NewFile { bytes: merged.unwrap_or(remote), symlink: version.symlink, mode };
        let Some(stamp) = self.swap_in(path, case, Some((local, &file)), Some(base), keep)? else {
            return Ok(self.look_again(path));
        };
        self.table.update(path, |row, sight| {
            (row.local, sight.examined) = (Local::File { content: local, stamp }, true)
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

    pub(super) fn remove(&mut self, path: &RelPath, case: &Case) -> io::Result<Standing> {
        if let Some(standing) = self.await_writer(path, case) {
            return Ok(standing);
        }
        if self.swap_in(path, case, None, None, case.row.unvouched)?.is_none() {
            return Ok(self.look_again(path));
        }
        self.table.update(path, |row, _| row.local = Local::Absent);
        self.set_base(path, None);
        self.ledger.save_base(path, None);
        // The service has no empty directories.
        let emptied = path
            .ancestors()
            .take_while(|dir| self.disk.remove_dir_if_empty(dir.as_str()))
            .collect::<Vec<_>>();
        emptied.iter().for_each(|dir| self.changed(dir));
        self.after_change(path);
        self.consider_all(self.agenda.obstructed_by(path));
        Ok(Standing::Settled)
    }

    /// Puts `new`, or nothing, at the path. Returns the new stamp; or nothing, if the disk was not as planned.
    fn swap_in(
        &mut self,
        path: &RelPath,
        case: &Case,
        new: Option<(Content, &NewFile<'_>)>,
        base: Option<Content>,
        keep: bool,
    ) -> io::Result<Option<Option<Stamp>>> {
        let local = new.map(|(content, _)| content);
        let intent = |doubt| Some(Box::new(Intent::Place { local, base, doubt }));
        self.ledger.note(&Note {
            path: path.clone(),
            base: case.row.base,
            intent: intent(case.row.sending().cloned()),
            unflushed: false,
        });
        let swapped = match (case.local, new) {
            (None, None) => Ok(None),
            (None, Some((_, file))) => self.disk.create(path.as_str(), file),
            (Some(old), new) => {
                let planned = (!keep).then_some(old.hash);
                let aside = self.name_displaced(path, planned, local);
                let swapped = match new {
                    Some((_, file)) => self.disk.exchange(path.as_str(), file, &aside),
                    None => self.disk.rename(path.as_str(), &aside).map(|()| None),
                };
                // Even a failed exchange may have moved the old file.
                self.hold_displaced(path, aside, planned, case.row.base_revision.clone());
                swapped
            }
        };
        let Err(error) = swapped else {
            // From here on, an edit is of the new file, even if a crash comes first.
            self.ledger.note(&Note {
                path: path.clone(),
                base,
                intent: intent(None),
                unflushed: true,
            });
            return swapped.map(Some);
        };
        // The step did not happen, so a crash must not find it in the journal.
        self.note_row(path);
        match error.kind() {
            io::ErrorKind::AlreadyExists | io::ErrorKind::NotFound => Ok(None),
            io::ErrorKind::NotADirectory if case.node == Node::Absent && case.local.is_none() => {
                Ok(None)
            }
            _ if error.raw_os_error() == Some(libc::ELOOP) => Ok(None),
            _ => Err(error),
        }
    }

    pub(super) fn note_row(&mut self, path: &RelPath) {
        let row = self.table.row(path);
        self.ledger.note(&Note {
            path: path.clone(),
            base: row.base,
            intent: row.intent.clone(),
            unflushed: false,
        });
    }

    pub(super) fn chmod(&mut self, path: &RelPath, case: &Case) -> io::Result<Standing> {
        let mode = self.new_mode(path, case.row.remote.version().and_then(|version| version.mode));
        self.disk.set_mode(path.as_str(), mode)?;
        self.set_base(path, case.remote);
        self.changed(path);
        Ok(self.look_again(path))
    }

    pub(super) fn new_mode(&self, path: &RelPath, bits: Option<u16>) -> NewMode {
        NewMode {
            bits,
            read_only: !self.config.sync_mode.pushes()
                || !self.grants.may_write(&self.names.remote(path)),
        }
    }

    fn after_change(&mut self, path: &RelPath) {
        self.conflicts.writers.remove(path);
        self.note_progress();
        self.changed(path);
        self.reload_rules_at(path);
    }

    /// The disk is not as the row has it.
    pub(super) fn look_again(&mut self, path: &RelPath) -> Standing {
        self.distrust_stamp(path);
        Standing::Again
    }

    fn obstacle(&mut self, path: &RelPath, case: &Case) -> Option<Standing> {
        let reason = match case.node {
            Node::Dir if self.remove_empty_tree(path) => return None,
            Node::Dir => "a directory has its path; rename one of the two",
            Node::UnderFile => {
                "a file has the path of one of its directories; rename one of the two"
            }
            _ if self.gaps.is_destination(path) => return Some(Standing::Behind(Gate::Other)),
            _ => return None,
        };
        Some(Standing::Parked(Problem::new(ProblemKind::Obstructed, reason)))
    }

    /// Whether `dir` held nothing but directories, and is gone.
    fn remove_empty_tree(&mut self, dir: &RelPath) -> bool {
        let (mut dirs, mut next) = (vec![dir.clone()], 0);
        while let Some(current) = dirs.get(next).cloned() {
            let Ok(entries) = self.disk.list(current.as_str()) else { return false };
            let subdir = |(name, node): (OsString, Node)| {
                current.join(name.to_str()?).ok().filter(|_| node == Node::Dir)
            };
            let Some(subdirs) = entries.into_iter().map(subdir).collect::<Option<Vec<_>>>() else {
                return false;
            };
            dirs.extend(subdirs);
            next += 1;
        }
        dirs.iter().rev().all(|dir| self.disk.remove_dir_if_empty(dir.as_str()))
    }

    /// A writer that is about to close the file is worth a short wait: its save can then be merged.
    fn await_writer(&mut self, path: &RelPath, case: &Case) -> Option<Standing> {
        if case.local.is_none() || self.disk.has_writer(path.as_str()) != Some(true) {
            self.conflicts.writers.remove(path);
            return None;
        }
        let since = *self.conflicts.writers.entry(path.clone()).or_insert(self.now.instant);
        (self.now.instant < since + WRITER_PATIENCE)
            .then(|| Standing::Until(self.after(WRITER_POLL)))
    }
}
