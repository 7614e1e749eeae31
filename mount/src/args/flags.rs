//! The flags of a mount, in the groups that `--help` shows. The doc comments are that help.
//!
//! The value names `DURATION`, `N` and `RATIO` mark the flags whose variables are forgiving.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use clap::{ArgAction, Args, Parser, ValueEnum, value_parser};
use relayfile_state::RemoteRoot;

use super::{
    Command, help,
    values::{self, AuditGap, Secret},
};

/// Mirrors a Relayfile workspace into a directory, as plain files or through FUSE.
/// Without a command, it keeps the two in step until it is stopped.
#[derive(Debug, Parser)]
#[command(name = crate::NAME, max_term_width = 120)]
#[command(long_about = help::EXAMPLES, after_help = help::CLOSING)]
pub struct Cli {
    #[command(flatten)]
    pub flags: Flags,
    #[command(subcommand)]
    pub command: Option<Command>,
}

#[derive(Debug, Args)]
pub struct Flags {
    /// Print the version
    #[arg(long, short = 'V')]
    pub version: bool,
    #[command(flatten, next_help_heading = "Service")]
    pub service: ServiceFlags,
    #[command(flatten, next_help_heading = "What to mirror, and where")]
    pub place: PlaceFlags,
    #[command(
        flatten,
        next_help_heading = "Run once and exit (beside a daemon, the daemon does the work)"
    )]
    pub modes: ModeFlags,
    #[command(flatten, next_help_heading = "What is synced")]
    pub sync: SyncFlags,
    #[command(flatten, next_help_heading = "Safeguards for an agent's work")]
    pub safeguards: SafeguardFlags,
    #[command(flatten, next_help_heading = "Workspaces larger than the disk")]
    pub coverage: CoverageFlags,
    #[command(flatten, next_help_heading = "FUSE and permissions")]
    pub face: FaceFlags,
    #[command(flatten, next_help_heading = "Timing")]
    pub pace: PaceFlags,
    #[command(flatten, next_help_heading = "Logs and metrics")]
    pub watch: WatchFlags,
    #[command(flatten, next_help_heading = "Accepted for older launchers, with no effect")]
    pub inert: InertFlags,
    /// The names of the flags that were set, by a word or a variable, even to false or to nothing.
    #[arg(skip)]
    pub given: Vec<String>,
}

pub const DEFAULT_BASE_URL: &str = "http://127.0.0.1:8080";

#[derive(Debug, Args)]
pub struct ServiceFlags {
    /// The service's address
    #[arg(long, env = "RELAYFILE_BASE_URL", value_name = "URL")]
    #[arg(default_value = DEFAULT_BASE_URL)]
    pub base_url: String,
    /// The workspace's id
    #[arg(long, env = "RELAYFILE_WORKSPACE", value_name = "ID")]
    pub workspace: Option<String>,
    /// Bearer token; also read from RELAYFILE_MOUNT_TOKEN. A command line shows for an instant at the start, so prefer a variable or a file
    #[arg(long, env = "RELAYFILE_TOKEN", global = true)]
    pub token: Option<Secret>,
    /// A file that holds only the token; beats --token
    #[arg(long, env = "RELAYFILE_MOUNT_TOKEN_FILE", value_name = "FILE", global = true)]
    pub token_file: Option<PathBuf>,
    /// JSON credentials, read again or refreshed when the token is refused; beats both of those
    #[arg(long, env = "RELAYFILE_MOUNT_CREDS_FILE", value_name = "FILE", global = true)]
    pub creds_file: Option<PathBuf>,
    /// Give up on a request, a FUSE fetch or a one-shot run after this long without progress
    #[arg(long, env = "RELAYFILE_MOUNT_TIMEOUT", value_name = "DURATION", value_parser = values::duration)]
    #[arg(default_value = "15s")]
    pub timeout: Duration,
    /// The same limit for finding the newest event [default: --timeout, then 1m]
    #[arg(long, env = "RELAYFILE_CURSOR_TIMEOUT", value_name = "DURATION", value_parser = values::duration)]
    pub cursor_timeout: Option<Duration>,
    /// The same limit for an upload [default: --timeout, then 4 times that]; if given, the flush modes wait as long
    #[arg(long, env = "RELAYFILE_OUTBOX_TIMEOUT", value_name = "DURATION", value_parser = values::duration)]
    pub outbox_timeout: Option<Duration>,
    /// The most requests in flight, for all roots together; at most 64 [default: 8]
    #[arg(long, env = "RELAYFILE_BOOTSTRAP_READ_CONCURRENCY", value_name = "N")]
    #[arg(value_parser = value_parser!(u16).range(1..))]
    pub concurrency: Option<u16>,
    /// Hear of remote changes over a WebSocket; false polls every --interval
    #[arg(long, env = "RELAYFILE_MOUNT_WEBSOCKET", value_name = "BOOL", value_parser = values::boolean)]
    #[arg(action = ArgAction::Set, num_args = 0..=1, require_equals = true)]
    #[arg(default_value = "true", default_missing_value = "true")]
    pub websocket: bool,
    /// Follow only this provider's events
    #[arg(long, env = "RELAYFILE_MOUNT_PROVIDER", value_name = "NAME")]
    pub provider: Option<String>,
    /// Sent with every request, to find them in the service's logs
    #[arg(long, env = "RELAYFILE_MOUNT_CORRELATION_ID", value_name = "ID")]
    pub correlation_id: Option<String>,
}

