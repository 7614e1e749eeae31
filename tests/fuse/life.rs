//! Mounting, unmounting and coming back.

use std::fs::File;
use std::io::Write;

use relayfile_fixtures::{Profile, workspace};

use super::{FUSE, crash_whole, mount, mount_ready, needs_fuse};
use crate::scene::{Scene, mount_points};

#[test]
fn a_mount_reads_as_the_service_does_and_leaves_plain_files() {
    needs_fuse!();
    let scene = Scene::seeded(Profile::Go, workspace::reference(200, 1));
    let daemon = mount(&scene, &[]);
    scene.assert_mirrored();
    scene.wait_ready();
    daemon.stop().exits(0);
    assert!(!scene.is_mounted());
    scene.assert_mirrored();
    assert!(scene.service.writes().is_empty());
}

#[test]
fn a_mount_over_a_finished_mirror_fetches_nothing_and_works_offline() {
    needs_fuse!();
    let scene = Scene::with(&[("dir/a.md", "cached")]);
    scene.sync();
    scene.service.clear_journal();
    scene.service.set_online(false);
    let _daemon = mount(&scene, &[]);
    assert_eq!(scene.shell("cat dir/*; mkdir new; printf offline > new/b.md").stdout, "cached");
    scene.service.set_online(true);
    scene.wait_remote("new/b.md", "offline");
    assert!(!scene.service.sent_paths().contains(&scene.remote_path("dir/a.md")));
}

#[test]
fn a_restart_replaces_a_dead_mount_that_is_in_use_and_sends_what_was_unsent() {
    needs_fuse!();
    let scene = Scene::with(&[]);
    let daemon = mount_ready(&scene, &[]);
    scene.service.set_online(false);
    let mut still_open = File::create(scene.path("unsent.md")).unwrap();
    still_open.write_all(b"unsent\n").unwrap();
    crash_whole(&scene, daemon);
    scene.service.set_online(true);
    let _daemon = mount(&scene, &[]);
    scene.wait_remote("unsent.md", "unsent\n");
    assert_eq!(mount_points().iter().filter(|point| **point == scene.dir).count(), 1);
}

#[test]
fn a_busy_mount_is_unmounted_with_its_writes_sent() {
    needs_fuse!();
    let scene = Scene::with(&[]);
    let daemon = mount_ready(&scene, &[]);
    let mut still_open = File::create(scene.path("open.md")).unwrap();
    still_open.write_all(b"so far").unwrap();
    daemon.stop().exits(0);
    assert!(!scene.is_mounted());
    assert_eq!(scene.remote("open.md").unwrap(), "so far");
}

#[test]
fn a_live_mount_keeps_its_one_owner() {
    needs_fuse!();
    let scene = Scene::with(&[("a.md", "one")]);
    let daemon = mount_ready(&scene, &[]);
    assert_ne!(scene.spawn(&FUSE).wait().code, Some(0));
    scene.write("b.md", "two");
    scene.sync();
    assert_eq!(scene.remote("b.md").unwrap(), "two");
    assert_eq!(scene.state()["writer"]["pid"], daemon.pid());
    assert!(scene.is_mounted());
}
