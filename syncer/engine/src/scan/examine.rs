//! Bringing one row's local side up to date. A file is read only when its stamp has changed.

use std::{io, task::Poll};

use relayfile_state::{
    RelPath,
    row::{Content, Kind, Local, Stamp},
};

use super::{Scanning, Unread, is_synced};
use crate::{
    Passage,
    chores::Read,
    local::Node,
    paths::LocalChange,
    plan::same_bytes,
    policy::holds_private_key,
    problem::{Problem, ProblemKind},
    schedule::retries::fault_of_path,
};

/// No service holds a larger file, so there is no use in hashing it.
const MAX_HASHED_BYTES: u64 = 128 << 20;

impl Scanning<'_> {
    pub fn examine(&mut self, path: &RelPath) -> Poll<io::Result<(Node, LocalChange)>> {
        let found = self.identify(path);
        match &found {
            Poll::Pending => self.leave_unread(path, Unread::Waiting),
            Poll::Ready(Err(error)) if fault_of_path(error, Local::Opaque).is_none() => {
                self.leave_unread(path, Unread::Failed);
            }
            Poll::Ready(found) => {
                if matches!(found, Ok((_, Local::Absent))) {
                    self.look_elsewhere(path);
                    self.chores.forget(path.as_str());
                }
                self.scanner.unread.remove(path);
            }
        }
        match std::task::ready!(found) {
            Ok((node, local)) => Poll::Ready(Ok((node, self.record(path, node, local)))),
            Err(error) => {
                // A gap stays one while the disk is failing, so that it is still shown.
                if !(self.scanner.is_reading(path) && self.paths.row(path).is_only_remote()) {
                    self.scanner
                        .last_recorded
                        .entry(path.clone())
                        .or_insert(self.paths.row(path).local);
                    self.paths.saw_nothing(path, self.scanner.suspicion.is_some());
                }
                Poll::Ready(Err(error))
            }
        }
    }

    /// For a path that cannot be examined now, and will be when its step ends.
    /// A change of it counts as unread until then, so that flushes and deletes wait for it. The same
    /// file that `is_being_sent` need not: it is unsent already, and is no half of a rename.
    pub fn put_off(&mut self, path: &RelPath, is_being_sent: bool) {
        let sight = self.paths.sight(path);
        let row = self.paths.row(path);
        let inode = row.inode().filter(|_| row.local != Local::Absent);
        match sight.hinted.then(|| self.disk.stat(path.as_str())) {
            None => drop(self.scanner.unread.remove(path)),
            Some(Ok(Node::File(stamp) | Node::Symlink(stamp)))
                if is_being_sent && Some(stamp.inode) == inode && !sight.was_away =>
            {
                self.scanner.unread.remove(path);
            }
            Some(Ok(Node::Absent | Node::UnderFile | Node::Dir)) => {
                self.paths.saw_away(path);
                self.look_elsewhere(path);
                match is_being_sent {
                    true => drop(self.scanner.unread.remove(path)),
                    false => self.leave_unread(path, Unread::Queued),
                }
            }
            Some(_) => {
                if is_being_sent {
                    self.paths.saw_away(path);
                }
                self.leave_unread(path, Unread::Waiting);
            }
        }
    }

    fn leave_unread(&mut self, path: &RelPath, why: Unread) {
        let fresh = || (self.clock.tick(), why);
        self.scanner.unread.entry(path.clone()).or_insert_with(fresh).1 = why;
    }

    /// A file that has gone before it could be read may have another name, which is looked for on
    /// behalf of those who waited for it.
    fn look_elsewhere(&mut self, path: &RelPath) {
        if let Some((since, Unread::Waiting | Unread::Failed)) = self.scanner.unread.get(path) {
            self.scanner.queue.insert((*since, RelPath::root()));
        }
    }

    fn identify(&mut self, path: &RelPath) -> Poll<io::Result<(Node, Local)>> {
        let (node, known) = (self.disk.stat(path.as_str())?, self.paths.row(path).local);
        let too_large = MAX_HASHED_BYTES.max(self.config.max_upload_bytes);
        let is_finished = self.scanner.half_made.contains(path)
            && self.disk.has_writer(path.as_str()) != Some(true);
        let local = match node {
            _ if is_unchanged(known, node) && !is_finished => known,
            Node::Absent | Node::UnderFile | Node::Dir => Local::Absent,
            Node::File(stamp) if stamp.size > too_large => Local::Opaque,
            Node::Special => Local::Opaque,
            Node::File(stamp) | Node::Symlink(stamp) => std::task::ready!(self.read(path, stamp))?,
        };
        Poll::Ready(Ok((node, local)))
    }

    fn read(&mut self, path: &RelPath, stamp: Stamp) -> Poll<io::Result<Local>> {
        // Asking can fail another process's non-blocking open, so an ordinary save is spared it.
        let may_be_open = self.scanner.open_files.remove(path) || !self.paths.sight(path).closed;
        if may_be_open && self.disk.has_writer(path.as_str()) == Some(true) {
            self.scanner.open_files.insert(path.clone());
        }
        let [remote, base, _] = self.paths.row(path).trees();
        let is_stored = |read: &Read| {
            [remote, base].iter().any(|it| same_bytes(*it, Some(read.reading.content)))
        };
        Poll::Ready(
            match std::task::ready!(self.chores.read(self.disk, self.clock, path.as_str(), stamp)) {
                // A large log that never rests is sent as it was read, but is never taken to be in sync.
                Ok(read)
                    if read.outdated
                        && (is_stored(&read) || read.began < self.scanner.history_mark) =>
                {
                    self.chores.read_again(self.clock, path.as_str(), stamp);
                    return Poll::Pending;
                }
                Ok(Read { reading, .. }) => {
                    let (Content { hash, kind }, mode) = (reading.content, reading.mode);
                    if kind != Kind::Symlink {
                        let agreed = base.map(|it| it.hash);
                        self.ledger.witness(path, Passage::Mode { hash, mode, agreed });
                    }
                    match self.scanner.open_files.contains(path)
                        && !self.is_growing_log(path, &reading.body)
                    {
                        true => self.scanner.half_made.insert(path.clone()),
                        false => self.scanner.half_made.remove(path),
                    };
                    match holds_private_key(&reading.body) {
                        true => self.scanner.keys.insert(path.clone(), reading.stamp),
                        false => self.scanner.keys.remove(path),
                    };
                    Ok(Local::File { content: reading.content, stamp: reading.stamp })
                }
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Local::Absent),
                Err(error) => Err(error),
            },
        )
    }

    fn record(&mut self, path: &RelPath, node: Node, local: Local) -> LocalChange {
        let found = match (node, local) {
            (Node::File(found) | Node::Symlink(found), Local::File { stamp, .. }) => {
                stamp.or(Some(found))
            }
            _ => None,
        };
        let (watching, row) = (self.scanner.has_scanned(), self.paths.row(path));
        let was = self.scanner.last_recorded.remove(path).unwrap_or(row.local);
        if let Some(seen) = Passage::seen(was, local)
            && (is_synced(row) || self.scanner.verdict(path, row).reason().is_none())
        {
            self.ledger.witness(path, seen);
        }
        let change = self.paths.saw_local(path, (local, found), self.scanner.suspicion, watching);
        if local.content().is_none() {
            self.scanner.open_files.remove(path);
            self.scanner.keys.remove(path);
            self.scanner.half_made.remove(path);
        }
        if change.edited {
            let size = if let Node::File(stamp) = node { stamp.size } else { 0 };
            self.agenda.retries_mut().forgive_bytes(path, size);
        }
        // The watcher may have missed it. To the first scan, every file can be new.
        if change.edited && watching {
            self.outlet.changed(path);
        }
        if change.left {
            self.agenda.clear_way(path);
        }
        let row = self.paths.row(path);
        if change.arrived && row.base.is_none() && (row.intent.is_none() || row.sending().is_some())
        {
            self.set_users_dir(&path.parent(), true);
        }
        change
    }

    /// A crash can leave the history ahead of the index. If the disk has since gone back to what the index
    /// has, no look would find a change, and the history would never hear of it.
    pub fn catch_up_with_history(&mut self) {
        for (path, shown) in self.ledger.last_shown() {
            self.compare_with_history(&path, shown);
        }
    }

    /// The history says that the disk has `shown` at the path, so the next look is compared with that.
    pub fn compare_with_history(&mut self, path: &RelPath, shown: Option<Content>) {
        let row = self.paths.row(path);
        let known = if row.is_only_remote() { &row.trees()[..] } else { &[row.local.content()] };
        if !known.contains(&shown) {
            let shown = shown.map_or(Local::Absent, |content| Local::File { content, stamp: None });
            self.scanner.last_recorded.insert(path.clone(), shown);
            self.paths.hint(path, None);
        }
    }

    /// Examines those of them that the first scan has passed over, now that it has read the rules.
    pub(super) fn end_catching_up(&mut self) {
        let mut unheard = std::mem::take(&mut self.scanner.last_recorded);
        unheard.retain(|path, _| !self.scanner.passes_over(path, self.paths.row(path)));
        self.agenda.push_all(unheard.keys().cloned());
        self.scanner.last_recorded = unheard;
    }

    /// A store to a shared map that was closed before this process began may have left no trace. So
    /// where the disk hides such stores, the next scan reads once what this process has not placed.
    pub fn doubt_old_stamps(&mut self) {
        if self.disk.mark_shared_maps()
            && !std::mem::replace(&mut self.scanner.has_doubted_stamps, true)
        {
            let mut stamped = self.paths.select(|row| row.local.content().is_some());
            stamped.retain(|path| !self.paths.sight(path).placed);
            stamped.iter().for_each(|path| self.paths.forget_stamp(path));
        }
    }

    /// Has each file that had a writer read again when it is next examined, in this run or a later one.
    pub fn forget_stamps_of_open_files(&mut self) {
        self.scanner.open_files.iter().for_each(|path| self.paths.forget_stamp(path));
    }
}

pub fn too_large(size: u64, limit: u64) -> Problem {
    let reason = format!(
        "its {size} bytes are over the limit of {limit}; ignore it, or raise RELAYFILE_MAX_WRITEBACK_BYTES"
    );
    Problem::new(ProblemKind::Unsendable, reason)
}

pub fn is_unchanged(known: Local, node: Node) -> bool {
    match (known, node) {
        (Local::File { stamp, .. }, Node::File(found) | Node::Symlink(found)) => {
            stamp == Some(found)
        }
        _ => false,
    }
}
