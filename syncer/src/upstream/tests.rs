use std::time::SystemTime;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;

/// The folder that upstream derives from `ws_demo`, `/`, `/workspace` and `daemon`.
const PRIVATE: &str = "state/1077050ad1b4e08dfba66e3466bb340c/state.json";
const PUBLIC: &str = "mirror/.relay/state.json";

struct Scene {
    home: TempDir,
    config: Config,
    root: Root,
}

impl Scene {
    fn new() -> Self {
        let home = tempfile::tempdir().unwrap();
        fs::create_dir(home.path().join("mirror")).unwrap();
        let root = Root::at(home.path().join("mirror")).unwrap();
        let (everything, state_dir) = (RemoteRoot::new("/").unwrap(), home.path().join("state"));
        let mut config = Config::new("ws_demo".into(), everything, "/workspace".into(), state_dir);
        config.state_file = Some(home.path().join("initial.json"));
        let scene = Self { home, config, root };
        scene.write(PUBLIC, json!({ "workspaceId": "ws_demo", "remoteRoot": "/" }));
        scene
    }

    fn write(&self, path: &str, content: impl ToString) -> PathBuf {
        let path = self.home.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content.to_string()).unwrap();
        path
    }

    fn load(&self) -> Option<Legacy> {
        load(&self.config, &self.root).unwrap()
    }

    fn paths(&self) -> Vec<String> {
        self.load().unwrap().files.into_iter().map(|file| file.remote_path).collect()
    }
}

fn tracking(path: &str) -> Value {
    json!({ "files": { path: { "revision": "rev_1", "hash": Hash::of("") } } })
}

#[test]
fn state_is_adopted_only_if_upstream_ran_last_for_this_workspace_and_root() {
    let scene = Scene::new();
    scene.write(PRIVATE, tracking("/a"));
    for (public, adopted) in [
        (json!({ "workspaceId": "ws_demo", "remoteRoot": "/" }), true),
        (json!({ "workspaceId": "other", "remoteRoot": "/" }), false),
        (json!({ "workspaceId": "ws_demo", "remoteRoot": "/docs" }), false),
        (json!({ "workspaceId": "ws_demo", "remoteRoot": "/", "schemaVersion": 1 }), false),
        (
            json!({ "workspaceId": "ws_demo", "remoteRoot": "/", "schemaVersion": 1, "circuit": {} }),
            true,
        ),
        (json!({}), false),
        (json!("damaged"), false),
    ] {
        scene.write(PUBLIC, &public);
        assert_eq!(scene.load().map(|legacy| legacy.files.len()), adopted.then_some(1), "{public}");
    }
}

#[test]
fn the_newest_usable_private_state_wins() {
    let scene = Scene::new();
    File::open(scene.write(PRIVATE, tracking("/older")))
        .unwrap()
        .set_modified(SystemTime::UNIX_EPOCH)
        .unwrap();
    scene.write("initial.json", tracking("/newer"));
    assert_eq!(scene.paths(), ["/newer"]);
    for unusable in [
        r#"{"files":{"#,
        r#"{"schemaVersion":1,"files":{}}"#,
        r#"{"workspaceId":"other","files":{}}"#,
    ] {
        scene.write("initial.json", unusable);
        assert_eq!(scene.paths(), ["/older"], "{unusable}");
    }
}

#[test]
fn only_what_both_sides_had_becomes_a_base() {
    let (scene, hash) = (Scene::new(), Hash::of("x"));
    let files = json!({
        "/clean": { "revision": "rev_1", "hash": hash, "type": "symlink" },
        "/denied": { "revision": "rev_2", "hash": hash, "denied": true },
        "/edited": { "revision": "rev_3", "hash": hash, "dirty": true },
        "/no-hash": { "revision": "rev_4" },
        "/no-revision": { "hash": hash },
        "/refused": { "hash": hash, "writeDenied": true },
    });
    scene.write(PRIVATE, json!({ "files": files }));
    let files = scene.load().unwrap().files;
    let summary: Vec<_> =
        files.iter().map(|file| (file.remote_path.as_str(), file.dirty, file.symlink)).collect();
    assert_eq!(
        summary,
        [("/clean", false, true), ("/edited", true, false), ("/refused", true, false)]
    );
}

#[test]
fn a_name_past_220_bytes_is_found_under_its_short_form() {
    let (scene, fits, long) = (Scene::new(), "d".repeat(220), format!("{}.json", "é".repeat(108)));
    scene.write(PRIVATE, tracking(&format!("/{fits}/{long}")));
    let expected = format!("{fits}/{}~rf-{}.json", "é".repeat(89), Hash::of(&long).short());
    assert_eq!(scene.load().unwrap().files[0].local_path, Some(expected));
    scene.write(PRIVATE, tracking(&format!("/{fits}")));
    assert_eq!(scene.load().unwrap().files[0].local_path, None);
}

#[test]
fn retiring_removes_only_the_unsent_records_that_were_adopted() {
    let scene = Scene::new();
    let record = |id: &str, second: u8, content: &str, more: Value| {
        let mut record = json!({
            "commandId": id, "workspaceId": "ws_demo", "remotePath": "/a", "content": content, "hash": Hash::of("hi"),
            "firstSeenAt": format!("2026-01-01T00:00:0{second}.5Z"), "expectedRevision": "0",
        });
        record.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        scene.write(&format!("mirror/.relay/outbox/pending/{id}.json"), record)
    };
    let records = [
        record("unsent", 2, "aGk=", json!({ "encoding": "base64", "expectedRevision": "rev_5" })),
        record("stored", 1, "hi", json!({ "opId": "op_5", "revision": "rev_5" })),
        record("damaged", 3, "h", json!({})),
        record("foreign", 4, "hi", json!({ "workspaceId": "other" })),
    ];
    scene.write("mirror/.relay/.mount-shadow/docs/a.md.rev_2.shadow", "base");
    let base = || shadow(&scene.root, "/docs/a.md", "rev_2", 100);

    let legacy = scene.load().unwrap();
    let summary = legacy
        .pending
        .iter()
        .map(|it| (&*it.command_id, it.expected_revision.as_deref(), it.stored.as_deref()));
    assert_eq!(
        summary.collect::<Vec<_>>(),
        [("stored", None, Some("rev_5")), ("unsent", Some("rev_5"), None)]
    );
    assert_eq!((&legacy.pending[1].bytes[..], base()), (&b"hi"[..], Some(b"base".into())));

    retire(&scene.root, &legacy).unwrap();
    assert_eq!((records.map(|path| path.exists()), base()), ([false, true, true, true], None));
}
