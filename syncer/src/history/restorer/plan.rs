//! What each path must become. It is a function of the rows and the record.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use relayfile_state::{
    RelPath,
    changes::{Entry, Origin, Verb},
    report::PathNote,
    row::{Content, Kind, Local, Remote, Row},
    store::Version,
};

use super::{Marked, Past, Point, Restoration, note};
use crate::engine::plan::same_bytes;

const NOT_HERE_YET: &str = "it first came to this mirror after that time, and nothing shows that it \
                            was created then, so it is not removed";

/// Nothing, or this content, with these permission bits if they are known.
pub type Target = Option<(Content, Option<u16>)>;
pub type Targets = BTreeMap<RelPath, Target>;

#[derive(Default)]
pub struct Plan {
    /// The paths that must change.
    pub targets: Targets,
    /// Those that nothing can be done for.
    pub failures: Vec<PathNote>,
    /// Those that stay, though this disk did not have them at the time.
    pub spared: Vec<PathNote>,
}

pub fn plan(request: &Restoration, past: &Past) -> Plan {
    let mut plan = Plan::default();
    match &request.to {
        Point::Stored => {
            let rows = past.rows.iter().filter(|(path, _)| request.covers(path));
            plan.targets.extend(rows.map(|(path, row)| (path.clone(), as_stored(row))));
        }
        Point::Time(time) => plan.go_back(*time, request, past),
        Point::Mark(_) => past.mark.iter().for_each(|mark| plan.return_to(mark, request, past)),
        Point::Copy(id) => request.paths.iter().for_each(|it| plan.choose(it, id, &past.versions)),
    }
    let is_named = |top: &&RelPath| !top.is_root() && !matches!(request.to, Point::Copy(_));
    for top in request.paths.iter().filter(is_named) {
        let recorded = past.entries.iter().map(|entry| &entry.path);
        let marked = past.mark.iter().flat_map(|mark| mark.files.keys());
        if !past.rows.keys().chain(recorded).chain(marked).any(|path| path.starts_with(top)) {
            let reason = "neither the service nor the history has had it in that time";
            plan.failures.push(note(top, reason));
        }
    }
    plan.targets.retain(|path, target| {
        let (row, wanted) = (past.rows.get(path), target.map(|(content, _)| content));
        let reason = match row {
            Some(row) if row.local == Local::Opaque => {
                "it cannot be read, is too large, or is no file; move it away first"
            }
            Some(row) if row.is_only_remote() && request.to == Point::Stored => return false,
            // Other bytes would be a rival of the version that is yet to be fetched, and no edit of it.
            Some(row) if row.is_only_remote() && !same_bytes(row.remote.content(), wanted) => {
                "its present version is not on the disk; fetch it with `ready PATH` first"
            }
            _ if let Some(Marked { files, present, .. }) = &past.mark
                && files.contains_key(path) =>
            {
                return files.get(path) != present.get(path);
            }
            _ => return !same_bytes(row.and_then(|row| row.local.content()), wanted),
        };
        plan.failures.push(note(path, reason));
        false
    });
    plan
}

impl Plan {
    fn go_back(&mut self, time: Timestamp, request: &Restoration, past: &Past) {
        let mut lives = BTreeMap::<_, Vec<_>>::new();
        for entry in past.entries.iter().filter(|entry| request.covers(&entry.path)) {
            lives.entry(&entry.path).or_default().push(entry);
        }
        for (path, life) in lives {
            let row = past.rows.get(path);
            match as_at(time, &life, row) {
                Then::Was(target) => self.targets.extend([(path.clone(), target)]),
                Then::Unrecorded => {}
                Then::NotHereYet(first) => {
                    self.targets.extend(first.map(|it| (path.clone(), Some((it, None)))));
                    let stays = first.is_some() || row.is_some_and(|it| it.local != Local::Absent);
                    self.spared.extend(stays.then(|| note(path, NOT_HERE_YET)));
                }
            }
        }
    }

    /// The mark has the files that were on the disk. Only the record can tell whether any other has been
    /// created since, or was lazy then.
    fn return_to(&mut self, mark: &Marked, request: &Restoration, past: &Past) {
        self.go_back(mark.time, request, past);
        self.spared.retain(|it| !mark.files.contains_key(it.path.as_str()));
        let named: BTreeSet<_> = self.spared.iter().map(|it| it.path.clone()).collect();
        let later =
            mark.present.keys().filter(|it| request.covers(it) && !mark.files.contains_key(*it));
        for path in later.filter(|it| !named.contains(it.as_str())) {
            match self.targets.get(path) {
                Some(_) => {}
                None if was_created(&[], past.rows.get(path)) => {
                    self.targets.insert(path.clone(), None);
                }
                None => self.spared.push(note(path, NOT_HERE_YET)),
            }
        }
        for (path, file) in mark.files.iter().filter(|(path, _)| request.covers(path)) {
            let kind = file.mode.map_or(Kind::Symlink, |mode| Kind::of_file(mode.into()));
            self.targets.insert(path.clone(), Some((Content { hash: file.hash, kind }, file.mode)));
        }
    }

