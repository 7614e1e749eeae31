//! `run --result`: how a run ended, for the program that started it.

use std::{
    io::{self, Write},
    path::{Path, PathBuf},
    time::Instant,
};

use jiff::Timestamp;
use relayfile_state::{
    RelPath,
    changes::{self, Origin, Verb},
    report::PathNote,
};
use relayfile_syncer::request::{Outcome, Verdict};
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::exit::Exit;

const FORMAT_VERSION: u32 = 1;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RunResult {
    version: u32,
    /// Nothing, if the command never started.
    pub command_status: Option<u8>,
    exit_status: u8,
    stored: bool,
    /// Nothing, if the record of changes cannot be read, as beside another user's daemon.
    sent: Option<Sent>,
    unsent: Vec<Unsent>,
    local: Vec<RelPath>,
    /// The branch that the flush stored the work in.
    branch: Value,
    /// Milliseconds from the start to the end of each phase.
    timings: Map<String, Value>,
    #[serde(skip)]
    began: (Instant, Timestamp),
    #[serde(skip)]
    pub state_folders: Vec<PathBuf>,
}

#[derive(Default, Serialize)]
struct Sent {
    created: u64,
    updated: u64,
    deleted: u64,
}

#[derive(Serialize)]
struct Unsent {
    #[serde(flatten)]
    note: PathNote,
    code: Verdict,
}

impl RunResult {
    pub fn begin() -> Self {
        let began = (Instant::now(), Timestamp::now());
        let (
            command_status,
            exit_status,
            stored,
            sent,
            unsent,
            local,
            branch,
            timings,
            state_folders,
        ) = Default::default();
        let version = FORMAT_VERSION;
        Self {
            version,
            command_status,
            exit_status,
            stored,
            sent,
            unsent,
            local,
            branch,
            timings,
            began,
            state_folders,
        }
    }

    pub fn end_phase(&mut self, name: &str) {
        self.timings.insert(name.into(), (self.began.0.elapsed().as_millis() as u64).into());
    }

    pub fn note_flush(&mut self, Outcome { verdict, paths, ignored, branch, .. }: &Outcome) {
        self.unsent.extend(paths.iter().map(|note| Unsent { note: note.clone(), code: *verdict }));
        self.local.extend_from_slice(ignored);
        if branch.is_some() {
            self.branch = json!(branch);
        }
    }

    /// Makes the file appear whole. Blocks.
    pub fn write(mut self, file: &Path, exit: Exit) -> io::Result<()> {
        (self.exit_status, self.stored) = (exit.code(), matches!(exit, Exit::Command(_)));
        self.sent = self.count_sent().ok();
        let mut new = tempfile::Builder::new()
            .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666))
            .tempfile_in(file.parent().unwrap_or(file))?;
        new.write_all(&[serde_json::to_vec(&self)?, b"\n".into()].concat())?;
        Ok(new.persist(file).map(drop)?)
    }

    fn count_sent(&self) -> io::Result<Sent> {
        let mut sent = Sent::default();
        for folder in &self.state_folders {
            let entries = changes::read_since(folder, self.began.1)?.entries.into_iter();
            for change in entries.filter_map(|it| it.change).filter(|it| it.from == Origin::Local) {
                *match change.change {
                    Verb::Created => &mut sent.created,
                    Verb::Updated => &mut sent.updated,
                    Verb::Deleted => &mut sent.deleted,
                } += 1;
            }
        }
        Ok(sent)
    }
}
