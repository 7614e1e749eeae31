//! The service has no rename, so one travels as a create and a delete. The content is never without a name.

use relayfile_fixtures::{Fault, Profile, Request, Route};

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
        scene.service.fail_when(uploads, Fault::refuse(status, "not now"));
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
    scene.service.fail_when(uploads, Fault::refuse(403, "not now"));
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

fn uploads(request: &Request) -> bool {
    matches!(request.route, Route::Bulk | Route::Put)
}

/// A synced mirror of `a` and `b`, whose service now refuses every upload.
fn refusing_uploads() -> Scene {
    let scene = Scene::with(&[("a", "precious"), ("b", "other")]);
    scene.sync();
    scene.service.fail_when(uploads, Fault::refuse(403, "not now"));
    scene
}

#[test]
fn a_rename_over_a_tracked_file_keeps_the_old_name_until_it_is_stored() {
    let scene = refusing_uploads();
    scene.shell("mv a b");
    scene.run(&["flush"]).exits(77);
    assert_eq!(scene.remote("a").as_deref(), Some("precious"));
}

#[test]
fn a_second_rename_keeps_the_first_name_until_the_last_is_stored() {
    let scene = refusing_uploads();
    let _daemon = scene.daemon(&[]);
    for script in ["mv a c", "mv c d"] {
        scene.shell(script);
        scene.run(&["flush"]).exits(77);
        assert_eq!(scene.remote("a").as_deref(), Some("precious"), "after {script}");
    }
}

#[test]
fn a_passing_copy_does_not_free_the_old_name() {
    let scene = refusing_uploads();
    let _daemon = scene.daemon(&[]);
    for script in ["mv a c", "cp c d", "rm d"] {
        scene.shell(script);
        scene.run(&["flush"]).exits(77);
        assert_eq!(scene.remote("a").as_deref(), Some("precious"), "after {script}");
    }
}

#[test]
fn a_refused_empty_file_is_no_new_name_for_another() {
    let scene = Scene::with(&[("empty", "")]);
    scene.sync();
    scene.service.fail_when(uploads, Fault::refuse(403, "not now"));
    scene.shell(": > marker; rm empty");
    scene.run(&["flush"]).exits(77);
    assert_eq!(scene.remote("empty"), None);
}

const TEXT: &str = "1\n2\n3\n4\n5\n";

#[test]
fn a_peers_edit_brings_back_the_name_that_we_renamed() {
    let scene = Scene::with(&[("old/a", TEXT), ("old/b", "b")]);
    scene.sync();
    scene.shell("mv old new; echo ours >> new/a");
    scene.put("old/a", "theirs");
    scene.sync().says("both names stay");
    scene.assert_mirrored();
    assert_eq!(scene.files(), ["new/a", "new/b", "old/a"]);
    assert_eq!(scene.read("new/a").unwrap(), format!("{TEXT}ours\n"));
    assert_eq!(scene.read("old/a").unwrap(), "theirs");
}

#[test]
fn our_edit_brings_back_the_name_that_a_peer_renamed() {
    let scene = Scene::with(&[("a", TEXT)]);
    scene.sync();
    scene.put("moved/a", TEXT);
    scene.delete_remote("a");
    scene.append("a", "ours\n");
    scene.sync().says("both names stay");
    scene.assert_mirrored();
    assert_eq!(scene.read("a").unwrap(), format!("{TEXT}ours\n"));
    assert_eq!(scene.read("moved/a").unwrap(), TEXT);
}

#[test]
fn a_directory_that_a_symlink_has_replaced_is_deleted() {
    let scene = Scene::with(&[("lib/x", "x")]);
    scene.sync();
    scene.shell("mv lib lib2; ln -s lib2 lib");
    scene.run(&["flush"]).exits(0);
    assert_eq!(scene.remote_files(), ["lib", "lib2/x"]);
}
