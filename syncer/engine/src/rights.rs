//! What the mirror may send, by its sync mode and its token's scopes, and the modes that follow.

use std::sync::Arc;

use relayfile_state::RelPath;

use super::{names::Names, paths::Paths};
use crate::{
    config::SyncMode,
    local::{Disk, NewMode, Reading},
    remote::Grants,
};

#[derive(Debug)]
pub struct Rights {
    mode: SyncMode,
    is_under_review: bool,
    /// On a branch, how many callers want the disk to take peers' changes.
    thaws: Option<u32>,
    grants: Arc<Grants>,
    /// The mode and scopes by which the files on disk were made read-only.
    applied_mode: String,
    applied_scopes: Vec<String>,
}

impl Rights {
    pub fn new(mode: SyncMode, applied_mode: String, applied_scopes: Vec<String>) -> Self {
        Self {
            mode,
            is_under_review: false,
            thaws: None,
            grants: Arc::default(),
            applied_mode,
            applied_scopes,
        }
    }

    pub fn applied(&self) -> (&str, &[String]) {
        (&self.applied_mode, &self.applied_scopes)
    }

    /// Returns whether they are new.
    pub fn set_grants(&mut self, grants: Arc<Grants>) -> bool {
        let changed = grants != self.grants;
        self.grants = grants;
        changed
    }

    pub fn set_review(&mut self, is_under_review: bool) {
        self.is_under_review = is_under_review;
    }

    pub fn is_under_review(&self) -> bool {
        self.is_under_review
    }

    pub fn set_branch(&mut self) {
        self.thaws = Some(0);
    }

    pub fn is_on_branch(&self) -> bool {
        self.thaws.is_some()
    }

    pub fn thaw(&mut self, begins: bool) {
        self.thaws = self.thaws.map(|thaws| if begins { thaws + 1 } else { thaws - 1 });
    }

    pub fn is_frozen(&self) -> bool {
        self.thaws == Some(0)
    }

    pub fn has_scope_for(&self, remote_path: &str) -> bool {
        self.grants.may_write(remote_path)
    }

    pub fn new_mode(&self, remote_path: &str, bits: Option<u16>) -> NewMode {
        NewMode {
            bits,
            read_only: !(self.mode.pushes() && self.has_scope_for(remote_path)),
            ..NewMode::default()
        }
    }

    /// Gives files their write bit back where a wider mode or scope now lets them be sent.
    pub fn apply(&mut self, disk: &mut dyn Disk, paths: &Paths, names: &Names) {
        if self.applied_mode == self.mode.name() && self.applied_scopes == self.grants.scopes() {
            return;
        }
        let mode = std::mem::replace(&mut self.applied_mode, self.mode.name().into());
        let scopes = std::mem::replace(&mut self.applied_scopes, self.grants.scopes().to_vec());
        let previous = Grants::of_scopes(scopes);
        for path in paths.select(|row| row.base.is_some()) {
            let remote_path = names.remote(&path);
            if mode == SyncMode::PullOnly.name() || !previous.may_write(&remote_path) {
                self.make_writable(disk, &path, &remote_path);
            }
        }
    }

    /// A file that is gone or foreign is left alone.
    fn make_writable(&self, disk: &mut dyn Disk, path: &RelPath, remote_path: &str) {
        if self.new_mode(remote_path, None).read_only {
            return;
        }
        let Ok(Reading { mode, .. }) = disk.read(path.as_str()) else { return };
        let writable = self.new_mode(remote_path, Some(mode | 0o200));
        if mode & 0o222 == 0
            && let Err(error) = disk.set_mode(path.as_str(), writable)
        {
            tracing::warn!("cannot make {path} writable again: {error}");
        }
    }
}
