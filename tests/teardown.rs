//! Before a sandbox is destroyed: `flush`, SIGTERM, `verify` and `status`. Exit 0 means it happened.

use nix::sys::signal::Signal;
use relayfile_fixtures::{Fault, Gate, Profile, Route, workspace};

use crate::scene::{Scene, wait_until, writes};

#[test]
fn a_flush_sends_everything_with_or_without_a_daemon() {
    for live in [true, false] {
        let scene = Scene::with(&[("deleted", "1")]);
        scene.sync();
        let _daemon = live.then(|| scene.daemon(&[]));
        workspace::tiny(100, 1).for_each(|(name, bytes)| scene.write(&name, bytes));
        scene.shell("rm deleted");
        scene.run(&["flush"]).exits(0);
        assert_eq!(scene.remote_files().len(), 100);
        scene.assert_mirrored();
    }
}

#[test]
fn a_flush_finds_a_write_that_the_watcher_cannot_see() {
    let scene = Scene::with(&[("a", "1")]);
    scene.sync();
    scene.shell("ln a ../alias");
    let _daemon = scene.daemon(&["--interval", "1h"]);
    scene.shell("echo 2 > ../alias");
    scene.run(&["flush"]).exits(0);
    assert_eq!(scene.remote("a").unwrap(), "2\n");
}

#[test]
fn a_flush_that_could_not_deliver_says_so_and_names_the_file() {
    for fault in [Fault::refuse(503, "down"), Fault::Hang(Gate::default())] {
        let scene = Scene::with(&[]);
        let _daemon = scene.daemon(&[]);
        scene.service.fail_when(writes, fault);
        scene.write("precious", "1");
        scene.run(&["flush", "--timeout", "500ms"]).exits(75).says("precious");
        assert_eq!(scene.state()["pendingWriteback"], 1);
    }
}

#[test]
fn a_bulk_reply_that_refuses_a_file_is_not_a_delivery() {
    let scene = Scene::with(&[]);
    scene.sync();
    let refusal = r#"{"written":0,"errorCount":2,"results":null,"errors":[
        {"path":"/repo/a","code":"internal_error","message":"disk on fire"},
        {"path":"/repo/b","code":"internal_error","message":"disk on fire"}]}"#;
    scene.service.fail_when(writes, Fault::raw(202, refusal));
    scene.shell("echo 1 > a; echo 2 > b");
    scene.run(&["flush", "--timeout", "1s"]).exits(75).says("disk on fire");
}

#[test]
fn a_bulk_reply_that_accounts_for_no_file_is_not_a_delivery() {
    let scene = Scene::on(Profile::Hosted);
    scene.sync();
    let nothing = r#"{"written":0,"errorCount":0,"errors":[],"results":null}"#;
    scene.service.fail_times(Route::Bulk, 1, Fault::raw(202, nothing));
    scene.shell("echo 1 > a; echo 2 > b");
    scene.run(&["flush"]).exits(0);
    assert!(scene.service.count(Route::Bulk) > 0);
    assert_eq!(scene.remote_files(), ["a", "b"]);
}

#[test]
fn a_health_check_that_hangs_keeps_no_last_save_from_the_service() {
    let scene = Scene::with(&[]);
    scene.service.fail(Route::Health, Fault::Hang(Gate::default()));
    let daemon = scene.daemon(&[]);
    scene.write("last-words", "1");
    daemon.stop().exits(0);
    assert_eq!(scene.remote_files(), ["last-words"]);
}

#[test]
fn a_stopping_daemon_sends_what_is_waiting() {
    let scene = Scene::with(&[("deleted", "1")]);
    let mut daemon = scene.daemon(&[]);
    // Paused, it can have sent nothing before the signal reaches it.
    daemon.signal(Signal::SIGSTOP);
    scene.shell("echo 1 > last-words; rm deleted");
    daemon.signal(Signal::SIGTERM);
    daemon.signal(Signal::SIGCONT);
    daemon.wait().exits(0);
    assert_eq!(scene.remote_files(), ["last-words"]);
}

#[test]
fn a_stopping_daemon_that_cannot_send_names_what_is_left_for_the_next_start() {
    let scene = Scene::with(&[]);
    let daemon = scene.daemon(&[]);
    scene.service.fail_when(writes, Fault::Hang(Gate::default()));
    scene.write("precious", "1");
    wait_until("the upload hangs", || scene.service.requests().iter().any(writes));
    daemon.stop().exits(75).says("precious");
    scene.service.clear_faults();
    scene.sync();
    assert_eq!(scene.remote("precious").unwrap(), "1");
}

#[test]
fn a_daemon_with_nothing_to_send_stops_cleanly_while_offline() {
    let scene = Scene::with(&[("a", "1")]);
    let daemon = scene.daemon(&[]);
    scene.service.set_online(false);
    daemon.stop().exits(0);
}

#[test]
fn verify_names_every_difference_and_changes_nothing() {
    let scene = Scene::seeded(Profile::Go, workspace::tiny(20, 1));
    scene.sync();
    scene.run(&["verify"]).exits(0);

    let names = scene.files();
    scene.write(&names[0], "edited here");
    std::fs::remove_file(scene.path(&names[1])).unwrap();
    scene.service.put_silently(&scene.remote_path(&names[2]), "edited there");
    let differences = scene.differences();
    let run = scene.run(&["verify"]).says(&names[0]).says(&names[1]).says(&names[2]);
    assert!(run.code != Some(0) && !run.output().contains(&names[3]), "{run:?}");
    assert_eq!((scene.differences(), scene.service.writes()), (differences, vec![]));
}

#[test]
fn status_explains_any_path() {
    let scene = Scene::with(&[("synced", "1")]);
    let _daemon = scene.daemon(&["--ignore", "*.log"]);
    scene.service.fail_when(writes, Fault::refuse(503, "down"));
    scene.shell("echo 1 > waiting; echo 1 > build.log; mkfifo pipe");
    scene.run(&["flush", "--timeout", "300ms"]).exits(75);
    for (name, word) in [
        ("synced", "same bytes"),
        ("waiting", "down"),
        ("build.log", "ignore rule"),
        ("pipe", "FIFO"),
    ] {
        scene.run(&["status", name]).says(word);
        assert_eq!(
            scene.run(&["status", "--json", name]).json()["inSync"],
            name == "synced",
            "{name}"
        );
    }
}

#[test]
fn an_ignore_file_that_is_a_symlink_is_named_as_not_obeyed() {
    let scene = Scene::with(&[]);
    scene.sync();
    scene.shell("echo '*.log' > rules; ln -s rules .relayignore");
    scene.run(&["flush"]).exits(1).says("not followed");
    assert_eq!(scene.remote_files(), [""; 0], "nobody can tell what the rules would keep local");
    scene.shell("rm .relayignore; cp rules .relayignore");
    scene.run(&["flush"]).exits(0);
    assert_eq!(scene.remote_files(), [".relayignore", "rules"]);
}
