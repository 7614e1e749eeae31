//! Files that the service has and the disk does not have yet, as the FUSE face and `ready PATH` see them.
//!
//! Only files are gaps: the directories that lead to one are created as soon as somebody looks.

mod ahead;
mod changes;

use std::{
    collections::BTreeSet,
    io,
    sync::Weak,
    time::{Duration, Instant},
};

use futures_channel::oneshot;
use relayfile_state::row::UNKNOWN_REVISION;
use relayfile_state::{
    RelPath,
    row::{Local, Remote, Row},
};

pub use self::changes::Ticket;
use super::{
    Ledger,
    cache::Cache,
    departures::Departures,
    execute::{fetch::Fetching, place::Placer},
    paths::Paths,
    problem::ProblemKind,
    rights::Rights,
    schedule::{agenda::Gate, retries::Way},
};
use crate::{
    bootstrap::Reach,
    config::Config,
    local::{Disk, Node},
    request::Gap,
    scope::Scope,
};

/// Fetched beside a file that is opened, since tools that read one file of a directory read the next.
const SIBLINGS: usize = 64;
/// Rows looked at to find them, so that an open costs the same in any tree.
const SIBLING_SEARCH: usize = 16 * SIBLINGS;
/// A ticket that is dropped tells nobody, so those that are out are looked at this often.
const TICKET_POLL: Duration = Duration::from_millis(50);

pub type Answer<T> = oneshot::Sender<io::Result<T>>;

/// What a caller is waiting for.
pub enum Request {
    List(RelPath, Answer<Vec<Gap>>),
    Find(RelPath, Answer<Option<Gap>>),
    Fetch(RelPath, Answer<()>),
    Prepare(RelPath, RelPath, Option<changes::Seen>, Answer<Ticket>),
}

#[derive(Default)]
pub struct Gaps {
    /// Remote paths of the repositories that `--lazy-repos` leaves unfetched.
    lazy_repos: BTreeSet<String>,
    requests: Vec<Request>,
    prepared: Vec<Prepared>,
    walk: Option<ahead::Walk>,
}

/// A rename that the FUSE face is making on disk. Nothing at or below its two paths changes meanwhile.
struct Prepared {
    paths: [RelPath; 2],
    /// It lasts while its ticket does.
    ticket: Weak<()>,
}

/// The gaps, with what it takes to show, fetch and change them.
pub struct Showing<'a> {
    pub gaps: &'a mut Gaps,
    pub fetching: Fetching<'a>,
    pub departures: &'a mut Departures,
    pub disk: &'a mut dyn Disk,
    pub ledger: &'a mut dyn Ledger,
    pub placer: &'a Placer,
    pub cache: &'a Cache,
    pub rights: &'a Rights,
    /// Whether the mirror has been whole, so that no listing need be waited for.
    pub ready: bool,
}

impl Gaps {
    /// `unlisted` are the directories that nobody has looked into.
    pub fn lazy_repos(
        &self,
        config: &Config,
        scope: &Scope,
        unlisted: &BTreeSet<RelPath>,
    ) -> BTreeSet<String> {
        let unlisted = unlisted
            .iter()
            .filter(|_| config.lazy_repos)
            .filter_map(|dir| repo_of((config, scope), dir, "/"));
        self.lazy_repos.iter().cloned().chain(unlisted).collect()
    }

    /// Has the path's repository named in `skippedPaths`.
    pub fn leave_for_demand(&mut self, config: &Config, scope: &Scope, path: &RelPath) {
        self.lazy_repos
            .extend(config.lazy_repos.then(|| repo_of((config, scope), path, "")).flatten());
    }

    pub fn ask(&mut self, request: Request) {
        self.requests.push(request);
    }

    /// Whether a prepared rename concerns the path.
    pub fn is_prepared(&self, path: &RelPath) -> bool {
        self.prepared.iter().flat_map(|it| &it.paths).any(|top| path.starts_with(top))
    }

    pub fn next_due(&self, now: Instant) -> Option<Instant> {
        (!self.prepared.is_empty()).then(|| now + TICKET_POLL)
    }
}

fn repo_of((config, scope): (&Config, &Scope), path: &RelPath, ending: &str) -> Option<String> {
    (scope.conventions().repository_of)(&(config.root.join(path.as_str()) + ending))
        .map(String::from)
}

/// Whether the file is fetched only when somebody asks for it.
pub fn is_left_for_demand(scope: &Scope, path: &RelPath, row: &Row) -> bool {
    is_unfetched(row) && row.base_revision.is_empty() && scope.waits_for_demand(path)
}

