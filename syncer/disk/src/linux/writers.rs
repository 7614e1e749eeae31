//! Who has a file open for writing, from a census of `/proc`. It stands in where there are no leases.
//!
//! One census answers for many files. "Nobody" is said only if every process that can reach the
//! mirror was seen, and of a displaced file only by a census that began after it had moved.

use std::{
    collections::HashSet,
    ffi::OsString,
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use nix::{
    errno::Errno,
    sys::{
        stat::fstat,
        statfs::{OVERLAYFS_SUPER_MAGIC, fstatfs},
    },
};
use relayfile_state::files::if_present;
use rustix::fs::{AtFlags, CWD, StatxFlags, makedev, statx};

use crate::{Root, TEMPORARY_DIR};

/// How long a census is believed.
const FRESH_FOR: Duration = Duration::from_millis(50);
/// Each census is paid for with a rest this many times as long, of which `SAVED_REST` can be saved up.
const REST_FACTOR: u32 = 10;
const SAVED_REST: Duration = Duration::from_secs(2);
/// A child may take a file over from a parent that then closes it, so newcomers are looked at too.
const MAX_ROUNDS: usize = 8;
/// The kernel's fixed number for the PID namespace that holds all others.
const WHOLE_MACHINE: &str = "pid:[4026531836]";

#[derive(Default)]
pub struct Writers {
    latest: Option<Census>,
    rests_until: Option<Instant>,
}

struct Census {
    ended: Instant,
    is_complete: bool,
    /// What was in the temporary directory when it began.
    displaced: HashSet<OsString>,
    /// By device and inode.
    open: HashSet<(u64, u64)>,
    /// By inode alone: on overlayfs and btrfs a map names another device than `stat` does.
    mapped: HashSet<u64>,
}

impl Writers {
    /// Whether a census can ever say "nobody" here.
    pub fn can_rule_out(root: &Root) -> bool {
        Census::take(root).is_complete
    }

    pub fn hold(&mut self, root: &Root, path: &Path) -> Option<bool> {
        let file = match root.stat(path) {
            Ok(file) if file.st_mode & libc::S_IFMT == libc::S_IFREG => file,
            Ok(_) | Err(Errno::ENOENT) => return Some(false),
            Err(_) => return None,
        };
        let name = path.strip_prefix(TEMPORARY_DIR).ok().map(Path::as_os_str);
        let covers = |census: &Census| name.is_none_or(|name| census.displaced.contains(name));
        let began = Instant::now();
        let mut is_fresh =
            self.latest.as_ref().is_some_and(|it| began < it.ended + FRESH_FOR && covers(it));
        if !is_fresh && self.rests_until.is_none_or(|until| until <= began + SAVED_REST) {
            self.latest = Some(Census::take(root));
            let from = self.rests_until.map_or(began, |until| until.max(began));
            self.rests_until = Some(from + began.elapsed() * REST_FACTOR);
            is_fresh = true;
        }
        let census = self.latest.as_ref()?;
        let is_held = census.open.contains(&(file.st_dev, file.st_ino))
            || census.mapped.contains(&file.st_ino);
        (is_held || (is_fresh && census.is_complete)).then_some(is_held)
    }
}

impl Census {
    fn take(root: &Root) -> Self {
        let mut census = Self {
            ended: Instant::now(),
            is_complete: false,
            // Without the listing it covers no displaced file, which is safe.
            displaced: root.names(TEMPORARY_DIR.as_ref()).into_iter().flatten().collect(),
            open: HashSet::new(),
            mapped: HashSet::new(),
        };
        let is_machine =
            fs::read_link("/proc/self/ns/pid").is_ok_and(|it| it == Path::new(WHOLE_MACHINE));
        let saw_all = census.visit_all(is_machine).unwrap_or(false);
        census.is_complete = saw_all && (is_machine || is_on_containers_own_disk(root));
        census.ended = Instant::now();
        census
    }

    /// Returns whether every process could be looked at.
    fn visit_all(&mut self, is_machine: bool) -> io::Result<bool> {
        let (mut seen, mut saw_all) = (HashSet::new(), true);
        for _ in 0..MAX_ROUNDS {
            let known = seen.len();
            for entry in fs::read_dir("/proc")? {
                let pid = entry?.file_name().to_str().and_then(|name| name.parse::<u32>().ok());
                let Some(pid) = pid.filter(|pid| seen.insert(*pid)) else { continue };
                let process = PathBuf::from(format!("/proc/{pid}"));
                // A machine's init may be closed even to root. What it opens for a service, the service holds.
                saw_all &=
                    self.visit(&process).is_ok() || has_ended(&process) || (is_machine && pid == 1);
            }
            if seen.len() == known {
                // With `hidepid`, other users' processes are not even listed.
                return Ok(saw_all && seen.contains(&1));
            }
        }
        Ok(false)
    }

    fn visit(&mut self, process: &Path) -> io::Result<()> {
        for entry in fs::read_dir(process.join("fd"))? {
            // It may have been closed meanwhile.
            if_present(self.visit_descriptor(process, Path::new(&entry?.file_name())))?;
        }
        // A shared map outlives its descriptor, and can be made writable later.
        self.mapped.extend(mapped_by(process)?);
        Ok(())
    }

    fn visit_descriptor(&mut self, process: &Path, number: &Path) -> io::Result<()> {
        let link = process.join("fd").join(number);
        if !fs::read_link(&link)?.is_absolute() {
            return Ok(());
        }
        let info = fs::read_to_string(process.join("fdinfo").join(number))?;
        let flags = info.lines().find_map(|line| line.strip_prefix("flags:"));
        let flags = flags.and_then(|flags| i32::from_str_radix(flags.trim(), 8).ok());
        if flags.is_some_and(|flags| flags & libc::O_ACCMODE == libc::O_RDONLY) {
            return Ok(());
        }
        // The flag keeps the question from a server that hangs, and from our own FUSE mount.
        match statx(CWD, &link, AtFlags::STATX_DONT_SYNC, StatxFlags::INO) {
            Ok(file) => {
                self.open.insert((makedev(file.stx_dev_major, file.stx_dev_minor), file.stx_ino));
                Ok(())
            }
            // Another user's FUSE mount, or a dead one, is not the mirror's file system.
            Err(rustix::io::Errno::ACCESS | rustix::io::Errno::NOTCONN) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}

/// The inodes that the processes which can be looked at have in shared maps.
pub fn shared_maps() -> HashSet<u64> {
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    processes.flat_map(|process| mapped_by(&process.path())).flatten().collect()
}

fn mapped_by(process: &Path) -> io::Result<Vec<u64>> {
    let inode = |line: &str| {
        let mut fields = line.split_ascii_whitespace();
        fields.nth(1).filter(|access| access.ends_with('s'))?;
        fields.nth(2)?.parse().ok()
    };
    Ok(String::from_utf8_lossy(&fs::read(process.join("maps"))?)
        .lines()
        .filter_map(inode)
        .collect())
}

fn has_ended(process: &Path) -> bool {
    match fs::read(process.join("status")) {
        Ok(status) => String::from_utf8_lossy(&status).contains("\nState:\tZ"),
        Err(error) => matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)),
    }
}

/// A volume may be shared with a container whose processes do not show here; the root overlay is not.
fn is_on_containers_own_disk(root: &Root) -> bool {
    let is_overlay = fstatfs(root).is_ok_and(|it| it.filesystem_type() == OVERLAYFS_SUPER_MAGIC);
    let devices = fstat(root).ok().zip(fs::metadata("/").ok());
    is_overlay && devices.is_some_and(|(mirror, top)| mirror.st_dev == top.dev())
}

#[cfg(test)]
mod tests {

    use super::*;

    #[test]
    fn a_writer_is_seen_after_its_file_has_moved_and_a_reader_is_none() {
        let home = tempfile::tempdir().unwrap();
        let root = Root::at(&home).unwrap();
        root.make_dirs(TEMPORARY_DIR.as_ref()).unwrap();
        let [log, notes] = ["log", "notes"].map(|name| home.path().join(name));
        fs::write(&notes, "").unwrap();
        let (mut writers, _reader) = (Writers::default(), fs::File::open(&notes).unwrap());
        assert_ne!(writers.hold(&root, "notes".as_ref()), Some(true));
        // That census is fresh, but older than the move.
        let _writer = fs::File::create(&log).unwrap();
        let displaced = Path::new(TEMPORARY_DIR).join("log");
        fs::rename(log, home.path().join(&displaced)).unwrap();
        assert_ne!(writers.hold(&root, &displaced), Some(false));
        assert_eq!(Writers::default().hold(&root, &displaced), Some(true));
    }
}
