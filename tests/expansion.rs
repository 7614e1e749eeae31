//! Short replies that expand without end, on every kind of route, while the binary has 256 MiB.

use std::{fs, io, os::unix::process::CommandExt};

use nix::sys::resource::{Resource, setrlimit};
use relayfile_fixtures::{Config, Fault, Profile, Route};
use serde_json::json;

use crate::scene::{Finished, Process, Scene, numbered};
use crate::wire::is_tar;

const MEMORY_CAP: u64 = 256 << 20;

/// An allocation past the cap aborts the process, which no expected exit code hides.
fn capped(scene: &Scene, arguments: &[&str]) -> Finished {
    let mut command = scene.mount_command(arguments);
    let cap = || setrlimit(Resource::RLIMIT_DATA, MEMORY_CAP, MEMORY_CAP).map_err(io::Error::from);
    // SAFETY: the closure makes one system call, and allocates nothing.
    unsafe { command.pre_exec(cap) };
    Process::run(&mut command)
}

fn endless_text(status: u16, field: &str) -> Fault {
    Fault::expanding(status, format!(r#"{{"{field}":""#).as_bytes(), b"a")
}

/// Well under the limit in bytes.
fn countless(list: &str, item: &str) -> Fault {
    let items = format!("{item},").repeat((15 << 20) / (item.len() + 1));
    Fault::raw(200, format!(r#"{{"{list}":[{items}{item}]}}"#))
}

/// The first request on `route` meets the fault, in a run that has files to fetch, send and delete.
#[track_caller]
fn outlives(profile: Profile, route: Route, fault: Fault) {
    let scene = Scene::seeded(profile, numbered(40));
    if route.writes() {
        scene.sync();
        scene.write("new", "text");
        fs::remove_file(scene.path("d/1")).unwrap();
    }
    scene.service.fail_times(route, 1, fault);
    capped(&scene, &["--once"]).exits(0);
    assert!(scene.service.count(route) > 0, "{route:?} was never asked");
    scene.assert_mirrored();
}

#[test]
fn an_answer_or_a_refusal_that_never_ends_is_given_up() {
    for route in [Route::Health, Route::Events, Route::Tree, Route::Bulk, Route::Delete] {
        outlives(Profile::Go, route, endless_text(200, "x"));
        outlives(Profile::Go, route, endless_text(503, "message"));
    }
    outlives(Profile::Go, Route::Export, Fault::expanding(200, br#"[{"content":""#, b"a"));
}

#[test]
fn an_answer_of_countless_small_values_is_given_up() {
    for (route, list, item) in [
        (Route::Health, "features", r#""""#),
        (Route::Events, "events", "0"),
        (Route::Tree, "entries", r#"{"path":"","type":""}"#),
        (Route::Bulk, "results", "{}"),
        (Route::Bulk, "dedupedFiles", r#"{"":0}"#),
    ] {
        outlives(Profile::Go, route, countless(list, item));
    }
}

/// Any two would pass the cap together.
#[test]
fn reads_that_expand_at_once_share_the_memory() {
    let batch = Fault::expanding(200, br#"{"files":[{"content":""#, b"a");
    for (profile, route, files, fault) in [
        (Profile::Bare, Route::Read, 8, endless_text(200, "content")),
        (Profile::BulkOnly, Route::BulkRead, 256, batch),
    ] {
        let scene = Scene::seeded(profile, numbered(files));
        scene.service.fail_times(route, 3, fault);
        let run = capped(&scene, &["--once"]).exits(0);
        // A file that the service shows to be too large is named, and not mirrored.
        assert_eq!(scene.files().len() + scene.skipped().len(), files, "{run:?}");
    }
}

#[test]
fn a_tar_that_never_ends_gives_way_to_reads() {
    let member = |size: usize| {
        let mut header = tar::Header::new_gnu();
        header.set_size(size as u64);
        header.set_cksum();
        header.as_bytes().to_vec()
    };
    let strangers = [member(1 << 20), vec![0; 1 << 20]].concat();
    for fault in
        [Fault::expanding(200, &member(1 << 32), b"a"), Fault::expanding(200, b"", &strangers)]
    {
        let config = Config { max_export_bytes: 1, ..Profile::Hosted.into() };
        let scene = Scene::seeded(config, numbered(40));
        scene.service.fail_when(is_tar, fault);
        capped(&scene, &["--once"]).exits(0);
        assert!(scene.service.requests().iter().any(is_tar));
        scene.assert_mirrored();
    }
}

#[test]
fn a_new_token_that_never_ends_is_given_up() {
    let scene = Scene::with(&[("a", "1")]);
    let (token, url) = (scene.service.refresh_token(), scene.service.refresh_url());
    let file = scene.outside("credentials.json");
    let credentials = json!({ "token": scene.token, "refreshToken": token, "refreshUrl": url });
    fs::write(&file, credentials.to_string()).unwrap();
    scene.service.rotate_tokens();
    scene.service.fail_times(Route::Refresh, 1, endless_text(200, "accessToken"));
    capped(&scene, &["--once", "--creds-file", file.to_str().unwrap()]).exits(0);
    assert_eq!(scene.service.count(Route::Refresh), 2);
}

#[test]
fn word_of_the_providers_that_never_ends_is_asked_for_again() {
    for (route, files) in [(Route::Op, 1), (Route::Ops, 20)] {
        let scene = Scene::with(&[]);
        numbered(files).for_each(|(name, bytes)| scene.write(&name, bytes));
        scene.sync();
        let before = scene.service.count(route);
        scene.service.set_op_status("succeeded");
        scene.service.fail_times(route, 1, endless_text(200, "status"));
        capped(&scene, &["flush", "--delivered"]).exits(0);
        assert!(scene.service.count(route) > before, "{route:?} was never asked");
    }
}

#[test]
fn a_fork_whose_answer_never_ends_publishes_nothing() {
    let scene = Scene::with(&[]);
    scene.once(&["--review"]).exits(0);
    scene.write("a", "1");
    scene.service.fail(Route::OpenFork, endless_text(200, "forkId"));
    let run = capped(&scene, &["publish", "--review"]).says("passes the limit");
    assert!(matches!(run.code, Some(1 | 75)) && scene.remote_files().is_empty(), "{run:?}");
}