/// The mark is in the file's row, which is committed with the cursor.
pub fn track_announced(scope: &Scope, paths: &mut Paths, path: &RelPath) {
    if scope.fetches_announced(path) && is_left_for_demand(scope, path, paths.row(path)) {
        paths.track(path, UNKNOWN_REVISION.into());
    }
}

pub fn is_unfetched(row: &Row) -> bool {
    row.is_only_remote() && row.moving_to().is_none() && row.sending().is_none()
}

/// Whether the FUSE face shows a file below `dir`, now that `removed` is gone from there.
pub fn shows_more(
    paths: &Paths,
    departures: &Departures,
    dir: &RelPath,
    removed: &RelPath,
) -> bool {
    // Files are removed in order, so a search from the start would pass all the earlier ones.
    departures.moved_gaps().range(dir.below()).next().is_some()
        || paths
            .around(removed, dir)
            .any(|(_, row)| is_unfetched(row) || row.local != Local::Absent)
}

/// Sends the result, if there is one, and gives back an answer that is still waited for.
fn serve<T>(answer: Answer<T>, poll: impl FnOnce() -> Option<io::Result<T>>) -> Option<Answer<T>> {
    if answer.is_canceled() {
        return None;
    }
    let Some(result) = poll() else { return Some(answer) };
    // A caller that has just given up needs no answer.
    answer.send(result).ok();
    None
}

