//! Resumed and cloned sandboxes. Where connections fall silent, every time limit is an hour, so only
//! noticing can help.

use relayfile_fixtures::{Fault, Gate, Route};
use serde_json::json;

use super::front::Front;
use crate::scene::{Scene, wait_until, writes};

const PATIENT: [&str; 4] = ["--timeout", "1h", "--interval", "1h"];

fn behind_a_front() -> (Scene, Front) {
    let mut scene = Scene::with(&[("a", "1")]);
    let front = Front::start(&scene, |_| Ok(()));
    scene.mirror.url = format!("http://127.0.0.1:{}", front.port);
    (scene, front)
}

#[test]
fn both_directions_recover_each_time() {
    let (scene, front) = behind_a_front();
    let daemon = scene.daemon(&PATIENT);
    wait_until("a socket is open", || scene.service.open_sockets() == 1);
    for text in ["first", "second"] {
        front.fall_silent();
        scene.write("mine", text);
        scene.put("theirs", text);
        scene.wait_remote("mine", text);
        scene.wait_local("theirs", text);
    }
    daemon.wait_for_log("fell silent");
}

#[test]
fn a_mount_with_no_socket_recovers_too() {
    for flag in ["--websocket=false", "--sync-mode=write-only"] {
        let (scene, front) = behind_a_front();
        let _daemon = scene.daemon(&[&PATIENT[..], &[flag]].concat());
        scene.write("before", "1");
        scene.run(&["flush"]).exits(0);
        front.fall_silent();
        scene.write("after", "2");
        scene.run(&["flush"]).exits(0);
        assert_eq!(scene.remote("after").unwrap(), "2");
    }
}

#[test]
fn a_link_that_drops_everything_shows_before_any_call_has_failed() {
    let (scene, front) = behind_a_front();
    let _daemon = scene.daemon(&PATIENT);
    scene.wait_state("a socket is open", |state| state["eventListener"]["status"] == "listening");
    front.drop_everything();
    scene.wait_state("the silence shows", |state| state["status"] == "offline");
    scene.run(&["status"]).says("nothing comes from the service");
    front.fall_silent();
    scene.wait_state("the link is back", |state| state["status"] == "ready");
}

#[test]
fn a_last_flush_leaves_the_connections_that_an_outage_has_killed() {
    let scene = Scene::with(&[]);
    let (mut is_lost, mut is_cut) = (false, false);
    // The write's connection stays open and dead, while the witness is cut off and then has a successor.
    scene.service.intercept(move |request| match request.route {
        _ if writes(request) && !std::mem::replace(&mut is_lost, true) => {
            Some(Fault::Hang(Gate::default()))
        }
        Route::Health if is_lost && !std::mem::replace(&mut is_cut, true) => {
            Some(Fault::DropBefore)
        }
        _ => None,
    });
    scene.run_script(&[&PATIENT[..], &["--websocket=false"]].concat(), "echo 1 > a").exits(0);
    assert_eq!(scene.remote("a").unwrap(), "1\n");
}

#[test]
fn a_download_that_falls_silent_halfway_is_made_again() {
    let (scene, front) = behind_a_front();
    scene.service.fail_times(Route::Export, 1, Fault::Stall(Gate::default()));
    scene.service.fail(Route::Tree, Fault::Hang(Gate::default()));
    let run = scene.spawn(&[&PATIENT[..], &["--once"]].concat());
    wait_until("the export has begun", || {
        [Route::Export, Route::Health].iter().all(|route| scene.service.count(*route) > 0)
    });
    scene.service.clear_faults();
    front.fall_silent();
    run.wait().exits(0);
    scene.assert_mirrored();
}

#[test]
fn a_service_that_is_only_slow_is_not_sent_a_write_twice() {
    let scene = Scene::with(&[]);
    let _daemon = scene.daemon(&[&PATIENT[..], &["--websocket=false"]].concat());
    let gate = Gate::default();
    scene.service.fail_when(writes, Fault::Late(gate.clone()));
    scene.service.clear_journal();
    scene.write("a", "1");
    wait_until("the witness has answered twice", || scene.service.count(Route::Health) >= 2);
    gate.open();
    scene.run(&["flush"]).exits(0);
    assert_eq!(scene.service.requests().iter().filter(|request| writes(request)).count(), 1);
}

#[test]
fn the_reply_to_a_clones_write_is_not_taken_for_our_own() {
    let scene = Scene::with(&[]);
    let _daemon = scene.daemon(&[]);
    wait_until("a socket is open", || scene.service.open_sockets() == 1);
    let (service, path, mut is_first) = (scene.service.handle(), scene.remote_path("out"), true);
    scene.service.intercept(move |request| {
        (writes(request) && std::mem::take(&mut is_first)).then(|| {
            let result = json!({"path": path, "revision": service.put(&path, "the clone's")});
            Fault::raw(202, json!({"written": 0, "errorCount": 0, "results": [result]}).to_string())
        })
    });
    scene.write("out", "mine");
    wait_until("the clone's bytes are stored", || scene.remote("out").is_some());
    scene.run(&["flush"]);
    scene.wait_mirrored();
    assert!(scene.keeps("mine"));
}
