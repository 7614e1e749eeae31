//! What an end-to-end test stands on: a service, a temporary home, and mirrors of the one in the other.
//!
//! Everything cleans up when dropped, also after a panic. A [`Process`] is killed, and prints its log if the test
//! failed; a [`Scene`] detaches whatever is still mounted in its home before removing it.

mod mirror;
mod platform;
mod process;

use std::fs;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::mount::{MntFlags, umount2};
use relayfile_fixtures::{Config, Profile, Request, Service};
use tempfile::TempDir;

pub use self::mirror::Mirror;
pub use self::process::{Finished, Process};

/// The remote directory that mirrors show, unless a test changes [`Mirror::root`].
pub const ROOT: &str = "/repo";

/// Far more than any wait needs, even on a busy machine. Only a failing test pays it.
const DEADLINE: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(10);

/// A service and one mirror of it, whose methods the scene lends.
pub struct Scene {
    pub mirror: Mirror,
    pub service: Service,
    home: TempDir,
}

impl Scene {
    /// On the Go profile, with these text files below [`ROOT`].
    pub fn with(files: &[(&str, &str)]) -> Self {
        Self::seeded(
            Profile::Go,
            files.iter().map(|(name, text)| (name.to_string(), text.as_bytes().to_vec())),
        )
    }

    /// On a profile or a configuration, with no files.
    pub fn on(config: impl Into<Config>) -> Self {
        Self::seeded(config, [])
    }

    pub fn seeded(
        config: impl Into<Config>,
        files: impl IntoIterator<Item = (String, Vec<u8>)>,
    ) -> Self {
        let service = Service::start(config);
        service.seed(ROOT, files);
        let home = tempfile::Builder::new().prefix("relayfile-").tempdir().unwrap();
        Self { mirror: Mirror::new(service.handle(), home.path(), "mirror"), service, home }
    }

    /// A further mirror of the same root, with a directory and a state directory of its own.
    pub fn peer(&self, name: &str) -> Mirror {
        Mirror::new(self.service.handle(), self.home.path(), name)
    }

    /// Gives the mirror a token for its root alone, which may not read the event feed.
    pub fn scope_token_to_root(&mut self) {
        self.mirror.token = self.service.scoped_token(&[&format!("relayfile:fs:manage:{ROOT}/**")]);
    }

    /// Runs the binary without these abilities too, as `platform` names them.
    pub fn without(mut self, lacks: &str) -> Self {
        self.mirror.lacks += &format!(",{lacks}");
        self
    }

    /// A path outside every mirror.
    pub fn outside(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }
}

impl Deref for Scene {
    type Target = Mirror;

    fn deref(&self) -> &Mirror {
        &self.mirror
    }
}

impl Drop for Scene {
    fn drop(&mut self) {
        for point in mount_points().iter().rev().filter(|point| point.starts_with(self.home.path()))
        {
            detach(point);
        }
    }
}

/// Takes a mount away, dead or alive.
pub fn detach(point: &Path) {
    // Only root may unmount directly; anybody else can have mounted nothing but FUSE.
    // Forcing it also frees whoever still waits for a reply.
    if umount2(point, MntFlags::MNT_DETACH | MntFlags::MNT_FORCE).is_err() {
        let detached = Command::new("fusermount3").arg("-uz").arg(point).status();
        if !detached.is_ok_and(|status| status.success()) {
            eprintln!("could not detach {}", point.display());
        }
    }
}

/// Read from the kernel's table, which unlike `stat` cannot hang on a dead mount.
pub fn mount_points() -> Vec<PathBuf> {
    let table = fs::read_to_string("/proc/self/mountinfo").unwrap_or_default();
    table
        .lines()
        .filter_map(|line| line.split(' ').nth(4))
        .map(|point| point.replace(r"\040", " ").into())
        .collect()
}

