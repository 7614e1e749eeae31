//! Turns what went wrong on the wire into a [`Failure`]: its kind, and one line for people.
//!
//! The service's text is untrusted. It reaches a message only through [`quote`].

use std::{
    error::Error,
    fmt::Display,
    time::{Duration, SystemTime},
};

use reqwest::header::{HeaderMap, HeaderName, LOCATION, RETRY_AFTER};
use serde::Deserialize;
use serde_json::Value;

use super::{BREAKS_SCHEMA, Failure, FailureKind};

/// Room for any real sentence, and little enough for one log line.
const MAX_QUOTE_CHARS: usize = 300;
/// A service that needs longer will say so again; a mistaken header must not stop a mount for a day.
const MAX_PAUSE: Duration = Duration::from_secs(60);
/// The code given to a connection that was made and then closed without an answer.
pub const CONNECTION_LOST: &str = "connection_lost";

pub const SEALS: &str = "sync/checkpoint-seals";
/// Stands for the route at whatever address the credentials file gives.
pub const REFRESH: &str = "token refresh";
/// Stands for the route in the refusal of one item of a batch.
pub const ITEM: &str = "one file of a batch";

/// The service's error envelope, for a request or for one item of a batch.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Refusal {
    status: Option<u16>,
    code: Option<String>,
    message: Option<String>,
    #[serde(skip)]
    retry_after: Option<Duration>,
}

impl Refusal {
    /// Reads an error answer, which a proxy may have written.
    pub fn read(status: u16, headers: &HeaderMap, body: &[u8]) -> Self {
        let header = |name: HeaderName| headers.get(name).and_then(|value| value.to_str().ok());
        let json: Value = serde_json::from_slice(body).unwrap_or_default();
        let envelope = if json["error"].is_object() { &json["error"] } else { &json };
        let plain = str::from_utf8(body)
            .ok()
            .filter(|text| json.is_null() && !text.trim_start().starts_with('<'));
        let target = header(LOCATION).and_then(|url| url.split('?').next());
        let message = target.or(envelope["message"].as_str()).or(json["error"].as_str()).or(plain);
        let in_body = [envelope, &envelope["details"]]
            .into_iter()
            .find_map(|at| at["retryAfterSeconds"].as_f64());
        Self {
            status: Some(status),
            code: envelope["code"].as_str().map(str::to_owned),
            message: message.map(str::to_owned),
            retry_after: header(RETRY_AFTER)
                .and_then(parse_retry_after)
                .or(in_body.and_then(seconds))
                .filter(|_| status == 429 || status >= 500),
        }
    }

    pub fn into_failure(mut self, route: &str, secret: &str) -> Failure {
        // Said of a whole request, this code is about its form and not about a file's bytes.
        if route == ITEM && self.code.as_deref() == Some("validation_error") {
            self.code = Some(BREAKS_SCHEMA.into());
        }
        let status = self.status.unwrap_or_else(|| status_of_item(self.code.as_deref()));
        let kind = self.kind(status, route);
        let code = self.code.map(|code| quote(&code, secret));
        let sentence =
            self.message.map(|text| quote(&text, secret)).filter(|text| !text.is_empty());
        let label = [self.status.map(|status| format!("HTTP {status}")), code.clone()];
        let label = label.into_iter().flatten().collect::<Vec<_>>().join(" ");
        let (cause, remedy) = wording(kind, status, route);
        let message = format!(
            "{cause} ({route}, {label}): {}; {remedy}",
            sentence.as_deref().unwrap_or("no reason given")
        );
        Failure { kind, status: Some(status), code, message, retry_after: self.retry_after }
    }

    fn kind(&self, status: u16, route: &str) -> FailureKind {
        match (status, self.code.as_deref()) {
            (401, _) => FailureKind::Unauthorized,
            (429, _) => FailureKind::Throttled,
            // These two stand between us and the service, and so are no verdict on a file.
            (407, _) => FailureKind::Unreachable,
            (300..=399, _) => FailureKind::Unsupported,
            (410, _) | (_, Some("cursor_expired" | "invalid_cursor")) if route != "fs/file" => {
                FailureKind::CursorExpired
            }
            (413, _) | (_, Some("bulk_read_response_too_large")) => FailureKind::TooLarge,
            (403, _) => FailureKind::Forbidden,
            (404, Some("not_found" | "file_not_found")) if self.names_a_missing_item(route) => {
                FailureKind::NotFound
            }
            (404 | 405 | 501, _) => FailureKind::Unsupported,
            (409 | 412, _) => FailureKind::Conflict,
            (408 | 425 | 500.., _) => FailureKind::Unavailable,
            _ => FailureKind::Rejected,
        }
    }

