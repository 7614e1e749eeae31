//! The files that upstream leaves behind, and the ones that its launchers look for.

use std::{fs, path::PathBuf};

use relayfile_fixtures::Profile;
use relayfile_state::Hash;
use serde_json::{Map, Value, json};

use super::text;
use crate::scene::{Scene, files_below};

/// Leaves the mirror as upstream would after a sync. Returns its private state.
fn synced_by_upstream(scene: &Scene) -> PathBuf {
    let mut files = Map::new();
    for name in scene.remote_files() {
        let bytes = scene.remote(&name).unwrap();
        scene.write(&name, &bytes);
        let path = scene.remote_path(&name);
        files.insert(
            path.clone(),
            json!({ "revision": scene.service.revision(&path), "hash": Hash::of(bytes) }),
        );
    }
    let mut state =
        json!({ "workspaceId": scene.workspace, "remoteRoot": scene.root, "localRoot": scene.dir });
    scene.write(".relay/state.json", state.to_string());
    (state["files"], state["bootstrapComplete"]) = (files.into(), true.into());
    let private = scene.outside("private.json");
    fs::write(&private, state.to_string()).unwrap();
    private
}

#[test]
fn a_takeover_that_finds_most_files_missing_sends_nothing_until_it_is_resolved() {
    for (answer, left) in [
        ("--confirm-deletes", &["kept", "new/a", "new/b"][..]),
        ("--restore-deletes", &["kept", "new/a", "new/b", "old/a", "old/b"]),
    ] {
        let scene = Scene::with(&[("old/a", "1"), ("old/b", "2"), ("kept", "3")]);
        let private = synced_by_upstream(&scene);
        scene.shell("mv old new; printf edited > kept");
        for _ in 0..2 {
            scene.once(&["--state-file", text(&private)]).exits(1).says("resolve");
            assert_eq!((scene.service.writes(), scene.is_ready()), (vec![], false));
        }
        scene.run(&["resolve", answer]).exits(0);
        scene.sync();
        scene.assert_mirrored();
        assert_eq!(scene.files(), left);
        assert_eq!(scene.remote("kept").unwrap(), "edited");
    }
}

#[test]
fn upstreams_mirror_is_adopted_with_nothing_fetched_or_sent_twice() {
    let scene = Scene::with(&[("same", "base"), ("mine", "base"), ("theirs", "base")]);
    let private = synced_by_upstream(&scene);
    scene.write("mine", "my edit");
    scene.put("theirs", "their edit");

    scene.once(&["--state-file", text(&private)]).exits(0);
    scene.assert_mirrored();
    assert_eq!(
        [scene.remote("mine").unwrap(), scene.read("theirs").unwrap()],
        ["my edit", "their edit"]
    );
    assert_eq!((scene.service.writes().len(), scene.conflict_copies().len()), (1, 0));
    assert!(!scene.service.sent_paths().contains(&scene.remote_path("same")));
}

#[test]
fn a_draft_has_its_receipt_when_the_teardown_returns() {
    let scene = Scene::on(Profile::Hosted);
    scene.sync();
    scene.write("replies/draft.json", "{}");
    scene.spawn(&["--push-local-once"]).wait().exits(0);
    let outbox = scene.path(".relay/outbox");
    let read = |name: &String| {
        serde_json::from_slice::<Value>(&fs::read(outbox.join(name)).unwrap()).unwrap()
    };
    let records: Vec<_> = files_below(&outbox).iter().map(read).collect();
    assert!(records.iter().any(|record| record["dispatchReceipts"] == true), "{records:?}");
    let is_receipt = |record: &Value| {
        record["remotePath"] == "/repo/replies/draft.json" && record["opId"].is_string()
    };
    assert!(records.iter().any(is_receipt), "{records:?}");
}
