use super::*;
use crate::{
    Hash,
    coverage::{CacheRecord, EvictedFile, Look, Terms},
    identity::Epoch,
    meta::Cursor,
    row::{Awaited, Content, Intent, Kind, Local, Remote, Sending, Stamp, Version},
};

fn path(text: &str) -> RelPath {
    RelPath::new(text).unwrap()
}

/// Uses every column, and is what `v1-sample.sql` holds.
fn sample() -> Snapshot {
    let content = |byte, kind| Content { hash: Hash([byte; 32]), kind };
    let edited = Row {
        remote: Remote::File(Version {
            revision: "rev_2".into(),
            hash: Some(Hash([2; 32])),
            size: 7,
            symlink: false,
            mode: Some(0o755),
        }),
        unconfirmed: true,
        base: Some(content(1, Kind::Executable)),
        base_revision: "rev_1".into(),
        local: Local::File {
            content: content(3, Kind::Symlink),
            stamp: Some(Stamp { inode: u64::MAX, size: 9, mtime: -1, ctime: 4 }),
        },
        unvouched: true,
        held: true,
        intent: Some(Box::new(Intent::Send(Sending {
            content: None,
            revision: Some("rev_1".into()),
            key: "key".into(),
            sent_at: "2026-01-01T00:00:00Z".parse().unwrap(),
            earlier: Vec::new(),
            landing: None,
            fork: None,
        }))),
        inode: u64::MAX.try_into().ok(),
        ..Row::default()
    };
    let odd = Row { remote: Remote::Absent, local: Local::Opaque, ..Row::default() };
    Snapshot {
        meta: Meta {
            epoch: Epoch { index_id: 7, generation: 3 },
            following: true,
            cursor: Some(Cursor { id: "evt_9".into(), timestamp: "then".into(), revision: None }),
            bootstrapped: true,
            ..Meta::default()
        },
        rows: vec![(path("a/edited"), Box::new(edited)), (path("odd"), Box::new(odd))],
        skipped: [("/..".into(), "reason".into())].into(),
        aliases: [("short".into(), "long".into())].into(),
        ..Snapshot::default()
    }
}

fn commit_sample(folder: &Path) {
    let Snapshot { meta, rows, skipped, aliases, terms, cache } = renamed_sample();
    let batch = Batch {
        meta,
        rows: rows.into_iter().map(|(path, row)| (path, Some(row))).collect(),
        skipped: skipped.into_iter().map(|(path, reason)| (path, Some(reason))).collect(),
        aliases,
        terms: Some(terms),
        cache: cache.into_iter().map(|(path, record)| (path, Some(record))).collect(),
    };
    Index::open(folder).unwrap().0.commit(&batch).unwrap();
}

#[test]
fn what_is_committed_is_read_back() {
    let folder = tempfile::tempdir().unwrap();
    assert_eq!(Index::open(folder.path()).unwrap().1, None);
    commit_sample(folder.path());
    assert_eq!(Index::open(folder.path()).unwrap().1, Some(renamed_sample()));
}

#[test]
fn an_empty_value_removes_its_key() {
    let folder = tempfile::tempdir().unwrap();
    commit_sample(folder.path());
    let batch = Batch {
        rows: vec![(path("odd"), None)],
        skipped: [("/..".into(), None)].into(),
        ..Batch::default()
    };
    Index::open(folder.path()).unwrap().0.commit(&batch).unwrap();
    let snapshot = Index::open(folder.path()).unwrap().1.unwrap();
    assert_eq!((snapshot.rows.len(), snapshot.skipped.len()), (1, 0));
}

#[test]
fn an_index_of_format_1_opens_whole() {
    let folder = tempfile::tempdir().unwrap();
    from_sql(folder.path(), &[include_str!("v1.sql"), include_str!("v1-sample.sql")]);
    assert_eq!(Index::open(folder.path()).unwrap().1, Some(sample()));
}

