//! The commands and their own flags. The doc comments are their help.

use std::{ffi::OsString, path::PathBuf, time::Duration};

use clap::{Args, Subcommand, ValueEnum};
use jiff::Timestamp;
use relayfile_syncer::history::Point;

use super::{Conflicts, values};

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Mount, run a command in the mirror, flush, and exit as it did; takes a mount's flags
    Run(RunArgs),
    /// Exit 0 if the mirror is complete, and 75 if not
    Ready(ReadyArgs),
    /// Show progress, pending work and conflicts, or why one path is or is not in sync
    Status(StatusArgs),
    /// Upload every local change; exit 0 only when the service has them all
    Flush(FlushArgs),
    /// Let files be sent that a rule, or their looking like credentials, keeps local
    Add(AddArgs),
    /// Compare the hash of every file on disk with the service's
    Verify(WorkArgs),
    /// List, compare and settle conflicts and held deletes
    Resolve(ResolveArgs),
    /// List the changes that have taken effect, on either side
    Log(LogArgs),
    /// Print the first file that matches, once there is one
    Wait(WaitArgs),
    /// Make paths as they were at some time, or as the service has them
    Restore(RestoreArgs),
    /// Name the mirror's present state for `restore --to`, or list or delete such marks
    Mark(MarkArgs),
    /// Print the changes that the service lacks, as a patch for `git apply`
    Diff(DiffArgs),
    /// Send the changes of a mirror under --review or on a --branch: all of them, or none
    Publish(PublishArgs),
    /// List the branches of the mirror's root
    Branches(WorkArgs),
    /// Drop a branch from the service
    Discard(BranchArgs),
    /// Undo what a branch has published, as a local change; later edits by others stay
    Revert(BranchArgs),
    /// Check the service, the token and this machine, with a remedy for each fault
    Doctor(Format),
    /// Print the version and the commit that this binary was built from
    Version(Format),
    /// Print a completion script
    Completions { shell: clap_complete::Shell },
    /// Print the manual page, in roff
    Man,
}

impl Command {
    /// The command's own `--timeout`, or its fixed limit.
    pub fn timeout(&self) -> Option<Duration> {
        match self {
            // Its files are behind the mount, which does not answer while its process is suspended.
            Self::Status(args) => {
                Some(Duration::from_secs(if args.path.is_some() { 12 } else { 3 }))
            }
            Self::Ready(args) => args.timeout,
            Self::Flush(args) => args.work.timeout,
            Self::Verify(args) | Self::Branches(args) => args.timeout,
            Self::Discard(args) | Self::Revert(args) => args.work.timeout,
            Self::Resolve(args) => args.work.timeout,
            Self::Wait(args) => args.timeout,
            Self::Publish(args) => args.work.timeout,
            _ => None,
        }
    }
}

#[derive(Debug, Clone, Copy, Args)]
pub struct Format {
    /// Print JSON, one object a line
    #[arg(long)]
    pub json: bool,
}

#[derive(Debug, Args)]
pub struct RunArgs {
    /// With FUSE, start the command at once, and fetch what it reads first
    #[arg(long)]
    pub no_wait: bool,
    /// Write how the run ended to this file, as JSON
    #[arg(long, value_name = "FILE")]
    pub result: Option<PathBuf>,
    /// How long the last flush waits out an outage
    #[arg(long, value_name = "DURATION", value_parser = values::duration, default_value = "10m")]
    pub flush_timeout: Duration,
    /// The program and its arguments
    #[arg(value_name = "COMMAND", required = true)]
    pub command: Vec<OsString>,
}

#[derive(Debug, Args)]
pub struct ReadyArgs {
    /// Fetch these files and directories first, and answer for them alone
    #[arg(value_name = "PATH")]
    pub paths: Vec<PathBuf>,
    /// Wait until it is, even for a mount that has yet to start; implies --current where that can be had
    #[arg(long)]
    pub wait: bool,
    /// Also wait until it has the service's changes up to now, and any FUSE mount is up
    #[arg(long, conflicts_with = "paths")]
    pub current: bool,
    /// Wait, but no longer than this
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    pub timeout: Option<Duration>,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Debug, Args)]
pub struct StatusArgs {
    /// The path to explain
    pub path: Option<PathBuf>,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Debug, Args)]
