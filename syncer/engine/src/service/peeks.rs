//! Listings of single directories that somebody is waiting for, ahead of the first whole one or beyond
//! the frontier.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use relayfile_state::RelPath;

use super::{Question, frontier::Frontier};
use crate::{
    bootstrap::{Reach, SpanId, Walker},
    clock::{Clock, Tick},
    names::Names,
    remote::{Call, Failure, Page},
    scope::Scope,
};

/// Below a directory with no more files, a subdirectory is likely to fit a page or two.
const SMALL_TREE_FILES: u64 = 4000;
/// Elsewhere a *glance* goes beside the peek: one try for one page, this many levels deep.
const GLANCE_DEPTH: u32 = 3;
const MAX_GLANCES: usize = 2;

#[derive(Debug, Default)]
pub struct Peeks {
    /// Whether the mirror leaves some directories out, so that none is listed unasked.
    is_partial: bool,
    /// How many files the directories have that were opened, and have subdirectories.
    totals: BTreeMap<RelPath, u64>,
    running: BTreeMap<(RelPath, Reach), (Walker, Children)>,
    /// With the remote path, and when it was sent.
    glances: BTreeMap<RelPath, (String, Option<Tick>)>,
    /// With how far each reached.
    done: BTreeMap<RelPath, (Reach, Children)>,
}

#[derive(Debug, Default)]
struct Children {
    /// When its first call was made. A reply to an earlier one is for a listing that was given up.
    began: Option<Tick>,
    entries: usize,
    /// Whether it repeats one that was empty.
    is_repeat: bool,
    /// Whether it named an excluded directory, which `dirs` lacks.
    withholds: bool,
    dirs: BTreeSet<RelPath>,
    /// The service can have a file and a directory at one path, and then names only the file.
    files: BTreeSet<RelPath>,
    /// At any depth, where the service says.
    total_files: Option<u64>,
}

impl Peeks {
    pub fn new(is_partial: bool) -> Self {
        Self { is_partial, ..Self::default() }
    }

    /// Forgets what they have found, and gives up those that began before `since`.
    pub fn start_over(&mut self, since: Tick) {
        self.done.clear();
        self.glances.clear();
        self.running.retain(|_, (_, children)| children.began.is_none_or(|began| began > since));
    }

    pub fn total(&self, dir: &RelPath) -> Option<u64> {
        self.totals.get(dir).copied()
    }

    /// Whether one is under way that may name `path`, or a directory above it.
    pub fn is_running_over(&self, path: &RelPath) -> bool {
        self.running.keys().any(|(dir, _)| path.starts_with(dir))
    }

    pub fn is_running_in(&self, top: &RelPath) -> bool {
        self.running.keys().any(|(dir, _)| dir.starts_with(top))
    }

    pub fn is_listing_tree_around(&self, path: &RelPath) -> bool {
        self.running.keys().any(|(dir, reach)| *reach > Reach::Children && path.starts_with(dir))
    }

    pub fn expedite(&mut self) {
        self.running.values_mut().for_each(|(walker, _)| walker.expedite());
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
        if !is_new || reach > Reach::Children || self.is_partial {
            return;
        }
        if self.is_in_small_tree(dir) && self.running.keys().all(|key| key.1 == Reach::Children) {
            self.begin(dir, Reach::Tree, remote_dir);
        } else if self.glances.len() < MAX_GLANCES {
            self.glances.entry(dir.clone()).or_insert_with(|| (remote_dir.into(), None));
        }
    }

    fn is_in_small_tree(&self, dir: &RelPath) -> bool {
        let parent = self.done.get(&dir.parent()).filter(|_| !dir.is_root());
        parent
            .and_then(|(_, children)| children.total_files)
            .is_some_and(|total| total <= SMALL_TREE_FILES)
    }

    pub fn next_call(&mut self, clock: &mut Clock) -> Option<(Question, Call)> {
        let peek = self.running.iter_mut().find_map(|((dir, reach), (walker, children))| {
            let (span, call) = walker.next_call(clock.instant())?;
            children.began.get_or_insert_with(|| clock.tick());
            Some((Question::Peek { dir: dir.clone(), reach: *reach, span }, call))
        });
        peek.or_else(|| {
            let (dir, (path, began)) = self.glances.iter_mut().find(|(_, it)| it.1.is_none())?;
            *began = Some(clock.tick());
            let call = Call::Tree { path: path.clone(), depth: GLANCE_DEPTH, cursor: None };
            Some((Question::Glance(dir.clone()), call))
        })
    }