impl Showing<'_> {
    pub fn serve_requests(&mut self) {
        let now = self.fetching.clock.instant();
        if self.gaps.prepared.extract_if(.., |it| it.ticket.strong_count() == 0).count() > 0 {
            self.fetching.agenda.open_gate(Gate::Ticket);
        }
        if let Some(walk) = self.gaps.walk.as_mut().filter(|_| !self.gaps.requests.is_empty()) {
            walk.go_on(now);
        }
        for request in std::mem::take(&mut self.gaps.requests) {
            let waiting = match request {
                Request::List(dir, to) => {
                    serve(to, || self.list(&dir)).map(|to| Request::List(dir, to))
                }
                Request::Find(path, to) => {
                    serve(to, || self.find(&path)).map(|to| Request::Find(path, to))
                }
                Request::Fetch(path, to) => {
                    serve(to, || self.fetched(&path)).map(|to| Request::Fetch(path, to))
                }
                Request::Prepare(old, new, seen, to) => {
                    serve(to, || self.prepare(&old, &new, seen.as_ref()))
                        .map(|to| Request::Prepare(old, new, seen, to))
                }
            };
            self.gaps.requests.extend(waiting);
        }
    }

    /// Starts listing `dir` unless it is known as far as `reach`, and says whether it is.
    pub fn peek(&mut self, dir: &RelPath, reach: Reach) -> bool {
        let Fetching { scope, service, names, .. } = &mut self.fetching;
        scope.excludes_dir(dir) || service.peek(dir, reach, self.ready, names)
    }

    /// The row whose content belongs at `path`, if that is a gap.
    fn source(&self, path: &RelPath) -> Option<RelPath> {
        let Fetching { paths, agenda, .. } = &self.fetching;
        let obstructed =
            || agenda.problem(path).is_some_and(|problem| problem.kind == ProblemKind::Obstructed);
        let own = || (is_unfetched(paths.row(path)) && !obstructed()).then(|| path.clone());
        self.departures.moved_gaps().get(path).cloned().or_else(own)
    }

    /// The gaps at and below `path`.
    pub fn within(&self, path: &RelPath) -> impl Iterator<Item = RelPath> + use<'_> {
        let own = self
            .fetching
            .paths
            .below(path)
            .filter(|(path, row)| is_unfetched(row) && !self.departures.awaits_gap(path));
        let moved = self.departures.moved_gaps().range(path.below()).map(|(to, _)| to);
        self.source(path)
            .map(|_| path.clone())
            .into_iter()
            .chain(own.map(|(path, _)| path).chain(moved).cloned())
    }

    /// The entries of `dir` that a gap was renamed to, or that are directories on the way there.
    fn moved_into(&self, dir: &RelPath) -> impl Iterator<Item = RelPath> {
        self.departures.moved_gaps().range(dir.below()).filter_map(|(to, _)| to.step_from(dir))
    }

    fn describe(&self, path: &RelPath) -> Option<Gap> {
        let version = self.fetching.paths.row(&self.source(path)?).remote.version()?;
        let (mode, uid, gid) = self
            .disk
            .attributes(self.rights.new_mode(&self.fetching.names.remote(path), version.mode));
        Some(Gap {
            name: path.name().into(),
            size: version.size,
            symlink: version.symlink,
            mode,
            uid,
            gid,
        })
    }

    fn is_only_named(&self, dir: &RelPath) -> bool {
        self.fetching.service.is_only_named(dir, self.fetching.names)
    }

    fn make_implied_dir(&mut self, dir: &RelPath) -> io::Result<()> {
        if !self.departures.awaits_gap(dir)
            && self.disk.stat(dir.as_str())? == Node::Absent
            && (self.is_only_named(dir) || self.within(dir).any(|gap| gap != *dir))
        {
            self.disk.make_dir(dir.as_str())?;
        }
        Ok(())
    }

    /// Also makes the subdirectories that lead to gaps.
    fn list(&mut self, dir: &RelPath) -> Option<io::Result<Vec<Gap>>> {
        self.peek(dir, Reach::Children).then_some(())?;
        let mut unsure = self.fetching.service.named_in(dir);
        unsure.extend(self.moved_into(dir));
        // Every listing is asked for, so that they run side by side.
        (unsure.iter().filter(|entry| !self.peek_entry(entry)).count() == 0).then_some(())?;
        let (files, dirs) = self.fetching.paths.children(dir);
        // Beside a write in doubt, the service's file is no gap, and is on the disk once it has been read.
        let is_arriving = |(path, row): &(&RelPath, &Row)| {
            row.is_only_remote()
                && row.sending().is_some()
                && self.fetching.agenda.is_being_read(path)
        };
        (!files.iter().any(is_arriving)).then_some(())?;
        let files: BTreeSet<_> =
            files.into_iter().map(|(path, _)| path.clone()).chain(self.moved_into(dir)).collect();
        let gaps = files.iter().filter_map(|path| self.describe(path)).collect();
        let dirs: BTreeSet<_> = dirs.into_iter().chain(unsure).collect();
        Some(dirs.iter().try_for_each(|dir| self.make_implied_dir(dir)).map(|()| gaps))
    }

    fn find(&mut self, path: &RelPath) -> Option<io::Result<Option<Gap>>> {
        let known = self.peek(&path.parent(), Reach::Children) && self.peek_entry(path);
        known.then(|| match self.describe(path) {
            None => self.make_implied_dir(path).map(|()| None),
            gap => Ok(gap),
        })
    }

    /// Like [`Self::peek`], for what the listing of its directory leaves open about `path`. A rename or
    /// an unlink outlives a crash, but the listings that it rested on may not.
    fn peek_entry(&mut self, path: &RelPath) -> bool {
        let Some(source) = self.departures.moved_gaps().get(path).cloned() else {
            // The service names a directory until it has heard that every file in it was moved or removed.
            let may_have_been_removed = self.is_only_named(path)
                && matches!(self.disk.stat(path.as_str()), Ok(Node::Absent))
                && self.fetching.paths.below(path).any(|(_, row)| !is_unfetched(row));
            return !may_have_been_removed || self.peek(path, Reach::Tree);
        };
        // A renamed gap has no size or kind until its row at the old path has.
        let known = self.fetching.paths.row(&source).remote != Remote::Unknown
            || self.fetching.agenda.problem(&source).is_some();
        if !known && self.peek(&source.parent(), Reach::Children) {
            self.fetching.demand([source]);
        }
        known
    }

    /// Has the file fetched first, and next its siblings that are not lazy.
    pub fn demand(&mut self, path: &RelPath) {
        let Some(source) = self.source(path) else { return };
        let scope = self.fetching.scope;
        let dir = source.parent();
        let nearby = self.fetching.paths.around(&source, &dir).take(SIBLING_SEARCH);
        let siblings =
            nearby.filter(|(other, row)| other.split().0 == dir.as_str() && is_unfetched(row));
        let siblings = siblings.filter(|(other, _)| !scope.waits_for_demand(other));
        let siblings: Vec<_> = siblings.take(SIBLINGS).map(|(other, _)| other.clone()).collect();
        self.fetching.agenda.retries_mut().forgive(&source, Way::In);
        self.fetching.demand([source.clone()].into_iter().chain(siblings));
        self.fetching.hurry(&source);
        if scope.is_lazy(&source) {
            self.note_need(&source, false);
        }
    }

    fn fetched(&self, path: &RelPath) -> Option<io::Result<()>> {
        let Some(source) = self.source(path) else { return Some(Ok(())) };
        Some(Err(io::Error::other(self.fetching.agenda.problem(&source)?.reason.clone())))
    }
}
