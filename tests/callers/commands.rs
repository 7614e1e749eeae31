//! Commands need only the directory, and trust nothing in it with a token.

use std::fs;

use relayfile_fixtures::{Fault, Gate, Profile, Route};

use super::text;
use crate::scene::{Process, Scene, numbered, wait_until};

#[test]
fn ready_can_wait_for_a_mount_that_has_yet_to_start() {
    let scene = Scene::with(&[("a", "1")]);
    fs::remove_dir(&scene.dir).unwrap();
    scene.run(&["ready", "--timeout", "50ms"]).exits(75).says("paused before complete readiness");
    let guard = Process::spawn(scene.binary().args([
        "ready",
        "--wait",
        "--json",
        "--local-dir",
        text(&scene.dir),
    ]));
    scene.sync();
    assert_eq!(guard.wait().exits(0).json()["verdict"], "done");
}

#[test]
fn ready_does_not_vouch_for_a_mirror_of_another_workspace() {
    let scene = Scene::with(&[("a", "1")]);
    scene.sync();
    scene.spawn(&["ready"]).wait().exits(0);
    let mut other = scene.mirror.clone();
    other.workspace += "2";
    for command in [&["ready", "--wait"][..], &["ready", "a"]] {
        other.spawn(command).wait().exits(1).says("mirrors");
    }
}

#[test]
fn ready_with_a_path_waits_for_the_mount_where_it_cannot_fetch() {
    let scene = Scene::with(&[("a", "1")]);
    scene.write(".relay/state.json", r#"{"bootstrap":{"filesSynced":0}}"#);
    scene.run(&["ready", "a"]).exits(75).says("not ready").says("cannot tell how");
}

#[test]
fn ready_with_paths_answers_for_them_alone() {
    for live in [true, false] {
        let scene = Scene::on(Profile::Bare);
        scene.put("stuck", "never");
        scene.put("wanted/a", "1");
        let stuck = scene.remote_path("stuck");
        scene
            .service
            .fail_when(move |request| request.path() == stuck, Fault::Hang(Gate::default()));
        let daemon = scene.spawn(&[]);
        scene.wait_state("it has begun", |state| state["status"] == "bootstrapping");
        scene.run(&["ready", "--wait", "wanted"]).exits(0);
        let _daemon = live.then_some(daemon);
        for spelling in ["wanted/a", "/repo/wanted", text(&scene.path("wanted"))] {
            scene.run(&["ready", spelling]).exits(0);
        }
        assert_eq!(scene.read("wanted/a").unwrap(), "1");
        scene.run(&["ready", "--timeout", "200ms", "stuck"]).exits(75);
        scene.run(&["ready"]).exits(75);
        scene.run(&["ready", "../outside"]).exits(2);
    }
}

#[test]
fn ready_with_a_path_does_not_wait_for_a_hung_bulk_read_that_holds_it() {
    let scene = Scene::seeded(Profile::BulkOnly, numbered(10));
    let batch = ["d/0", "d/1"].map(|name| scene.remote_path(name));
    scene.service.fail_when(
        move |request| batch.iter().all(|path| request.mentions(path)),
        Fault::Hang(Gate::default()),
    );
    let _daemon = scene.spawn(&["--timeout", "1h"]);
    wait_until("the bulk read hangs", || scene.service.count(Route::BulkRead) > 0);
    scene.run(&["ready", "--wait", "d/1"]).exits(0);
    assert!(scene.has("d/1") && !scene.has("d/0"));
}

#[test]
fn a_command_keeps_the_mounts_settings_and_credentials_file() {
    let mut scene = Scene::with(&[]);
    let credentials = scene.outside("credentials.json");
    fs::write(
        &credentials,
        format!(r#"{{"token":"{}"}}"#, std::mem::take(&mut scene.mirror.token)),
    )
    .unwrap();
    scene.once(&["--ignore", "*.log", "--creds-file", text(&credentials)]).exits(0);
    scene.shell("echo 1 > kept.log; echo 2 > sent");
    scene.run(&["flush"]).exits(0);
    assert_eq!(scene.remote_files(), ["sent"]);
}

#[test]
fn a_flush_without_a_token_or_a_mirror_does_not_succeed() {
    let mut scene = Scene::with(&[]);
    scene.run(&["flush"]).exits(1).says("is not a mirror");
    scene.sync();
    scene.write("a", "1");
    scene.mirror.token.clear();
    scene.run(&["flush"]).exits(77).says("RELAYFILE_TOKEN");
}

#[test]
fn an_edited_identity_cannot_send_the_token_to_another_service() {
    let (scene, other) = (Scene::with(&[]), Scene::with(&[]));
    scene.sync();
    other.sync();
    other.service.clear_journal();
    fs::copy(other.path(".relay/identity.json"), scene.path(".relay/identity.json")).unwrap();
    scene.run(&["flush"]).exits(1).says("another directory");
    assert!(other.service.requests().is_empty());
}

#[test]
fn status_says_whether_a_process_stands_behind_the_state() {
    let scene = Scene::with(&[("a", "1")]);
    let daemon = scene.daemon(&[]);
    let summary = scene.run(&["status", "--json"]).exits(0).json();
    assert!(summary["ready"] == true && summary["running"] == true, "{summary}");
    daemon.stop().exits(0);
    scene.run(&["status"]).exits(0).says("every file had arrived").says("none answers");
}

#[test]
fn verify_without_a_daemon_changes_nothing() {
    let scene = Scene::with(&[("a", "1")]);
    scene.sync();
    scene.write("a", "2");
    let before = scene.state();
    assert_eq!(scene.run(&["verify", "--json"]).json()["paths"].as_array().unwrap().len(), 1);
    assert_eq!((scene.state(), scene.remote("a").unwrap()), (before, "1".into()));
}