    /// Gives the page back if it is all there is. Whatever depth the service allowed, it then names
    /// every child of each directory of which it names one.
    pub fn on_glance(
        &mut self,
        (top, sent): (&RelPath, Tick),
        page: Option<Page>,
        names: &mut Names,
    ) -> Option<Page> {
        self.glances.get(top)?.1.filter(|began| *began < sent)?;
        self.glances.remove(top);
        let page = page.filter(|page| page.next_cursor.is_none())?;
        let mut found = BTreeMap::<RelPath, Children>::new();
        for entry in &page.entries {
            let Some(Ok(path)) = names.local(&entry.path) else { continue };
            if path != *top && path.starts_with(top) {
                let Children { dirs, files, .. } = found.entry(path.parent()).or_default();
                if entry.version.is_some() { files } else { dirs }.insert(path);
            }
        }
        for (dir, children) in found {
            let children = Children { total_files: page.total_files, ..children };
            self.done.entry(dir).or_insert((Reach::Children, children));
        }
        Some(page)
    }

    pub fn next_due(&self, now: Instant) -> Option<Instant> {
        self.running.values().filter_map(|(walker, _)| walker.next_due(now)).min()
    }

    /// Gives the page back if it is sound; nothing, if nobody wants it any more.
    pub fn on_page(
        &mut self,
        (key, span, sent): (&(RelPath, Reach), SpanId, Tick),
        page: Result<Page, Failure>,
        (names, scope): (&mut Names, &Scope),
        clock: &mut Clock,
    ) -> Option<Result<Page, Failure>> {
        let running = self.running.get_mut(key);
        let (walker, children) = running.filter(|(_, it)| it.began.is_some_and(|at| at < sent))?;
        let page = match page.and_then(|page| walker.take_page(span, &page).map(|()| page)) {
            Ok(page) => page,
            Err(failure) => {
                walker.take_failure(span, &failure, clock.instant(), clock.rng());
                return Some(Err(failure));
            }
        };
        children.total_files = page.total_files;
        children.entries += page.entries.len();
        for entry in page.entries.iter().filter(|_| key.1 == Reach::Children) {
            let Some(Ok(path)) = names.local(&entry.path) else { continue };
            match entry.version {
                Some(_) => children.files.insert(path),
                None if scope.excludes_dir(&path) => {
                    children.withholds = true;
                    continue;
                }
                None => children.dirs.insert(path),
            };
        }
        Some(Ok(page))
    }

    /// Call once a page's files have their rows. `is_listed` says that the frontier alone tells what is known.
    pub fn end_if_walked(
        &mut self,
        key: (RelPath, Reach),
        frontier: &mut Frontier,
        is_listed: bool,
        names: &Names,
    ) {
        let is_walked = self.running.get(&key).is_some_and(|(walker, _)| walker.spans_left() == 0);
        let Some((_, children)) = is_walked.then(|| self.running.remove(&key)).flatten() else {
            return;
        };
        let (dir, reach) = key.clone();
        // The service has no empty directories, and one that is wrongly empty would be so for long.
        if children.entries == 0
            && !children.is_repeat
            && (dir.is_root() || frontier.leads_to(&dir))
        {
            let walker = Walker::new(&names.remote(&dir), reach);
            self.running.insert(key, (walker, Children { is_repeat: true, ..Children::default() }));
            return;
        }
        if children.withholds {
            frontier.withhold(dir.clone());
        }
        if reach > Reach::Children {
            frontier.open_tree(&dir);
        } else if frontier.unlisted().contains(&dir) {
            frontier.open(&dir, &children.dirs);
            let total = children.total_files.filter(|_| !children.dirs.is_empty());
            self.totals.extend(total.map(|total| (dir.clone(), total)));
            if let Some(total) = total.filter(|_| dir.is_root()) {
                frontier.set_unseen_files(total.saturating_sub(children.files.len() as u64));
            }
        }
        if !is_listed && !self.knows(&dir, reach) {
            self.done.insert(dir, (reach, children));
        }
    }
}
