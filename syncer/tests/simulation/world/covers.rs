//! Runs in which some mounts hold only part of the workspace.

use std::{collections::BTreeSet, time::Duration};

use futures_channel::oneshot;
use relayfile_state::RelPath;
use relayfile_syncer::local::Node;

use super::{MOUNTS, World, clock::FULL_LOOK};
use crate::{
    cover::Cover,
    paths::{self, are_nested, is_private},
    trace::{Act, Event, Mode},
    verdict::{Branch, Fault, Property, Verdict},
};

const REFUSAL_REST: Duration = Duration::from_secs(60);
/// Longer than any wait after a failure.
const LISTING_PATIENCE: usize = 120;

impl World {
    /// A user acts on the disk itself, past any mount. So one who takes the name of a file that was evicted,
    /// or that a directory has kept away, has not seen that file, just as if a peer had written it.
    pub(super) fn act_past_the_mount(&mut self, at: usize, act: &Act) -> Verdict {
        let files = self.mounts[at].files.clone();
        let is_away = |path: &&str| {
            self.judge.reached.contains(&Branch::Evicted)
                || self.service.files().any(|(other, _)| are_nested(path, other))
        };
        let stored = self.service.files().map(|it| it.0).filter(is_away);
        let missing = stored.filter(|path| files.borrow().text(path).is_none());
        let missing: Vec<_> = missing.map(String::from).collect();
        self.act(at, act)?;
        let is_taken =
            |path: &String| matches!(act, Act::Race) || files.borrow().text(path).is_some();
        missing.into_iter().filter(is_taken).for_each(|path| self.judge.wrote_unseen(at, path));
        Ok(())
    }

    /// Once they have converged, each FUSE mount must show what the service has. Then all start again
    /// with no flags. Returns whether any had some.
    pub(super) fn uncover(&mut self) -> Result<bool, Fault> {
        let partial = (0..MOUNTS).filter(|at| self.mounts[*at].covered.cover != Cover::Whole);
        let partial: Vec<_> = partial.collect();
        if !partial.is_empty() {
            // Convergence says nothing of a lazy file that is missing, whose delete may have been refused.
            let was_refused = self.judge.has_denials || self.judge.has_withdrawals;
            let mark = self.service.mark();
            self.work(0..MOUNTS, FULL_LOOK + REFUSAL_REST * u32::from(was_refused))?;
            // A write that landed late has been taken back meanwhile, and the others must get their look at that.
            if self.service.mark() > mark {
                self.work(0..MOUNTS, FULL_LOOK)?;
            }
        }
        for &at in &partial {
            if self.mounts[at].mode() == Some(Mode::Fuse) {
                self.check_walk(at)?;
            }
        }
        for &at in &partial {
            for event in [Event::Crash, Event::Cover(Cover::Whole), Event::Start(Mode::Daemon)] {
                self.befall(at, event)?;
            }
        }
        Ok(!partial.is_empty())
    }

    fn check_walk(&mut self, at: usize) -> Verdict {
        let (mut dirs, mut shown) = (vec![String::new()], BTreeSet::new());
        while let Some(dir) = dirs.pop() {
            self.mounts[at].covered.is_listing = true;
            let gaps = self.list_patiently(at, &dir)?;
            self.mounts[at].covered.is_listing = false;
            if let Some(gap) = gaps.iter().find(|gap| self.service.text(gap).is_none()) {
                return Property::Stuck.broken(format!("mount {at} shows {gap}, which has gone"));
            }
            let files = self.mounts[at].files.borrow();
            let entries = files.children(&dir).filter(|it| !is_private(it)).map(String::from);
            let (subdirs, on_disk): (Vec<_>, Vec<_>) =
                entries.partition(|it| files.node(it) == Node::Dir);
            dirs.extend(subdirs);
            shown.extend(gaps.into_iter().chain(on_disk));
        }
        self.judge.reached.insert(Branch::Walked);
        let cover = self.mounts[at].covered.cover;
        let files = self.mounts[at].files.borrow();
        // Where a file and a directory have one path, only one of them can show.
        let clashes = |path: &str| {
            let mut others = self.service.files().chain(files.mirrored()).map(|it| it.0);
            others.any(|other| are_nested(other, path)) || files.node(path) == Node::Dir
        };
        let mut due = self.service.files().map(|it| it.0).filter(|it| !cover.excludes(it));
        match due.find(|path| !shown.contains(*path) && !clashes(path)) {
            Some(path) => Property::Hidden.broken(format!("a walk of mount {at} lacks {path}")),
            None => Ok(()),
        }
    }

    /// The gaps in `dir`.
    fn list_patiently(&mut self, at: usize, dir: &str) -> Result<Vec<String>, Fault> {
        let (answer, mut answered) = oneshot::channel();
        self.tell(at, |engine| engine.list_gaps(RelPath::new(dir).unwrap(), answer))?;
        for _ in 0..LISTING_PATIENCE {
            self.work(at..at + 1, Duration::ZERO)?;
            if let Ok(Some(Ok(gaps))) = answered.try_recv() {
                return Ok(gaps.iter().map(|gap| paths::join(dir, &gap.name)).collect());
            }
            self.work(at..at + 1, Duration::from_millis(500))?;
        }
        Property::Stuck.broken(format!("mount {at} does not list {dir}/")).map(|()| Vec::new())
    }
}
