//! The mount, while its daemon is killed, frozen or replaced.

use std::{
    fs::{self, File},
    io::Write,
    process::Command,
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use super::{face_of, is_alive, mount, mount_ready, needs_fuse, waits_on_mount};
use crate::scene::{Process, Scene, detach, faces, require_root, wait_for, wait_until};

const LAZY: [&str; 2] = ["--lazy", "**"];

fn cat(scene: &Scene, name: &str) -> Process {
    Process::spawn(Command::new("cat").arg(scene.path(name)))
}

fn engine_of(scene: &Scene) -> Pid {
    Pid::from_raw(scene.state()["writer"]["pid"].as_i64().unwrap() as i32)
}

#[test]
fn work_goes_on_with_no_daemon_and_the_next_one_or_a_command_sends_it() {
    needs_fuse!();
    let scene = Scene::with(&[("dir/a", "a"), ("dir/gone", "gone")]);
    let daemon = mount_ready(&scene, &[]);
    let (face, mut log) = (face_of(&scene), File::create(scene.path("log")).unwrap());
    daemon.crash();
    log.write_all(b"one\n").unwrap();
    scene.shell("cd dir; cp a b; rm gone; mkdir new; mv a new/").exits(0);
    scene.run(&["flush"]).exits(0);
    assert_eq!(scene.remote_files(), ["dir/b", "dir/new/a", "log"]);

    log.write_all(b"two\n").unwrap();
    scene.put("dir/b", "a peer's");
    scene.sync();
    assert_eq!(scene.read("dir/b").unwrap(), "a peer's");
    let daemon = mount(&scene, &[]);
    log.write_all(b"three\n").unwrap();
    drop(log);
    scene.wait_remote("log", "one\ntwo\nthree\n");
    assert_eq!(face_of(&scene), face);
    daemon.stop().exits(0);
    assert!(!scene.is_mounted());
    wait_until("the face has ended", || !is_alive(face));
}

#[test]
fn a_gap_waits_for_the_next_daemon_and_fails_at_the_timeout() {
    needs_fuse!();
    let scene = Scene::with(&[("late", "bytes"), ("never", "bytes")]);
    let daemon = mount_ready(&scene, &LAZY);
    scene.shell("ls -l; mkdir .git").exits(0);
    daemon.crash();
    assert_eq!(scene.shell("cd .git; touch lock; mv lock index; ls").stdout, "index\n");
    let reader = cat(&scene, "late");
    wait_until("the reader waits", || waits_on_mount(&reader));
    let daemon = mount(&scene, &LAZY);
    assert_eq!(reader.wait().exits(0).stdout, "bytes");
    daemon.crash();
    let daemon = mount(&scene, &[&LAZY[..], &["--timeout", "1s"]].concat());
    scene.run(&["ready", "--current"]).exits(0);
    daemon.crash();
    cat(&scene, "never").wait().exits(1).says("Input/output error");
    scene.run(&["verify"]).exits(0);
    scene.run(&["flush"]).exits(0);
    assert!(scene.service.writes().is_empty());
}

#[test]
fn a_frozen_daemon_holds_up_no_file_that_is_on_disk() {
    needs_fuse!();
    let scene = Scene::with(&[("a", "one")]);
    let mut daemon = mount_ready(&scene, &[&LAZY[..], &["--cache-max-size", "1M"]].concat());
    scene.shell("cat a").exits(0);
    daemon.signal(Signal::SIGSTOP);
    assert_eq!(scene.shell("printf ' two' >> a; chmod 600 a; cat a").exits(0).stdout, "one two");
    daemon.signal(Signal::SIGCONT);
    scene.wait_remote("a", "one two");
}

const SMALL_CACHE: [&str; 4] = ["--lazy", "**", "--cache-max-size", "100K"];

fn more_than_the_cache() -> Scene {
    let files = (0..8).map(|n| (format!("dir/{n}"), format!("{n}\0").repeat(10_000).into()));
    Scene::seeded(relayfile_fixtures::Profile::Go, files)
}

/// Returns the daemon once `dir/7` is on disk, and could be evicted.
fn mount_and_fill_the_cache(scene: &Scene) -> Process {
    let daemon = mount_ready(scene, &SMALL_CACHE);
    // It is open, and so stays, while the others make the cache mark all that it holds.
    let _last = File::open(scene.path("dir/7")).unwrap();
    scene.shell("cd dir; cat 0 1 2 3 4 5 6 > /dev/null").exits(0);
    scene.run(&["flush"]).exits(0);
    daemon
}

#[test]
fn a_lazy_file_that_is_removed_between_daemons_is_not_taken_for_evicted() {
    needs_fuse!();
    let scene = more_than_the_cache();
    mount_and_fill_the_cache(&scene).crash();
    fs::remove_file(scene.path("dir/7")).unwrap();
    let _daemon = mount(&scene, &SMALL_CACHE);
    scene.run(&["flush"]).exits(0);
    assert_eq!(scene.remote_files(), (0..7).map(|n| format!("dir/{n}")).collect::<Vec<_>>());
}

#[test]
fn a_lazy_file_whose_directory_is_renamed_before_a_crash_is_not_taken_for_evicted() {
    needs_fuse!();
    // With no watcher, the daemon dies before it has seen what moved on disk.
    let scene = more_than_the_cache().without("inotify");
    let daemon = mount_and_fill_the_cache(&scene);
    fs::rename(scene.path("dir"), scene.path("new")).unwrap();
    daemon.crash();
    let _daemon = mount(&scene, &SMALL_CACHE);
    scene.run(&["flush"]).exits(0);
    assert_eq!(scene.remote_files(), (0..8).map(|n| format!("new/{n}")).collect::<Vec<_>>());
}

#[test]
fn a_file_that_arrives_just_before_a_crash_and_is_removed_stays_removed() {
    needs_fuse!();
    let scene = Scene::with(&[("dir/a", "a"), ("b", "b")]);
    let daemon = mount_ready(&scene, &LAZY);
    scene.shell("cat dir/a").exits(0);
    daemon.crash();
    fs::remove_file(scene.path("dir/a")).unwrap();
    let _daemon = mount(&scene, &LAZY);
    scene.run(&["flush"]).exits(0);
    assert_eq!(scene.remote_files(), ["b"]);
}

#[test]
fn a_daemon_is_replaced_under_an_open_file() {
    for face in faces() {
        let scene = Scene::with(&[]);
        let old = scene.daemon(face);
        scene.run(&["ready", "--current"]).exits(0);
        let mut log = File::create(scene.path("log")).unwrap();
        scene.service.set_online(false);
        log.write_all(b"before\n").unwrap();
        let new = scene.spawn(&[face, &["--replace"]].concat());
        old.wait().exits(0).says("another daemon takes over");
        log.write_all(b"after\n").unwrap();
        drop(log);
        scene.service.set_online(true);
        scene.wait_remote("log", "before\nafter\n");
        new.stop().exits(0);
        assert!(!scene.is_mounted());
    }
}

#[test]
fn a_replacement_that_is_stopped_as_it_takes_over_still_sends_and_unmounts() {
    for face in faces() {
        let scene = Scene::with(&[]);
        let old = scene.daemon(face);
        let new = scene.spawn(&[face, &["--replace"]].concat());
        old.wait_for_log("another daemon takes over");
        scene.write("a", "last");
        new.stop().exits(0);
        assert_eq!((scene.remote("a").unwrap(), scene.is_mounted()), ("last".into(), false));
    }
}

#[test]
fn a_replacement_that_cannot_work_stops_nothing() {
    for face in faces() {
        let scene = Scene::with(&[]);
        let mut old = scene.daemon(face);
        let replace = |flags: &[&str]| scene.spawn(&[face, &["--replace"], flags].concat()).wait();
        let mut other = scene.mount_command(&[face, &["--replace"]].concat());
        Process::run(other.args(["--workspace", "other"])).exits(1).says("it mirrors");
        replace(&["--token-file", "/missing"]).exits(1).says("/missing");
        scene.write("a", "sent");
        scene.wait_remote("a", "sent");
        assert!(old.is_running());
    }
}

#[test]
fn a_mount_of_another_kind_goes_unless_it_is_in_use() {
    needs_fuse!();
    let scene = Scene::with(&[]);
    let daemon = mount_ready(&scene, &[]);
    let mut open = File::create(scene.path("a")).unwrap();
    daemon.crash();
    let plain = scene.spawn(&[]);
    plain.wait_for_log("is in use");
    open.write_all(b"kept").unwrap();
    drop(open);
    scene.wait_remote("a", "kept");
    plain.crash();
    let _plain = scene.spawn(&[]);
    wait_until("the files are plain", || !scene.is_mounted());
}

#[test]
fn the_face_and_its_daemon_end_with_the_mount_or_on_a_signal_to_the_face() {
    needs_fuse!();
    let terminate = |scene: &Scene| kill(face_of(scene), Signal::SIGTERM).unwrap();
    for end in [terminate, |scene: &Scene| detach(&scene.dir)] {
        let scene = Scene::with(&[]);
        let (daemon, face) = (mount_ready(&scene, &[]), face_of(&scene));
        scene.write("a", "last");
        end(&scene);
        daemon.wait().exits(0);
        assert_eq!((scene.remote("a").unwrap(), scene.is_mounted()), ("last".into(), false));
        wait_until("the face has ended", || !is_alive(face));
    }
}

#[test]
fn a_face_that_is_killed_under_its_daemon_is_mounted_anew() {
    needs_fuse!();
    let scene = Scene::with(&[]);
    let daemon = mount_ready(&scene, &[]);
    scene.service.set_online(false);
    scene.write("a", "unsent");
    kill(face_of(&scene), Signal::SIGKILL).unwrap();
    daemon.wait_for_log("has died");
    scene.service.set_online(true);
    scene.wait_remote("a", "unsent");
    wait_until("it is mounted again", || scene.is_mounted() && scene.has("a"));
}

#[test]
fn the_face_has_no_token_and_greets_no_other_user() {
    needs_fuse!();
    if !require_root() {
        return;
    }
    let scene = Scene::with(&[]);
    mount_ready(&scene, &["--allow-other"]).crash();
    let environment = fs::read_to_string(format!("/proc/{}/environ", face_of(&scene))).unwrap();
    assert!(!environment.contains("RELAYFILE"), "{environment}");
    const GREETING: &str = "import os, socket, sys
name = [line.split()[0] for line in open('/proc/mounts') if line.split()[1] == sys.argv[1]][0]
os.setuid(int(sys.argv[2]))
door = socket.socket(socket.AF_UNIX)
door.connect('\\0' + name)
print(len(door.recv(1)))";
    for (user, bytes) in [("0", "1\n"), ("1000", "0\n")] {
        let mut python = Command::new("python3");
        python.args(["-c", GREETING]).arg(&scene.dir).arg(user);
        assert_eq!(Process::run(&mut python).exits(0).stdout, bytes);
    }
}

#[test]
fn run_starts_its_daemon_again_and_stores_the_work_when_it_has_given_up() {
    for (face, kills) in faces().into_iter().flat_map(|face| [(face, 1), (face, 11)]) {
        let scene = Scene::with(&[]);
        let (go, script) = (
            scene.outside("go"),
            "exec 3> log; echo before >&3; touch started; \
             until [ -e \"$0\" ]; do sleep 0.02; done; echo after >&3; exit 3",
        );
        let mut run = scene.mount_command(&[&["run"], face].concat());
        let run = Process::spawn(run.args(["--", "sh", "-c", script]).arg(&go));
        scene.wait_remote("started", "");
        let mut last = None;
        for _ in 0..kills {
            let is_new = |engine: &Pid| Some(*engine) != last;
            last = Some(wait_for("a daemon runs", || Some(engine_of(&scene)).filter(is_new)));
            kill(last.unwrap(), Signal::SIGKILL).unwrap();
        }
        if kills == 1 {
            scene.put("news", "arrives");
            scene.wait_local("news", "arrives");
        } else {
            run.wait_for_log("keeps dying");
        }
        fs::write(&go, "").unwrap();
        run.wait().exits(3);
        assert_eq!(scene.remote("log").unwrap(), "before\nafter\n");
        assert!(!scene.is_mounted());
    }
}
