//! How the process ends. Launchers branch on its statuses and codes, so they are part of the interface.

use std::{fmt, process::ExitCode};

use relayfile_state::Code;
use relayfile_syncer::request::{Outcome, Verdict};
use serde::{Deserialize, Serialize};

/// In rising order of gravity, so that `max` sums up several mirrors.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Exit {
    #[default]
    Done,
    /// Running again may finish it.
    Unfinished,
    Failed,
    Denied,
    Usage,
    /// The status of the command that `run` ran, whose work is stored.
    Command(u8),
}

impl From<Verdict> for Exit {
    fn from(verdict: Verdict) -> Self {
        match verdict {
            Verdict::Done => Self::Done,
            Verdict::Unfinished => Self::Unfinished,
            Verdict::Failed => Self::Failed,
            Verdict::Denied => Self::Denied,
        }
    }
}

impl From<Exit> for ExitCode {
    fn from(exit: Exit) -> Self {
        exit.code().into()
    }
}

impl Exit {
    pub fn code(self) -> u8 {
        match self {
            Exit::Done => 0,
            Exit::Failed => 1,
            Exit::Usage => 2,
            // EX_TEMPFAIL and EX_NOPERM of sysexits.h.
            Exit::Unfinished => 75,
            Exit::Denied => 77,
            Exit::Command(status) => status,
        }
    }
}

/// Why the process cannot go on.
#[derive(Debug, Clone, PartialEq, thiserror::Error, Serialize, Deserialize)]
#[error("{message}")]
pub struct Fault {
    pub exit: Exit,
    pub code: Code,
    /// One line: the cause and the remedy.
    pub message: String,
}

pub type Result<T, E = Fault> = std::result::Result<T, E>;

impl Fault {
    pub fn failed(message: impl fmt::Display) -> Self {
        Self { exit: Exit::Failed, code: Code::Failed, message: message.to_string() }
    }

    pub fn unfinished(message: impl fmt::Display) -> Self {
        Self { exit: Exit::Unfinished, code: Code::Unfinished, message: message.to_string() }
    }

    pub fn usage(message: impl fmt::Display) -> Self {
        Self { exit: Exit::Usage, code: Code::Usage, message: message.to_string() }
    }

    pub fn interrupted(message: &str) -> Self {
        Self::unfinished(message).because(Code::Interrupted)
    }

    /// A setting is missing or unusable.
    pub fn setting(message: impl fmt::Display) -> Self {
        Self::failed(message).because(Code::Settings)
    }

    /// For an outcome that is no success.
    pub fn of(Outcome { verdict, code, message, .. }: Outcome) -> Self {
        Self { exit: verdict.into(), code: code.unwrap_or(Code::Failed), message }
    }

    pub fn because(self, code: Code) -> Self {
        Self { code, ..self }
    }

    /// Logs the message, and gives the status that goes with it.
    pub fn report(self) -> Exit {
        tracing::error!(code = %self.code, "{}", self.message);
        self.exit
    }
}

impl From<Fault> for Outcome {
    fn from(fault: Fault) -> Self {
        let verdict = match fault.exit {
            Exit::Unfinished => Verdict::Unfinished,
            Exit::Denied => Verdict::Denied,
            Exit::Done | Exit::Failed | Exit::Usage | Exit::Command(_) => Verdict::Failed,
        };
        Self::new(verdict, fault.message).because(fault.code)
    }
}
