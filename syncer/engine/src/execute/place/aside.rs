//! One file that was moved aside to make room for another version, and what becomes of it.
//!
//! One that has the bytes that were planned for goes to the store, and `custody` then unlinks it; any other
//! becomes a conflict copy. Its name says which bytes those are, so a crash loses nothing:
//! `<path>.<old bytes>.<new bytes>.<random>`, the first three as hashes. The last part begins with `q` if
//! they are to be pinned. A short path is spelt as `=` and base64, since its row may go while the file has a writer.

use std::{
    io,
    task::Poll,
    time::{Duration, Instant},
};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use relayfile_state::{
    Hash, RelPath,
    row::{Revision, Stamp},
};

use super::Copy;
use crate::{
    chores::Read,
    clock::Tick,
    custody::{self, Backup, Hashed, Kept, Store, Unlinked, Waiver},
    local::{Disk, Node, TEMPORARY_DIR},
};

/// For an open that had found the old file just before it moved.
pub const GRACE: Duration = Duration::from_millis(200);
/// With such a path, a label still fits the 143 bytes that an encrypted file system allows.
const LONGEST_SPELT_PATH: usize = 49;

/// What becomes of a displaced file that has the bytes that were planned for.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Keep {
    /// The service has had them, and an event has shown it moving on. The history keeps them if it has room.
    Spare,
    /// They are spare once events have shown what replies had by this tick. If that never happens, they
    /// are pinned.
    Until(Tick),
    /// Nothing shows whether a peer has replaced them or the service has lost them.
    Pinned,
    /// They may no longer be read.
    Denied,
    As(Copy),
}

impl Keep {
    pub fn pin(&mut self) {
        if matches!(self, Self::Until(_)) {
            *self = Self::Pinned;
        }
    }
}

/// What a displaced file's name says, in short hashes.
pub struct Label<'a> {
    pub path: &'a str,
    old: &'a str,
    /// The file has these if a crash came before the exchange.
    new: &'a str,
    pub pinned: bool,
}

impl<'a> Label<'a> {
    pub fn of(file: &'a str) -> Option<Self> {
        let name = file.rsplit_once('/').map_or(file, |(_, name)| name);
        let [path, old, new, random] = name.split('.').collect::<Vec<_>>()[..] else { return None };
        Some(Self { path, old, new, pinned: random.starts_with('q') })
    }

    /// The file's own path, if that was short enough to be spelt out.
    pub fn origin(&self) -> Option<RelPath> {
        let text =
            String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(self.path.strip_prefix('=')?).ok()?)
                .ok()?;
        RelPath::new(&text).ok().filter(|path| !path.is_root())
    }
}

/// A place aside for the file at `path`, where the engine finds it after a restore or a crash. If it still
/// has the `expected` bytes once no program has it open, it is pinned and unlinked. Else it is a conflict copy.
pub fn name_to_keep(path: &RelPath, expected: Option<Hash>) -> String {
    label(path, [expected, None], true, fastrand::u32(..))
}

/// The place aside for a file that has the `old` bytes, and gives way to the `new`.
pub fn name_aside(
    path: &RelPath,
    (old, new): (Hash, Option<Hash>),
    keep: Keep,
    random: u32,
) -> String {
    let old = Some(old).filter(|_| !matches!(keep, Keep::As(_)));
    label(path, [old, new], matches!(keep, Keep::Until(_) | Keep::Pinned), random)
}

fn label(path: &RelPath, [old, new]: [Option<Hash>; 2], pinned: bool, random: u32) -> String {
    let path = match path.as_str() {
        long if long.len() > LONGEST_SPELT_PATH => Hash::of(long).short(),
        short => format!("={}", BASE64_URL_SAFE_NO_PAD.encode(short)),
    };
    let [old, new] = [old, new].map(|hash| hash.map(|hash| hash.short()).unwrap_or_default());
    format!("{TEMPORARY_DIR}/{path}.{old}.{new}.{}{random:x}", if pinned { "q" } else { "" })
}

#[derive(Debug)]
pub struct SetAside {
    pub path: RelPath,
    /// The bytes that it was planned to have. Not known for one that an earlier run left behind.
    pub planned: Option<Hash>,
    pub keep: Keep,
    pub revision: Revision,
    pub since: Instant,
    /// It may hold unsent bytes that are nowhere else.
    pub stuck: bool,
    /// As it was when its bytes were last given to the store, and how they were to be kept then.
    deposited: Option<(Hashed, Keep)>,
}

#[derive(Clone, Copy)]
pub struct Moment {
    pub now: Instant,
    /// The process is ending, so there is no more waiting.
    pub is_last: bool,
    /// Whether a reset could still show the file's bytes to be the only ones.
    pub awaits_event: bool,
}

pub enum Fate {
    Stays,
    Gone(Option<Waiver>),
    /// It has other bytes than planned, from a program that has closed it since.
    JustEdited,
    Copy(Copy),
}

