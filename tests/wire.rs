//! Links that are slow or hang, and fronts that compress.

use std::time::Duration;

use relayfile_fixtures::{Config, Fault, Gate, Profile, Route, workspace};

use crate::scene::{Scene, numbered, wait_until, writes};

/// Files of 9 KB that compress well.
fn repetitive(count: usize) -> impl Iterator<Item = (String, Vec<u8>)> {
    (0..count).map(|n| (format!("d{}/{n}.md", n % 9), format!("line {n:03}\n").repeat(1000).into()))
}

fn behind_a_front(profile: Profile) -> Config {
    Config { compresses: true, ..profile.into() }
}

#[test]
fn every_transport_takes_compressed_replies() {
    for profile in Profile::ALL {
        let scene = Scene::seeded(behind_a_front(profile), repetitive(100));
        scene.sync();
        scene.assert_mirrored();
        let bytes = scene.service.bytes_down();
        assert!(bytes < 100_000, "{bytes} bytes on {profile:?}");
    }
}

#[test]
fn one_request_that_hangs_is_tried_again_within_the_same_run() {
    let scene = Scene::seeded(Profile::Go, numbered(3));
    scene.service.fail_times(Route::Events, 1, Fault::Hang(Gate::default()));
    scene.once(&["--timeout", "3s"]).exits(0).says("after 3s of silence");

    scene.write("report.bin", workspace::noise(600_000, 1));
    scene.service.fail_next(1, writes, Fault::Hang(Gate::default()));
    scene.spawn(&["--push-local-once", "--timeout", "3s"]).wait().exits(0);
    scene.assert_mirrored();
}

#[test]
fn a_service_that_is_slow_every_time_gets_the_longer_limit() {
    let scene = Scene::with(&[]);
    let daemon = scene.daemon(&["--timeout", "1s"]);
    scene.service.fail_when(writes, Fault::Hang(Gate::default()));
    scene.write("a", "text");
    daemon.wait_for_log("after 4s of silence");
}

#[test]
fn a_limit_that_was_asked_for_holds_from_the_first_try() {
    let scene = Scene::with(&[]);
    let daemon = scene.daemon(&["--timeout", "1s", "--outbox-timeout", "2s"]);
    scene.service.fail_when(writes, Fault::Hang(Gate::default()));
    scene.write("a", "text");
    wait_until("the upload is given up", || daemon.log().contains("(fs/bulk)"));
    assert!(daemon.log().contains("after 2s of silence"), "{}", daemon.log());
}

/// The socket's buffer takes the whole body at once, and drains for several times the limit.
#[test]
fn an_upload_that_advances_is_never_given_up() {
    let config =
        Config { megabits: Some(1.0), round_trip: Duration::from_millis(10), ..Profile::Go.into() };
    let scene = Scene::on(config);
    scene.sync();
    scene.write("report.bin", workspace::noise(750_000, 1));
    scene.spawn(&["--push-local-once", "--timeout", "2s"]).wait().exits(0);
    scene.assert_mirrored();
    assert_eq!(scene.service.requests().iter().filter(|request| writes(request)).count(), 1);
}
