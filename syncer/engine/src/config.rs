//! How one mirror is to behave. Limits on a single request belong to the client, which mirrors share.

use std::{collections::BTreeSet, os::unix::ffi::OsStrExt, path::PathBuf, time::Duration};

use relayfile_state::{Hash, RelPath, RemoteRoot, report::Writer};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Config {
    pub workspace: String,
    pub root: RemoteRoot,
    /// Absolute, without `.`, `..` or spare slashes, and with symlinks unresolved.
    pub local_dir: PathBuf,
    /// Absolute, and outside `local_dir`.
    pub state_dir: PathBuf,
    /// Where upstream's binary may have kept its private state.
    pub state_file: Option<PathBuf>,
    /// A cache that mirrors share, and the most that it may take.
    #[serde(default)]
    pub shared_cache: Option<(PathBuf, u64)>,
    pub writer: Writer,
    pub face: Face,
    pub sync_mode: SyncMode,
    /// Whether to follow both sides between requests, as a daemon does.
    pub live: bool,
    pub websocket: bool,
    /// How often to poll the feed and report, and the share by which that varies.
    pub interval: Duration,
    pub interval_jitter: f64,
    /// The least gap between periodic full comparisons; nothing, for none.
    pub audit_interval: Option<Duration>,
    /// Files placed between two checkpoints of the bootstrap; nothing, for no limit.
    pub files_per_cycle: Option<u64>,
    pub max_cycles: Option<u64>,
    /// The most calls in flight.
    pub concurrency: usize,
    /// How long a file that is still open must rest before it is sent.
    pub file_settle_delay: Duration,
    /// How long a file that was renamed into place rests.
    pub atomic_save_settle_delay: Duration,
    /// How long a new file rests, so that its neighbours share an upload and a temporary needs none.
    pub change_batch_window: Duration,
    /// Fetch below `/github/repos/<owner>/<repo>` only on demand.
    pub lazy_repos: bool,
    pub lazy_skip_untracked_push: bool,
    pub low_memory: bool,
    /// Extra rules in gitignore syntax.
    pub ignore: Vec<String>,
    /// Whether what git would not add stays local.
    pub gitignore: bool,
    /// Those two, as the mirror's latest mount had them.
    #[serde(skip)]
    pub earlier_rules: Option<RuleFlags>,
    /// The token and credentials files that lie in the mirror.
    #[serde(default)]
    pub credential_files: BTreeSet<RelPath>,
    /// The share of the tree, from 0 to 1, that may vanish in one burst without being held.
    pub max_delete: f64,
    pub max_upload_bytes: u64,
    pub permissions: Permissions,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct RuleFlags {
    pub ignore: Vec<String>,
    pub gitignore: bool,
}

/// What stands between an agent's mistake and the workspace.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Safeguards {
    /// Whether local changes wait until they are published.
    pub review: bool,
    /// The branch that keeps them meanwhile.
    pub branch: Option<String>,
    /// Local deletes that match these gitignore patterns are held.
    pub protect: Vec<String>,
    /// Whether a local version that loses a conflict is put beside the file, and so is sent.
    pub keep_both: bool,
    /// Whether it waits for `resolve` even at a teardown.
    pub holds_conflicts: bool,
    /// The most that replaced and removed versions may take in the state folder.
    pub history_bytes: u64,
}

impl Default for Safeguards {
    fn default() -> Self {
        Self {
            review: false,
            branch: None,
            protect: Vec::new(),
            keep_both: false,
            holds_conflicts: false,
            history_bytes: 256 << 20,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Face {
    Plain,
    /// Files may be asked for before they are fetched.
    Fuse,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum SyncMode {
    #[default]
    Mirror,
    PullOnly,
    WriteOnly,
}

impl SyncMode {
    pub fn pulls(self) -> bool {
        self != Self::WriteOnly
    }

    pub fn pushes(self) -> bool {
        self != Self::PullOnly
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Mirror => "mirror",
            Self::PullOnly => "pull-only",
            Self::WriteOnly => "write-only",
        }
    }
}

/// For the files and directories that the engine creates. Without a `umask` the process's own
/// applies, but a setgid, group-writable mirror keeps its group-write bit.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Permissions {
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub umask: Option<u32>,
}

impl Config {
    /// A plain, live, two-way mirror with the documented defaults.
    pub fn new(
        workspace: String,
        root: RemoteRoot,
        local_dir: PathBuf,
        state_dir: PathBuf,
    ) -> Self {
        Self {
            workspace,
            root,
            local_dir,
            state_dir,
            state_file: None,
            shared_cache: None,
            writer: Writer::default(),
            face: Face::Plain,
            sync_mode: SyncMode::Mirror,
            live: true,
            websocket: true,
            interval: Duration::from_secs(30),
            interval_jitter: 0.2,
            audit_interval: Some(Duration::from_secs(24 * 3600)),
            files_per_cycle: Some(2000),
            max_cycles: None,
            concurrency: 8,
            file_settle_delay: Duration::from_millis(100),
            atomic_save_settle_delay: Duration::from_millis(1),
            change_batch_window: Duration::from_millis(5),
            lazy_repos: false,
            lazy_skip_untracked_push: true,
            low_memory: false,
            ignore: Vec::new(),
            gitignore: false,
            earlier_rules: None,
            credential_files: BTreeSet::new(),
            max_delete: 0.5,
            max_upload_bytes: 64 << 20,
            permissions: Permissions::default(),
        }
    }

    pub fn rule_flags(&self) -> RuleFlags {
        RuleFlags { ignore: self.ignore.clone(), gitignore: self.gitignore }
    }

    /// Where this mirror's index and control socket live.
    pub fn state_folder(&self) -> PathBuf {
        let parts = [
            self.workspace.as_bytes(),
            self.root.as_str().as_bytes(),
            self.local_dir.as_os_str().as_bytes(),
        ];
        self.state_dir.join(Hash::of_parts(&parts).short())
    }
}
