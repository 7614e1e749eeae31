//! The first sync, and the truth of its claim to be ready.

use std::fs;
use std::time::Duration;

use relayfile_fixtures::{Config, Fault, Gate, Profile, Route, workspace};

use crate::scene::{Process, ROOT, Scene, fetches, wait_until};

const BUDGET: &str = "--bootstrap-max-files-per-cycle";

#[test]
fn every_kind_of_service_is_mirrored_byte_for_byte() {
    for profile in Profile::ALL {
        let scene = Scene::seeded(
            Config { page_size: 40, ..profile.into() },
            workspace::nested(120, 2000, 1),
        );
        scene.put(".hidden/.rc", "\u{feff}dos\r\nnul\0<&>\u{2028}\u{1f980}");
        scene.put("empty", "");
        scene.put("a b/100% + #1?&=.md", "a name that a URL must escape");
        scene.sync();
        scene.assert_mirrored();
        scene.run(&["ready"]).exits(0);
        assert_eq!(scene.service.writes(), [], "{profile:?}");
    }
}

#[test]
fn a_feed_that_has_not_moved_is_drained_in_one_request() {
    let scene = Scene::with(&[("a", "a")]);
    scene.sync();
    assert_eq!(scene.service.count(Route::Events), 2);
}

#[test]
fn the_cheapest_transport_is_chosen() {
    for (profile, most_requests) in
        [(Profile::Go, 30), (Profile::Hosted, 30), (Profile::BulkOnly, 50)]
    {
        let scene = Scene::seeded(profile, workspace::tiny(400, 1));
        scene.sync();
        let requests = scene.service.requests().len();
        assert!(requests <= most_requests, "{requests} requests on {profile:?}");
        assert_eq!(scene.service.sent_paths().len(), 400, "each file travels once on {profile:?}");
    }
}

#[test]
fn a_workspace_too_big_to_export_whole_is_still_mirrored() {
    let scene = Scene::seeded(
        Config { max_export_files: 60, ..Profile::Hosted.into() },
        workspace::tiny(300, 1),
    );
    scene.sync();
    scene.assert_mirrored();
}

#[test]
fn a_tree_deeper_than_the_service_will_list_is_complete() {
    let scene = Scene::on(Profile::BulkOnly);
    scene.put(&format!("{}leaf", "d/".repeat(35)), "deep");
    scene.sync();
    scene.assert_mirrored();
}

#[test]
fn hashes_and_totals_are_optional() {
    let config = Config { hashes: false, totals: false, ..Profile::Hosted.into() };
    let scene = Scene::seeded(config, workspace::tiny(60, 1));
    scene.sync();
    scene.assert_mirrored();
    scene.service.clear_journal();
    scene.once(&["--full-reconcile"]).exits(0);
    assert_eq!((scene.service.sent_paths(), scene.service.writes()), (vec![], vec![]));
}

#[test]
fn an_empty_workspace_is_ready() {
    let scene = Scene::with(&[]);
    scene.sync();
    assert!(scene.is_ready());
}

#[test]
fn only_the_root_is_mirrored() {
    let scene = Scene::with(&[("inside", "1")]);
    scene.service.put(&format!("{ROOT}-sibling/outside"), "2");
    scene.sync();
    assert_eq!(scene.files(), ["inside"]);
}

#[test]
fn one_run_spans_as_many_cycles_as_it_needs() {
    let scene = Scene::seeded(Profile::Go, workspace::tiny(250, 1));
    let mut run = scene.once(&[BUDGET, "100"]).exits(0);
    for line in [
        "bootstrap file budget reached (100 files this cycle, max 100)",
        "mount full-tree traversal summary",
        "files_seen=250",
        "traversal_complete=true",
        "mount sync cycle completed",
        "initial sync: bootstrap complete",
    ] {
        run = run.says(line);
    }
    scene.assert_mirrored();
}

