//! Writes and deletes.

use std::{io::Write, os::unix::fs::FileExt, sync::Arc};

use FailureKind::*;
use relayfile_fixtures::{Config, Fault, Profile, Route};

use super::*;

fn many(prefix: &str, count: usize, size: usize) -> Vec<Upload> {
    (0..count).map(|n| create(&format!("{prefix}{n}"), "\"".repeat(size))).collect()
}

async fn write(client: &Client, uploads: Vec<Upload>) -> Vec<Option<FailureKind>> {
    kinds(&change(client, Call::Write(uploads)).await)
}

#[tokio::test]
async fn each_write_of_a_batch_is_conditional_and_has_its_own_outcome() {
    let service = Service::start(Profile::Go);
    let revision = Some(crate::permit(service.put("/edited.md", "old")));
    service.put("/taken", "theirs");
    let uploads = vec![
        create("/taken", "mine"),
        Upload { revision: revision.clone(), ..create("/edited.md", "new\n") },
        Upload { revision, ..create("/deleted", "mine") },
        create("/binary", [0, 255]),
    ];
    // The second round is the repeat after a lost reply.
    for _ in 0..2 {
        let outcomes = change(&client(&service), Call::Write(uploads.clone())).await;
        assert_eq!(kinds(&outcomes), [Some(Conflict), None, Some(Conflict), None]);
        assert_eq!(
            outcomes[1].as_ref().unwrap().revision.as_deref(),
            service.revision("/edited.md").as_deref()
        );
    }
    assert_eq!((service.count(Route::Bulk), service.writes().len()), (2, 2));
    assert_eq!(service.get("/binary").unwrap(), [0, 255]);
}

#[tokio::test]
async fn a_delete_is_conditional() {
    let service = Service::start(Profile::Go);
    let (client, old, new) = (client(&service), service.put("/a", "one"), service.put("/a", "two"));
    for (revision, expected) in [(&old, Some(Conflict)), (&new, None), (&new, Some(NotFound))] {
        let outcomes =
            change(&client, Call::Delete { path: "/a".into(), revision: crate::permit(revision) })
                .await;
        assert_eq!(kinds(&outcomes), [expected]);
    }
}

#[tokio::test]
async fn a_refused_body_is_split_and_the_limit_remembered() {
    let service = Service::start(Profile::Go);
    let client = client(&service);
    let uploads = [many("/a", 6, 200_000), many("/huge", 1, 600_000)].concat();
    assert_eq!(write(&client, uploads).await, [None, None, None, None, None, None, Some(TooLarge)]);
    service.clear_journal();
    assert_eq!(write(&client, many("/b", 6, 200_000)).await, [None; 6]);
    assert_eq!(service.count(Route::Bulk), 3);
}

#[tokio::test]
async fn a_server_that_hangs_up_on_long_bodies_is_told_from_a_lost_reply() {
    let service = Service::start(Profile::Go);
    let client = client(&service);
    service.fail_when(|request| request.body.len() > 100_000, Fault::DropBefore);
    let uploads = [many("/a", 3, 30_000), many("/huge", 1, 60_000)].concat();
    assert_eq!(write(&client, uploads).await, [None, None, None, Some(TooLarge)]);
    service.fail_when(|request| request.mentions("/lost0"), Fault::DropAfter);
    assert_eq!(
        perform(&client, Call::Write(many("/lost", 1, 30_000))).await.unwrap_err().kind,
        Unreachable
    );
}

#[tokio::test]
async fn outcomes_survive_the_failure_of_a_later_piece() {
    let service = Service::start(Profile::Go);
    service.fail_when(
        |request| request.mentions("/a1") && !request.mentions("/a0"),
        Fault::refuse(503, "down"),
    );
    assert_eq!(
        write(&client(&service), many("/a", 3, 400_000)).await,
        [None, Some(Unavailable), Some(Unavailable)]
    );
}

