//! Records that `relayfile writeback` left in the outbox.

use std::{fs::File, time::SystemTime};

use relayfile_fixtures::{Fault, Profile, Route};
use relayfile_state::Hash;
use serde_json::json;

use super::workspace;
use crate::scene::{Scene, files_below};

fn synced() -> Scene {
    let scene = workspace(Profile::Go, &[("a.json", "old")]);
    scene.sync();
    scene
}

/// Returns where the record is. Its action serves as its id.
fn leave(scene: &Scene, action: &str, name: &str, content: &str) -> String {
    let record = json!({
        "workspaceId": scene.workspace, "remotePath": scene.remote_path(name), "action": action,
        "content": content, "hash": Hash::of(content), "status": "pending",
    });
    let place = format!(".relay/outbox/pending/{action}.json");
    scene.write(&place, record.to_string());
    place
}

#[test]
fn a_record_is_sent_once_by_a_single_run_and_by_a_daemon() {
    let scene = synced();
    leave(&scene, "push", "draft.json", "{}");
    scene.sync();
    assert_eq!(scene.read("draft.json").unwrap(), "{}");
    let _daemon = scene.daemon(&[]);
    scene.service.set_op_status("succeeded");
    scene.run(&["flush", "--delivered"]).exits(0);
    leave(&scene, "update", "a.json", "new");
    scene.wait_local("a.json", "new");
    scene.run(&["flush", "--delivered"]).exits(0);
    leave(&scene, "delete", "a.json", "");
    scene.run(&["flush"]).exits(0);
    assert_eq!(
        (scene.remote_files(), scene.service.writes().len()),
        (vec!["draft.json".into()], 3)
    );
}

#[test]
fn a_record_of_a_file_that_is_stored_anyway_makes_no_second_write() {
    let scene = synced();
    scene.write("draft.json", "{}");
    let record = leave(&scene, "push", "draft.json", "{}");
    // The provider takes the draft away before anybody looks.
    let service = scene.service.handle();
    scene.service.intercept(move |request| {
        if request.route == Route::Read && service.get("/draft.json").is_some() {
            service.delete("/draft.json");
        }
        None
    });
    scene.run(&["flush"]).exits(0);
    assert_eq!((scene.service.writes().len(), scene.has(&record)), (1, false));
}

#[test]
fn a_record_never_rolls_back_a_later_save() {
    let scene = synced();
    let record = leave(&scene, "update", "a.json", "earlier");
    File::open(scene.path(&record)).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    scene.write("a.json", "later");
    scene.sync().says("is not sent");
    assert_eq!(scene.remote("a.json").unwrap(), "later");
    assert!(scene.read(".relay/outbox/failed/update.json").unwrap().contains("earlier"));
}

#[test]
fn a_record_that_is_refused_stays_and_fails_the_flush() {
    let scene = synced();
    leave(&scene, "push", "draft.json", "{}");
    scene.service.fail(Route::Bulk, Fault::refuse(403, "not yours"));
    scene.run(&["flush"]).exits(77).says("pending/push.json");
    assert_eq!(files_below(&scene.path(".relay/outbox/pending")), ["push.json"]);
}
