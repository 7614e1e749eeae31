//! A service that has forgotten its files has not deleted them.

use relayfile_fixtures::{Fault, Profile, Route};

use crate::guards::{FILES, synced};
use crate::scene::{Scene, numbered};

#[test]
fn a_service_that_lost_everything_does_not_empty_the_mirror() {
    let scene = synced();
    scene.service.forget_everything();
    scene.once(&["--timeout", "1s"]);
    assert_eq!(
        (scene.files().len(), scene.state()["heldDeletes"]["remote"].as_u64()),
        (FILES, Some(60))
    );
}

/// A synced mirror of a hosted service that has since lost everything, and calls the old cursor expired.
fn after_hosted_reset(files: usize) -> Scene {
    let scene = Scene::seeded(Profile::Hosted, numbered(files));
    scene.sync();
    scene.service.forget_everything();
    scene.service.fail_next(
        1,
        |request| request.route == Route::Events && request.param("cursor").is_some(),
        Fault::refuse(410, "cursor has expired"),
    );
    scene
}

#[test]
fn a_reset_that_looks_like_an_expired_cursor_costs_no_file_of_a_small_mirror() {
    let scene = after_hosted_reset(10);
    scene.once(&[]);
    assert!((0..10).all(|n| scene.keeps(&format!("genuine {n}"))));
}

#[test]
fn a_flush_does_not_vouch_for_files_that_a_reset_service_has_lost() {
    let scene = after_hosted_reset(50);
    let flush = scene.run(&["flush"]);
    assert!(flush.code != Some(0) || scene.remote_files().len() == 50, "{flush:?}");
}

#[test]
fn a_reset_is_noticed_in_a_workspace_that_was_empty_when_first_mounted() {
    let scene = Scene::with(&[]);
    scene.sync();
    scene.write("a", "mine");
    scene.run(&["flush"]).exits(0);
    scene.service.forget_everything();
    scene.run(&["flush"]).exits(1);
    scene.once(&[]).exits(1);
    assert_eq!(scene.read("a").unwrap(), "mine");
}

#[test]
fn a_reset_costs_no_file_though_the_feed_never_showed_an_event() {
    let scene = Scene::with(&[]);
    scene.sync();
    scene.service.fail(Route::Events, Fault::raw(200, r#"{"events":[],"nextCursor":null}"#));
    scene.write("a", "mine");
    scene.run(&["flush"]).exits(0);
    scene.service.forget_everything();
    scene.once(&[]).exits(1);
    assert_eq!(scene.read("a").unwrap(), "mine");
}

#[test]
fn a_file_missing_from_a_listing_is_kept_unless_a_404_confirms_it() {
    let scene = Scene::with(&[("hidden/a", "1"), ("shown", "1")]);
    scene.sync();
    scene.service.restrict(&scene.remote_path("hidden"), &["allow:agent:somebody-else"]);
    scene.once(&["--full-reconcile", "--timeout", "1s"]);
    assert!(scene.has("hidden/a"));

    scene
        .service
        .fail(Route::Tree, Fault::raw(200, r#"{"path":"/repo","entries":[],"nextCursor":null}"#));
    scene.once(&["--full-reconcile", "--timeout", "1s"]);
    assert!(scene.has("shown"));
}
