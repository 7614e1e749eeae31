//! Keeping the ignore rules in step with their files.

use relayfile_state::RelPath;

use super::Stray;
use crate::{
    engine::{
        Engine,
        agenda::{Problem, ProblemKind},
    },
    local::Entries,
};

impl Engine {
    /// Whether the ignore file at the top is still to be fetched. One that only the disk has is not.
    pub(in crate::engine) fn awaits_rules(&self) -> bool {
        let inbound = self.agenda.inbound.get_key_value(self.rules.file_names(&RelPath::root())[0]);
        inbound.is_some_and(|(path, _)| self.table.row(path).remote.version().is_some())
    }

    pub(in crate::engine) fn reload_rules_at(&mut self, path: &RelPath) {
        let dir = path.split().0;
        if let Some(rank) = self.rules.file_names(path).iter().position(|name| *name == path.name())
            && let Ok(dir) = RelPath::new(dir)
        {
            self.load_rule_file(&dir, rank, true);
        }
    }

    pub(in crate::engine) fn ignores_dir(&self, dir: &RelPath) -> bool {
        !dir.is_root() && self.rules.ignores(dir, true)
    }

    /// They are needed before any row is planned.
    pub(in crate::engine) fn load_top_rules(&mut self) {
        let root = RelPath::root();
        for rank in 0..self.rules.file_names(&root).len() {
            self.load_rule_file(&root, rank, true);
        }
    }

    /// Brings the rules of `dir` in step with its entries. Returns the files that have a fault.
    pub(super) fn load_rules(&mut self, dir: &RelPath, entries: &Entries) -> Vec<Stray> {
        let mut faulty = Vec::new();
        for (rank, name) in self.rules.file_names(dir).iter().enumerate() {
            let first_step = name.split_once('/').map_or(*name, |(first, _)| first);
            let present = entries.iter().any(|(entry, _)| entry == first_step);
            if let Some(fault) = self.load_rule_file(dir, rank, present) {
                let reason = format!("not all of its rules apply: {fault}");
                faulty.push(Stray {
                    path: dir.as_path().join(name).to_string_lossy().into_owned(),
                    problem: Problem::new(ProblemKind::StaysLocal, reason),
                });
            }
        }
        faulty
    }

    /// Returns what is wrong with the file. Changed rules have the directory scanned again.
    fn load_rule_file(&mut self, dir: &RelPath, rank: usize, present: bool) -> Option<String> {
        let (changed, fault) = self.rules.reload(self.disk.as_mut(), dir, rank, present);
        if changed && self.scans.first_done {
            self.request_scan(dir.clone());
            let unsent = self.agenda.outbound.range(dir.below()).map(|(path, _)| path);
            let parked = self.agenda.parked.range(dir.below()).map(|(path, _)| path);
            for path in unsent.chain(parked).cloned().collect::<Vec<_>>() {
                self.agenda.wake_at(&path, self.now.instant);
            }
        }
        fault
    }
}
