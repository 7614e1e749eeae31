//! The account of every line that was ever saved.
//!
//! A line is *owed* from its save until a user has seen and removed it. Its *homes* are the paths
//! where users left it: one, unless its file was copied.

use relayfile_syncer::local::TEMPORARY_DIR;

use super::Scene;
use crate::{
    paths::{is_private, is_within},
    service::{Author, Change},
    text::{LineId, Text, only_in},
    verdict::{Property, Verdict},
};

#[derive(Default)]
pub struct Lines(Vec<Line>);

pub struct Line {
    pub author: Author,
    homes: Vec<String>,
    /// Each path that a user has put it at, as often as one has.
    pub brought: Vec<String>,
    /// The paths at which a user has removed it.
    removed: Vec<String>,
    /// The paths at which the service has replaced it, so that mirrors are told to drop it there.
    left: Vec<String>,
    pub was_stored: bool,
    /// Whether somebody has deleted a file that had it, as far as a mount can tell.
    pub may_leave: bool,
    /// Whether it was written to an open file, or to one that was just being replaced.
    pub is_unflushed: bool,
    pub has_raced: bool,
}

impl Line {
    pub fn is_owed(&self) -> bool {
        !self.homes.is_empty()
    }

    pub fn is_owed_at(&self, path: &str) -> bool {
        self.homes.iter().any(|home| home == path)
    }

    /// Whether the service has had it at the path, and has told mirrors to drop it there.
    pub fn has_left(&self, path: &str) -> bool {
        self.left.iter().any(|other| other == path)
    }

    pub fn times_brought(&self, path: &str) -> usize {
        self.brought.iter().filter(|other| *other == path).count()
    }

    /// To any one path, since a rename may carry that file's edits to another.
    fn was_brought_twice(&self) -> bool {
        self.brought.iter().any(|path| self.times_brought(path) > 1)
    }

    /// Away from its homes, the user saw it where a rename had taken it, or was yet to.
    fn remove(&mut self, path: &str) {
        let is_home = self.is_owed_at(path);
        self.homes.retain(|home| is_home && home != path && !is_private(home));
        self.removed.push(path.into());
        self.may_leave = true;
    }

    fn settle_at(&mut self, path: &str) {
        if !self.is_owed_at(path) {
            self.homes.push(path.into());
        }
    }
}

impl std::ops::Index<LineId> for Lines {
    type Output = Line;

    fn index(&self, line: LineId) -> &Line {
        &self.0[line]
    }
}

impl std::ops::IndexMut<LineId> for Lines {
    fn index_mut(&mut self, line: LineId) -> &mut Line {
        &mut self.0[line]
    }
}

impl Lines {
    pub fn new_line(&mut self, author: Author) -> LineId {
        self.0.push(Line {
            author,
            homes: Vec::new(),
            brought: Vec::new(),
            removed: Vec::new(),
            left: Vec::new(),
            was_stored: false,
            may_leave: false,
            is_unflushed: false,
            has_raced: false,
        });
        self.0.len() - 1
    }

    pub fn saved(&mut self, path: &str, old: Option<&Text>, new: Option<&Text>) {
        only_in(old, new).for_each(|line| self[line].remove(path));
        for line in only_in(new, old) {
            let line = &mut self[line];
            if line.is_owed() || line.brought.is_empty() {
                line.settle_at(path);
            }
            line.brought.push(path.into());
        }
    }

    pub fn renamed(&mut self, from: &str, to: &str, text: &Text, replaced: Option<&Text>) {
        only_in(replaced, Some(text)).for_each(|line| self[line].remove(to));
        only_in(Some(text), replaced).for_each(|line| self[line].brought.push(to.into()));
        for id in text.lines() {
            let line = &mut self[*id];
            // If `to` had the line already, a peer's removal of it there may as well come second.
            let is_removed =
                replaced.is_some_and(|it| it.has(*id)) && line.removed.iter().any(|it| it == to);
            if line.is_owed_at(from) {
                line.homes.retain(|home| home != from);
                if !is_removed {
                    line.settle_at(to);
                }
            } else if line.removed.iter().any(|it| it == from) {
                // A peer's removal of it follows the rename.
                line.homes.retain(|home| home != to);
            }
        }
    }

    /// A mount has taken its user's file to the name that a peer gave it.
    pub fn moved(&mut self, from: &str, to: &str, text: &Text, by: Author) {
        for id in text.lines() {
            let line = &mut self[*id];
            if line.author == by && !line.was_stored && line.is_owed_at(from) {
                line.homes.retain(|home| home != from);
                line.settle_at(to);
            }
        }
    }