/// The first value that `probe` yields before the deadline.
fn poll<T>(mut probe: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        match probe() {
            None if start.elapsed() < DEADLINE => sleep(POLL),
            outcome => return outcome,
        }
    }
}

/// Polls until `probe` yields a value. Panics with `what` at the deadline.
#[track_caller]
pub fn wait_for<T>(what: &str, probe: impl FnMut() -> Option<T>) -> T {
    let Some(value) = poll(probe) else { panic!("gave up waiting until {what}") };
    value
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

/// Whether a test that needs `facility` can run. Where it is missing the test skips loudly, but in CI it fails.
#[must_use]
#[track_caller]
pub fn require(facility: &str, present: bool) -> bool {
    if !present {
        assert!(
            std::env::var_os("CI").is_none(),
            "this test needs {facility}, and may not be skipped in CI"
        );
        let test = std::thread::current();
        let notice = format!("SKIPPED {}: needs {facility}\n", test.name().unwrap_or("a test"));
        // Written directly, because the test runner hides what a passing test prints.
        std::io::Write::write_all(&mut std::io::stderr(), notice.as_bytes()).unwrap();
    }
    present
}

/// Use as `if !require_fuse() { return; }`.
#[must_use]
#[track_caller]
pub fn require_fuse() -> bool {
    // The device and the right to mount are not enough: gVisor has both.
    static WORKS: LazyLock<bool> = LazyLock::new(|| {
        let mut doctor = Command::new(env!("CARGO_BIN_EXE_relayfile-mount"));
        platform::deprive(
            doctor
                .arg("doctor")
                .env_clear()
                .envs(std::env::var_os("PATH").map(|path| ("PATH", path))),
            &platform::lacks_of_the_run(),
        );
        Process::run(&mut doctor).stdout.contains("ok    fuse")
    });
    require("FUSE", *WORKS)
}

/// Whether the run has taken none of `abilities` away, as `platform` names them.
#[must_use]
#[track_caller]
pub fn require_kept(abilities: &[&str]) -> bool {
    let lacks = platform::lacks_of_the_run();
    require(&abilities.join(" and "), !lacks.split(',').any(|lack| abilities.contains(&lack)))
}

/// The same, for what Debian's gVisor lacks too. Some of that has no imitation.
#[must_use]
#[track_caller]
pub fn require_abilities(abilities: &[&str]) -> bool {
    require(&abilities.join(" and "), platform::lacks_of_the_run() != "gvisor")
        && require_kept(abilities)
}

#[must_use]
#[track_caller]
pub fn require_program(name: &str) -> bool {
    require(name, Command::new(name).arg("--version").output().is_ok())
}

#[must_use]
#[track_caller]
pub fn require_root() -> bool {
    require("root", is_root())
}

pub fn is_root() -> bool {
    nix::unistd::geteuid().is_root()
}

/// The relative names of everything but directories below `directory`, in order. Symlinks are not followed.
pub fn files_below(directory: &Path) -> Vec<String> {
    let mut names = Vec::new();
    // Entries may vanish under a running daemon.
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            names.extend(
                files_below(&entry.path()).into_iter().map(|below| format!("{name}/{below}")),
            );
        } else {
            names.push(name);
        }
    }
    names.sort();
    names
}

/// The files `d/0`, `d/1` and so on, which hold `genuine 0`, `genuine 1` and so on.
pub fn numbered(count: usize) -> impl Iterator<Item = (String, Vec<u8>)> {
    (0..count).map(|n| (format!("d/{n}"), format!("genuine {n}").into()))
}

/// Picks the requests for content, by any transport.
pub fn fetches(request: &Request) -> bool {
    request.route.fetches()
}

/// Picks the requests that change files, by any route.
pub fn writes(request: &Request) -> bool {
    request.route.writes()
}

/// The flags of each face that can be tried here.
pub fn faces() -> Vec<&'static [&'static str]> {
    let fuse = require_fuse().then_some(&["--fuse"][..]);
    [&[][..]].into_iter().chain(fuse).collect()
}
