//! Restores: the real `restore` on a mount's disk, judged against what that disk showed at the time.

use std::collections::BTreeSet;

use bytes::Bytes;
use jiff::Timestamp;
use relayfile_state::{
    Hash, RelPath,
    changes::Entry,
    row::{Content, Kind},
    store::{Deposit, NotKept},
};
use relayfile_syncer::{
    engine::Engine,
    history::{Archive, Past, Point, Restoration, Restored, Sources, restore},
    local::TEMPORARY_DIR,
    request::Conflict,
};

use super::{MOUNTS, World};
use crate::{
    annals::{MemoryArchive, Moment, State, time_of},
    disk::News,
    mount::Mount,
    paths::{COPIES, are_nested, is_ignored, is_within},
    service::{Author, Service},
    setup::Given,
    text::Text,
    verdict::{Branch, Fault, Property, Verdict},
};

pub fn top_of(name: &str) -> RelPath {
    if name == "." { RelPath::root() } else { RelPath::new(name).unwrap() }
}

struct Supplier<'a> {
    mount: &'a Mount,
    engine: &'a Engine,
    service: &'a Service,
    archive: MemoryArchive,
}

impl Sources for Supplier<'_> {
    fn version(&mut self, path: &RelPath, hash: Hash) -> Option<Bytes> {
        let kept = self.mount.annals.borrow().versions.get(&hash).map(|(_, bytes)| bytes.clone());
        let stored = self.mount.stored.borrow();
        let version =
            || stored.versions().find(|it| it.hash() == hash).map(|it| it.bytes().clone());
        kept.or_else(version).or_else(|| stored.base(path, hash).map(Bytes::from))
    }

    fn fetch(&mut self, path: &RelPath) -> Result<Bytes, String> {
        self.service.text(path.as_str()).map(|text| text.bytes().clone()).ok_or("not found".into())
    }

    fn objection(&mut self, _: &RelPath) -> Option<String> {
        None
    }

    fn is_ignored(&mut self, path: &RelPath) -> bool {
        self.engine.passes_over(path)
    }

    fn mode(&mut self, _: &RelPath, _: Hash) -> Option<u16> {
        None
    }

    fn pin(&mut self, deposits: Vec<Deposit>) -> Vec<Result<(), NotKept>> {
        let pin = |(version, body): Deposit| {
            let is_full = self.mount.files.borrow().faults.full;
            let bytes = body.held().filter(|_| !is_full).ok_or(NotKept::NoRoom)?;
            self.archive.keep(
                &version.path,
                Content { hash: version.hash, kind: Kind::File },
                bytes,
            );
            Ok(())
        };
        deposits.into_iter().map(pin).collect()
    }

    fn now(&self) -> Timestamp {
        self.archive.now()
    }

    fn record(&mut self, entry: Entry) {
        self.archive.append(entry);
    }
}

impl World {
    /// Notes the disk's state, and fetches the versions that writes are about to destroy.
    pub(super) fn keep_annals(&mut self, at: usize) {
        if self.setup.is(Given::History) {
            let mut annals = self.mounts[at].annals.borrow_mut();
            annals.observe(&self.mounts[at].files.borrow());
            for path in std::mem::take(&mut annals.doomed) {
                self.service.text(path.as_str()).inspect(|text| annals.keep(&path, text.bytes()));
            }
        }
    }

    pub(super) fn note_moment(&mut self) {
        for at in (0..MOUNTS).filter(|_| self.setup.is(Given::History)) {
            let mut annals = self.mounts[at].annals.borrow_mut();
            let (state, scanned) =
                (annals.observe(&self.mounts[at].files.borrow()), annals.scanned);
            annals.moments.push(Moment { state, scanned, service: self.service.mark() });
        }
    }

