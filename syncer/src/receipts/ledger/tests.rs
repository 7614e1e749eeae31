use jiff::SignedDuration;
use tempfile::TempDir;

use super::*;

fn ledger() -> (TempDir, Ledger) {
    let home = tempfile::tempdir().unwrap();
    let root = Root::at(home.path()).unwrap();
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
        delivery::load(&ledger.root, delivery::FILE).unwrap().len()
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

#[test]
fn writes_that_no_provider_takes_leave_memory_until_one_is_at_work_or_the_mount_restarts() {
    let (_home, mut ledger) = ledger();
    let long_ago = Timestamp::now() - SignedDuration::from_secs(2000);
    let paths = (0..500).map(|number| format!("/{number}"));
    for (number, path) in (0..).zip(["/record.json".into()].into_iter().chain(paths)) {
        let first_seen_at = long_ago + SignedDuration::from_secs(number);
        let record = Record { first_seen_at, ..ledger.new_record(&path, &path[1..]) };
        ledger.follow(record, &Stored::default(), false, false).unwrap();
    }
    ledger.shelve().and(ledger.save()).unwrap();
    assert_eq!((ledger.all().count(), ledger.at("/record.json").len()), (101, 1));

    let mut restarted = Ledger::new(ledger.root.clone(), "ws".into());
    restarted.resume().unwrap();
    assert_eq!(restarted.all().count(), 501);

    restarted.shelve().unwrap();
    let failure =
        Operation { path: Some("/0".into()), status: "failed".into(), ..Default::default() };
    restarted.overhear(Arc::new(failure)).unwrap();
    restarted.shelve().unwrap();
    assert!(restarted.at("/0")[0].needs_attention() && restarted.all().count() == 501);
}