#[derive(Debug, Args)]
pub struct PlaceFlags {
    /// The mirror. A mount creates it; a command defaults to the mirror around the current directory
    #[arg(long, env = "RELAYFILE_LOCAL_DIR", value_name = "DIR", global = true)]
    pub local_dir: Option<PathBuf>,
    /// The remote directory to mirror; repeatable [default: /]
    #[arg(long, env = "RELAYFILE_REMOTE_PATH", value_name = "PATH", value_parser = values::remote_root)]
    pub remote_path: Vec<RemoteRoot>,
    /// More remote directories: a JSON array, or one a line with # comments
    #[arg(long, env = "RELAYFILE_MOUNT_PATHS_FILE", value_name = "FILE")]
    pub paths_file: Option<PathBuf>,
    /// With exact, --local-dir is the one remote directory; with scoped, each lies at its own path below it
    #[arg(long, env = "RELAYFILE_MOUNT_LOCAL_LAYOUT", value_name = "LAYOUT", ignore_case = true)]
    #[arg(default_value = "exact")]
    pub local_layout: Layout,
    /// Holds the private index; must be outside the mirror [default: ~/.relayfile-mount-state]
    #[arg(long, env = "RELAYFILE_MOUNT_STATE_DIR", value_name = "DIR")]
    pub state_dir: Option<PathBuf>,
    /// Rewritten while work advances and never while it does not, for a launcher's watchdog
    #[arg(long, env = "RELAYFILE_MOUNT_STATE_FILE", value_name = "FILE")]
    pub state_file: Option<PathBuf>,
    /// Take files from this directory, which several mirrors may share, and keep fetched ones there
    #[arg(long, env = "RELAYFILE_MOUNT_SHARED_CACHE", value_name = "DIR")]
    pub shared_cache: Option<PathBuf>,
    /// The most that the shared cache may take
    #[arg(long, env = "RELAYFILE_MOUNT_SHARED_CACHE_MAX_SIZE", value_name = "SIZE", value_parser = values::size, default_value = "1GiB")]
    pub shared_cache_max_size: u64,
}

#[derive(Debug, Args)]
pub struct ModeFlags {
    /// Sync both ways until the mirror is ready and current
    #[arg(long, group = "one-shot")]
    pub once: bool,
    /// Stop --once after this many bootstrap cycles, with status 75 if there is more to do
    #[arg(long, value_name = "N", requires = "once", value_parser = value_parser!(u64).range(1..))]
    pub max_cycles: Option<u64>,
    /// Scan the mirror and upload what changed
    #[arg(long, group = "one-shot")]
    pub push_local_once: bool,
    /// The same as --push-local-once, but with --conflicts hold, copies are only warnings
    #[arg(long, group = "one-shot")]
    pub flush_outbox_once: bool,
    /// Have the running daemon, even upstream's, sync once; without one, the same as --once
    #[arg(long, group = "one-shot")]
    pub notify_flush: bool,
    /// Sync, check that both sides agree, and print the service's one-use seal as JSON
    #[arg(long, group = "one-shot")]
    pub checkpoint_and_seal: bool,
    /// The session that the seal is bound to
    #[arg(long, value_name = "ID")]
    pub checkpoint_session: Option<String>,
    /// The seal's generation, which must rise from one seal to the next
    #[arg(long, value_name = "N")]
    pub checkpoint_generation: Option<u64>,
    /// How long the seal lasts, from 1s to 5m
    #[arg(long, value_name = "DURATION", value_parser = values::duration, default_value = "1m")]
    pub checkpoint_seal_ttl: Duration,
}

