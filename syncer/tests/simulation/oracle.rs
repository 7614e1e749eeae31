//! The promise that no work is lost, judged from outside.
//!
//! Every line that a user saved, and no user removed, must end on the service at a path that a user gave
//! it, or in an open conflict. The oracle hears what users do and what disasters destroy, and looks at
//! the service and the disks. Nothing that an engine does or says changes what is owed.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    judge::Scene,
    paths::{is_open_conflict, is_private},
    service::{Author, Mark},
    text::{LineId, Text, only_in},
    verdict::{Property, Verdict},
};

#[derive(Default)]
pub struct Oracle {
    lines: Vec<Line>,
    /// Lines that a mount called flushed at a path after a reset had taken them, with the resets so far. Its user's
    /// next change may have them sent for another reason, and so ends the doubt.
    doubted: Vec<(usize, String, LineId, u32)>,
    /// Where a power cut has taken the note of a mount's last write, which is then like a peer's to it.
    pub forgotten: BTreeSet<(usize, String)>,
}

#[derive(Default)]
struct Line {
    /// Where users have left it, and which: one path, unless its file was copied. It is owed while there is any.
    homes: BTreeMap<String, Author>,
    /// Who has put it at which path, and who has removed it at which.
    given: Vec<(Author, String)>,
    removed: Vec<(Author, String)>,
}

impl Line {
    fn give(&mut self, by: Author, path: &str, is_owed: bool) {
        // Of two users who put it there and remove it there, either may reach the service second.
        let is_contested = self.removed.iter().any(|(other, at)| *other != by && at == path);
        self.homes.extend((is_owed && !is_contested).then(|| (path.to_owned(), by)));
        self.given.push((by, path.into()));
    }

    fn is_removed_at(&self, path: &str) -> bool {
        !self.homes.contains_key(path) && self.removed.iter().any(|(_, at)| at == path)
    }

    fn remove(&mut self, by: Author, path: &str) {
        // A user who has not heard of a rename removes it under its old name. One who has not heard of
        // its removal there takes nothing from a copy.
        if !self.is_removed_at(path) && self.homes.remove(path).is_none() {
            self.homes.clear();
        }
        self.removed.push((by, path.into()));
    }
}

impl Oracle {
    pub fn new_line(&mut self) -> LineId {
        self.lines.push(Line::default());
        self.lines.len() - 1
    }

    pub fn is_owed(&self, line: LineId) -> bool {
        !self.lines[line].homes.is_empty()
    }

    pub fn is_owed_at(&self, line: LineId, path: &str) -> bool {
        self.lines[line].homes.contains_key(path)
    }

    /// The paths at which users have put the line.
    pub fn paths(&self, line: LineId) -> impl Iterator<Item = &String> {
        self.lines[line].given.iter().map(|(_, path)| path)
    }

    /// A user saw `old` at the path, and made it `new`.
    pub fn saved(&mut self, by: Author, path: &str, old: Option<&Text>, new: Option<&Text>) {
        self.doubted.retain(|(at, ..)| by != Author::Mount(*at));
        only_in(old, new).for_each(|line| self.lines[line].remove(by, path));
        for line in only_in(new, old) {
            let is_owed = self.is_owed(line) || self.lines[line].given.is_empty();
            self.lines[line].give(by, path, is_owed);
        }
    }

    /// A user renamed a file with this text over whatever was at `to`.
    pub fn renamed(&mut self, by: Author, [from, to]: [&str; 2], text: &Text, old: Option<&Text>) {
        self.doubted.retain(|(at, ..)| by != Author::Mount(*at));
        only_in(old, Some(text)).for_each(|line| self.lines[line].remove(by, to));
        for line in text.lines() {
            let was_owed = self.lines[*line].homes.remove(from).is_some();
            self.lines[*line].give(by, to, was_owed);
        }
    }

    /// A user has let the line come to this path. It is owed where it was.
    pub fn allow(&mut self, by: Author, path: &str, line: LineId) {
        self.lines[line].give(by, path, false);
    }

    /// A reset, a wipe or a power cut has destroyed `text`. What no file has now was beyond any mount's help.
    /// A running cache does not count, nor a file whose read was refused: each is dropped on the service's word.
    /// Nor does a stored file from which a user has removed the line.
    pub fn destroyed(&mut self, scene: Scene<'_>, text: &Text) {
        let disks: Vec<_> = scene.mounts.iter().map(|it| (it, it.files.borrow())).collect();
        for line in text.lines() {
            let on_disks = disks.iter().flat_map(|(mount, files)| {
                files
                    .within("")
                    .filter(|it| it.1.has(*line) && !mount.may_drop(scene.service, it.1))
            });
            let stored = scene.service.files().chain(scene.service.shelved());
            let stored =
                stored.filter(|it| it.1.has(*line) && !self.lines[*line].is_removed_at(it.0));
            // A gap that was renamed may have brought a later version to a path that no user gave it.
            let counts = |path: &&str| is_private(path) || self.paths(*line).any(|it| it == path);
            let stored: Vec<_> = stored.collect();
            let is_stored = !stored.is_empty();
            let left = stored.into_iter().chain(on_disks).map(|it| it.0);
            let left: Vec<_> = left.filter(counts).collect();
            let homes = &mut self.lines[*line].homes;
            // It is owed at the homes that still have it, unless it is on its way between two names.
            if left.is_empty() || left.iter().any(|path| homes.contains_key(*path)) {
                homes.retain(|home, _| left.contains(&home.as_str()));
            } else if let Some(&by) = homes.values().next()
                && !is_stored
                && !left.iter().any(|path| is_private(path))
            {
                // Nothing can fill its homes, as a renamed gap would have. So it is owed where a disk has it.
                *homes = left.iter().map(|path| (path.to_string(), by)).collect();
            }
        }
    }

