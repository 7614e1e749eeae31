//! Several roots in one process.

use std::fs;

use relayfile_fixtures::Fault;

use super::{modified, text};
use crate::scene::Scene;

const SCOPED: [&str; 4] = ["--local-layout", "scoped", "--remote-path", "/chat/general"];

fn scene() -> Scene {
    let scene = Scene::with(&[("a", "1")]);
    scene.service.put("/chat/general/b", "2");
    scene.service.put("/unwanted/c", "3");
    scene
}

#[test]
fn each_root_has_its_own_state_and_the_parent_answers_for_all() {
    let scene = scene();
    let watched = scene.outside("watched.json");
    scene.once(&[&SCOPED[..], &["--state-file", text(&watched)]].concat()).exits(0);
    assert!(modified(&watched).is_some());
    assert!(
        scene.has("repo/.relay/state.json")
            && scene.has("chat/general/.relay/state.json")
            && !scene.has("unwanted")
    );
    scene.run(&["ready"]).exits(0);
    for live in [false, true] {
        let _daemon = live.then(|| scene.spawn(&SCOPED));
        scene.shell(&format!("echo {live} | tee repo/a > chat/general/b"));
        assert_eq!(scene.run(&["flush", "--json"]).exits(0).stdout.lines().count(), 2);
        for path in ["/repo/a", "/chat/general/b"] {
            assert_eq!(scene.service.text(path).unwrap(), format!("{live}\n"));
        }
        assert_eq!(
            scene.run(&["status", "--json", "chat/general/b"]).json()["remotePath"],
            "/chat/general/b"
        );
    }
}

#[test]
fn one_unfinished_root_keeps_the_parent_from_being_ready() {
    let scene = scene();
    scene
        .service
        .fail_when(|request| request.mentions("/chat/general"), Fault::refuse(503, "down"));
    scene
        .once(&[&SCOPED[..], &["--bootstrap-idle-timeout", "2s"]].concat())
        .exits(75)
        .says("(root /chat/general)");
    assert_eq!(scene.read("repo/a").unwrap(), "1");
    scene.run(&["ready"]).exits(75);
}

#[test]
fn a_symlink_on_the_way_to_a_root_is_not_followed() {
    let scene = scene();
    fs::create_dir(scene.outside("elsewhere")).unwrap();
    scene.shell("ln -s ../elsewhere chat");
    scene.spawn(&SCOPED).wait().exits(1).says("symlink");
    assert_eq!(fs::read_dir(scene.outside("elsewhere")).unwrap().count(), 0);
}
