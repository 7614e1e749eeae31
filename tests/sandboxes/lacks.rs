//! Kernels and file systems that lack something. `scripts/sandboxes` runs the other tests on them too.

use std::fs::File;
use std::io::Write;

use relayfile_fixtures::Profile;

use crate::scene::{Process, Scene, files_below, numbered, require, require_root, wait_until};

/// gVisor's overlay, its volumes, NFSv4, and a folder that a hypervisor shares.
const PLATFORMS: [&str; 4] = [
    "exchange,leases,openat2",
    "exchange,no-replace,leases,openat2",
    "exchange,no-replace,delegations",
    "exchange,no-replace,links,leases,inotify,syncfs",
];

fn doctor(scene: &Scene) -> String {
    Process::run(&mut scene.mount_command(&["doctor"])).exits(0).stdout
}

#[test]
fn every_kind_of_change_travels_on_each_platform() {
    for lacks in PLATFORMS {
        let scene = Scene::seeded(Profile::Go, numbered(30)).without(lacks);
        scene.sync();
        scene.put("d/0", "updated");
        scene.put("d/1", "theirs");
        scene.write("d/1", "mine");
        scene.delete_remote("d/2");
        scene.shell("mv d/3 moved; rm d/4; echo new > new");
        scene.sync();
        scene.assert_mirrored();
        assert_eq!(
            (scene.files().len(), scene.conflict_copies()),
            (29, vec![b"mine".into()]),
            "{lacks}"
        );
    }
}

/// The other file is replaced later, so once it is gone the log has outlived any grace period.
fn assert_a_late_line_is_kept(scene: &Scene) {
    if !require("a /proc that shows every process", !doctor(scene).contains("pile up")) {
        return;
    }
    let _daemon = scene.daemon(&[]);
    let mut log = File::options().append(true).open(scene.path("log")).unwrap();
    for name in ["log", "other"] {
        scene.put(name, "two\n");
        scene.wait_local(name, "two\n");
    }
    wait_until("only the open file is kept", || files_below(&scene.path(".relay/tmp")).len() == 1);
    log.write_all(b"late\n").unwrap();
    drop(log);
    scene.run(&["flush"]);
    assert!(scene.keeps("late"));
}

#[test]
fn without_leases_a_replaced_file_stays_while_it_has_a_writer_and_no_longer() {
    for lacks in &PLATFORMS[..3] {
        assert_a_late_line_is_kept(
            &Scene::with(&[("log", "one\n"), ("other", "one\n")]).without(lacks),
        );
    }
}

#[test]
fn root_in_a_container_sees_the_writer_of_another_users_file() {
    if !require_root() || !crate::scene::require_kept(&["cap-chown", "cap-dac-override"]) {
        return;
    }
    let scene =
        Scene::with(&[("log", "one\n"), ("other", "one\n")]).without("cap-lease,cap-sys-ptrace");
    scene.once(&["--uid", "1000"]).exits(0);
    assert_a_late_line_is_kept(&scene);
}

#[test]
fn doctor_names_each_lack_and_its_cost() {
    if !crate::scene::require_abilities(&["links"]) {
        return;
    }
    let report = doctor(&Scene::with(&[]).without(PLATFORMS[3]));
    for cost in ["half written", "no leases", "waits for a scan", "flushed one by one"] {
        assert!(report.contains(cost), "no {cost:?} in:\n{report}");
    }
    assert!(doctor(&Scene::with(&[]).without("exchange")).contains("absent for a moment"));
}