#[derive(Debug, Args)]
pub struct SyncFlags {
    /// Which way changes travel
    #[arg(
        long,
        env = "RELAYFILE_MOUNT_SYNC_MODE",
        value_name = "MODE",
        ignore_case = true,
        default_value = "mirror"
    )]
    pub sync_mode: Direction,
    /// Keep what matches this gitignore pattern local, or with a leading ! send it; repeatable; stays with the mirror
    #[arg(long, value_name = "PATTERN", value_parser = values::pattern)]
    pub ignore: Vec<String>,
    /// Keep local what git would not add; stays with the mirror
    #[arg(long, env = "RELAYFILE_MOUNT_GITIGNORE")]
    pub gitignore: bool,
    /// Hold deletes for `resolve` when over 20 files and over this share of the tree vanish at once
    #[arg(long, env = "RELAYFILE_MOUNT_MAX_DELETE", value_name = "SHARE", value_parser = values::share)]
    #[arg(default_value = "50%")]
    pub max_delete: f64,
    /// Larger files stay local; 0 for no limit [default: 64 MiB]
    #[arg(long, env = "RELAYFILE_MAX_WRITEBACK_BYTES", value_name = "N")]
    pub max_writeback_bytes: Option<i64>,
    /// Begin by comparing the whole tree with the service
    #[arg(long, env = "RELAYFILE_FORCE_FULL_RECONCILE")]
    pub full_reconcile: bool,
    /// Fetch below /github/repos/OWNER/REPO only on demand
    #[arg(long, env = "RELAYFILE_LAZY_REPOS")]
    pub lazy_repos: bool,
    /// In those repositories, keep untracked files local, except drafts and commands
    #[arg(long, env = "RELAYFILE_LAZY_SKIP_UNTRACKED_PUSH", value_name = "BOOL", value_parser = values::boolean)]
    #[arg(action = ArgAction::Set, num_args = 0..=1, require_equals = true)]
    #[arg(default_value = "true", default_missing_value = "true")]
    pub lazy_skip_untracked_push: bool,
    /// Leave `files` out of state.json
    #[arg(long, env = "RELAYFILE_MOUNT_LOW_MEMORY")]
    pub low_memory: bool,
}

#[derive(Debug, Args)]
pub struct CoverageFlags {
    /// List and fetch what matches this gitignore pattern only when it is asked for; repeatable
    #[arg(long, value_name = "PATTERN", value_parser = values::pattern)]
    pub lazy: Vec<String>,
    /// Never fetch or send what matches this gitignore pattern; repeatable
    #[arg(long, value_name = "PATTERN", value_parser = values::pattern)]
    pub exclude: Vec<String>,
    /// With FUSE, evict the least recently used lazy files to keep them within this size
    #[arg(long, env = "RELAYFILE_MOUNT_CACHE_MAX_SIZE", value_name = "SIZE", value_parser = values::size)]
    pub cache_max_size: Option<u64>,
}

