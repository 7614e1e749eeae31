//! Whether a mirror and the service have come to agree.

use std::collections::BTreeSet;

use relayfile_state::report::Report;
use relayfile_syncer::local::{Node, TEMPORARY_DIR};

use super::{Judge, Scene};
use crate::{
    paths::{RULES_FILE, is_ignored},
    setup::Given,
    verdict::Branch,
};

impl Judge {
    /// The mount is idle and has had time to look at both sides, so where they are the same it knows.
    pub fn note_agreement(&mut self, scene: Scene<'_>, at: usize) {
        let (record, files) = (&mut self.records[at], scene.mounts[at].files.borrow());
        let known = scene.service.since(0).iter().map(|change| &change.path);
        let paths: BTreeSet<_> = known.chain(record.touched.keys()).cloned().collect();
        for path in paths {
            // With no hash, only a read can show it that.
            let is_hidden =
                self.setup.is(Given::Hashless) && scene.mounts[at].refused.contains(&path);
            // Nor does it find out what became of its user's work on a path that is now excluded.
            let is_unfollowed = record.cover.excludes(&path) && record.touched.contains_key(&path);
            if files.text(&path) == scene.service.text(&path) && !is_hidden && !is_unfollowed {
                let inode = files.text(&path).and(files.inode(&path));
                record.touched.remove(&path);
                record.vacated.remove(&path);
                record.refilled.remove(&path);
                record.gap_moves.remove(&path);
                record.agreed.insert(path, (scene.service.mark(), inode));
            }
        }
    }

    /// What keeps the mount from having converged. While the service refuses some paths, those that the
    /// report names may differ.
    pub fn difference(
        &mut self,
        scene: Scene<'_>,
        at: usize,
        report: &Report,
        has_refusals: bool,
    ) -> Option<String> {
        let files = scene.mounts[at].files.borrow();
        let paths: BTreeSet<_> =
            scene.service.files().chain(files.mirrored()).map(|it| it.0).collect();
        for path in paths {
            let (local, remote) = (files.text(path), scene.service.text(path));
            let is_named =
                || report.skipped_paths.iter().any(|it| self.setup.local(&it.path) == path);
            match local {
                _ if scene.mounts[at].leaves_out(path) => {}
                _ if local == remote || (has_refusals && is_named()) => {}
                Some(text) if text.is_link() && !self.setup.is(Given::Symlinks) && is_named() => {}
                Some(_)
                    if remote.is_none() && is_ignored(path, files.text(RULES_FILE).is_some()) =>
                {
                    self.reached.insert(Branch::KeptIgnored);
                }
                None if files.node(path) != Node::Absent
                    && is_named()
                    && !self.awaits_delete(scene, at, path) =>
                {
                    self.reached.insert(Branch::Obstructed);
                }
                _ => return Some(format!("{path} is {local:?}, and {remote:?} on the service")),
            }
        }
        if let Some((path, _)) = files.within(TEMPORARY_DIR).next() {
            return Some(format!("{path} is left over"));
        }
        (!has_refusals && !Self::is_idle(report)).then(|| {
            let Report { status, pending_downloads, pending_writeback, last_error, .. } = report;
            format!("it is {status:?}: {pending_downloads} to fetch, {pending_writeback} to send, {last_error:?}")
        })
    }

    pub fn is_idle(report: &Report) -> bool {
        report.is_ready()
            && report.pending_writeback + report.pending_downloads == 0
            && report.last_error.is_none()
            && !report.states.syncing
    }
}
