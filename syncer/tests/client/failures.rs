//! What each way of going wrong is called, and how the client limits itself.

use std::{collections::HashSet, time::Instant};

use futures_util::future::join_all;
use relayfile_fixtures::{Config, Fault, Gate, Profile, Route};
use relayfile_state::RemoteRoot;

use super::*;

fn every_call() -> [Call; 9] {
    [
        Call::Health,
        Call::Events { after: None },
        Call::EventBefore { before: None },
        tree(),
        export(),
        Call::Read { path: "/a".into() },
        Call::BulkRead { paths: vec!["/a".into()] },
        Call::Write(vec![create("/a", "text")]),
        Call::Delete { path: "/a".into(), revision: crate::permit("rev_1") },
    ]
}

fn impatient(service: &Service, timeout: Duration) -> Client {
    Client::new(ClientConfig {
        timeout,
        ..config(service, CredentialSource::Token(service.token()))
    })
    .unwrap()
}

#[tokio::test]
async fn each_failure_reads_differently_and_quotes_the_service_but_not_the_token() {
    let service = Service::start(Profile::Go);
    let sentence = format!("own words about {}", service.token());
    let mut openings = HashSet::new();
    for (fault, kind) in [
        (Fault::refuse(401, &sentence), FailureKind::Unauthorized),
        (Fault::refuse(403, &sentence), FailureKind::Forbidden),
        (Fault::refuse(429, &sentence), FailureKind::Throttled),
        (Fault::raw(502, sentence.clone()), FailureKind::Unavailable),
        (Fault::refuse(307, &sentence), FailureKind::Unsupported),
        (Fault::raw(407, sentence.clone()), FailureKind::Unreachable),
        (Fault::DropBefore, FailureKind::Unreachable),
        (Fault::Hang(Gate::default()), FailureKind::Deadline),
        (Fault::raw(200, "<html>"), FailureKind::Malformed),
    ] {
        service.clear_faults();
        service.fail_when(|_| true, fault);
        let timeout =
            if kind == FailureKind::Deadline { Duration::from_millis(50) } else { PATIENCE };
        let client = impatient(&service, timeout);
        let by_socket = client.listen(&RemoteRoot::new("/").unwrap(), None).await.err().unwrap();
        for failure in [perform(&client, tree()).await.unwrap_err(), by_socket] {
            assert_eq!(failure.kind, kind);
            assert_eq!(
                failure.message.contains("own words about [token]"),
                failure.status.is_some(),
                "{failure}"
            );
            assert!(!failure.message.contains(&service.token()), "{failure}");
            openings.insert(failure.message[..20].to_owned());
        }
    }
    assert_eq!(openings.len(), 9);
}

#[tokio::test]
async fn a_success_that_says_nothing_is_malformed_on_every_route() {
    let service = Service::start(Profile::Hosted);
    let client = client(&service);
    for body in [
        "",
        "{}",
        "null",
        "<html>ok</html>",
        "[[],null,null]",
        r#"{"files":[],"entries":null,"events":[{}]}"#,
    ] {
        service.clear_faults();
        service.fail_when(|_| true, Fault::raw(200, body));
        for call in every_call() {
            let outcome = perform(&client, call.clone()).await;
            assert!(
                matches!(&outcome, Err(it) if it.kind == FailureKind::Malformed),
                "{body} to {call:?}: {outcome:?}"
            );
        }
    }
}

#[tokio::test]
async fn an_endless_answer_is_refused_on_every_route() {
    refuses_endless_answers(Service::start(Profile::Hosted)).await;
}

#[tokio::test]
async fn limits_apply_to_what_a_compressed_answer_expands_to() {
    refuses_endless_answers(Service::start(Config { compresses: true, ..Profile::Hosted.into() }))
        .await;
}

async fn refuses_endless_answers(service: Service) {
    let client = client(&service);
    for (start, unit) in [("", " "), (r#"{"x":"#, "[")] {
        service.clear_faults();
        service.fail_when(|_| true, Fault::endless(start, unit));
        for call in every_call() {
            assert_eq!(perform(&client, call).await.unwrap_err().kind, FailureKind::Malformed);
        }
    }
    service.clear_faults();
    service.fail(Route::Read, Fault::endless(r#"{"content":""#, "a"));
    assert_eq!(
        kinds(&read(&client, Call::Read { path: "/a".into() }).await),
        [Some(FailureKind::TooLarge)]
    );
}

#[tokio::test]
async fn a_transfer_that_advances_outlives_the_time_limit() {
    let service = Service::start(Profile::Go);
    service.put("/a", "text".repeat(100));
    service.fail(Route::Read, Fault::Drip(Duration::from_secs(2)));
    let files =
        read(&impatient(&service, Duration::from_secs(1)), Call::Read { path: "/a".into() }).await;
    assert_eq!(kinds(&files), [None]);
}

#[tokio::test]
async fn retry_after_holds_back_every_clone_and_the_socket() {
    let service = Service::start(Profile::Go);
    service.fail_times(Route::Tree, 1, Fault::throttle(1, "slow down"));
    let (client, start, pause) = (client(&service), Instant::now(), Duration::from_secs(1));
    assert_eq!(perform(&client, tree()).await.unwrap_err().retry_after, Some(pause));
    client.clone().listen(&RemoteRoot::new("/").unwrap(), None).await.unwrap();
    assert!(start.elapsed() >= pause);
}

#[tokio::test]
async fn requests_in_flight_stay_within_the_ceiling() {
    let service =
        Service::start(Config { round_trip: Duration::from_millis(2), ..Profile::Go.into() });
    service.fail(Route::Tree, Fault::Drip(Duration::from_millis(40)));
    let config = ClientConfig {
        concurrency: 3,
        ..config(&service, CredentialSource::Token(service.token()))
    };
    let client = Client::new(config).unwrap();
    assert_eq!(kinds(&join_all((0..20).map(|_| perform(&client, tree()))).await), [None; 20]);
    assert!(service.peak_in_flight() <= 3);
}

#[test]
fn unusable_settings_are_refused_at_the_start() {
    for (url, workspace, token, cause) in [
        ("localhost:8080", "ws", "token", "http://"),
        ("", "ws", "token", "base URL"),
        ("http://127.0.0.1", "..", "token", "workspace"),
        ("http://127.0.0.1", "ws", "to\nken", "token"),
    ] {
        let config =
            ClientConfig::new(url.into(), workspace.into(), CredentialSource::Token(token.into()));
        let message = Client::new(config).err().unwrap().to_string();
        assert!(message.contains(cause), "{message}");
    }
}
