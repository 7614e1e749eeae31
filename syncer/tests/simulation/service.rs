//! The service's store: its files, a history that a reset cuts back, and what it refuses.
//!
//! The `n`th change of a history is `evt_n` and `rev_n`, so both repeat after a reset. The log is for
//! the judge, and is never cut.

mod answers;
mod forks;

use std::collections::BTreeMap;

use crate::{setup::Setup, text::Text, verdict::Branch};

/// A place in the log: how many changes there had been.
pub type Mark = usize;

#[derive(Clone)]
pub struct Change {
    pub path: String,
    pub old: Option<Text>,
    pub new: Option<Text>,
    pub by: Author,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Author {
    Mount(usize),
    Provider,
    Reset,
}

#[derive(Clone, Default)]
pub struct Refusals {
    pub reads: Vec<String>,
    pub writes: Vec<String>,
    pub most_lines: Option<usize>,
}

#[derive(Clone, Default)]
pub struct Service {
    setup: Setup,
    /// With the number of each one's revision.
    files: BTreeMap<String, (usize, Text)>,
    log: Vec<Change>,
    /// The changes of the present history, by their place in the log.
    history: Vec<Mark>,
    /// How many of the oldest events the feed has dropped.
    expired: usize,
    /// By key, the revision that each write made.
    identities: BTreeMap<String, usize>,
    /// Whether the next listing, and the next export, is wrongly empty.
    blank: (bool, bool),
    pub forks: forks::Forks,
    pub refusals: Refusals,
    pub resets: u32,
    pub reached: Vec<Branch>,
}

impl Service {
    pub fn new(setup: Setup) -> Self {
        Self { setup, ..Self::default() }
    }

    pub fn text(&self, path: &str) -> Option<&Text> {
        self.files.get(path).map(|(_, text)| text)
    }

    pub fn files(&self) -> impl Iterator<Item = (&str, &Text)> {
        self.files.iter().map(|(path, (_, text))| (path.as_str(), text))
    }

    pub fn mark(&self) -> Mark {
        self.log.len()
    }

    pub fn since(&self, mark: Mark) -> &[Change] {
        &self.log[mark..]
    }

    pub fn changes_of<'a>(&'a self, path: &'a str, mark: Mark) -> impl Iterator<Item = &'a Change> {
        self.since(mark).iter().filter(move |change| change.path == path)
    }

    /// Every state that the path has been in since `mark`.
    pub fn states<'a>(
        &'a self,
        path: &'a str,
        mark: Mark,
    ) -> impl Iterator<Item = Option<&'a Text>> {
        self.changes_of(path, mark).map(|change| change.old.as_ref()).chain([self.text(path)])
    }

    /// Returns the revision's number.
    pub fn change(&mut self, path: &str, new: Option<Text>, by: Author) -> usize {
        self.history.push(self.mark());
        self.put(path, new.map(|text| (self.history.len(), text)), by);
        self.history.len()
    }

    /// Goes back to before the last `lost` changes.
    pub fn restore(&mut self, lost: usize) {
        let kept = self.history.len().saturating_sub(lost);
        for undone in self.history.split_off(kept) {
            let path = self.log[undone].path.clone();
            let last = self.history.iter().rposition(|mark| self.log[*mark].path == path);
            let file = last.and_then(|at| Some((at + 1, self.log[self.history[at]].new.clone()?)));
            if self.files.get(&path) != file.as_ref() {
                self.put(&path, file, Author::Reset);
            }
        }
        self.identities.retain(|_, revision| *revision <= kept);
        self.expired = self.expired.min(kept.saturating_sub(1));
        self.resets += 1;
    }

    /// The newest event always stays.
    pub fn expire(&mut self, kept: usize) {
        self.expired = self.history.len().saturating_sub(kept.max(1)).max(self.expired);
    }

    /// Each change with the id of its event.
    pub fn events_since(&self, mark: Mark) -> impl Iterator<Item = (String, &Change)> {
        let numbered = (1..).zip(&self.history).filter(move |(_, at)| **at >= mark);
        numbered.map(|(number, at)| (format!("evt_{number}"), &self.log[*at]))
    }

    pub fn blank_once(&mut self, blank: bool) {
        self.blank = (blank, blank);
    }

    fn put(&mut self, path: &str, file: Option<(usize, Text)>, by: Author) {
        let new = file.as_ref().map(|(_, text)| text.clone());
        let old = match file {
            Some(file) => self.files.insert(path.into(), file),
            None => self.files.remove(path),
        };
        self.log.push(Change { path: path.into(), old: old.map(|(_, text)| text), new, by });
    }
}

impl Refusals {
    pub fn any(&self) -> bool {
        !self.reads.is_empty() || !self.writes.is_empty() || self.most_lines.is_some()
    }
}