/// What `v2-sample.sql` adds.
fn lazy_sample() -> Snapshot {
    let (lazy, exclude) = (vec!["data/**".into()], vec!["*.iso".into()]);
    let look = Look { inode: 5, size: 6, mode: 0o644, uid: 7, gid: 8, mtime: -9, ctime: 10 };
    let evicted_file =
        Some(EvictedFile { revision: "rev_4".into(), hash: Some(Hash([4; 32])), look });
    let record = CacheRecord { may_go: true, boot: None, is_binary: true, evicted_file };
    Snapshot {
        terms: Terms { lazy, exclude, pins: [path("data/keep")].into() },
        cache: [(path("data/a"), record)].into(),
        ..sample()
    }
}

fn from_sql(folder: &Path, parts: &[&str]) {
    Connection::open(folder.join(FILE_NAME)).unwrap().execute_batch(&parts.concat()).unwrap();
}

const FORMAT_2: [&str; 4] = [
    include_str!("v1.sql"),
    include_str!("v1-sample.sql"),
    include_str!("v2.sql"),
    include_str!("v2-sample.sql"),
];

#[test]
fn an_index_of_format_2_opens_whole() {
    let folder = tempfile::tempdir().unwrap();
    from_sql(folder.path(), &[&FORMAT_2.concat(), include_str!("v2-marks-sample.sql")]);
    let file =
        Local::File { content: Content { hash: Hash([0; 32]), kind: Kind::File }, stamp: None };
    let mut expected = lazy_sample();
    for (name, local, inode) in
        [("x/gone", Local::Absent, 11), ("x/new", file, 12), ("x/unread", file, 13)]
    {
        let (inode, renamed) = (inode.try_into().ok(), name == "x/new");
        let row = Row { remote: Remote::Absent, local, inode, renamed, ..Row::default() };
        expected.rows.push((path(name), Box::new(row)));
    }
    assert_eq!(Index::open(folder.path()).unwrap().1, Some(expected));
}

/// What `v3-sample.sql` adds.
fn renamed_sample() -> Snapshot {
    let mut sample = lazy_sample();
    let odd = &mut sample.rows[1].1;
    (odd.renamed, odd.awaited, odd.inode) = (true, Some(Awaited::Write), 5.try_into().ok());
    sample
}

#[test]
fn an_index_of_format_3_opens_whole() {
    let folder = tempfile::tempdir().unwrap();
    from_sql(
        folder.path(),
        &[&FORMAT_2.concat(), include_str!("v3.sql"), include_str!("v3-sample.sql")],
    );
    assert_eq!(Index::open(folder.path()).unwrap().1, Some(renamed_sample()));
}

#[test]
fn a_listing_that_an_earlier_release_stored_as_lazy_counts() {
    let folder = tempfile::tempdir().unwrap();
    let meta = r#"INSERT INTO meta VALUES (1, '{"lazy":true,"listedLazily":true}');"#;
    from_sql(folder.path(), &[include_str!("v1.sql"), meta, "PRAGMA user_version = 1;"]);
    assert!(Index::open(folder.path()).unwrap().1.unwrap().meta.listed);
}

#[test]
fn a_damaged_index_is_set_aside() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join(FILE_NAME), "\0garbage".repeat(900)).unwrap();
    assert_eq!(Index::open(folder.path()).unwrap().1, None);
    assert!(folder.path().join("index.damaged").exists());
}

#[test]
fn a_newer_index_is_refused_and_left_alone() {
    let folder = tempfile::tempdir().unwrap();
    commit_sample(folder.path());
    Connection::open(folder.path().join(FILE_NAME))
        .unwrap()
        .pragma_update(None, "user_version", 99)
        .unwrap();
    assert!(matches!(Index::open(folder.path()), Err(IndexError::Newer(_, 99))));
    assert!(!folder.path().join("index.damaged").exists());
}
