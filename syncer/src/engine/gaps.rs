//! Files that the service has and the disk does not have yet, as the FUSE face and `ready PATH` see them.
//!
//! Only files are gaps: the directories that lead to one are created as soon as somebody looks.

mod moves;
mod peeks;

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    ops::Bound,
    time::Instant,
};

use relayfile_state::{
    RelPath,
    row::{Local, Row},
};
use tokio::sync::oneshot;

use super::{
    Engine,
    agenda::{ProblemKind, Way},
    calls::Job,
};
use crate::{
    bootstrap::{Reach, Walker},
    config::{Config, Face},
    local::Node,
    providers::github::split_repo,
    request::Gap,
};

/// Fetched beside a file that is opened, since tools that read one file of a directory read the next.
const SIBLINGS: usize = 64;
/// Rows looked at to find them, so that an open costs the same in any tree.
const SIBLING_SEARCH: usize = 16 * SIBLINGS;

/// Returns whether it has answered.
type Waiter = Box<dyn FnMut(&mut Engine) -> bool>;
pub type Answer<T> = oneshot::Sender<io::Result<T>>;

#[derive(Default)]
pub struct Gaps {
    /// Listings of single directories, ahead of the first whole one.
    peeks: BTreeMap<(RelPath, Reach), (Walker, BTreeSet<RelPath>)>,
    /// How far each reached, and the subdirectories that it named.
    peeked: BTreeMap<RelPath, (Reach, BTreeSet<RelPath>)>,
    /// For each file that was renamed unfetched, by its new path: its old one, and when it may be placed.
    moves: BTreeMap<RelPath, (RelPath, Instant)>,
    /// Remote paths of the repositories that `--lazy-repos` leaves unfetched.
    pub lazy_repos: BTreeSet<String>,
    waiters: Vec<Waiter>,
}

impl Gaps {
    pub fn is_destination(&self, path: &RelPath) -> bool {
        self.moves.contains_key(path)
    }

    pub fn note_move(&mut self, from: RelPath, to: RelPath, due: Instant) {
        self.moves.insert(to, (from, due));
    }

    pub fn next_due(&self, now: Instant) -> Option<Instant> {
        self.peeks.values().filter_map(|(walker, _)| walker.next_due(now)).min()
    }
}

pub fn is_lazy(config: &Config, path: &RelPath) -> bool {
    config.lazy_repos && split_repo(&config.root.join(path.as_str())).is_some()
}

fn is_unfetched(row: &Row) -> bool {
    row.is_only_remote() && row.moving_to().is_none()
}

impl Engine {
    pub fn has_gaps(&self) -> bool {
        self.config.sync_mode.pulls()
            && (!self.readiness.is_done() || self.config.lazy_repos || !self.gaps.moves.is_empty())
    }

    pub(super) fn is_left_for_demand(&self, path: &RelPath, row: &Row) -> bool {
        let is_tracked = !row.base_revision.is_empty();
        is_lazy(&self.config, path)
            && is_unfetched(row)
            && !is_tracked
            && !self.hydration.is_eager(path)
    }

    /// Plain files cannot be asked for by opening them, so a lazy one that an event announces is fetched.
    /// The mark is in its row, which is committed with the cursor.
    pub(super) fn track_announced(&mut self, path: &RelPath) {
        if self.config.face == Face::Plain && self.is_left_for_demand(path, self.table.row(path)) {
            self.table.update(path, |row, _| row.base_revision = "0".into());
        }
    }

    /// The same, and if so has its repository named in `skippedPaths`.
    pub(super) fn leave_for_demand(&mut self, path: &RelPath, row: &Row) -> bool {
        let left = self.is_left_for_demand(path, row);
        if left {
            let remote_path = self.config.root.join(path.as_str());
            self.gaps.lazy_repos.extend(split_repo(&remote_path).map(|(repo, _)| repo.into()));
        }
        left
    }

    /// The row whose content belongs at `path`, if that is a gap.
    fn source(&self, path: &RelPath) -> Option<RelPath> {
        let obstructed = || {
            self.agenda.problem(path).is_some_and(|problem| problem.kind == ProblemKind::Obstructed)
        };
        let own = || (is_unfetched(self.table.row(path)) && !obstructed()).then(|| path.clone());
        self.gaps.moves.get(path).map(|(from, _)| from.clone()).or_else(own)
    }

