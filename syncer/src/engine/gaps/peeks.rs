//! Listings of single directories that somebody is waiting for, ahead of the first whole one.

use std::collections::BTreeSet;

use relayfile_state::RelPath;

use crate::{
    bootstrap::{Reach, SpanId, Walker},
    engine::{
        Engine, Tick,
        calls::{Job, Lane, failure_of},
    },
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
