//! Changes on the service reach the disk.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use relayfile_fixtures::{Config, Fault, Profile, Route, workspace};

use crate::scene::{Process, ROOT, Scene, require_root, wait_until};

/// So long that only the WebSocket can explain a prompt change.
const NO_POLLING: [&str; 2] = ["--interval", "1h"];
const POLLING: [&str; 3] = ["--websocket=false", "--interval", "1s"];

fn listening(scene: &Scene) -> Process {
    let daemon = scene.daemon(&NO_POLLING);
    wait_until("a socket is open", || scene.service.open_sockets() == 1);
    daemon
}

#[test]
fn creates_edits_and_deletes_arrive_by_the_socket_and_are_not_sent_back() {
    let scene = Scene::with(&[("edited", "1"), ("d/e/deleted", "1")]);
    let _daemon = listening(&scene);
    scene.wait_state("it listens", |state| state["eventListener"]["status"] == "listening");
    // A socket's content is used only once a poll has followed its opening.
    scene.run(&["flush"]).exits(0);
    scene.service.clear_journal();
    scene.put("edited", "2");
    scene.put("new/empty", "");
    scene.put("new/binary", [0, 0xff]);
    scene.wait_mirrored();
    let mut read = scene.service.sent_paths();
    read.sort();
    assert_eq!(read, ["/repo/new/binary", "/repo/new/empty"], "only a known file comes inline");
    scene.delete_remote("d/e/deleted");
    wait_until("the emptied directories go too", || !scene.has("d"));
    scene.run(&["flush"]).exits(0);
    assert_eq!(scene.service.writes(), []);
}

#[test]
fn a_file_and_a_directory_can_trade_places() {
    let scene = Scene::with(&[("was-file", "1"), ("was-directory/a", "1")]);
    let _daemon = listening(&scene);
    scene.put("was-file/a", "2");
    scene.put("was-directory", "2");
    scene.delete_remote("was-file");
    scene.delete_remote("was-directory/a");
    scene.wait_mirrored();
}

#[test]
fn a_file_takes_the_place_of_a_directory_that_holds_only_empty_ones() {
    let scene = Scene::with(&[("x/last", "1")]);
    let _daemon = listening(&scene);
    scene.shell("mkdir -p x/empty/too");
    scene.delete_remote("x/last");
    scene.put("x", "a file");
    scene.wait_local("x", "a file");
}

#[test]
fn a_reader_never_sees_half_a_file() {
    if !crate::scene::require_abilities(&["exchange"]) {
        return;
    }
    let version = |n: u8| vec![b'a' + n; 200_000];
    let scene = Scene::seeded(Profile::Go, [("a".into(), version(0))]);
    let _daemon = listening(&scene);
    for n in 1..6 {
        scene.put("a", version(n));
        wait_until("the next version is there", || {
            let reads: Vec<_> = (0..20).map(|_| fs::read(scene.path("a")).unwrap()).collect();
            assert!(reads.iter().all(|read| *read == version(n - 1) || *read == version(n)));
            reads.contains(&version(n))
        });
    }
}

#[test]
fn a_broken_socket_resumes_from_the_cursor() {
    let scene = Scene::with(&[("deleted", "1")]);
    let _daemon = listening(&scene);
    scene.service.set_online(false);
    wait_until("the socket is gone", || scene.service.open_sockets() == 0);
    // More than a socket without a cursor is told of.
    scene.delete_remote("deleted");
    scene.service.seed(ROOT, workspace::tiny(150, 1));
    scene.service.set_online(true);
    scene.wait_mirrored();
}

#[test]
fn a_socket_that_has_gone_silent_hides_no_change() {
    let scene = Scene::with(&[]);
    let _daemon = scene.daemon(&["--interval", "1s"]);
    wait_until("a socket is open", || scene.service.open_sockets() == 1);
    scene.service.silence_sockets();
    scene.put("a", "1");
    scene.wait_local("a", "1");
}

#[test]
fn polling_serves_when_sockets_are_off_or_refused() {
    let (off, refused) = (Scene::with(&[]), Scene::with(&[]));
    refused.service.fail(Route::Socket, Fault::raw(404, "this proxy does not upgrade"));
    let _daemons = (off.daemon(&POLLING), refused.daemon(&POLLING[1..]));
    [&off, &refused].iter().for_each(|scene| scene.put("a", "1"));
    [&off, &refused].iter().for_each(|scene| scene.wait_local("a", "1"));
    assert_eq!(off.service.count(Route::Socket), 0);
}

#[test]
fn a_feed_with_no_events_is_polled_at_the_usual_pace() {
    let scene = Scene::with(&[]);
    scene.service.put_silently(&scene.remote_path("a"), "1");
    let _daemon = scene.daemon(&[&POLLING[..], &["--full-pull-min-interval", "1s"]].concat());
    scene.service.clear_journal();
    wait_until("an audit has listed the tree", || scene.service.count(Route::Tree) > 0);
    scene.service.clear_journal();
    let began = Instant::now();
    wait_until("a few polls have come", || scene.service.count(Route::Events) >= 4);
    // A slow machine can only make it longer.
    assert!(began.elapsed() > Duration::from_secs(1), "{:?}", scene.service.requests());
}

