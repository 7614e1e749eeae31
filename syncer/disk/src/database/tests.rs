//! SQLite itself is the judge of a snapshot.

use std::fs;

use rusqlite::Connection;

use super::*;

/// The rows in a copy of the database, which must be sound.
fn rows_in(image: &[u8]) -> i64 {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("copy"), image).unwrap();
    let copy = Connection::open(folder.path().join("copy")).unwrap();
    let check: String = copy.query_row("pragma integrity_check", [], |row| row.get(0)).unwrap();
    assert_eq!(check, "ok");
    copy.query_row("select count(*) from t where n = 0", [], |row| row.get(0)).unwrap()
}

#[test]
fn a_snapshot_has_every_commit_and_nothing_of_an_open_transaction() {
    for mode in ["wal", "delete", "truncate", "persist"] {
        let home = tempfile::tempdir().unwrap();
        let root = Root::at(&home).unwrap();
        let database = Connection::open(home.path().join("db")).unwrap();
        let run = |sql: &str| database.execute_batch(sql).unwrap();
        // So small a cache spills a transaction into the files.
        run(&format!("pragma journal_mode = {mode}; pragma cache_size = 2"));
        run("pragma wal_autocheckpoint = 40; create table t(n, text)");
        let insert = "with recursive c(x) as (select 1 union all select x + 1 from c limit 50)
                      insert into t select 0, randomblob(900) from c";
        for commits in 1..8 {
            run(insert);
            assert_eq!(rows_in(&snapshot(&root, "db").unwrap()), commits * 50, "{mode}");
            run(&format!("begin; update t set n = 1; {insert}"));
            assert_eq!(examine(&root, "db"), Database::Unfinished, "{mode}");
            assert_eq!(rows_in(&snapshot(&root, "db").unwrap()), commits * 50, "{mode}");
            run("rollback");
        }
        let last = snapshot(&root, "db").unwrap();
        drop(database);
        assert_eq!(examine(&root, "db"), Database::Whole, "{mode}");
        assert!(last == fs::read(home.path().join("db")).unwrap(), "{mode}: closing changed it");
    }
}

#[test]
fn a_journal_that_makes_no_sense_leaves_the_bytes_alone() {
    let huge = [&JOURNAL_MAGIC[..], &[0; 8], &[0xff; 4], &[0, 0, 2, 0], &[0, 1, 0, 0]].concat();
    let log = [&LOG_MAGIC.to_be_bytes()[..], &[0; 4], &[0, 0, 2, 0], &[7; 2000]].concat();
    for bytes in [&huge, &log] {
        for end in 0..=bytes.len() {
            let mut image = vec![1; 1024];
            roll_back(&mut image, &bytes[..end]);
            replay(&mut image, &bytes[..end]);
            assert_eq!(image, [1; 1024]);
        }
    }
}
