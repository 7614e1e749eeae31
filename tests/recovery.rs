//! A crash is an ordinary start, and no failure needs a restart to clear.

use std::fs;
use std::os::unix::fs::MetadataExt;

use nix::mount::{MsFlags, mount};
use relayfile_fixtures::{Fault, Gate, Profile, Route, workspace};

use crate::scene::{Process, Scene, files_below, numbered, require, wait_until, writes};

/// A bootstrap that has placed about half of its 60 files, and waits for the rest.
fn halfway() -> (Scene, Process) {
    halfway_until(Gate::default())
}

fn halfway_until(gate: Gate) -> (Scene, Process) {
    let scene = Scene::seeded(Profile::Bare, workspace::tiny(60, 1));
    let mut reads = 0;
    scene.service.intercept(move |request| {
        reads += usize::from(request.route == Route::Read);
        (request.route == Route::Read && reads > 30).then(|| Fault::Hang(gate.clone()))
    });
    let run = scene.spawn(&["--once", "--bootstrap-max-files-per-cycle", "10"]);
    wait_until("half of the files are there", || scene.files().len() == 30);
    (scene, run)
}

#[test]
fn a_killed_bootstrap_resumes_without_fetching_finished_files() {
    let (scene, run) = halfway();
    run.crash();
    assert!(!scene.is_ready());
    scene.service.clear_faults();
    scene.service.clear_journal();
    scene.sync();
    scene.assert_mirrored();
    assert_eq!((scene.service.sent_paths().len(), scene.service.writes()), (30, vec![]));
}

#[test]
fn a_bootstrap_stopped_by_a_signal_says_that_it_is_unfinished() {
    let (scene, run) = halfway();
    run.stop().exits(75);
    assert!(!scene.is_ready());
}

#[test]
fn changes_made_between_two_parts_of_a_bootstrap_are_not_missed() {
    let (scene, run) = halfway();
    run.crash();
    scene.service.clear_faults();
    let placed = scene.files();
    scene.put(&placed[0], "edited meanwhile");
    scene.delete_remote(&placed[1]);
    scene.sync();
    scene.assert_mirrored();
    assert_eq!((scene.service.writes(), scene.conflict_copies()), (vec![], vec![]));
}

#[test]
fn a_run_whose_mirror_is_wiped_halfway_neither_lies_nor_deletes() {
    let gate = Gate::default();
    let (scene, run) = halfway_until(gate.clone());
    scene.shell("mkdir ../wiped; mv .relay ./* ../wiped");
    gate.open();
    if run.wait().code == Some(0) || scene.is_ready() {
        scene.assert_mirrored();
    }
    scene.sync();
    assert_eq!((scene.files().len(), scene.service.writes()), (60, vec![]));
}

#[test]
fn files_that_a_snapshot_already_holds_are_adopted() {
    let scene = Scene::seeded(Profile::Go, workspace::tiny(100, 1));
    workspace::tiny(100, 1).skip(2).for_each(|(name, bytes)| scene.write(&name, bytes));
    let inode = |name: &String| scene.path(name).metadata().unwrap().ino();
    let (held, inodes): (Vec<_>, Vec<_>) =
        scene.files().into_iter().map(|name| (name.clone(), inode(&name))).unzip();
    scene.sync();
    scene.assert_mirrored();
    assert_eq!((scene.service.sent_paths().len(), scene.service.writes()), (2, vec![]));
    assert_eq!(held.iter().map(inode).collect::<Vec<_>>(), inodes);
}

#[test]
fn a_file_that_differs_at_the_first_sync_is_kept_as_a_copy() {
    let scene = Scene::with(&[("a", "the service's")]);
    scene.write("a", "found on disk");
    scene.sync();
    assert_eq!(scene.read("a").unwrap(), "the service's");
    assert_eq!(scene.conflict_copies(), [b"found on disk"]);
}

#[test]
fn a_damaged_or_lost_index_is_rebuilt_from_hashes() {
    for lost in [false, true] {
        let scene = Scene::seeded(Profile::Go, workspace::tiny(40, 1));
        scene.sync();
        for name in files_below(&scene.state_dir) {
            let path = scene.state_dir.join(name);
            if lost || !path.is_file() {
                fs::remove_file(path)
            } else {
                fs::write(path, workspace::noise(9000, 1))
            }
            .unwrap();
        }
        scene.service.clear_journal();
        scene.sync();
        scene.assert_mirrored();
        assert_eq!((scene.service.sent_paths(), scene.service.writes()), (vec![], vec![]));
    }
}

