//! One HTTP exchange: its turn, its token and its time limit.
//!
//! Time limits are on silence. Waiting for a turn, or for a slow consumer, does not count.

mod answer;
mod gauge;
mod http;
mod pool;
mod proxy;
mod request;
mod stall;
mod trust;

use std::{collections::HashSet, pin::pin, sync::Arc, time::Duration};

use jiff::Timestamp;
use reqwest::{
    Method, RequestBuilder, Response, StatusCode, Url,
    header::{AUTHORIZATION, CONTENT_LENGTH, DATE, HeaderValue, UPGRADE},
};
use serde::de::DeserializeOwned;
use tokio::{
    sync::Mutex,
    time::{Instant, MissedTickBehavior, interval_at},
};

pub use self::{
    answer::{Answer, LARGE_BYTES, check_values, parse_object},
    gauge::Readings,
    http::{Dialer, http_url},
    pool::Line,
    request::Request,
};
use self::{gauge::Gauge, pool::Pools, stall::StallDetector};
use super::{
    ClientConfig, Failure, FailureKind, SetupError, Sink,
    credentials::{Credentials, Token},
    limiter::{Limiter, Permit},
    modes::Finder,
    operations::Listeners,
    payload::{Payload, Progress},
    refusal,
};

/// A request that has no answer yet is looked at this often, or eight times in a shorter limit.
const LOOK_EVERY: Duration = Duration::from_millis(500);

pub struct Transport {
    pub config: ClientConfig,
    pub credentials: Arc<Credentials>,
    pub listeners: Listeners,
    pub gauge: Gauge,
    pub modes: Finder,
    /// The latest `Date` of a reply that the service itself has given.
    pub last_date: parking_lot::Mutex<Option<Timestamp>>,
    /// The kinds of request whose last took longer than the ordinary limit.
    slow: parking_lot::Mutex<HashSet<(Method, &'static str)>>,
    base: Url,
    /// The service's name in messages: no path, query or password.
    origin: String,
    pub pools: Arc<Pools>,
    pub correlation_id: HeaderValue,
    limiter: Limiter,
    /// Locked by the one answer that may hold much memory.
    pub large_answer: Arc<Mutex<()>>,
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
        let pools = Dialer::new(&base).and_then(|dialer| Pools::new(dialer, health));
        Ok(Self {
            credentials: Arc::new(Credentials::load(&config.credentials)?),
            listeners: Listeners::default(),
            gauge: Gauge::default(),
            modes: Finder::default(),
            last_date: parking_lot::Mutex::default(),
            slow: parking_lot::Mutex::default(),
            origin: base.origin().ascii_serialization(),
            pools: pools.map_err(SetupError::Http)?,
            correlation_id: correlation_id
                .parse()
                .map_err(|_| SetupError::Header("correlation id"))?,
            limiter: Limiter::new(config.concurrency),
            large_answer: Arc::default(),
            base,
            config,
        })
    }

    fn note_date(&self, response: &Response) {
        // An error page may be a proxy's, with a clock of its own.
        let date = response.headers().get(DATE).filter(|_| !response.status().is_server_error());
        let date = date.and_then(|date| httpdate::parse_http_date(date.to_str().ok()?).ok());
        let mut last = self.last_date.lock();
        *last = date.and_then(|date| date.try_into().ok()).max(*last);
    }

    fn url(&self, request: &Request<'_>, token: &Token, fork: Option<&str>) -> Url {
        let mut url = self.base.clone();
        let mut segments = url.path_segments_mut().expect("an HTTP URL has a path");
        segments.pop_if_empty();
        if request.is_about_the_workspace() {
            segments.extend(["v1", "workspaces", &self.config.workspace]);
        }
        segments.extend(request.route.split('/')).extend(request.ids);
        drop(segments);
        let in_query = request.token_in_query.then_some(("token", token.secret()));
        let added = in_query.into_iter().chain(fork.map(|fork| ("forkId", fork)));
        url.query_pairs_mut().clear().extend_pairs(request.query.iter().copied().chain(added));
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
    pub fork: Option<&'a str>,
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
        headers.entry("x-correlation-id").or_insert(transport.correlation_id.clone());
        let url = transport.url(request, &token, self.fork);
        let unusable =
            |cause| Failure::new(FailureKind::Unreachable, SetupError::Http(cause).to_string());
        let line = transport.pools.line().map_err(unusable)?;
        line.keep_witness();
        let client = if headers.contains_key(UPGRADE) {
            &line.single_use().map_err(unusable)?
        } else if request.is_about_the_workspace() {
            &line.pool.ordinary
        } else {
            // The first call for `/health` opens the witness.
            &line.pool.witness
        };
        let builder = client.request(request.method.clone(), url).headers(headers);
        let began = Instant::now();
        let response = self.transmit(builder, request, &line).await?;
        line.note_answer();
        transport.gauge.note_head(began.elapsed());
        transport.note_date(&response);
        let silence = request.silence.unwrap_or(transport.config.timeout);
        let (route, sink) = (request.route, self.sink);
        Ok(Answer { response, route, token, silence, transport, line, sink, permit, large: None })
    }

    /// Sends the body, if there is one, and waits for the head of the answer.
    async fn transmit(
        &self,
        mut builder: RequestBuilder,
        request: &Request<'_>,
        line: &Line,
    ) -> Result<Response, Failure> {
        let origin = &self.transport.origin;
        let progress = Arc::new(Progress::default());
        if let Some(payload) = &request.payload {
            builder =
                builder.header(CONTENT_LENGTH, payload.size()).body(payload.body(progress.clone()));
        }
        let (transport, kind) = (self.transport, (request.method.clone(), request.route));
        let ordinary = transport.config.timeout;
        let is_first_try = request.has_short_first_try && !transport.slow.lock().contains(&kind);
        let limit = request.silence.filter(|_| !is_first_try).unwrap_or(ordinary);
        let mut stall = StallDetector::new(request.payload.as_ref().map_or(0, Payload::size));
        let gap = (limit / 8).clamp(Duration::from_millis(1), LOOK_EVERY);
        let mut looks = interval_at(Instant::now() + gap, gap);
        looks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let is_witness = !request.is_about_the_workspace();
        let in_vain = || async move {
            if is_witness { line.outrun().await } else { line.fallen_silent().await }
        };
        let (mut sending, mut given_up) = (pin!(builder.send()), pin!(in_vain()));
        let sent = loop {
            tokio::select! {
                biased;
                sent = &mut sending => break sent,
                () = progress.moved.notified() => {
                    stall.note_movement();
                    given_up.set(in_vain());
                }
                () = &mut given_up => return Err(fallen_silent(origin)),
                _ = looks.tick() => {
                    stall.look_at_sockets().await;
                    let silence = stall.silence(progress.handed());
                    // A first try counts too: a run with the same patience must live to see the second.
                    if silence < gap || is_first_try {
                        self.sink.advanced();
                    }
                    if silence >= limit {
                        transport.slow.lock().insert(kind);
                        line.retire();
                        return Err(refusal::deadline(origin, request.route, limit));
                    }
                }
            }
        };
        if sent.is_ok() && stall.silence(progress.handed()) < ordinary {
            transport.slow.lock().remove(&kind);
        }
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
