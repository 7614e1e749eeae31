//! Tools that trust `stat`, on files that have not arrived.

use std::fs;
use std::process::Command;

use relayfile_fixtures::{Fault, Gate, Profile};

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
    for script in [
        "export GIT_DIR=../git; git init -q; git --work-tree=. add data; git show :data/logo.txt > ../out",
        "tar cf ../tar data; tar xOf ../tar data/logo.txt > ../out",
    ] {
        let (scene, gate, _daemon) = mounted_with_gaps();
        let script = format!("cd \"$0\"; ls data > /dev/null; {script}");
        let tool = Process::spawn(Command::new("sh").args(["-ec", &script]).arg(&scene.dir));
        wait_until("a call waits for a file", || waits_for_a_file(&scene));
        gate.open();
        tool.wait().exits(0);
        assert_eq!(fs::read(scene.outside("out")).unwrap(), LOGO);
    }
}

/// Once the listing is in, a thread of this name can only be waiting for content.
fn waits_for_a_file(scene: &Scene) -> bool {
    let threads = fs::read_dir(format!("/proc/{}/task", scene.state()["writer"]["pid"]));
    let mut names =
        threads.into_iter().flatten().flatten().flat_map(|it| fs::read(it.path().join("comm")));
    scene.service.requests().iter().any(fetches) && names.any(|name| name == b"fuse-wait\n")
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
