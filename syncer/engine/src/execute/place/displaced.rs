//! Files that were moved aside to make room for another version.
//!
//! One that has the bytes that were planned for goes to the store, and `custody` then unlinks it; any other
//! becomes a conflict copy. Its name says which bytes those are, so a crash loses nothing:
//! `<path>.<old bytes>.<new bytes>.<random>`, the first three as hashes. The last part begins with `q` if
//! they are to be pinned.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    task::Poll,
    time::{Duration, Instant},
};

use relayfile_state::{Hash, RelPath, row::Revision};

use super::{Copy, Placer, Placing, Swap};
use crate::{
    clock::Tick,
    custody::{self, Backup, Hashed, Kept, Unlinked, Waiver},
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
    /// The service has had them, and an event has shown it moving on. The history keeps them if it has room.
    Spare,
    /// They are spare once events have shown what replies had by this tick. If that never happens, they
    /// are pinned.
    Until(Tick),
    /// Nothing shows whether a peer has replaced them or the service has lost them.
    Pinned,
    /// They may no longer be read.
    Denied,
    As(Copy),
}

impl Keep {
    pub fn pin(&mut self) {
        if matches!(self, Self::Until(_)) {
            *self = Self::Pinned;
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
}

#[derive(Debug)]
struct Displaced {
    path: RelPath,
    /// The bytes that it was planned to have. Not known for one that an earlier run left behind.
    planned: Option<Hash>,
    keep: Keep,
    revision: Revision,
    since: Instant,
    /// As it was when its bytes were last given to the store, and how they were to be kept then.
    deposited: Option<(Hashed, Keep)>,
    /// It may hold unsent bytes that are nowhere else.
    stuck: bool,
}

impl DisplacedFiles {
    pub fn len(&self) -> usize {
        self.files.len()
    }

    pub fn on_reset(&mut self, now: Instant) {
        let waiting = self.files.extract_if(.., |_, it| matches!(it.keep, Keep::Until(_)));
        for ((_, file), displaced) in waiting.collect::<Vec<_>>() {
            self.files
                .insert((now, file), Displaced { keep: Keep::As(Copy::Conflict), ..displaced });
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

/// What a displaced file's name says, in short hashes.
struct Label<'a> {
    path: &'a str,
    old: &'a str,
    /// The file has these if a crash came before the exchange.
    new: &'a str,
    pinned: bool,
}

impl<'a> Label<'a> {
    fn of(file: &'a str) -> Option<Self> {
        let name = file.rsplit_once('/').map_or(file, |(_, name)| name);
        let [path, old, new, random] = name.split('.').collect::<Vec<_>>()[..] else { return None };
        Some(Self { path, old, new, pinned: random.starts_with('q') })
    }
}

/// A place aside for the file at `path`, where the engine finds it after a restore or a crash. If it still
/// has the `expected` bytes once no program has it open, it is pinned and unlinked. Else it is a conflict copy.
pub fn name_to_keep(path: &RelPath, expected: Option<Hash>) -> String {
    let old = expected.map(|hash| hash.short()).unwrap_or_default();
    format!("{TEMPORARY_DIR}/{}.{old}..q{:x}", Hash::of(path.as_str()).short(), fastrand::u32(..))
}

impl Placing<'_> {
    pub(super) fn name_displaced(
        &mut self,
        path: &RelPath,
        (old, new): (Hash, Option<Hash>),
        keep: Keep,
    ) -> String {
        let (old, mark) = match keep {
            Keep::Spare | Keep::Denied => (Some(old), ""),
            Keep::Until(_) | Keep::Pinned => (Some(old), "q"),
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
            Displaced { path, planned, keep, revision, since, deposited: None, stuck: true },
            Grace::Given,
        );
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
        let label = self.name_displaced(path, (hash, None), keep);
        self.disk.rename(&file, &label).map_or(file, |()| label)
    }

    /// Gives the file at `path`, which has the bytes `old`, a merge of them, as a local program would.
    fn rewrite(&mut self, path: &RelPath, old: Hash, bytes: &[u8]) -> io::Result<()> {
        let mut aside =
            self.name_displaced(path, (old, Some(Hash::of(bytes))), Keep::As(Copy::Conflict));
        let new = NewFile {
            bytes,
            symlink: false,
            mode: NewMode { durable: true, ..NewMode::default() },
        };
        let exchanged = self.disk.exchange(path.as_str(), &new, &aside);
        if exchanged.is_ok() {
            aside = self.relabel(path, aside, old, Keep::Spare);
        }
        self.paths.note_rewritten(path);
        self.outlet.changed(path);
        self.hold_displaced(
            path,
            aside,
            (old, Keep::Spare),
            self.paths.row(path).base_revision.clone(),
        );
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
            let keep = if label.pinned { Keep::Pinned } else { Keep::Spare };
            let (revision, since) = ("unknown".into(), self.clock.instant());
            let displaced = Displaced {
                path,
                planned: None,
                keep,
                revision,
                since,
                deposited: None,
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
        let (has_writer, node) = (self.disk.has_writer(file), self.disk.stat(file)?);
        if matches!(node, Node::Absent | Node::UnderFile) {
            return Ok(true);
        }
        if grace == Grace::Waived && self.is_waiting(displaced) {
            displaced.keep.pin();
        }
        let Poll::Ready(expected) = self.deposit(file, node, displaced)? else { return Ok(false) };
        let waited = self.clock.instant() - displaced.since;
        let in_grace = grace == Grace::Given && waited < GRACE;
        let copy = match (expected, displaced.keep) {
            (Some(_), _) if in_grace || self.is_waiting(displaced) => return Ok(false),
            (Some(hashed), _) => return self.unlink(file, hashed, displaced),
            (None, Keep::As(copy)) => copy,
            // A writer that opened the file just as it moved is given the grace period to close it.
            _ if has_writer == Some(true) && in_grace && displaced.planned.is_some() => {
                return Ok(false);
            }
            _ if has_writer == Some(false)
                && waited < 2 * GRACE
                && self.carry_over_append(file, displaced)? =>
            {
                return Ok(true);
            }
            _ => Copy::Conflict,
        };
        let origin = (&displaced.path, displaced.revision.as_str());
        self.copies.keep(self.disk, origin, file, copy, self.clock.now()).map(|()| true)
    }

    /// Whether a reset could still show its bytes to be the only ones.
    fn is_waiting(&self, displaced: &Displaced) -> bool {
        matches!(displaced.keep, Keep::Until(tick) if self.paths.awaits_event(&displaced.path, tick))
    }

    /// Gives the file's bytes to the store if they are those of its label, and need no conflict copy.
    fn deposit(
        &mut self,
        file: &str,
        node: Node,
        displaced: &mut Displaced,
    ) -> io::Result<Poll<Option<Hashed>>> {
        let (Node::File(stamp) | Node::Symlink(stamp)) = node else { return Ok(Poll::Ready(None)) };
        if let Some((hashed, keep)) = displaced.deposited.take()
            && hashed.is_current(node)
            && keep == displaced.keep
            && (keep == Keep::Denied || self.ledger.kept(hashed.content().hash) != Kept::Missing)
        {
            (displaced.deposited, displaced.stuck) = (Some((hashed, keep)), false);
            return Ok(Poll::Ready(Some(hashed)));
        }
        let reading = match self.chores.read(self.disk, self.clock, file, stamp) {
            Poll::Pending => return Ok(Poll::Pending),
            Poll::Ready(Ok(read)) if !read.outdated => read.reading,
            Poll::Ready(Err(error)) if error.kind() != io::ErrorKind::PermissionDenied => {
                return Err(error);
            }
            // What is being written, or may not be read, is not as expected.
            Poll::Ready(_) => return Ok(Poll::Ready(None)),
        };
        let found = reading.content.hash.short();
        match Label::of(file) {
            Some(label) if label.old == found && !matches!(displaced.keep, Keep::As(_)) => {}
            Some(label) if label.old != found && label.new == found => displaced.keep = Keep::Spare,
            _ => return Ok(Poll::Ready(None)),
        }
        displaced.stuck = false;
        if displaced.keep != Keep::Denied {
            self.ledger.keep(&displaced.path, &reading, displaced.keep == Keep::Pinned)?;
        }
        displaced.deposited = Some((Hashed::of(&reading), displaced.keep));
        Ok(Poll::Ready(Some(Hashed::of(&reading))))
    }

    /// Returns whether the file has gone.
    fn unlink(
        &mut self,
        file: &str,
        hashed: Hashed,
        displaced: &mut Displaced,
    ) -> io::Result<bool> {
        let backup = match displaced.keep {
            Keep::Denied => Backup::Waived(Waiver::Denied),
            _ => Backup::Store(self.ledger),
        };
        let outcome = custody::unlink(self.disk, file, hashed, backup)?;
        self.outlet.count().waivers += u64::from(matches!(outcome, Unlinked::Waived(_)));
        displaced.stuck = outcome == Unlinked::Changed;
        Ok(matches!(outcome, Unlinked::Gone | Unlinked::Waived(_)))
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