    /// Returns whether the scan ended, in a mirror that is ready.
    pub(super) fn scan(&mut self, at: usize) -> Result<bool, Fault> {
        if !self.setup.is(Given::History) {
            return Ok(false);
        }
        let (mut mark, was_quiet) = (0, !self.is_awaiting(at));
        let began = self.mounts[at].annals.borrow_mut().observe(&self.mounts[at].files.borrow());
        self.tell(at, |engine| mark = engine.request_scan())?;
        while self.run_chore(at)? | self.report_chore(at)? {}
        let engine = self.mounts[at].process.as_ref().map(|process| &process.engine);
        let is_done =
            engine.is_some_and(|it| it.is_bootstrapped() && it.has_scanned(mark) == Some(Ok(())));
        // A file that is being sent is not looked at.
        if is_done && was_quiet {
            self.mounts[at].annals.borrow_mut().scanned = Some(began);
        }
        Ok(is_done)
    }

    /// With no `steps`, to what the service has.
    pub(super) fn restore(&mut self, at: usize, top: &str, steps: Option<usize>) -> Verdict {
        if self.faces[at].is_busy() || self.publications.is_busy(at) || !self.scan(at)? {
            return Ok(());
        }
        let (mount, top) = (&self.mounts[at], top_of(top));
        let annals = mount.annals.borrow();
        let moment =
            steps.map(|steps| annals.moments[annals.moments.len().saturating_sub(steps + 1)]);
        let (before, entries) =
            (annals.states.last().expect("it was scanned").clone(), annals.entries.clone());
        drop(annals);
        let (engine, root) =
            (&mount.process.as_ref().expect("it has scanned").engine, RelPath::root());
        let rows = engine.rows(&root).map(|(path, row)| (path.clone(), row.clone())).collect();
        let files = mount.files.borrow();
        let copies = files.within(COPIES).flat_map(|(copy, _)| {
            let origins = engine.rows(&root).filter(|(path, _)| copy.contains(path.as_str()));
            origins.map(|(path, _)| Conflict { path: path.clone(), copy: copy.into() })
        });
        let conflicts = copies.collect();
        drop(files);
        let past = Past { rows, conflicts, entries, versions: Vec::new(), mark: None };
        let to = moment.map_or(Point::Stored, |moment| Point::Time(time_of(moment.state)));
        let request = Restoration { paths: vec![top.clone()], to: to.clone(), dry_run: false };
        let archive = MemoryArchive::new(mount.annals.clone(), mount.files.clone());
        let mut sources = Supplier { mount, engine, service: &self.service, archive };
        // It names the files that it moves aside at random.
        fastrand::seed(self.trace.0.len() as u64);
        let restored = restore(&request, &past, &mut mount.disk(self.setup, false), &mut sources);
        self.log(format_args!(
            "mount {at} restores to {to:?}: {restored:?}\nby {:?}",
            past.entries
        ));

        let is_disturbed = self.take_as_users(at, &before)?;
        if self.has_died(at) {
            return Ok(());
        }
        if let Some(moment) = moment.filter(|_| !is_disturbed) {
            self.check_restored(at, (top.as_str(), moment), &before, &restored)?;
        }
        let files: Vec<_> = restored.files.into_iter().map(|it| (it.path, it.content)).collect();
        let held = files
            .iter()
            .map(|(path, _)| path)
            .filter(|path| past.rows.get(*path).is_some_and(|row| row.held));
        self.judge.ruled_on(at, held.map(ToString::to_string));
        self.tell(at, |engine| engine.on_restored(files))?;
        self.scan(at).map(drop)
    }

