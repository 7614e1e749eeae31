use super::*;
use crate::{
    Hash,
    meta::Meta,
    row::{Kind, Version},
};

fn path(name: &str) -> RelPath {
    RelPath::new(name).unwrap()
}

fn content() -> Option<Content> {
    Some(Content { hash: Hash::of("a"), kind: Kind::File })
}

fn synced(revision: &str) -> Box<Row> {
    let (hash, revision) = (Some(Hash::of("a")), revision.into());
    let version = Version { revision, hash, size: 1, symlink: false, mode: None };
    let base_revision = version.revision.clone();
    Box::new(Row {
        remote: Remote::File(version),
        base: content(),
        base_revision,
        ..Row::default()
    })
}

fn note(name: &str, unflushed: bool) -> Note {
    Note::Row { path: path(name), row: synced("rev_2"), unflushed }
}

fn listed(rows: Vec<(RelPath, Box<Row>)>) -> Snapshot {
    let meta = Meta { listed: true, following: true, ..Meta::default() };
    Snapshot { meta, rows, ..Snapshot::default() }
}

fn notes_of(name: &str, sample: &str) -> Vec<Note> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join(name), sample).unwrap();
    assert_eq!(latest(folder.path()).unwrap(), Some(3));
    read(folder.path(), 3).unwrap()
}

#[test]
fn only_notes_after_the_committed_generation_are_read() {
    let folder = tempfile::tempdir().unwrap();
    let mut journal = Journal::new(folder.path(), 0);
    for (generation, name) in [(8, "covered"), (9, "first"), (10, "second")] {
        journal.advance(generation);
        journal.append(&note(name, false)).unwrap();
    }
    assert_eq!(read(folder.path(), 9).unwrap(), [note("first", false), note("second", false)]);
    remove(folder.path(), |generation| generation < 10).unwrap();
    assert_eq!(read(folder.path(), 0).unwrap(), [note("second", false)]);
}

#[test]
fn a_note_of_an_unflushed_file_outlives_neither_a_failed_flush_nor_the_machine() {
    let folder = tempfile::tempdir().unwrap();
    let mut journal = Journal::new(folder.path(), 0);
    let notes = [note("a", false), note("b", true), Note::FlushFailed, note("c", true)];
    notes.iter().for_each(|note| journal.append(note).unwrap());
    assert_eq!(read(folder.path(), 0).unwrap(), [note("a", false), note("c", true)]);
    let file = folder.path().join("journal-v2-0");
    let text = fs::read_to_string(&file).unwrap();
    fs::write(&file, text.replace("\"boot\":\"", "\"boot\":\"other")).unwrap();
    assert_eq!(read(folder.path(), 0).unwrap(), [note("a", false)]);
}

#[test]
fn a_noted_row_takes_the_place_of_the_indexed_one_and_awaits_its_event() {
    let mut snapshot = listed(vec![(path("a"), synced("rev_1")), (path("b"), synced("rev_1"))]);
    assert_eq!(replay(&mut snapshot, vec![note("a", false)]), [path("a")].into());
    let noted = Box::new(Row { awaited: Some(Awaited::Write), ..*synced("rev_2") });
    assert_eq!(snapshot.rows, [(path("a"), noted), (path("b"), synced("rev_1"))]);
}

#[test]
fn a_journal_of_format_2_opens_and_its_reset_reaches_every_row() {
    let mut snapshot = listed(vec![(path("other"), synced("rev_1"))]);
    let noted = replay(&mut snapshot, notes_of("journal-v2-3", include_str!("v2-sample")));
    assert_eq!((noted.len(), snapshot.meta.listed, snapshot.meta.following), (2, false, false));
    let lost = |revision| Row { remote: Remote::Unknown, unvouched: true, ..*synced(revision) };
    let sent = Row { inode: 12.try_into().ok(), renamed: true, ..lost("rev_7") };
    assert_eq!(snapshot.rows, [(path("other"), lost("rev_1").into()), (path("sent"), sent.into())]);
}

#[test]
fn a_journal_of_format_1_opens_and_a_torn_note_spoils_no_other() {
    let mut snapshot = listed(vec![(path("sent"), synced("rev_1"))]);
    replay(&mut snapshot, notes_of("journal-v1-3", include_str!("v1-sample")));
    let [(_, gap), (_, placed), (_, sent)] = &snapshot.rows[..] else { panic!("{snapshot:?}") };
    assert_eq!(gap.moving_to(), Some(&path("moved")));
    let intent = Intent::Place {
        local: content(),
        base: content(),
        revision: None,
        doubt: None,
        is_done: false,
    };
    assert_eq!((placed.base, placed.intent.as_deref()), (None, Some(&intent)));
    assert_eq!((sent.base, &*sent.base_revision, sent.unconfirmed), (content(), "rev_7", true));
    assert_eq!(sent.sending().unwrap().key, "mountcmd_1");
}
