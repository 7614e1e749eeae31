//! From flags to everything that one root needs in order to run. Reads the disk, and changes nothing in a mirror.

mod choices;
mod roots;
mod service;
pub mod stored;

use std::{
    collections::BTreeSet,
    env,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process,
    sync::Arc,
    time::Duration,
};

use nix::unistd::geteuid;
use relayfile_state::{
    RelPath, RemoteRoot, coverage::Coverage, files::make_private_dir, report::Writer,
};
use relayfile_syncer::{
    config::{Config, Permissions, Safeguards, SyncMode},
    request::Patience,
};
use serde::{Deserialize, Serialize};

pub use self::{choices::Choices, roots::roots, service::Service};
use crate::{
    args::{Conflicts, Direction, Flags, Layout, PaceFlags, values::AuditGap},
    disk,
    exit::{Fault, Result},
};

/// Launchers pass `1s`; upstream raises it to this to spare the service, and so do we.
const MIN_INTERVAL: Duration = Duration::from_secs(5);
/// Upstream's spacing of audits, in intervals, when no time is given.
const AUDIT_INTERVALS: u32 = 20;
/// Upstream's default, which is also how long the launchers' watchdog waits.
const BOOTSTRAP_IDLE: Duration = Duration::from_secs(90);

#[derive(Clone, Serialize, Deserialize)]
pub struct Settings {
    /// The mirror, with the symlinks resolved that its operator put in `--local-dir`. Any other
    /// symlink on the way to it was planted later, and is refused.
    pub dir: PathBuf,
    /// Shared by the roots of a process, and with it their connections.
    pub service: Arc<Service>,
    pub config: Config,
    #[serde(default)]
    pub safeguards: Safeguards,
    #[serde(default)]
    pub coverage: Coverage,
    #[serde(default)]
    pub choices: Choices,
}

impl Settings {
    /// One for each root, for plain files that are synced only on request.
    pub fn from_flags(flags: &Flags) -> Result<Vec<Self>> {
        let service = Arc::new(Service::from_flags(flags)?);
        let missing =
            || Fault::setting("local-dir is required: pass --local-dir or set RELAYFILE_LOCAL_DIR");
        let top = disk::absolute(flags.place.local_dir.as_ref().ok_or_else(missing)?)?;
        let real_top = disk::real(&top);
        let roots = roots(&flags.place)?;
        let layout = flags.place.local_layout;
        if roots.len() > 1 && layout == Layout::Exact {
            return Err(Fault::setting(
                "multiple --remote-path values require --local-layout=scoped",
            ));
        }
        let state_dir = state_dir(flags)?;
        let state_file = state_file(flags)?;
        let cache = flags.place.shared_cache.as_deref().map(disk::absolute).transpose()?;
        // Upstream keeps the state of only one root there.
        let upstreams_state_file = state_file.clone().filter(|_| roots.len() == 1);
        let settings = roots.into_iter().map(|root| {
            let dir = mirror_dir(&real_top, &root, layout);
            refuse_inside(&dir, "--state-dir", Some(&state_dir))?;
            refuse_inside(&dir, "--state-file", state_file.as_deref())?;
            refuse_inside(&dir, "--shared-cache", cache.as_deref())?;
            let spelled_dir = mirror_dir(&top, &root, layout);
            let defaults =
                Config::new(service.workspace.clone(), root, spelled_dir, state_dir.clone());
            let config = Config {
                state_file: upstreams_state_file.clone(),
                shared_cache: cache.clone().map(|dir| (dir, flags.place.shared_cache_max_size)),
                credential_files: credential_files(flags, &dir),
                ..configure(defaults, flags, &service)
            };
            let (safeguards, coverage) = (safeguards(flags), coverage(flags));
            let (service, choices) = (service.clone(), Choices::of(flags));
            Ok(Self { dir, service, config, safeguards, coverage, choices })
        });
        settings.collect()
    }
}

/// Where `root` is mirrored, if `--local-dir` is `top`.
fn mirror_dir(top: &Path, root: &RemoteRoot, layout: Layout) -> PathBuf {
    match (layout, root.as_str().trim_start_matches('/')) {
        (Layout::Exact, _) | (Layout::Scoped, "") => top.to_owned(),
        (Layout::Scoped, below) => top.join(below),
    }
}

