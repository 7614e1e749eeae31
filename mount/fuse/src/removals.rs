//! Why a lazy file is missing. Without the face's word, an engine that starts after a crash would take one
//! that a user has removed for evicted.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use relayfile_state::RelPath;

/// An engine that is attached has long since seen a removal of this age.
const SEEN_AFTER: Duration = Duration::from_secs(30);

/// Of two at one instant the eviction counts, since a file that is taken for evicted is not deleted.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    /// A user has unlinked or renamed the file, or a directory.
    User,
    Eviction,
}

/// How each name last lost what it had.
#[derive(Default)]
pub struct Removals(HashMap<RelPath, (Instant, Cause)>);

impl Removals {
    pub fn note(&mut self, path: RelPath, cause: Cause, has_engine: bool) {
        let now = Instant::now();
        if self.0.len() == self.0.capacity() && has_engine {
            self.0.retain(|_, (at, _)| now - *at < SEEN_AFTER);
            self.0.reserve(self.0.len());
        }
        self.0.insert(path, (now, cause));
    }

    /// Whether the last to take a file from the path, alone or with its directory, was a user.
    pub fn was_users(&self, path: &RelPath) -> bool {
        let names = path.ancestors().chain([path.clone()]);
        let last = names.filter_map(|name| self.0.get(&name)).max();
        matches!(last, Some((_, Cause::User)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_eviction_outdates_the_removal_of_its_directory_for_that_file_alone() {
        let [dir, evicted, other] =
            ["a", "a/b/evicted", "a/b/other"].map(|it| RelPath::new(it).unwrap());
        let mut removals = Removals::default();
        assert!(!removals.was_users(&other));
        removals.note(dir, Cause::User, true);
        removals.note(evicted.clone(), Cause::Eviction, true);
        assert_eq!([&evicted, &other].map(|it| removals.was_users(it)), [false, true]);
    }
}
