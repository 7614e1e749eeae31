//! Accidents on one side do not destroy the other.

use std::fs;
use std::time::Duration;

use nix::sys::signal::Signal;
use relayfile_fixtures::{Fault, Profile, Route, workspace};

use crate::scene::{Scene, fetches, numbered, wait_until};

const FILES: usize = 60;

/// A synced mirror with 50 files in `most/` and 10 in `rest/`.
fn synced() -> Scene {
    let name = |n| format!("{}/{n}", if n < 50 { "most" } else { "rest" });
    let scene =
        Scene::seeded(Profile::Go, (0..FILES).map(|n| (name(n), format!("file {n}\n").into())));
    scene.sync();
    scene
}

fn delete_most_remotely(scene: &Scene) {
    (0..50).for_each(|n| scene.delete_remote(&format!("most/{n}")));
}

#[test]
fn a_local_mass_delete_is_held_until_it_is_confirmed_or_restored() {
    for (answer, left) in [("--confirm-deletes", 10), ("--restore-deletes", FILES)] {
        let scene = synced();
        let _daemon = scene.daemon(&[]);
        scene.shell("rm -r most");
        scene.wait_state("the deletes are held", |state| state["heldDeletes"]["local"] == 50);
        scene.write("other", "work goes on");
        scene.wait_remote("other", "work goes on");
        assert_ne!(scene.run(&["flush", "--timeout", "2s"]).says("resolve").code, Some(0));
        assert_eq!(scene.remote_files().len(), FILES + 1);

        scene.run(&["resolve", answer]).exits(0);
        scene.wait_mirrored();
        assert_eq!(scene.files().len(), left + 1);
    }
}

#[test]
fn a_remote_mass_delete_is_held_until_it_is_confirmed_or_restored() {
    for (answer, left) in [("--confirm-deletes", 10), ("--restore-deletes", FILES)] {
        let scene = synced();
        let _daemon = scene.daemon(&[]);
        delete_most_remotely(&scene);
        scene.wait_state("the deletes are held", |state| state["heldDeletes"]["remote"] == 50);
        assert_eq!(scene.files().len(), FILES);

        scene.run(&["resolve", answer]).exits(0);
        scene.wait_mirrored();
        assert_eq!(scene.files().len(), left);
    }
}

#[test]
fn held_deletes_stay_held_across_restarts() {
    let scene = synced();
    scene.shell("rm -r most");
    for _ in 0..2 {
        scene.once(&["--timeout", "1s"]);
        assert_eq!(
            (scene.state()["heldDeletes"]["local"].as_u64(), scene.service.writes()),
            (Some(50), vec![])
        );
    }
}

#[test]
fn a_slow_mass_delete_is_counted_as_one_burst() {
    let scene = synced();
    let _daemon = scene.daemon(&[]);
    scene.shell("for file in most/*; do rm $file; sleep 0.03; done");
    scene.wait_state("deletes are held", |state| state["heldDeletes"]["local"].as_u64() > Some(0));
    assert!(scene.remote_files().len() >= FILES / 2);
}

#[test]
fn a_move_is_not_a_mass_delete_on_either_side() {
    let scene = synced();
    let peer = scene.peer("peer");
    let _daemons = (scene.daemon(&[]), peer.daemon(&[]));
    scene.shell("mv most moved");
    scene.wait_mirrored();
    peer.wait_mirrored();
    assert!(peer.has("moved/0") && !peer.has("most/0"));
}

fn put_most_elsewhere(scene: &Scene) {
    (0..50).for_each(|n| scene.put(&format!("moved/{n}"), format!("file {n}\n")));
}

#[test]
fn a_remote_move_made_while_stopped_is_no_mass_delete_however_slowly_it_arrives() {
    let scene = synced();
    put_most_elsewhere(&scene);
    delete_most_remotely(&scene);
    scene.service.fail(Route::Export, Fault::refuse(404, "no such route"));
    scene.service.fail_when(fetches, Fault::Drip(Duration::from_millis(200)));
    scene.sync();
    scene.assert_mirrored();
}