/// The token and credentials files that lie in the mirror `dir`, their locks, and the symlinks there that name them.
fn credential_files(flags: &Flags, dir: &Path) -> BTreeSet<RelPath> {
    let files = [&flags.service.token_file, &flags.service.creds_file].into_iter().flatten();
    let names = files.flat_map(|file| disk::absolute(file)).flat_map(|file| {
        let link = file.parent().zip(file.file_name()).map(|(up, name)| disk::real(up).join(name));
        let lock = link.as_ref().map(|it| it.with_added_extension("lock"));
        link.into_iter().chain(lock).chain([disk::real(&file)])
    });
    names.filter_map(|name| RelPath::from_path(name.strip_prefix(dir).ok()?).ok()).collect()
}

pub fn state_file(flags: &Flags) -> Result<Option<PathBuf>> {
    flags.place.state_file.as_deref().map(disk::absolute).transpose()
}

/// For work that has no deadline, and is given up when it stops advancing.
pub fn patience(flags: &Flags) -> Patience {
    Patience {
        total: None,
        idle: Some(service::timeout(flags)),
        bootstrap_total: positive(flags.pace.bootstrap_timeout),
        bootstrap_idle: positive(flags.pace.bootstrap_idle_timeout).or(Some(BOOTSTRAP_IDLE)),
    }
}

/// To launchers, a zero duration means the default.
pub fn positive(duration: impl Into<Option<Duration>>) -> Option<Duration> {
    duration.into().filter(|duration| !duration.is_zero())
}

pub fn this_writer() -> Writer {
    Writer { pid: process::id(), version: crate::VERSION.into(), commit: crate::COMMIT.into() }
}

fn configure(defaults: Config, flags: &Flags, service: &Service) -> Config {
    let (sync, face) = (&flags.sync, &flags.face);
    Config {
        writer: this_writer(),
        live: false,
        sync_mode: match sync.sync_mode {
            Direction::Mirror => SyncMode::Mirror,
            Direction::PullOnly => SyncMode::PullOnly,
            Direction::WriteOnly => SyncMode::WriteOnly,
        },
        websocket: flags.service.websocket,
        max_cycles: flags.modes.max_cycles,
        concurrency: service.concurrency.unwrap_or(defaults.concurrency),
        lazy_repos: sync.lazy_repos,
        lazy_skip_untracked_push: sync.lazy_skip_untracked_push,
        low_memory: sync.low_memory,
        ignore: sync.ignore.clone(),
        gitignore: sync.gitignore,
        max_delete: sync.max_delete,
        max_upload_bytes: match sync.max_writeback_bytes {
            None => defaults.max_upload_bytes,
            Some(..=0) => u64::MAX,
            Some(bytes) => bytes.unsigned_abs(),
        },
        permissions: Permissions { uid: face.uid, gid: face.gid, umask: face.umask },
        ..pace(defaults, &flags.pace)
    }
}

fn safeguards(flags: &Flags) -> Safeguards {
    let (given, mut safeguards) = (&flags.safeguards, Safeguards::default());
    safeguards.review = given.review || given.branch.is_some();
    safeguards.branch.clone_from(&given.branch);
    safeguards.protect.clone_from(&given.protect);
    safeguards.keep_both = given.conflicts == Some(Conflicts::Both);
    safeguards.holds_conflicts = given.conflicts == Some(Conflicts::Hold);
    safeguards.history_bytes = given.history_max_size.unwrap_or(safeguards.history_bytes);
    safeguards
}

fn coverage(flags: &Flags) -> Coverage {
    let given = &flags.coverage;
    Coverage {
        lazy: given.lazy.clone(),
        exclude: given.exclude.clone(),
        cache_max_bytes: given.cache_max_size,
    }
}

fn pace(defaults: Config, flags: &PaceFlags) -> Config {
    let interval = positive(flags.interval).unwrap_or(defaults.interval).max(MIN_INTERVAL);
    Config {
        interval,
        interval_jitter: flags.interval_jitter,
        audit_interval: match flags.full_pull_min_interval {
            AuditGap::AtLeast(gap) => {
                positive(gap).map(|gap| gap.max(interval)).or(defaults.audit_interval)
            }
            AuditGap::ByIntervals => Some(interval * AUDIT_INTERVALS),
        },
        files_per_cycle: match flags.bootstrap_max_files_per_cycle {
            0 => defaults.files_per_cycle,
            ..0 => None,
            files => files.try_into().ok(),
        },
        file_settle_delay: flags.file_settle_delay.unwrap_or(defaults.file_settle_delay),
        atomic_save_settle_delay: flags
            .atomic_save_settle_delay
            .unwrap_or(defaults.atomic_save_settle_delay),
        change_batch_window: flags.change_batch_window.unwrap_or(defaults.change_batch_window),
        ..defaults
    }
}

