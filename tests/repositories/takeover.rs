//! Taking a clone over from upstream's binary, which has real names on disk and stored ones in its state.

use std::{os::unix::fs::PermissionsExt, path::PathBuf};

use relayfile_state::Hash;
use serde_json::{Map, json};

use super::*;

impl Cloned {
    /// Leaves the mirror as upstream would after following every import. Returns its private state.
    fn synced_by_upstream(&self, on_disk: &Tree, sync_mode: &str) -> PathBuf {
        on_disk.iter().for_each(|(name, text)| self.write(name, text));
        let mut files = Map::new();
        for path in self.service.paths().into_iter().filter(|path| path.starts_with(&self.root)) {
            let (revision, bytes) =
                (self.service.revision(&path), self.service.get(&path).unwrap());
            files.insert(path, json!({ "revision": revision, "hash": Hash::of(bytes) }));
        }
        let mut state = json!({
            "workspaceId": self.workspace, "remoteRoot": self.root, "syncMode": sync_mode,
            "lastSuccessfulReconcileAt": "2026-01-01T00:00:00Z",
        });
        self.write(".relay/state.json", state.to_string());
        (state["files"], state["githubWorkingTreeHeadSha"]) = (files.into(), HEAD.into());
        let private = self.outside("private.json");
        fs::write(&private, state.to_string()).unwrap();
        private
    }

    fn take_over(&self, private: &std::path::Path, mode: &str) {
        self.spawn(&[mode, "--state-file", private.to_str().unwrap()]).wait().exits(0);
    }
}

#[test]
fn a_takeover_after_a_moved_head_sends_the_edits_and_nothing_else() {
    let clone = Cloned::new();
    let second = [("README.md", "second"), ("src/app.ts", "second")];
    clone.repository.import(NEXT, second);
    clone.repository.publish(NEXT);
    let private =
        clone.synced_by_upstream(&tree(&[second[0], (ODD_NAME, "edited")], &[]), "mirror");
    clone.append("README.md", ", edited");
    let false_conflict =
        format!(".relay/conflicts{}.0.local", clone.repository.stored("README.md", NEXT));
    clone.write(&false_conflict, FILES[0].1);
    clone.take_over(&private, "--once");
    let edits = [("README.md", "second, edited"), (ODD_NAME, "edited"), second[1]];
    assert_eq!((tree_of(&clone), clone.conflict_copies()), (tree(&edits, &[]), vec![]));
    let sent = [("README.md", NEXT), (ODD_NAME, HEAD)];
    assert_eq!(clone.written(), sent.map(|(name, sha)| clone.repository.stored(name, sha)));
}

#[test]
fn a_takeover_without_upstreams_state_sends_nothing_twice_and_keeps_an_edit() {
    let clone = Cloned::new();
    clone.synced_by_upstream(&tree(&[("README.md", "the agent's edit")], &[]), "mirror");
    clone.sync();
    assert_eq!((tree_of(&clone), clone.written()), (tree(&[], &[]), vec![]));
    assert_eq!(clone.conflict_copies(), [b"the agent's edit"]);
}

#[test]
fn upstreams_conflict_copy_is_settled_at_the_real_name() {
    let clone = Cloned::new();
    let private = clone.synced_by_upstream(&tree(&[], &[]), "mirror");
    let stored = clone.repository.stored(ODD_NAME, HEAD);
    clone.write(&format!(".relay/conflicts{stored}.rev_1.local"), "mine");
    clone.take_over(&private, "--once");
    clone.run(&["resolve", "--keep", "local", clone.path(ODD_NAME).to_str().unwrap()]).exits(0);
    assert_eq!((clone.written(), clone.at(ODD_NAME, HEAD).unwrap()), (vec![stored], "mine".into()));
}

#[test]
fn a_flush_leaves_upstreams_mirror_ready_but_a_sync_makes_sure_for_itself() {
    let clone = Cloned::new();
    let private = clone.synced_by_upstream(&tree(&[], &[]), "mirror");
    clone.repository.import(HEAD, [("missed", "by upstream")]);
    let (gate, root) = (relayfile_fixtures::Gate::default(), clone.root.clone());
    let is_content = move |it: &_| crate::scene::fetches(it) && it.path().starts_with(&root);
    clone.service.fail_when(is_content, relayfile_fixtures::Fault::Hang(gate.clone()));
    for _ in 0..2 {
        clone.take_over(&private, "--flush-outbox-once");
        assert!(clone.is_ready());
    }
    let once = clone.spawn(&["--once"]);
    wait_until("the guard fails", || !clone.is_ready());
    gate.open();
    once.wait().exits(0);
    clone.assert_follows(&tree(&[("missed", "by upstream")], &[]));
}

#[test]
fn a_takeover_from_pull_only_makes_the_files_writable() {
    let clone = Cloned::new();
    let private = clone.synced_by_upstream(&tree(&[], &[]), "pull-only");
    clone.shell("chmod 444 README.md");
    clone.take_over(&private, "--once");
    assert_eq!(clone.path("README.md").metadata().unwrap().permissions().mode() & 0o777, 0o644);
}
