//! Refusals after which the disk follows the service.

use relayfile_fixtures::{Fault, Profile, Route};
use serde_json::{Value, json};

use super::workspace;
use crate::scene::{Scene, fetches, files_below, numbered, wait_until};

const ALLOW: &[&str] = &["allow:agent:agent"];
const DENY: &[&str] = &["deny:agent:agent"];

/// Has the service refuse, with `code`, each batch in which a file's content starts with "bad".
fn enforce_schema(scene: &Scene, code: &'static str, mut meanwhile: impl FnMut() + Send + 'static) {
    scene.service.intercept(move |request| {
        let body: Value = serde_json::from_slice(&request.body).ok()?;
        let files = body["files"].as_array()?;
        files.iter().find(|file| file["content"].as_str().unwrap().starts_with("bad"))?;
        meanwhile();
        let refusal =
            |file: &Value| json!({ "path": file["path"], "code": code, "message": "no title" });
        let errors: Vec<_> = files.iter().map(refusal).collect();
        Some(Fault::raw(202, json!({ "written": 0, "errors": errors }).to_string()))
    });
}

#[test]
fn bytes_that_break_a_schema_are_set_aside_until_the_path_is_stored() {
    for code in ["schema_validation_failed", "validation_error"] {
        let scene = workspace(Profile::Go, &[("linear/a.json", "good")]);
        scene.sync();
        enforce_schema(&scene, code, || ());
        scene.write("linear/a.json", "bad edit");
        scene.write("linear/draft.json", "bad draft");
        scene.sync().says("no title");
        scene.assert_mirrored();
        assert_eq!(scene.conflict_copies(), [&b"bad edit"[..], b"bad draft"]);
        assert_eq!(scene.state()["status"], "ready");
        scene.run(&["flush"]).exits(1).says(".relay/conflicts/linear/draft.json.invalid.");

        scene.shell("echo mended | tee linear/a.json linear/draft.json");
        scene.run(&["flush"]).exits(0);
        assert_eq!(files_below(&scene.path(".relay/conflicts/resolved")).len(), 2);
    }
}

#[test]
fn a_save_that_crosses_a_schemas_refusal_is_sent() {
    let scene = workspace(Profile::Go, &[("a.json", "good")]);
    let _daemon = scene.daemon(&[]);
    let mirror = scene.mirror.clone();
    enforce_schema(&scene, "schema_validation_failed", move || mirror.write("a.json", "mended"));
    scene.write("a.json", "bad");
    scene.wait_remote("a.json", "mended");
    scene.run(&["flush"]).exits(0);
}

#[test]
fn a_record_stays_on_the_service_when_a_schema_refuses_its_new_name() {
    let scene = workspace(Profile::Go, &[("a.json", "bad here"), ("other", "")]);
    scene.sync();
    enforce_schema(&scene, "schema_validation_failed", || ());
    scene.shell("mv a.json b.json");
    scene.once(&[]).exits(1).says("b.json");
    assert_eq!(scene.remote_files(), ["a.json", "other"]);
    assert!(scene.has("b.json"));
}

#[test]
fn a_file_that_may_no_longer_be_read_leaves_the_disk_until_it_may() {
    let scene = Scene::with(&[("hr/pay", "secret"), ("hr/notes", "theirs"), ("open", "1")]);
    scene.sync();
    scene.write("hr/notes", "mine");
    scene.service.restrict("/repo/hr", DENY);
    scene.once(&[]).exits(77);
    assert_eq!(scene.files(), ["hr/notes", "open"]);
    scene.once(&[]).exits(77);
    assert_eq!(scene.service.writes(), []);

    scene.service.restrict("/repo/hr", ALLOW);
    scene.sync();
    scene.assert_mirrored();
    assert_eq!(scene.remote("hr/notes").unwrap(), "mine");
}

#[test]
fn an_event_does_not_bring_back_a_file_that_may_not_be_read() {
    let scene = Scene::with(&[("hr/pay", "secret"), ("open", "1")]);
    let _daemon = scene.daemon(&[]);
    scene.service.restrict("/repo/hr", DENY);
    wait_until("it is removed", || !scene.has("hr/pay"));
    scene.put("hr/pay", "newer");
    scene.put("open", "2");
    scene.wait_local("open", "2");
    assert!(!scene.has("hr/pay"));
}

#[test]
fn a_denial_of_most_files_is_held_across_runs_and_ends_by_itself() {
    let scene = Scene::seeded(Profile::Bare, numbered(30));
    scene.sync();
    numbered(30).for_each(|(name, _)| scene.put(&name, format!("newer {name}")));
    scene.service.fail_when(fetches, Fault::refuse(403, "access denied"));
    for _ in 0..2 {
        scene.once(&[]).exits(1);
        assert_eq!(
            (scene.files().len(), &scene.state()["heldDeletes"]["remote"]),
            (30, &json!(30))
        );
    }
    scene.service.clear_faults();
    scene.sync();
    scene.assert_mirrored();
}

#[test]
fn a_file_that_may_not_be_deleted_is_restored() {
    let mut scene = Scene::with(&[("a", "kept"), ("b", "")]);
    scene.sync();
    scene.service.fail(Route::Delete, Fault::refuse(403, "access denied"));
    let read_only = scene.service.scoped_token(&["fs:read"]);
    for token in [scene.token.clone(), read_only] {
        scene.mirror.token = token;
        scene.shell("rm -f a");
        scene.sync().says("a may not be deleted");
        assert_eq!(scene.read("a").unwrap(), "kept");
    }
    assert_eq!(scene.service.count(Route::Delete), 1);
}

#[test]
fn an_alias_that_vanished_without_an_event_holds_nothing_up() {
    let scene = workspace(Profile::Go, &[("linear/a.json", "{}")]);
    scene.sync();
    scene.put("linear/by-state/open/a.json", "{}");
    scene.service.delete_silently("/linear/by-state/open/a.json");
    scene.sync();
    assert_eq!((scene.files(), scene.skipped()), (vec!["linear/a.json".into()], vec![]));
}