#[tokio::test]
async fn a_refusal_of_a_whole_batch_is_traced_to_its_file_in_few_requests() {
    for (status, kind) in [(403, Forbidden), (400, Rejected)] {
        let service = Service::start(Profile::Go);
        service
            .fail_when(|request| request.mentions("/a40"), Fault::refuse(status, "not that one"));
        let expected: Vec<_> = (0..64).map(|n| (n == 40).then_some(kind)).collect();
        assert_eq!(write(&client(&service), many("/a", 64, 1)).await, expected);
        assert!(service.count(Route::Bulk) <= 14);
    }
}

#[tokio::test]
async fn a_token_that_may_write_nothing_costs_two_requests() {
    let service = Service::start(Profile::Go);
    let client = client_with(&service, service.token_for("another", "agent", &["fs:write"]));
    assert_eq!(write(&client, many("/a", 64, 1)).await, [Some(Forbidden); 64]);
    assert_eq!(service.requests().len(), 2);
}

#[tokio::test]
async fn a_scope_that_does_not_open_the_bulk_route_still_writes() {
    let service = Service::start(Profile::Go);
    let client = client_with(&service, service.scoped_token(&["workspace:x:write:/d/**"]));
    assert_eq!(
        write(&client, [many("/d/", 2, 1), many("/e/", 1, 1)].concat()).await,
        [None, None, Some(Forbidden)]
    );
    assert_eq!(service.paths(), ["/d/0", "/d/1"]);
}

#[tokio::test]
async fn a_name_that_ends_in_a_space_never_lands_on_another_file() {
    let service = Service::start(Profile::Go);
    let revision = Some(crate::permit(service.put("/old ", "one")));
    let uploads = vec![create("/new ", "x"), Upload { revision, ..create("/old ", "two") }];
    assert_eq!(write(&client(&service), uploads).await, [Some(Rejected), None]);
    assert_eq!(
        (service.paths(), service.text("/old ").unwrap()),
        (vec!["/old ".to_owned()], "two".to_owned())
    );
}

#[tokio::test]
async fn symlinks_and_modes_travel_both_ways() {
    let service = Service::start(Config { symlinks: true, ..Profile::Hosted.into() });
    let client = client(&service);
    client.perform(Call::Health, true, &()).await.unwrap();
    let uploads = vec![
        Upload { symlink: true, ..create("/link", "run") },
        Upload { mode: Some(0o755), ..create("/run", "") },
    ];
    assert_eq!(write(&client, uploads).await, [None, None]);
    let files = read(&client, Call::BulkRead { paths: vec!["/link".into(), "/run".into()] }).await;
    let [Ok(link), Ok(run)] = &files[..] else { panic!("{files:?}") };
    assert_eq!(
        (link.version.symlink, &link.bytes[..], run.version.mode),
        (true, &b"run"[..], Some(0o755))
    );
}

#[tokio::test]
async fn a_big_file_streams_from_disk_and_is_not_stored_if_it_changes() {
    for raw in [false, true] {
        let service = Service::start(Config { raw_uploads: true, ..Profile::Hosted.into() });
        let (client, bytes, mut file) =
            (client(&service), [0, 1, 255].repeat(500_000), tempfile::tempfile().unwrap());
        file.write_all(&bytes).unwrap();
        let body =
            Body::File { file: Arc::new(file.try_clone().unwrap()), len: bytes.len() as u64 };
        let upload = |path| Upload { body: body.clone(), raw, ..create(path, bytes.clone()) };
        assert_eq!(write(&client, vec![upload("/é")]).await, [None]);
        assert!(service.get("/é").unwrap() == bytes);
        assert_eq!(service.count(Route::Put), usize::from(raw));
        file.write_all_at(b"edit", 0).unwrap();
        assert_eq!(
            write(&client, vec![upload("/changed"), create("/small", "x")]).await,
            [Some(Changed), None]
        );
        assert_eq!(service.paths(), ["/small", "/é"]);
    }
}

#[tokio::test]
async fn a_batch_that_may_have_landed_is_never_reported_as_refused() {
    let service = Service::start(Profile::Go);
    service.fail_times(Route::Bulk, 1, Fault::DropAfter);
    service.fail(Route::Bulk, Fault::refuse(429, "busy"));
    assert_eq!(
        perform(&client(&service), Call::Write(many("/a", 2, 30_000))).await.unwrap_err().kind,
        Unreachable
    );
    assert_eq!(service.writes().len(), 2);
}
