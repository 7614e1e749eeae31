//! Reading the body of an answer, within limits on silence and on memory.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use serde::de::DeserializeOwned;
use tokio::{sync::MutexGuard, time::timeout};

use super::{Line, Transport, fallen_silent};
use crate::{
    Failure, FailureKind, Sink, credentials::Token, limiter::Permit, refusal, refusal::Refusal,
};

/// A page of 1,000 entries with the longest paths is about 4 MiB.
const MAX_PAGE_BYTES: usize = 16 << 20;
/// Such a page has about 15,000. Two bytes of JSON can take hundreds in memory, once they are a value.
const MAX_VALUES: usize = 250_000;
/// The largest real error carries a preview of 4,000 bytes.
const MAX_ERROR_BYTES: usize = 64 << 10;
/// Only one answer at a time may hold more than this, so that limits do not add up across requests.
pub const LARGE_BYTES: usize = 8 << 20;

/// Holds its place among the requests in flight until it is dropped.
pub struct Answer<'a, S> {
    pub response: reqwest::Response,
    pub route: &'static str,
    /// The token that was sent, to be kept out of whatever is quoted.
    pub token: Arc<Token>,
    pub line: Line,
    pub(super) silence: Duration,
    pub(super) transport: &'a Transport,
    pub(super) sink: &'a S,
    pub(super) permit: Permit<'a>,
    pub(super) large: Option<MutexGuard<'a, ()>>,
}

impl<S: Sink> Answer<'_, S> {
    /// The next piece of the body. Dropping the future loses nothing.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>, Failure> {
        let origin = &self.transport.origin;
        let waited = tokio::select! {
            biased;
            waited = timeout(self.silence, self.response.chunk()) => waited,
            () = self.line.fallen_silent() => return Err(fallen_silent(origin)),
        };
        let chunk = waited
            .inspect_err(|_| self.line.retire())
            .map_err(|_| refusal::deadline(origin, self.route, self.silence))?
            .map_err(|error| {
                refusal::malformed(
                    self.route,
                    format!("broke off ({})", refusal::root_cause(error)),
                )
            })?;
        self.line.note_answer();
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
        let began = Instant::now();
        let body = self.body(MAX_PAGE_BYTES).await?;
        self.transport.gauge.note_body(&self.response, body.len(), began.elapsed());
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

    /// Reads an error answer, and slows all requests down if it asks for that.
    pub(super) async fn refusal(mut self) -> Failure {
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
    check_values(route, json)?;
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

/// Refuses JSON that would take far more memory than its length suggests.
pub fn check_values(route: &str, json: &[u8]) -> Result<(), Failure> {
    let (mut values, mut rest) = (0, json);
    while values + rest.len() > MAX_VALUES
        && let Some((byte, after)) = rest.split_first()
    {
        rest = if *byte == b'"' { after_string(after) } else { after };
        values += usize::from(matches!(byte, b',' | b'[' | b'{'));
        if values > MAX_VALUES {
            return Err(refusal::oversized(route, "JSON values", MAX_VALUES));
        }
    }
    Ok(())
}

fn after_string(mut rest: &[u8]) -> &[u8] {
    while let Some(at) = memchr::memchr2(b'"', b'\\', rest) {
        if rest[at] == b'"' {
            return &rest[at + 1..];
        }
        rest = rest.get(at + 2..).unwrap_or_default();
    }
    &[]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_values_outside_strings_count() {
        let passes = |start: &str, commas: usize| {
            check_values("route", (start.to_owned() + &"0,".repeat(commas)).as_bytes()).is_ok()
        };
        assert!(passes("[", MAX_VALUES - 1) && !passes("[", MAX_VALUES));
        assert!(passes(r#"["\""#, MAX_VALUES) && !passes(r#"["\\""#, MAX_VALUES));
    }
}
