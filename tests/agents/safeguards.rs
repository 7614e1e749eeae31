//! `--protect`, conflicts that outlive the sandbox, and warnings about what is being sent.

use super::{daemon, faces, on_collision_course};
use crate::scene::{Scene, require_program, wait_until};

#[test]
fn a_protected_file_is_neither_deleted_nor_renamed_away_until_somebody_says_so() {
    let scene = Scene::with(&[("linear/1", "one"), ("linear/2", "two"), ("notes", "n")]);
    let mount = daemon(&scene, &[], &["--protect", "linear/**"]);
    scene.shell("rm linear/1 notes; mv linear/2 moved");
    scene.run(&["flush"]).exits(1).says("--protect");
    mount.crash();
    scene.run(&["flush"]).exits(1);
    assert_eq!(scene.remote_files(), ["linear/1", "linear/2", "moved"]);
    scene.run(&["resolve", "--restore-deletes"]).exits(0);
    scene.assert_mirrored();
    // Fetching it again has not made it new.
    assert!(!scene.run(&["log"]).exits(0).stdout.contains("linear"));

    scene.shell("rm linear/1");
    scene.run(&["flush"]).exits(1);
    scene.run(&["resolve", "--confirm-deletes"]).exits(0);
    assert_eq!(scene.remote_files(), ["linear/2", "moved"]);
}

#[track_caller]
fn assert_both_are_stored(scene: &Scene) {
    let names = scene.remote_files();
    assert!(names[0].starts_with("a.conflict-") && names[0].ends_with(".md"), "{names:?}");
    let texts: Vec<_> = names.iter().map(|name| scene.remote(name).unwrap()).collect();
    assert_eq!(texts, ["mine\n", "theirs\n"]);
}

#[test]
fn both_sides_of_a_conflict_are_stored_on_request() {
    for arguments in
        [&["flush", "--conflicts", "both"][..], &["resolve", "--keep", "both", "--all"]]
    {
        let scene = on_collision_course();
        scene.run(&["flush"]).exits(1);
        scene.run(arguments).exits(0);
        assert_both_are_stored(&scene);
    }
    let scene = on_collision_course();
    let mount = scene.spawn(&["--conflicts", "both"]);
    wait_until("the daemon has sent the copy", || scene.remote_files().len() == 2);
    mount.stop().exits(0);
    assert_both_are_stored(&scene);
}

#[test]
fn a_conflict_name_that_would_stay_local_settles_nothing() {
    let scene = on_collision_course();
    scene.write(".relayignore", "*.md\n");
    scene.run(&["flush", "--conflicts", "both"]).exits(1);
    assert_eq!(scene.conflict_copies(), [b"mine\n"]);
    scene.write("a.md", "mine and theirs\n");
    scene.run(&["resolve", "--keep", "merged", "a.md"]).exits(0);
    assert_eq!(scene.remote("a.md").unwrap(), "mine and theirs\n");
}

#[test]
fn an_import_says_what_it_sent_and_what_it_kept() {
    let scene = Scene::with(&[]);
    scene.shell("touch a b");
    let import = scene.sync().says("sent 2 files");
    assert!(!import.log.contains("check --remote-path"), "{}", import.log);
    scene.shell("mkdir node_modules; touch node_modules/x");
    scene.run(&["flush"]).exits(0).says("keep local, such as node_modules");
    scene.run(&["status", "node_modules/x"]).exits(0).says("`node_modules` among the defaults");
}

#[test]
fn a_conflict_copy_outlasts_git_clean_and_still_fails_the_flush() {
    if !require_program("git") {
        return;
    }
    let cases = faces().into_iter().map(|face| (Some(face), ""));
    for (face, lacks) in cases.chain([(None, ""), (None, "links")]) {
        let scene = on_collision_course().without(lacks);
        let _mount = face.map(|face| daemon(&scene, face, &["--history-max-size", "0"]));
        scene.run(&["flush"]).exits(1);
        for _ in 0..2 {
            scene.shell("git init -q; git add -A; git clean -qfdx");
            scene.run(&["flush"]).exits(1).says("conflict");
            assert_eq!(scene.conflict_copies(), [b"mine\n"]);
        }
        // A flush comes when git has removed the copy, and not yet the rest.
        scene.shell("rm -r .relay/conflicts");
        scene.run(&["flush"]).exits(0);
        scene.shell("git clean -qfdx");
        scene.run(&["flush"]).exits(1);

        scene.run(&["resolve", "--keep", "remote", "--all"]).exits(0);
        scene.shell("git clean -qfdx");
        scene.run(&["flush"]).exits(0);
    }
}
