//! The files of `.relay/outbox/`, in the form that upstream writes and launchers read.

use std::{
    cmp::Reverse,
    io,
    path::{Path, PathBuf},
};

use jiff::Timestamp;
use relayfile_state::row::Revision;
use serde::{Deserialize, Serialize};

use crate::local::Root;

const DIR: &str = ".relay/outbox";
/// Only the `relayfile` command fills it.
const DEAD_LETTERS: &str = ".relay/dead-letter";
/// Launchers trust the receipts only from this version on.
const CAPABILITIES: &[u8] = br#"{"schemaVersion":2,"dispatchReceipts":true}"#;
/// Upstream's records hold a file of up to 64 MiB, as base64.
const MAX_RECORD_BYTES: u64 = 96 << 20;

#[derive(Clone, Copy)]
pub enum Folder {
    Pending,
    Acked,
    Failed,
    /// Holds a marker for each failure that nobody has dealt with.
    Attention,
}

impl Folder {
    pub fn name(self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::Acked => "acked",
            Self::Failed => "failed",
            Self::Attention => "attention",
        }
    }

    fn extension(self) -> &'static str {
        if matches!(self, Self::Attention) { "marker" } else { "json" }
    }

    fn dir(self) -> PathBuf {
        Path::new(DIR).join(self.name())
    }

    pub fn path(self, key: &str) -> io::Result<PathBuf> {
        if key.contains('/') {
            return Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                format!("{key:?} cannot name a record"),
            ));
        }
        Ok(self.dir().join(format!("{key}.{}", self.extension())))
    }

    pub fn keys(self, root: &Root) -> io::Result<Vec<String>> {
        let files = root.children(&self.dir())?;
        let ours =
            files.iter().filter(|path| path.extension().is_some_and(|it| it == self.extension()));
        Ok(ours.filter_map(|path| Some(path.file_stem()?.to_str()?.to_owned())).collect())
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Record {
    pub command_id: String,
    pub workspace_id: String,
    pub remote_path: String,
    pub hash: String,
    pub status: String,
    pub first_seen_at: Timestamp,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub op_id: String,
    pub dispatch_status: String,
    #[serde(skip_serializing_if = "Revision::is_empty")]
    pub revision: Revision,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub acked_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_error: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub needs_attention: bool,
    // The rest describes a write that upstream has yet to send. A receipt needs none of it.
    #[serde(skip_serializing)]
    pub action: String,
    #[serde(skip_serializing)]
    pub content: String,
    #[serde(skip_serializing)]
    pub encoding: String,
    #[serde(skip_serializing, rename = "type")]
    pub kind: String,
    #[serde(skip_serializing)]
    pub expected_revision: Revision,
}

pub fn prepare(root: &Root) -> io::Result<()> {
    for folder in [Folder::Pending, Folder::Acked, Folder::Failed, Folder::Attention] {
        root.make_dirs(&folder.dir())?;
    }
    root.make_dirs(DEAD_LETTERS.as_ref())?;
    let path = Path::new(DIR).join("capabilities.json");
    match root.read_file(&path, CAPABILITIES.len() as u64) {
        Ok(present) if present == CAPABILITIES => Ok(()),
        _ => root.replace_file(&path, CAPABILITIES),
    }
}

/// A record goes by its file's name, whatever it says.
pub fn read(root: &Root, folder: Folder, key: &str) -> io::Result<Record> {
    let record = serde_json::from_slice(&root.read_file(&folder.path(key)?, MAX_RECORD_BYTES)?)?;
    Ok(Record { command_id: key.to_owned(), ..record })
}

/// The pending records that can be read.
pub fn pending(root: &Root) -> io::Result<Vec<Record>> {
    let readable = |key: &String| {
        let warn = |error: &io::Error| {
            tracing::warn!("{DIR}/pending holds a record {key:?} that is not usable: {error}")
        };
        read(root, Folder::Pending, key).inspect_err(warn).ok()
    };
    Ok(Folder::Pending.keys(root)?.iter().filter_map(readable).collect())
}

pub fn write(root: &Root, folder: Folder, record: &mut Record) -> io::Result<()> {
    record.status = folder.name().to_owned();
    root.replace_file(&folder.path(&record.command_id)?, &serde_json::to_vec(record)?)
}

/// Writes a record that has ended, in place of the pending one.
pub fn move_to(root: &Root, folder: Folder, record: &mut Record) -> io::Result<()> {
    write(root, folder, record)?;
    remove(root, Folder::Pending, &record.command_id)
}

/// Moves a pending record to `failed/` with its content and its mode. Returns where it is.
pub fn set_aside(root: &Root, key: &str) -> io::Result<PathBuf> {
    let (from, to) = (Folder::Pending.path(key)?, Folder::Failed.path(key)?);
    let ((pending, name), failed) = (root.parent(&from)?, root.make_dirs(&Folder::Failed.dir())?);
    nix::fcntl::renameat(pending, name, failed, name)?;
    Ok(to)
}

pub fn remove(root: &Root, folder: Folder, key: &str) -> io::Result<()> {
    root.remove_all(&folder.path(key)?)
}

/// Removes all but the newest `most` files of a folder, and says how many are left.
pub fn prune(root: &Root, folder: Folder, most: usize) -> io::Result<u64> {
    let mut keys = folder.keys(root)?;
    if keys.len() > most {
        let modified = |key: &String| {
            root.stat(&folder.path(key).ok()?).ok().map(|it| (it.st_mtime, it.st_mtime_nsec))
        };
        keys.sort_by_cached_key(|key| Reverse(modified(key)));
        keys.drain(most..).try_for_each(|key| remove(root, folder, &key))?;
    }
    Ok(keys.len() as u64)
}
