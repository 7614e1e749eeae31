//! On tmpfs, a store to a page that is mapped already changes no file time. A flush finds it all the same.

use std::fs;
use std::process::Command;

use nix::sys::signal::Signal;

use crate::scene::{Process, Scene, require_program, wait_until};

const STORE_TWICE: &str = "import mmap, os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
shared = mmap.mmap(os.open(sys.argv[1], os.O_RDWR), 0)
for text in 'one', 'two':
    shared[:] = text.encode()
    print('stored', text, file=sys.stderr)
    signal.sigwait([signal.SIGUSR1])";

const READ_AND_STORE: &str = "import mmap, os, signal, sys
shared = mmap.mmap(os.open(sys.argv[1], os.O_RDWR), 0)
shared[:] = shared[:].upper()
print('stored', file=sys.stderr)
signal.pause()";

/// Flushes once the file's stamp is old enough to be believed.
fn flush_at_rest(scene: &Scene) {
    let modified = fs::metadata(scene.path("db")).unwrap().modified().unwrap();
    wait_until("the stamp has aged", || modified.elapsed().is_ok_and(|age| age.as_millis() > 200));
    scene.run(&["flush"]).exits(0);
}

fn flush_each_store(with_daemon: bool, between_stores: impl Fn(&Scene)) {
    if !require_program("python3") {
        return;
    }
    let in_memory = tempfile::tempdir_in("/dev/shm").unwrap();
    let mut scene = Scene::with(&[("db", "old")]);
    scene.mirror.dir = in_memory.path().into();
    scene.sync();
    let _daemon = with_daemon.then(|| scene.daemon(&[]));
    let mut writer =
        Process::spawn(Command::new("python3").args(["-c", STORE_TWICE]).arg(scene.path("db")));
    writer.wait_for_log("stored one");
    flush_at_rest(&scene);
    assert_eq!(scene.remote("db").unwrap(), "one");
    between_stores(&scene);
    writer.signal(Signal::SIGUSR1);
    writer.wait_for_log("stored two");
    scene.run(&["flush"]).exits(0);
    assert_eq!(scene.remote("db").unwrap(), "two");
}

#[test]
fn a_flush_finds_a_store_that_left_no_trace() {
    flush_each_store(false, |_| {});
    flush_each_store(true, |_| {});
}

#[test]
fn a_flush_finds_a_first_store_whose_map_is_open_or_has_gone() {
    if !require_program("python3") {
        return;
    }
    for with_daemon in [false, true] {
        let in_memory = tempfile::tempdir_in("/dev/shm").unwrap();
        let mut scene = Scene::with(&[("db", "old")]);
        scene.mirror.dir = in_memory.path().into();
        scene.sync();
        let _daemon = with_daemon.then(|| scene.daemon(&[]));
        flush_at_rest(&scene);
        let mut writer = Process::spawn(
            Command::new("python3").args(["-c", READ_AND_STORE]).arg(scene.path("db")),
        );
        writer.wait_for_log("stored");
        if !with_daemon {
            writer.signal(Signal::SIGTERM);
            writer.wait();
        }
        scene.run(&["flush"]).exits(0);
        assert_eq!(scene.remote("db").unwrap(), "OLD");
    }
}

#[test]
fn a_flush_finds_it_after_another_writer_has_closed_the_file() {
    flush_each_store(true, |scene| {
        scene.append("db", "");
        flush_at_rest(scene);
    });
}
