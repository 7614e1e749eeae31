//! Listings, files, exports and events.

use relayfile_fixtures::{Config, Fault, Gate, Profile, Route, workspace};
use relayfile_state::RemoteRoot;
use relayfile_syncer::remote::{Change, Features};
use tokio::time::timeout;

use super::*;

#[tokio::test]
async fn an_export_arrives_exactly_and_in_bounded_parts() {
    for profile in [Profile::Go, Profile::Hosted] {
        let service = Service::start(profile);
        service.seed("/", workspace::reference(300, 1));
        service.put("/big.bin", [0, 255, 7].repeat(1 << 20));
        let sink = Parts::default();
        assert!(matches!(
            client(&service).perform(export(), false, &sink).await,
            Ok(Reply::Exported)
        ));
        let parts = sink.parts.into_inner();
        assert!(parts.iter().all(|part| (1..=128).contains(&part.len())));
        assert_eq!(
            parts.concat().iter().map(|file| file.path.clone()).collect::<Vec<_>>(),
            service.paths()
        );
        assert!(parts.concat().iter().all(|file| service.get(&file.path).unwrap() == file.bytes));
    }
}

#[tokio::test]
async fn an_export_that_stalls_or_breaks_has_delivered_what_came() {
    let service = Service::start(Profile::Go);
    (0..10).for_each(|n| drop(service.put(&format!("/{n}"), "text")));
    let (client, gate, sink) = (client(&service), Gate::default(), Parts::default());
    service.fail_times(Route::Export, 1, Fault::Stall(gate.clone()));
    let resume = async {
        timeout(PATIENCE, sink.arrived.notified()).await.unwrap();
        gate.open();
    };
    assert!(tokio::join!(client.perform(export(), false, &sink), resume).0.is_ok());

    service.fail(Route::Export, Fault::Cut);
    let sink = Parts::default();
    assert_eq!(
        client.perform(export(), false, &sink).await.unwrap_err().kind,
        FailureKind::Malformed
    );
    assert!((1..10).contains(&sink.parts.lock().concat().len()));
}

#[tokio::test]
async fn any_name_reaches_the_service_unchanged() {
    let service = Service::start(Profile::Go);
    for path in ["/a b+c", "/100%25&x=y#z?", "/é/\n\\\"", "/ends in space ", "/dots/../x"] {
        service.put(path, path);
        let files = read(&client(&service), Call::Read { path: path.into() }).await;
        assert_eq!(files[0].as_ref().unwrap().bytes, path);
    }
}

#[tokio::test]
async fn a_bulk_read_answers_for_each_path_in_order() {
    let service = Service::start(Profile::Hosted);
    service.put("/good", "good");
    service.put("/spoiled", "original");
    service.fail(Route::BulkRead, Fault::rewrite(|text| text.replace("original", "tampered")));
    let call =
        || Call::BulkRead { paths: ["/spoiled", "/missing", "/good"].map(String::from).into() };
    let files = read(&client(&service), call()).await;
    assert_eq!(kinds(&files), [Some(FailureKind::Malformed), Some(FailureKind::NotFound), None]);
    let refusal = perform(&client(&Service::start(Profile::Go)), call()).await.unwrap_err();
    assert_eq!(refusal.kind, FailureKind::Unsupported);
}

#[tokio::test]
async fn an_answer_about_another_file_is_malformed() {
    let service = Service::start(Profile::Go);
    service.put("/a", "text");
    service.fail(Route::Read, Fault::rewrite(|text| text.replace("/a", "/b")));
    let failure = perform(&client(&service), Call::Read { path: "/a".into() }).await.unwrap_err();
    assert_eq!(failure.kind, FailureKind::Malformed);
}

#[tokio::test]
async fn a_listing_pages_and_reports_a_cursor_that_has_gone() {
    let service = Service::start(Config { page_size: 2, ..Profile::Go.into() });
    service.seed("/", ["a", "d/e", "z"].map(|name| (name.to_owned(), b"x".to_vec())));
    let client = client(&service);
    let Ok(Reply::Page(page)) = perform(&client, tree()).await else { panic!() };
    let hashes: Vec<_> =
        page.entries.iter().map(|entry| entry.version.as_ref().map(|it| it.hash)).collect();
    assert_eq!((hashes, page.total_files), (vec![Some(Some(Hash::of("x"))), None], Some(3)));
    service.delete("/d/e");
    let next = Call::Tree { path: "/".into(), depth: 10, cursor: page.next_cursor };
    assert_eq!(perform(&client, next).await.unwrap_err().kind, FailureKind::CursorExpired);
}

#[tokio::test]
async fn features_are_those_offered_and_none_without_the_route() {
    let service = Service::start(Config { symlinks: true, ..Profile::Hosted.into() });
    let client = client(&service);
    let features = perform(&client, Call::Health).await;
    assert!(matches!(
        features,
        Ok(Reply::Features(Features { symlinks: true, raw_upload: false }))
    ));
    service.fail(Route::Health, Fault::raw(404, "no such page"));
    assert!(
        matches!(perform(&client, Call::Health).await, Ok(Reply::Features(none)) if none == Features::default())
    );
}

#[tokio::test]
async fn the_feed_is_read_in_both_directions_and_past_an_empty_page() {
    let service = Service::start(Profile::Hosted);
    let client = client(&service);
    assert!(matches!(
        perform(&client, Call::EventBefore { before: None }).await,
        Ok(Reply::Event(None))
    ));
    service.put("/a", "one");
    service.delete("/a");
    let Ok(Reply::Event(Some(last))) = perform(&client, Call::EventBefore { before: None }).await
    else {
        panic!()
    };
    assert!(matches!(last.change, Change::Deleted { .. }));

    service.fail_times(Route::Events, 1, Fault::raw(200, r#"{"events":[],"nextCursor":"evt_1"}"#));
    let Ok(Reply::Events { events, more }) = perform(&client, Call::Events { after: None }).await
    else {
        panic!()
    };
    assert_eq!((events.len(), &events[0].id, more), (1, &last.id, false));

    service.expire_cursors();
    let failure = perform(&client, Call::Events { after: Some(last.id) }).await.unwrap_err();
    assert_eq!(failure.kind, FailureKind::CursorExpired);
}

#[tokio::test]
async fn the_socket_replays_its_root_from_the_cursor_goes_live_and_reports_its_end() {
    let service = Service::start(Profile::Go);
    for path in ["/docs/seen", "/elsewhere", "/docs/missed"] {
        service.put(path, path);
    }
    let client = client_with(&service, service.scoped_token(&["relayfile:fs:read:/docs/**"]));
    let mut socket =
        client.listen(&RemoteRoot::new("/docs").unwrap(), Some("evt_1")).await.unwrap();
    service.put("/docs/live", "/docs/live");
    for expected in ["/docs/missed", "/docs/live"] {
        let change = timeout(PATIENCE, socket.next()).await.unwrap().unwrap().change;
        assert!(
            matches!(change, Change::Written { path, bytes: Some(bytes), .. } if path == expected && bytes == path)
        );
    }
    service.drop_sockets();
    assert_eq!(
        timeout(PATIENCE, socket.next()).await.unwrap().unwrap_err().kind,
        FailureKind::Unreachable
    );
}
