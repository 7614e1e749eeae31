//! Which tree calls make up a complete listing.
//!
//! The Go server's cost a page grows with the whole subtree, so a big directory is split among its
//! children, which are listed side by side. The depth asked for is never trusted: any directory with
//! nothing seen below it gets a call of its own.

use std::{collections::BTreeMap, time::Instant};

use relayfile_state::meta::{Span, Walk};

use crate::{
    backoff::Backoff,
    remote::{Call, Failure, FailureKind, Page},
};

/// The most that any service honours.
const DEPTH: u32 = 100;
/// Up to here, paging on takes no more round trips than splitting.
const SPLIT_ABOVE_FILES: u64 = 4000;
/// A split must leave about this many files a call, or the calls cost more than the pages.
const FILES_PER_PART: u64 = 100;

/// A directory is given up once it has been refused over some seconds, which a passing fault is not.
const REFUSALS: u32 = 5;

pub type SpanId = u64;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    Children,
    Tree,
    /// Without splitting, which misses a directory that shares its path with a file.
    UnsplitTree,
}

#[derive(Debug)]
pub struct Walker {
    top: String,
    reach: Reach,
    spans: BTreeMap<SpanId, Slot>,
    next_id: SpanId,
    total_files: Option<u64>,
    /// The directories that its guide has yet to rule on.
    forks: Vec<String>,
    /// If it has a guide: how many files the service counts in the subtrees that are listed whole.
    promised: Option<u64>,
}

#[derive(Debug)]
struct Slot {
    span: Span,
    /// How far its guide wants it listed. Of a subtree, that is kept until its total is known.
    part: Option<Reach>,
    busy: bool,
    backoff: Backoff,
}

impl Walker {
    pub fn new(top: &str, reach: Reach) -> Self {
        Self::resume(top, reach, Walk { spans: vec![span_of(top)], total_files: None })
    }

    pub fn resume(top: &str, reach: Reach, walk: Walk) -> Self {
        let mut walker = Self {
            top: top.into(),
            reach,
            spans: BTreeMap::new(),
            next_id: 0,
            total_files: walk.total_files,
            forks: Vec::new(),
            promised: None,
        };
        walk.spans.into_iter().for_each(|span| walker.add(span));
        walker
    }

    /// One that enters only the directories given to [`Self::descend`], the top included. It cannot be resumed.
    pub fn guided(top: &str, reach: Reach) -> Self {
        Self {
            forks: vec![top.into()],
            promised: Some(0),
            ..Self::resume(top, reach, Walk::default())
        }
    }

    pub fn take_forks(&mut self) -> Vec<String> {
        std::mem::take(&mut self.forks)
    }

    /// With [`Reach::Children`], the directory's subdirectories become forks in turn.
    pub fn descend(&mut self, dir: &str, reach: Reach) {
        self.add_part(span_of(dir), Some(reach));
    }

    /// How many files a complete walk finds at least, where the service says.
    pub fn promised_files(&self) -> Option<u64> {
        self.promised.or(self.total_files)
    }

    pub fn remaining(&self) -> Walk {
        Walk {
            spans: self.spans.values().map(|slot| slot.span.clone()).collect(),
            total_files: self.total_files,
        }
    }

    pub fn spans_left(&self) -> usize {
        self.spans.len()
    }

    /// What the service says the top holds.
    pub fn total_files(&self) -> Option<u64> {
        self.total_files
    }

    /// Whether everything at and below `dir` has been listed.
    pub fn covers(&self, dir: &str) -> bool {
        self.promised.is_none()
            && !self
                .spans
                .values()
                .any(|slot| is_within(dir, &slot.span.dir) || is_within(&slot.span.dir, dir))
    }

    pub fn next_call(&mut self, now: Instant) -> Option<(SpanId, Call)> {
        let (id, slot) = self
            .spans
            .iter_mut()
            .find(|(_, slot)| !slot.busy && slot.backoff.pending(now).is_none())?;
        slot.busy = true;
        let Span { dir, cursor, splitting, .. } = &slot.span;
        let is_shallow = slot.part.unwrap_or(self.reach) == Reach::Children;
        let depth = if *splitting || is_shallow { 1 } else { DEPTH };
        Some((
            *id,
            Call::Tree { path: dir.clone(), depth, cursor: cursor.clone().filter(|_| !splitting) },
        ))
    }

    pub fn next_due(&self, now: Instant) -> Option<Instant> {
        self.spans.values().filter_map(|slot| slot.backoff.pending(now)).min()
    }

    pub fn is_failing(&self) -> bool {
        self.spans.values().any(|slot| slot.backoff.failures() > 0)
    }

