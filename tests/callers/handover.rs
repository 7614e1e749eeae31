//! One process owns a directory. The others hand their work to it, wait for it, or leave.

use std::{fs, os::unix::process::CommandExt, time::Duration};

use nix::sys::signal::Signal;
use relayfile_fixtures::{Fault, Profile, workspace};

use super::{hold_downloads, modified, text};
use crate::scene::{Mirror, Process, Scene, fetches, require_root, wait_for, wait_until};

/// The same directory, as someone with another home and state directory names it.
fn stranger(scene: &Scene) -> Mirror {
    let mut stranger = scene.peer("stranger");
    stranger.home = std::mem::replace(&mut stranger.dir, scene.dir.clone());
    stranger
}

fn wait_owner(scene: &Scene, process: &Process) {
    scene.wait_state("it owns the directory", |state| state["writer"]["pid"] == process.pid());
}

/// A guest's `--state-file` appears once the owner has its request.
fn guest(scene: &Scene, arguments: &[&str]) -> Process {
    let file = scene.outside("watched.json");
    let guest = scene.spawn(&[arguments, &["--state-file", text(&file)]].concat());
    wait_for("the owner has the request", || modified(&file));
    guest
}

#[test]
fn a_second_daemon_exits_whatever_its_home() {
    let scene = Scene::with(&[]);
    let daemon = scene.daemon(&[]);
    stranger(&scene).spawn(&[]).wait().exits(1).says("mount lease is already held");
    assert_eq!(scene.state()["writer"]["pid"], daemon.pid());
}

#[test]
fn a_guest_needs_no_token_writes_no_state_and_shows_the_owners_log() {
    let scene = Scene::with(&[("a", "1")]);
    let daemon = scene.daemon(&[]);
    let mut stranger = stranger(&scene);
    stranger.token.clear();
    stranger.sync().says("mount sync cycle completed");
    assert_eq!(scene.state()["writer"]["pid"], daemon.pid());
    assert!(!stranger.state_dir.exists());
}

#[test]
fn the_socket_in_a_deep_state_folder_serves_a_guest_in_another_network_namespace() {
    if !require_root() {
        return;
    }
    let mut scene = Scene::with(&[]);
    scene.mirror.state_dir = scene.outside(&"long".repeat(40));
    let _daemon = scene.daemon(&[]);
    scene.write("a", "1");
    scene.shell(&format!("unshare --net {} flush", env!("CARGO_BIN_EXE_relayfile-mount")));
    assert_eq!(scene.remote("a").unwrap(), "1");
}

#[test]
fn a_guest_that_means_another_mirror_is_refused() {
    let scene = Scene::with(&[]);
    let _daemon = scene.daemon(&["--sync-mode", "write-only"]);
    scene.once(&[]).exits(1).says("--sync-mode write-only");
    for change in
        [|mirror: &mut Mirror| mirror.root += "/sub", |mirror: &mut Mirror| mirror.workspace += "2"]
    {
        let mut other = scene.mirror.clone();
        change(&mut other);
        other.spawn(&["--push-local-once"]).wait().exits(1).says("it mirrors /repo of workspace");
    }
}

#[test]
fn a_guest_takes_over_from_an_owner_that_leaves() {
    for (owner_mode, signal) in [(&["--once"][..], Signal::SIGTERM), (&[], Signal::SIGKILL)] {
        let scene = Scene::with(&[("a", "1")]);
        let gate = hold_downloads(&scene);
        let mut owner = scene.spawn(owner_mode);
        wait_owner(&scene, &owner);
        let guest = guest(&scene, &["--once"]);
        owner.signal(signal);
        wait_owner(&scene, &guest);
        gate.open();
        guest.wait().exits(0);
        scene.assert_mirrored();
    }
}

