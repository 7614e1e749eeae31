//! One mirror as its user meets it: a command line, a directory and a state file.
//!
//! Names are relative to the mirror on disk, and to its root on the service.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use relayfile_fixtures::Handle;
use serde_json::Value;

use super::{Finished, Process, ROOT, files_below, mount_points, platform, wait_for, wait_until};

/// Change a field to change how the next process is started.
#[derive(Clone)]
pub struct Mirror {
    pub dir: PathBuf,
    pub state_dir: PathBuf,
    pub home: PathBuf,
    pub url: String,
    pub workspace: String,
    pub root: String,
    /// Passed as `RELAYFILE_TOKEN`, where a blank one counts as unset.
    pub token: String,
    /// What the binary's platform lacks.
    pub lacks: String,
    service: Handle,
}

/// Running the binary.
impl Mirror {
    pub(super) fn new(service: Handle, home: &Path, name: &str) -> Self {
        let dir = home.join(name);
        fs::create_dir(&dir).unwrap();
        Self {
            dir,
            state_dir: home.join(format!("{name}-state")),
            home: home.into(),
            url: service.url(),
            workspace: service.workspace().into(),
            root: ROOT.into(),
            token: service.token(),
            lacks: platform::lacks_of_the_run(),
            service,
        }
    }

    /// The binary with no arguments, and nothing in its environment but `PATH` and `HOME`.
    pub fn binary(&self) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_relayfile-mount"));
        command
            .env_clear()
            .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
            .env("HOME", &self.home);
        command.current_dir(&self.home);
        platform::deprive(&mut command, &self.lacks);
        command
    }

    /// The binary with `arguments`, then all that it needs to mount this mirror.
    pub fn mount_command(&self, arguments: &[&str]) -> Command {
        let mut command = self.binary();
        command.args(arguments).env("RELAYFILE_TOKEN", &self.token);
        command.args([
            "--base-url",
            &self.url,
            "--workspace",
            &self.workspace,
            "--remote-path",
            &self.root,
        ]);
        command.arg("--local-dir").arg(&self.dir).arg("--state-dir").arg(&self.state_dir);
        command
    }

    /// Starts mounting, and does not wait.
    pub fn spawn(&self, arguments: &[&str]) -> Process {
        Process::spawn(&mut self.mount_command(arguments))
    }

    /// Starts a daemon, and waits until it says itself that it is ready.
    #[track_caller]
    pub fn daemon(&self, arguments: &[&str]) -> Process {
        let mut daemon = self.spawn(arguments);
        wait_until("the daemon is ready", || {
            assert!(daemon.is_running(), "the daemon ended before it was ready");
            let state = self.state();
            state["writer"]["pid"] == daemon.pid() && guard_passes(&state)
        });
        daemon
    }

    /// Runs `--once`, whatever comes of it.
    #[track_caller]
    pub fn once(&self, arguments: &[&str]) -> Finished {
        self.spawn(&[&["--once"], arguments].concat()).wait()
    }

    /// Runs a `--once` that must succeed.
    #[track_caller]
    pub fn sync(&self) -> Finished {
        self.once(&[]).exits(0)
    }

    /// Runs a command such as `["flush", "--timeout", "1s"]`, given only `--local-dir` and the token.
    #[track_caller]
    pub fn run(&self, arguments: &[&str]) -> Finished {
        Process::run(
            self.binary()
                .args(arguments)
                .arg("--local-dir")
                .arg(&self.dir)
                .env("RELAYFILE_TOKEN", &self.token),
        )
    }

    /// `run`, to its end, with a shell script as its command.
    #[track_caller]
    pub fn run_script(&self, flags: &[&str], script: &str) -> Finished {
        let mut command = self.mount_command(&[&["run"], flags].concat());
        Process::run(command.args(["--", "sh", "-ec", script]))
    }

    /// Runs a shell script inside the mirror. It must succeed.
    #[track_caller]
    pub fn shell(&self, script: &str) -> Finished {
        // The shell enters the directory itself, so that a hung mount meets the deadline instead of blocking `spawn`.
        Process::run(
            Command::new("sh").args(["-ec", &format!("cd \"$0\"\n{script}")]).arg(&self.dir),
        )
        .exits(0)
    }

    pub fn is_mounted(&self) -> bool {
        mount_points().contains(&self.dir)
    }
}