#[test]
fn the_guard_refuses_until_the_last_cycle() {
    for profile in [Profile::Go, Profile::BulkOnly] {
        let scene = Scene::seeded(profile, workspace::tiny(250, 1));
        scene.run(&["ready"]).exits(75);
        for placed in [100, 200] {
            scene.once(&[BUDGET, "100", "--max-cycles", "1"]).exits(75);
            scene
                .run(&["ready"])
                .exits(75)
                .says("relayfile initial sync paused before complete readiness");
            let state = scene.state();
            assert_eq!(
                (scene.files().len(), &state["bootstrap"]["filesSynced"]),
                (placed, &placed.into())
            );
            assert!(state["lastSuccessfulReconcileAt"].is_null());
        }
        scene.once(&[BUDGET, "100", "--max-cycles", "1"]).exits(0);
        scene.run(&["ready"]).exits(0);
        scene.assert_mirrored();
        assert_eq!(scene.service.sent_paths().len(), 250, "each file travels once on {profile:?}");
    }
}

#[test]
fn the_state_says_bootstrapping_before_the_first_reply() {
    let scene = Scene::with(&[("a", "1")]);
    let gate = Gate::default();
    scene.service.fail_when(|_| true, Fault::Hang(gate.clone()));
    let run = scene.spawn(&["--once"]);
    wait_until("a request arrives", || !scene.service.requests().is_empty());
    assert_eq!(scene.state()["status"], "bootstrapping");
    assert!(scene.state()["bootstrap"].is_object() && !run.log().is_empty());
    gate.open();
    run.wait().exits(0);
}

#[test]
fn a_ready_state_names_its_format_and_writer_and_no_file_that_is_in_sync() {
    let scene = Scene::seeded(Profile::Go, workspace::tiny(30, 1));
    let daemon = scene.daemon(&[]);
    let state = scene.wait_state("the status is ready", |state| state["status"] == "ready");
    assert_eq!(state.get("bootstrap"), Some(&serde_json::Value::Null));
    assert_eq!(
        (&state["schemaVersion"], &state["writer"]["pid"]),
        (&1.into(), &daemon.pid().into())
    );
    assert_eq!(state["files"], serde_json::json!({}));
    assert!(!state["timings"].as_object().unwrap().is_empty());
    assert_eq!(scene.read(".relay/.gitignore").unwrap().trim(), "*");
}

#[test]
fn changes_made_during_the_bootstrap_are_on_disk_before_ready() {
    for profile in Profile::ALL {
        let scene = Scene::seeded(profile, workspace::tiny(40, 1));
        scene.put("edited", "old");
        scene.put("deleted", "old");
        let gate = Gate::default();
        scene.service.fail_when(fetches, Fault::Late(gate.clone()));
        let run = scene.spawn(&["--once"]);
        wait_until("content is asked for", || scene.service.requests().iter().any(fetches));
        scene.put("edited", "new");
        scene.put("created", "new");
        scene.delete_remote("deleted");
        gate.open();
        run.wait().exits(0);
        scene.assert_mirrored();
    }
}

#[test]
fn a_token_that_may_not_read_the_feed_misses_no_change_either() {
    let mut scene = Scene::with(&[("edited", "old")]);
    scene.scope_token_to_root();
    let gate = Gate::default();
    scene.service.fail_when(
        |request| request.route == Route::Tree || fetches(request),
        Fault::Late(gate.clone()),
    );
    let run = scene.spawn(&["--once"]);
    wait_until("the listing is asked for", || scene.service.count(Route::Tree) > 0);
    scene.put("edited", "new");
    scene.put("created", "new");
    gate.open();
    run.wait().exits(0);
    scene.assert_mirrored();
}

#[test]
fn a_listing_survives_the_deletion_of_its_cursor() {
    let scene =
        Scene::seeded(Config { page_size: 10, ..Profile::Bare.into() }, workspace::flat(45, 20, 1));
    let (service, mut deletions) = (scene.service.handle(), 0..2);
    scene.service.intercept(move |request| {
        let cursor = request.param("cursor").filter(|cursor| service.get(cursor).is_some())?;
        deletions.next()?;
        service.delete(cursor);
        None
    });
    scene.sync();
    assert_eq!(scene.files().len(), 43);
    scene.assert_mirrored();
}

