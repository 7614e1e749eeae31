//! Applying events to the rows, whether a poll or the socket brought them.

use std::collections::BTreeMap;

use relayfile_state::{RelPath, meta::Cursor, row::Remote};

use super::is_at_or_before;
use crate::{
    engine::{Engine, case::News},
    remote::{Change, Event},
};

const ACL_NAME: &str = ".relayfile.acl";

impl Engine {
    /// All events are observed before any is acted on, so that a file which came and went is not fetched.
    pub(in crate::engine) fn apply_events(&mut self, events: Vec<Event>) {
        let mut touched = BTreeMap::new();
        for Event { id, timestamp, change } in events {
            if self.advance_cursor(Cursor { id, timestamp })
                && let Some((path, news)) = self.observe_change(change)
            {
                touched.insert(path, news);
            }
        }
        if !touched.is_empty() {
            self.calls.wake_lanes();
        }
        for (path, news) in touched {
            self.gap_changed(&path);
            self.consider_with(&path, news);
        }
    }

    /// Returns whether the event is new.
    fn advance_cursor(&mut self, event: Cursor) -> bool {
        if !self.meta.following {
            return true;
        }
        if self.meta.cursor.as_ref().is_some_and(|cursor| is_at_or_before(&event.id, cursor)) {
            return false;
        }
        self.meta_mut().cursor = Some(event);
        true
    }

    /// Returns the path in the mirror that the change is of.
    fn observe_change(&mut self, change: Change) -> Option<(RelPath, News)> {
        let (remote_path, revision, news, remote) = match change {
            Change::Written { path, version, bytes } => {
                (path, version.revision.clone(), News::of(&version, bytes), Remote::File(version))
            }
            Change::Deleted { path, revision } => (path, revision, News::default(), Remote::Absent),
            Change::Reconcile => {
                self.want_listing();
                return None;
            }
            Change::Other => return None,
        };
        if self.governs_access(&remote_path) {
            self.want_listing();
        }
        let deleted = remote == Remote::Absent;
        let path = self.locate(&remote_path, !deleted)?;
        self.counters.events += 1;
        self.listing.note_event(deleted, self.table.sight(&path).listing);
        self.feed.last_event_at = Some(self.now.wall);
        self.feed.last_revision = Some(revision.to_string());
        self.observe_event(&path, remote, revision);
        self.track_announced(&path);
        let news = if self.is_unreadable(&path) { News::default() } else { news };
        Some((path, news))
    }

    /// Whether the file holds access rules for part of the mirror. What those hide or show gets no event.
    fn governs_access(&self, remote_path: &str) -> bool {
        let Some(dir) = remote_path.strip_suffix(ACL_NAME).filter(|dir| dir.ends_with('/')) else {
            return false;
        };
        let root = &self.config.root;
        root.strip(remote_path).is_some() || root.as_str().starts_with(dir)
    }
}
