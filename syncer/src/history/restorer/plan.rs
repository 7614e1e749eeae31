//! What each path must become. It is a function of the rows and the record.

use std::collections::{BTreeMap, HashMap};

use jiff::Timestamp;
use relayfile_state::{
    RelPath,
    changes::Entry,
    report::PathNote,
    row::{Content, Local, Remote, Row},
};

use super::{Past, Restoration};
use crate::engine::plan::same_bytes;

/// Nothing, or this content, with these permission bits if they are known.
pub type Target = Option<(Content, Option<u16>)>;
type Targets = BTreeMap<RelPath, Target>;

/// The paths that must change, and those that nothing can be done for.
pub fn plan(request: &Restoration, past: &Past) -> (Targets, Vec<PathNote>) {
    let Restoration { paths: tops, to, .. } = request;
    let rows = || past.rows.iter().filter(|(path, _)| request.covers(path));
    let mut targets = match *to {
        Some(time) => as_at(time, past.entries.iter().filter(|entry| request.covers(&entry.path))),
        None => rows().map(|(path, row)| (path.clone(), as_stored(row))).collect(),
    };
    let mut notes = Vec::new();
    let mut note = |path: &RelPath, reason: &str| {
        notes.push(PathNote { path: path.to_string(), reason: reason.into() });
    };
    for top in tops.iter().filter(|top| !top.is_root()) {
        let recorded = past.entries.iter().map(|entry| &entry.path);
        if !past.rows.keys().chain(recorded).any(|path| path.starts_with(top)) {
            note(top, "neither the service nor the history has had it in that time");
        }
    }
    targets.retain(|path, target| {
        let (row, wanted) = (past.rows.get(path), target.map(|(content, _)| content));
        match row {
            Some(row) if row.local == Local::Opaque => {
                note(path, "it cannot be read, is too large, or is no file; move it away first");
                false
            }
            Some(row) if row.is_only_remote() && to.is_none() => false,
            // Other bytes would be a rival of the version that is yet to be fetched, and no edit of it.
            Some(row) if row.is_only_remote() && !same_bytes(row.remote.content(), wanted) => {
                note(
                    path,
                    "its present version is not on the disk; fetch it with `ready PATH` first",
                );
                false
            }
            _ => !same_bytes(row.and_then(|row| row.local.content()), wanted),
        }
    });
    (targets, notes)
}

fn as_stored(row: &Row) -> Target {
    let stored = row.remote.content().or(row.base).filter(|_| row.remote != Remote::Absent);
    stored.map(|content| (content, None))
}

/// A path had what its first change after `time` replaced. But a run that follows a crash takes that
/// from an index which may lag behind the record, so the entry before `time` is believed first.
fn as_at<'a>(time: Timestamp, entries: impl Iterator<Item = &'a Entry>) -> Targets {
    let (mut targets, mut earlier) = (Targets::new(), HashMap::<_, &Entry>::new());
    for entry in entries {
        match entry.made {
            Some(made) if made <= time => drop(earlier.insert(&entry.path, entry)),
            Some(_) if !targets.contains_key(&entry.path) => {
                // What sync placed, it had just looked at; and a file that it fetched again was never gone.
                let is_seen = entry.change.is_none() && entry.before != entry.after;
                let last = earlier.get(&entry.path).filter(|_| is_seen);
                let content = last.map_or(entry.before, |last| last.after);
                let mode = entry.mode.filter(|_| content == entry.before);
                targets.insert(entry.path.clone(), content.map(|content| (content, mode)));
            }
            _ => {}
        }
    }
    for (path, content) in earlier.into_iter().filter_map(|(path, it)| Some((path, it.after?))) {
        targets.entry(path.clone()).or_insert(Some((content, None)));
    }
    targets
}