/// The directory.
impl Mirror {
    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.join(name)
    }

    /// Writes in place, creating directories as needed.
    #[track_caller]
    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), bytes).unwrap();
    }

    #[track_caller]
    pub fn append(&self, name: &str, text: &str) {
        let mut file = fs::File::options().append(true).create(true).open(self.path(name)).unwrap();
        file.write_all(text.as_bytes()).unwrap();
    }

    pub fn read(&self, name: &str) -> Option<String> {
        fs::read_to_string(self.path(name)).ok()
    }

    pub fn has(&self, name: &str) -> bool {
        self.path(name).symlink_metadata().is_ok()
    }

    /// Everything but directories and `.relay/`.
    pub fn files(&self) -> Vec<String> {
        files_below(&self.dir).into_iter().filter(|name| !name.starts_with(".relay/")).collect()
    }

    /// The bytes of each unresolved conflict copy.
    pub fn conflict_copies(&self) -> Vec<Vec<u8>> {
        let folder = self.path(".relay/conflicts");
        let unresolved =
            files_below(&folder).into_iter().filter(|name| !name.starts_with("resolved/"));
        unresolved.filter_map(|name| fs::read(folder.join(name)).ok()).collect()
    }

    /// Whether `text` is somewhere in a file or in a conflict copy.
    pub fn keeps(&self, text: &str) -> bool {
        let files = self.files().into_iter().filter_map(|name| fs::read(self.path(&name)).ok());
        files.chain(self.conflict_copies()).any(|it| String::from_utf8_lossy(&it).contains(text))
    }

    #[track_caller]
    pub fn wait_local(&self, name: &str, text: &str) {
        wait_until(&format!("the disk has {name} as {text:?}"), || {
            self.read(name).as_deref() == Some(text)
        });
    }
}

/// The service.
impl Mirror {
    pub fn remote_path(&self, name: &str) -> String {
        format!("{}/{name}", self.root.trim_end_matches('/'))
    }

    /// Writes on the service, as a peer would.
    pub fn put(&self, name: &str, bytes: impl AsRef<[u8]>) {
        self.service.put(&self.remote_path(name), bytes);
    }

    pub fn delete_remote(&self, name: &str) {
        self.service.delete(&self.remote_path(name));
    }

    pub fn remote(&self, name: &str) -> Option<String> {
        self.service.text(&self.remote_path(name))
    }

    pub fn remote_files(&self) -> Vec<String> {
        let prefix = self.remote_path("");
        self.service
            .paths()
            .iter()
            .filter_map(|path| path.strip_prefix(&prefix))
            .map(Into::into)
            .collect()
    }

    #[track_caller]
    pub fn wait_remote(&self, name: &str, text: &str) {
        wait_until(&format!("the service has {name} as {text:?}"), || {
            self.remote(name).as_deref() == Some(text)
        });
    }

    /// The names whose bytes differ between the disk and the service, or that only one of them has.
    pub fn differences(&self) -> Vec<String> {
        let names: BTreeSet<_> = self.files().into_iter().chain(self.remote_files()).collect();
        let differs = |name: &String| {
            fs::read(self.path(name)).ok() != self.service.get(&self.remote_path(name))
        };
        names.into_iter().filter(differs).collect()
    }

    #[track_caller]
    pub fn assert_mirrored(&self) {
        let differences = self.differences();
        let first: Vec<_> = differences.iter().take(10).collect();
        assert!(
            differences.is_empty(),
            "{} paths differ from the service, first {first:?}",
            differences.len()
        );
    }

    #[track_caller]
    pub fn wait_mirrored(&self) {
        wait_until("the disk and the service agree", || self.differences().is_empty());
    }
}

/// `.relay/state.json`, read as plain JSON, the way a launcher does.
impl Mirror {
    /// Null while there is no such file. Panics if there is one that is not whole.
    #[track_caller]
    pub fn state(&self) -> Value {
        self.read(".relay/state.json")
            .map_or(Value::Null, |text| serde_json::from_str(&text).expect("a whole state.json"))
    }

    /// What the launchers' guard would say.
    pub fn is_ready(&self) -> bool {
        guard_passes(&self.state())
    }

    #[track_caller]
    pub fn wait_ready(&self) {
        self.wait_state("the guard passes", guard_passes);
    }

    /// Returns the first state of which `holds` is true.
    #[track_caller]
    pub fn wait_state(&self, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        wait_for(what, || Some(self.state()).filter(&holds))
    }

    /// The `path` of each entry of `skippedPaths`.
    pub fn skipped(&self) -> Vec<String> {
        let state = self.state();
        state["skippedPaths"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(|note| Some(note["path"].as_str()?.into()))
            .collect()
    }
}

fn guard_passes(state: &Value) -> bool {
    state["bootstrap"].is_null()
        && state["lastSuccessfulReconcileAt"].as_str().is_some_and(|time| !time.trim().is_empty())
}
