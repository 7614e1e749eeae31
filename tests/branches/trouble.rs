//! Expiry, lost replies, wipes, and what a fork should not hold.

use relayfile_fixtures::{Config, Fault, Profile, Route, workspace};

use super::{FIX, desk, listed};
use crate::scene::{Scene, wait_until};

#[test]
fn a_bad_name_and_a_service_without_forks_are_refused() {
    let scene = Scene::on(Profile::Hosted);
    for name in ["a/b", "two words", &"x".repeat(65)] {
        scene.once(&["--branch", name]).exits(2);
        scene.run(&["revert", name]).exits(2);
    }
    assert_eq!(scene.run_script(&FIX, "echo started").exits(1).says("--review").stdout, "");
    scene.spawn(&FIX).wait().exits(1).says("--review");
    assert!(!scene.is_ready());
}

#[test]
fn a_fork_that_has_vanished_is_stored_again_and_never_taken_for_an_empty_branch() {
    let scene = Scene::with(&[]);
    scene.run_script(&FIX, "echo work > a").exits(0);
    scene.service.lose_forks_with(&scene.remote_path("a"));
    let fresh = scene.peer("fresh");
    fresh.once(&FIX).exits(1).says("has expired");
    assert!(!fresh.is_ready());
    assert_eq!(listed(&scene), ["fix lost 0"]);
    scene.run(&["flush"]).exits(0);
    assert_eq!(desk(&scene).read("a").unwrap(), "work\n");
}

#[test]
fn a_daemon_renews_it_with_the_changes_of_other_sandboxes() {
    let scene = Scene::on(Config { max_fork_seconds: 2, ..Profile::Go.into() });
    scene.put("a", "a\n");
    let _daemon = scene.daemon(&FIX);
    scene.peer("other").run_script(&FIX, "echo work >> a").exits(0);
    let expiry = || scene.state()["branch"]["expiresAt"].as_str()?.parse::<jiff::Timestamp>().ok();
    let first = expiry().unwrap();
    wait_until("it is renewed", || expiry() > Some(first));
    wait_until("the old fork is dropped", || scene.service.in_forks().matches("work").count() == 1);
    assert_eq!(desk(&scene).read("a").unwrap(), "a\nwork\n");
}

#[test]
fn a_lost_reply_makes_no_conflict_and_an_outage_no_success() {
    let scene = Scene::with(&[("a", "a\n")]);
    scene.once(&FIX).exits(0);
    scene.service.fail_times(Route::Bulk, 1, Fault::DropAfter);
    for text in ["one\n", "two\n"] {
        scene.write("a", text);
        scene.run(&["flush"]).exits(0);
    }
    scene.write("a", "three\n");
    scene.service.fail(Route::Bulk, Fault::DropAfter);
    scene.run(&["flush", "--timeout", "500ms"]).exits(75);
    scene.service.clear_faults();
    scene.write("a", "four\n");
    scene.run(&["flush"]).exits(0);
    assert_eq!(desk(&scene).read("a").unwrap(), "four\n");
}

#[test]
fn a_wiped_mirror_gets_the_branch_again_and_drops_none_of_it() {
    let scene = Scene::with(&[("a", "a\n"), ("gone", "g\n")]);
    scene.run_script(&FIX, "echo work >> a; echo new > b; rm gone").exits(0);
    scene.shell("rm -r .relay *");
    scene.once(&FIX).exits(0);
    for mirror in [&*scene, &desk(&scene)] {
        assert_eq!(mirror.shell("cat *").stdout, "a\nwork\nnew\n");
    }
}

#[test]
fn a_mirror_with_one_branchs_changes_takes_no_other_and_leaves_it_under_review() {
    let scene = Scene::with(&[]);
    scene.run_script(&FIX, "echo work > a").exits(0);
    scene.once(&["--branch", "other"]).exits(1).says("has the changes of branch fix");
    scene.once(&["--branch="]).exits(0);
    scene.run(&["flush"]).exits(1).says("under review");
    assert!(scene.service.writes().is_empty());
}

#[test]
fn a_file_whose_base_does_not_fit_goes_without_and_one_too_large_fails_the_flush() {
    let scene = Scene::on(Config { max_body: 100_000, ..Profile::Go.into() });
    let text = |seed| {
        workspace::noise(40_000, seed).iter().map(|it| format!("{it:02x}")).collect::<String>()
    };
    scene.put("a", text(1));
    scene.once(&FIX).exits(0);
    scene.write("a", text(2));
    scene.run(&["flush"]).exits(0);
    scene.write("large", text(3).repeat(2));
    scene.run(&["flush"]).exits(1).says("large");
    assert_eq!(desk(&scene).read("a").unwrap(), text(2));

    let _daemon = scene.daemon(&[]);
    scene.write("small", "is not held up");
    wait_until("it is stored", || scene.service.in_forks().contains("is not held up"));
}

#[test]
fn what_is_damaged_newer_or_leads_outside_is_refused_with_nothing_changed() {
    for (name, text, cause) in [
        ("b", "no envelope", "is damaged"),
        ("b", "{\"format\":2}\n", "newer relayfile-mount"),
        (".relay/branch/.relay/state.json", "", "which no mirror can hold"),
    ] {
        let scene = Scene::with(&[("a", "a\n")]);
        scene.run_script(&FIX, "echo work | tee a b").exits(0);
        scene.service.damage_in_forks(&scene.remote_path("a"), &scene.remote_path(name), text);
        let fresh = scene.peer("fresh");
        fresh.once(&FIX).exits(1).says(cause);
        assert!(!fresh.is_ready() && fresh.read("a").is_none_or(|text| text == "a\n"));
        fresh.run(&["discard", "fix"]).exits(0);
    }
}
