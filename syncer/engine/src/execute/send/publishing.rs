//! Beginning the writes of a publication, all at once. Somebody else makes the calls.

use std::collections::BTreeSet;

use bytes::Bytes;
use relayfile_state::RelPath;

use super::{BATCH_BYTES, BATCH_FILES};
use crate::{
    CallId, Engine,
    chores::Read,
    local::Node,
    plan::Action,
    problem::ProblemKind,
    remote::{Body, Call},
    schedule::{
        agenda::{Differences, Queue, Standing},
        calls::{Job, Lane},
        retries::Way,
    },
};

/// So much of a publication is held from its start. The rest is read again as its turn comes.
const HELD_BYTES: u64 = 8 << 20;

/// One call of a publication.
pub struct Part {
    pub call: Call,
    /// The uploads, by their places in it, that lack their bytes until [`Engine::complete`].
    unread: Vec<(usize, RelPath)>,
}

impl Engine {
    /// The uploads and then the deletes, to be answered together by one reply. If any path is no longer
    /// as it was when it was parked, nothing is begun, and the error says which. The caller makes the calls,
    /// and gives [`Engine::on_reply`] the outcomes of them all.
    pub fn begin_publishing(
        &mut self,
        paths: Vec<RelPath>,
        fork: Option<&str>,
    ) -> Result<(CallId, Vec<Part>), String> {
        let (mut reads, mut gone, mut held) = (Vec::new(), Vec::new(), 0);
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
                        && let Ok(mut reading) = self.disk.read(path.as_str())
                        && reading.content == local =>
                {
                    let size = reading.body.size();
                    held += reading.body.held().map_or(0, |_| size);
                    if held > HELD_BYTES && reading.body.held().is_some() {
                        reading.body = Body::Bytes(Bytes::new());
                    }
                    reads.push((path, Read { reading, began, outdated: false }, size));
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
        let (mut batch, mut writes, mut bytes) = (Vec::new(), Vec::<(Vec<_>, Vec<_>)>::new(), 0);
        for (path, read, size) in reads {
            self.unpark(&path, Queue::Upload);
            let (mut sent, upload) = self.begin_upload(path, read, fork);
            bytes += size;
            if writes.last().is_none_or(|it| it.0.len() == BATCH_FILES || bytes > BATCH_BYTES) {
                writes.push(Default::default());
                bytes = size;
            }
            let (uploads, unread) = writes.last_mut().expect("there is one by now");
            if sent.size != size {
                (sent.size, sent.bytes) = (size, None);
                unread.push((uploads.len(), sent.path.clone()));
            }
            batch.push(sent);
            uploads.push(upload);
        }
        let part = |(uploads, unread)| Part { call: Call::Write(uploads), unread };
        let mut calls: Vec<_> = writes.into_iter().map(part).collect();
        for path in gone {
            self.unpark(&path, Queue::Delete);
            if let Some((sent, call)) = self.begin_delete(path, fork) {
                batch.push(sent);
                calls.push(Part { call, unread: Vec::new() });
            }
        }
        Ok((self.calls.enlist(Lane::Upload, Job::Write(batch), &mut self.clock), calls))
    }

    /// The forks of earlier publications whose commits were never answered, and may yet land, given that a
    /// fork lives for `seconds`.
    pub fn forks_in_doubt(&self, seconds: u32) -> BTreeSet<String> {
        let rows = self.paths.below(&RelPath::root());
        let writes = rows.filter_map(|(path, row)| Some((path, row.sending()?)));
        let open = writes.filter(|(path, it)| {
            let age = self.clock.wall().duration_since(it.sent_at);
            age.as_secs() < seconds.into() && !self.agenda.is_in_flight(path, Way::Out)
        });
        open.filter_map(|(_, it)| it.fork.clone()).collect()
    }

    /// Nothing, if one of its files has changed since the publication began.
    pub fn complete(&mut self, Part { mut call, unread }: Part) -> Option<Call> {
        if let Call::Write(uploads) = &mut call {
            for (at, path) in unread {
                let reading = self.disk.read(path.as_str()).ok();
                uploads[at].body = reading.filter(|it| it.content.hash == uploads[at].hash)?.body;
            }
        }
        Some(call)
    }

    fn unpark(&mut self, path: &RelPath, queue: Queue) {
        let unsent = Differences { unapplied: false, unsent: true };
        self.agenda.record(path, Standing::Queued(queue), unsent, self.clock.tick());
        self.agenda.dequeue(queue, path);
    }
}
