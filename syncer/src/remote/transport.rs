//! One HTTP exchange: its turn, its token, its time limit and the size of its answer.
//!
//! Time limits are on silence. Waiting for a turn, or for a slow consumer, does not count.

use std::{net::IpAddr, pin::pin, sync::Arc, time::Duration};

use bytes::Bytes;
use reqwest::{
    Method, StatusCode, Url,
    header::{AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, HeaderMap, HeaderValue},
};
use serde::de::DeserializeOwned;
use tokio::{
    sync::{Mutex, MutexGuard},
    time::timeout,
};

use super::{
    ClientConfig, Failure, FailureKind, SetupError, Sink,
    credentials::{Credentials, Token},
    limiter::{Limiter, Permit},
    payload::{Payload, Progress},
    refusal::{self, Refusal},
};

/// A page of 1,000 entries with the longest paths is about 4 MiB.
const MAX_PAGE_BYTES: usize = 16 << 20;
/// The largest real error carries a preview of 4,000 bytes.
const MAX_ERROR_BYTES: usize = 64 << 10;
/// Only one answer at a time may hold more than this, so that limits do not add up across requests.
const LARGE_BYTES: usize = 8 << 20;
/// Below the 60 s after which common proxies drop an idle connection without a word.
const IDLE_CONNECTION: Duration = Duration::from_secs(50);
/// Socket buffers take up to this much of a request at once, and drain unseen.
const UNSEEN_BYTES: u64 = 8 << 20;
/// The pace, in bytes a second, that the time limit allows for that.
const SLOW_UPLINK: u64 = 128 << 10;

const HEALTH: &str = "health";

pub struct Transport {
    pub config: ClientConfig,
    pub credentials: Arc<Credentials>,
    base: Url,
    /// The service's name in messages: no path, query or password.
    origin: String,
    http: reqwest::Client,
    correlation_id: HeaderValue,
    limiter: Limiter,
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
        Ok(Self {
            credentials: Arc::new(Credentials::load(&config.credentials, &config.user_agent)?),
            origin: base.origin().ascii_serialization(),
            http: http_client(&base, &config.user_agent).map_err(SetupError::Http)?,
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
        if request.route != HEALTH {
            segments.extend(["v1", "workspaces", &self.config.workspace]);
        }
        segments.extend(request.route.split('/')).extend(request.id);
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

pub fn http_url(text: &str) -> Result<Url, String> {
    let url = Url::parse(text.trim()).map_err(|error| error.to_string())?;
    match url.scheme() {
        "http" | "https" => Ok(url),
        _ => Err("it does not start with http:// or https://".to_owned()),
    }
}

/// A client for `url`'s host. Blocks while it loads the system's certificates, if it needs them.
pub fn http_client(url: &Url, user_agent: &str) -> Result<reqwest::Client, String> {
    // An error only says that a provider is installed already.
    #[allow(
        deprecated,
        reason = "ring lacks post-quantum key exchange, but links statically with only a C compiler"
    )]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let mut builder = reqwest::Client::builder()
        .user_agent(user_agent)
        .tcp_nodelay(true)
        .pool_idle_timeout(IDLE_CONNECTION)
        // The default would cut an upload whose receiver merely pauses; our own limits decide.
        .tcp_user_timeout(None)
        // A redirect could carry the token elsewhere, or turn a write into a read that succeeds.
        .redirect(reqwest::redirect::Policy::none());
    if url.scheme() == "http" {
        if is_loopback(url) {
            builder = builder.no_proxy().tls_certs_only([]);
        } else if !has_tls_proxy() {
            builder = builder.tls_certs_only([]);
        }
    }
    builder.build().map_err(refusal::root_cause)
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default();
    host == "localhost"
        || host.trim_matches(['[', ']']).parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

fn has_tls_proxy() -> bool {
    let mut proxies =
        ["HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy"].into_iter().flat_map(std::env::var);
    proxies.any(|proxy| proxy.to_ascii_lowercase().starts_with("https:"))
}

pub struct Request<'a> {
    pub method: Method,
    /// Below the workspace.
    pub route: &'static str,
    /// A last path segment.
    pub id: Option<&'a str>,
    pub query: Vec<(&'static str, &'a str)>,
    pub token_in_query: bool,
    pub headers: HeaderMap,
    pub payload: Option<Payload>,
    /// Replaces the ordinary time limit.
    pub silence: Option<Duration>,
}

impl<'a> Request<'a> {
    pub fn new(method: Method, route: &'static str) -> Self {
        let (query, headers) = (Vec::new(), HeaderMap::new());
        Self {
            method,
            route,
            id: None,
            query,
            token_in_query: false,
            headers,
            payload: None,
            silence: None,
        }
    }

    pub fn health() -> Self {
        Self::new(Method::GET, HEALTH)
    }

    pub fn query(mut self, name: &'static str, value: impl Into<Option<&'a str>>) -> Self {
        self.query.extend(value.into().map(|value| (name, value)));
        self
    }

    pub fn json(mut self, payload: Payload) -> Self {
        self.headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        Self { payload: Some(payload), ..self }
    }

