//! The outbox that launchers read.

use relayfile_fixtures::{Profile, Route};
use relayfile_state::report::Outbox;
use relayfile_syncer::receipts::Receipts;
use serde_json::{Value, json};
use tokio::runtime::Handle;

use super::*;

fn start(service: &Service, root: &Root) -> Receipts {
    Receipts::start(root.clone(), client(service), &Handle::current(), service.workspace().into())
}

async fn send(service: &Service, receipts: &Receipts, path: &str, key: &str) {
    let upload =
        Upload { revision: service.revision(path).map(crate::permit), ..create(path, key) };
    let stored = change(&client(service), Call::Write(vec![upload])).await.remove(0).unwrap();
    receipts.record(path, Hash::of(key), key, &stored).unwrap();
}

async fn until(condition: impl Fn() -> bool) {
    let wait = async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(PATIENCE, wait).await.unwrap();
}

fn read_json(dir: &TempDir, name: &str) -> Value {
    serde_json::from_slice(&fs::read(dir.path().join(".relay/outbox").join(name)).unwrap()).unwrap()
}

#[tokio::test]
async fn a_draft_has_a_receipt_at_once_and_it_is_followed_across_a_restart() {
    let (service, (dir, root)) = (Service::start(Profile::Go), directory());
    let receipts = start(&service, &root);
    assert_eq!(
        read_json(&dir, "capabilities.json"),
        json!({ "schemaVersion": 2, "dispatchReceipts": true })
    );
    send(&service, &receipts, "/replies/draft.json", "one").await;
    send(&service, &receipts, "/notes.md", "two").await;
    let record = read_json(&dir, "pending/one.json");
    assert_eq!(
        (&record["remotePath"], &record["opId"]),
        (&json!("/replies/draft.json"), &json!("op_1"))
    );
    until(|| service.count(Route::Op) > 0).await;
    assert_eq!(receipts.counts(), Outbox { pending: 1, ..Outbox::default() });

    drop(receipts);
    service.set_op_status("succeeded");
    let receipts = start(&service, &root);
    until(|| receipts.counts() == Outbox { acked: 1, ..Outbox::default() }).await;
    assert_eq!(read_json(&dir, "acked/one.json")["dispatchStatus"], "succeeded");
    assert!(!dir.path().join(".relay/outbox/pending/one.json").exists());
}

#[tokio::test]
async fn a_providers_failure_needs_attention_until_the_path_succeeds() {
    let (service, (dir, root)) = (Service::start(Profile::Go), directory());
    let receipts = start(&service, &root);
    service.set_op_status("dead_lettered");
    send(&service, &receipts, "/create.json", "one").await;
    until(|| receipts.counts() == Outbox { failed: 1, needs_attention: 1, ..Outbox::default() })
        .await;
    assert_eq!(read_json(&dir, "failed/one.json")["lastError"], "the provider refused the write");
    service.set_op_status("succeeded");
    send(&service, &receipts, "/create.json", "two").await;
    until(|| receipts.counts() == Outbox { failed: 1, acked: 1, ..Outbox::default() }).await;
}

#[tokio::test]
async fn old_receipts_are_dropped() {
    let (service, (dir, root)) = (Service::start(Profile::Go), directory());
    let acked = dir.path().join(".relay/outbox/acked");
    fs::create_dir_all(&acked).unwrap();
    for n in 0..1005 {
        let file = fs::File::create(acked.join(format!("{n}.json"))).unwrap();
        file.set_modified(std::time::UNIX_EPOCH + Duration::from_secs(n)).unwrap();
    }
    assert_eq!(start(&service, &root).counts().acked, 1000);
    assert!(!acked.join("4.json").exists() && acked.join("5.json").exists());
}

#[tokio::test]
async fn a_denial_is_one_line_whatever_the_name() {
    let (service, (dir, root)) = (Service::start(Profile::Go), directory());
    let receipts = start(&service, &root);
    (0..2).for_each(|_| receipts.log_denied("WRITE_DENIED", "/a\nb", "no\nscope"));
    let log = fs::read_to_string(dir.path().join(".relay/permissions-denied.log")).unwrap();
    assert_eq!(
        log.lines().map(|line| line.split_once("Z] ").unwrap().1).collect::<Vec<_>>(),
        [r"WRITE_DENIED /a\nb: no\nscope"; 2]
    );
}
