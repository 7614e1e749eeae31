//! Sending what `relayfile writeback` left in `pending/` when it was interrupted.
//!
//! The command writes its record before it sends, so a record may be of a write that has landed, or
//! that the engine has made from the same file. Either is recognised, and not made twice.

use std::{
    collections::{HashMap, HashSet},
    io,
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use relayfile_engine::custody::{Waiver, waive};
use relayfile_state::{Hash, RelPath};
use tokio::time::sleep;

use super::{
    Deliveries, identity,
    ledger::Ledger,
    outbox::{self, Folder, Record},
};
use crate::{
    config::Config,
    local::Root,
    remote::{self, Body, Call, Failure, FailureKind, Stored, Upload, survey},
    request::Outcome,
};

const LOOK_EVERY: Duration = Duration::from_secs(4);
/// Unless somebody is asking, a record is left this long to the command, which may still be running.
const HEAD_START: Duration = Duration::from_secs(2);

/// By key, when each record that is not to be read again was written.
pub type Passed = HashMap<String, SystemTime>;

struct Unsent {
    record: Record,
    written_at: SystemTime,
    /// Nothing, for a delete.
    content: Option<(Hash, Vec<u8>)>,
    /// Whether the engine has stored the same.
    is_stored: bool,
    /// Whether the file has changed on disk since, so that sending this would roll it back.
    is_outdated: bool,
}

enum End {
    Stored(Stored),
    /// With the reason. Its record keeps its content, in `failed/`.
    Dropped(String),
}

impl Deliveries {
    pub(super) async fn keep_sending(self: Arc<Self>, config: Config) {
        let mut last_failure = None;
        loop {
            sleep(LOOK_EVERY).await;
            let failure = self.send_unsent(&config, HEAD_START).await.err().map(|it| it.message);
            if let Some(message) = failure.as_ref().filter(|_| failure != last_failure) {
                tracing::warn!("{message}");
            }
            if failure.is_some() {
                sleep(config.interval).await;
            }
            last_failure = failure;
        }
    }

    /// Sends the records that are older than `age`, oldest first. Returns how many it settled.
    pub async fn send_unsent(
        self: &Arc<Self>,
        config: &Config,
        age: Duration,
    ) -> Result<usize, Outcome> {
        if !config.sync_mode.pushes() {
            return Ok(0);
        }
        let mut passed = self.passed.lock().await;
        let (root, settings, mut known) = (self.root.clone(), config.clone(), passed.clone());
        let found =
            self.ask(move |ledger| (find(&root, &settings, ledger, &mut known, age), known));
        let found = {
            let (found, known) = found.await;
            *passed = known;
            found.map_err(|error| failed("pending", &disk_failure(&error)))?
        };
        let (count, mut first_failure) = (found.len(), None);
        for unsent in found {
            let key = format!("pending/{}.json", unsent.record.command_id);
            if let Err(failure) = self.settle(config, unsent).await {
                first_failure.get_or_insert(failed(&key, &failure));
                if failure.is_transient() {
                    break;
                }
            }
        }
        if count > 0 {
            self.news.notify_one();
        }
        first_failure.map_or(Ok(count), Err)
    }

    async fn settle(self: &Arc<Self>, config: &Config, unsent: Unsent) -> Result<(), Failure> {
        let end = match self.send(config, &unsent).await {
            Err(failure) if failure.breaks_schema() => End::Dropped(failure.message),
            Err(failure) if failure.kind == FailureKind::Conflict => {
                End::Dropped("the file has changed on the service since".into())
            }
            sent => sent?,
        };
        let (root, Unsent { record, content, .. }) = (self.root.clone(), unsent);
        let noted = self.ask(move |ledger| match end {
            End::Stored(stored) => ledger.follow(record, &stored, content.is_none(), true),
            End::Dropped(reason) => {
                let kept = outbox::set_aside(&root, &record.command_id)?;
                let path = &record.remote_path;
                tracing::warn!("the relayfile command's write of {path:?} is not sent: {reason}; it is kept as {kept:?}");
                Ok(())
            }
        });
        noted.await.map_err(|error| disk_failure(&error))
    }

    async fn send(&self, config: &Config, unsent: &Unsent) -> Result<End, Failure> {
        let Unsent { record, content, .. } = unsent;
        if unsent.is_stored {
            return Ok(End::Stored(Stored::default()));
        }
        let path = record.remote_path.clone();
        let current = match survey::read(&self.client, &path).await? {
            Err(failure) if failure.kind == FailureKind::NotFound => None,
            read => Some(read?.version),
        };
        if current.as_ref().and_then(|it| it.hash) == content.as_ref().map(|(hash, _)| *hash) {
            let revision = current.map(|version| version.revision);
            return Ok(End::Stored(Stored { revision, ..Stored::default() }));
        }
        if unsent.is_outdated {
            return Ok(End::Dropped("the file has changed in the mirror since".into()));
        }
        let revision = match record.expected_revision.as_str() {
            "" => current.map(|version| version.revision),
            "0" => None,
            expected => Some(expected.into()),
        };
        let permit = |revision| waive(&record.remote_path, revision, Waiver::Queued);
        let call = match content {
            None => Call::Delete { revision: permit(revision.unwrap_or_default()), path },
            Some((hash, bytes)) => Call::Write(vec![Upload {
                identity: identity(&config.workspace, &path, *hash, true, &record.command_id),
                path,
                revision: revision.map(permit),
                body: Body::Bytes(bytes.clone().into()),
                hash: *hash,
                symlink: false,
                mode: None,
                kind_is_news: false,
                raw: false,
            }]),
        };
        survey::perform(&self.client, call).await?.into_stored()?.map(End::Stored)
    }
}

/// Reads the records that are new to us. Those that the command has stored are followed from now on.
fn find(
    root: &Root,
    config: &Config,
    ledger: &mut Ledger,
    passed: &mut Passed,
    age: Duration,
) -> io::Result<Vec<Unsent>> {
    let mut keys: HashSet<_> = Folder::Pending.keys(root)?.into_iter().collect();
    passed.retain(|key, _| keys.contains(key));
    for delivery in ledger.notable().filter(|it| it.has_receipt) {
        keys.remove(&delivery.record.command_id);
    }
    let mut found = Vec::new();
    for key in keys {
        let Some(written_at) = modified(root, &Folder::Pending.path(&key)?) else { continue };
        if passed.get(&key) == Some(&written_at) || written_at.elapsed().unwrap_or_default() < age {
            continue;
        }
        let read = outbox::read(root, Folder::Pending, &key).map_err(|error| error.to_string());
        match read.and_then(|record| examine(root, config, ledger, record, written_at)) {
            Ok(Some(unsent)) => {
                found.push(unsent);
                continue;
            }
            Ok(None) => {}
            Err(reason) => tracing::warn!(
                ".relay/outbox/pending has a record {key:?} that cannot be sent: {reason}"
            ),
        }
        passed.insert(key, written_at);
    }
    found.sort_by_key(|it| (it.record.first_seen_at, it.written_at));
    Ok(found)
}

/// Nothing, if the record says that it was sent.
fn examine(
    root: &Root,
    config: &Config,
    ledger: &mut Ledger,
    mut record: Record,
    written_at: SystemTime,
) -> Result<Option<Unsent>, String> {
    let tail =
        config.root.strip(&record.remote_path).filter(|_| record.workspace_id == config.workspace);
    let path = tail.and_then(|tail| RelPath::new(tail).ok()).filter(|path| !path.is_root());
    let path = path.ok_or("it is not of a path in this mirror")?;
    if !record.op_id.is_empty() {
        ledger.adopt(record);
        return Ok(None);
    }
    if record.needs_attention && !record.dispatch_status.is_empty() {
        return Ok(None);
    }
    let content = if record.action == "delete" {
        None
    } else {
        let bytes =
            remote::decode(std::mem::take(&mut record.content).into(), Some(&record.encoding));
        let content = bytes.map(|bytes| (Hash::of(&bytes), bytes));
        let is_whole =
            |(hash, _): &(Hash, _)| hash.to_string() == record.hash && record.kind != "symlink";
        Some(content.filter(is_whole).ok_or("it holds no file with its hash")?)
    };
    Ok(Some(Unsent {
        is_stored: content
            .as_ref()
            .is_some_and(|(hash, _)| ledger.has_stored(&record.remote_path, *hash)),
        is_outdated: modified(root, path.as_path()).is_some_and(|at| at > written_at),
        record,
        written_at,
        content,
    }))
}

fn modified(root: &Root, path: &std::path::Path) -> Option<SystemTime> {
    let stat = root.stat(path).ok()?;
    UNIX_EPOCH.checked_add(Duration::new(
        stat.st_mtime.try_into().ok()?,
        stat.st_mtime_nsec.try_into().ok()?,
    ))
}

fn disk_failure(error: &io::Error) -> Failure {
    Failure::new(FailureKind::Rejected, error.to_string())
}

fn failed(name: &str, failure: &Failure) -> Outcome {
    let message = format!(
        "cannot send .relay/outbox/{}, which the relayfile command left: {failure}; remove it to give it up",
        name.escape_debug()
    );
    failure.outcome(message)
}