impl SetAside {
    pub fn new(
        path: RelPath,
        planned: Option<Hash>,
        keep: Keep,
        revision: Revision,
        since: Instant,
    ) -> Self {
        Self { path, planned, keep, revision, since, stuck: true, deposited: None }
    }

    pub fn keeping(self, keep: Keep) -> Self {
        Self { keep, ..self }
    }

    /// Looks at `file`, and has it unlinked if its time has come.
    pub fn inspect(
        &mut self,
        file: &str,
        Moment { now, is_last, awaits_event }: Moment,
        disk: &mut dyn Disk,
        store: &mut dyn Store,
        read: impl FnOnce(&mut dyn Disk, Stamp) -> Poll<io::Result<Read>>,
    ) -> io::Result<Fate> {
        self.stuck = true;
        if is_last && awaits_event {
            self.keep.pin();
        }
        let has_writer = disk.has_writer(file);
        let expected = match disk.stat(file)? {
            Node::Absent | Node::UnderFile => return Ok(Fate::Gone(None)),
            node @ (Node::File(stamp) | Node::Symlink(stamp)) => {
                match self.still_deposited(node, store) {
                    None => match read(disk, stamp) {
                        Poll::Ready(read) => self.deposit(file, read, store)?,
                        Poll::Pending => return Ok(Fate::Stays),
                    },
                    hashed => hashed,
                }
            }
            Node::Dir | Node::Special => None,
        };
        let waited = now - self.since;
        let in_grace = !is_last && waited < GRACE;
        Ok(match (expected, self.keep) {
            (Some(_), keep) if in_grace || (awaits_event && matches!(keep, Keep::Until(_))) => {
                Fate::Stays
            }
            (Some(hashed), _) => self.unlink(file, hashed, disk, store)?,
            (None, Keep::As(copy)) => Fate::Copy(copy),
            // A writer that opened the file just as it moved is given the grace period to close it.
            _ if has_writer == Some(true) && in_grace && self.planned.is_some() => Fate::Stays,
            _ if has_writer == Some(false) && waited < 2 * GRACE => Fate::JustEdited,
            _ => Fate::Copy(Copy::Conflict),
        })
    }

    fn still_deposited(&mut self, node: Node, store: &mut dyn Store) -> Option<Hashed> {
        let (hashed, keep) =
            self.deposited.filter(|(it, keep)| it.is_current(node) && *keep == self.keep)?;
        self.stuck = keep != Keep::Denied && store.kept(hashed.content().hash) == Kept::Missing;
        (!self.stuck).then_some(hashed)
    }

    /// Gives the file's bytes to the store if they are those of its label, and need no conflict copy.
    fn deposit(
        &mut self,
        file: &str,
        read: io::Result<Read>,
        store: &mut dyn Store,
    ) -> io::Result<Option<Hashed>> {
        let reading = match read {
            Ok(read) if !read.outdated => read.reading,
            Err(error) if error.kind() != io::ErrorKind::PermissionDenied => return Err(error),
            // What is being written, or may not be read, is not as expected.
            _ => return Ok(None),
        };
        let found = reading.content.hash.short();
        match Label::of(file) {
            Some(label) if label.old == found && !matches!(self.keep, Keep::As(_)) => {}
            Some(label) if label.old != found && label.new == found => self.keep = Keep::Spare,
            _ => return Ok(None),
        }
        self.stuck = false;
        if self.keep != Keep::Denied {
            store.keep(&self.path, &reading, self.keep == Keep::Pinned)?;
        }
        self.deposited = Some((Hashed::of(&reading), self.keep));
        Ok(Some(Hashed::of(&reading)))
    }

    fn unlink(
        &mut self,
        file: &str,
        hashed: Hashed,
        disk: &mut dyn Disk,
        store: &mut dyn Store,
    ) -> io::Result<Fate> {
        let backup = match self.keep {
            Keep::Denied => Backup::Waived(Waiver::Denied),
            _ => Backup::Store(store),
        };
        let outcome = custody::unlink(disk, file, hashed, backup)?;
        self.stuck = outcome == Unlinked::Changed;
        Ok(match outcome {
            Unlinked::Gone => Fate::Gone(None),
            Unlinked::Waived(waiver) => Fate::Gone(Some(waiver)),
            Unlinked::InUse | Unlinked::Changed | Unlinked::NotKept => Fate::Stays,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_is_short_enough_for_any_file_system_and_spells_a_path_that_fits() {
        for length in 1..200 {
            let path = RelPath::new(&"a.".repeat(100)[..length]).unwrap();
            let file = label(&path, [Some(Hash::of("old")), Some(Hash::of("new"))], true, u32::MAX);
            assert!(file.len() - TEMPORARY_DIR.len() - 1 <= 143, "{file}");
            let origin = Label::of(&file).unwrap().origin();
            assert_eq!(origin, (length <= LONGEST_SPELT_PATH).then_some(path));
        }
    }
}
