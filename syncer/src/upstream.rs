//! Taking over a mirror from upstream's binary: what it had agreed with the service, and what it
//! had yet to send.
//!
//! Whatever cannot be read is left out, which is safe: a file without a base is never overwritten
//! without a copy, and a record that was not adopted is never removed.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    fs::{self, File},
    io::{self, BufReader, Read},
    path::{Path, PathBuf},
};

use bytes::Bytes;
use jiff::Timestamp;
use nix::fcntl::OFlag;
use relayfile_state::{Hash, RELAY_DIR, RelPath, RemoteRoot, report, row::Revision};
use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};

use crate::{
    config::{Config, SyncMode},
    engine::short_path,
    local::Root,
    receipts::outbox::{self, Record},
    remote,
};

/// Both state files name every file, at about 200 bytes each.
const MAX_STATE_BYTES: u64 = 256 << 20;
/// Upstream keeps one private state for each way of being started.
const MOUNT_KINDS: [&str; 3] = ["daemon", "flush", "initial-sync"];
const SHADOW_DIR: &str = ".relay/.mount-shadow";

#[derive(Debug, Default)]
pub struct Legacy {
    pub files: Vec<LegacyFile>,
    /// Oldest first.
    pub pending: Vec<LegacyWrite>,
}

#[derive(Debug, PartialEq)]
pub struct LegacyFile {
    pub remote_path: String,
    /// Where upstream put the file, if not under its own name. Relative to the mirror, and unchecked.
    pub local_path: Option<String>,
    /// Empty for a file that was never sent.
    pub revision: Revision,
    pub hash: Hash,
    pub symlink: bool,
    /// `hash` is then of local bytes that the service does not have, and so is no base.
    pub dirty: bool,
}

#[derive(Debug, PartialEq)]
pub struct LegacyWrite {
    pub remote_path: String,
    pub hash: Hash,
    pub symlink: bool,
    /// Nothing, for a create.
    pub expected_revision: Option<Revision>,
    /// The key of its content identity.
    pub command_id: String,
    /// The revision that it got, if it is on the service already.
    pub stored: Option<Revision>,
    pub bytes: Bytes,
}

/// What both of upstream's state files say about themselves.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct State<Files> {
    workspace_id: Option<String>,
    remote_root: Option<RemoteRoot>,
    files: Option<Files>,
    /// Only we write this, but upstream keeps keys that it does not know.
    schema_version: Option<IgnoredAny>,
    /// Only upstream writes this, and we drop it.
    circuit: Option<IgnoredAny>,
}

impl<Files> State<Files> {
    /// Old private states name no workspace or root.
    fn is_upstreams_for(&self, config: &Config) -> bool {
        (self.schema_version.is_none() || self.circuit.is_some())
            && self.workspace_id.as_ref().is_none_or(|workspace| *workspace == config.workspace)
            && self.remote_root.as_ref().is_none_or(|root| *root == config.root)
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Tracked {
    revision: Revision,
    hash: String,
    #[serde(rename = "type")]
    kind: String,
    local_relative_path: String,
    dirty: bool,
    denied: bool,
    write_denied: bool,
}

/// Nothing, unless upstream was the last to run on this directory, for this workspace and root.
/// Call it before the first `state.json` of ours is written.
pub fn load(config: &Config, root: &Root) -> io::Result<Option<Legacy>> {
    // A public state that is missing or damaged is nobody's.
    let public = read_public::<State<IgnoredAny>>(root);
    if !public.is_ok_and(|state| state.workspace_id.is_some() && state.is_upstreams_for(config)) {
        return Ok(None);
    }
    let files = private_states(config).iter().find_map(|path| {
        File::open(path).and_then(|file| read_private(file, config)).unwrap_or_else(|error| {
            tracing::warn!("upstream's state in {path:?} is not usable: {error}");
            None
        })
    });
    let mut records = outbox::pending(root)?;
    records.sort_by_key(|record| record.first_seen_at);
    let pending = records.into_iter().filter_map(|record| adopt(record, config)).collect();
    Ok(Some(Legacy { files: files.unwrap_or_default(), pending }))
}

/// What the last run, upstream's or ours, said of the directory.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct LastRun {
    pub sync_mode: String,
    bootstrap: Option<IgnoredAny>,
    last_successful_reconcile_at: Option<Timestamp>,
}

impl LastRun {
    /// A public state that is missing or damaged says nothing.
    pub fn read(root: &Root) -> Self {
        read_public(root).unwrap_or_default()
    }

