//! `wait` and `ready --wait` answer for the present.

use relayfile_fixtures::{Fault, Profile};

use crate::scene::{Process, Scene, fetches};

#[test]
fn ready_wait_catches_up_for_a_caller_that_can_and_goes_by_the_guard_for_another() {
    let scene = Scene::with(&[("task.md", "yesterday's")]);
    scene.sync();
    scene.put("task.md", "today's");
    let mut tokenless = scene.mirror.clone();
    tokenless.token.clear();
    tokenless.run(&["ready", "--wait"]).exits(0);
    assert_eq!(scene.read("task.md").unwrap(), "yesterday's");
    scene.run(&["ready", "--wait"]).exits(0);
    assert_eq!(scene.read("task.md").unwrap(), "today's");
}

#[test]
fn wait_returns_only_when_what_came_before_the_match_is_on_disk() {
    let scene = Scene::on(Profile::Bare);
    let _daemon = scene.daemon(&[]);
    let is_part = |it: &relayfile_fixtures::Request| fetches(it) && it.path().ends_with("part");
    scene.service.fail_when(is_part, Fault::refuse(503, "not yet"));
    ["out/part", "out/DONE"].iter().for_each(|name| scene.put(name, "text"));
    scene.wait_local("out/DONE", "text");
    scene.run(&["wait", "--timeout", "500ms", "out/DONE"]).exits(75);
    let waiting =
        Process::spawn(scene.binary().args(["wait", "DONE", "--local-dir"]).arg(&scene.dir));
    scene.service.clear_faults();
    waiting.wait().exits(0);
    assert!(scene.has("out/part"));
}
