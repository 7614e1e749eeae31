//! What holds for a whole run: the kind of service and sandbox, and a safeguard that is missing.

use serde::{Deserialize, Serialize};

use crate::{paths::COPIES, trace::Step};

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Given {
    NoExport,
    NoBulkRead,
    /// Listings and events carry no hashes.
    Hashless,
    /// The socket's events carry no content.
    BareEvents,
    /// The service can hold symlinks.
    Symlinks,
    /// Tokens are for `/w` alone, which closes the feed to them.
    Scoped,
    NoWatcher,
    NoSocket,
    /// The disk gives no stamp for a file that it has just placed, as where times are coarse.
    CoarseTimes,
    /// It can see a writer, but never rule one out, as on a container's volume.
    UnsureOfWriters,
    /// It sees no writer either, as where that is in another container.
    HiddenWriters,
    /// It replaces a file by two renames, as on NFS, and a user can save between them.
    NoExchange,
    /// It gives a freed inode's number to the next new file, as ext4 does.
    ReusedInodes,
    /// Files of any size, or of three lines or more, are read, placed and merged off the engine's thread.
    AllChores,
    SomeChores,
    /// A listed file whose bytes are in the store is taken from there.
    Recalls,
    /// At the end every file is removed, and the engines must forget them all.
    Emptied,
    /// Mounts list the whole tree every few seconds.
    Audits,
    /// Deletes that are still held at the end are undone, and not confirmed.
    Restoring,
    /// Mount 0 is under review until the faults stop.
    Review,
    NoForks,
    /// All mounts but one share a branch until the faults stop.
    Branch,
    /// Mounts keep a history, and may be restored.
    History,
    /// Mounts take no file for the new name of another, or take files for each other at random.
    NoPairing,
    FalsePairing,
}

/// Something outside the engine that its promises rest on. Each can be removed, to show that the
/// judge notices.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Safeguard {
    /// The service refuses a write, or a delete, of a revision that has been replaced.
    WritePreconditions,
    DeletePreconditions,
    /// It applies a write once, however often its key comes.
    Identities,
    /// It tells an event from another with the same id.
    Timestamps,
    /// A page of the feed says whether more follow.
    Paging,
    /// The disk says when a file is open for writing.
    Leases,
    /// It keeps the file that an exchange displaces.
    Exchange,
    /// It refuses to create a file over another.
    NoReplace,
    /// The ledger keeps notes between commits.
    Journal,
    /// It flushes files before it commits their rows.
    FlushFirst,
    /// It notices that the directory was wiped.
    Lineage,
    /// It keeps the marks of the files that may be evicted.
    Marks,
    /// These three are for runs with a branch. A fork refuses a write of a revision that has been replaced.
    ForkPreconditions,
    /// A read of a branch's record shows that its renewal has begun.
    Fence,
    /// A listing of a fork says that it is gone.
    LostForks,
}

impl Safeguard {
    /// Each with the seed at which the search for a run that needs it begins, which only saves time.
    pub const ALL: [(Self, u64); 12] = [
        (Self::WritePreconditions, 5),
        (Self::DeletePreconditions, 53),
        (Self::Identities, 349),
        (Self::Timestamps, 100),
        (Self::Paging, 575),
        (Self::Leases, 274),
        (Self::Exchange, 0),
        (Self::NoReplace, 47),
        (Self::Journal, 85),
        (Self::FlushFirst, 121),
        (Self::Lineage, 24),
        (Self::Marks, 119),
    ];
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Setup {
    given: u32,
    without: Option<Safeguard>,
}

impl Setup {
    pub fn of(steps: &[Step]) -> Self {
        steps.iter().fold(Self::default(), |setup, step| match step {
            Step::Given(given) => Self { given: setup.given | 1 << *given as u32, ..setup },
            Step::Without(safeguard) => Self { without: Some(*safeguard), ..setup },
            _ => setup,
        })
    }

    pub fn is(self, given: Given) -> bool {
        self.given & 1 << given as u32 != 0
    }

    pub fn less(self, given: Given) -> Self {
        Self { given: self.given & !(1 << given as u32), ..self }
    }

    pub fn keeps(self, safeguard: Safeguard) -> bool {
        self.without != Some(safeguard)
    }

    /// The service's name for a path in the mirrors.
    pub fn remote(self, path: &str) -> String {
        format!("{}/{path}", self.root())
    }

    pub fn local(self, remote: &str) -> &str {
        remote[self.root().len()..].trim_start_matches('/')
    }

    /// The path that a conflict copy, `<remote path>.<revision>.local`, is of.
    pub fn origin_of(self, copy: &str) -> Option<&str> {
        Some(self.local(copy.strip_prefix(COPIES)?.rsplitn(3, '.').nth(2)?))
    }

    /// With no final slash.
    pub fn root(self) -> &'static str {
        if self.is(Given::Scoped) { "/w" } else { "" }
    }
}
