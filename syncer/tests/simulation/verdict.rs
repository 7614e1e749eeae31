//! What a run can show: a broken promise, and the rare branches that it reached.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Property {
    /// A saved line that no user has removed is nowhere, or ends where no user put it.
    Lost,
    /// It ends only in a copy that expires, and that dies with the sandbox.
    Expiring,
    /// A mount emptied itself without a word, after a reset had emptied the service.
    Unnoticed,
    /// A file has a line twice.
    Doubled,
    AppliedTwice,
    /// A mount changed the service where its user had changed nothing, or had given up.
    Unprompted,
    /// A renamed file's old name was deleted while it had no other on the service.
    Nameless,
    FalseReady,
    FalseFlush,
    /// A goal failed for good, with nothing in its way.
    FalseFailure,
    /// The FUSE face hid a file.
    Hidden,
    NeedlessHold,
    NeedlessConflict,
    /// A mount undid what its user had done, with no peer's change to call for that.
    Undone,
    DirectoryRemoved,
    /// A run that was asked only for paths sent something.
    FetchSent,
    /// A mount under review sent something that was not being published.
    Unreviewed,
    /// A publication left part of its work out, or landed though it said that it had not.
    FalsePublish,
    /// A restore gave other bytes than the moment had, or named a path that it could have restored.
    FalseRestore,
    /// With the faults over, a mount stayed different from the service, or left a caller waiting.
    Stuck,
    /// A mount kept working while no time passed.
    Spinning,
    /// The engine's own audit failed, or it panicked.
    Unsound,
    /// An engine still had entries, long after every file had gone.
    Leaked,
    /// A trace did not reach a branch that it expects.
    Unmet,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Fault {
    pub property: Property,
    pub detail: String,
}

pub type Verdict = Result<(), Fault>;

impl Property {
    /// Whether breaking it costs a user trouble, and no work.
    pub fn is_convenience(self) -> bool {
        use Property::*;
        matches!(
            self,
            Unnoticed
                | Unprompted
                | Nameless
                | NeedlessHold
                | NeedlessConflict
                | Undone
                | DirectoryRemoved
        )
    }

    pub fn broken(self, detail: impl Into<String>) -> Verdict {
        Err(Fault { property: self, detail: detail.into() })
    }
}

macro_rules! branches {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// Something rare that can be seen from outside the engine.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        #[serde(rename_all = "kebab-case")]
        pub enum Branch {
            $($(#[$doc])* $name,)*
        }

        impl Branch {
            pub const ALL: &[Self] = &[$(Self::$name,)*];
        }
    };
}

branches! {
    Merge,
    ConflictCopy,
    ConflictSettled,
    /// A version was pinned, since nothing showed why it was replaced.
    QuietCopy,
    HeldLocal,
    HeldRemote,
    /// A ready mount that follows the feed listed the tree again after a reset.
    ResetNoticed,
    FlushedAfterReset,
    ReplyOutlivedReset,
    CursorExpired,
    RepeatedKey,
    /// A write was applied after its caller had given up.
    LateLanding,
    /// A line that was saved as its file was being replaced reached the service.
    CarriedAppend,
    Denied,
    TooLarge,
    BlankListing,
    /// A run ended with a file on one side where the other has a directory.
    Obstructed,
    KeptIgnored,
    ChoreDone,
    DiedMidway,
    DiskError,
    TornFile,
    CloneWrote,
    GapFetched,
    GapUnlinked,
    GapMoved,
    RenameCancelled,
    PathsFetched,
    /// From here on, only in runs with agents.
    Published,
    PublishedSingly,
    /// A peer wrote one of a fork's paths before its commit.
    ForkOvertaken,
    /// A commit landed, and its caller died or never heard.
    CommitUnheard,
    Restored,
    /// A restore named a path whose version was never sent.
    NamedUnrestorable,
    DroppedUnsent,
    /// From here on, only in runs with partial mounts.
    Evicted,
    /// A process died between moving an evicted file aside and its next commit.
    DiedEvicting,
    Walked,
    /// From here on, only in runs with a branch.
    Loaded,
    Renewed,
    /// The old fork took a line after its renewal had begun.
    WroteAmidRenewal,
    ForkLost,
}
