//! One stored write on its way to a provider, and the file that holds all of them.

use std::{
    io::{self, BufWriter},
    time::{Duration, Instant},
};

use relayfile_state::{files::if_present, lines};
use serde::{Deserialize, Serialize};

use crate::{local::Root, receipts::outbox::Record, remote::Operation};

/// A line of JSON for each delivery. New ones are appended, and the rest is rewritten now and then.
pub const FILE: &str = ".relay/deliveries/v1.jsonl";
/// The same, for those that are not held in memory.
pub const SHELF: &str = ".relay/deliveries/shelved-v1.jsonl";
const MAX_FILE_BYTES: u64 = 256 << 20;
/// An operation is asked about at doubling intervals. On a service with no worker it never ends.
pub const FIRST_WAIT: Duration = Duration::from_millis(250);
pub const LONGEST_WAIT: Duration = Duration::from_secs(600);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Delivery {
    pub record: Record,
    pub stage: Stage,
    pub is_delete: bool,
    /// Whether `pending/` has its record while it waits, and `acked/` afterwards.
    pub has_receipt: bool,
    /// How long it was last left alone, and until when. After a restart it is due at once.
    #[serde(skip)]
    pub wait: Duration,
    #[serde(skip, default = "Instant::now")]
    pub due: Instant,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Stage {
    Waiting,
    /// It has failed, and `attention/` is too full for its marker.
    Failed,
    /// It has failed, and has its marker.
    Marked,
    /// It has failed, and needs no attention: somebody removed its marker, or it was set aside.
    Seen,
}

impl Delivery {
    pub fn new(record: Record, stage: Stage) -> Self {
        let record = Record { content: String::new(), ..record };
        let (wait, due) = (Duration::ZERO, Instant::now());
        Self { record, stage, is_delete: false, has_receipt: false, wait, due }
    }

    pub fn needs_attention(&self) -> bool {
        matches!(self.stage, Stage::Failed | Stage::Marked)
    }

    /// Nothing counts it, and no file of the outbox stands for it. Nearly all are such.
    pub fn is_plain(&self) -> bool {
        self.stage == Stage::Waiting && !self.has_receipt
    }

    pub fn is_record(&self) -> bool {
        self.record.remote_path.ends_with(".json")
    }

    pub fn rest(&mut self, now: Instant, wait: Duration) {
        self.wait = wait.clamp(FIRST_WAIT, LONGEST_WAIT);
        self.due = now + self.wait;
    }

    /// Whether an operation on its path is its own. A service that was reset uses its ids again.
    pub fn is_about(&self, operation: &Operation) -> bool {
        let agrees = |ours: &str, theirs: Option<&str>| {
            theirs.filter(|theirs| !ours.is_empty() && !theirs.is_empty()).map(|it| it == ours)
        };
        let by_id = agrees(&self.record.op_id, operation.op_id.as_deref());
        let by_revision = agrees(&self.record.revision, operation.revision.as_deref());
        by_id != Some(false) && by_revision != Some(false)
    }
}

pub fn append(root: &Root, file: &str, deliveries: &[&Delivery]) -> io::Result<()> {
    let mut text = Vec::new();
    lines::encode(&mut text, deliveries.iter().copied())?;
    root.append_file(file.as_ref(), &text, u64::MAX)
}

/// Oldest first for each path.
pub fn load(root: &Root, file: &str) -> io::Result<Vec<Delivery>> {
    let bytes = if_present(root.read_file(file.as_ref(), MAX_FILE_BYTES))?.unwrap_or_default();
    Ok(lines::decode(&bytes).collect())
}

pub fn save<'a>(root: &Root, all: impl Iterator<Item = &'a Delivery>) -> io::Result<()> {
    let mut all = all.peekable();
    if all.peek().is_none() {
        return root.remove_all(FILE.as_ref());
    }
    root.replace_file_by(FILE.as_ref(), |file| lines::encode(BufWriter::new(file), all))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_of_version_1_is_read() {
        let line = r#"{"record":{"commandId":"k","remotePath":"/a.json","opId":"op_1","lastError":"no"},
            "stage":"marked","isDelete":true,"hasReceipt":false}"#;
        let delivery: Delivery = serde_json::from_str(line).unwrap();
        assert!(delivery.needs_attention() && delivery.is_delete);
        assert_eq!((&*delivery.record.op_id, &*delivery.record.remote_path), ("op_1", "/a.json"));
    }
}
