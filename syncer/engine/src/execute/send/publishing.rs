//! Beginning the writes of a publication, all at once. Somebody else makes the calls.

use relayfile_state::RelPath;

use super::BATCH_FILES;
use crate::{
    CallId, Engine,
    chores::Read,
    local::Node,
    plan::Action,
    problem::ProblemKind,
    remote::Call,
    schedule::{
        agenda::{Differences, Queue, Standing},
        calls::{Job, Lane},
    },
};

impl Engine {
    /// The uploads and then the deletes, to be answered together by one reply. If any path is no longer
    /// as it was when it was parked, nothing is begun, and the error says which. The caller makes the calls,
    /// and gives [`Engine::on_reply`] the outcomes of them all.
    pub fn begin_publishing(&mut self, paths: Vec<RelPath>) -> Result<(CallId, Vec<Call>), String> {
        let (mut reads, mut gone) = (Vec::new(), Vec::new());
        for path in paths {
            let is_parked =
                self.agenda.problem(&path).map(|it| it.kind) == Some(ProblemKind::Unpublished);
            // On a branch, it is also parked while a peer's change of it waits.
            let action = self.paths.case(&path, Node::Absent).action();
            let is_parked =
                is_parked && !matches!(action, Action::Download | Action::Merge | Action::Chmod);
            let (row, began) = (self.paths.row(&path), self.clock.tick());
            let is_gone = |node| matches!(node, Node::Absent | Node::UnderFile | Node::Dir);
            match (row.local.content(), row.remote.revision()) {
                (Some(local), _)
                    if is_parked
                        && let Ok(reading) = self.disk.read(path.as_str())
                        && reading.content == local =>
                {
                    reads.push((path, Read { reading, began, outdated: false }));
                }
                (None, Some(_))
                    if is_parked && self.disk.stat(path.as_str()).is_ok_and(is_gone) =>
                {
                    gone.push(path);
                }
                _ => {
                    self.reconsider_soon(&path);
                    return Err(format!("{path} changed meanwhile"));
                }
            }
        }
        let (mut batch, mut uploads) = (Vec::new(), Vec::new());
        for (path, read) in reads {
            self.unpark(&path, Queue::Upload);
            let (sent, upload) = self.begin_upload(path, read);
            batch.push(sent);
            uploads.push(upload);
        }
        let mut calls: Vec<_> =
            uploads.chunks(BATCH_FILES).map(|it| Call::Write(it.to_vec())).collect();
        for path in gone {
            self.unpark(&path, Queue::Delete);
            if let Some((sent, call)) = self.begin_delete(path) {
                batch.push(sent);
                calls.push(call);
            }
        }
        self.service.keep_cursor(true);
        Ok((self.calls.enlist(Lane::Upload, Job::Write(batch), &mut self.clock), calls))
    }

    fn unpark(&mut self, path: &RelPath, queue: Queue) {
        let unsent = Differences { unapplied: false, unsent: true };
        self.agenda.record(path, Standing::Queued(queue), unsent, self.clock.tick());
        self.agenda.dequeue(queue, path);
    }
}
