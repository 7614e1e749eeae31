//! Standard output, which carries only results, and the escaping that keeps foreign text harmless.

use std::{
    collections::BTreeMap,
    io::{self, IsTerminal, Write},
    sync::atomic::{AtomicBool, Ordering},
};

use parking_lot::Mutex;
use relayfile_state::report::{LIST_CAP, PathNote};
use relayfile_syncer::request::{Outcome, Verdict};
use serde::Serialize;

use crate::exit::{Exit, Fault, Result};

/// Of the paths that share a reason.
const PATHS_NAMED: usize = 5;

static HUNG_UP: AtomicBool = AtomicBool::new(false);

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
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
            HUNG_UP.store(true, Ordering::Relaxed);
            Ok(())
        }
        written => written
            .map_err(|error| Fault::failed(format!("cannot write to standard output: {error}"))),
    }
}

pub fn has_hung_up() -> bool {
    HUNG_UP.load(Ordering::Relaxed)
}

/// Exact, unless it would reach a terminal.
pub fn patch(text: &str) -> Result<()> {
    if io::stdout().is_terminal() {
        return text.lines().try_for_each(|it| line(it.replace('\t', "    ")));
    }
    bytes(text.as_bytes())
}

/// As JSON spells it.
pub fn name(variant: impl Serialize) -> String {
    serde_json::json!(variant).as_str().unwrap_or_default().to_owned()
}

/// Is not logged twice running. `run` hands it to its daemon, whose drain meets what the flush has met.
pub static LAST_TROUBLE: Mutex<Option<Outcome>> = Mutex::new(None);

/// Logs the paths that an outcome names and then, since launchers quote the last lines, its failure.
pub fn log_trouble(outcome: &Outcome) {
    let verdict = outcome.verdict.min(Verdict::Unfinished);
    let told = Outcome { verdict, code: None, ..outcome.clone() };
    if LAST_TROUBLE.lock().replace(told.clone()) == Some(told) {
        return;
    }
    for line in summarise(outcome.warnings.iter().chain(&outcome.paths)) {
        tracing::warn!("{line}");
    }
    if outcome.verdict != Verdict::Done {
        Fault::of(outcome.clone()).report();
    }
}

/// Logs it. Under `--json` it is also the last result, in the shape of any other failure.
pub fn fault(fault: Fault, is_json: bool) -> Exit {
    if is_json && let Err(unwritten) = json(&Outcome::from(fault.clone())) {
        unwritten.report();
    }
    fault.report()
}

/// The first few, and how many more there are.
pub fn some_of(paths: &[&str]) -> String {
    let at_least = if paths.len() >= LIST_CAP { "at least " } else { "" };
    match paths.split_at_checked(PATHS_NAMED) {
        Some((named, more @ [_, ..])) => {
            format!("{} and {at_least}{} more", named.join(", "), more.len())
        }
        _ => paths.join(", "),
    }
}

/// A line for each note, but only one for many that share a reason.
fn summarise<'a>(notes: impl Iterator<Item = &'a PathNote>) -> Vec<String> {
    let mut by_reason = BTreeMap::<_, Vec<_>>::new();
    notes.for_each(|note| by_reason.entry(&note.reason).or_default().push(&*note.path));
    let mut lines = Vec::new();
    for (reason, paths) in by_reason {
        if paths.len() <= PATHS_NAMED {
            lines.extend(paths.iter().map(|path| format!("{path}: {reason}")));
            continue;
        }
        lines.push(format!("{}: {reason}", some_of(&paths)));
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_paths_with_one_reason_take_one_line() {
        let note = |path: String, reason: &str| PathNote::new(path, reason);
        let alike = (0..8).map(|n| note(n.to_string(), "not sent"));
        let notes: Vec<_> = alike.chain([note("big".into(), "too large")]).collect();
        assert_eq!(
            summarise(notes.iter()),
            ["0, 1, 2, 3, 4 and 3 more: not sent", "big: too large"]
        );
    }

    #[test]
    fn control_characters_are_escaped_and_other_text_is_not() {
        assert_eq!(escape("a\nb\x1b[2J\u{85} é \"日\""), "a\\nb\\u{1b}[2J\\u{85} é \"日\"");
    }
}