    /// The same code stands for an unknown route or workspace, which must never read as a deletion.
    fn names_a_missing_item(&self, route: &str) -> bool {
        let message = self.message.as_deref().unwrap_or_default().to_ascii_lowercase();
        let about_something_else =
            message.split(' ').take(3).any(|word| matches!(word, "route" | "workspace"));
        matches!(route, "fs/file" | "ops" | ITEM) && !about_something_else
    }
}

/// Items of a bulk write have a code and no status.
fn status_of_item(code: Option<&str>) -> u16 {
    match code.unwrap_or_default() {
        "forbidden" => 403,
        "not_found" => 404,
        "conflict" | "revision_conflict" => 409,
        "payload_too_large" => 413,
        "rate_limited" | "workspace_busy" | "queue_full" => 429,
        code if code.starts_with("invalid_")
            || code.starts_with("schema_")
            || code == "bad_request" =>
        {
            400
        }
        // A write is not given up for a reason that we do not understand.
        _ => 500,
    }
}

/// The cause and the remedy.
fn wording(kind: FailureKind, status: u16, route: &str) -> (&'static str, &'static str) {
    use FailureKind::*;
    match (kind, route) {
        (Throttled, _) => {
            ("the service is rate limiting us", "wait, or run fewer mounts on this workspace")
        }
        (Unavailable, _) => ("the service is failing", "try again later, or ask its operator"),
        (Unreachable, _) => ("the proxy refused us", "check the password in the proxy variables"),
        (_, REFRESH) => ("the token could not be refreshed", "replace the credentials file"),
        (Unauthorized, _) => (
            "unauthorized: the service refused the token",
            "give a fresh one with --token, --token-file or --creds-file",
        ),
        (Forbidden, _) => {
            ("access is forbidden", "check the token's workspace and scopes, and the path's ACL")
        }
        (NotFound, _) => ("not found on the service", "it may have been deleted"),
        (Conflict, SEALS) => (
            "the service refused the seal",
            "stop other writers, and use a generation above the last",
        ),
        (Conflict, _) => ("the file changed on the service", "it will be compared again"),
        (TooLarge, _) => {
            ("too large for the service", "make it smaller, or raise the service's limit")
        }
        (CursorExpired, _) => {
            ("the service no longer knows our position", "the tree will be compared again")
        }
        (Unsupported, _) if (300..400).contains(&status) => {
            ("redirects are not followed", "give the final address as --base-url")
        }
        (Unsupported, SEALS) => ("the route is not served", "use a service that issues seals"),
        (Unsupported, _) => ("the route is not served", "check --base-url and --workspace"),
        _ => ("the service rejected the request", "a repeat will not help until that is put right"),
    }
}

fn parse_retry_after(text: &str) -> Option<Duration> {
    match text.trim().parse() {
        Ok(count) => seconds(count),
        Err(_) => {
            let time = httpdate::parse_http_date(text).ok()?;
            Some(time.duration_since(SystemTime::now()).unwrap_or_default().min(MAX_PAUSE))
        }
    }
}

fn seconds(count: f64) -> Option<Duration> {
    (count >= 0.0).then(|| Duration::from_secs_f64(count.min(MAX_PAUSE.as_secs_f64())))
}

/// Makes untrusted text fit for a log: one line, of bounded length, without `secret`.
pub fn quote(text: &str, secret: &str) -> String {
    // Anything shorter is no secret, and would be found inside ordinary words.
    let text = if secret.len() < 8 { text.to_owned() } else { text.replace(secret, "[token]") };
    let mut line = String::new();
    for (count, letter) in text.trim().chars().enumerate() {
        match letter {
            _ if count == MAX_QUOTE_CHARS => return line + "...",
            '"' | '\'' | '\\' => line.push(letter),
            _ => line.extend(letter.escape_debug()),
        }
    }
    line
}

