//! Files that were moved aside to make room for another version.
//!
//! One is removed only while it still has the bytes that were planned for and nobody has it open for
//! writing; otherwise it becomes a conflict copy. Its name says which bytes those are, so a crash
//! loses nothing: `<path>.<old bytes>.<new bytes>.<random>`, the first three as hashes.

use std::{
    collections::BTreeMap,
    io,
    time::{Duration, Instant},
};

use bytes::Bytes;
use relayfile_state::{
    Hash, RelPath,
    row::{Kind, Revision, Stamp},
};

use super::Engine;
use crate::{
    local::{NewFile, NewMode, Node, TEMPORARY_DIR},
    merge::{leading_lines, merge},
};

/// For an open that had found the old file just before it moved.
const GRACE: Duration = Duration::from_millis(200);
/// The same, where writers cannot be seen.
const BLIND_GRACE: Duration = Duration::from_secs(10);
/// The name of a conflict copy whose own path is no longer known.
const UNKNOWN_ORIGIN: &str = "recovered";

/// By when each is next inspected, and its path in `.relay/tmp`.
#[derive(Debug, Default)]
pub struct DisplacedFiles(BTreeMap<(Instant, String), Displaced>);

#[derive(Debug)]
struct Displaced {
    /// Not known for one that an earlier run left behind.
    path: Option<RelPath>,
    /// The bytes that it was planned to have, unless it is to be kept anyway.
    planned: Option<Hash>,
    revision: Revision,
    since: Instant,
    /// As it was when it last had the planned bytes.
    checked: Option<Stamp>,
    /// It holds unsent bytes that have not been put anywhere else yet.
    stuck: bool,
}

/// Whether a file that is known to have no writer waits out its grace period.
#[derive(Clone, Copy, PartialEq)]
pub enum Grace {
    Given,
    /// The process is ending.
    Waived,
}

impl DisplacedFiles {
    pub fn next_due(&self) -> Option<Instant> {
        self.0.keys().next().map(|(due, _)| *due)
    }

    pub fn is_stuck(&self) -> bool {
        self.0.values().any(|displaced| displaced.stuck)
    }
}

impl Displaced {
    fn left_behind(since: Instant) -> Self {
        let revision = "unknown".into();
        Self { path: None, planned: None, revision, since, checked: None, stuck: false }
    }
}

/// What a displaced file's name says, in short hashes.
struct Label<'a> {
    path: &'a str,
    /// Bytes that it may be removed with. It has the new ones if a crash came before the exchange.
    harmless: [&'a str; 2],
}

impl<'a> Label<'a> {
    fn of(file: &'a str) -> Option<Self> {
        let name = file.rsplit_once('/').map_or(file, |(_, name)| name);
        let [path, old, new, _random] = name.split('.').collect::<Vec<_>>()[..] else {
            return None;
        };
        Some(Self { path, harmless: [old, new] })
    }
}

impl Engine {
    /// Without `old`, the file is always kept.
    pub(super) fn name_displaced(
        &mut self,
        path: &RelPath,
        old: Option<Hash>,
        new: Option<Hash>,
    ) -> String {
        let [path, old, new] = [Some(Hash::of(path.as_str())), old, new]
            .map(|hash| hash.map(|hash| hash.short()).unwrap_or_default());
        format!("{TEMPORARY_DIR}/{path}.{old}.{new}.{:x}", self.rng.u32(..))
    }

    pub(super) fn hold_displaced(
        &mut self,
        path: &RelPath,
        file: String,
        planned: Option<Hash>,
        revision: Revision,
    ) {
        let path = Some(path.clone());
        let displaced =
            Displaced { path, planned, revision, ..Displaced::left_behind(self.now.instant) };
        self.inspect(file, displaced, Grace::Given);
    }

    pub(super) fn recover_displaced(&mut self) -> io::Result<()> {
        for (name, _) in self.disk.list(TEMPORARY_DIR)? {
            if let Some(name) = name.to_str().filter(|name| Label::of(name).is_some()) {
                let displaced = Displaced::left_behind(self.now.instant);
                self.inspect(format!("{TEMPORARY_DIR}/{name}"), displaced, Grace::Given);
            }
        }
        Ok(())
    }

    pub(super) fn inspect_displaced(&mut self) {
        while self.displaced.next_due().is_some_and(|due| due <= self.now.instant)
            && let Some(((_, file), displaced)) = self.displaced.0.pop_first()
        {
            self.inspect(file, displaced, Grace::Given);
        }
    }

