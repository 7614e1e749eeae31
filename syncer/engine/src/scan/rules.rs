//! Keeping the ignore rules in step with their files.

use relayfile_state::RelPath;

use super::{Scanner, Scanning, Stray};
use crate::{
    local::Entries,
    paths::Paths,
    problem::{Problem, ProblemKind},
    schedule::{agenda::Agenda, retries::Way},
};

impl Scanner {
    /// Whether the ignore file at the top is still to be fetched. One that only the disk has is not.
    pub fn awaits_rules(&self, paths: &Paths, agenda: &Agenda) -> bool {
        let inbound =
            agenda.open(Way::In).get_key_value(self.rules.file_names(&RelPath::root())[0]);
        inbound.is_some_and(|(path, _)| {
            let [remote, _, local] = paths.row(path).trees();
            paths.row(path).remote.version().is_some() && (remote.is_none() || remote != local)
        })
    }

    pub fn ignores_dir(&self, dir: &RelPath) -> bool {
        !dir.is_root() && self.rules.ignores(dir, true)
    }
}

impl Scanning<'_> {
    pub fn reload_rules_at(&mut self, path: &RelPath) {
        let names = self.scanner.rules.file_names(path);
        if let Some(rank) = names.iter().position(|name| *name == path.name()) {
            self.load_rule_file(&path.parent(), rank, true);
        }
    }

    /// They are needed before any row is planned.
    pub fn load_top_rules(&mut self) {
        let root = RelPath::root();
        for rank in 0..self.scanner.rules.file_names(&root).len() {
            self.load_rule_file(&root, rank, true);
        }
    }

    /// Brings the rules of `dir` in step with its entries. Returns the files that have a fault.
    pub(super) fn load_rules(&mut self, dir: &RelPath, entries: &Entries) -> Vec<Stray> {
        let mut faulty = Vec::new();
        for (rank, name) in self.scanner.rules.file_names(dir).iter().enumerate() {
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
        let (changed, fault) = self.scanner.rules.reload(self.disk, dir, rank, present);
        if changed {
            let unsent = self.agenda.open(Way::Out).range(dir.below()).map(|(path, _)| path);
            let parked = self.agenda.parked().range(dir.below()).map(|(path, _)| path);
            self.agenda.push_all(unsent.chain(parked).cloned().collect::<Vec<_>>());
        }
        if changed && self.scanner.has_scanned() {
            self.scanner.request(dir.clone(), self.clock);
        }
        fault
    }
}