#[test]
fn a_lost_index_undoes_no_change_that_the_service_has_had_since() {
    let scene = Scene::seeded(Profile::Go, numbered(10));
    scene.sync();
    // File times are coarse, and these files must be older than the last sync.
    scene.shell("touch -d '1 minute ago' d/*");
    fs::remove_dir_all(&scene.state_dir).unwrap();
    scene.delete_remote("d/1");
    scene.put("d/2", "newer");
    scene.sync();
    scene.assert_mirrored();
    assert_eq!(scene.service.writes(), []);
    assert!(scene.keeps("genuine 1"));
}

#[test]
fn a_file_written_after_the_last_run_is_sent_though_the_index_is_lost() {
    let scene = Scene::with(&[("old", "1")]);
    scene.sync();
    scene.write("new", "work");
    fs::remove_dir_all(&scene.state_dir).unwrap();
    scene.sync();
    assert_eq!((scene.remote("new"), scene.conflict_copies()), (Some("work".into()), vec![]));
}

#[test]
fn a_damaged_state_file_is_not_ready_and_is_rewritten() {
    let scene = Scene::with(&[("a", "1")]);
    scene.sync();
    scene.write(".relay/state.json", "{\"bootstrap\":null,");
    scene.run(&["ready"]).exits(75);
    scene.sync();
    assert!(scene.is_ready());
}

#[test]
fn a_write_whose_reply_a_crash_swallowed_is_neither_repeated_nor_a_conflict() {
    let scene = Scene::with(&[("log", "one\n")]);
    let daemon = scene.daemon(&[]);
    daemon.wait_for_log("bootstrap complete");
    scene.service.fail(Route::Socket, Fault::refuse(503, "no sockets"));
    scene.service.drop_sockets();
    scene.service.fail_when(writes, Fault::Late(Gate::default()));
    scene.append("log", "two\n");
    scene.wait_remote("log", "one\ntwo\n");
    daemon.crash();
    scene.service.clear_faults();
    scene.append("log", "three\n");
    scene.sync();
    assert_eq!(scene.remote("log").unwrap(), "one\ntwo\nthree\n");
    assert_eq!((scene.service.writes().len(), scene.conflict_copies()), (2, vec![]));
}

/// Puts the mirror on a file system of 1 MiB, and names a file there that the daemon never syncs.
fn on_small_disk(scene: &mut Scene) -> Option<std::path::PathBuf> {
    let disk = scene.outside("disk");
    fs::create_dir(&disk).unwrap();
    let mounted =
        mount(Some("tmpfs"), &disk, Some("tmpfs"), MsFlags::empty(), Some("size=1m")).is_ok();
    scene.mirror.dir = disk.join("mirror");
    require("the right to mount a tmpfs", mounted).then(|| disk.join("ballast"))
}

#[test]
fn a_full_disk_is_reported_and_clears_by_itself() {
    let mut scene = Scene::with(&[("a", "old")]);
    let Some(ballast) = on_small_disk(&mut scene) else { return };
    let _daemon = scene.daemon(&[]);
    fs::write(&ballast, vec![1; 800_000]).unwrap();
    let large = "new ".repeat(100_000);
    scene.put("a", &large);
    let state = scene.wait_state("the full disk is reported", |state| {
        state["lastError"].to_string().contains("space")
    });
    assert_ne!(state["status"], "ready");
    assert_eq!(scene.read("a").unwrap(), "old");

    fs::remove_file(ballast).unwrap();
    scene.wait_local("a", &large);
    scene.wait_state("the error is gone", |state| {
        state["status"] == "ready" && state["lastError"].is_null()
    });
    assert_eq!(scene.service.writes(), []);
}

#[test]
fn a_bootstrap_that_does_not_fit_the_disk_is_never_ready() {
    let mut scene = Scene::with(&[("small", "1"), ("large", &"x".repeat(2_000_000))]);
    let Some(_) = on_small_disk(&mut scene) else { return };
    let run = scene.once(&["--bootstrap-timeout", "1s"]).says("No space left");
    assert_ne!(run.code, Some(0));
    assert!(!scene.is_ready() && !scene.has("large"));
}

#[test]
fn a_flush_without_a_daemon_delivers_from_a_full_disk() {
    let mut scene = Scene::with(&[("a", "1")]);
    let Some(ballast) = on_small_disk(&mut scene) else { return };
    scene.sync();
    scene.write("precious", "work");
    fs::write(ballast, vec![1; 2 << 20]).unwrap_err();
    let flush = scene.run(&["flush", "--timeout", "2s"]);
    assert_eq!(scene.remote("precious").as_deref(), Some("work"), "{flush:?}");
}
