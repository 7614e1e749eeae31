//! A token that expires is replaced without a restart, and costs no write.

use std::fs;
use std::os::unix::fs::MetadataExt;

use relayfile_fixtures::{Fault, Gate, Profile, Route, workspace};
use serde_json::{Value, json};

use crate::scene::{Scene, wait_until};

/// Writes the credentials file and returns its path.
fn save(scene: &Scene, credentials: Value) -> String {
    let (draft, path) = (scene.outside("credentials.new"), scene.outside("credentials.json"));
    fs::write(&draft, credentials.to_string()).unwrap();
    fs::rename(draft, &path).unwrap();
    path.to_str().unwrap().into()
}

#[test]
fn a_replaced_credentials_file_heals_a_running_daemon() {
    let scene = Scene::with(&[]);
    let daemon = scene.daemon(&["--creds-file", &save(&scene, json!({ "token": scene.token }))]);
    let fresh = scene.service.rotate_tokens();
    scene.service.drop_sockets();
    scene.write("mine", "1");
    scene.put("theirs", "2");
    scene.wait_state("the refusal shows", |state| state["lastError"]["statusCode"] == 401);

    save(&scene, json!({ "accessToken": fresh }));
    scene.wait_mirrored();
    assert_eq!(scene.files(), ["mine", "theirs"]);
    let told = daemon.stop().exits(0).output() + &scene.state().to_string();
    assert!(!told.contains(&scene.token) && !told.contains(&fresh));
}

#[test]
fn a_rewritten_token_file_heals_a_running_daemon() {
    let scene = Scene::with(&[]);
    let file = scene.outside("token");
    fs::write(&file, &scene.token).unwrap();
    let _daemon = scene.daemon(&["--token-file", file.to_str().unwrap()]);
    fs::write(&file, format!("\u{feff}{}\r\n", scene.service.rotate_tokens())).unwrap();
    scene.write("mine", "1");
    scene.wait_remote("mine", "1");
}

#[test]
fn a_refresh_waits_for_the_lock_of_upstreams_cli_and_takes_its_new_token() {
    let scene = Scene::with(&[]);
    let with = |token: String| {
        let (refresh, url) = (scene.service.refresh_token(), scene.service.refresh_url());
        save(&scene, json!({ "accessToken": token, "refreshToken": refresh, "refreshUrl": url }))
    };
    let path = with(scene.token.clone());
    let lock = fs::File::create(format!("{path}.lock")).unwrap();
    lock.lock().unwrap();
    let fresh = scene.service.rotate_tokens();
    let run = scene.spawn(&["--once", "--creds-file", &path]);
    run.wait_for_log("waiting for another process");
    with(fresh);
    lock.unlock().unwrap();
    run.wait().exits(0);
    assert_eq!(scene.service.count(Route::Refresh), 0);
}

#[test]
fn requests_that_are_refused_together_share_one_refresh() {
    let scene = Scene::seeded(Profile::Bare, workspace::tiny(60, 1));
    let (refresh_token, refresh_url) = (scene.service.refresh_token(), scene.service.refresh_url());
    let path = save(
        &scene,
        json!({ "token": scene.token, "refreshToken": refresh_token, "refreshUrl": refresh_url, "agentName": "kept" }),
    );
    let service = scene.service.handle();
    let mut rotated = false;
    scene.service.intercept(move |_| {
        if !rotated && service.count(Route::Read) >= 20 {
            service.rotate_tokens();
            rotated = true;
        }
        None
    });
    scene.once(&["--creds-file", &path]).exits(0);
    scene.assert_mirrored();
    assert_eq!(scene.service.count(Route::Refresh), 1);

    let saved: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    assert_eq!((&saved["accessToken"], saved.get("token")), (&json!(scene.service.token()), None));
    assert_eq!(
        (&saved["refreshToken"], &saved["agentName"]),
        (&json!(scene.service.refresh_token()), &json!("kept"))
    );
    assert_eq!(fs::metadata(path).unwrap().mode() & 0o777, 0o600);
}

#[test]
fn mounts_that_share_a_credentials_file_share_one_refresh() {
    let scene = Scene::with(&[("a", "1")]);
    let (refresh_token, refresh_url) = (scene.service.refresh_token(), scene.service.refresh_url());
    let path = save(
        &scene,
        json!({ "token": scene.token, "refreshToken": refresh_token, "refreshUrl": refresh_url }),
    );
    scene.service.rotate_tokens();
    let gate = Gate::default();
    scene.service.fail(Route::Refresh, Fault::Late(gate.clone()));
    let arguments = ["--once", "--creds-file", &path];
    let first = scene.spawn(&arguments);
    wait_until("the first is refreshing", || scene.service.count(Route::Refresh) == 1);
    let second = scene.peer("peer").spawn(&arguments);
    wait_until("the second needs a token too", || {
        second.log().contains("waiting for another process")
            || scene.service.count(Route::Refresh) > 1
    });
    gate.open();
    first.wait().exits(0);
    second.wait().exits(0);
    assert_eq!(scene.service.count(Route::Refresh), 1);
}

#[test]
fn a_403_causes_no_refresh() {
    let scene = Scene::with(&[]);
    let (refresh_token, refresh_url) = (scene.service.refresh_token(), scene.service.refresh_url());
    let token = scene.service.scoped_token(&["ops:read"]);
    let path = save(
        &scene,
        json!({ "token": token, "refreshToken": refresh_token, "refreshUrl": refresh_url }),
    );
    scene.once(&["--creds-file", &path]).exits(77).says("missing required scope");
    assert_eq!(scene.service.count(Route::Refresh), 0);
}

#[test]
fn files_become_writable_once_the_token_may_write() {
    let mut scene = Scene::with(&[("a", "1")]);
    scene.mirror.token = scene.service.scoped_token(&["fs:read"]);
    scene.sync();
    scene.mirror.token = scene.service.token();
    scene.sync();
    assert_ne!(fs::metadata(scene.path("a")).unwrap().mode() & 0o200, 0);
}