#[derive(Debug, Args)]
pub struct SafeguardFlags {
    /// Pull and merge as usual, but send nothing until `publish`; stays with the mirror
    #[arg(long, env = "RELAYFILE_MOUNT_REVIEW")]
    pub review: bool,
    /// As --review, but store the changes in this branch, for any sandbox that names it; stays with the mirror
    #[arg(long, env = "RELAYFILE_MOUNT_BRANCH", value_name = "NAME", value_parser = values::branch)]
    pub branch: Option<String>,
    /// Hold every local delete that matches this gitignore pattern for `resolve`; repeatable; stays with the mirror
    #[arg(long, value_name = "PATTERN", value_parser = values::pattern)]
    pub protect: Vec<String>,
    /// What becomes of a local version that loses a conflict [default: hold, and both at a teardown]
    #[arg(long, env = "RELAYFILE_MOUNT_CONFLICTS", value_name = "POLICY", ignore_case = true)]
    pub conflicts: Option<Conflicts>,
    /// The most that the versions kept for `restore` may take; 0 keeps none [default: 256MiB]
    #[arg(long, env = "RELAYFILE_MOUNT_HISTORY_MAX_SIZE", value_name = "SIZE", value_parser = values::size)]
    pub history_max_size: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Conflicts {
    /// It waits in .relay/conflicts/ for `resolve`
    Hold,
    /// It is put beside the file under a conflict name, and sent
    Both,
}

#[derive(Debug, Args)]
pub struct FaceFlags {
    /// poll keeps plain files; fuse mounts over them, so they can be used before they arrive; auto is fuse where that works
    #[arg(long, env = "RELAYFILE_MOUNT_MODE", ignore_case = true, default_value = "poll")]
    pub mode: Mode,
    /// The same as --mode fuse
    #[arg(long, env = "RELAYFILE_MOUNT_FUSE")]
    pub fuse: bool,
    /// Take over from the daemon that is running, which exits 0; a FUSE mount stays up throughout
    #[arg(long, env = "RELAYFILE_MOUNT_REPLACE")]
    pub replace: bool,
    /// Open a FUSE mount to other users, with file permissions enforced
    #[arg(long, env = "RELAYFILE_MOUNT_ALLOW_OTHER")]
    pub allow_other: bool,
    /// How long the kernel may cache names and attributes [default: 30s]
    #[arg(long, env = "RELAYFILE_MOUNT_FUSE_CONTENT_TTL", value_name = "DURATION", value_parser = values::duration)]
    pub fuse_content_ttl: Option<Duration>,
    /// The numeric owner of the files and directories that arrive
    #[arg(long, env = "RELAYFILE_MOUNT_UID")]
    pub uid: Option<u32>,
    /// Their numeric group
    #[arg(long, env = "RELAYFILE_MOUNT_GID")]
    pub gid: Option<u32>,
    /// The permission bits that they lack, in octal [default: the process's umask]
    #[arg(long, env = "RELAYFILE_MOUNT_UMASK", value_name = "MASK", value_parser = values::umask)]
    pub umask: Option<u32>,
}

#[derive(Debug, Args)]
pub struct PaceFlags {
    /// How often to poll and to refresh state.json; at least 5s
    #[arg(long, env = "RELAYFILE_MOUNT_INTERVAL", value_name = "DURATION", value_parser = values::duration)]
    #[arg(default_value = "30s")]
    pub interval: Duration,
    /// The share by which that varies
    #[arg(long, env = "RELAYFILE_MOUNT_INTERVAL_JITTER", value_name = "RATIO", value_parser = values::ratio)]
    #[arg(default_value = "0.2")]
    pub interval_jitter: f64,
    /// Give up a one-shot bootstrap after this long [default: no limit]
    #[arg(long, env = "RELAYFILE_BOOTSTRAP_TIMEOUT", value_name = "DURATION", value_parser = values::duration)]
    pub bootstrap_timeout: Option<Duration>,
    /// Give it up after this long without progress [default: 90s]
    #[arg(long, env = "RELAYFILE_BOOTSTRAP_IDLE_TIMEOUT", value_name = "DURATION", value_parser = values::duration)]
    pub bootstrap_idle_timeout: Option<Duration>,
    /// Files placed between two checkpoints of the bootstrap; -1 for no limit
    #[arg(
        long,
        env = "RELAYFILE_BOOTSTRAP_MAX_FILES_PER_CYCLE",
        value_name = "N",
        default_value = "2000"
    )]
    pub bootstrap_max_files_per_cycle: i64,
    /// The gap between a daemon's comparisons of the whole tree; -1 for every 20 intervals
    #[arg(long, env = "RELAYFILE_MOUNT_FULL_PULL_MIN_INTERVAL", value_name = "DURATION")]
    #[arg(value_parser = values::audit_gap, default_value = "24h")]
    pub full_pull_min_interval: AuditGap,
    /// How long a log that is still open must rest before it is sent [default: 100ms]
    #[arg(long, env = "RELAYFILE_MOUNT_FILE_SETTLE_DELAY", value_name = "DURATION", value_parser = values::duration)]
    pub file_settle_delay: Option<Duration>,
    /// The same for a file that was renamed into place [default: 1ms]
    #[arg(long, env = "RELAYFILE_MOUNT_ATOMIC_SAVE_SETTLE_DELAY", value_name = "DURATION")]
    #[arg(value_parser = values::duration)]
    pub atomic_save_settle_delay: Option<Duration>,
    /// How long a new file waits for others to share its upload [default: 5ms]
    #[arg(long, env = "RELAYFILE_MOUNT_CHANGE_BATCH_WINDOW", value_name = "DURATION", value_parser = values::duration)]
    pub change_batch_window: Option<Duration>,
}