#[test]
fn held_remote_deletes_go_through_once_they_turn_out_to_be_a_move() {
    let scene = synced();
    let _daemon = scene.daemon(&[]);
    delete_most_remotely(&scene);
    scene.wait_state("the deletes are held", |state| state["heldDeletes"]["remote"] == 50);
    put_most_elsewhere(&scene);
    scene.wait_mirrored();
    assert_eq!(scene.service.writes(), []);
}

#[test]
fn deletes_below_either_threshold_go_through() {
    let few = Scene::with(&[("a", "1"), ("b", "2")]);
    few.sync();
    few.shell("rm a b");
    few.sync();
    assert_eq!(few.remote_files(), [""; 0]);

    let minority = synced();
    (0..25).for_each(|n| fs::remove_file(minority.path(&format!("most/{n}"))).unwrap());
    minority.sync();
    assert_eq!(minority.remote_files().len(), 35);
}

#[test]
fn the_share_that_may_vanish_can_be_raised() {
    let scene = synced();
    scene.shell("rm -r most");
    scene.once(&["--max-delete", "100%"]).exits(0);
    assert_eq!(scene.remote_files().len(), 10);
}

#[test]
fn a_mirror_wiped_while_stopped_is_filled_again() {
    // Too few files for the guard against mass deletes to be what saves them.
    let scene = Scene::with(&[("a", "1"), ("d/b", "2")]);
    scene.sync();
    fs::remove_dir_all(&scene.dir).unwrap();
    scene.sync();
    assert_eq!((scene.files(), scene.service.writes()), (vec!["a".into(), "d/b".into()], vec![]));
}

#[test]
fn a_mirror_wiped_under_a_daemon_is_filled_again() {
    for wipe in ["rm -rf .relay ./*", "rm -rf ./* .relay", r#"mv "$PWD" "$PWD.old""#] {
        let scene = Scene::with(&[("a", "1"), ("d/b", "2")]);
        let _daemon = scene.daemon(&["--interval", "1s"]);
        // The daemon may be writing its state again before `rm` has finished.
        scene.shell(&format!("{wipe} || true"));
        wait_until("it is whole and ready again", || scene.files().len() == 2 && scene.is_ready());
        assert_eq!(scene.service.writes(), [], "{wipe}");
    }
}

#[test]
fn a_mirror_rolled_back_after_a_crash_undoes_no_save() {
    let scene = Scene::with(&[("edited", "old")]);
    let mut daemon = scene.daemon(&[]);
    scene.run(&["flush"]).exits(0);
    daemon.signal(Signal::SIGSTOP);
    scene.shell("cp -a . ../snapshot");
    daemon.signal(Signal::SIGCONT);
    scene.shell("printf new > edited; printf new > created");
    scene.wait_mirrored();
    daemon.crash();
    scene.shell("cd ..; rm -r mirror; mv snapshot mirror");
    scene.service.clear_journal();

    scene.sync();
    scene.assert_mirrored();
    assert_eq!(scene.service.writes(), []);
}

#[test]
fn a_rolled_back_mirror_pushes_neither_its_old_bytes_nor_its_gaps() {
    let scene = Scene::with(&[("edited", "old"), ("deleted", "old")]);
    scene.sync();
    scene.shell("cp -a . ../snapshot");
    scene.shell("printf new > edited; printf new > created; rm deleted");
    scene.sync();
    fs::remove_dir_all(&scene.dir).unwrap();
    fs::rename(scene.outside("snapshot"), &scene.dir).unwrap();
    scene.service.clear_journal();

    scene.sync();
    assert_eq!(scene.service.writes(), []);
    assert_eq!([scene.read("edited").unwrap(), scene.read("created").unwrap()], ["new"; 2]);
}

#[test]
fn a_rolled_back_index_undoes_nothing() {
    let scene = Scene::with(&[("a", "1")]);
    scene.sync();
    scene.shell("cp -a ../mirror-state ../snapshot");
    for text in ["2", "3", "4"] {
        scene.put("a", text);
        scene.sync();
    }
    scene.shell("rm -r ../mirror-state; mv ../snapshot ../mirror-state");
    scene.put("a", "5");
    scene.sync();
    assert_eq!((scene.read("a").unwrap(), scene.service.writes()), ("5".into(), vec![]));
}

