//! Trading a refresh token for a new pair. The endpoint is not the service, and gets no bearer token.

use std::time::Duration;

use reqwest::Url;
use serde_json::json;

use super::{
    Token,
    file::{Fields, MAX_BYTES, first},
};
use crate::{
    Failure, FailureKind, SetupError,
    refusal::{self, REFRESH, Refusal},
    transport::{Dialer, off_runtime, parse_object},
};

/// Every call waits for the refresh, so it gets less time than they do.
const TIMEOUT: Duration = Duration::from_secs(10);

/// The new access token, and all that was issued with it.
pub async fn exchange(url: Url, refresh_token: &str) -> Result<(Token, Fields), Failure> {
    let issued = parse_object(REFRESH, &post(url, refresh_token).await?)?;
    let token = first(&issued, &["accessToken"]).and_then(Token::new);
    match (token, first(&issued, &["refreshToken"])) {
        (Some(token), Some(_)) => Ok((token, issued)),
        _ => Err(refusal::malformed(REFRESH, "lacks one of the two tokens")),
    }
}

/// The body of a successful answer.
async fn post(url: Url, refresh_token: &str) -> Result<Vec<u8>, Failure> {
    let origin = url.origin().ascii_serialization();
    let target = url.clone();
    let http = off_runtime(move || Dialer::new(&target)?.client(Duration::ZERO)).await.map_err(
        |cause| Failure::new(FailureKind::Rejected, SetupError::Http(cause).to_string()),
    )?;
    let lost = |error| refusal::unreachable(&origin, error);
    let request = http.post(url).timeout(TIMEOUT).json(&json!({ "refreshToken": refresh_token }));
    let mut response = request.send().await.map_err(lost)?;
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(lost)? {
        body.extend_from_slice(&chunk);
        if body.len() > MAX_BYTES {
            return Err(refusal::oversized(REFRESH, "bytes", MAX_BYTES));
        }
    }
    if !response.status().is_success() {
        let refusal = Refusal::read(response.status().as_u16(), response.headers(), &body);
        return Err(refusal.into_failure(REFRESH, refresh_token));
    }
    Ok(body)
}
