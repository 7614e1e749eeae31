//! The files that are set aside: when each is looked at, and carrying out what `aside` says of it.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    time::{Duration, Instant},
};

use relayfile_state::{Hash, RelPath, row::Revision};

use super::{
    Copy, Placer, Swap,
    aside::{Fate, GRACE, Keep, Label, Moment, SetAside, name_aside},
};
use crate::{
    Engine,
    clock::Tick,
    local::{Disk, NewFile, NewMode, TEMPORARY_DIR},
    merge::{leading_lines, merge},
};

/// A file that must stay is looked at ever more rarely, and by every flush.
const LONGEST_GAP: Duration = Duration::from_secs(300);
/// The name of a copy whose own path is no longer known.
const UNKNOWN_ORIGIN: &str = "recovered";

/// Whether a file that is known to have no writer waits out its grace period.
#[derive(Clone, Copy, PartialEq)]
pub enum Grace {
    Given,
    /// The process is ending.
    Waived,
}

#[derive(Debug, Default)]
pub struct DisplacedFiles {
    /// By when each is next inspected, and its path in `.relay/tmp`.
    files: BTreeMap<(Instant, String), SetAside>,
    /// When to look for those that an earlier run left behind.
    recover_at: Option<Instant>,
    /// When a goal last had them all inspected.
    inspected_at: Tick,
}

impl DisplacedFiles {
    pub fn len(&self) -> usize {
        self.files.len()
    }

    pub fn on_reset(&mut self, now: Instant) {
        let waiting =
            self.files.extract_if(.., |_, it| matches!(it.keep, Keep::Until(_) | Keep::Denied));
        for ((_, file), displaced) in waiting.collect::<Vec<_>>() {
            self.files.insert((now, file), displaced.keeping(Keep::As(Copy::Conflict)));
        }
    }

    pub fn pin(&mut self, is_meant: impl Fn(&RelPath) -> bool) {
        let meant = self.files.values_mut().filter(|it| is_meant(&it.path));
        meant.for_each(|displaced| displaced.keep.pin());
    }
}

impl Placer {
    pub fn next_due(&self) -> Option<Instant> {
        let DisplacedFiles { files, recover_at, .. } = &self.displaced;
        files.keys().next().map(|(due, _)| *due).into_iter().chain(*recover_at).min()
    }

    /// Whether some displaced file may hold a save that has not been put anywhere else.
    pub fn is_stuck(&self) -> bool {
        self.displaced.recover_at.is_some() || self.displaced.files.values().any(|it| it.stuck)
    }

    pub fn has_displaced(&self) -> bool {
        self.displaced.len() > 0
    }
}

impl Engine {
    pub(super) fn hold_displaced(
        &mut self,
        path: &RelPath,
        file: String,
        (planned, keep): (Hash, Keep),
        revision: Revision,
    ) {
        let displaced =
            SetAside::new(path.clone(), Some(planned), keep, revision, self.clock.instant());
        self.inspect(file, displaced, Grace::Given);
    }

    /// For a file whose lines are now in a merge that is flushed. Returns its name. If that is still the
    /// old one, it becomes a conflict copy.
    pub(super) fn relabel(
        &mut self,
        path: &RelPath,
        file: String,
        hash: Hash,
        keep: Keep,
    ) -> String {
        let label = name_aside(path, (hash, None), keep, self.clock.rng().u32(..));
        self.disk.rename(&file, &label).map_or(file, |()| label)
    }

    /// Gives the file at `path`, which has the bytes `old`, a merge of them, as a local program would.
    fn rewrite(&mut self, path: &RelPath, old: Hash, bytes: &[u8]) -> io::Result<()> {
        let conflict = Keep::As(Copy::Conflict);
        let aside =
            name_aside(path, (old, Some(Hash::of(bytes))), conflict, self.clock.rng().u32(..));
        let new = NewFile {
            bytes,
            symlink: false,
            mode: NewMode { durable: true, ..NewMode::default() },
        };
        let exchanged = self.disk.exchange(path.as_str(), &new, &aside);
        let (aside, keep) = match exchanged {
            Ok(_) => (self.relabel(path, aside, old, Keep::Spare), Keep::Spare),
            Err(_) => (aside, conflict),
        };
        self.paths.note_rewritten(path);
        self.outlet.changed(path);
        self.hold_displaced(path, aside, (old, keep), self.paths.row(path).base_revision.clone());
        exchanged.map(drop)
    }

