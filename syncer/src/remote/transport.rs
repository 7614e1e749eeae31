//! One HTTP exchange: its turn, its token and its time limit.
//!
//! Time limits are on silence. Waiting for a turn, or for a slow consumer, does not count.

mod answer;
mod http;
mod pool;
mod request;
mod trust;

use std::{pin::pin, sync::Arc, time::Duration};

use reqwest::{
    RequestBuilder, Response, StatusCode, Url,
    header::{AUTHORIZATION, CONTENT_LENGTH, HeaderValue},
};
use serde::de::DeserializeOwned;
use tokio::{sync::Mutex, time::timeout};

pub use self::{
    answer::{Answer, parse_object},
    http::{http_client, http_url},
    pool::Line,
    request::Request,
};
use self::{http::Dialer, pool::Pools};
use super::{
    ClientConfig, Failure, FailureKind, SetupError, Sink,
    credentials::{Credentials, Token},
    limiter::{Limiter, Permit},
    operations::Listeners,
    payload::{Payload, Progress},
    refusal,
};

/// Socket buffers take up to this much of a request at once, and drain unseen.
const UNSEEN_BYTES: u64 = 8 << 20;
/// The pace, in bytes a second, that the time limit allows for that.
const SLOW_UPLINK: u64 = 128 << 10;

pub struct Transport {
    pub config: ClientConfig,
    pub credentials: Arc<Credentials>,
    pub listeners: Listeners,
    base: Url,
    /// The service's name in messages: no path, query or password.
    origin: String,
    pools: Arc<Pools>,
    correlation_id: HeaderValue,
    limiter: Limiter,
    /// Locked by the one answer that may hold much memory.
    large_answer: Mutex<()>,
}

impl Transport {
    pub fn new(config: ClientConfig) -> Result<Self, SetupError> {
        let base = http_url(&config.base_url).map_err(SetupError::BaseUrl)?;
        if matches!(config.workspace.as_str(), "" | "." | "..") {
            return Err(SetupError::Workspace);
        }
        // Letters only: launchers take a stray "401" for a refusal.
        let invented =
            || format!("mount_{}", (0..16).map(|_| fastrand::lowercase()).collect::<String>());
        let correlation_id = config.correlation_id.clone().unwrap_or_else(invented);
        let mut health = base.clone();
        health.set_query(None);
        let mut segments = health.path_segments_mut().expect("an HTTP URL has a path");
        segments.pop_if_empty().push(Request::health().route);
        drop(segments);
        let pools =
            Dialer::new(&base, &config.user_agent).and_then(|dialer| Pools::new(dialer, health));
        Ok(Self {
            credentials: Arc::new(Credentials::load(&config.credentials, &config.user_agent)?),
            listeners: Listeners::default(),
            origin: base.origin().ascii_serialization(),
            pools: pools.map_err(SetupError::Http)?,
            correlation_id: correlation_id
                .parse()
                .map_err(|_| SetupError::Header("correlation id"))?,
            limiter: Limiter::new(config.concurrency),
            large_answer: Mutex::new(()),
            base,
            config,
        })
    }

    fn url(&self, request: &Request<'_>, token: &Token) -> Url {
        let mut url = self.base.clone();
        let mut segments = url.path_segments_mut().expect("an HTTP URL has a path");
        segments.pop_if_empty();
        if request.is_about_the_workspace() {
            segments.extend(["v1", "workspaces", &self.config.workspace]);
        }
        segments.extend(request.route.split('/')).extend(request.ids);
        drop(segments);
        let in_query = request.token_in_query.then_some(("token", token.secret()));
        url.query_pairs_mut().clear().extend_pairs(request.query.iter().copied().chain(in_query));
        // Not every server reads a plus as a space. A real plus is already escaped.
        let query =
            url.query().filter(|query| !query.is_empty()).map(|query| query.replace('+', "%20"));
        url.set_query(query.as_deref());
        url
    }

    fn log(&self, request: &Request<'_>, status: StatusCode) {
        if self.config.log_http_status {
            // Launchers restart on that number, and a new token may yet heal the call.
            let status =
                if status == StatusCode::UNAUTHORIZED { "token refused" } else { status.as_str() };
            tracing::info!("relayfile http {} {}: {status}", request.method, request.route);
        }
    }
}

/// The transport, as used for one call.
pub struct Caller<'a, S> {
    pub transport: &'a Transport,
    pub urgent: bool,
    pub sink: &'a S,
}

