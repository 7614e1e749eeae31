//! Changes on disk reach the service: once, conditionally, and whenever they were made.

use std::fs;
use std::io::Write;
use std::os::unix::fs::MetadataExt;

use nix::sys::signal::Signal;
use relayfile_fixtures::{Config, Fault, Gate, Profile, Route, workspace};

use crate::scene::{Scene, wait_until, writes};

const BEFORE: [(&str, &str); 8] = [
    ("edited", "1"),
    ("emptied", "1"),
    ("deleted", "1"),
    ("renamed", "1"),
    ("moved/a", "1"),
    ("moved/deep/b", "2"),
    ("was-file", "1"),
    ("was-directory/a", "1"),
];

const EVERY_KIND_OF_CHANGE: &str = r"
    echo 2 > edited; : > emptied; rm deleted; mv renamed new-name; mv moved elsewhere
    mkdir -p new/deep; printf '\377\000' > new/deep/binary
    rm was-file; mkdir was-file; echo 2 > was-file/a
    rm -r was-directory; echo 2 > was-directory";

const AFTER: [&str; 8] = [
    "edited",
    "elsewhere/a",
    "elsewhere/deep/b",
    "emptied",
    "new-name",
    "new/deep/binary",
    "was-directory",
    "was-file/a",
];

#[track_caller]
fn assert_every_change_was_sent(scene: &Scene) {
    assert_eq!(scene.remote_files(), AFTER);
    assert_eq!(scene.remote("edited").unwrap(), "2\n");
    scene.assert_mirrored();
    assert!(scene.service.writes().iter().all(|write| write.conditional));
}

#[test]
fn changes_made_while_running_are_sent() {
    let scene = Scene::with(&BEFORE);
    let _daemon = scene.daemon(&["--interval", "1h"]);
    scene.shell(EVERY_KIND_OF_CHANGE);
    scene.wait_mirrored();
    assert_every_change_was_sent(&scene);
    scene.write("elsewhere/deep/b", "a moved directory is still watched");
    scene.wait_mirrored();
}

#[test]
fn changes_made_while_stopped_are_sent() {
    let scene = Scene::with(&BEFORE);
    scene.sync();
    scene.shell(EVERY_KIND_OF_CHANGE);
    scene.sync();
    assert_every_change_was_sent(&scene);
}

#[test]
fn changes_made_while_offline_are_sent() {
    let scene = Scene::with(&BEFORE);
    let _daemon = scene.daemon(&[]);
    scene.service.set_online(false);
    scene.shell(EVERY_KIND_OF_CHANGE);
    scene.wait_state("it is offline with work", |state| {
        state["status"] == "offline" && state["pendingWriteback"] != 0
    });
    scene.service.set_online(true);
    scene.wait_mirrored();
    assert_every_change_was_sent(&scene);
}

#[test]
fn an_upload_does_not_wait_for_the_bootstrap() {
    let scene = Scene::seeded(Profile::Bare, workspace::tiny(40, 1));
    scene.service.fail(Route::Read, Fault::Hang(Gate::default()));
    let _daemon = scene.spawn(&[]);
    wait_until("downloads are stuck", || scene.service.count(Route::Read) > 0);
    scene.write("early", "1");
    scene.wait_remote("early", "1");
    assert!(!scene.is_ready());
    assert_eq!(scene.remote_files().len(), 41, "a file not yet fetched is not a deleted one");
}

#[test]
fn an_edit_that_keeps_the_size_and_time_is_noticed() {
    let scene = Scene::with(&[("a", "old")]);
    scene.sync();
    let modified = scene.path("a").metadata().unwrap().modified().unwrap();
    scene.write("a", "new");
    fs::File::open(scene.path("a")).unwrap().set_modified(modified).unwrap();
    scene.sync();
    assert_eq!(scene.remote("a").unwrap(), "new");
}

#[test]
fn a_save_by_rename_is_one_update() {
    let scene = Scene::with(&[("a", "1\n")]);
    let _daemon = scene.daemon(&[]);
    fs::rename(scene.path("a"), scene.path("a~")).unwrap();
    scene.write("a.tmp", "2\n");
    fs::rename(scene.path("a.tmp"), scene.path("a")).unwrap();
    fs::remove_file(scene.path("a~")).unwrap();
    scene.run(&["flush"]).exits(0);
    assert_eq!((scene.remote("a").unwrap(), scene.service.writes().len()), ("2\n".into(), 1));
}