#[test]
fn runs_that_start_together_all_succeed() {
    let scene = Scene::seeded(Profile::Go, workspace::tiny(200, 1));
    let runs: Vec<_> = (0..5).map(|_| scene.spawn(&["--once"])).collect();
    let daemon = scene.spawn(&[]);
    for run in runs {
        run.wait().exits(0);
    }
    wait_owner(&scene, &daemon);
    scene.assert_mirrored();
}

#[test]
fn a_daemon_waits_for_a_one_shot_run_to_end() {
    let scene = Scene::with(&[("a", "1")]);
    let gate = hold_downloads(&scene);
    let once = scene.spawn(&["--once"]);
    wait_owner(&scene, &once);
    let daemon = scene.spawn(&[]);
    daemon.wait_for_log("waiting for another run");
    gate.open();
    once.wait().exits(0);
    wait_owner(&scene, &daemon);
}

#[test]
fn a_guests_state_file_is_fed_by_the_owners_progress() {
    let scene = Scene::with(&[("slow", &"x".repeat(100_000))]);
    scene.service.fail_when(fetches, Fault::Drip(Duration::from_secs(60)));
    let daemon = scene.spawn(&[]);
    wait_owner(&scene, &daemon);
    let _guest = guest(&scene, &["--once"]);
    let file = scene.outside("watched.json");
    for _ in 0..2 {
        let before = modified(&file);
        wait_until("the file is rewritten", || modified(&file) > before);
    }
}

#[test]
fn a_frozen_owner_does_not_hold_a_flush_past_its_deadline() {
    let scene = Scene::with(&[]);
    let mut daemon = scene.daemon(&[]);
    daemon.signal(Signal::SIGSTOP);
    scene.run(&["flush", "--timeout", "100ms"]).exits(75).says("frozen");
}

#[test]
fn an_agent_beside_a_root_daemon_can_flush_but_not_overrule_a_hold() {
    if !require_root() {
        return;
    }
    let scene = Scene::with(&[("a", "1\n")]);
    // The build directory may be closed to other users.
    let binary = scene.outside("relayfile-mount");
    scene.shell(&format!(
        "cp {} ..; chmod 755 ..; chown 0:1000 .; chmod 2775 .",
        env!("CARGO_BIN_EXE_relayfile-mount")
    ));
    let as_user = |id: u32, arguments: &[&str]| {
        Process::run(
            std::process::Command::new(&binary)
                .args(arguments)
                .env_clear()
                .current_dir(&scene.dir)
                .uid(id)
                .gid(id),
        )
    };
    scene.sync();
    scene.write("a", "mine\n");
    scene.put("a", "theirs\n");
    let daemon = scene.daemon(&[]);
    scene.wait_state("there is a conflict", |state| state["pendingConflicts"] == 1);
    as_user(1000, &["resolve", "--keep", "local", "a"]).exits(1).says("run it as user 0");
    scene.run(&["resolve", "--keep", "remote", "a"]).exits(0);
    scene.write("b", "2");
    as_user(1000, &["flush"]).exits(0);
    assert_eq!(scene.remote("b").unwrap(), "2");
    if crate::scene::require_abilities(&["a socket that knows its peer"]) {
        as_user(1001, &["flush"]).exits(1).says("user 1001 may not");
    }
    daemon.stop().exits(0);
    for command in [&["ready"][..], &["ready", "a"], &["status"]] {
        as_user(1001, command).exits(0);
    }
    as_user(1000, &["flush"]).exits(1).says("the user who mounts it");
}

#[test]
fn a_daemon_starts_again_in_a_directory_that_was_replaced() {
    let scene = Scene::with(&[("a", "1")]);
    let daemon = scene.daemon(&["--interval", "5s"]);
    fs::rename(&scene.dir, scene.outside("old")).unwrap();
    scene.wait_local("a", "1");
    scene.wait_ready();
    scene.run(&["flush"]).exits(0);
    daemon.stop().exits(0);
    assert_eq!(scene.remote_files(), ["a"]);
}