    /// The gaps at and below `path`.
    pub(super) fn gaps_within(&self, path: &RelPath) -> impl Iterator<Item = RelPath> + use<'_> {
        let below =
            self.table.below(path).filter(|(_, row)| is_unfetched(row)).map(|(path, _)| path);
        let below = below
            .filter(|path| !self.gaps.is_destination(path))
            .chain(self.gaps.moves.range(path.below()).map(|(to, _)| to));
        self.source(path).map(|_| path.clone()).into_iter().chain(below.cloned())
    }

    /// Whether the FUSE face shows a file below `dir`, now that `removed` is gone from there.
    pub(super) fn shows_more(&self, dir: &RelPath, removed: &RelPath) -> bool {
        let is_shown = |(_, row): (_, &Row)| is_unfetched(row) || row.local != Local::Absent;
        self.config.face == Face::Fuse
            && self.has_gaps()
            // Files are removed in order, so a search from the start would pass all the earlier ones.
            && (self.moved_into(dir).next().is_some() || self.rows_around(removed, dir).any(is_shown))
    }

    /// The rows below `dir`: those after `path` first, and then all from the start.
    fn rows_around(&self, path: &RelPath, dir: &RelPath) -> impl Iterator<Item = (&RelPath, &Row)> {
        let after = self.table.range((Bound::Excluded(path.clone()), dir.below().1));
        after.chain(self.table.below(dir))
    }

    fn describe(&self, path: &RelPath) -> Option<Gap> {
        let version = self.table.row(&self.source(path)?).remote.version()?;
        let (mode, uid, gid) = self.disk.attributes(self.new_mode(path, version.mode));
        Some(Gap {
            name: path.name().into(),
            size: version.size,
            symlink: version.symlink,
            mode,
            uid,
            gid,
        })
    }

    fn make_implied_dir(&mut self, dir: &RelPath) -> io::Result<()> {
        if !self.gaps.is_destination(dir)
            && self.disk.stat(dir.as_str())? == Node::Absent
            && (self.is_only_named(dir) || self.gaps_within(dir).any(|gap| gap != *dir))
        {
            self.disk.make_dir(dir.as_str())?;
        }
        Ok(())
    }

    pub fn list_gaps(&mut self, dir: RelPath, answer: Answer<Vec<Gap>>) {
        self.wait(answer, move |engine| engine.peek_entries(&dir).then(|| engine.gaps_in(&dir)));
    }

    /// The entries of `dir` that a gap was renamed to, or that are directories on the way there.
    fn moved_into(&self, dir: &RelPath) -> impl Iterator<Item = RelPath> {
        self.gaps.moves.range(dir.below()).filter_map(|(to, _)| to.step_from(dir))
    }

    /// Also makes the subdirectories that lead to gaps.
    fn gaps_in(&mut self, dir: &RelPath) -> io::Result<Vec<Gap>> {
        let (files, dirs) = self.table.children(dir);
        let files: BTreeSet<_> =
            files.into_iter().map(|(path, _)| path.clone()).chain(self.moved_into(dir)).collect();
        let gaps = files.iter().filter_map(|path| self.describe(path)).collect();
        let dirs: BTreeSet<_> =
            dirs.into_iter().chain(self.named_in(dir)).chain(self.moved_into(dir)).collect();
        dirs.iter().try_for_each(|dir| self.make_implied_dir(dir))?;
        Ok(gaps)
    }

    pub fn find_gap(&mut self, path: RelPath, answer: Answer<Option<Gap>>) {
        self.wait(answer, move |engine| {
            let known = engine.peek(&path.parent(), Reach::Children) && engine.peek_entry(&path);
            known.then(|| match engine.describe(&path) {
                None => engine.make_implied_dir(&path).map(|()| None),
                gap => Ok(gap),
            })
        });
    }

    pub fn fetch_gap(&mut self, path: RelPath, answer: Answer<()>) {
        if let Some(source) = self.source(&path) {
            self.agenda.forgive(&source, Way::In);
            if let Some((_, due)) = self.gaps.moves.get_mut(&path) {
                *due = self.now.instant.min(*due);
            }
            self.demand([source.clone()].into_iter().chain(self.unfetched_siblings(&source)));
            self.hurry(&source);
        }
        self.wait(answer, move |engine| {
            let Some(source) = engine.source(&path) else { return Some(Ok(())) };
            let problem = engine.agenda.problem(&source)?;
            Some(Err(io::Error::other(problem.reason.clone())))
        });
    }

    fn unfetched_siblings(&self, path: &RelPath) -> Vec<RelPath> {
        let dir = path.parent();
        let nearby = self.rows_around(path, &dir).take(SIBLING_SEARCH);
        let siblings =
            nearby.filter(|(other, row)| other.split().0 == dir.as_str() && is_unfetched(row));
        siblings.take(SIBLINGS).map(|(other, _)| other.clone()).collect()
    }

    /// Even if the path is in a batch already, since that may be waiting for some other file.
    pub(super) fn hurry(&mut self, path: &RelPath) {
        let in_batch =
            |job: &Job| matches!(job, Job::Read(paths) if paths.len() > 1 && paths.contains(path));
        if self.hydration.put_first(path) && self.calls.jobs().any(in_batch) {
            self.agenda.reading.remove(path);
        }
        self.consider(path);
    }

    /// Has the paths fetched ahead of all others.
    pub(super) fn demand(&mut self, paths: impl IntoIterator<Item = RelPath>) {
        for path in paths {
            if !self.hydration.is_eager(&path) {
                self.hydration.make_eager(&path);
                self.agenda.wanted.remove(&path);
                self.consider(&path);
            }
        }
    }

    fn wait<T: 'static>(
        &mut self,
        answer: Answer<T>,
        mut poll: impl FnMut(&mut Self) -> Option<io::Result<T>> + 'static,
    ) {
        let mut answer = Some(answer);
        self.gaps.waiters.push(Box::new(move |engine| {
            let Some(sender) = answer.take().filter(|sender| !sender.is_closed()) else {
                return true;
            };
            match poll(engine) {
                Some(result) => {
                    // A caller that has just given up needs no answer.
                    sender.send(result).ok();
                }
                None => answer = Some(sender),
            }
            answer.is_none()
        }));
    }

    pub(super) fn serve_waiters(&mut self) {
        let mut waiters = std::mem::take(&mut self.gaps.waiters);
        waiters.retain_mut(|waiter| !waiter(self));
        self.gaps.waiters = waiters;
        if self.meta.listed {
            self.gaps.peeks.clear();
            self.gaps.peeked.clear();
        }
    }
}
