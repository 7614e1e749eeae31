//! Mirrors that are copied, moved or cleaned.

use std::fs;

use relayfile_fixtures::Profile;

use crate::scene::{Mirror, Scene, numbered, require_fuse, require_program, wait_until};

/// A synced mirror, and its place in an image once `script` has run.
fn baked(script: &str) -> (Scene, Mirror) {
    let scene = Scene::seeded(Profile::Go, numbered(30));
    scene.sync();
    let copy = scene.peer("copy");
    scene.shell(&format!("cd ..; rmdir copy; {script}"));
    scene.put("d/1", "edited since");
    scene.delete_remote("d/2");
    scene.service.clear_journal();
    (scene, copy)
}

#[test]
fn a_mirror_at_a_new_path_fetches_only_what_has_changed() {
    for (script, keeps_state_dir) in [
        ("cp -a mirror copy; cp -a mirror-state copy-state", false),
        ("cp -r mirror copy; cp -r mirror-state copy-state; rm -r mirror mirror-state", false),
        ("mv mirror copy", false),
        ("mv mirror copy", true),
    ] {
        let (scene, mut copy) = baked(script);
        if keeps_state_dir {
            copy.state_dir = scene.state_dir.clone();
        }
        copy.sync();
        copy.assert_mirrored();
        assert_eq!(scene.service.sent_paths(), ["/repo/d/1"], "{script}");
        assert_eq!((copy.conflict_copies(), scene.service.writes()), (vec![], vec![]), "{script}");
    }
}

#[test]
fn a_copy_sends_its_edits_and_fetches_what_it_left_out() {
    let (scene, copy) = baked("cp -a mirror copy; cp -a mirror-state copy-state; rm copy/d/3");
    copy.write("d/4", "edited in the copy");
    copy.sync();
    assert_eq!(copy.read("d/3").unwrap(), "genuine 3");
    assert_eq!(scene.remote("d/4").unwrap(), "edited in the copy");
    fs::remove_file(copy.path("d/5")).unwrap();
    copy.sync();
    assert_eq!(scene.remote("d/5"), None);
    scene.sync();
    scene.assert_mirrored();
}

#[test]
fn a_copy_without_the_state_does_not_borrow_the_originals() {
    let (scene, mut copy) = baked("cp -a mirror copy");
    copy.state_dir = scene.state_dir.clone();
    copy.write("d/4", "of unknown age");
    copy.sync();
    assert!(copy.keeps("of unknown age") && scene.service.writes().is_empty());
}

const COMMIT: &str =
    "git init -q; git add -A; git -c user.name=a -c user.email=a@example.com commit -qm one";
/// `git add` follows at once, when `.relay/.gitignore` is not back yet.
const CLEAN: &str = "git clean -qfdx; git add -A; [ -z \"$(git status --porcelain)\" ]";

#[test]
fn what_git_cleans_under_a_daemon_stays_gone() {
    for mode in ["poll", "fuse"] {
        if !require_program("git") || (mode == "fuse" && !require_fuse()) {
            return;
        }
        let scene = Scene::with(&[("tracked", "1")]);
        let _daemon = scene.daemon(&["--mode", mode, "--interval", "1h"]);
        wait_until("the mount is up", || mode == "poll" || scene.is_mounted());
        scene.shell(COMMIT);
        for round in 0..2 {
            scene.write("build/junk", round.to_string());
            scene.run(&["flush"]).exits(0);
            scene.shell(CLEAN);
            scene.wait_ready();
            scene.run(&["flush"]).exits(0);
            assert_eq!(scene.remote_files(), ["tracked"]);
        }
    }
}

#[test]
fn a_git_clean_between_runs_is_no_wipe() {
    if !require_program("git") {
        return;
    }
    let scene = Scene::with(&[("tracked", "1")]);
    scene.sync();
    scene.shell(&format!("{COMMIT}; echo junk > junk"));
    scene.sync();
    scene.shell(&format!("{CLEAN}; printf 2 > tracked"));
    scene.run(&["flush"]).exits(0);
    assert_eq!(
        (scene.remote_files(), scene.remote("tracked").unwrap()),
        (vec!["tracked".into()], "2".into())
    );
}

#[test]
fn emptying_the_relay_folder_by_hand_is_still_a_wipe() {
    let scene = Scene::with(&[("a", "1")]);
    scene.sync();
    scene.shell("rm -r ./* .relay/*");
    scene.sync();
    assert_eq!((scene.read("a").unwrap(), scene.service.writes()), ("1".into(), vec![]));
}