#[derive(Debug, Args)]
pub struct WatchFlags {
    /// How lines on standard error are written
    #[arg(
        long,
        env = "RELAYFILE_MOUNT_LOG_FORMAT",
        value_name = "FORMAT",
        ignore_case = true,
        global = true
    )]
    #[arg(default_value = "text")]
    pub log_format: LogFormat,
    /// error, warn, info or debug [default: info for a mount, warn for a command]
    #[arg(long, env = "RELAYFILE_MOUNT_LOG_LEVEL", value_name = "LEVEL", global = true)]
    pub log_level: Option<tracing::Level>,
    /// Log a line for each response
    #[arg(long, env = "RELAYFILE_MOUNT_LOG_HTTP_STATUS")]
    pub log_http_status: bool,
    /// Log the daemon's memory use this often
    #[arg(long, env = "RELAYFILE_MOUNT_MEMLOG_INTERVAL", value_name = "DURATION", value_parser = values::duration)]
    pub memlog_interval: Option<Duration>,
    /// Serve the daemon's Prometheus metrics at /metrics on this loopback address
    #[arg(long, env = "RELAYFILE_MOUNT_METRICS_ADDR", value_name = "ADDRESS", value_parser = values::loopback_address)]
    pub metrics_addr: Option<SocketAddr>,
}

#[derive(Debug, Args)]
pub struct InertFlags {
    /// There is no Go profiler; see --metrics-addr
    #[arg(long, env = "RELAYFILE_MOUNT_PPROF_ADDR", value_name = "ADDRESS")]
    pub pprof_addr: Option<String>,
    /// Every kind of run shares one index
    #[arg(long, env = "RELAYFILE_MOUNT_KIND", value_name = "KIND")]
    pub mount_kind: Option<String>,
    /// A bootstrap is never given up for good; see --bootstrap-idle-timeout
    #[arg(long, env = "RELAYFILE_BOOTSTRAP_STALL_CYCLES", value_name = "N")]
    pub bootstrap_stall_cycles: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Layout {
    Exact,
    Scoped,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Direction {
    Mirror,
    PullOnly,
    WriteOnly,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Mode {
    Poll,
    Fuse,
    Auto,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OneShot {
    Once,
    PushLocal,
    FlushOutbox,
    NotifyFlush,
    Seal,
}

impl Flags {
    pub fn has(&self, name: &str) -> bool {
        self.given.iter().any(|given| given == name)
    }

    pub fn one_shot(&self) -> Option<OneShot> {
        let modes = [
            (self.modes.once, OneShot::Once),
            (self.modes.push_local_once, OneShot::PushLocal),
            (self.modes.flush_outbox_once, OneShot::FlushOutbox),
            (self.modes.notify_flush, OneShot::NotifyFlush),
            (self.modes.checkpoint_and_seal, OneShot::Seal),
        ];
        modes.into_iter().find_map(|(chosen, mode)| chosen.then_some(mode))
    }

    pub fn mode(&self) -> Mode {
        if self.face.fuse { Mode::Fuse } else { self.face.mode }
    }

    /// Why `--cache-max-size` could not be kept to, if it was given.
    pub fn cache_fault(&self) -> Option<&'static str> {
        self.coverage.cache_max_size?;
        if self.coverage.lazy.is_empty() && !self.sync.lazy_repos {
            return Some("--cache-max-size evicts only lazy files; add --lazy PATTERN");
        }
        (self.mode() == Mode::Poll).then_some("--cache-max-size needs FUSE, through which an evicted file is fetched again; add --fuse")
    }

    /// The flags that were given and do nothing in this run.
    pub fn without_effect(&self) -> Vec<&'static str> {
        let one_shot = self.one_shot();
        let (modes, watch) = (&self.modes, &self.watch);
        let plain = one_shot.is_some() || self.mode() == Mode::Poll;
        let unsealed = one_shot != Some(OneShot::Seal);
        let flags = [
            ("--pprof-addr", self.inert.pprof_addr.is_some()),
            ("--mount-kind", self.inert.mount_kind.is_some()),
            ("--bootstrap-stall-cycles", self.inert.bootstrap_stall_cycles.is_some()),
            ("--mode fuse", plain && self.mode() == Mode::Fuse),
            ("--cache-max-size", plain && self.coverage.cache_max_size.is_some()),
            ("--allow-other", plain && self.face.allow_other),
            ("--fuse-content-ttl", plain && self.face.fuse_content_ttl.is_some()),
            ("--replace", one_shot.is_some() && self.face.replace),
            ("--metrics-addr", one_shot.is_some() && watch.metrics_addr.is_some()),
            (
                "--memlog-interval",
                one_shot.is_some() && watch.memlog_interval.is_some_and(|gap| !gap.is_zero()),
            ),
            ("--checkpoint-session", unsealed && modes.checkpoint_session.is_some()),
            ("--checkpoint-generation", unsealed && modes.checkpoint_generation.is_some()),
        ];
        flags.into_iter().filter_map(|(name, idle)| idle.then_some(name)).collect()
    }
}
