//! Following changes in what the mirror may do: its sync mode, and its token's scopes.

use std::{mem, sync::Arc};

use relayfile_state::RelPath;

use super::Engine;
use crate::{config::SyncMode, local::Reading, remote::Grants};

impl Engine {
    /// The token changed, and with it perhaps what may be written.
    pub fn set_grants(&mut self, grants: Arc<Grants>) {
        if grants != self.grants {
            self.grants = grants;
            self.follow_scopes();
            self.expedite();
        }
    }

    pub(super) fn follow_scopes(&mut self) {
        if self.meta.scopes == self.grants.scopes() {
            return;
        }
        let scopes = self.grants.scopes().to_vec();
        let previous = Grants::of_scopes(mem::replace(&mut self.meta_mut().scopes, scopes));
        for path in self.table.select(|row, _| row.base.is_some()) {
            if !previous.may_write(&self.names.remote(&path)) {
                self.make_writable(&path);
            }
        }
    }

    pub(super) fn follow_sync_mode(&mut self) {
        let mode = self.config.sync_mode;
        if self.meta.sync_mode == mode.name() {
            return;
        }
        let previous = mem::replace(&mut self.meta_mut().sync_mode, mode.name().into());
        // A write-only mirror has followed nothing.
        if previous == SyncMode::WriteOnly.name() {
            self.meta.following = false;
            self.meta.listed = false;
            self.begin_bootstrap();
        }
        if previous == SyncMode::PullOnly.name() {
            for path in self.table.select(|row, _| row.base.is_some()) {
                self.make_writable(&path);
            }
        }
    }

    /// Undoes the read-only mode that a file was placed with, if it may be sent now. One that is gone
    /// or foreign is left alone.
    fn make_writable(&mut self, path: &RelPath) {
        if self.new_mode(path, None).read_only {
            return;
        }
        let Ok(Reading { mode, .. }) = self.disk.read(path.as_str()) else { return };
        if mode & 0o222 == 0
            && let Err(error) =
                self.disk.set_mode(path.as_str(), self.new_mode(path, Some(mode | 0o200)))
        {
            tracing::warn!("cannot make {path} writable again: {error}");
        }
    }
}
