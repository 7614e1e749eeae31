//! Standard output, which carries only results, and the escaping that keeps foreign text harmless.

use std::io::{self, Write};

use relayfile_syncer::request::{Outcome, Verdict};
use serde::Serialize;

use crate::exit::{Fault, Result};

/// Names and the service's sentences must not forge a line or steer a terminal.
pub fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() {
            escaped.extend(c.escape_default());
        } else {
            escaped.push(c);
        }
    }
    escaped
}

pub fn line(text: impl AsRef<str>) -> Result<()> {
    bytes((escape(text.as_ref()) + "\n").as_bytes())
}

pub fn json(value: &impl Serialize) -> Result<()> {
    let text = serde_json::to_string(value)
        .map_err(|error| Fault::failed(format!("cannot write JSON: {error}")))?;
    bytes((text + "\n").as_bytes())
}

/// A reader that hangs up, as `head` does, has had all it wanted.
pub fn bytes(bytes: &[u8]) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(bytes).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Fault::failed(format!("cannot write to standard output: {error}")))
        }
        _ => Ok(()),
    }
}

/// Logs the paths that an outcome names and then, since launchers quote the last lines, its failure.
pub fn log_trouble(outcome: &Outcome) {
    for note in outcome.warnings.iter().chain(&outcome.paths) {
        tracing::warn!("{}: {}", note.path, note.reason);
    }
    if outcome.verdict != Verdict::Done {
        tracing::error!("{}", outcome.message);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_escaped_and_other_text_is_not() {
        assert_eq!(escape("a\nb\x1b[2J\u{85} é \"日\""), "a\\nb\\u{1b}[2J\\u{85} é \"日\"");
    }
}
