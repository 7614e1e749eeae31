//! Symlinks, modes and raw uploads travel where the service offers them, and nowhere else.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use relayfile_fixtures::{Config, Profile, workspace};

use crate::scene::{Scene, wait_until};

fn with_features() -> Scene {
    Scene::on(Config {
        symlinks: true,
        raw_uploads: true,
        max_body: 100_000,
        ..Profile::Hosted.into()
    })
}

fn mode(scene: &Scene, name: &str) -> Option<u32> {
    Some(scene.path(name).metadata().ok()?.mode() & 0o7777)
}

#[test]
fn symlinks_travel_both_ways() {
    let scene = with_features();
    scene.put("a", "1");
    scene.service.put_symlink(&scene.remote_path("listed"), "a");
    let _daemon = scene.daemon(&[]);
    assert_eq!(fs::read_link(scene.path("listed")).unwrap(), Path::new("a"));

    scene.service.put_symlink(&scene.remote_path("live"), "dangling");
    wait_until("the link arrives", || {
        fs::read_link(scene.path("live")).is_ok_and(|target| target == *"dangling")
    });
    scene.shell("ln -s a mine");
    scene.run(&["flush"]).exits(0);
    assert_eq!(scene.service.symlink_target(&scene.remote_path("mine")).unwrap(), "a");
    assert_eq!(scene.service.writes().len(), 1);
}

#[test]
fn a_file_can_become_a_symlink_with_the_same_bytes_and_back() {
    let scene = with_features();
    scene.put("x", "target");
    scene.sync();
    scene.service.put_symlink(&scene.remote_path("x"), "target");
    scene.sync();
    assert!(scene.path("x").is_symlink());
    scene.shell("rm x; printf target > x");
    scene.sync();
    assert_eq!(scene.service.symlink_target(&scene.remote_path("x")), None);
}

#[test]
fn a_directory_can_take_the_place_of_a_symlink() {
    let scene = with_features();
    scene.service.put_symlink(&scene.remote_path("a"), "b");
    scene.sync();
    scene.delete_remote("a");
    scene.put("a/x", "text");
    scene.sync();
    assert_eq!(scene.read("a/x").unwrap(), "text");
}

#[test]
fn a_remote_symlink_is_no_way_out_of_the_mirror() {
    let scene = with_features();
    let outside = scene.outside("outside");
    fs::create_dir(&outside).unwrap();
    scene.service.put_symlink(&scene.remote_path("door"), outside.to_str().unwrap());
    scene.sync();
    scene.put("door/planted", "untrusted");
    scene.sync();
    assert_eq!(fs::read_dir(outside).unwrap().count(), 0);
}

#[test]
fn verify_only_warns_of_a_symlink_that_is_left_out() {
    let scene = with_features();
    scene.service.put_symlink(&scene.remote_path("door"), "../outside");
    scene.service.put_symlink(&scene.remote_path("inward"), "a");
    scene.sync();
    scene.run(&["verify"]).exits(0).says("door");
    fs::remove_file(scene.path("inward")).unwrap();
    scene.run(&["verify"]).exits(1).says("inward");
}

#[test]
fn modes_travel_both_ways_but_never_setuid() {
    let scene = with_features();
    scene.service.put_with_mode(&scene.remote_path("theirs"), "1", 0o4755);
    scene.put("mine", "1");
    let _daemon = scene.daemon(&[]);
    assert_eq!(mode(&scene, "theirs"), Some(0o755));

    scene.shell("chmod 755 mine");
    wait_until("the mode is sent", || {
        scene.service.mode(&scene.remote_path("mine")) == Some(0o755)
    });
    scene.service.put_with_mode(&scene.remote_path("theirs"), "1", 0o644);
    wait_until("the mode arrives", || mode(&scene, "theirs") == Some(0o644));
}

#[test]
fn a_file_too_large_for_json_goes_up_raw() {
    let scene = with_features();
    scene.write("binary", workspace::noise(300_000, 1));
    scene.write("text", "\u{e9}".repeat(150_000));
    scene.sync();
    scene.assert_mirrored();
}

#[test]
fn nothing_newer_is_sent_to_a_service_that_does_not_offer_it() {
    let scene = Scene::with(&[]);
    scene.sync();
    // The Go server would take these bytes, sent raw, for an empty file.
    scene.write("object.json", format!("{{\"padding\":\"{}\"}}", "x".repeat(700_000)));
    scene.run(&["flush"]).exits(0);
    assert_eq!(scene.remote("object.json"), scene.read("object.json"));
}
