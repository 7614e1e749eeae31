//! Whether a local change may be sent now.
//!
//! Its precondition must be current, and an earlier write whose reply was lost is accounted for first.

use std::{io, time::Duration};

use relayfile_state::{
    RelPath,
    row::{Content, Intent, Kind, Sending},
};

use super::{
    Effect, Engine,
    agenda::{Gate, Problem, ProblemKind, Standing, Way},
    consider::{Case, News},
    names::link_stays_inside,
};
use crate::{
    local::Node,
    merge::leading_lines,
    plan::same_bytes,
    receipts,
    remote::{Body, Stored},
};

/// How long a plain file waits to learn whether its mode can travel with it.
const FEATURES_PATIENCE: Duration = Duration::from_secs(1);

/// No request is on its way for longer than this.
const LATEST_LANDING: Duration = Duration::from_secs(300);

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
        let patience = self.readiness.started.instant + FEATURES_PATIENCE;
        let plain = case.row.local.content().is_none_or(|local| local.kind == Kind::File);
        if self.features.is_none() && !(plain && self.now.instant >= patience) {
            if plain {
                self.agenda.wake_at(path, patience);
            }
            return Ok(Standing::Behind(Gate::Features));
        }
        if let Some(problem) = self.objection(path, case)? {
            return Ok(Standing::Parked(problem));
        }
        if self.gaps.is_destination(path) && case.local.is_none() {
            return Ok(Standing::Behind(Gate::Other));
        }
        if let Some(until) = self.delete_brake().filter(|_| case.local.is_none()) {
            return Ok(Standing::Until(until));
        }
        if case.base.is_none() && !self.table.sight(path).witnessed && self.awaits_rules() {
            return Ok(Standing::Behind(Gate::Rules));
        }
        let waiting = self
            .scans
            .resting_until(path)
            .map(Standing::Until)
            .or_else(|| self.backing_off(path, Way::Out));
        // A revision is a safe precondition only while the service is known not to have started over.
        let unchecked = || case.remote.and_then(|_| self.await_current(path, news));
        Ok(waiting.or_else(unchecked).unwrap_or(Standing::Sendable))
    }

    /// Why the change cannot, or may not, be sent.
    fn objection(&mut self, path: &RelPath, case: &Case) -> io::Result<Option<Problem>> {
        use ProblemKind::*;
        let remote_path = self.names.remote(path);
        let is_link = matches!(case.node, Node::Symlink(_));
        let lazy = self.config.lazy_skip_untracked_push
            && case.base.is_none()
            && super::is_lazy(&self.config, path);
        let (kind, reason) = match case.node {
            _ if !self.config.sync_mode.pushes() => (StaysLocal, "the mount is pull-only".into()),
            _ if lazy && !receipts::is_draft(&remote_path) => {
                (StaysLocal, "new files in a lazy repository stay local".into())
            }
            _ if is_link && !self.modes_travel() => {
                (StaysLocal, "the service cannot hold a symlink".into())
            }
            _ if is_link && !self.link_is_portable(path)? => {
                (StaysLocal, "the symlink leads outside the mirror".into())
            }
            _ if !self.grants.may_write(&remote_path) => {
                (WriteDenied, "the token has no write scope for this path".into())
            }
            Node::File(stamp) if stamp.size > self.config.max_upload_bytes => {
                (Unsendable, self.too_large(stamp.size))
            }
            _ if case.local.is_some() && remote_path.ends_with(char::is_whitespace) => (
                Unsendable,
                "the name ends in white space, which the service would trim; rename it".into(),
            ),
            _ => return Ok(None),
        };
        Ok(Some(Problem::new(kind, reason)))
    }

    pub(super) fn too_large(&self, size: u64) -> String {
        let limit = self.config.max_upload_bytes;
        format!(
            "its {size} bytes are over the limit of {limit}; ignore it, or raise RELAYFILE_MAX_WRITEBACK_BYTES"
        )
    }

    fn link_is_portable(&mut self, path: &RelPath) -> io::Result<bool> {
        Ok(
            matches!(self.disk.read(path.as_str())?.body, Body::Bytes(target) if link_stays_inside(path, &target)),
        )
    }

    /// What must happen before the row can be taken for the service's present state.
    fn await_current(&mut self, path: &RelPath, news: &News) -> Option<Standing> {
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

    /// Works out what became of a write whose reply never came.
    pub(super) fn settle_doubt(
        &mut self,
        path: &RelPath,
        case: &Case,
        news: &News,
    ) -> Option<Standing> {
        let sending = case.row.sending()?;
        let waiting = if case.local == case.base { None } else { self.backing_off(path, Way::Out) };
        let revision = case.row.remote.version().map(|version| &version.revision);
        let moved_on = revision != sending.revision.as_ref();
        // Upstream's state names the revision that an unsent edit began from, but not its hash.
        if !moved_on && case.base.is_none() && case.remote.is_some() {
            self.table.update(path, |row, _| row.base = case.remote);
            return Some(Standing::Again);
        }
        // A file that is gone shows a delete, unless a later write may have come and gone instead.
        let shows = |sent: &Option<Content>| {
            moved_on && same_bytes(*sent, case.remote) && sent.or(sending.content) == *sent
        };
        let shown = sending.candidates().find(shows);
        if shown.is_none()
            && let Some(standing) = waiting.or_else(|| self.await_current(path, news))
        {
            return Some(standing);
        }
        // A peer may have appended to it already.
        let extended = |sent: &Content| {
            news.bytes_for(&case.row)
                .is_some_and(|remote| leading_lines(remote, sent.hash).is_some())
        };
        let announced = self.trails.get(path).and_then(|trail| trail.landed);
        let announced = announced
            .or_else(|| sending.candidates().flatten().filter(|_| moved_on).find(extended))
            .filter(|_| moved_on);
        // A file that has changed since a delete in doubt may be a new one, and must not be deleted too.
        let deleted = moved_on && sending.candidates().any(|sent| sent.is_none());
        let Some(landed) = shown.or(announced.map(Some)).or(deleted.then_some(None)) else {
            if case.local != case.base || case.remote != case.base {
                return None;
            }
            // Though no longer wanted, it may still land while its precondition holds.
            let age = self.now.wall.duration_since(sending.sent_at).unsigned_abs();
            if !moved_on && age < LATEST_LANDING {
                self.agenda.wake_at(path, self.after(LATEST_LANDING - age));
                return None;
            }
            self.table.update(path, |row, _| row.intent = None);
            return Some(Standing::Again);
        };
        self.set_base(path, landed);
        self.agenda.forgive(path, Way::Out);
        // That later write keeps its key, in case it did.
        if landed.is_none() && sending.content.is_some() {
            let later = Sending { earlier: Vec::new(), ..sending.clone() };
            self.table.update(path, |row, _| row.intent = Some(Box::new(Intent::Send(later))));
        }
        if let Some(content) = landed {
            let stored = Stored { revision: revision.cloned(), ..Stored::default() };
            self.effects.push(Effect::Delivered {
                remote_path: self.names.remote(path),
                hash: content.hash,
                key: sending.key.clone(),
                stored,
            });
        }
        Some(Standing::Again)
    }
}