#[test]
fn a_listing_goes_on_past_an_empty_page() {
    let scene = Scene::on(Config { page_size: 3, ..Profile::Bare.into() });
    (0..9).for_each(|n| scene.put(&format!("hidden/{n}"), "secret"));
    scene.service.restrict(&scene.remote_path("hidden"), &["allow:agent:somebody-else"]);
    scene.put("shown", "public");
    scene.sync();
    assert_eq!(scene.files(), ["shown"]);
}

#[test]
fn one_missing_file_keeps_the_guard_shut_and_holds_up_no_other() {
    let scene = Scene::seeded(Profile::Bare, workspace::tiny(30, 1));
    scene.put("0-stuck", "at last");
    let stuck = scene.remote_path("0-stuck");
    scene
        .service
        .fail_when(move |request| request.mentions(&stuck), Fault::refuse(500, "shard is down"));
    let _daemon = scene.spawn(&[]);
    wait_until("all others are there", || scene.differences() == ["0-stuck"]);
    scene.run(&["ready"]).exits(75);
    scene.service.clear_faults();
    scene.run(&["ready", "--wait"]).exits(0);
    scene.assert_mirrored();
}

#[test]
fn a_transfer_that_advances_outlasts_the_idle_limit() {
    let scene = Scene::with(&[("slow", &"x".repeat(100_000))]);
    scene.service.fail_when(fetches, Fault::Drip(Duration::from_millis(2500)));
    let mut command = scene.mount_command(&["--once", "--timeout", "1s"]);
    Process::run(command.env("RELAYFILE_BOOTSTRAP_IDLE_TIMEOUT", "1s")).exits(0);
    scene.assert_mirrored();
}

#[test]
fn no_more_than_eight_requests_are_in_flight() {
    let scene = Scene::seeded(Profile::Bare, workspace::tiny(40, 1));
    scene.service.fail(Route::Read, Fault::Drip(Duration::from_millis(20)));
    scene.sync();
    assert!(
        (2..=8).contains(&scene.service.peak_in_flight()),
        "{}",
        scene.service.peak_in_flight()
    );
}

#[test]
fn a_later_run_catches_up_from_the_cursor() {
    let scene = Scene::with(&[("kept", "1"), ("edited", "1"), ("d/deleted", "1")]);
    scene.sync();
    scene.put("edited", "2");
    scene.delete_remote("d/deleted");
    scene.service.clear_journal();
    scene.sync();
    scene.assert_mirrored();
    assert_eq!(
        (scene.service.count(Route::Tree), scene.service.sent_paths()),
        (0, vec![scene.remote_path("edited")])
    );
}

#[test]
fn a_later_run_that_cannot_reach_the_service_does_not_succeed() {
    let scene = Scene::with(&[("a", "1")]);
    scene.sync();
    let reconciled = scene.state()["lastSuccessfulReconcileAt"].clone();
    scene.service.set_online(false);
    scene.once(&["--timeout", "500ms"]).exits(75);
    assert_eq!(scene.state()["lastSuccessfulReconcileAt"], reconciled);
}

#[test]
fn a_run_beside_a_daemon_hands_over_and_a_second_daemon_exits() {
    let scene = Scene::with(&[]);
    let daemon = scene.daemon(&["--websocket=false", "--interval", "1h"]);
    let mut stranger = scene.mirror.clone();
    (stranger.home, stranger.state_dir) =
        (scene.outside("other-home"), scene.outside("other-state"));
    fs::create_dir(&stranger.home).unwrap();

    stranger.spawn(&[]).wait().exits(1);
    scene.put("new", "1");
    stranger.sync();
    scene.assert_mirrored();
    assert_eq!(scene.state()["writer"]["pid"], daemon.pid());
}
