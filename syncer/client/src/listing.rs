//! What the service offers, and what it holds: `/health` and pages of the tree.

use relayfile_state::row::{Revision, Version};
use reqwest::Method;
use serde::Deserialize;

use super::{
    Entry, Failure, FailureKind, Features, Page, Sink,
    file_object::{mode, parse_hash},
    providers::takes_commands,
    refusal,
    transport::{Caller, Request},
};

const TREE: &str = "fs/tree";

#[derive(Deserialize)]
struct Health {
    status: Option<String>,
    features: Option<Vec<String>>,
}

pub async fn features(caller: &Caller<'_, impl Sink>) -> Result<Features, Failure> {
    let offered = match caller.json(&Request::health()).await {
        Ok(Health { status: None, features: None }) => {
            return Err(refusal::malformed("health", "has no status"));
        }
        Ok(Health { features, .. }) => features.unwrap_or_default(),
        Err(failure) if failure.is_transient() || failure.kind == FailureKind::Unauthorized => {
            return Err(failure);
        }
        // Some deployments do not route it, or keep it to themselves.
        Err(_) => Vec::new(),
    };
    let offers = |name| offered.iter().any(|feature| feature == name);
    let symlinks = offers("symlink-v1");
    caller.transport.modes.set_native(symlinks);
    Ok(Features { symlinks, raw_upload: offers("file-stream-v1") })
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct WirePage {
    entries: Vec<WireEntry>,
    next_cursor: Option<String>,
    total_files: Option<u64>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct WireEntry {
    path: String,
    #[serde(rename = "type")]
    kind: EntryKind,
    revision: Option<Revision>,
    content_hash: Option<String>,
    size: Option<u64>,
    mode: Option<u32>,
    property_count: Option<u64>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum EntryKind {
    #[serde(alias = "directory")]
    Dir,
    Symlink,
    #[serde(other)]
    File,
}

impl WireEntry {
    /// A provider's files have many properties, and no mode.
    fn may_have_a_mode(&self) -> bool {
        self.property_count > Some(0) && !takes_commands(&self.path)
    }
}

impl From<WireEntry> for Entry {
    fn from(entry: WireEntry) -> Self {
        let version = (entry.kind != EntryKind::Dir).then(|| Version {
            size: entry.size.unwrap_or(0),
            symlink: entry.kind == EntryKind::Symlink,
            mode: mode(entry.mode),
            ..announced(entry.revision, entry.content_hash.as_deref())
        });
        Self { path: entry.path, version }
    }
}

/// A version as a listing or an event names it. Without a revision it has no hash either, so that
/// the file is read before anything is written over it.
pub fn announced(revision: Option<Revision>, hash: Option<&str>) -> Version {
    let revision = revision.unwrap_or_default();
    let hash = hash.filter(|_| !revision.is_empty()).and_then(parse_hash);
    Version { revision, hash, size: 0, symlink: false, mode: None }
}

pub async fn page(
    caller: &Caller<'_, impl Sink>,
    path: &str,
    depth: u32,
    cursor: Option<&str>,
) -> Result<Page, Failure> {
    let depth = depth.to_string();
    let request = Request::new(Method::GET, TREE)
        .query("path", path)
        .query("depth", &*depth)
        .query("cursor", cursor);
    let page: WirePage = caller.json(&request).await.map_err(|failure| match failure.status {
        // The entry that the cursor names has gone.
        Some(400) if cursor.is_some() => Failure { kind: FailureKind::CursorExpired, ..failure },
        _ => failure,
    })?;
    let next_cursor = page.next_cursor.filter(|next| !next.is_empty());
    if next_cursor.is_some() && next_cursor.as_deref() == cursor {
        return Err(refusal::malformed(TREE, "leads back to the same page"));
    }
    let marked: Vec<_> = page.entries.iter().map(WireEntry::may_have_a_mode).collect();
    let mut entries: Vec<_> = page.entries.into_iter().map(Entry::from).collect();
    let marked = entries.iter_mut().zip(marked).filter(|(_, is_marked)| *is_marked);
    let marked = marked.filter_map(|(it, _)| Some((it.path.as_str(), it.version.as_mut()?)));
    caller.transport.modes.complete(caller, path, marked.collect()).await?;
    Ok(Page { entries, next_cursor, total_files: page.total_files })
}