    pub(crate) fn recover_displaced(&mut self) {
        let listed = self.disk.list(TEMPORARY_DIR);
        self.placer.displaced.recover_at = listed.is_err().then(|| self.clock.after(GRACE));
        let entries =
            listed.map_err(|error| self.outlet.report_disk_error("cannot list .relay/tmp", &error));
        let Placer { displaced, swaps, .. } = &self.placer;
        let known = displaced
            .files
            .keys()
            .map(|(_, file)| file)
            .chain(swaps.values().filter_map(Swap::aside));
        let known: BTreeSet<_> = known.collect();
        let names = entries.unwrap_or_default().into_iter().map(|(name, _)| name);
        let mut files: Vec<_> =
            names.map(|name| format!("{TEMPORARY_DIR}/{}", name.to_string_lossy())).collect();
        files.retain(|file| Label::of(file).is_some() && !known.contains(file));
        let root = RelPath::root();
        let paths = self.paths.below(&root).map(|(path, _)| path).chain(self.amendments.paths());
        let origins: BTreeMap<_, _> = (paths.filter(|_| !files.is_empty()))
            .map(|path| (Hash::of(path.as_str()).short(), path.clone()))
            .collect();
        for file in files {
            let Some(label) = Label::of(&file) else { continue };
            let path = match label.origin().or_else(|| origins.get(label.path).cloned()) {
                Some(path) => path,
                None if self.scanner.has_scanned() => {
                    RelPath::new(UNKNOWN_ORIGIN).unwrap_or_default()
                }
                // Its notes were lost, but the first scan will find the file that took its place.
                None => {
                    self.placer.displaced.recover_at = Some(self.clock.after(GRACE));
                    continue;
                }
            };
            let keep = if label.pinned { Keep::Pinned } else { Keep::Spare };
            let displaced = SetAside::new(path, None, keep, "unknown".into(), self.clock.instant());
            self.inspect(file, displaced, Grace::Given);
        }
    }

    pub(crate) fn inspect_due(&mut self) {
        let now = self.clock.instant();
        if self.placer.displaced.recover_at.is_some_and(|at| at <= now) {
            self.recover_displaced();
        }
        while let Some(next) =
            self.placer.displaced.files.first_entry().filter(|next| next.key().0 <= now)
        {
            let ((_, file), displaced) = next.remove_entry();
            self.inspect(file, displaced, Grace::Given);
        }
    }

    /// Has each file inspected once after `mark`. A goal asks at every turn, and the end of a read is one.
    pub(crate) fn inspect_after(&mut self, mark: Tick) {
        if self.placer.displaced.inspected_at <= mark {
            self.placer.displaced.inspected_at = self.clock.tick();
            self.inspect_now(None, Grace::Given);
        }
    }

    /// Inspects `only` that file, or all.
    pub(crate) fn inspect_now(&mut self, only: Option<&str>, grace: Grace) {
        let meant = self
            .placer
            .displaced
            .files
            .extract_if(.., |(_, file), _| only.is_none_or(|only| only == file));
        for ((_, file), displaced) in meant.collect::<Vec<_>>() {
            self.inspect(file, displaced, grace);
        }
    }

    fn inspect(&mut self, file: String, mut displaced: SetAside, grace: Grace) {
        match self.dispose(&file, &mut displaced, grace) {
            Ok(true) => return,
            Ok(false) => {}
            Err(error) => self.outlet.report_disk_error(&format!("cannot put away {file}"), &error),
        }
        let age = self.clock.instant() - displaced.since;
        let longest = if displaced.stuck { 10 * GRACE } else { LONGEST_GAP };
        self.placer
            .displaced
            .files
            .insert((self.clock.after((age / 4).clamp(GRACE, longest)), file), displaced);
    }

    /// Returns whether the file is dealt with.
    fn dispose(&mut self, file: &str, displaced: &mut SetAside, grace: Grace) -> io::Result<bool> {
        let moment = Moment {
            now: self.clock.instant(),
            is_last: grace == Grace::Waived,
            awaits_event: matches!(displaced.keep, Keep::Until(tick) if self.paths.awaits_event(&displaced.path, tick)),
        };
        let read =
            |disk: &mut dyn Disk, stamp| self.chores.read(disk, &mut self.clock, file, stamp);
        let copy = match displaced.inspect(
            file,
            moment,
            self.disk.as_mut(),
            self.ledger.as_mut(),
            read,
        )? {
            Fate::Stays => return Ok(false),
            Fate::Gone(waiver) => {
                self.outlet.count().waivers += u64::from(waiver.is_some());
                return Ok(true);
            }
            Fate::JustEdited if self.carry_over_append(file, displaced)? => return Ok(true),
            Fate::JustEdited => Copy::Conflict,
            Fate::Copy(copy) => copy,
        };
        let origin = (&displaced.path, displaced.revision.as_str());
        self.copies.keep(self.disk.as_mut(), origin, file, copy, self.clock.now()).map(|()| true)
    }

    /// Lines that were appended to a log in the instant that it was replaced go on to the new file, as
    /// the edit that they are. Returns whether that is what `file` holds.
    fn carry_over_append(&mut self, file: &str, displaced: &SetAside) -> io::Result<bool> {
        let path = &displaced.path;
        let Some(planned) = displaced.planned.filter(|_| !self.placer.is_busy_with(path)) else {
            return Ok(false);
        };
        let Some((old, current)) = self.read_text(file)?.zip(self.read_text(path.as_str())?) else {
            return Ok(false);
        };
        let Some(merged) =
            leading_lines(&old, planned).and_then(|base| merge(base, &old, &current))
        else {
            return Ok(false);
        };
        self.rewrite(path, Hash::of(&current), &merged)?;
        // A goal that is under way must wait for this edit too.
        self.agenda.carry_over(path, Some(0));
        let relabelled = self.relabel(path, file.into(), Hash::of(&old), displaced.keep);
        if relabelled == file {
            return Ok(false);
        }
        self.hold_displaced(
            path,
            relabelled,
            (Hash::of(&old), displaced.keep),
            displaced.revision.clone(),
        );
        Ok(true)
    }
}
