//! A teardown stores our side of a conflict, where a new file can do no harm.

use crate::scene::{Scene, wait_until};

/// A mirror of the whole workspace, in which `name` has lost "mine" to a peer's "theirs".
fn conflicted(name: &str, flags: &[&str]) -> Scene {
    let mut scene = Scene::with(&[]);
    scene.mirror.root = "/".into();
    scene.put(name, "base\n");
    scene.once(flags).exits(0);
    scene.write(name, "mine\n");
    scene.put(name, "theirs\n");
    scene.once(flags).exits(0);
    scene
}

fn has_our_side(scene: &Scene) -> bool {
    scene.remote_files().iter().any(|name| scene.remote(name).unwrap() == "mine\n")
}

#[test]
fn every_way_of_leaving_stores_our_side() {
    for mode in ["--push-local-once", "--flush-outbox-once", "run", "SIGTERM"] {
        let scene = conflicted("github/repos/o/r/contents/a.md", &[]);
        match mode {
            "run" => scene.run_script(&[], "true"),
            "SIGTERM" => scene.daemon(&[]).stop(),
            _ => scene.spawn(&[mode]).wait(),
        }
        .exits(0);
        assert!(has_our_side(&scene), "{mode}");
        scene.assert_mirrored();
    }
}

#[test]
fn a_copy_that_could_do_harm_stays_and_fails_the_flush() {
    for (name, flags, why) in [
        ("linear/issues/1.json", &[][..], "a command to a provider"),
        ("a.md", &["--review"], "sends nothing by itself"),
        ("own.md", &[], "own permissions"),
    ] {
        let scene = conflicted(name, flags);
        scene.service.put_with_permissions("/own.md", "theirs\n", &["allow:agent:agent"]);
        scene.spawn(&["--flush-outbox-once"]).wait().exits(1).says(why);
        assert!(!has_our_side(&scene) && scene.conflict_copies() == [b"mine\n"], "{name}");
    }
}

#[test]
fn hold_keeps_a_copy_through_any_teardown() {
    let scene = conflicted("a.md", &[]);
    scene.spawn(&["--push-local-once", "--conflicts", "hold"]).wait().exits(1);
    let daemon = scene.daemon(&["--conflicts", "hold"]);
    wait_until("the daemon answers", || scene.run(&["status", "--json"]).json()["running"] == true);
    scene.spawn(&["--push-local-once"]).wait().exits(1);
    daemon.stop().exits(75);
    assert!(!has_our_side(&scene));
}

#[test]
fn a_merge_that_breaks_its_format_is_a_conflict() {
    let scene = Scene::with(&[("result.json", "")]);
    scene.sync();
    scene.write("result.json", "{\"by\": \"me\"}\n");
    scene.put("result.json", "{\"by\": \"peer\"}\n");
    scene.run(&["flush"]).exits(1).says("conflict");
    assert_eq!(scene.remote("result.json").unwrap(), "{\"by\": \"peer\"}\n");
}

#[test]
fn diff_names_a_conflict_that_it_cannot_show() {
    conflicted("a.md", &["--review"]).run(&["diff"]).exits(1).says("a.md: its local version");
}
