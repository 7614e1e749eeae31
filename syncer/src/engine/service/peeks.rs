//! Listings of single directories that somebody is waiting for, ahead of the first whole one.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use relayfile_state::RelPath;

use super::Question;
use crate::{
    bootstrap::{Reach, SpanId, Walker},
    engine::{clock::Clock, names::Names},
    remote::{Call, Failure, Page},
};

/// Below a directory with no more files, a subdirectory is likely to fit a page or two.
const SMALL_TREE_FILES: u64 = 4000;

#[derive(Debug, Default)]
pub struct Peeks {
    /// Whether the service may fill a directory only once it is visited, so that none is listed earlier.
    is_lazy: bool,
    running: BTreeMap<(RelPath, Reach), (Walker, Children)>,
    /// With how far each reached.
    done: BTreeMap<RelPath, (Reach, Children)>,
}

#[derive(Debug, Default)]
struct Children {
    dirs: BTreeSet<RelPath>,
    /// The service can have a file and a directory at one path, and then names only the file.
    files: BTreeSet<RelPath>,
    /// At any depth, where the service says.
    total_files: Option<u64>,
}

impl Peeks {
    pub fn new(is_lazy: bool) -> Self {
        Self { is_lazy, ..Self::default() }
    }

    pub fn knows(&self, dir: &RelPath, reach: Reach) -> bool {
        let is_settled_by = |above: RelPath| {
            self.done.get(&above).is_some_and(|(got, Children { dirs, files, .. })| {
                let lacks = |child: RelPath| !dirs.contains(&child) && !files.contains(&child);
                *got > Reach::Children || dir.step_from(&above).is_some_and(lacks)
            })
        };
        self.done.get(dir).is_some_and(|(got, _)| *got >= reach)
            || dir.ancestors().chain([RelPath::root()]).any(is_settled_by)
    }

    pub fn named_in(&self, dir: &RelPath) -> impl Iterator<Item = &RelPath> {
        self.done.get(dir).into_iter().flat_map(|(_, children)| &children.dirs)
    }

    pub fn has_named(&self, dir: &RelPath) -> bool {
        self.done.get(&dir.parent()).is_some_and(|(_, children)| children.dirs.contains(dir))
    }

    pub fn begin(&mut self, dir: &RelPath, reach: Reach, remote_dir: &str) {
        let fresh = || (Walker::new(remote_dir, reach), Children::default());
        let is_new = !self.running.contains_key(&(dir.clone(), reach));
        self.running.entry((dir.clone(), reach)).or_insert_with(fresh);
        // A path is looked up one level a round trip, which all of a small tree spares.
        if is_new
            && self.is_in_small_tree(dir)
            && self.running.keys().all(|key| key.1 == Reach::Children)
        {
            self.begin(dir, Reach::Tree, remote_dir);
        }
    }

    fn is_in_small_tree(&self, dir: &RelPath) -> bool {
        let parent = self.done.get(&dir.parent()).filter(|_| !dir.is_root() && !self.is_lazy);
        parent
            .and_then(|(_, children)| children.total_files)
            .is_some_and(|total| total <= SMALL_TREE_FILES)
    }

    pub fn next_call(&mut self, now: Instant) -> Option<(Question, Call)> {
        self.running.iter_mut().find_map(|((dir, reach), (walker, _))| {
            let (span, call) = walker.next_call(now)?;
            Some((Question::Peek { dir: dir.clone(), reach: *reach, span }, call))
        })
    }

    pub fn next_due(&self, now: Instant) -> Option<Instant> {
        self.running.values().filter_map(|(walker, _)| walker.next_due(now)).min()
    }

    /// Gives the page back if it is sound; nothing, if nobody wants it any more.
    pub fn on_page(
        &mut self,
        (dir, reach, span): (RelPath, Reach, SpanId),
        page: Result<Page, Failure>,
        names: &mut Names,
        clock: &mut Clock,
    ) -> Option<Result<Page, Failure>> {
        let key = (dir, reach);
        let (walker, children) = self.running.get_mut(&key)?;
        let page = match page.and_then(|page| walker.take_page(span, &page).map(|()| page)) {
            Ok(page) => page,
            Err(failure) => {
                walker.take_failure(span, &failure, clock.instant(), clock.rng());
                return Some(Err(failure));
            }
        };
        children.total_files = page.total_files;
        for entry in page.entries.iter().filter(|_| reach == Reach::Children) {
            let kind =
                if entry.version.is_none() { &mut children.dirs } else { &mut children.files };
            kind.extend(names.local(&entry.path).and_then(Result::ok));
        }
        if walker.spans_left() == 0
            && let Some((_, children)) = self.running.remove(&key)
            && !self.knows(&key.0, reach)
        {
            self.done.insert(key.0, (reach, children));
        }
        Some(Ok(page))
    }
}
