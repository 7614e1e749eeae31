//! The client, and what is built directly on it, against the fixture service.

mod credentials;
mod failures;
mod reading;
mod receipts;
mod scene;
mod seal;
mod verify;
mod writing;

use std::{fs, time::Duration};

use parking_lot::Mutex;
use relayfile_engine::custody::{Permit, Waiver, waive};
use relayfile_fixtures::Service;
use relayfile_state::Hash;
use relayfile_state::row::Revision;
use relayfile_syncer::local::Root;
use relayfile_syncer::remote::{
    Body, Call, Client, ClientConfig, ContentIdentity, CredentialSource, Failure, FailureKind,
    Fetched, Reply, Sink, Stored, Upload,
};
use tempfile::TempDir;
use tokio::sync::Notify;

use self::scene::Scene;

/// Far longer than any step takes, even on a busy machine.
const PATIENCE: Duration = Duration::from_secs(30);

fn config(service: &Service, credentials: CredentialSource) -> ClientConfig {
    ClientConfig::new(service.url(), service.workspace().to_owned(), credentials)
}

fn client(service: &Service) -> Client {
    client_with(service, service.token())
}

fn client_with(service: &Service, token: String) -> Client {
    Client::new(config(service, CredentialSource::Token(token))).unwrap()
}

fn directory() -> (TempDir, Root) {
    let dir = tempfile::tempdir().unwrap();
    let root = Root::at(&dir).unwrap();
    (dir, root)
}

async fn perform(client: &Client, call: Call) -> Result<Reply, Failure> {
    client.perform(call, false, &()).await
}

fn tree() -> Call {
    Call::Tree { path: "/".into(), depth: 10, cursor: None }
}

fn export() -> Call {
    Call::Export { path: "/".into() }
}

async fn read(client: &Client, call: Call) -> Vec<Result<Fetched, Failure>> {
    match perform(client, call).await {
        Ok(Reply::Files(files)) => files,
        other => panic!("{other:?}"),
    }
}

fn permit(revision: impl Into<Revision>) -> Permit {
    waive("", revision.into(), Waiver::Queued)
}

fn create(path: &str, bytes: impl Into<Vec<u8>>) -> Upload {
    let bytes = bytes.into();
    let hash = Hash::of(&bytes);
    let identity =
        ContentIdentity { kind: "mount-command", key: format!("{path}:{hash}"), ttl_seconds: 60 };
    let body = Body::Bytes(bytes.into());
    Upload {
        path: path.into(),
        revision: None,
        body,
        hash,
        symlink: false,
        mode: None,
        kind_is_news: false,
        raw: false,
        identity,
    }
}

async fn change(client: &Client, call: Call) -> Vec<Result<Stored, Failure>> {
    match perform(client, call).await {
        Ok(Reply::Written(outcomes)) => outcomes,
        other => panic!("{other:?}"),
    }
}

/// Nothing stands for success.
fn kinds<T>(outcomes: &[Result<T, Failure>]) -> Vec<Option<FailureKind>> {
    outcomes.iter().map(|outcome| outcome.as_ref().err().map(|failure| failure.kind)).collect()
}

#[derive(Default)]
struct Parts {
    parts: Mutex<Vec<Vec<Fetched>>>,
    arrived: Notify,
}

impl Sink for Parts {
    async fn files(&self, files: Vec<Fetched>) {
        self.parts.lock().push(files);
        self.arrived.notify_one();
    }

    fn advanced(&self) {}
}
