//! Files that the service has and the disk does not have yet, as the FUSE face and `ready PATH` see them.
//!
//! Only files are gaps: the directories that lead to one are created as soon as somebody looks.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    time::{Duration, Instant},
};

use relayfile_state::{
    Hash, RelPath, RemoteRoot,
    row::{Intent, Local, Remote, Row},
};
use tokio::sync::oneshot;

use super::{
    Engine, Tick,
    agenda::{Problem, ProblemKind, Standing, Way},
    calls::{Job, Lane, failure_of},
    consider::{Case, News},
    deletes::Side,
    names::link_stays_inside,
};
use crate::{
    bootstrap::{Reach, SpanId, Walker},
    config::Config,
    local::{NewFile, Node},
    remote::{Failure, Reply},
    request::Gap,
};

/// Fetched beside a file that is opened, since tools that read one file of a directory read the next.
const SIBLINGS: usize = 64;
/// The face records a rename here and then makes it on disk. No content may land in between.
const RENAME_TIME: Duration = Duration::from_millis(500);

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

    pub fn note_lazy(&mut self, path: &RelPath, root: &RemoteRoot) {
        if let Some(repo) =
            repo_of(&root.join(path.as_str())).filter(|repo| !self.lazy_repos.contains(*repo))
        {
            self.lazy_repos.insert(repo.to_owned());
        }
    }

    pub fn next_due(&self, now: Instant) -> Option<Instant> {
        self.peeks.values().filter_map(|(walker, _)| walker.next_due(now)).min()
    }
}

/// `/github/repos/<owner>/<repo>`, for a path below one.
fn repo_of(remote_path: &str) -> Option<&str> {
    let (end, _) = remote_path.match_indices('/').nth(4)?;
    remote_path.starts_with("/github/repos/").then(|| &remote_path[..end])
}

pub fn is_lazy(config: &Config, path: &RelPath) -> bool {
    config.lazy_repos && repo_of(&config.root.join(path.as_str())).is_some()
}

fn is_unfetched(row: &Row) -> bool {
    row.remote.version().is_some()
        && row.base.is_none()
        && row.local == Local::Absent
        && row.moving_to().is_none()
}

impl Engine {
    pub fn has_gaps(&self) -> bool {
        self.config.sync_mode.pulls()
            && (!self.readiness.is_done() || self.config.lazy_repos || !self.gaps.moves.is_empty())
    }

    pub(super) fn is_left_for_demand(&self, path: &RelPath, row: &Row) -> bool {
        is_lazy(&self.config, path) && is_unfetched(row) && !self.hydration.is_eager(path)
    }

