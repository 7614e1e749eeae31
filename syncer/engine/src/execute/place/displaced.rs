//! Files that were moved aside to make room for another version.
//!
//! One is removed only while it still has the bytes that were planned for and nobody may have it open
//! for writing; otherwise it becomes a conflict copy. Its name says which bytes those are, so a crash
//! loses nothing: `<path>.<old bytes>.<new bytes>.<random>`, the first three as hashes. The last part
//! begins with `q` if even the old bytes are to be kept, as a quiet copy.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    task::Poll,
    time::{Duration, Instant},
};

use relayfile_state::{
    Hash, RelPath,
    row::{Revision, Stamp},
};

use super::{Copy, Placer, Placing, Swap};
use crate::{
    clock::Tick,
    local::{NewFile, NewMode, Node, TEMPORARY_DIR},
    merge::{leading_lines, merge},
};

/// For an open that had found the old file just before it moved.
const GRACE: Duration = Duration::from_millis(200);
/// A file that must stay is looked at ever more rarely, and by every flush.
const LONGEST_GAP: Duration = Duration::from_secs(300);
/// The name of a copy whose own path is no longer known.
const UNKNOWN_ORIGIN: &str = "recovered";

/// What becomes of a displaced file that has the bytes that were planned for.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Keep {
    /// The service has had them, and an event has shown it moving on.
    No,
    /// They go once events have shown what replies had by the first tick, and the mirror has been
    /// flushed since the second. If that never happens, they are a quiet copy.
    Until {
        announced: Tick,
        flushed: Option<Tick>,
    },
    As(Copy),
}

impl Keep {
    pub fn never_drop(&mut self) {
        if matches!(self, Self::Until { .. }) {
            *self = Self::As(Copy::Quiet);
        }
    }
}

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
    files: BTreeMap<(Instant, String), Displaced>,
    /// When to look for those that an earlier run left behind.
    recover_at: Option<Instant>,
    /// When the last commit began that has ended, and the one under way.
    commits: (Tick, Tick),
}

#[derive(Debug)]
struct Displaced {
    path: RelPath,
    /// The bytes that it was planned to have. Not known for one that an earlier run left behind.
    planned: Option<Hash>,
    keep: Keep,
    revision: Revision,
    since: Instant,
    /// As it was when it last had harmless bytes, and whether those were the new ones.
    checked: Option<(Stamp, bool)>,
    /// It may hold unsent bytes that are nowhere else.
    stuck: bool,
}

impl DisplacedFiles {
    pub fn len(&self) -> usize {
        self.files.len()
    }

    pub fn on_reset(&mut self, now: Instant) {
        let waiting = self.files.extract_if(.., |_, it| matches!(it.keep, Keep::Until { .. }));
        for ((_, file), displaced) in waiting.collect::<Vec<_>>() {
            self.files
                .insert((now, file), Displaced { keep: Keep::As(Copy::Conflict), ..displaced });
        }
    }

    pub fn never_drop(&mut self, is_meant: impl Fn(&RelPath) -> bool) {
        let meant = self.files.values_mut().filter(|it| is_meant(&it.path));
        meant.for_each(|displaced| displaced.keep.never_drop());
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

    /// A commit flushes the files that were placed before it began.
    pub fn on_commit_begun(&mut self, now: Tick) {
        self.displaced.commits.1 = now;
    }

    pub fn on_committed(&mut self) {
        self.displaced.commits.0 = self.displaced.commits.1;
    }
}

/// What a displaced file's name says, in short hashes.
struct Label<'a> {
    path: &'a str,
    old: &'a str,
    /// The file has these if a crash came before the exchange.
    new: &'a str,
    quiet: bool,
}

impl<'a> Label<'a> {
    fn of(file: &'a str) -> Option<Self> {
        let name = file.rsplit_once('/').map_or(file, |(_, name)| name);
        let [path, old, new, random] = name.split('.').collect::<Vec<_>>()[..] else { return None };
        Some(Self { path, old, new, quiet: random.starts_with('q') })
    }
}

/// A place aside for the file at `path`, from which a start after a crash makes it a conflict copy.
pub fn name_to_keep(path: &RelPath) -> String {
    format!("{TEMPORARY_DIR}/{}...{:x}", Hash::of(path.as_str()).short(), fastrand::u32(..))
}

