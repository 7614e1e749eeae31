use std::{fs::File, os::fd::AsFd};

use jiff::SignedDuration;
use tempfile::TempDir;

use super::*;

fn ledger() -> (TempDir, Ledger) {
    let home = tempfile::tempdir().unwrap();
    let root = Root::new(File::open(home.path()).unwrap().as_fd()).unwrap();
    let mut ledger = Ledger::new(root, "ws".into());
    ledger.resume().unwrap();
    (home, ledger)
}

#[test]
fn the_file_is_rewritten_once_most_of_its_lines_are_superseded() {
    let (_home, mut ledger) = ledger();
    let lines = ["/a", "/b", "/a", "/a", "/a"].into_iter().enumerate().map(|(number, path)| {
        ledger.record(path, Hash::of(path), &format!("key{number}"), &Stored::default()).unwrap();
        ledger.save().unwrap();
        delivery::load(&ledger.root).unwrap().len()
    });
    assert_eq!(lines.collect::<Vec<_>>(), [1, 2, 3, 4, 2]);
}

#[test]
fn an_old_write_is_asked_about_as_seldom_as_if_it_had_been_all_along() {
    let (_home, mut ledger) = ledger();
    let first_seen_at = Timestamp::now() - SignedDuration::from_secs(200);
    let record = Record { first_seen_at, ..ledger.new_record("/a", "key") };
    ledger.follow(record, &Stored::default(), false, false).unwrap();
    ledger.take_answer(("/a", "key"), None, Instant::now() + FIRST_WAIT).unwrap();
    assert!(ledger.at("/a")[0].wait >= Duration::from_secs(100));
}
