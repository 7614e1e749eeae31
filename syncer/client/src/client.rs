//! The client that all mirrors of a process share, and its settings.

mod forks;
mod providers;

use std::{
    path::PathBuf,
    sync::{Arc, atomic::AtomicU64},
    time::Duration,
};

use jiff::Timestamp;
use relayfile_state::RemoteRoot;
use reqwest::Method;
use serde_json::Value;
use tokio::sync::watch;

use super::{
    Call, CredentialSource, Failure, Fetched, Grants, Reply, Socket,
    archive::{self, Admit, ArchiveQuery},
    events, export, listing,
    payload::Payload,
    read,
    refusal::{self, for_one_path},
    transport::{Caller, Readings, Request, Transport},
    write,
};

#[derive(Clone)]
pub struct ClientConfig {
    pub base_url: String,
    pub workspace: String,
    pub credentials: CredentialSource,
    /// Events of any other provider change nothing.
    pub provider: Option<String>,
    /// How long a call may go without a byte moving. The next three replace it for their calls.
    pub timeout: Duration,
    pub export_timeout: Duration,
    pub cursor_timeout: Duration,
    pub write_timeout: Duration,
    pub short_first_tries: ShortFirstTries,
    /// The most requests in flight, however well the service copes.
    pub concurrency: usize,
    pub correlation_id: Option<String>,
    pub log_http_status: bool,
}

impl ClientConfig {
    pub fn new(base_url: String, workspace: String, credentials: CredentialSource) -> Self {
        Self {
            base_url,
            workspace,
            credentials,
            provider: None,
            timeout: Duration::from_secs(15),
            export_timeout: Duration::from_secs(90),
            cursor_timeout: Duration::from_secs(60),
            write_timeout: Duration::from_secs(60),
            short_first_tries: ShortFirstTries::default(),
            concurrency: 8,
            correlation_id: None,
            log_http_status: false,
        }
    }
}

/// Which calls get their own time limit only after one of their kind has met the ordinary one. A
/// request that hangs then costs the ordinary limit, and a slow service is still waited for.
#[derive(Debug, Clone, Copy, Default)]
pub struct ShortFirstTries {
    pub cursor: bool,
    pub write: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum SetupError {
    #[error("the base URL is not usable: {0}; give one like https://relayfile.example.com")]
    BaseUrl(String),
    #[error("the workspace id is empty, `.` or `..`; check --workspace")]
    Workspace,
    #[error("the {0} contains characters that cannot be sent in an HTTP header")]
    Header(&'static str),
    #[error("cannot use the credentials file {path:?}: {cause}")]
    Credentials { path: PathBuf, cause: String },
    #[error("cannot use --token-file {}: {cause}", path.display())]
    TokenFile { path: PathBuf, cause: String },
    #[error(
        "cannot set up HTTP: {0}; install ca-certificates, or point SSL_CERT_FILE at a PEM bundle"
    )]
    Http(String),
}

/// Receives what a call yields before it ends.
pub trait Sink: Sync {
    /// One part of an export. The download waits for it.
    fn files(&self, files: Vec<Fetched>) -> impl Future<Output = ()> + Send;
    /// Bytes moved, in either direction.
    fn advanced(&self);
}

impl Sink for () {
    async fn files(&self, _: Vec<Fetched>) {}
    fn advanced(&self) {}
}

/// Clones share connections, the request limit, any pause that the service asked for, and credentials.
#[derive(Clone)]
pub struct Client {
    transport: Arc<Transport>,
    /// The size of body up to which writes are batched. It only falls.
    batch_bytes: Arc<AtomicU64>,
    /// The fork that its calls about files go to.
    fork: Option<Arc<str>>,
}

impl Client {
    /// Blocks: it reads the credentials file and, for HTTPS, the system's certificates.
    pub fn new(config: ClientConfig) -> Result<Self, SetupError> {
        Ok(Self {
            transport: Arc::new(Transport::new(config)?),
            batch_bytes: Arc::new(write::BATCH_BYTES.into()),
            fork: None,
        })
    }

    /// Tries `call` once, apart from renewing a refused token and splitting a refused batch.
    /// An `urgent` call goes ahead of those that wait for their turn.
    pub async fn perform(
        &self,
        call: Call,
        urgent: bool,
        sink: &impl Sink,
    ) -> Result<Reply, Failure> {
        let caller =
            Caller { transport: &self.transport, fork: self.fork.as_deref(), urgent, sink };
        Ok(match call {
            Call::Health => Reply::Features(listing::features(&caller).await?),
            Call::Events { after } => {
                let (events, more) = events::after(&caller, after).await?;
                Reply::Events { events, more }
            }
            Call::EventBefore { before } => Reply::Event(events::before(&caller, before).await?),
            Call::Tree { path, depth, cursor } => {
                Reply::Page(listing::page(&caller, &path, depth, cursor.as_deref()).await?)
            }
            Call::Export { path } => {
                export::stream(&caller, &path).await.map(|()| Reply::Exported)?
            }
            Call::Read { path } => {
                Reply::Files(vec![for_one_path(read::one(&caller, &path).await)?])
            }
            Call::BulkRead { paths } => Reply::Files(read::many(&caller, &paths).await?),
            Call::Write(uploads) => {
                Reply::Written(write::all(&caller, uploads, &self.batch_bytes).await?)
            }
            Call::Delete { path, revision } => {
                Reply::Written(vec![for_one_path(write::delete(&caller, &path, &revision).await)?])
            }
        })
    }

    /// Follows the events below `root`, from just after `cursor` or else from now.
    pub async fn listen(&self, root: &RemoteRoot, cursor: Option<&str>) -> Result<Socket, Failure> {
        Socket::open(&self.caller(true), root, cursor).await
    }

    /// Hands `sink` those members of a tar that `admit` makes files of.
    pub async fn archive(
        &self,
        query: &ArchiveQuery<'_>,
        admit: impl Admit,
        sink: &impl Sink,
    ) -> Result<(), Failure> {
        archive::stream(
            &Caller { transport: &self.transport, fork: None, urgent: false, sink },
            query,
            admit,
        )
        .await
    }

    /// What the answers so far have shown of the link.
    pub fn link(&self) -> Readings {
        self.transport.gauge.read()
    }

    /// When the link was found to drop everything, for as long as it does. No call need have failed yet.
    pub fn silent_at(&self) -> watch::Receiver<Option<Timestamp>> {
        self.transport.pools.silent_at.subscribe()
    }

    /// Whether the file has access rules of its own, beside those of its directories.
    pub async fn has_permissions(&self, path: &str) -> Result<bool, Failure> {
        let semantics = read::semantics(&self.caller(true), path).await?;
        Ok(semantics["permissions"].as_array().is_some_and(|rules| !rules.is_empty()))
    }

    pub fn workspace(&self) -> &str {
        &self.transport.config.workspace
    }

    /// What the current token allows.
    pub fn grants(&self) -> Arc<Grants> {
        self.transport.credentials.grants()
    }

    /// The service's own time, as of its latest reply.
    pub fn last_date(&self) -> Option<Timestamp> {
        *self.transport.last_date.lock()
    }

    pub async fn seal(&self, claim: &Value) -> Result<Value, Failure> {
        let request = Request::new(Method::POST, refusal::SEALS).json(Payload::json(claim));
        self.caller(true).json(&request.silence(self.transport.config.write_timeout)).await
    }

    fn caller(&self, urgent: bool) -> Caller<'_, ()> {
        Caller { transport: &self.transport, fork: None, urgent, sink: &() }
    }
}