    /// A text has lost one of its places, so each of its lines that is owed must have another.
    pub fn check_somewhere(&self, scene: Scene<'_>, dropped: &Text) -> Verdict {
        let is_somewhere = |line: LineId| {
            scene.service.files().chain(scene.service.shelved()).any(|(_, text)| text.has(line))
                || scene.mounts.iter().any(|mount| mount.has_anywhere(line))
        };
        match dropped.lines().iter().find(|line| self.is_owed(**line) && !is_somewhere(**line)) {
            Some(line) => Property::Lost.broken(format!("{} is nowhere", self.name(*line))),
            None => Ok(()),
        }
    }

    /// A file may have a line twice only if two users have put it at one path.
    pub fn check_single(&self, path: &str, text: &Text) -> Verdict {
        let lines = text.lines();
        let is_doubled = |(at, line): &(usize, &LineId)| {
            let given = &self.lines[**line].given;
            lines[..*at].contains(line)
                && !given.iter().any(|one| given.iter().any(|it| it.0 != one.0 && it.1 == one.1))
        };
        match lines.iter().enumerate().find(is_doubled).filter(|_| !is_private(path)) {
            Some((_, line)) => Property::Doubled.broken(format!("{path} has line {line} twice")),
            None => Ok(()),
        }
    }

    /// Mount `at` says that the service has this line of `path`, which it had when it was asked at `mark`.
    /// By then users had put it at `given` paths. One that they have given it since will do too.
    /// `is_changed` says that its user has changed the path since.
    pub fn check_flushed(
        &mut self,
        scene: Scene<'_>,
        (at, mark): (usize, Mark),
        (path, line, given): (&str, LineId, usize),
        is_changed: bool,
    ) -> Verdict {
        let has_it = |text: Option<&Text>| text.is_some_and(|text| text.has(line));
        let Some(&user) = self.lines[line].homes.get(path) else { return Ok(()) };
        let last = scene.service.changes_of(path, 0).filter(|it| has_it(it.old.as_ref())).last();
        let is_reset = last.is_some_and(|change| change.by == Author::Reset);
        let paths = self.paths(line).skip(given).map(String::as_str).chain([path]);
        let was_stored = paths.flat_map(|it| scene.service.states(it, mark)).any(has_it);
        match last.map(|change| change.by) {
            _ if was_stored => {}
            // Another user has renamed its file away or back, and answers for where it is.
            Some(Author::Mount(other)) if other != at => {}
            Some(Author::Mount(_)) if self.forgotten.contains(&(at, path.into())) => {}
            _ if !is_reset && matches!(user, Author::Mount(other) if other != at) => {}
            // A restore that no cursor shows is a peer's change to any mount. What it does next tells.
            _ if is_reset && is_changed => {}
            _ if is_reset => self.doubted.push((at, path.into(), line, scene.service.resets)),
            _ => {
                return Property::FalseFlush
                    .broken(format!("the service lacks line {line} of {path}"));
            }
        }
        Ok(())
    }

    /// Mount `at` has sent these lines of `path`, or put them in a conflict, and so knew that they were not stored.
    pub fn check_unclaimed(&self, scene: Scene<'_>, at: usize, path: &str, text: &Text) -> Verdict {
        let is_claimed = |line: &&LineId| {
            self.doubted.contains(&(at, path.into(), **line, scene.service.resets))
        };
        match text.lines().iter().find(is_claimed) {
            Some(line) => Property::FalseFlush
                .broken(format!("mount {at} called {} flushed after a reset", self.name(*line))),
            None => Ok(()),
        }
    }

    /// The line has left the path on the service once more, so what a mount does next may be about that.
    pub fn left_again(&mut self, path: &str, line: LineId) {
        self.doubted.retain(|(_, other, doubted, _)| other != path || *doubted != line);
    }

    /// For when all has settled. `stays_local` picks the files that their users chose not to send.
    pub fn check_end(
        &self,
        scene: Scene<'_>,
        stays_local: impl Fn(&str, &Text) -> bool,
    ) -> Verdict {
        let is_safe = |line: LineId| {
            let is_given = |path: &str| self.paths(line).any(|it| it == path);
            let is_kept = |(path, text): (&str, &Text)| {
                text.has(line)
                    && (is_open_conflict(path) || (is_given(path) && stays_local(path, text)))
            };
            scene.service.files().any(|(path, text)| text.has(line) && is_given(path))
                || scene.mounts.iter().any(|it| it.files.borrow().within("").any(is_kept))
        };
        let astray = (0..self.lines.len()).filter(|line| self.is_owed(*line) && !is_safe(*line));
        let (expiring, lost): (Vec<_>, Vec<_>) =
            astray.partition(|line| scene.mounts.iter().any(|it| it.has_expiring(*line)));
        match (lost.first(), expiring.first()) {
            (Some(line), _) => Property::Lost
                .broken(format!("{} ends at no path that a user gave it", self.name(*line))),
            (_, Some(line)) => Property::Expiring
                .broken(format!("{} ends only in a copy that expires", self.name(*line))),
            _ => Ok(()),
        }
    }

    fn name(&self, line: LineId) -> String {
        format!("line {line} of {:?}", self.lines[line].homes.keys())
    }
}
