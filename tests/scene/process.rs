//! A child process that cannot outlive its test.

use std::fs;
use std::process::{Child, Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::NamedTempFile;

use super::{poll, wait_for, wait_until};

pub struct Process {
    child: Child,
    description: String,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let (stdout, stderr) = (NamedTempFile::new().unwrap(), NamedTempFile::new().unwrap());
        command
            .stdin(Stdio::null())
            .stdout(stdout.reopen().unwrap())
            .stderr(stderr.reopen().unwrap());
        let description = format!("{:?}", command.get_args().collect::<Vec<_>>());
        Self { child: command.spawn().unwrap(), description, stdout, stderr }
    }

    /// Runs `command` to its end.
    #[track_caller]
    pub fn run(command: &mut Command) -> Finished {
        Self::spawn(command).wait()
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Its standard error so far.
    pub fn log(&self) -> String {
        text_of(&self.stderr)
    }

    /// Its standard output so far.
    pub fn stdout(&self) -> String {
        text_of(&self.stdout)
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        wait_until(&format!("the log says {text:?}"), || self.log().contains(text));
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Does nothing once the process has ended, as its id may then be another's.
    pub fn signal(&mut self, signal: Signal) {
        if self.is_running() {
            kill(Pid::from_raw(self.pid().cast_signed()), signal).unwrap();
        }
    }

    #[track_caller]
    pub fn wait(mut self) -> Finished {
        let status = wait_for("the process ends", || self.child.try_wait().unwrap());
        Finished { code: status.code(), stdout: text_of(&self.stdout), log: self.log() }
    }

    /// SIGTERM, then [`Process::wait`].
    #[track_caller]
    pub fn stop(mut self) -> Finished {
        self.signal(Signal::SIGTERM);
        self.wait()
    }

    /// SIGKILL.
    #[track_caller]
    pub fn crash(mut self) {
        self.signal(Signal::SIGKILL);
        self.wait();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // A process that is stuck in the kernel must not hang the whole suite.
        if self.child.kill().is_err() || poll(|| self.child.try_wait().ok()?).is_none() {
            eprintln!("could not end process {}", self.pid());
        }
        if std::thread::panicking() {
            eprintln!("--- log of {}\n{}", self.description, self.log());
        }
    }
}

fn text_of(file: &NamedTempFile) -> String {
    String::from_utf8_lossy(&fs::read(file.path()).unwrap_or_default()).into_owned()
}

#[derive(Debug)]
pub struct Finished {
    /// `None` after a fatal signal.
    pub code: Option<i32>,
    pub stdout: String,
    /// Its standard error.
    pub log: String,
}

impl Finished {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "\n{}", self.output());
        self
    }

    /// Asserts that either stream holds `text`.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(self.output().contains(text), "no {text:?} in:\n{}", self.output());
        self
    }

    pub fn output(&self) -> String {
        format!("{}{}", self.stdout, self.log)
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout)
            .unwrap_or_else(|error| panic!("{error} in:\n{}", self.output()))
    }
}
