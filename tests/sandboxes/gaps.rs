//! Tools that trust `stat`, on files that have not arrived.

use std::fs;
use std::process::Command;

use relayfile_fixtures::{Fault, Gate, Profile};

use crate::fuse::waits_on_mount;
use crate::scene::{Process, Scene, fetches, require_fuse, require_program, wait_until};

const LOGO: [u8; 3000] = [0xfe; 3000];

fn mounted_with_gaps() -> (Scene, Gate, Process) {
    let (scene, gate) = (Scene::on(Profile::Bare), Gate::default());
    scene.put("data/logo.txt", LOGO);
    scene.put("data/notes.md", "text\n");
    scene.service.fail_when(fetches, Fault::Hang(gate.clone()));
    let daemon = scene.spawn(&["--mode", "fuse"]);
    wait_until("the mount is up", || scene.is_mounted());
    (scene, gate, daemon)
}

#[test]
fn git_and_tar_take_a_binary_gap_whole() {
    if !require_fuse() || !require_program("git") {
        return;
    }
    for (take, give) in [
        ("git --git-dir=../git --work-tree=. add data", "git --git-dir=../git show :data/logo.txt"),
        ("tar cf ../tar data", "tar xOf ../tar data/logo.txt"),
    ] {
        let (scene, gate, _daemon) = mounted_with_gaps();
        scene.shell("ls data; git --git-dir=../git init -q").exits(0);
        let script = format!("cd \"$0\"; exec {take}");
        let tool = Process::spawn(Command::new("sh").args(["-ec", &script]).arg(&scene.dir));
        // Once the listing is in, only content keeps a call waiting from one look to the next.
        let mut looks = 0;
        wait_until("a call waits for a file", || {
            looks = if waits_on_mount(&tool) { looks + 1 } else { 0 };
            looks >= 10
        });
        gate.open();
        tool.wait().exits(0);
        scene.shell(&format!("{give} > ../out")).exits(0);
        assert_eq!(fs::read(scene.outside("out")).unwrap(), LOGO);
    }
}

#[test]
fn a_directorys_times_move_for_a_change_and_not_for_an_arrival() {
    if !require_fuse() {
        return;
    }
    let (scene, gate, _daemon) = mounted_with_gaps();
    let times = || scene.shell("stat --cached=never -c '%y %z' data").stdout;
    scene.shell("ls data");
    let before = times();
    gate.open();
    scene.wait_ready();
    assert_eq!(times(), before);
    scene.put("data/new", "");
    wait_until("a new file moves them", || times() != before);
}
