//! Why a path is left as it is.

use relayfile_state::Code;

use crate::policy::Reason;

#[derive(Debug, Clone, PartialEq)]
pub struct Problem {
    pub kind: ProblemKind,
    pub reason: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ProblemKind {
    /// By design or by its kind, and so no more than a warning.
    StaysLocal,
    /// Something on disk stands in its way.
    Obstructed,
    /// The service will not give it, or no directory could hold it.
    Unplaceable,
    /// This directory will not take it, and so is no whole mirror.
    DiskRefused,
    ReadDenied,
    WriteDenied,
    /// A local file that cannot be read, or that the service will not take.
    Unsendable,
    HeldLocal,
    HeldRemote,
    /// One of several records that were deleted here at once. The mirror is ready without it.
    HeldRecord,
    /// A file that a takeover found beside too many missing ones.
    HeldUpload,
    /// Nothing is wrong with it, but the mirror is under review.
    Unpublished,
    /// A peer has changed it, and the mirror is on a branch.
    Deferred,
}

impl Problem {
    pub fn new(kind: ProblemKind, reason: impl Into<String>) -> Self {
        Self { kind, reason: reason.into() }
    }

    /// For a file that the policy keeps local.
    pub fn of(reason: &Reason) -> Self {
        let fails = reason.fails_flush();
        let kind = if fails { ProblemKind::Unsendable } else { ProblemKind::StaysLocal };
        Self::new(kind, reason.to_string())
    }

    /// Nothing, for what is no failure.
    pub fn code(&self) -> Option<Code> {
        use ProblemKind::*;
        Some(match self.kind {
            StaysLocal | Deferred => return None,
            Obstructed | DiskRefused => Code::Disk,
            Unplaceable => Code::Rejected,
            ReadDenied | WriteDenied => Code::Forbidden,
            Unsendable => Code::Unsendable,
            HeldLocal | HeldRemote | HeldRecord | HeldUpload => Code::Held,
            Unpublished => Code::Unpublished,
        })
    }

    pub fn is_held(&self) -> bool {
        matches!(
            self.kind,
            ProblemKind::HeldLocal | ProblemKind::HeldRemote | ProblemKind::HeldRecord
        )
    }

    pub fn is_denial(&self) -> bool {
        matches!(self.kind, ProblemKind::ReadDenied | ProblemKind::WriteDenied)
    }
}
