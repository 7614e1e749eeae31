//! The service has no rename, so one travels as a create and a delete. The content is never without a name.

use relayfile_fixtures::{Fault, Profile, Route};

use crate::scene::{Scene, numbered};

const FILES: usize = 30;

fn synced() -> Scene {
    let scene = Scene::seeded(Profile::Go, numbered(FILES));
    scene.sync();
    scene
}

#[test]
fn an_old_name_stays_on_the_service_until_the_new_one_is_stored() {
    for (status, code) in [(403, 77), (503, 75)] {
        let scene = synced();
        scene.shell("mv d e");
        scene.service.fail(Route::Bulk, Fault::refuse(status, "not now"));
        scene.service.fail(Route::Put, Fault::refuse(status, "not now"));
        scene.run(&["flush", "--timeout", "2s"]).exits(code);
        assert_eq!(scene.remote_files().len(), FILES, "after a {status}");

        scene.service.clear_faults();
        scene.run(&["flush"]).exits(0);
        scene.assert_mirrored();
    }
}

#[test]
fn a_flush_that_frees_a_refused_rename_waits_for_both_halves() {
    let scene = synced();
    let _daemon = scene.daemon(&[]);
    scene.service.fail(Route::Bulk, Fault::refuse(403, "not now"));
    scene.service.fail(Route::Put, Fault::refuse(403, "not now"));
    scene.shell("mv d/0 moved; rm d/1");
    scene.run(&["flush"]).exits(77);
    assert_eq!((scene.remote("d/0").is_some(), scene.remote("d/1")), (true, None));

    scene.service.clear_faults();
    scene.run(&["flush"]).exits(0);
    scene.assert_mirrored();
}

#[test]
fn a_peers_rename_that_is_seen_across_two_runs_is_held_only_until_its_second_half() {
    let scene = synced();
    numbered(FILES).for_each(|(name, _)| scene.delete_remote(&name));
    scene.once(&[]).exits(1);
    numbered(FILES - 1).for_each(|(name, bytes)| scene.put(&format!("new/{name}"), bytes));
    scene.once(&[]).exits(1);
    assert_eq!(scene.state()["heldDeletes"]["remote"], 1);
    assert_eq!(scene.files().len(), FILES);
}
