//! An SQLite database travels as one consistent file, and is never replaced while it is open.

use rusqlite::Connection;

use super::next;
use crate::scene::{Mirror, Scene, require_kept, wait_until};

fn open(mirror: &Mirror) -> Connection {
    Connection::open(mirror.path("app.db")).unwrap()
}

fn rows(database: &Connection) -> i64 {
    database.query_row("select count(*) from t", [], |row| row.get(0)).unwrap()
}

#[test]
fn a_flush_beside_a_writer_stores_every_commit_in_one_file() {
    for (mode, has_daemon) in [("wal", true), ("wal", false), ("delete", true)] {
        let scene = Scene::with(&[]);
        scene.sync();
        let _daemon = has_daemon.then(|| scene.daemon(&[]));
        let database = open(&scene);
        database
            .execute_batch(&format!("pragma journal_mode = {mode}; create table t(n)"))
            .unwrap();
        for commits in 1..3 {
            database
                .execute_batch("insert into t values (1); begin; insert into t values (2)")
                .unwrap();
            scene.run(&["flush"]).exits(0);
            scene.run(&["verify"]).exits(0);
            assert_eq!(scene.remote_files(), ["app.db"]);
            assert_eq!(rows(&open(&next(&scene))), commits, "{mode}");
            database.execute_batch("rollback").unwrap();
        }
    }
}

#[test]
fn a_peers_change_waits_for_the_close() {
    if !require_kept(&["leases"]) {
        return;
    }
    let scene = Scene::with(&[]);
    open(&scene).execute_batch("pragma journal_mode = wal; create table t(n)").unwrap();
    let _daemon = scene.daemon(&[]);
    scene.run(&["flush"]).exits(0);
    let (reader, peer) = (open(&scene), next(&scene));
    assert_eq!(rows(&reader), 0);
    open(&peer).execute_batch("insert into t values (1)").unwrap();
    peer.sync();
    wait_until("the change is held", || scene.skipped() == [scene.remote_path("app.db")]);
    scene.run(&["flush"]).exits(0).says("a peer has changed this database");
    assert_eq!(rows(&reader), 0);
    drop(reader);
    wait_until("the peer's version is placed", || scene.differences().is_empty());
    assert_eq!((rows(&open(&scene)), scene.conflict_copies().len()), (1, 0));
}

#[test]
fn a_damaged_database_is_sent_as_bytes_and_a_lookalike_journal_as_a_file() {
    let scene = Scene::with(&[]);
    scene.write("bad.db", "SQLite format 3\0 and no more");
    scene.write("bad.db-wal", [0xff; 5000]);
    ["my", "my-journal"].iter().for_each(|name| scene.write(name, "dear diary"));
    scene.sync();
    assert_eq!(scene.differences(), ["bad.db-wal"]);
}

#[test]
fn a_restore_leaves_a_database_that_is_open() {
    if !require_kept(&["leases"]) {
        return;
    }
    let scene = Scene::with(&[]);
    open(&scene).execute_batch("create table t(n)").unwrap();
    scene.sync();
    let database = open(&scene);
    database.execute_batch("insert into t values (1)").unwrap();
    scene.run(&["restore", "app.db"]).exits(1).says("a database that is open");
    drop(database);
    scene.run(&["restore", "app.db"]).exits(0);
    assert_eq!(rows(&open(&scene)), 0);
}