pub struct WorkArgs {
    /// Exit 75 after this long [default: once nothing has advanced for 15s]
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    pub timeout: Option<Duration>,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Debug, Args)]
pub struct FlushArgs {
    /// Also wait until the providers have taken the changes, and exit 1 if one did not
    #[arg(long)]
    pub delivered: bool,
    /// What becomes of the local versions that have lost a conflict [default: as for the mount]
    #[arg(long, value_name = "POLICY", ignore_case = true)]
    pub conflicts: Option<Conflicts>,
    #[command(flatten)]
    pub work: WorkArgs,
}

#[derive(Debug, Args)]
pub struct BranchArgs {
    /// The branch
    #[arg(value_parser = values::branch)]
    pub name: String,
    #[command(flatten)]
    pub work: WorkArgs,
}

#[derive(Debug, Args)]
pub struct AddArgs {
    /// Files, and directories with all that they hold but credentials
    #[arg(value_name = "PATH", required = true)]
    pub paths: Vec<PathBuf>,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Debug, Args)]
pub struct ResolveArgs {
    /// Only the conflicts at or below these paths, or with these copies
    #[arg(value_name = "PATH", group = "selection")]
    pub paths: Vec<PathBuf>,
    /// Show how each local copy differs from the file that took its place
    #[arg(long, group = "action", conflicts_with = "json")]
    pub diff: bool,
    /// Settle conflicts, by keeping this version
    #[arg(long, value_name = "SIDE", group = "action", requires = "selection")]
    pub keep: Option<Side>,
    /// With --keep, settle every conflict
    #[arg(long, group = "selection", requires = "keep")]
    pub all: bool,
    /// Let the held deletes go ahead
    #[arg(long, group = "action", conflicts_with = "selection")]
    pub confirm_deletes: bool,
    /// Undo the held deletes, from the side that still has the files
    #[arg(long, group = "action", conflicts_with = "selection")]
    pub restore_deletes: bool,
    #[command(flatten)]
    pub work: WorkArgs,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Side {
    /// The copy takes the file's place, and is sent
    Local,
    /// The file stays as it is, and the copy is put away
    Remote,
    /// The same, for a file into which you have merged the copy by hand
    Merged,
    /// The copy is put beside the file under a conflict name, and is sent
    Both,
}

#[derive(Debug, Args)]
pub struct LogArgs {
    /// Only the paths that match these gitignore patterns
    #[arg(value_name = "PATTERN", value_parser = values::pattern)]
    pub patterns: Vec<String>,
    /// From this time on: in RFC 3339, or how long ago, such as 10m
    #[arg(long, value_name = "TIME", value_parser = values::time, conflicts_with = "after")]
    pub since: Option<Timestamp>,
    /// From just after the change with this number
    #[arg(long, value_name = "SEQ")]
    pub after: Option<u64>,
    /// Go on printing changes as they happen; alone, it starts from now
    #[arg(long)]
    pub follow: bool,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Debug, Args)]
pub struct WaitArgs {
    /// Patterns in gitignore syntax
    #[arg(value_name = "PATTERN", required = true, value_parser = values::pattern)]
    pub patterns: Vec<String>,
    /// Exit 75 after this long [default: no limit]
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    pub timeout: Option<Duration>,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Debug, Args)]
pub struct RestoreArgs {
    /// Files and directories
    #[arg(value_name = "PATH", required = true)]
    pub paths: Vec<PathBuf>,
    /// A mark, a time in RFC 3339, or how long ago, such as 10m [default: as the service has them]
    #[arg(long, value_name = "TIME|MARK", value_parser = values::point)]
    pub to: Option<Point>,
    /// Give one file the kept version with this id, as `--list` shows it
    #[arg(long, value_name = "ID", conflicts_with = "to")]
    pub copy: Option<String>,
    /// List the versions that are kept of these paths, and change nothing
    #[arg(long, conflicts_with_all = ["to", "copy", "dry_run"])]
    pub list: bool,
    /// Only say what would change
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Debug, Args)]
pub struct MarkArgs {
    /// Up to 64 letters, digits and `._-`. An earlier mark of this name is replaced [default: list the marks]
    #[arg(value_parser = values::mark_name)]
    pub name: Option<String>,
    /// Delete the mark, and let its versions go
    #[arg(long, requires = "name")]
    pub delete: bool,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Debug, Args)]
pub struct DiffArgs {
    /// Only the changes at or below these paths
    #[arg(value_name = "PATH")]
    pub paths: Vec<PathBuf>,
    /// Print one line for each file, in place of its patch
    #[arg(long)]
    pub stat: bool,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Debug, Args)]
pub struct PublishArgs {
    /// Only the changes at or below these paths
    #[arg(value_name = "PATH")]
    pub paths: Vec<PathBuf>,
    #[command(flatten)]
    pub work: WorkArgs,
}