impl Placing<'_> {
    pub(super) fn name_displaced(
        &mut self,
        path: &RelPath,
        (old, new): (Hash, Option<Hash>),
        keep: Keep,
    ) -> String {
        let (old, mark) = match keep {
            Keep::No => (Some(old), ""),
            Keep::Until { .. } | Keep::As(Copy::Quiet) => (Some(old), "q"),
            Keep::As(_) => (None, ""),
        };
        let [path, old, new] = [Some(Hash::of(path.as_str())), old, new]
            .map(|hash| hash.map(|hash| hash.short()).unwrap_or_default());
        format!("{TEMPORARY_DIR}/{path}.{old}.{new}.{mark}{:x}", self.clock.rng().u32(..))
    }

    pub(super) fn hold_displaced(
        &mut self,
        path: &RelPath,
        file: String,
        (planned, keep): (Hash, Keep),
        revision: Revision,
    ) {
        let (path, planned, since) = (path.clone(), Some(planned), self.clock.instant());
        self.inspect(
            file,
            Displaced { path, planned, keep, revision, since, checked: None, stuck: true },
            Grace::Given,
        );
    }

    /// Gives the file at `path`, which has the bytes `old`, other bytes, as a local program would.
    pub(super) fn rewrite(
        &mut self,
        path: &RelPath,
        (old, bytes): (Hash, &[u8]),
        keep: Keep,
    ) -> io::Result<()> {
        let aside = self.name_displaced(path, (old, Some(Hash::of(bytes))), keep);
        let new = NewFile { bytes, symlink: false, mode: NewMode::default() };
        let exchanged = self.disk.exchange(path.as_str(), &new, &aside);
        let keep = if exchanged.is_ok() { keep } else { Keep::As(Copy::Conflict) };
        self.paths.note_rewritten(path);
        self.outlet.changed(path);
        self.hold_displaced(path, aside, (old, keep), self.paths.row(path).base_revision.clone());
        exchanged.map(drop)
    }

    pub fn recover_displaced(&mut self) {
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
        let rows = self.paths.below(&root).filter(|_| !files.is_empty());
        let origins: BTreeMap<_, _> =
            rows.map(|(path, _)| (Hash::of(path.as_str()).short(), path.clone())).collect();
        for file in files {
            let Some(label) = Label::of(&file) else { continue };
            let path = origins
                .get(label.path)
                .cloned()
                .or_else(|| RelPath::new(UNKNOWN_ORIGIN).ok())
                .unwrap_or_default();
            let keep = if label.quiet { Keep::As(Copy::Quiet) } else { Keep::No };
            let (revision, since) = ("unknown".into(), self.clock.instant());
            let displaced = Displaced {
                path,
                planned: None,
                keep,
                revision,
                since,
                checked: None,
                stuck: true,
            };
            self.inspect(file, displaced, Grace::Given);
        }
    }

    pub fn inspect_due(&mut self) {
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

    /// Inspects `only` that file, or all.
    pub fn inspect_now(&mut self, only: Option<&str>, grace: Grace) {
        let meant = self
            .placer
            .displaced
            .files
            .extract_if(.., |(_, file), _| only.is_none_or(|only| only == file));
        for ((_, file), displaced) in meant.collect::<Vec<_>>() {
            self.inspect(file, displaced, grace);
        }
    }

    fn inspect(&mut self, file: String, mut displaced: Displaced, grace: Grace) {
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
    fn dispose(&mut self, file: &str, displaced: &mut Displaced, grace: Grace) -> io::Result<bool> {
        displaced.stuck = true;
        // Asked before reading: a writer that closes in between has then written already.
        let has_writer = self.disk.has_writer(file);
        let harmless = match (self.disk.stat(file)?, displaced.checked) {
            (Node::Absent | Node::UnderFile, _) => return Ok(true),
            (Node::File(stamp) | Node::Symlink(stamp), Some((checked, is_new)))
                if stamp == checked =>
            {
                Some(is_new)
            }
            (Node::File(stamp) | Node::Symlink(stamp), _) => {
                match self.check_bytes(file, stamp, displaced)? {
                    Poll::Ready(harmless) => harmless,
                    Poll::Pending => return Ok(false),
                }
            }
            _ => None,
        };
        let waited = self.clock.instant() - displaced.since;
        let in_grace = grace == Grace::Given && waited < GRACE;
        let copy = match (harmless, displaced.keep) {
            (Some(true), _) => None,
            (_, Keep::As(copy @ (Copy::Conflict | Copy::Invalid))) => Some(copy),
            (Some(false), keep) => {
                displaced.stuck = false;
                let is_safe = self.may_go(displaced);
                let may_wait = grace == Grace::Given && matches!(keep, Keep::Until { .. });
                if has_writer != Some(false) || in_grace || (!is_safe && may_wait) {
                    return Ok(false);
                }
                // Its lines may have gone on to a conflict copy, which no commit flushes.
                if matches!(keep, Keep::Until { flushed: Some(_), .. }) {
                    self.copies.of(&displaced.path).try_for_each(|it| self.disk.flush(&it.copy))?;
                }
                (!is_safe).then_some(Copy::Quiet)
            }
            // A writer that opened the file just as it moved is given the grace period to close it.
            (None, _) if has_writer == Some(true) && in_grace && displaced.planned.is_some() => {
                return Ok(false);
            }
            (None, _)
                if has_writer == Some(false)
                    && waited < 2 * GRACE
                    && self.carry_over_append(file, displaced)? =>
            {
                return Ok(true);
            }
            (None, _) => Some(Copy::Conflict),
        };
        let Some(copy) = copy else { return self.disk.remove_file(file).map(|()| true) };

        self.copies.keep(
            self.disk,
            (&displaced.path, &displaced.revision),
            file,
            copy,
            self.clock.now(),
        )?;
        Ok(true)
    }

    fn may_go(&self, displaced: &Displaced) -> bool {
        match displaced.keep {
            Keep::Until { announced, flushed } => {
                !self.paths.awaits_event(&displaced.path, announced)
                    && flushed < Some(self.placer.displaced.commits.0)
            }
            keep => keep == Keep::No,
        }
    }

    /// Says whether it has its label's new bytes or its old ones; nothing, if it has others.
    fn check_bytes(
        &mut self,
        file: &str,
        stamp: Stamp,
        displaced: &mut Displaced,
    ) -> io::Result<Poll<Option<bool>>> {
        let reading = match self.chores.read(self.disk, self.clock, file, stamp) {
            Poll::Pending => return Ok(Poll::Pending),
            Poll::Ready(Ok(read)) if !read.outdated => read.reading,
            Poll::Ready(Err(error)) if error.kind() != io::ErrorKind::PermissionDenied => {
                return Err(error);
            }
            // What is being written, or may not be read, is not harmless.
            Poll::Ready(_) => return Ok(Poll::Ready(None)),
        };
        let found = reading.content.hash.short();
        let label = Label::of(file).filter(|label| label.old == found || label.new == found);
        let harmless = label.map(|label| label.old != found);
        displaced.checked = reading.stamp.zip(harmless);
        Ok(Poll::Ready(harmless))
    }

    /// Lines that were appended to a log in the instant that it was replaced go on to the new file, as
    /// the edit that they are. Returns whether that is what `file` holds.
    fn carry_over_append(&mut self, file: &str, displaced: &Displaced) -> io::Result<bool> {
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
        let now = self.clock.tick();
        self.rewrite(
            path,
            (Hash::of(&current), &merged),
            Keep::Until { announced: 0, flushed: Some(now) },
        )?;
        // A goal that is under way must wait for this edit too.
        self.agenda.carry_over(path, Some(0));
        // The lines are not flushed at their new place yet, so the file stays, under a label with them.
        let mut keep = Keep::Until { announced: now, flushed: Some(now) };
        if displaced.keep == Keep::As(Copy::Quiet) {
            keep.never_drop();
        }
        let relabelled = self.name_displaced(path, (Hash::of(&old), None), keep);
        if self.disk.rename(file, &relabelled).is_err() {
            return Ok(false);
        }
        self.hold_displaced(path, relabelled, (Hash::of(&old), keep), displaced.revision.clone());
        Ok(true)
    }
}