fn state_dir(flags: &Flags) -> Result<PathBuf> {
    let in_home =
        || Some(env::home_dir().filter(|home| home.is_dir())?.join(".relayfile-mount-state"));
    flags
        .place
        .state_dir
        .clone()
        .or_else(in_home)
        .map_or_else(homeless_state_dir, |dir| disk::absolute(&dir))
}

/// Anyone can take a name in the temporary directory, so this one must prove to be ours.
fn homeless_state_dir() -> Result<PathBuf> {
    let dir =
        disk::absolute(&env::temp_dir().join(format!("relayfile-mount-state-{}", geteuid())))?;
    let made = make_private_dir(&dir).and_then(|()| dir.symlink_metadata());
    if made.is_ok_and(|found| found.is_dir() && found.uid() == geteuid().as_raw()) {
        return Ok(dir);
    }
    Err(Fault::setting(format!(
        "there is no home directory, and {} is not this user's; pass --state-dir",
        dir.display()
    )))
}

/// Private state in the mirror would be uploaded, open to the agent, and hidden by a FUSE mount.
fn refuse_inside(mirror: &Path, flag: &str, path: Option<&Path>) -> Result<()> {
    let Some(path) = path.filter(|path| disk::real(path).starts_with(mirror)) else {
        return Ok(());
    };
    let (path, mirror) = (path.display(), mirror.display());
    Err(Fault::setting(format!(
        "{flag} {path} is inside the mirror {mirror}; choose a place outside it"
    )))
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use crate::args::tests::parse_line;

    pub fn settings(line: &str) -> Result<Vec<Settings>> {
        let usual = [
            ("RELAYFILE_WORKSPACE", "ws"),
            ("RELAYFILE_LOCAL_DIR", "/m"),
            ("RELAYFILE_MOUNT_STATE_DIR", "/s"),
        ];
        Settings::from_flags(&parse_line(line, &usual).unwrap().flags)
    }

    fn config(line: &str) -> Config {
        settings(line).unwrap().remove(0).config
    }

    #[test]
    fn the_flags_defaults_are_the_engines() {
        let given = config("");
        let defaults = Config::new("ws".into(), given.root.clone(), "/m".into(), "/s".into());
        let expected = Config { live: false, writer: this_writer(), ..defaults };
        assert_eq!(serde_json::json!(given), serde_json::json!(expected));
    }

    #[test]
    fn upstreams_special_values_keep_their_meaning() {
        let special = config(
            "--interval 1s --bootstrap-max-files-per-cycle -1 --full-pull-min-interval -1 --interval-jitter 7",
        );
        assert_eq!((special.interval, special.interval_jitter), (MIN_INTERVAL, 1.0));
        assert_eq!(
            (special.files_per_cycle, special.audit_interval),
            (None, Some(Duration::from_secs(100)))
        );
        let zeroes =
            config("--interval 0 --bootstrap-max-files-per-cycle 0 --max-writeback-bytes 0");
        assert_eq!(
            (zeroes.interval.as_secs(), zeroes.files_per_cycle, zeroes.max_upload_bytes),
            (30, Some(2000), u64::MAX)
        );
    }

    #[test]
    fn scoped_roots_lie_at_their_own_paths() {
        let dirs = |line| {
            settings(line)
                .unwrap()
                .iter()
                .map(|root| root.dir.display().to_string())
                .collect::<Vec<_>>()
        };
        assert_eq!(
            dirs("--local-layout scoped --remote-path /a/b --remote-path /c"),
            ["/m/a/b", "/m/c"]
        );
        assert_eq!(dirs("--local-layout scoped"), ["/m"]);
        assert_eq!(dirs("--remote-path /a/b"), ["/m"]);
    }

    #[test]
    fn settings_that_cannot_work_are_refused_by_name() {
        for (line, expected) in [
            ("--remote-path /a --remote-path /b", "require --local-layout=scoped"),
            ("--state-dir /m/state", "--state-dir /m/state is inside the mirror"),
            ("--state-file /s/../m/f", "--state-file /m/f is inside the mirror"),
            ("--workspace=", "workspace is required"),
            ("--local-dir=", "local-dir is required"),
            ("--correlation-id short", "8 to 128"),
        ] {
            let fault = settings(line).err().unwrap();
            assert!(
                fault.message.contains(expected) && fault.exit == crate::Exit::Failed,
                "{line}: {fault}"
            );
        }
    }
}