    /// The row whose content belongs at `path`, if that is a gap.
    fn source(&self, path: &RelPath) -> Option<RelPath> {
        let obstructed = || {
            self.agenda
                .parked
                .get(path)
                .is_some_and(|parked| parked.problem.kind == ProblemKind::Obstructed)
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
        let named = self.gaps.peeked.get(&dir.parent()).is_some_and(|(_, dirs)| dirs.contains(dir))
            && !self.knows(dir, Reach::Tree);
        if self.disk.stat(dir.as_str())? == Node::Absent
            && (named || self.gaps_within(dir).any(|gap| gap != *dir))
        {
            self.disk.make_dir(dir.as_str())?;
        }
        Ok(())
    }

    pub fn list_gaps(&mut self, dir: RelPath, answer: Answer<Vec<Gap>>) {
        self.once_known(dir.clone(), Reach::Children, answer, move |engine| {
            let (files, dirs) = engine.table.children(&dir);
            let moved =
                engine.gaps.moves.range(dir.below()).filter_map(|(to, _)| to.step_from(&dir));
            let peeked =
                engine.gaps.peeked.get(&dir).into_iter().flat_map(|(_, dirs)| dirs.iter().cloned());
            let moved: BTreeSet<_> = moved.collect();
            let names: BTreeSet<_> =
                files.into_iter().map(|(path, _)| path).chain(&moved).collect();
            let gaps = names.into_iter().filter_map(|path| engine.describe(path)).collect();
            let dirs: BTreeSet<_> = dirs.into_iter().chain(peeked).chain(moved).collect();
            dirs.iter().try_for_each(|dir| engine.make_implied_dir(dir))?;
            Ok(gaps)
        });
    }

    pub fn find_gap(&mut self, path: RelPath, answer: Answer<Option<Gap>>) {
        self.once_known(path.parent(), Reach::Children, answer, move |engine| {
            match engine.describe(&path) {
                None => engine.make_implied_dir(&path).map(|()| None),
                gap => Ok(gap),
            }
        });
    }

    pub fn fetch_gap(&mut self, path: RelPath, answer: Answer<()>) {
        if let Some(source) = self.source(&path) {
            let dir = source.parent();
            let after = self.table.below(&dir).skip_while(|(other, _)| **other <= source);
            let nearby = after.chain(self.table.below(&dir)).take(SIBLINGS * 16);
            let siblings =
                nearby.filter(|(other, row)| other.split().0 == dir.as_str() && is_unfetched(row));
            let siblings: Vec<_> =
                siblings.take(SIBLINGS).map(|(other, _)| other.clone()).collect();
            self.agenda.forgive(&source, Way::In);
            self.gaps
                .moves
                .entry(path.clone())
                .and_modify(|(_, due)| *due = self.now.instant.min(*due));
            self.demand([source.clone()].into_iter().chain(siblings));
            self.consider(&source);
            self.hydration.put_first(&source);
        }
        self.wait(answer, move |engine| match engine.source(&path) {
            None => Some(Ok(())),
            Some(source) => engine
                .agenda
                .parked
                .get(&source)
                .map(|parked| Err(io::Error::other(parked.problem.reason.clone()))),
        });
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

    /// The user has removed or overwritten a gap, having seen its name: that counts as its base.
    pub fn discard_gap(&mut self, path: &RelPath) -> io::Result<bool> {
        if is_unfetched(self.table.row(path)) {
            self.examine(path)?;
        }
        let Some(source) = self.source(path) else { return Ok(false) };
        self.gaps.moves.remove(path);
        self.claim(&source);
        self.consider_all([source, path.clone()]);
        Ok(true)
    }

    fn claim(&mut self, path: &RelPath) {
        let base = self.table.update(path, |row, _| {
            let Remote::File(version) = &mut row.remote else { return None };
            // Where the listing gave no hash, any value serves that the next revision will not have.
            version.hash.get_or_insert_with(|| {
                Hash::of_parts(&[b"unfetched", version.revision.as_bytes()])
            });
            version.content()
        });
        self.set_base(path, base);
        self.note_row(path);
    }

    pub fn move_gaps(&mut self, from: RelPath, to: RelPath, answer: Answer<bool>) {
        // A file has nothing below it to list.
        let is_dir = matches!(self.disk.stat(from.as_str()), Ok(Node::Dir));
        let (dir, reach) =
            if is_dir { (from.clone(), Reach::Tree) } else { (from.parent(), Reach::Children) };
        self.once_known(dir, reach, answer, move |engine| {
            let renamed =
                |gap: RelPath| Ok((to.join(gap.strip_prefix(&from).unwrap_or_default())?, gap));
            let renames = engine
                .gaps_within(&from)
                .map(renamed)
                .collect::<Result<Vec<_>, relayfile_state::InvalidPath>>();
            let renames =
                renames.map_err(|error| io::Error::new(io::ErrorKind::InvalidFilename, error))?;
            renames.iter().try_for_each(|(to, from)| engine.move_gap(from, to))?;
            Ok(!renames.is_empty())
        });
    }

    fn move_gap(&mut self, from: &RelPath, to: &RelPath) -> io::Result<()> {
        let Some(source) = self.source(from) else { return Ok(()) };
        self.gaps.moves.remove(from);
        let intent = (source != *to).then(|| Box::new(Intent::Move { to: to.clone() }));
        if intent.is_some() {
            self.discard_gap(to)?;
            self.gaps.note_move(source.clone(), to.clone(), self.after(RENAME_TIME));
        }
        self.table.update(&source, |row, _| row.intent = intent);
        self.note_row(&source);
        self.consider_all([source, from.clone()]);
        Ok(())
    }

    /// Places a renamed gap's content at its new path; the old one is then an ordinary local delete.
    pub(super) fn finish_move(
        &mut self,
        path: &RelPath,
        case: &Case,
        to: &RelPath,
        news: &News,
    ) -> io::Result<Standing> {
        if let Some((_, due)) = self.gaps.moves.get(to).filter(|(_, due)| *due > self.now.instant) {
            return Ok(Standing::Until(*due));
        }
        let placed = match (case.row.remote.version(), &news.bytes) {
            (None, _) if !case.row.unconfirmed && case.row.remote == Remote::Absent => false,
            (Some(version), Some(bytes)) if !case.row.unconfirmed => {
                if version.symlink && !link_stays_inside(to, bytes) {
                    self.refuse(
                        path,
                        Way::In,
                        Problem::new(
                            ProblemKind::Unplaceable,
                            "the symlink leads outside the mirror",
                        ),
                    );
                    return Ok(Standing::Wanted);
                }
                let file = NewFile {
                    bytes,
                    symlink: version.symlink,
                    mode: self.new_mode(to, version.mode),
                };
                match self.disk.create(to.as_str(), &file) {
                    // Placed before a crash; or the name was taken since, and the file stays where it was.
                    Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                        Some(self.disk.read(to.as_str())?.content.hash) == version.hash
                    }
                    created => created.map(|_| true)?,
                }
            }
            _ => return Ok(Standing::Wanted),
        };
        self.gaps.moves.remove(to);
        self.table.update(path, |row, _| row.intent = None);
        if let Some(content) = case.remote.filter(|_| placed) {
            self.claim(path);
            self.deletes.note_arrival(Side::Local, to, content.hash, self.now.instant);
        }
        self.table.update(to, |_, sight| (sight.hinted, sight.witnessed) = (true, true));
        self.changed(to);
        self.consider(to);
        // A flush that was waiting for the move now waits for its upload.
        if let Some((since, sent)) =
            self.agenda.outbound.get(path).copied().zip(self.agenda.outbound.get_mut(to))
        {
            *sent = since.min(*sent);
        }
        Ok(Standing::Again)
    }

    /// Whether the rows hold everything that the service has in `dir`, as far as `reach`.
    pub(super) fn knows(&self, dir: &RelPath, reach: Reach) -> bool {
        let listed =
            || self.listing.walker().is_some_and(|walker| walker.covers(&self.names.remote(dir)));
        let settled_above = |above: RelPath| {
            let peek = self.gaps.peeked.get(&above);
            peek.is_some_and(|(got, dirs)| {
                *got > Reach::Children
                    || dir.step_from(&above).is_some_and(|child| !dirs.contains(&child))
            })
        };
        self.meta.listed
            || self.readiness.is_done()
            || !self.config.sync_mode.pulls()
            || self.gaps.peeked.get(dir).is_some_and(|(got, _)| *got >= reach)
            || dir.ancestors().chain([RelPath::root()]).any(settled_above)
            || listed()
    }

    /// Starts listing `dir` unless it is known, and says whether it is.
    pub(super) fn peek(&mut self, dir: &RelPath, reach: Reach) -> bool {
        if self.knows(dir, reach) {
            return true;
        }
        let (key, top) = ((dir.clone(), reach), self.names.remote(dir));
        self.gaps
            .peeks
            .entry(key.clone())
            .or_insert_with(|| (Walker::new(&top, reach), BTreeSet::new()));
        while self.has_room(Lane::Demand)
            && let Some((span, call)) = self
                .gaps
                .peeks
                .get_mut(&key)
                .and_then(|(walker, _)| walker.next_call(self.now.instant))
        {
            self.call(Lane::Demand, Job::Peek { dir: dir.clone(), reach, span }, call);
        }
        false
    }

    pub(super) fn on_peek(
        &mut self,
        dir: RelPath,
        reach: Reach,
        span: SpanId,
        sent: Tick,
        reply: Result<Reply, Failure>,
    ) {
        let key = (dir, reach);
        let Some((walker, dirs)) = self.gaps.peeks.get_mut(&key) else { return };
        let page = match reply {
            Ok(Reply::Page(page)) => walker.take_page(span, &page).map(|()| page),
            other => Err(failure_of(other)),
        };
        let page = match page {
            Ok(page) => page,
            Err(failure) => {
                walker.take_failure(span, &failure, self.now.instant, &mut self.rng);
                return self.report_failure(&failure);
            }
        };
        let named =
            page.entries.iter().filter(|entry| entry.version.is_none() && reach == Reach::Children);
        dirs.extend(named.filter_map(|entry| self.names.local(&entry.path)?.ok()));
        if walker.spans_left() == 0
            && let Some((_, dirs)) = self.gaps.peeks.remove(&key)
            && !self.knows(&key.0, reach)
        {
            self.gaps.peeked.insert(key.0, (reach, dirs));
        }
        self.take_entries(page, sent);
    }

    fn once_known<T: 'static>(
        &mut self,
        dir: RelPath,
        reach: Reach,
        answer: Answer<T>,
        mut then: impl FnMut(&mut Self) -> io::Result<T> + 'static,
    ) {
        self.wait(answer, move |engine| engine.peek(&dir, reach).then(|| then(engine)));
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
                // A caller that has just given up needs no answer.
                Some(result) => drop(sender.send(result)),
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
            (self.gaps.peeks, self.gaps.peeked) = Default::default();
        }
    }
}