    fn choose(&mut self, path: &RelPath, id: &str, versions: &[Version]) {
        let is_meant = |it: &&Version| it.path == *path && it.hash.to_string().starts_with(id);
        let meant: Vec<_> = versions.iter().filter(is_meant).collect();
        match meant.last() {
            Some(Version { hash, is_link, mode, .. })
                if meant.iter().all(|it| it.hash == *hash) =>
            {
                let kind = if *is_link { Kind::Symlink } else { Kind::File };
                self.targets.insert(path.clone(), Some((Content { hash: *hash, kind }, *mode)));
            }
            _ => self.failures.push(note(
                path,
                format!("{id} names no single kept version of it; `restore --list` shows them"),
            )),
        }
    }
}

fn as_stored(row: &Row) -> Target {
    let stored = row.remote.content().or(row.base).filter(|_| row.remote != Remote::Absent);
    stored.map(|content| (content, None))
}

/// What the record says of a path at some time.
#[derive(Debug, PartialEq)]
enum Then {
    Was(Target),
    Unrecorded,
    /// The disk lacked it, but the service may have had it: it was lazy, excluded or denied. This is
    /// the version that first arrived, if one did.
    NotHereYet(Option<Content>),
}

/// A path had what its first change after `time` replaced. But a run that follows a crash takes that
/// from an index which may lag behind the record, so the entry before `time` is believed first.
fn as_at(time: Timestamp, life: &[&Entry], row: Option<&Row>) -> Then {
    let next = life.iter().position(|entry| entry.made.is_some_and(|made| made > time));
    let (earlier, later) = life.split_at(next.unwrap_or(life.len()));
    let last = earlier.iter().rfind(|entry| entry.made.is_some());
    let Some(first) = later.first() else {
        return last
            .and_then(|it| it.after)
            .map_or(Then::Unrecorded, |it| Then::Was(Some((it, None))));
    };
    // What sync placed, it had just looked at; and a file that it fetched again was never gone.
    let is_seen = first.change.is_none() && first.before != first.after;
    match last.filter(|_| is_seen).map_or(first.before, |last| last.after) {
        Some(content) => {
            Then::Was(Some((content, first.mode.filter(|_| first.before == Some(content)))))
        }
        None if last.is_some_and(|it| it.after.is_none()) || was_created(later, row) => {
            Then::Was(None)
        }
        None => Then::NotHereYet(first.after.filter(|_| !is_seen)),
    }
}

/// Whether the file that appeared with the first of these entries was new to the workspace.
fn was_created(entries: &[&Entry], row: Option<&Row>) -> bool {
    let is_unsent = row.is_none_or(|row| {
        let local = row.local.content();
        let is_rival = local.is_some() && !same_bytes(local, row.remote.content());
        row.base.is_none() && (row.remote.version().is_none() || is_rival)
    });
    let stored = entries.iter().find_map(|entry| Some((entry.change.as_ref()?, entry.is_new)));
    let is_first_write = stored.map_or(is_unsent, |(it, is_new)| {
        it.change == Verb::Created && (it.from == Origin::Local || is_new)
    });
    is_first_write || entries.first().is_some_and(|first| first.is_new)
}

#[cfg(test)]
mod tests {
    use relayfile_state::{Hash, changes::Change};

    use super::*;

    fn file(text: &str) -> Option<Content> {
        Some(Content { hash: Hash::of(text), kind: Kind::File }).filter(|_| !text.is_empty())
    }

    fn seen(second: i64, before: &str, after: &str) -> Entry {
        let time = Timestamp::from_second(second).unwrap();
        let blank = Entry::blank(RelPath::new("a").unwrap(), time);
        Entry { made: Some(time), before: file(before), after: file(after), ..blank }
    }

    fn created(from: Origin, entry: Entry) -> Entry {
        Entry {
            change: Some(Change {
                change: Verb::Created,
                from,
                revision: None,
                hash: None,
                branch: None,
            }),
            ..entry
        }
    }

    #[test]
    fn only_what_the_record_shows_to_have_been_created_is_removed() {
        let (appears, arrives) = (seen(2, "", "x"), created(Origin::Remote, seen(2, "", "x")));
        let sent = created(Origin::Local, Entry { made: None, ..seen(3, "", "") });
        let announced = Entry { is_new: true, ..arrives.clone() };
        let (edited, removed) = (seen(4, "x", "y"), seen(0, "w", ""));
        let synced = Row { base: file("x"), ..Row::default() };
        for (case, life, row, expected) in [
            ("saved, and not sent", vec![&appears], None, Then::Was(None)),
            ("saved and sent", vec![&appears, &sent, &edited], Some(&synced), Then::Was(None)),
            ("announced as new", vec![&announced], Some(&synced), Then::Was(None)),
            ("removed, and saved again", vec![&removed, &appears], Some(&synced), Then::Was(None)),
            ("fetched just before a crash", vec![&appears], Some(&synced), Then::NotHereYet(None)),
            ("no longer lazy", vec![&arrives, &edited], Some(&synced), Then::NotHereYet(file("x"))),
            ("edited", vec![&edited], Some(&synced), Then::Was(file("x").map(|it| (it, None)))),
        ] {
            assert_eq!(as_at(Timestamp::from_second(1).unwrap(), &life, row), expected, "{case}");
        }
    }
}