    /// When it was last in step, if it passed the guard and had what a mirror in `mode` needs.
    pub fn ready_at(&self, mode: SyncMode) -> Option<Timestamp> {
        let has_enough = self.sync_mode != SyncMode::WriteOnly.name() || !mode.pulls();
        self.last_successful_reconcile_at.filter(|_| self.bootstrap.is_none() && has_enough)
    }
}

fn read_public<T: DeserializeOwned>(root: &Root) -> io::Result<T> {
    read_json(root.open_file(&Path::new(RELAY_DIR).join(report::FILE_NAME), OFlag::O_RDONLY)?)
}

fn read_json<T: DeserializeOwned>(json: impl Read) -> io::Result<T> {
    Ok(serde_json::from_reader(BufReader::new(json.take(MAX_STATE_BYTES)))?)
}

/// The files that may hold the private state, newest first.
fn private_states(config: &Config) -> Vec<PathBuf> {
    let by_kind = MOUNT_KINDS.map(|kind| {
        let (workspace, root) = (config.workspace.as_bytes(), config.root.as_str().as_bytes());
        let dir = config.local_dir.as_os_str().as_encoded_bytes();
        let id = Hash::of_parts(&[workspace, root, dir, kind.as_bytes()]);
        config.state_dir.join(id.short()).join("state.json")
    });
    let dated = |path| {
        Some((fs::metadata(&path).ok().filter(fs::Metadata::is_file)?.modified().ok()?, path))
    };
    let mut states: Vec<_> =
        by_kind.into_iter().chain(config.state_file.clone()).filter_map(dated).collect();
    states.sort_by_key(|(modified, _)| Reverse(*modified));
    states.into_iter().map(|(_, path)| path).collect()
}

/// The files of a private state; nothing, if it is ours or another mirror's.
pub fn read_private(json: impl Read, config: &Config) -> io::Result<Option<Vec<LegacyFile>>> {
    let state = read_json::<State<BTreeMap<String, Tracked>>>(json)?;
    let is_upstreams = state.is_upstreams_for(config);
    let files = state.files.filter(|_| is_upstreams);
    Ok(files.map(|files| {
        files.into_iter().filter_map(|(path, file)| file.adopt(path, &config.root)).collect()
    }))
}

impl Tracked {
    fn adopt(self, remote_path: String, root: &RemoteRoot) -> Option<LegacyFile> {
        let dirty = self.dirty || self.write_denied;
        // Upstream removes a file that it may not read. With a base, that would look like a deletion.
        let is_base = !self.denied && !self.revision.is_empty();
        let own_path = root.strip(&remote_path).filter(|_| dirty || is_base)?;
        let local_path = match self.local_relative_path {
            recorded if !recorded.is_empty() => recorded,
            _ => short_path(own_path),
        };
        let local_path = (local_path != own_path).then_some(local_path);
        let (hash, symlink) = (self.hash.parse().ok()?, self.kind == "symlink");
        Some(LegacyFile { remote_path, local_path, revision: self.revision, hash, symlink, dirty })
    }
}

/// Nothing, for a record of another mirror or one whose content is not in it.
fn adopt(record: Record, config: &Config) -> Option<LegacyWrite> {
    let hash = record.hash.parse().ok()?;
    let bytes = remote::decode(record.content.into_bytes(), Some(&record.encoding))?;
    let is_ours =
        record.workspace_id == config.workspace && config.root.strip(&record.remote_path).is_some();
    let known = |revision: Revision| (!matches!(revision.as_str(), "" | "0")).then_some(revision);
    (is_ours && Hash::of(&bytes) == hash).then(|| LegacyWrite {
        remote_path: record.remote_path,
        hash,
        symlink: record.kind == "symlink",
        expected_revision: known(record.expected_revision),
        command_id: record.command_id,
        stored: known(record.revision),
        bytes: bytes.into(),
    })
}

/// The bytes that upstream kept of a path at a revision, as a base for merging.
pub fn shadow(root: &Root, remote_path: &str, revision: &str, limit: u64) -> Option<Vec<u8>> {
    let path = RelPath::new(remote_path.strip_prefix('/')?).ok()?;
    let name = format!("{SHADOW_DIR}/{path}.{}.shadow", revision.replace('/', "_"));
    root.read_file(name.as_ref(), limit).ok()
}

/// Clears away what is redundant once `adopted` is durably ours. Records of stored writes stay, as receipts.
pub fn retire(root: &Root, adopted: &Legacy) -> io::Result<()> {
    for record in outbox::pending(root)? {
        if record.op_id.is_empty()
            && adopted.pending.iter().any(|write| write.command_id == record.command_id)
        {
            outbox::remove(root, outbox::Folder::Pending, &record.command_id)?;
        }
    }
    [SHADOW_DIR, ".relay/pending-deletes"].iter().try_for_each(|dir| root.remove_all(dir.as_ref()))
}

#[cfg(test)]
mod tests;