impl<'a, S: Sink> Caller<'a, S> {
    /// Returns a successful answer, with its body still to read.
    pub async fn send(&self, request: &Request<'_>) -> Result<Answer<'a, S>, Failure> {
        let credentials = &self.transport.credentials;
        let mut renewed = false;
        loop {
            let permit = self.transport.limiter.acquire(self.urgent).await;
            let (token, renewals) = credentials.current()?;
            let answer = self.exchange(request, token.clone(), permit).await?;
            let status = answer.response.status();
            self.transport.log(request, status);
            if status.is_success() || status == StatusCode::SWITCHING_PROTOCOLS {
                answer.permit.succeeded();
                return Ok(answer);
            }
            let failure = answer.refusal().await;
            if failure.kind != FailureKind::Unauthorized || renewed {
                return Err(failure);
            }
            credentials
                .renew(token, renewals)
                .await
                .map_err(|unrenewed| unrenewed.explain(failure))?;
            renewed = true;
        }
    }

    pub async fn json<T: DeserializeOwned>(&self, request: &Request<'_>) -> Result<T, Failure> {
        self.send(request).await?.json().await
    }

    async fn exchange(
        &self,
        request: &Request<'_>,
        token: Arc<Token>,
        permit: Permit<'a>,
    ) -> Result<Answer<'a, S>, Failure> {
        let transport = self.transport;
        let mut headers = request.headers.clone();
        headers.insert(AUTHORIZATION, token.header());
        headers.insert("x-correlation-id", transport.correlation_id.clone());
        let url = transport.url(request, &token);
        let unusable =
            |cause| Failure::new(FailureKind::Unreachable, SetupError::Http(cause).to_string());
        let line = transport.pools.line().map_err(unusable)?;
        line.keep_witness();
        // The first call for `/health` opens the witness.
        let client =
            if request.is_about_the_workspace() { &line.pool.ordinary } else { &line.pool.witness };
        let builder = client.request(request.method.clone(), url).headers(headers);
        let silence = request.silence.unwrap_or(transport.config.timeout);
        let response = self.transmit(builder, request, silence, &line).await?;
        let (route, sink) = (request.route, self.sink);
        Ok(Answer { response, route, token, silence, transport, line, sink, permit, large: None })
    }

    /// Sends the body, if there is one, and waits for the head of the answer.
    async fn transmit(
        &self,
        mut builder: RequestBuilder,
        request: &Request<'_>,
        silence: Duration,
        line: &Line,
    ) -> Result<Response, Failure> {
        let origin = &self.transport.origin;
        let progress = Arc::new(Progress::default());
        if let Some(payload) = &request.payload {
            builder =
                builder.header(CONTENT_LENGTH, payload.size()).body(payload.body(progress.clone()));
        }
        let unseen = request.payload.as_ref().map_or(0, Payload::size).min(UNSEEN_BYTES);
        let wait = silence.saturating_add(Duration::from_secs(unseen / SLOW_UPLINK));
        let is_witness = !request.is_about_the_workspace();
        let mut sending = pin!(builder.send());
        let sent = loop {
            tokio::select! {
                biased;
                sent = &mut sending => break sent,
                moved = timeout(wait, progress.moved.notified()) => match moved {
                    // A body that fits the socket's buffer is taken even when nobody listens.
                    Ok(()) if progress.is_past_first_chunk() => self.sink.advanced(),
                    Ok(()) => {}
                    Err(_) => {
                        line.retire();
                        return Err(refusal::deadline(origin, request.route, wait));
                    }
                },
                () = line.fallen_silent(), if !is_witness => return Err(fallen_silent(origin)),
                () = line.outrun(), if is_witness => return Err(fallen_silent(origin)),
            }
        };
        sent.map_err(|error| match progress.failure.get() {
            Some(of_the_body) => of_the_body.clone(),
            None => refusal::unreachable(origin, error),
        })
    }
}

fn fallen_silent(origin: &str) -> Failure {
    let message = format!(
        "the connection to {origin} fell silent, as it does after a resume; trying a new one"
    );
    Failure::new(FailureKind::Unreachable, message)
}

/// Runs work that blocks, or takes long, on a thread of its own.
pub async fn off_runtime<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(value) => value,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        // The runtime is shutting down, and will drop this task too.
        Err(_) => std::future::pending().await,
    }
}
