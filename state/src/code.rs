//! Why something failed, in one word that a program can match. A code never changes its meaning.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    Unauthorized,
    Forbidden,
    Offline,
    Rejected,
    Conflict,
    Unpublished,
    Held,
    Unsendable,
    Undelivered,
    Differs,
    Disk,
    NotReady,
    NoMirror,
    Owned,
    Unresponsive,
    Interrupted,
    Settings,
    CannotRun,
    Usage,
    Unfinished,
    /// Also stands for a later version's code.
    #[serde(other)]
    Failed,
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
