//! `run --result`: how a run ended, for the program that started it.

use std::{
    io,
    path::{Path, PathBuf},
    time::Instant,
};

use jiff::Timestamp;
use relayfile_state::{
    Code, RelPath,
    changes::{self, Origin, Verb},
    files,
    report::PathNote,
};
use relayfile_syncer::request::Outcome;
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::exit::{Exit, Fault};

const FORMAT_VERSION: u32 = 1;

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RunResult {
    version: u32,
    /// Nothing, if the command never started.
    pub command_status: Option<u8>,
    exit_status: u8,
    stored: bool,
    /// The first reason why it is not.
    error: Option<Value>,
    /// Nothing, if the record of changes cannot be read, as beside another user's daemon.
    sent: Option<Sent>,
    unsent: Vec<PathNote>,
    local: Vec<RelPath>,
    /// The branch that the flush stored the work in.
    branch: Value,
    /// Milliseconds from the start to the end of each phase.
    timings: Map<String, Value>,
    #[serde(skip)]
    began: Option<(Instant, Timestamp)>,
    #[serde(skip)]
    pub state_folders: Vec<PathBuf>,
}

#[derive(Default, Serialize)]
struct Sent {
    created: u64,
    updated: u64,
    deleted: u64,
}

impl RunResult {
    pub fn begin() -> Self {
        let began = Some((Instant::now(), Timestamp::now()));
        Self { version: FORMAT_VERSION, began, ..Self::default() }
    }

    pub fn end_phase(&mut self, name: &str) {
        self.timings.insert(name.into(), json!(self.began.map(|(at, _)| at.elapsed().as_millis())));
    }

    pub fn note_fault(&mut self, Fault { code, message, .. }: &Fault) {
        self.error.get_or_insert(json!({ "code": code, "message": message }));
    }

    pub fn report(&mut self, fault: Fault) -> Exit {
        self.note_fault(&fault);
        fault.report()
    }

    pub fn note_flush(&mut self, Outcome { code, paths, ignored, branch, .. }: &Outcome) {
        let coded = |note: &PathNote| PathNote { code: note.code.or(*code), ..note.clone() };
        self.unsent.extend(paths.iter().map(coded));
        self.local.extend_from_slice(ignored);
        if branch.is_some() {
            self.branch = json!(branch);
        }
    }

    /// Makes the file appear whole. Blocks.
    pub fn write(mut self, file: &Path, exit: Exit) -> io::Result<()> {
        (self.exit_status, self.stored) = (exit.code(), matches!(exit, Exit::Command(_)));
        if !self.stored {
            let code = if exit == Exit::Unfinished { Code::Unfinished } else { Code::Failed };
            let late = "what was written after the flush is not stored; `flush` sends it";
            self.note_fault(&Fault::failed(late).because(code));
        }
        self.sent = self.count_sent().ok();
        let line = serde_json::to_string(&self)? + "\n";
        files::replace(file, line.as_bytes(), 0o666, false)
    }

    fn count_sent(&self) -> io::Result<Sent> {
        let mut sent = Sent::default();
        let (_, began) = self.began.ok_or(io::ErrorKind::NotFound)?;
        for folder in &self.state_folders {
            let entries = changes::read_since(folder, began)?.entries.into_iter();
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
