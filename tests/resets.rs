//! A service that has forgotten its files has not deleted them.

use relayfile_fixtures::{Fault, Profile, Route};
use serde_json::json;

use crate::{
    mass_deletes::{FILES, synced},
    scene::{Scene, numbered},
};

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
    let scene = Scene::with(&[("shown", "1")]);
    scene.sync();
    scene
        .service
        .fail(Route::Tree, Fault::raw(200, r#"{"path":"/repo","entries":[],"nextCursor":null}"#));
    scene.once(&["--full-reconcile", "--timeout", "1s"]);
    assert!(scene.has("shown"));
}

/// A mirror that has written and flushed `a`.
fn flushed() -> Scene {
    let scene = Scene::with(&[("seed", "1")]);
    scene.sync();
    scene.write("a", "mine");
    scene.run(&["flush"]).exits(0);
    scene.sync();
    scene
}

#[track_caller]
fn assert_flush_is_true(scene: &Scene, name: &str) {
    let flush = scene.run(&["flush"]);
    assert!(flush.code != Some(0) || scene.remote(name) == scene.read(name), "{flush:?}");
}

#[test]
fn restoring_deletes_sends_back_a_tracked_file_that_matches_a_rule() {
    let scene = Scene::with(&[("a", "plain"), ("data.tmp", "precious")]);
    scene.sync();
    scene.service.forget_everything();
    scene.once(&[]).exits(1);
    scene.run(&["resolve", "--restore-deletes"]).exits(0);
    scene.run(&["flush"]).exits(0);
    scene.assert_mirrored();
}

#[test]
fn an_edit_of_a_tracked_file_that_matches_a_rule_is_sent_after_a_reset() {
    let scene = Scene::with(&[("data.tmp", "old")]);
    scene.sync();
    scene.write("data.tmp", "edited");
    scene.service.forget_everything();
    assert_flush_is_true(&scene, "data.tmp");
}

#[test]
fn one_404_from_the_feed_does_not_hide_a_reset() {
    let scene = flushed();
    scene.service.forget_everything();
    scene.service.fail_times(Route::Events, 1, Fault::raw(404, "404 page not found"));
    scene.once(&[]);
    assert!(scene.keeps("mine"));
}

#[test]
fn a_flush_checks_the_service_again_after_one_404_from_the_feed() {
    let scene = flushed();
    scene.service.fail_times(Route::Events, 1, Fault::raw(404, "404 page not found"));
    scene.run(&["flush"]);
    scene.service.forget_everything();
    assert_flush_is_true(&scene, "a");
}

/// Ids come from one counter for all workspaces, so a new history may begin above the old cursor.
#[test]
fn a_reset_is_noticed_when_the_new_history_begins_above_the_cursor() {
    let scene = flushed();
    scene.service.forget_everything();
    scene.put("theirs", "1");
    let event = json!({
        "eventId": "evt_900", "type": "file.created", "path": "/repo/theirs",
        "revision": "rev_1", "timestamp": "2030-01-01T00:00:00Z",
    });
    scene.service.intercept(move |request| {
        let is_empty = match request.param("cursor") {
            Some(cursor) => cursor == "evt_900" || request.param("direction") == Some("desc"),
            None => false,
        };
        let events = if is_empty { json!([]) } else { json!([event]) };
        let page = json!({ "events": events, "nextCursor": null });
        (request.route == Route::Events).then(|| Fault::raw(200, page.to_string()))
    });
    scene.once(&[]);
    assert!(scene.keeps("mine"));
}

/// A host that dies closes no connection. Its successor has no file, and answers any cursor with nothing.
#[test]
fn a_flush_notices_a_reset_behind_a_silent_socket() {
    let scene = Scene::with(&[("a", "precious")]);
    let _daemon = scene.daemon(&[]);
    scene.wait_state("it listens", |state| state["eventListener"]["status"] == "listening");
    scene.run(&["flush"]).exits(0);
    scene.service.silence_sockets();
    scene.service.delete_silently(&scene.remote_path("a"));
    scene.service.fail(Route::Events, Fault::raw(200, r#"{"events":[],"nextCursor":null}"#));
    assert_flush_is_true(&scene, "a");
}

#[test]
fn a_flush_notices_a_reset_though_every_event_had_expired_before_the_mount() {
    let scene = Scene::with(&[("a", "precious")]);
    scene.service.expire_cursors();
    scene.sync();
    scene.service.forget_everything();
    assert_flush_is_true(&scene, "a");
}

#[test]
fn a_peers_delete_is_no_conflict_after_every_event_has_expired() {
    let scene = Scene::seeded(Profile::Hosted, numbered(10));
    scene.sync();
    scene.delete_remote("d/1");
    scene.service.expire_cursors();
    scene.sync();
    scene.run(&["flush"]).exits(0);
}

#[test]
fn a_flush_does_not_vouch_for_a_service_that_it_cannot_reach() {
    let scene = flushed();
    scene.service.set_online(false);
    scene.run(&["flush", "--timeout", "1s"]).exits(75);
}

#[test]
fn a_version_that_goes_with_no_event_is_kept_and_fails_no_flush() {
    let scene = flushed();
    let before = jiff::Timestamp::now().to_string();
    scene.service.put_silently(&scene.remote_path("a"), "from nowhere");
    scene.once(&["--full-reconcile"]).exits(0);
    scene.run(&["flush"]).exits(0);
    assert_eq!(
        (scene.read("a").unwrap(), scene.conflict_copies()),
        ("from nowhere".into(), vec![])
    );
    scene.run(&["restore", "--to", &before, "a"]).exits(0);
    assert_eq!(scene.read("a").unwrap().trim(), "mine");
}
