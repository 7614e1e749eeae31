//! No flag that promises behaviour is silently ignored.

use std::{fs, os::unix::fs::MetadataExt, process::Command};

use relayfile_fixtures::{Config, Fault, Gate, Profile, Route};

use super::text;
use crate::scene::{Process, Scene, fetches, require_fuse, require_root, wait_until};

#[test]
fn each_one_way_mode_moves_nothing_the_other_way() {
    for (mode, local, remote) in [
        ("pull-only", &["mine", "theirs"][..], &["theirs"][..]),
        ("write-only", &["mine"], &["mine", "theirs"]),
    ] {
        let scene = Scene::with(&[("theirs", "1")]);
        scene.write("mine", "2");
        scene.once(&["--sync-mode", mode]).exits(0);
        assert_eq!(scene.files(), local, "{mode}");
        assert_eq!(scene.remote_files(), remote, "{mode}");
        assert_eq!(scene.state()["syncMode"], mode);
    }
}

/// A ready mirror that has left one repository on the service.
fn lazily_synced() -> Scene {
    let mut scene = Scene::with(&[]);
    scene.mirror.root = "/github".into();
    scene.put("index.md", "1");
    scene.put("repos/acme/api/README.md", "2");
    scene.once(&["--lazy-repos"]).exits(0);
    scene
}

#[test]
fn a_mirror_that_stops_being_lazy_is_not_ready_until_it_is_whole() {
    let (scene, gate) = (lazily_synced(), Gate::default());
    scene.service.fail_when(fetches, Fault::Hang(gate.clone()));
    let daemon = scene.spawn(&[]);
    scene.wait_state("the daemon has begun", |state| state["writer"]["pid"] == daemon.pid());
    assert!(!scene.is_ready());
    gate.open();
    scene.wait_ready();
    scene.assert_mirrored();
}

#[test]
fn a_lazy_repository_is_named_even_if_listings_have_no_hashes() {
    let mut scene = Scene::on(Config { hashes: false, ..Profile::Hosted.into() });
    scene.mirror.root = "/github".into();
    scene.put("repos/o/r/a", "text");
    scene.once(&["--lazy-repos"]).exits(0);
    assert_eq!(scene.skipped(), ["/github/repos/o/r"]);
}

#[test]
fn a_lazy_repository_is_fetched_only_when_asked_for() {
    let scene = lazily_synced();
    assert_eq!(scene.files(), ["index.md"]);
    scene.run(&["ready", "repos/acme/api"]).exits(0);
    scene.assert_mirrored();
}

#[test]
fn a_lazy_repository_that_is_partly_there_is_not_ready_for_a_user_who_cannot_fetch() {
    let scene = lazily_synced();
    scene.put("repos/acme/api/unfetched.md", "3");
    scene.run(&["ready", "repos/acme/api/README.md"]).exits(0);
    fs::remove_dir_all(&scene.state_dir).unwrap();
    scene.run(&["ready", "repos/acme/api/README.md"]).exits(0);
    scene.run(&["ready", "repos/acme/api"]).exits(1).says("cannot tell how");
}

#[test]
fn only_the_named_providers_events_are_followed() {
    let mut scene = Scene::with(&[]);
    scene.mirror.root = "/".into();
    let _daemon = scene.daemon(&["--provider", "chat"]);
    scene.put("mail/a", "1");
    scene.put("chat/b", "2");
    scene.wait_local("chat/b", "2");
    assert_eq!(scene.files(), ["chat/b"]);
}

#[test]
fn requests_can_be_traced_on_both_sides() {
    let scene = Scene::with(&[("a", "1")]);
    scene.once(&["--correlation-id", "run-12345", "--log-http-status"]).exits(0).says(": 200");
    let requests = scene.service.requests();
    let listing = requests.iter().find(|request| request.route == Route::Tree).unwrap();
    assert!(listing.header("x-correlation-id").unwrap().starts_with("run-12345"));
}

#[test]
fn low_memory_leaves_the_files_out_of_the_state() {
    let scene = Scene::with(&[("a", "1")]);
    scene.once(&["--low-memory"]).exits(0);
    let state = scene.state();
    assert!(state["lowMemory"] == true && state.get("files").is_none(), "{state}");
}

#[test]
fn a_paths_file_adds_roots() {
    let scene = Scene::with(&[("a", "1")]);
    scene.service.put("/chat/b", "2");
    let file = scene.outside("roots.txt");
    fs::write(&file, "\u{feff}# saved on Windows\r\n/chat\r\n").unwrap();
    scene.once(&["--paths-file", text(&file), "--local-layout", "scoped"]).exits(0);
    assert!(scene.has("repo/a") && scene.has("chat/b"));
}

#[test]
fn what_arrives_has_the_given_owner_and_mode() {
    if !require_root() || !crate::scene::require_kept(&["cap-chown", "cap-dac-override"]) {
        return;
    }
    let scene = Scene::with(&[("dir/a", "1")]);
    scene.once(&["--uid", "1000", "--gid", "1001", "--umask", "007"]).exits(0);
    for (name, mode) in [("dir", 0o770), ("dir/a", 0o660)] {
        let found = fs::metadata(scene.path(name)).unwrap();
        assert_eq!((found.uid(), found.gid(), found.mode() & 0o777), (1000, 1001, mode), "{name}");
    }
}

#[test]
fn where_fuse_cannot_work_auto_falls_back_and_fuse_fails_in_the_sdks_words() {
    if !require_root() {
        return;
    }
    let scene = Scene::with(&[("a", "1")]);
    let without_the_right_to_mount = |mode| {
        let mount = scene.mount_command(&["--mode", mode]);
        let mut command = Command::new("setpriv");
        command
            .args(["--bounding-set=-sys_admin", "--inh-caps=-sys_admin"])
            .arg(mount.get_program())
            .args(mount.get_args());
        Process::spawn(command.env("HOME", &scene.home).env("RELAYFILE_TOKEN", &scene.token))
    };
    without_the_right_to_mount("fuse")
        .wait()
        .exits(1)
        .says("fuse mode is not available in this build");
    let daemon = without_the_right_to_mount("auto");
    scene.wait_ready();
    assert_eq!(scene.state()["mode"], "poll");
    daemon.stop().exits(0).says("using plain files");
}

#[test]
fn a_flush_reaches_the_writes_beneath_a_dead_mount() {
    if !require_fuse() {
        return;
    }
    let scene = Scene::with(&[]);
    let daemon = scene.daemon(&["--mode", "auto"]);
    wait_until("it is mounted", || scene.is_mounted());
    scene.service.set_online(false);
    scene.shell("echo unsent > a");
    crate::fuse::crash_whole(&scene, daemon);
    scene.service.set_online(true);
    scene.run(&["ready"]).exits(75).says("FUSE daemon died");
    scene.run(&["flush"]).exits(0);
    assert_eq!(scene.remote("a").unwrap(), "unsent\n");
    assert!(!scene.is_mounted());
}