#[test]
fn neither_an_echo_nor_a_touch_causes_work() {
    let scene = Scene::with(&[]);
    let _daemon = scene.daemon(&[]);
    scene.write("a", "1");
    let stamp =
        || scene.path("a").metadata().map(|it| (it.ino(), it.ctime(), it.ctime_nsec())).unwrap();
    let before = stamp();
    scene.run(&["flush"]).exits(0);
    // The feed is in order, so the echo has been handled once a later event has.
    scene.put("later", "1");
    scene.wait_local("later", "1");
    assert_eq!(stamp(), before);
    scene.service.clear_journal();
    scene.shell("touch a later");
    scene.run(&["flush"]).exits(0);
    assert_eq!(scene.service.writes(), []);
}

#[test]
fn a_log_that_stays_open_loses_no_line() {
    let round_trip = std::time::Duration::from_millis(20);
    let scene = Scene::on(Config { round_trip, ..Profile::Go.into() });
    let _daemon = scene.daemon(&[]);
    let mut log = fs::File::create(scene.path("log")).unwrap();
    let mut written = String::new();
    wait_until("several versions have been sent while it grew", || {
        let line = format!("line at {}\n", written.len());
        log.write_all(line.as_bytes()).unwrap();
        written += &line;
        scene.service.writes().len() >= 3
    });
    scene.wait_remote("log", &written);
    assert_eq!((scene.read("log").unwrap(), scene.conflict_copies()), (written, vec![]));
}

#[test]
fn an_edit_made_during_an_upload_follows_it() {
    let scene = Scene::with(&[("a", "1")]);
    let _daemon = scene.daemon(&[]);
    let gate = Gate::default();
    scene.service.fail_next(1, writes, Fault::Late(gate.clone()));
    scene.write("a", "2");
    wait_until("the first upload is stored", || !scene.service.writes().is_empty());
    scene.write("a", "3");
    gate.open();
    scene.wait_remote("a", "3");
    assert_eq!((scene.read("a").unwrap(), scene.conflict_copies()), ("3".into(), vec![]));
}

#[test]
fn many_files_share_requests_that_are_split_to_fit() {
    let scene = Scene::on(Config { max_body: 20_000, ..Profile::Go.into() });
    scene.sync();
    // Each of these characters takes six bytes in JSON.
    (0..200).for_each(|n| scene.write(&format!("d/{n}"), format!("{n}{}", "\x01".repeat(100))));
    scene.sync();
    scene.assert_mirrored();
    assert_eq!(scene.service.writes().len(), 200);
    assert!(scene.service.requests().iter().filter(|request| writes(request)).count() < 80);
}

#[test]
fn a_write_is_applied_once_whatever_becomes_of_its_request() {
    let faults = [
        Fault::DropBefore,
        Fault::DropAfter,
        Fault::Cut,
        Fault::rewrite(|_| "<html>".into()),
        Fault::refuse(401, "try again"),
        Fault::refuse(429, "try again"),
        Fault::refuse(503, "try again"),
    ];
    let runs = faults.map(|fault| {
        let scene = Scene::with(&[("edited", "1\n"), ("deleted", "1\n")]);
        scene.sync();
        scene.shell("echo 2 >> edited; echo 1 > created; rm deleted");
        scene.service.fail_next(3, writes, fault);
        (scene.spawn(&[]), scene)
    });
    for (case, (_daemon, scene)) in runs.into_iter().enumerate() {
        scene.wait_mirrored();
        scene.run(&["flush"]).exits(0);
        assert_eq!(scene.remote("edited").unwrap(), "1\n2\n");
        assert_eq!(
            (scene.service.writes().len(), scene.conflict_copies()),
            (3, vec![]),
            "case {case}"
        );
    }
}

#[test]
fn content_that_returns_to_an_earlier_version_is_sent_again() {
    let scene = Scene::with(&[]);
    for text in ["on", "off", "on", "off"] {
        scene.write("switch", text);
        scene.sync();
        assert_eq!(scene.remote("switch").unwrap(), text);
    }
}

#[test]
fn a_bulk_reply_without_results_is_read_back() {
    let scene = Scene::on(Profile::Hosted);
    scene
        .service
        .fail(Route::Bulk, Fault::rewrite(|body| body.replace("\"results\"", "\"other\"")));
    for text in ["1", "2"] {
        scene.write("a", text);
        scene.write("b", text);
        scene.sync();
    }
    scene.assert_mirrored();
    assert_eq!((scene.service.writes().len(), scene.conflict_copies()), (4, vec![]));
}

#[test]
fn a_revision_reused_for_other_bytes_is_not_overwritten() {
    let scene = Scene::with(&[("a", "base")]);
    scene.sync();
    scene.service.forget_everything();
    scene.put("a", "theirs, at the same revision");
    scene.write("a", "mine");
    scene.sync();
    assert_eq!(scene.remote("a").unwrap(), "theirs, at the same revision");
    assert_eq!(scene.conflict_copies(), [b"mine"]);
}