    pub fn move_home(&mut self, text: &Text, to: &str) {
        for id in text.lines() {
            if self[*id].is_owed() && !self[*id].was_stored {
                self[*id].homes = vec![to.into()];
            }
        }
    }

    pub fn brought_again(&mut self, path: &str, text: &Text) {
        text.lines().iter().for_each(|line| self[*line].brought.push(path.into()));
    }

    pub fn may_leave_service(&mut self, lines: impl Iterator<Item = LineId>) {
        lines.for_each(|line| self[line].may_leave = true);
    }

    pub fn tore(&mut self, before: &Text, after: Option<&Text>) {
        for line in only_in(Some(before), after) {
            if self[line].is_unflushed {
                self[line].homes.clear();
            }
        }
    }

    pub fn stored(&mut self, Change { path, old, new, by }: &Change) {
        if *by != Author::Reset {
            only_in(old.as_ref(), new.as_ref()).for_each(|line| self[line].left.push(path.clone()));
        }
        for line in only_in(new.as_ref(), None) {
            self[line].was_stored = true;
            self[line].left.retain(|left| left != path || *by == Author::Reset);
        }
    }

    /// A mount has taken some lines from their home, having carried them to another name.
    pub fn follow_rename(&mut self, scene: Scene<'_>, Change { path, old, new, by }: &Change) {
        let Author::Mount(at) = by else { return };
        let files = scene.mounts[*at].files.borrow();
        for id in only_in(old.as_ref(), new.as_ref()) {
            let written = scene.service.since(0).iter().rev().map(|change| change.path.as_str());
            let mut stored =
                written.filter(|it| scene.service.text(it).is_some_and(|it| it.has(id)));
            let other = match new {
                None => stored.next(),
                Some(_) => files.mirrored().find(|(_, text)| text.has(id)).map(|(path, _)| path),
            };
            if let Some(other) = other.filter(|_| self[id].is_owed_at(path)) {
                self[id].homes.retain(|home| home != path);
                self[id].settle_at(other);
            }
        }
    }

    /// After a disaster, a line is owed only where it survived: at a home from which the service had
    /// not already removed it, or in a copy. One that was never stored had to survive, unless its own
    /// disk was destroyed.
    pub fn write_off(&mut self, scene: Scene<'_>, unstored_too: bool) {
        let disks: Vec<_> = scene.mounts.iter().map(|mount| mount.files.borrow()).collect();
        for (id, line) in self.0.iter_mut().enumerate() {
            if !line.is_owed() || !(line.was_stored || unstored_too) {
                continue;
            }
            let has = |text: Option<&Text>| text.is_some_and(|text| text.has(id));
            line.homes.retain(|home| {
                let is_held = has(scene.service.text(home))
                    || disks.iter().any(|files| has(files.text(home)));
                is_held && !line.left.contains(home)
            });
            let mut copies = disks.iter().flat_map(|files| files.within(".relay"));
            let copy = copies.find(|(path, text)| text.has(id) && !is_within(path, TEMPORARY_DIR));
            if let Some((copy, _)) = copy.filter(|_| line.homes.is_empty()) {
                line.homes.push(copy.into());
            }
        }
    }

    /// Content has lost one of its places, so each of its lines that is owed must have another.
    pub fn check_kept(&self, scene: Scene<'_>, dropped: &Text) -> Verdict {
        let is_held = |line: LineId| {
            scene.service.files().any(|(_, text)| text.has(line))
                || scene
                    .mounts
                    .iter()
                    .any(|it| it.files.borrow().within("").any(|(_, text)| text.has(line)))
        };
        match dropped.lines().iter().find(|line| self[**line].is_owed() && !is_held(**line)) {
            Some(line) => {
                Property::Lost.broken(format!("line {line} of {} is nowhere", self[*line].homes[0]))
            }
            None => Ok(()),
        }
    }

    /// A file may have a line twice only if users put it there twice.
    pub fn check_single(&self, path: &str, text: &Text) -> Verdict {
        let lines = text.lines();
        let is_doubled = |(at, line): &(usize, &LineId)| {
            lines[..*at].contains(line) && !self[**line].was_brought_twice()
        };
        match lines.iter().enumerate().find(is_doubled).filter(|_| !is_private(path)) {
            Some((_, line)) => Property::Doubled.broken(format!("{path} has line {line} twice")),
            None => Ok(()),
        }
    }
}
