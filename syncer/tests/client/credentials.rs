//! Healing a refused token.

use std::os::unix::fs::PermissionsExt;

use futures_util::future::join_all;
use relayfile_fixtures::{Fault, Gate, Profile, Route};
use serde_json::{Value, json};

use super::*;

fn client_with_file(service: &Service, content: impl ToString) -> (Client, Saved) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("credentials");
    fs::write(&path, content.to_string()).unwrap();
    let client = Client::new(config(service, CredentialSource::File(path.clone()))).unwrap();
    (client, Saved { path, _folder: folder })
}

struct Saved {
    path: std::path::PathBuf,
    _folder: tempfile::TempDir,
}

fn refreshable(service: &Service) -> Value {
    json!({
        "token": service.token(),
        "relayfileRefreshToken": service.refresh_token(),
        "relayauthUrl": service.url(),
        "agentName": "kept",
    })
}

#[tokio::test]
async fn a_replaced_file_heals_a_refused_token() {
    let service = Service::start(Profile::Go);
    let (client, file) = client_with_file(&service, service.token());
    service.rotate_tokens();
    assert_eq!(perform(&client, tree()).await.unwrap_err().kind, FailureKind::Unauthorized);
    assert_eq!(service.count(Route::Tree), 1);
    fs::write(&file.path, json!({ "accessToken": service.scoped_token(&["fs:read"]) }).to_string())
        .unwrap();
    perform(&client, tree()).await.unwrap();
    assert!(!client.grants().may_write("/a"));
}

#[tokio::test]
async fn one_refresh_serves_every_task_and_is_saved() {
    let service = Service::start(Profile::Go);
    let (client, file) = client_with_file(&service, refreshable(&service));
    let token = service.rotate_tokens();
    assert_eq!(kinds(&join_all((0..20).map(|_| perform(&client, tree()))).await), [None; 20]);
    assert_eq!(service.count(Route::Refresh), 1);
    let saved: Value = serde_json::from_slice(&fs::read(&file.path).unwrap()).unwrap();
    assert_eq!(
        (&saved["accessToken"], &saved["refreshToken"]),
        (&json!(token), &json!(service.refresh_token()))
    );
    assert_eq!((&saved["token"], &saved["agentName"]), (&Value::Null, &json!("kept")));
    assert_eq!(fs::metadata(&file.path).unwrap().permissions().mode() & 0o777, 0o600);
}

#[tokio::test]
async fn a_late_refusal_of_an_old_token_keeps_the_new_one() {
    let service = Service::start(Profile::Go);
    let (client, _file) = client_with_file(&service, refreshable(&service));
    service.rotate_tokens();
    let gate = Gate::default();
    service.fail_times(Route::Export, 1, Fault::Late(gate.clone()));
    let overtake = async {
        perform(&client, tree()).await.unwrap();
        gate.open();
    };
    tokio::join!(perform(&client, export()), overtake).0.unwrap();
    assert_eq!(service.count(Route::Refresh), 1);
}

#[tokio::test]
async fn a_refresh_that_may_work_later_is_not_reported_as_unauthorized() {
    let service = Service::start(Profile::Go);
    let (client, _file) = client_with_file(&service, refreshable(&service));
    service.rotate_tokens();
    service.fail_times(Route::Refresh, 1, Fault::refuse(503, "busy"));
    service.fail_times(Route::Refresh, 1, Fault::refuse(401, "revoked"));
    let postponed = perform(&client, tree()).await.unwrap_err();
    assert!(postponed.is_transient() && !postponed.message.contains("401"), "{postponed}");
    let refused = perform(&client, tree()).await.unwrap_err();
    assert!(
        refused.kind == FailureKind::Unauthorized && refused.message.contains("revoked"),
        "{refused}"
    );
    perform(&client, tree()).await.unwrap();
}

#[tokio::test]
async fn without_a_token_nothing_is_sent() {
    let service = Service::start(Profile::Go);
    let failure = perform(&Client::new(config(&service, CredentialSource::None)).unwrap(), tree())
        .await
        .unwrap_err();
    assert!(failure.kind == FailureKind::Unauthorized && failure.message.contains("--token"));
    assert!(service.requests().is_empty());
}

#[tokio::test]
async fn a_reread_prefers_the_access_token_to_a_leftover_alias() {
    let service = Service::start(Profile::Go);
    let leftover = service.scoped_token(&["fs:read"]);
    let (client, file) = client_with_file(&service, service.token());
    let rotated = json!({ "token": leftover, "accessToken": service.rotate_tokens() });
    fs::write(&file.path, rotated.to_string()).unwrap();
    perform(&client, tree()).await.unwrap();
}

#[tokio::test]
async fn each_token_of_the_file_is_tried_before_a_refresh() {
    let service = Service::start(Profile::Go);
    let mut fields = refreshable(&service);
    fields["token"] = "first-stale".into();
    fields["accessToken"] = "second-stale".into();
    fields["relayfileToken"] = service.token().into();
    let (client, _file) = client_with_file(&service, fields);
    assert_eq!(perform(&client, tree()).await.unwrap_err().kind, FailureKind::Unauthorized);
    perform(&client, tree()).await.unwrap();
    assert_eq!(service.count(Route::Refresh), 0);
}

#[tokio::test]
async fn a_refused_refresh_points_at_the_credentials_and_not_at_the_service() {
    let service = Service::start(Profile::Go);
    let (client, _file) = client_with_file(&service, refreshable(&service));
    service.rotate_tokens();
    for status in [403, 404] {
        service.fail_times(Route::Refresh, 1, Fault::refuse(status, "delegation has ended"));
        let message = perform(&client, tree()).await.unwrap_err().message;
        assert!(message.contains("ended; replace the credentials file"), "{message}");
    }
}