    pub fn expedite(&mut self) {
        self.spans.values_mut().for_each(|slot| slot.backoff.reschedule(None));
    }

    /// Fails if the page leads back to itself, which would otherwise be listed for ever.
    pub fn take_page(&mut self, id: SpanId, page: &Page) -> Result<(), Failure> {
        let Some(slot) = self.spans.get_mut(&id) else { return Ok(()) };
        let span = &mut slot.span;
        if !span.splitting && page.next_cursor.is_some() && page.next_cursor == span.cursor {
            let message = format!(
                "the listing of {} repeats a page; check any proxy before the service",
                span.dir
            );
            return Err(Failure::new(FailureKind::Malformed, message));
        }
        (slot.busy, slot.backoff) = (false, Backoff::default());
        let first = span.cursor.is_none();
        if first && span.dir == self.top {
            self.total_files = page.total_files;
        }
        let files = page.total_files.unwrap_or(0);
        if std::mem::take(&mut span.splitting) {
            self.split(id, page, files);
            return Ok(());
        }
        let is_fork = slot.part == Some(Reach::Children);
        if slot.part.take_if(|_| !is_fork).is_some() {
            self.promised = self.promised.map(|sum| sum.saturating_add(files));
        }
        if self.reach != Reach::Children {
            note_directories(span, page);
        }
        span.fallback = std::mem::replace(&mut span.cursor, page.next_cursor.clone());
        if span.cursor.is_some() {
            span.splitting = first
                && !is_fork
                && self.reach == Reach::Tree
                && is_worth_splitting(span, page, files);
        } else if let Some(done) = self.spans.remove(&id) {
            match is_fork {
                true => self.forks.extend(done.span.unopened),
                false => done.span.unopened.iter().for_each(|dir| self.add(span_of(dir))),
            }
        }
        Ok(())
    }

    /// Returns a directory below the top that the service will not list, and that is given up.
    pub fn take_failure(
        &mut self,
        id: SpanId,
        failure: &Failure,
        now: Instant,
        rng: &mut fastrand::Rng,
    ) -> Option<String> {
        let slot = self.spans.get_mut(&id)?;
        slot.busy = false;
        if slot.lost_cursor(failure) {
            slot.span.cursor = slot.span.fallback.take();
        } else if slot.span.dir != self.top
            && matches!(failure.kind, FailureKind::Forbidden | FailureKind::Rejected)
            && slot.backoff.failures() >= REFUSALS
        {
            return self.spans.remove(&id).map(|slot| slot.span.dir);
        }
        slot.backoff.fail(now, rng);
        None
    }

    pub fn is_top(&self, id: SpanId) -> bool {
        self.spans.get(&id).is_some_and(|slot| slot.span.dir == self.top)
    }

    /// Whether `failure` only says that the entry which the span's cursor names has gone.
    pub fn lost_cursor(&self, id: SpanId, failure: &Failure) -> bool {
        self.spans.get(&id).is_some_and(|slot| slot.lost_cursor(failure))
    }

    /// Replaces a span by its children, unless they are too many; it then pages on.
    fn split(&mut self, id: SpanId, children: &Page, files: u64) {
        let dirs: Vec<_> =
            children.entries.iter().filter(|entry| entry.version.is_none()).collect();
        if children.next_cursor.is_some() || dirs.len() as u64 > files / FILES_PER_PART {
            return;
        }
        let Some(Slot { span: parent, .. }) = self.spans.remove(&id) else { return };
        for dir in dirs.iter().filter(|dir| is_below(&dir.path, &parent.dir)) {
            // An only child is as big as its parent.
            self.add(Span { splitting: children.entries.len() == 1, ..span_of(&dir.path) });
        }
    }

    fn add(&mut self, span: Span) {
        self.add_part(span, None);
    }

    fn add_part(&mut self, span: Span, part: Option<Reach>) {
        self.spans
            .insert(self.next_id, Slot { span, part, busy: false, backoff: Backoff::default() });
        self.next_id += 1;
    }
}

impl Slot {
    fn lost_cursor(&self, failure: &Failure) -> bool {
        failure.status == Some(400) && self.span.cursor.is_some() && !self.span.splitting
    }
}

fn span_of(dir: &str) -> Span {
    Span { dir: dir.into(), ..Span::default() }
}

fn note_directories(span: &mut Span, page: &Page) {
    for entry in page.entries.iter().filter(|entry| is_below(&entry.path, &span.dir)) {
        span.unopened.remove(parent(&entry.path));
        if entry.version.is_none() {
            span.unopened.insert(entry.path.clone());
        }
    }
}