    pub(super) fn inspect_all_displaced(&mut self, grace: Grace) {
        for ((_, file), displaced) in std::mem::take(&mut self.displaced.0) {
            self.inspect(file, displaced, grace);
        }
    }

    fn inspect(&mut self, file: String, mut displaced: Displaced, grace: Grace) {
        match self.dispose(&file, &mut displaced, grace) {
            Ok(true) => return,
            Ok(false) => {}
            Err(error) => self.report_disk_error(&format!("cannot put away {file}"), &error),
        }
        self.displaced.0.insert((self.after(GRACE), file), displaced);
    }

    /// Returns whether the file is dealt with.
    fn dispose(&mut self, file: &str, displaced: &mut Displaced, grace: Grace) -> io::Result<bool> {
        // Asked before reading: a writer that closes in between has then written already.
        let has_writer = self.disk.has_writer(file);
        let intact = match self.disk.stat(file)? {
            Node::Absent | Node::UnderFile => return Ok(true),
            Node::File(stamp) | Node::Symlink(stamp) if displaced.checked == Some(stamp) => true,
            _ => self.has_harmless_bytes(file, displaced),
        };
        let waited = self.now.instant - displaced.since;
        let in_grace = grace == Grace::Given && waited < GRACE;
        if intact {
            let free = has_writer.map_or(waited >= BLIND_GRACE, |writer| !writer && !in_grace);
            if free {
                self.disk.remove_file(file)?;
            }
            return Ok(free);
        }
        displaced.stuck = true;
        // A writer that opened the file just as it moved is given the grace period to close it.
        if let (Some(path), Some(planned)) = (&displaced.path, displaced.planned)
            && waited < 2 * GRACE
        {
            if has_writer == Some(true) && in_grace {
                return Ok(false);
            }
            if has_writer == Some(false) && self.carry_over_append(path, file, planned)? {
                self.disk.remove_file(file)?;
                return Ok(true);
            }
        }
        let path = displaced.path.clone().unwrap_or_else(|| self.origin_of(file));
        self.keep_copy(&path, file, &displaced.revision)?;
        Ok(true)
    }

    /// What cannot be read is not harmless, and so is kept.
    fn has_harmless_bytes(&mut self, file: &str, displaced: &mut Displaced) -> bool {
        let Ok(reading) = self.disk.read(file) else { return false };
        let found = reading.content.hash.short();
        let harmless = Label::of(file).is_some_and(|label| label.harmless.contains(&&*found));
        displaced.checked = reading.stamp.filter(|_| harmless);
        harmless
    }

    /// Lines that were appended to a log in the instant that it was replaced go on to the new file, as
    /// the edit that they are. Returns whether that is what `file` holds.
    fn carry_over_append(&mut self, path: &RelPath, file: &str, planned: Hash) -> io::Result<bool> {
        let (Some(old), Some(current)) = (self.read_text(file), self.read_text(path.as_str()))
        else {
            return Ok(false);
        };
        let merged = leading_lines(&old, planned).and_then(|base| merge(base, &old, &current));
        let Some(merged) = merged else { return Ok(false) };
        let replaced = Some(Hash::of(&current));
        let aside = self.name_displaced(path, replaced, Some(Hash::of(&merged)));
        let new = NewFile { bytes: &merged, symlink: false, mode: NewMode::default() };
        let exchanged = self.disk.exchange(path.as_str(), &new, &aside);
        self.hold_displaced(path, aside, replaced, self.table.row(path).base_revision.clone());
        self.changed(path);
        // A goal that is under way must wait for this edit too.
        self.agenda.outbound.entry(path.clone()).or_default();
        self.agenda.wake_at(path, self.now.instant);
        exchanged.map(|_| true)
    }

    /// Nothing, for a symlink and for a file that is large or unreadable.
    fn read_text(&mut self, file: &str) -> Option<Bytes> {
        let reading = self.disk.read(file).ok()?;
        reading.body.held().filter(|_| reading.content.kind != Kind::Symlink).cloned()
    }

    fn origin_of(&self, file: &str) -> RelPath {
        let labelled = Label::of(file).and_then(|label| {
            let mut paths = self.table.below(&RelPath::root()).map(|(path, _)| path);
            paths.find(|path| Hash::of(path.as_str()).short() == label.path).cloned()
        });
        labelled.or_else(|| RelPath::new(UNKNOWN_ORIGIN).ok()).unwrap_or_default()
    }
}
