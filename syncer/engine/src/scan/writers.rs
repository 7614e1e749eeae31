//! Files that a program is in the middle of: what may be sent of them, and when they may be replaced.

use std::time::{Duration, Instant};

use relayfile_state::{Hash, RelPath};

use super::{Scanner, Scanning};
use crate::{
    local::{Database, Disk},
    merge::is_structured,
    paths::Case,
    problem::{Problem, ProblemKind},
    remote::Body,
};

/// How often to ask whether a writer has gone, in case no watcher tells.
pub const WRITER_POLL: Duration = Duration::from_secs(1);

impl Scanner {
    /// Until when the file waits for its writer to close it.
    pub fn awaits_writer_until(&self, path: &RelPath, now: Instant) -> Option<Instant> {
        (self.half_made.contains(path) && !self.is_flushing).then(|| now + WRITER_POLL)
    }

    /// A flush sends what is there.
    pub fn set_flushing(&mut self, is_flushing: bool) {
        self.is_flushing = is_flushing;
    }
}

impl Scanning<'_> {
    /// Why a peer's version, or its delete, may not take the place of what is at `path` now. A process
    /// that has a database open would go on with the old file, and share its journals with the new one.
    pub fn database_in_use(&mut self, path: &RelPath, case: &Case) -> Option<Problem> {
        let database = database_of(self.disk, path).or(case.local.map(|_| path.clone()))?;
        let is_in_use = match self.disk.database(database.as_str()) {
            Database::None => false,
            // A stored journal is placed beside a database that has just arrived.
            Database::Unfinished if database == *path => true,
            _ => [database.to_string(), format!("{database}-shm")]
                .iter()
                .any(|file| self.disk.has_writer(file) == Some(true)),
        };
        let has_work = case.local != case.base;
        let kind = if has_work { ProblemKind::Unsendable } else { ProblemKind::Obstructed };
        let reason = "a peer has changed this database, which is open here or was not closed; \
                      close it, or open and close it with SQLite";
        is_in_use.then(|| Problem::new(kind, reason))
    }

    /// Whether `body` only adds whole lines to what the service has, so that it is of use though its
    /// writer is not done. Of a large file, only the size and the last byte are at hand.
    pub fn is_growing_log(&mut self, path: &RelPath, body: &Body) -> bool {
        let row = self.paths.row(path);
        let stored = row.remote.version().filter(|_| row.base.is_some()).map_or(0, |it| it.size);
        let grows = match body {
            Body::File { len, .. } => *len >= stored && self.disk.last_byte(body) == Some(b'\n'),
            Body::Bytes(bytes) => {
                let is_base = |start: &[u8]| row.base.is_none_or(|it| it.hash == Hash::of(start));
                bytes.ends_with(b"\n")
                    && !bytes.contains(&0)
                    && bytes.get(..stored as usize).is_some_and(is_base)
            }
        };
        let remote_path = self.config.root.join(path.as_str());
        grows && !is_structured(path) && !(self.conventions.takes_commands)(&remote_path)
    }
}

/// The database that the file is a journal of, if it is one.
pub fn database_of(disk: &mut dyn Disk, path: &RelPath) -> Option<RelPath> {
    let name = ["-wal", "-shm", "-journal"].iter().find_map(|it| path.as_str().strip_suffix(it))?;
    RelPath::new(name).ok().filter(|it| disk.database(it.as_str()) != Database::None)
}