    /// Has the judge take a restore's changes for a user's. Returns whether a fault or a save crossed it.
    fn take_as_users(&mut self, at: usize, before: &State) -> Result<bool, Fault> {
        let shared = self.mounts[at].files.clone();
        let mut files = shared.borrow_mut();
        let is_disturbed = files.faults.full
            || files.news.iter().any(|it| matches!(it, News::Raced(..) | News::Failed));
        let mut changed = BTreeSet::new();
        // Like a user, it may remove a directory that it has emptied.
        files.news.retain(|news| !matches!(news, News::RemovedUsersDir(..)));
        for news in &files.news {
            if let News::Placed(path, _) = news {
                changed.extend((!is_within(path, ".relay")).then_some(path));
            }
        }
        for path in changed {
            let (old, new) = (before.get(path), files.text(path));
            self.judge.saved(Author::Mount(at), path, old, new);
            let mut stored = self.service.since(0).iter().filter_map(|change| change.new.as_ref());
            let Some(old) = old.filter(|old| !stored.any(|text| text == *old)) else { continue };
            let has_it = |(_, copy): (&str, &Text)| copy.bytes().starts_with(old.bytes());
            if !files.within(".relay").any(has_it) {
                Property::Lost
                    .broken(format!("a restore left no copy of {path}, which was unsent"))?;
            }
            self.judge.reached.insert(Branch::DroppedUnsent);
        }
        // What it leaves aside when it is cut short becomes a conflict copy.
        self.judge.shaken |= is_disturbed || files.faults.has_died();
        drop(files);
        self.judge_disk(at).map(|()| is_disturbed)
    }

    /// Each path is named, or as it was at the moment. Where the mount had had no look at the disk just
    /// then, it may be as it was at any time since the last look.
    fn check_restored(
        &mut self,
        at: usize,
        (top, moment): (&str, Moment),
        before: &State,
        restored: &Restored,
    ) -> Verdict {
        let (annals, files) = (self.mounts[at].annals.borrow(), self.mounts[at].files.borrow());
        let Some(scanned) = moment.scanned else { return Ok(()) };
        let states = &annals.states[scanned..=moment.state];
        let paths: BTreeSet<_> = annals.states[scanned..].iter().flat_map(State::keys).collect();
        for path in paths.iter().copied() {
            let (now, then) = (files.text(path), annals.states[moment.state].get(path));
            if !is_within(path, top) && now != before.get(path) {
                return Property::FalseRestore.broken(format!("{path} was not asked for"));
            }
            if !is_within(path, top) || is_ignored(path, true) {
                continue;
            }
            let stored = || self.service.states(path, 0).flatten();
            let was_stored = self.service.states(path, moment.service).next().flatten();
            if let Some(note) = restored.outcome.paths.iter().find(|note| note.path == *path) {
                let is_lacking = note.reason.contains("no copy");
                // A file that was moved aside is in the store only once a chore has read it.
                let is_unread = files.within(TEMPORARY_DIR).any(|(_, text)| Some(text) == then);
                let is_sure = scanned == moment.state
                    && !(self.judge.shaken || self.judge.has_withdrawals || is_unread);
                // Two users may write a text that has no lines, each unknown to the other.
                let is_known = |text: &Text| {
                    !text.lines().is_empty() && !self.judge.is_unanswered(at, path, text)
                };
                if is_lacking && is_sure && then.is_some_and(is_known) && then == was_stored {
                    return Property::FalseRestore
                        .broken(format!("it has lost {then:?} of {path}"));
                }
                self.judge.reached.extend(is_lacking.then_some(Branch::NamedUnrestorable));
                continue;
            }
            // Only a listing showed it, or a peer created it too, so its removal might delete the peer's.
            let is_peers = || {
                let mut changes = self.service.since(0).iter();
                changes.any(|it| it.path == *path && it.by != Author::Mount(at))
            };
            let is_spared = restored.outcome.warnings.iter().any(|note| note.path == *path);
            if is_spared
                && states.iter().any(|it| !it.contains_key(path))
                && (stored().any(|text| Some(text) == now) || is_peers())
            {
                continue;
            }
            // A file that the service had, and the disk lacked, may have been one that was yet to be fetched.
            let was_gap = states.iter().any(|it| !it.contains_key(path))
                && (was_stored.is_some() || self.judge.shaken)
                && stored().any(|text| Some(text) == now);
            let is_obstructed = restored.outcome.paths.iter().any(|it| are_nested(&it.path, path));
            if !states.iter().any(|state| state.get(path) == now) && !was_gap && !is_obstructed {
                return Property::FalseRestore
                    .broken(format!("{path} is {now:?}, and was {then:?}"));
            }
            self.judge.reached.extend((now != before.get(path)).then_some(Branch::Restored));
        }
        Ok(())
    }
}
