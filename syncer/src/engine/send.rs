//! Whether a local change may be sent, and whether now: its precondition must be current.

use std::{io, time::Duration};

use relayfile_state::{RelPath, row::Kind};

use super::{
    Engine,
    agenda::{Gate, Problem, ProblemKind, Standing, Way},
    case::{Case, News},
    gaps::is_lazy,
    names::{LEADS_OUTSIDE, link_stays_inside},
};
use crate::{
    local::Node,
    providers::{self, github},
    receipts,
    remote::Body,
};

/// How long a plain file waits to learn whether its mode can travel with it.
const FEATURES_PATIENCE: Duration = Duration::from_secs(1);

impl Engine {
    pub(super) fn prepare_send(
        &mut self,
        path: &RelPath,
        case: &Case,
        news: &News,
    ) -> io::Result<Standing> {
        if !self.config.sync_mode.pushes() && case.local.is_none() {
            self.set_base(path, None);
            return Ok(Standing::Again);
        }
        if case.local.is_none() && self.is_undeletable(path) {
            return Ok(self.undelete(path, case));
        }
        if let Some(standing) = self.await_features(path, case) {
            return Ok(standing);
        }
        if let Some(problem) = self.objection(path, case)? {
            return Ok(Standing::Parked(problem));
        }
        Ok(self.await_turn(path, case, news).unwrap_or(Standing::Sendable))
    }

    /// A symlink or an executable waits until the service has said whether it can hold one.
    fn await_features(&mut self, path: &RelPath, case: &Case) -> Option<Standing> {
        if self.features.is_some() {
            return None;
        }
        if case.row.local.content().is_none_or(|local| local.kind == Kind::File) {
            let deadline = self.readiness.started.instant + FEATURES_PATIENCE;
            if self.now.instant >= deadline {
                return None;
            }
            self.agenda.wake_at(path, deadline);
        }
        Some(Standing::Behind(Gate::Features))
    }

    /// What a change that may be sent has still to wait for.
    fn await_turn(&mut self, path: &RelPath, case: &Case, news: &News) -> Option<Standing> {
        let is_delete = case.local.is_none();
        if is_delete && self.gaps.is_destination(path) {
            return Some(Standing::Behind(Gate::Other));
        }
        if is_delete && let Some(until) = self.delete_brake() {
            return Some(Standing::Until(until));
        }
        if is_delete
            && let Some(standing) = case.base.and_then(|base| self.await_new_name(path, base.hash))
        {
            return Some(standing);
        }
        if case.base.is_none() && !self.table.sight(path).witnessed && self.awaits_rules() {
            return Some(Standing::Behind(Gate::Rules));
        }
        if let Some(until) = self.scans.resting_until(path) {
            return Some(Standing::Until(until));
        }
        if let Some(standing) = self.backing_off(path, Way::Out) {
            return Some(standing);
        }
        // A revision is a safe precondition only while the service is known not to have started over.
        if case.remote.is_some() { self.await_current(path, news) } else { None }
    }

    /// Why the change cannot, or may not, be sent.
    fn objection(&mut self, path: &RelPath, case: &Case) -> io::Result<Option<Problem>> {
        use ProblemKind::*;
        let remote_path = self.names.remote(path);
        let is_link = matches!(case.node, Node::Symlink(_));
        let lazy = self.config.lazy_skip_untracked_push
            && case.base.is_none()
            && case.row.base_revision.is_empty()
            && is_lazy(&self.config, path);
        let (kind, reason) = match case.node {
            _ if !self.config.sync_mode.pushes() => (StaysLocal, "the mount is pull-only".into()),
            _ if lazy && !receipts::is_draft(&remote_path) && !github::is_command(&remote_path) => {
                let reason = "new files in a lazy repository stay local, \
                              unless --lazy-skip-untracked-push=false";
                (StaysLocal, reason.into())
            }
            _ if is_link && !self.modes_travel() => {
                (StaysLocal, "the service cannot hold a symlink".into())
            }
            _ if is_link && !self.link_is_portable(path)? => (StaysLocal, LEADS_OUTSIDE.into()),
            _ if !self.grants.may_write(&remote_path) => {
                (WriteDenied, "the token has no write scope for this path".into())
            }
            Node::File(stamp) if stamp.size > self.config.max_upload_bytes => {
                (Unsendable, self.too_large(stamp.size))
            }
            _ => return Ok(None),
        };
        Ok(Some(Problem::new(kind, reason)))
    }

    pub(super) fn warn_of_secrets(&self, path: &RelPath) {
        if self.config.sync_mode.pushes() && providers::holds_secrets(path) {
            tracing::warn!(
                "{path} may hold secrets, and is synced with the workspace; to keep it private, \
                 move it away, name it in .relayignore, and move it back"
            );
        }
    }

    pub(super) fn too_large(&self, size: u64) -> String {
        let limit = self.config.max_upload_bytes;
        format!(
            "its {size} bytes are over the limit of {limit}; ignore it, or raise RELAYFILE_MAX_WRITEBACK_BYTES"
        )
    }

    fn link_is_portable(&mut self, path: &RelPath) -> io::Result<bool> {
        let Body::Bytes(target) = self.disk.read(path.as_str())?.body else { return Ok(false) };
        Ok(link_stays_inside(path, &target))
    }

    /// What must happen before the row can be taken for the service's present state.
    pub(super) fn await_current(&mut self, path: &RelPath, news: &News) -> Option<Standing> {
        let following = self.socket.is_trusted() || self.feed.is_fresh(self.now.instant);
        let checked =
            following && self.meta.listed && self.feed.drained > self.table.sight(path).doubted;
        if checked || news.looked || !self.config.sync_mode.pulls() {
            return None;
        }
        if !self.meta.following || !self.meta.listed || self.feed.is_failing() {
            return Some(Standing::Wanted);
        }
        self.feed.want();
        Some(Standing::Behind(Gate::Feed))
    }
}