#[test]
fn a_path_scoped_token_follows_its_root() {
    let mut scene = Scene::with(&[("deleted", "1")]);
    scene.scope_token_to_root();
    let daemon = listening(&scene);
    scene.put("live", "1");
    scene.wait_local("live", "1");
    daemon.stop().exits(0);
    scene.delete_remote("deleted");
    scene.sync();
    scene.assert_mirrored();
}

#[test]
fn an_announced_file_that_is_not_readable_yet_is_asked_for_again() {
    let scene = Scene::on(Config { max_inline: 0, ..Profile::Bare.into() });
    let _daemon = listening(&scene);
    scene.service.fail_times(Route::Read, 2, Fault::refuse(404, "not found"));
    scene.put("early", "1");
    scene.wait_local("early", "1");
}

#[test]
fn an_old_delete_does_not_remove_a_file_that_exists_again() {
    let scene = Scene::with(&[("a", "1")]);
    scene.sync();
    scene.delete_remote("a");
    scene.put("a", "1");
    scene.sync();
    assert_eq!(scene.read("a").unwrap(), "1");
}

#[test]
fn an_expired_cursor_leads_to_a_full_comparison() {
    let scene = Scene::seeded(Profile::Hosted, workspace::tiny(5, 1));
    scene.sync();
    scene.delete_remote(&scene.files()[0]);
    scene.put("new", "1");
    scene.service.expire_cursors();
    scene.sync();
    scene.assert_mirrored();
    assert_eq!(scene.service.writes(), []);
}

#[test]
fn a_reset_service_that_reuses_revisions_is_noticed() {
    // With as many events as before, or more, the old cursor names an event again.
    for later_events in [0, 1, 5] {
        let scene = Scene::with(&[("a", "before"), ("b", "same")]);
        scene.sync();
        scene.service.forget_everything();
        scene.put("a", "after");
        scene.service.put_silently(&scene.remote_path("b"), "same");
        (0..later_events).for_each(|n| scene.put(&format!("c{n}"), "1"));
        scene.sync();
        assert_eq!(scene.differences(), [""; 0], "with {later_events} later events");
        assert_eq!(scene.service.writes(), []);
    }
}

#[test]
fn a_daemon_notices_a_reset_service() {
    let scene = Scene::with(&[("a", "1"), ("a", "2"), ("a", "3")]);
    let _daemon = listening(&scene);
    scene.service.set_online(false);
    scene.service.forget_everything();
    scene.put("a", "after");
    scene.service.set_online(true);
    scene.wait_local("a", "after");
    scene.put("b", "live again");
    scene.wait_local("b", "live again");
}

#[test]
fn a_full_reconcile_finds_what_no_event_announced() {
    let scene = Scene::with(&[("edited", "1"), ("deleted", "1"), ("kept", "1")]);
    scene.sync();
    scene.service.put_silently(&scene.remote_path("edited"), "2");
    scene.service.delete_silently(&scene.remote_path("deleted"));
    scene.once(&["--full-reconcile"]).exits(0);
    scene.assert_mirrored();
}

#[test]
fn the_periodic_audit_finds_it_too() {
    let scene = Scene::with(&[("a", "1")]);
    let _daemon = scene.daemon(&["--interval", "1s", "--full-pull-min-interval", "1s"]);
    scene.service.put_silently(&scene.remote_path("a"), "2");
    scene.wait_local("a", "2");
}

#[test]
fn an_update_keeps_the_mode_and_owner() {
    if !require_root() || !crate::scene::require_kept(&["cap-chown"]) {
        return;
    }
    let scene = Scene::with(&[("script", "1")]);
    let _daemon = listening(&scene);
    scene.shell("chown 1000:1001 script; chmod 750 script");
    scene.put("script", "2");
    scene.wait_local("script", "2");
    let metadata = scene.path("script").metadata().unwrap();
    assert_eq!((metadata.mode() & 0o7777, metadata.uid(), metadata.gid()), (0o750, 1000, 1001));
}

#[test]
fn a_setgid_root_hands_its_group_and_write_bit_down() {
    if !require_root() || !crate::scene::require_kept(&["cap-chown"]) {
        return;
    }
    let scene = Scene::with(&[("d/a", "1")]);
    scene.shell("chgrp 1001 .; chmod 2775 .");
    scene.sync();
    for name in ["d", "d/a"] {
        let metadata = scene.path(name).metadata().unwrap();
        assert_eq!((metadata.gid(), metadata.mode() & 0o020), (1001, 0o020), "{name}");
    }
}

#[test]
fn listings_that_outlast_the_interval_still_count_as_reconciles() {
    let mut scene = Scene::with(&[("a", "1")]);
    scene.scope_token_to_root();
    let _daemon = scene.daemon(&["--websocket=false", "--interval", "5s"]);
    scene.service.fail(Route::Tree, Fault::Drip(Duration::from_secs(7)));
    scene.run(&["ready", "--wait", "--timeout", "25s", "a"]).exits(0);
}

#[test]
fn files_that_an_acl_no_longer_hides_are_fetched() {
    let scene = Scene::with(&[("hidden/a", "1"), ("shown", "1")]);
    scene.service.restrict(&scene.remote_path("hidden"), &["allow:agent:somebody-else"]);
    scene.sync();
    scene.delete_remote("hidden/.relayfile.acl");
    scene.sync();
    scene.assert_mirrored();
}