#[test]
fn a_directory_of_another_root_or_workspace_is_refused_untouched() {
    let scene = Scene::with(&[("a", "1")]);
    scene.sync();
    let (mut other_root, mut other_workspace) = (scene.mirror.clone(), scene.mirror.clone());
    other_root.root = "/elsewhere".into();
    other_workspace.workspace = "another".into();
    for stranger in [other_root, other_workspace] {
        stranger.once(&[]).exits(1).says("/repo");
    }
    assert_eq!((scene.files(), scene.service.writes()), (vec!["a".into()], vec![]));
    assert_eq!(scene.state()["remoteRoot"], "/repo");
}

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
fn a_path_is_not_ready_before_a_rollback_of_it_is_noticed() {
    // Deep enough, and behind enough other files, that the service answers before the scan gets there.
    let deep = "z/z/z/z/file";
    let others = (0..8000).map(|n| (format!("{}{n}", "z/".repeat(n / 2000)), Vec::new()));
    let scene = Scene::seeded(Profile::Go, others.chain([(deep.into(), b"old".to_vec())]));
    scene.sync();
    let identity = scene.read(".relay/identity.json").unwrap();
    scene.put(deep, "new");
    scene.sync();
    scene.write(deep, "old");
    scene.write(".relay/identity.json", identity);
    scene.run(&["ready", "--wait", deep]).exits(0);
    assert_eq!(scene.read(deep).unwrap(), "new");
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

#[test]
fn held_deletes_can_be_settled_without_a_daemon() {
    for (remote, answer, left) in [
        (false, "--confirm-deletes", 10),
        (false, "--restore-deletes", FILES),
        (true, "--confirm-deletes", 10),
        (true, "--restore-deletes", FILES),
    ] {
        let scene = synced();
        if remote {
            delete_most_remotely(&scene)
        } else {
            drop(scene.shell("rm -r most"))
        }
        scene.once(&[]).says("resolve");
        scene.run(&["resolve", answer]).exits(0);
        scene.sync();
        scene.assert_mirrored();
        assert_eq!(scene.files().len(), left);
    }
}

#[test]
fn a_tree_that_is_removed_and_written_again_is_only_edited() {
    let scene = synced();
    let _daemon = scene.daemon(&[]);
    scene.shell("rm -r most; mkdir most; for n in $(seq 0 49); do echo again $n > most/$n; done");
    scene.run(&["flush"]).exits(0);
    scene.assert_mirrored();
}

#[test]
fn held_deletes_end_when_the_files_come_back() {
    let scene = synced();
    let _daemon = scene.daemon(&[]);
    scene.shell("mv most ../away");
    scene.wait_state("the deletes are held", |state| state["heldDeletes"]["local"] == 50);
    scene.shell("mv ../away most");
    scene.wait_state("all is well", |state| state["status"] == "ready");
    assert_eq!(scene.service.writes(), []);
}

#[test]
fn an_edit_in_a_mirror_that_lost_only_its_relay_folder_is_not_lost() {
    let scene = Scene::with(&[("a", "old")]);
    scene.sync();
    scene.shell("rm -r .relay; printf edited > a; printf created > b");
    scene.sync();
    let kept = [
        scene.conflict_copies(),
        scene.files().iter().map(|name| fs::read(scene.path(name)).unwrap()).collect(),
    ]
    .concat();
    assert!(kept.contains(&b"edited".into()) && kept.contains(&b"created".into()));
}
#[test]
fn removing_a_live_mirror_succeeds_and_deletes_nothing_on_the_service() {
    let scene = Scene::seeded(Profile::Go, workspace::tiny(200, 1));
    let daemon = scene.daemon(&[]);
    scene.shell("cd ..; rm -rf mirror");
    daemon.stop();
    assert_eq!(scene.service.writes(), []);
}