#[test]
fn ignored_paths_stay_local_at_any_depth() {
    let scene = Scene::with(&[]);
    scene.write(".relayignore", "\u{feff}*.log\r\n\r\n# builds\r\n/out/\r\n!keep.log\r\n");
    scene.write(".gitignore", "by-git\n");
    let ignored = [
        "d/a.log",
        "out/a",
        "d/by-flag",
        "d/.git/HEAD",
        "d/node_modules/m/a",
        "d/.a.swp",
        "d/a~",
        "d/.relay/a",
    ];
    ignored
        .iter()
        .chain(&["d/keep.log", "d/out/a", "by-git", ".env"])
        .for_each(|name| scene.write(name, "1"));
    scene.once(&["--ignore", "by-flag"]).exits(0);
    assert_eq!(
        scene.remote_files(),
        [".gitignore", ".relayignore", "by-git", "d/keep.log", "d/out/a"]
    );
    assert!(ignored.iter().all(|name| scene.has(name)));
}

#[test]
fn gits_rules_count_on_request() {
    let scene = Scene::with(&[]);
    scene.shell("mkdir d; echo built > d/.gitignore; echo 1 > d/built; echo 1 > built");
    scene.once(&["--gitignore"]).exits(0);
    assert_eq!(scene.remote_files(), ["built", "d/.gitignore"]);
}

#[test]
fn a_rule_neither_deletes_nor_freezes_a_synced_file() {
    let scene = Scene::with(&[("out/kept", "1"), ("out/edited", "1"), ("node_modules/m", "1")]);
    scene.sync();
    scene.write(".relayignore", "out/\n");
    scene.write("out/edited", "2");
    scene.sync();
    scene.assert_mirrored();
    assert_eq!((scene.remote_files().len(), scene.remote("out/edited").unwrap()), (4, "2".into()));
}

#[test]
fn a_running_daemon_follows_its_ignore_file() {
    let scene = Scene::with(&[(".relayignore", "draft\n")]);
    let _daemon = scene.daemon(&[]);
    scene.write("draft", "1");
    scene.run(&["flush"]).exits(0);
    assert_eq!(scene.remote("draft"), None);
    scene.write(".relayignore", "");
    scene.run(&["flush"]).exits(1).says("a rule that has gone");
    scene.write("later/draft", "1");
    scene.wait_remote("later/draft", "1");
    scene.run(&["add", "draft"]).exits(0);
    scene.wait_remote("draft", "1");
}

#[test]
fn a_change_lost_in_a_watcher_overflow_is_found() {
    if !crate::scene::require_abilities(&["inotify"]) {
        return;
    }
    let scene = Scene::with(&[]);
    let mut daemon = scene.daemon(&["--interval", "1h"]);
    let queue = fs::read_to_string("/proc/sys/fs/inotify/max_queued_events").unwrap();
    daemon.signal(Signal::SIGSTOP);
    // A write and a close are two events, which the kernel does not merge.
    (0..queue.trim().parse::<usize>().unwrap() / 2 + 1)
        .for_each(|_| scene.append("noise.tmp", "x"));
    scene.write("unseen/a", "1");
    daemon.signal(Signal::SIGCONT);
    scene.wait_remote("unseen/a", "1");
}

#[test]
fn a_file_that_is_deleted_while_its_first_upload_is_in_flight_is_deleted() {
    let scene = Scene::with(&[]);
    let _daemon = scene.daemon(&[]);
    let gate = Gate::default();
    scene.service.fail_next(1, writes, Fault::Hang(gate.clone()));
    scene.write("a", "1");
    wait_until("the upload is in flight", || scene.service.requests().iter().any(writes));
    scene.shell("rm a");
    gate.open();
    scene.run(&["flush"]).exits(0);
    assert_eq!((scene.files(), scene.remote_files()), (vec![], vec![]));
}

#[test]
fn a_brake_on_deletes_holds_up_no_save() {
    let scene = Scene::with(&[("deleted", "1")]);
    let daemon = scene.daemon(&[]);
    let brake = Fault::Refuse {
        status: 429,
        code: "delete_storm_rejected".into(),
        message: "too many deletes".into(),
        retry_after: Some(60),
    };
    scene.service.fail(Route::Delete, brake);
    scene.shell("rm deleted");
    daemon.wait_for_log("too many deletes");
    scene.write("saved", "1");
    scene.wait_remote("saved", "1");
    assert_eq!(scene.service.count(Route::Delete), 1);
}
