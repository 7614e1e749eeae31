//! Mirrors with the stored names on disk, as the first release made them.
//!
//! That release mirrored `contents` like any other root. So each test mirrors a copy of the clone from
//! an ordinary root, and then gives the directory and its index the clone's.

use relayfile_state::Hash;
use serde_json::{Value, json};

use super::*;
use crate::scene::files_below;

const ORDINARY_ROOT: &str = "/ordinary";

impl Cloned {
    fn mirrored_by_the_first_release(&self) {
        let mut old = self.mirror.clone();
        old.root = ORDINARY_ROOT.into();
        for name in self.remote_files() {
            old.put(&name, self.remote(&name).unwrap());
        }
        old.sync();
        let mut identity = self.identity();
        let parts = [&self.workspace, &self.root, self.dir.to_str().unwrap()].map(str::as_bytes);
        let folder = self.state_dir.join(Hash::of_parts(&parts).short());
        fs::rename(identity["stateFolder"].as_str().unwrap(), &folder).unwrap();
        (identity["remoteRoot"], identity["stateFolder"]) = (json!(self.root), json!(folder));
        self.write(".relay/identity.json", identity.to_string());
        assert_eq!(identity["version"], 1);
    }

    fn identity(&self) -> Value {
        serde_json::from_str(&self.read(".relay/identity.json").unwrap()).unwrap()
    }

    /// Where that release has a file.
    fn old_name(&self, name: &str, sha: &str) -> String {
        self.repository.stored(name, sha)[self.root.len() + 1..].into()
    }

    /// Has two copies of `README.md` and of `src/app.ts`.
    fn with_two_heads() -> Self {
        let clone = Self::new();
        clone.repository.import(NEXT, SECOND);
        clone.repository.publish(NEXT);
        clone.mirrored_by_the_first_release();
        clone
    }
}

const SECOND: [(&str, &str); 2] = [("README.md", "1\n2\n3\n4\nfive\n"), ("src/app.ts", "second")];

#[test]
fn real_names_come_where_one_file_system_cannot_be_flushed() {
    let Cloned { scene, repository } = Cloned::with_two_heads();
    let clone = Cloned { scene: scene.without("syncfs"), repository };
    clone.sync();
    clone.assert_follows(&tree(&SECOND, &[]));
}

#[test]
fn an_untouched_mirror_gets_real_names_with_nothing_fetched_or_sent() {
    let clone = Cloned::with_two_heads();
    clone.service.clear_journal();
    clone.sync();
    clone.assert_follows(&tree(&SECOND, &[]));
    assert!(clone.service.sent_paths().iter().all(|path| !path.starts_with(&clone.root)));
    assert!(!clone.has("app/%5Bid%5D") && !clone.has(".relay/migration"));
    // The first release refuses any identity above 1.
    assert_eq!(clone.identity()["version"], 2);
}

#[test]
fn unsent_work_goes_to_the_live_names() {
    let clone = Cloned::with_two_heads();
    clone.write(&clone.old_name("README.md", HEAD), "one\n2\n3\n4\n5\n");
    clone.write(&clone.old_name(ODD_NAME, HEAD), "edited");
    clone.write("app/%5Bid%5D/new@2x.json", "created");
    for (name, sha) in [("empty", HEAD), ("src/app.ts", HEAD)] {
        fs::remove_file(clone.path(&clone.old_name(name, sha))).unwrap();
    }
    clone.sync();
    let edits = [
        ("README.md", "one\n2\n3\n4\nfive\n"),
        (ODD_NAME, "edited"),
        ("app/[id]/new@2x.json", "created"),
        SECOND[1],
    ];
    let (expected, fresh) = (tree(&edits, &["empty"]), clone.peer("fresh"));
    fresh.sync();
    assert_eq!([tree_of(&clone), tree_of(&fresh)], [expected.clone(), expected]);
    assert_eq!((clone.written().len(), clone.conflict_copies().len()), (4, 0));
}

#[test]
fn work_that_competes_for_one_name_is_all_kept() {
    let clone = Cloned::with_two_heads();
    clone.write(&clone.old_name("src/app.ts", HEAD), "edit of the old copy");
    clone.write(&clone.old_name("src/app.ts", NEXT), "edit of the live copy");
    clone.write("README.md", "a new file");
    clone.sync();
    assert!(clone.keeps("edit of the old copy") && clone.keeps("a new file"));
    assert_eq!(clone.written(), [clone.repository.stored("src/app.ts", NEXT)]);
    assert_eq!(clone.at("src/app.ts", NEXT).unwrap(), "edit of the live copy");
    assert_eq!(clone.state()["pendingConflicts"], 2);
}

#[test]
fn stored_names_are_not_sent_even_where_the_index_or_the_identity_is_lost() {
    for loses_index in [true, false] {
        let clone = Cloned::with_two_heads();
        clone.write(&clone.old_name(ODD_NAME, HEAD), "edited");
        let lost = if loses_index { clone.state_dir.clone() } else { clone.path(".relay") };
        fs::remove_dir_all(lost).unwrap();
        clone.sync();
        assert_eq!((tree_of(&clone), clone.written()), (tree(&SECOND, &[]), vec![]));
        assert!(clone.keeps("edited"));
    }
}

#[test]
fn a_plan_of_format_1_is_finished_from_either_half() {
    for set_aside in [false, true] {
        let clone = Cloned::empty(Profile::Hosted);
        clone.repository.import(HEAD, [("a", "base"), ("b", "base")]);
        clone.repository.publish(HEAD);
        clone.mirrored_by_the_first_release();
        let [a, b] = ["a", "b"].map(|name| clone.old_name(name, HEAD));
        clone.write(&b, "edited");
        let step = |from: &str, to: &str| json!({ "from": from, "to": to, "onDisk": true, "takesPath": true, "spareIf": Hash::of("base") });
        let moves = [step(&a, "a"), step(&b, "b")];
        let plan = json!({ "indexId": 7, "suspicion": null, "aliases": {}, "moves": moves, "setAside": set_aside });
        clone.write(".relay/migration/plan-v1.json", plan.to_string());
        let mut identity = clone.identity();
        (identity["version"], identity["indexId"]) = (2.into(), 7.into());
        clone.write(".relay/identity.json", identity.to_string());
        let done = match set_aside {
            false => format!("mv {a} .relay/migration/0"),
            true => format!("mv {a} a; mv {b} .relay/migration/1"),
        };
        clone.shell(&done);
        clone.sync();
        assert_eq!(clone.files(), ["a", "b"]);
        assert_eq!(clone.written(), [clone.repository.stored("b", HEAD)]);
        assert_eq!(files_below(&clone.path(".relay/migration")), [""; 0]);
    }
}
