//! Safeguards stay with their mirror, and `run` does without none.

use super::{SECRET, assert_private};
use crate::scene::Scene;

#[test]
fn a_review_outlasts_later_runs_and_another_state_directory_until_it_is_ended() {
    let mut scene = Scene::with(&[("a", "1"), ("b", "1")]);
    scene.run_script(&["--review"], "echo 2 > a; rm b").exits(1);
    scene.run_script(&[], "true").exits(1);
    scene.mirror.state_dir = scene.outside("other-state");
    scene.spawn(&["--push-local-once"]).wait().exits(1).says("under review");
    assert_eq!(scene.service.writes().len(), 0);
    scene.once(&["--review=false"]).exits(0);
    assert_eq!(scene.remote_files(), ["a"]);
}

#[test]
fn a_teardown_keeps_to_the_rules_and_the_protection_of_the_run() {
    let scene = Scene::with(&[(".gitignore", "by-git*\n"), ("keep/a", "1")]);
    scene.run_script(&["--ignore", "by-flag*", "--protect", "keep"], "true").exits(0);
    scene.shell(&format!("echo {SECRET} | tee by-git > by-flag; rm keep/a"));
    scene.spawn(&["--push-local-once"]).wait().exits(1).says("--protect");
    assert_eq!(scene.remote_files(), [".gitignore", "keep/a"]);
    assert_private(&scene);
}

#[test]
fn run_refuses_a_daemon_that_lacks_what_it_was_given() {
    let scene = Scene::with(&[]);
    let _daemon = scene.daemon(&["--ignore", "a"]);
    for flags in [
        &["--review"][..],
        &["--gitignore"],
        &["--ignore", "b"],
        &["--protect", "c"],
        &["--sync-mode", "pull-only"],
        &["--max-delete", "0.1"],
    ] {
        scene.run_script(flags, "touch ran").exits(1).says(&format!("without {}", flags.join(" ")));
        assert!(!scene.has("ran"));
    }
    scene.run_script(&["--ignore", "a"], "touch ran").exits(0);
    assert_eq!(scene.remote_files(), ["ran"]);
}
