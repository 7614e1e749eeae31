//! Deleting a provider's record deletes it at the provider, so several at once are held.

use relayfile_fixtures::Profile;

use super::workspace;
use crate::scene::Scene;

const ISSUES: [&str; 3] = ["linear/issues/1.json", "linear/issues/2.json", "linear/issues/3.json"];
const SOURCES: [&str; 2] = ["github/repos/o/r/contents/a.json", "github/repos/o/r/contents/b.json"];

fn synced() -> Scene {
    let names = ISSUES.iter().chain(&SOURCES).chain(&["a.json", "b.json"]);
    let scene = workspace(Profile::Go, &Vec::from_iter(names.map(|name| (*name, *name))));
    scene.sync();
    scene
}

#[test]
fn two_deletes_in_a_burst_are_both_held_and_leave_the_mirror_ready() {
    let scene = synced();
    let daemon = scene.daemon(&[]);
    scene.shell("rm linear/issues/1.json; sleep 0.5; rm linear/issues/2.json");
    scene.wait_state("both are held", |state| state["heldDeletes"]["local"] == 2);
    assert!(scene.is_ready());
    daemon.crash();
    scene.run(&["flush"]).exits(1).says("resolve");
    assert_eq!(scene.service.writes(), []);

    scene.run(&["resolve", "--confirm-deletes"]).exits(0);
    scene.run(&["flush"]).exits(0);
    scene.assert_mirrored();
    assert_eq!(ISSUES.map(|name| scene.remote(name).is_some()), [false, false, true]);
}

#[test]
fn a_flush_ends_the_burst() {
    let scene = synced();
    let _daemon = scene.daemon(&[]);
    for name in ISSUES {
        scene.shell(&format!("rm {name}"));
        scene.run(&["flush"]).exits(0);
        assert_eq!(scene.remote(name), None);
    }
}

#[test]
fn renamed_records_and_other_files_do_not_count() {
    let scene = synced();
    scene.shell("rm a.json b.json github/repos/o/r/contents/*; mv linear/issues linear/moved");
    scene.run(&["flush"]).exits(0);
    scene.assert_mirrored();
}

#[test]
fn the_hold_can_be_lifted() {
    let scene = synced();
    scene.shell("rm linear/issues/*");
    scene.once(&["--max-delete", "100%"]).exits(0);
    assert_eq!(scene.remote(ISSUES[0]), None);
}