/// The innermost cause, which is the one that people can act on. Never the URL, which may hold a token.
pub fn root_cause(error: reqwest::Error) -> String {
    let error = error.without_url();
    let causes = std::iter::successors(Some(&error as &dyn Error), |&error| error.source());
    quote(&causes.last().map(ToString::to_string).unwrap_or_default(), "")
}

pub fn unreachable(origin: &str, error: reqwest::Error) -> Failure {
    if !error.is_connect() {
        let message =
            format!("lost the connection to {origin}: {}; check the network", root_cause(error));
        return Failure {
            code: Some(CONNECTION_LOST.to_owned()),
            ..Failure::new(FailureKind::Unreachable, message)
        };
    }
    let cause = root_cause(error);
    let remedy = if cause.contains("certificate") {
        "for a private authority, point SSL_CERT_FILE at its certificate"
    } else {
        "check --base-url, the network, HTTPS_PROXY and HTTP_PROXY"
    };
    Failure::new(FailureKind::Unreachable, format!("cannot reach {origin}: {cause}; {remedy}"))
}

pub fn deadline(origin: &str, route: &str, silence: Duration) -> Failure {
    let cause = format!(
        "i/o timeout: our own deadline passed after {silence:?} of silence from {origin} ({route})"
    );
    Failure::new(FailureKind::Deadline, format!("{cause}; check the service, or raise the timeout"))
}

/// `fault` completes "the reply ...".
pub fn malformed(route: &str, fault: impl Display) -> Failure {
    let remedy = "if this lasts, check --base-url and any proxy on the way";
    Failure::new(
        FailureKind::Malformed,
        format!("malformed answer: the reply to {route} {fault}; {remedy}"),
    )
}

/// Reports a failure that concerns only the path as that item's, the way the bulk routes do.
pub fn for_one_path<T>(outcome: Result<T, Failure>) -> Result<Result<T, Failure>, Failure> {
    match outcome {
        Err(failure) if !failure.concerns_the_path() => Err(failure),
        outcome => Ok(outcome),
    }
}

/// A reply past a limit that no sound one reaches.
pub fn oversized(route: &str, unit: &str, limit: usize) -> Failure {
    malformed(route, format!("is too large: it passes the limit of {limit} {unit}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn failure(route: &str, status: u16, body: &str) -> Failure {
        Refusal::read(status, &HeaderMap::new(), body.as_bytes())
            .into_failure(route, "secret-token")
    }

    #[test]
    fn only_the_services_own_word_on_a_file_means_that_it_is_gone() {
        let gone = r#"{"code":"not_found","message":"not found"}"#;
        assert_eq!(failure("fs/file", 404, gone).kind, FailureKind::NotFound);
        for (route, body) in [
            ("fs/tree", gone),
            ("fs/file", r#"{"code":"not_found","message":"route not found"}"#),
            ("fs/file", r#"{"code":"not_found","message":"Workspace not found"}"#),
            ("fs/file", "404 page not found"),
            ("fs/file", "{}"),
        ] {
            assert_eq!(failure(route, 404, body).kind, FailureKind::Unsupported, "{route} {body}");
        }
    }

    #[test]
    fn the_services_sentence_is_one_short_line_without_the_token() {
        let body = serde_json::json!({ "message": format!("bad\n\u{1b}[2J secret-token {}", "x".repeat(9000)) });
        let message = failure("fs/tree", 403, &body.to_string()).message;
        assert!(message.contains(r"bad\n\u{1b}[2J [token] xxx"), "{message}");
        assert!(message.len() < 500);
    }

    #[test]
    fn a_pause_is_read_in_every_form_and_capped() {
        let pause = |header: Option<&str>, body: &str| {
            let headers =
                header.iter().map(|value| (RETRY_AFTER, value.parse().unwrap())).collect();
            Refusal::read(429, &headers, body.as_bytes()).retry_after.map(|pause| pause.as_secs())
        };
        assert_eq!(pause(Some("7"), ""), Some(7));
        assert_eq!(pause(Some("1e300"), ""), Some(60));
        assert_eq!(pause(Some("Fri, 31 Dec 2100 23:59:59 GMT"), ""), Some(60));
        assert_eq!(pause(Some("Sun, 06 Nov 1994 08:49:37 GMT"), ""), Some(0));
        assert_eq!(pause(Some("NaN"), r#"{"retryAfterSeconds":5}"#), Some(5));
        assert_eq!(pause(Some("-1"), ""), None);
    }
}
