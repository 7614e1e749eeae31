//! The files that upstream leaves behind, and the ones that its launchers look for.

use std::fs;

use relayfile_fixtures::Profile;
use relayfile_state::Hash;
use serde_json::{Map, Value, json};

use super::text;
use crate::scene::{Scene, files_below};

#[test]
fn upstreams_mirror_is_adopted_with_nothing_fetched_or_sent_twice() {
    let scene = Scene::with(&[("same", "base"), ("mine", "base"), ("theirs", "base")]);
    let mut files = Map::new();
    for name in scene.remote_files() {
        scene.write(&name, "base");
        let path = scene.remote_path(&name);
        files.insert(
            path.clone(),
            json!({ "revision": scene.service.revision(&path), "hash": Hash::of("base") }),
        );
    }
    let mut state =
        json!({ "workspaceId": scene.workspace, "remoteRoot": scene.root, "localRoot": scene.dir });
    scene.write(".relay/state.json", state.to_string());
    (state["files"], state["bootstrapComplete"]) = (files.into(), true.into());
    let private = scene.outside("private.json");
    fs::write(&private, state.to_string()).unwrap();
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