    pub fn silence(self, silence: Duration) -> Self {
        Self { silence: Some(silence), ..self }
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
        let mut builder =
            transport.http.request(request.method.clone(), transport.url(request, &token));
        let silence = request.silence.unwrap_or(transport.config.timeout);
        let mut wait = silence;
        let progress = Arc::new(Progress::default());
        if let Some(payload) = &request.payload {
            headers.insert(CONTENT_LENGTH, payload.size().into());
            builder = builder.body(payload.body(progress.clone()));
            wait = wait.saturating_add(Duration::from_secs(
                payload.size().min(UNSEEN_BYTES) / SLOW_UPLINK,
            ));
        }
        let mut sending = pin!(builder.headers(headers).send());
        let sent = loop {
            tokio::select! {
                biased;
                sent = &mut sending => break sent,
                moved = timeout(wait, progress.moved.notified()) => match moved {
                    // A body that fits the socket's buffer is taken even when nobody listens.
                    Ok(()) if progress.is_past_first_chunk() => self.sink.advanced(),
                    Ok(()) => {}
                    Err(_) => return Err(refusal::deadline(&transport.origin, request.route, wait)),
                },
            }
        };
        let response = sent.map_err(|error| {
            progress
                .failure
                .get()
                .cloned()
                .unwrap_or_else(|| refusal::unreachable(&transport.origin, error))
        })?;
        Ok(Answer {
            response,
            route: request.route,
            token,
            silence,
            transport,
            sink: self.sink,
            permit,
            large: None,
        })
    }
}

/// Holds its place among the requests in flight until it is dropped.
pub struct Answer<'a, S> {
    pub response: reqwest::Response,
    pub route: &'static str,
    /// The token that was sent, to be kept out of whatever is quoted.
    pub token: Arc<Token>,
    silence: Duration,
    transport: &'a Transport,
    sink: &'a S,
    permit: Permit<'a>,
    large: Option<MutexGuard<'a, ()>>,
}

impl<S: Sink> Answer<'_, S> {
    /// The next piece of the body. Dropping the future loses nothing.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>, Failure> {
        let chunk = timeout(self.silence, self.response.chunk())
            .await
            .map_err(|_| refusal::deadline(&self.transport.origin, self.route, self.silence))?
            .map_err(|error| {
                refusal::malformed(
                    self.route,
                    format!("broke off ({})", refusal::root_cause(error)),
                )
            })?;
        if self.response.status().is_success() {
            self.sink.advanced();
        }
        Ok(chunk)
    }

    /// Declares how many bytes of the body are in memory, and waits for room if that is many.
    pub async fn hold(&mut self, bytes: usize) {
        if bytes <= LARGE_BYTES {
            self.large = None;
        } else if self.large.is_none() {
            self.large = Some(self.transport.large_answer.lock().await);
        }
    }

    pub async fn json<T: DeserializeOwned>(mut self) -> Result<T, Failure> {
        let body = self.body(MAX_PAGE_BYTES).await?;
        parse_object(self.route, &body)
    }

    async fn body(&mut self, limit: usize) -> Result<Vec<u8>, Failure> {
        let mut body = Vec::new();
        while let Some(chunk) = self.chunk().await? {
            if body.len() + chunk.len() > limit {
                return Err(refusal::oversized(self.route, "bytes", limit));
            }
            body.extend_from_slice(&chunk);
            self.hold(body.len()).await;
        }
        Ok(body)
    }

    async fn refusal(mut self) -> Failure {
        // The status says enough when the body cannot be had.
        let body = self.body(MAX_ERROR_BYTES).await.unwrap_or_default();
        let status = self.response.status().as_u16();
        let failure = Refusal::read(status, self.response.headers(), &body)
            .into_failure(self.route, self.token.secret());
        if failure.kind == FailureKind::Throttled {
            self.permit.throttled();
        }
        // The brake on deletes concerns nothing else, so the caller applies it.
        if let Some(pause) = failure.retry_after.filter(|_| !failure.brakes_deletes()) {
            self.transport.limiter.pause(pause);
        }
        failure
    }
}

/// Parses a JSON object, and not the array that serde would also take for a struct.
pub fn parse_object<T: DeserializeOwned>(route: &str, json: &[u8]) -> Result<T, Failure> {
    let fault = match json.trim_ascii_start().first() {
        None => "is empty",
        // The parser's own message may quote the reply, at any length.
        Some(b'{') => match serde_json::from_slice(json) {
            Ok(value) => return Ok(value),
            Err(error) if error.is_eof() => "is cut short",
            Err(error) if error.is_data() => "lacks a field, or has one of the wrong type",
            Err(_) => "is not valid JSON",
        },
        Some(_) => "is not a JSON object",
    };
    Err(refusal::malformed(route, fault))
}

/// Runs work that blocks, or takes long, on a thread of its own.
pub async fn off_runtime<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await.map_err(tokio::task::JoinError::try_into_panic) {
        Ok(value) => value,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and will drop this task too.
        Err(Err(_)) => std::future::pending().await,
    }
}
