//! Making room: turning the least recently used files into gaps again.

use std::{ops::Bound, time::Duration};

use relayfile_state::{RelPath, coverage::EvictedFile, row::Local};

use super::Mark;
use crate::{Engine, clock::Tick, paths::Paths};

/// Closing a file tells the engine nothing, so a cache that is over its size is looked at this often.
const RETRY_GAP: Duration = Duration::from_millis(100);
/// A tool calls `stat`, `open` and `open` again, and a file that is larger than the cache must not be
/// fetched for each.
const NEWEST_STAYS: Duration = Duration::from_millis(500);
/// Being over the size for less is part of making room.
const WARN_AFTER: Duration = Duration::from_secs(2);

impl Engine {
    /// Evicts until `incoming` more bytes fit, or nothing else may go.
    pub(crate) fn make_room(&mut self, incoming: u64) {
        let Some(limit) = self.cache.limit.filter(|_| self.cache.hook.is_some()) else { return };
        let now = self.clock.instant();
        self.cache.retry_at.take_if(|at| *at <= now || incoming > 0);
        // Until this process has drained the feed and scanned the disk, a row may call a file spare that is the only copy.
        let is_sure = self.service.is_current_since(0) && self.scanner.has_scanned();
        let mut after = Bound::Unbounded;
        while self.cache.bytes.all + incoming > limit
            && (is_sure && self.cache.retry_at.is_none() && self.cache.bytes.marked > 0)
            && let Some((used, path)) = self.cache.order.range((after, Bound::Unbounded)).next()
        {
            let (used, path, (newest, at)) = (*used, path.clone(), self.cache.uses);
            after = Bound::Excluded(used);
            let is_in_demand = used == newest && at.is_some_and(|at| now < at + NEWEST_STAYS);
            if (incoming > 0 || !is_in_demand) && self.may_evict(&path) {
                self.evict(&path);
            }
        }
        if self.cache.bytes.all <= limit {
            (self.cache.over, self.cache.retry_at) = (None, None);
            return;
        }
        let (since, is_logged) = self.cache.over.get_or_insert((now, false));
        if !*is_logged || !self.cache.order.is_empty() {
            self.cache.retry_at.get_or_insert(now + RETRY_GAP);
        }
        if now >= *since + WARN_AFTER && !std::mem::replace(is_logged, true) {
            tracing::warn!(
                "the cache takes {} bytes, over its --cache-max-size of {limit}: what is left is open, unsent, in conflict or pinned",
                self.cache.bytes.all
            );
        }
    }

    fn may_evict(&self, path: &RelPath) -> bool {
        let Self { paths, agenda, copies, departures, .. } = self;
        let (file, row) = (self.cache.files.get(path), paths.row(path));
        let is_as_marked = |file: &super::File| {
            file.mark == Mark::Committed && file.spare.as_ref() == Some(&row.base_revision)
        };
        file.is_some_and(is_as_marked)
            && Paths::is_in_sync(row)
            && agenda.since(path).is_none()
            // A restore from a backup could still lose a write that no event has shown.
            && !paths.awaits_event(path, Tick::MAX)
            && copies.of(path).next().is_none()
            && !departures.is_new_name(path)
            && !departures.is_unsent_arrival(path)
            && !self.gaps.is_prepared(path)
    }

    fn evict(&mut self, path: &RelPath) {
        let row = self.paths.row(path);
        let Local::File { content, stamp: Some(stamp) } = row.local else {
            // Reading it again gives it the stamp by which a change would show.
            return self.agenda.push(path);
        };
        let (revision, hash) = (row.base_revision.clone(), Some(content.hash));
        let hook = self.cache.hook.take();
        let mut remove = |look| {
            let is_gone = self.remove_evicted(path, content, stamp);
            if is_gone {
                self.cache
                    .evicted_files
                    .set(path, Some(EvictedFile { revision: revision.clone(), hash, look }));
            }
            is_gone
        };
        if hook.as_ref().is_some_and(|hook| hook(path, &mut remove)) {
            self.cache.forget(path);
        }
        self.cache.hook = hook;
    }
}
