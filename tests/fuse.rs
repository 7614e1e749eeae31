//! The FUSE face, on real mounts.

mod coherence;
mod gaps;
mod life;
mod model;
mod outliving;
mod posix;
mod providers;
mod tools;
mod users;
mod write_back;

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use relayfile_fixtures::{Fault, Gate, Profile};

use crate::scene::{Process, Scene, wait_until};

/// Ends the test, loudly, where there is no FUSE.
macro_rules! needs_fuse {
    () => {
        if !crate::scene::require_fuse() {
            return;
        }
    };
}
pub(crate) use needs_fuse;

/// With caches that never expire within a test, so that only an invalidation can refresh them.
const FUSE: [&str; 4] = ["--mode", "fuse", "--fuse-content-ttl", "1h"];

/// Returns once the mount is up, however far the bootstrap is.
pub fn mount(scene: &Scene, arguments: &[&str]) -> Process {
    let mut daemon = scene.spawn(&[&FUSE, arguments].concat());
    wait_until("the mount is up", || {
        assert!(daemon.is_running(), "the daemon ended before it had mounted");
        scene.is_mounted() && scene.state()["writer"]["pid"] == daemon.pid()
    });
    daemon
}

pub fn mount_ready(scene: &Scene, arguments: &[&str]) -> Process {
    let daemon = mount(scene, arguments);
    scene.wait_ready();
    daemon
}

/// The process that serves the scene's mount, as the mount table names it.
pub fn face_of(scene: &Scene) -> Pid {
    let table = std::fs::read_to_string("/proc/self/mounts").unwrap();
    let mount = table.lines().rfind(|line| line.split(' ').nth(1) == scene.dir.to_str());
    Pid::from_raw(mount.unwrap().split(':').nth(1).unwrap().parse().unwrap())
}

pub fn is_alive(process: Pid) -> bool {
    let status = std::fs::read_to_string(format!("/proc/{process}/status"));
    status.is_ok_and(|status| !status.contains("zombie"))
}

/// Kills the daemon and then its face, which leaves a dead mount.
pub fn crash_whole(scene: &Scene, daemon: Process) {
    let face = face_of(scene);
    daemon.crash();
    kill(face, Signal::SIGKILL).unwrap();
    wait_until("the mount is dead", || nix::sys::statvfs::statvfs(&scene.dir).is_err());
}

/// A scene whose files stay gaps until the gate opens.
fn unfetched(files: &[(&str, &str)]) -> (Scene, Gate) {
    let scene = Scene::on(Profile::Bare);
    files.iter().for_each(|(name, text)| scene.put(name, text));
    let gate = Gate::default();
    scene.service.fail_when(|request| request.route.fetches(), Fault::Hang(gate.clone()));
    (scene, gate)
}

/// The directory beneath the mount, as a process that was in it first still sees it.
pub struct Beneath(File);

impl Beneath {
    /// Must come before the mount.
    pub fn of(scene: &Scene) -> Self {
        Self(File::open(&scene.dir).unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{name}", self.0.as_raw_fd()).into()
    }
}

/// Whether the process is in a call that waits for the mount.
pub fn waits_on_mount(process: &Process) -> bool {
    let channel =
        std::fs::read_to_string(format!("/proc/{}/wchan", process.pid())).unwrap_or_default();
    channel.contains("request_wait_answer") || channel.contains("fuse")
}