/// A first page that is mostly children already shows that they are too small to be parts.
fn is_worth_splitting(span: &Span, page: &Page, files: u64) -> bool {
    let top = span.dir.trim_end_matches('/');
    let children = page.entries.iter().filter(|entry| parent(&entry.path) == top).count();
    files > SPLIT_ABOVE_FILES && children * 10 < page.entries.len()
}

fn parent(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(parent, _)| parent)
}

fn is_below(path: &str, dir: &str) -> bool {
    path.strip_prefix(dir.trim_end_matches('/'))
        .is_some_and(|tail| tail.len() > 1 && tail.starts_with('/'))
}

fn is_within(path: &str, dir: &str) -> bool {
    path == dir || is_below(path, dir)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use relayfile_state::row::Version;

    use super::*;
    use crate::remote::Entry;

    /// Answers as the service does, with pages of 1,000 and a silent cap on depth.
    fn page(files: &BTreeSet<String>, depth_cap: u32, call: Call) -> Page {
        let Call::Tree { path, depth, cursor } = call else { unreachable!() };
        let below: Vec<_> = files.iter().filter(|file| is_below(file, &path)).collect();
        let start = path.trim_end_matches('/').len() + 1;
        let mut paths = BTreeSet::new();
        for file in &below {
            let ends =
                file[start..].match_indices('/').map(|(at, _)| start + at).chain([file.len()]);
            paths.extend(ends.take(depth.min(depth_cap) as usize).map(|end| &file[..end]));
        }
        let version =
            Version { revision: "rev".into(), hash: None, size: 0, symlink: false, mode: None };
        let entry = |path: &str| Entry {
            path: path.into(),
            version: files.contains(path).then(|| version.clone()),
        };
        let mut rest = paths.into_iter().filter(|path| Some(*path) > cursor.as_deref());
        let entries: Vec<_> = rest.by_ref().take(1000).map(entry).collect();
        let next_cursor = rest.next().map(|_| entries[999].path.clone());
        Page { entries, next_cursor, total_files: Some(below.len() as u64) }
    }

    /// Walks to the end, resuming from the stored form after every round; returns rounds and calls.
    fn walk(files: impl Iterator<Item = String>, depth_cap: u32) -> (usize, usize) {
        let files: BTreeSet<_> = files.collect();
        let (mut walker, mut seen, mut rounds, mut calls) =
            (Walker::new("/", Reach::Tree), BTreeSet::new(), 0, 0);
        while walker.spans_left() > 0 {
            let round: Vec<_> = std::iter::from_fn(|| walker.next_call(Instant::now())).collect();
            (rounds, calls) = (rounds + 1, calls + round.len());
            for (id, call) in round {
                let page = page(&files, depth_cap, call);
                walker.take_page(id, &page).unwrap();
                seen.extend(
                    page.entries.into_iter().filter_map(|entry| entry.version.map(|_| entry.path)),
                );
            }
            walker = Walker::resume("/", Reach::Tree, walker.remaining());
        }
        assert_eq!(seen, files);
        (rounds, calls)
    }

    #[test]
    fn files_below_a_silent_depth_cap_are_found() {
        assert_eq!(walk(["/a".into(), format!("/{}deep", "d/".repeat(6))].into_iter(), 2), (4, 4));
    }

    #[test]
    fn a_big_tree_is_listed_side_by_side() {
        assert_eq!(walk((0..9000).map(|n| format!("/{}/{n}", n % 10)), 10), (3, 12));
    }

    #[test]
    fn many_small_directories_are_paged_and_not_split() {
        assert_eq!(walk((0..5000).map(|n| format!("/{n}/file")), 10), (10, 10));
    }

    #[test]
    fn a_vanished_cursor_resumes_from_the_page_before() {
        let files = (0..2500).map(|n| format!("/{n:04}")).collect();
        let (mut walker, now) = (Walker::new("/", Reach::Tree), Instant::now());
        for _ in 0..2 {
            let (id, call) = walker.next_call(now).unwrap();
            walker.take_page(id, &page(&files, 10, call)).unwrap();
        }
        let refusal =
            Failure { status: Some(400), ..Failure::new(FailureKind::Rejected, "invalid cursor") };
        walker.take_failure(0, &refusal, now, &mut fastrand::Rng::with_seed(1));
        assert_eq!(walker.remaining().spans[0].cursor.as_deref(), Some("/0999"));
    }

    #[test]
    fn a_page_that_leads_back_to_itself_is_refused() {
        let mut walker = Walker::new("/", Reach::Tree);
        let looping = Page { next_cursor: Some("/a".into()), ..Page::default() };
        assert!(walker.take_page(0, &looping).is_ok());
        assert!(walker.take_page(0, &looping).is_err());
    }
}
