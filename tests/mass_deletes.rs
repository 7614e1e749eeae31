//! A mass delete on one side does not reach the other until somebody confirms it.

use std::{fs, time::Duration};

use relayfile_fixtures::{Fault, Gate, Profile, Route};

use crate::scene::{Scene, fetches, wait_until};

pub const FILES: usize = 60;

/// A synced mirror with 50 files in `most/` and 10 in `rest/`.
pub fn synced() -> Scene {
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
fn files_that_come_and_go_are_no_mass_delete() {
    let scene = synced();
    let _daemon = scene.daemon(&[]);
    scene.shell(
        "for n in $(seq 0 99); do echo job $n > most/$((n + 50)); rm most/$n; sleep 0.03; done",
    );
    scene.run(&["flush"]).exits(0);
    scene.assert_mirrored();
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
fn removing_a_project_is_held_beside_a_larger_hidden_directory() {
    let name = |n| if n < 31 { format!("src/{n}") } else { format!(".venv/{n}") };
    let scene = Scene::seeded(Profile::Go, (0..131).map(|n| (name(n), format!("{n}\n").into())));
    scene.sync();
    scene.shell("rm -r *");
    scene.once(&[]).exits(1);
    assert_eq!(
        (scene.state()["heldDeletes"]["local"].as_u64(), scene.remote_files().len()),
        (Some(31), 131)
    );
}

#[test]
fn unrelated_new_files_do_not_excuse_a_mass_delete() {
    let scene = synced();
    scene.shell("rm -r most; mkdir junk; for n in $(seq 50); do echo junk $n > junk/j$n; done");
    scene.once(&[]).exits(1);
    assert_eq!(scene.state()["heldDeletes"]["local"], 50);
}

#[test]
fn a_save_goes_ahead_of_queued_deletes() {
    let scene = synced();
    let _daemon = scene.daemon(&["--max-delete", "100%"]);
    let gate = Gate::default();
    scene.service.fail(Route::Delete, Fault::Hang(gate.clone()));
    scene.shell("rm -r most");
    wait_until("the deletes begin", || scene.service.count(Route::Delete) > 0);
    scene.write("rest/50", "saved");
    scene.wait_remote("rest/50", "saved");
    assert_eq!(scene.remote_files().len(), FILES);
    gate.open();
    scene.wait_mirrored();
}

#[test]
fn a_peers_delete_removes_a_directory_only_if_the_mirror_made_it() {
    let scene = Scene::with(&[("theirs/a", "1"), ("other", "1")]);
    scene.sync();
    scene.shell("mkdir ours; echo 1 > ours/a");
    scene.sync();
    ["theirs/a", "ours/a"].into_iter().for_each(|name| scene.delete_remote(name));
    scene.sync();
    assert_eq!(scene.files(), ["other"]);
    assert_eq!([scene.path("theirs").exists(), scene.path("ours").exists()], [false, true]);
}
