//! Which branch a change came from. A publication names it in its commit's correlation id, and the
//! service repeats that in each event.

use std::collections::HashMap;

use parking_lot::Mutex;
use relayfile_state::Hash;

use crate::Change;

const PREFIX: &str = "branch:";
/// What the service takes.
const MAX_ID_BYTES: usize = 128;
const MAX_NAME_BYTES: usize = 64;
/// Changes that are remembered. Each is asked for as soon as it is on disk.
const MAX_CHANGES: usize = 200_000;

pub fn is_branch_name(name: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    (1..=MAX_NAME_BYTES).contains(&name.len()) && name.bytes().all(is_plain)
}

pub fn label(branch: &str, correlation_id: &str) -> String {
    format!("{PREFIX}{branch}:{correlation_id}").chars().take(MAX_ID_BYTES).collect()
}

pub fn branch_of(label: &str) -> Option<&str> {
    Some(label.strip_prefix(PREFIX)?.split_once(':')?.0).filter(|name| is_branch_name(name))
}

/// By path, and the hash that it was given.
#[derive(Default)]
pub struct Authors(Mutex<HashMap<(String, Option<Hash>), String>>);

impl Authors {
    pub fn note(&self, change: &Change, label: Option<&str>) {
        let (mut known, branch) = (self.0.lock(), label.and_then(branch_of));
        let key = match change {
            _ if branch.is_none() && known.is_empty() => return,
            Change::Written { path, version, .. } => (path.clone(), version.hash),
            Change::Deleted { path, .. } => (path.clone(), None),
            Change::Reconcile | Change::Other => return,
        };
        if known.len() >= MAX_CHANGES {
            known.clear();
        }
        match branch {
            Some(branch) => known.insert(key, branch.into()),
            None => known.remove(&key),
        };
    }

    pub fn take(&self, path: String, hash: Option<Hash>) -> Option<String> {
        self.0.lock().remove(&(path, hash))
    }
}
