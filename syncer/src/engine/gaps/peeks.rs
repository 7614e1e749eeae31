//! Listings of single directories that somebody is waiting for, ahead of the first whole one.

use std::collections::BTreeSet;

use relayfile_state::{RelPath, row::Remote};

use super::is_unfetched;
use crate::{
    bootstrap::{Reach, SpanId, Walker},
    engine::{
        Engine, Tick,
        calls::{Job, Lane, failure_of},
    },
    local::Node,
    remote::{Failure, Reply},
};

impl Engine {
    /// Whether the rows hold everything that the service has in `dir`, as far as `reach`.
    pub(in crate::engine) fn knows(&self, dir: &RelPath, reach: Reach) -> bool {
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
    pub(in crate::engine) fn peek(&mut self, dir: &RelPath, reach: Reach) -> bool {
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

    /// Like [`Self::peek`], for all that it takes to show the entries of `dir`.
    pub(super) fn peek_entries(&mut self, dir: &RelPath) -> bool {
        if !self.peek(dir, Reach::Children) {
            return false;
        }
        let entries: BTreeSet<_> = self.named_in(dir).chain(self.moved_into(dir)).collect();
        // Every listing is asked for, so that they run side by side.
        let mut known = true;
        for entry in &entries {
            known &= self.peek_entry(entry);
        }
        known
    }

    /// Like [`Self::peek`], for what the listing of its directory leaves open about `path`.
    /// A rename or an unlink outlives a crash, but the listings that it rested on may not.
    pub(super) fn peek_entry(&mut self, path: &RelPath) -> bool {
        match self.gaps.moves.get(path) {
            Some((source, _)) => self.peek_source(source.clone()),
            None => !self.may_have_been_removed(path) || self.peek(path, Reach::Tree),
        }
    }

    /// A renamed gap has no size or kind until its row at the old path has.
    fn peek_source(&mut self, source: RelPath) -> bool {
        let known = self.table.row(&source).remote != Remote::Unknown
            || self.agenda.problem(&source).is_some();
        if !known && self.peek(&source.parent(), Reach::Children) {
            self.demand([source]);
        }
        known
    }

    /// The service names a directory until it has heard that every file in it was moved or removed.
    fn may_have_been_removed(&mut self, dir: &RelPath) -> bool {
        self.is_only_named(dir)
            && matches!(self.disk.stat(dir.as_str()), Ok(Node::Absent))
            && self.table.below(dir).any(|(_, row)| !is_unfetched(row))
    }

    /// Whether a listing has named the directory, and what it holds is not known.
    pub(super) fn is_only_named(&self, dir: &RelPath) -> bool {
        self.gaps.peeked.get(&dir.parent()).is_some_and(|(_, dirs)| dirs.contains(dir))
            && !self.knows(dir, Reach::Tree)
    }

    /// The subdirectories that the listing of `dir` named.
    pub(super) fn named_in(&self, dir: &RelPath) -> impl Iterator<Item = RelPath> {
        self.gaps.peeked.get(dir).into_iter().flat_map(|(_, dirs)| dirs).cloned()
    }

    pub(in crate::engine) fn on_peek(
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
}
