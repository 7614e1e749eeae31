//! The credentials file: a JSON object or a bare token, which something else may rotate at any time.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use jiff::Timestamp;
use serde_json::{Map, Value, json};

use super::{Token, Unrenewed};
use crate::remote::{
    Failure, FailureKind, SetupError,
    refusal::{self, Refusal},
    transport::{http_client, http_url, off_runtime, parse_object},
};

/// A real file, or a refresh's answer, is a few kilobytes.
const MAX_BYTES: usize = 1 << 20;
const REFRESH_TIMEOUT: Duration = Duration::from_secs(10);
const REFRESH: &str = "token refresh";

const TOKEN_KEYS: [&str; 3] = ["token", "accessToken", "relayfileToken"];
const REFRESH_TOKEN_KEYS: [&str; 2] = ["refreshToken", "relayfileRefreshToken"];
const EXPIRY_KEYS: [&str; 4] = [
    "accessTokenExpiresAt",
    "relayfileTokenExpiresAt",
    "refreshTokenExpiresAt",
    "relayfileRefreshTokenExpiresAt",
];
/// What is kept of a refresh's answer.
const ISSUED_KEYS: [&str; 5] = [
    "accessToken",
    "refreshToken",
    "accessTokenExpiresAt",
    "refreshTokenExpiresAt",
    "delegationNotAfter",
];

type Fields = Map<String, Value>;

pub struct CredentialsFile {
    path: PathBuf,
    user_agent: String,
    /// The file as last read or written.
    on_disk: Fields,
    /// Ahead of `on_disk` when a refreshed pair could not be saved.
    fields: Fields,
}

impl CredentialsFile {
    pub fn open(path: &Path, user_agent: &str) -> Result<(Self, Token), String> {
        let fields = read(path)?;
        let token = tokens(&fields)?.swap_remove(0);
        Ok((
            Self {
                path: path.to_owned(),
                user_agent: user_agent.to_owned(),
                on_disk: fields.clone(),
                fields,
            },
            token,
        ))
    }

    /// A token to use instead of `refused`: another from the file, or else a refreshed one.
    pub async fn successor(&mut self, refused: &str) -> Result<Token, Unrenewed> {
        let path = self.path.clone();
        let fields = off_runtime(move || read(&path)).await.map_err(|cause| self.broken(&cause))?;
        if fields != self.on_disk {
            (self.on_disk, self.fields) = (fields.clone(), fields);
        }
        let mut others = tokens(&self.fields).map_err(|cause| self.broken(&cause))?;
        let tried = others.iter().rposition(|token| token.secret == refused).map_or(0, |at| at + 1);
        let untried = others.split_off(tried);
        let Some(refresh_token) = first(&self.fields, &REFRESH_TOKEN_KEYS).map(str::to_owned)
        else {
            let other = untried
                .into_iter()
                .chain(others)
                .filter(|token| token.secret != refused)
                .min_by_key(is_expired);
            return other.ok_or(Unrenewed::NothingNewer);
        };
        match untried.into_iter().find(|token| !is_expired(token)) {
            Some(token) => Ok(token),
            None => self.refresh(&refresh_token).await,
        }
    }

    async fn refresh(&mut self, refresh_token: &str) -> Result<Token, Unrenewed> {
        let by_base = first(&self.fields, &["relayauthUrl"])
            .map(|base| format!("{}/v1/tokens/refresh", base.trim_end_matches('/')));
        let url = first(&self.fields, &["refreshUrl"]).or(by_base.as_deref());
        let url = url.ok_or_else(|| {
            self.broken("it has a refresh token but no refreshUrl or relayauthUrl")
        })?;
        let url = http_url(url)
            .map_err(|cause| self.broken(&format!("its refresh URL is not usable: {cause}")))?;
        let (token, issued) =
            exchange(url, &self.user_agent, refresh_token).await.map_err(|failure| {
                if failure.is_transient() {
                    Unrenewed::Postponed(failure)
                } else {
                    Unrenewed::Broken(failure.message)
                }
            })?;
        self.adopt(issued).await;
        Ok(token)
    }

    async fn adopt(&mut self, issued: Fields) {
        // A leftover alias would win at the next start.
        for key in TOKEN_KEYS.iter().chain(&REFRESH_TOKEN_KEYS).chain(&EXPIRY_KEYS) {
            self.fields.remove(*key);
        }
        self.fields
            .extend(issued.into_iter().filter(|(key, _)| ISSUED_KEYS.contains(&key.as_str())));
        self.fields.insert("updatedAt".to_owned(), json!(Timestamp::now()));
        let (path, fields) = (self.path.clone(), self.fields.clone());
        match off_runtime(move || write(&path, &fields)).await {
            Ok(()) => self.on_disk = self.fields.clone(),
            Err(error) => tracing::warn!(
                "cannot save the refreshed token to {:?}: {error}; make its folder writable, or the next start will fail",
                self.path
            ),
        }
    }

    fn broken(&self, cause: &str) -> Unrenewed {
        Unrenewed::Broken(
            SetupError::Credentials { path: self.path.clone(), cause: cause.to_owned() }
                .to_string(),
        )
    }
}

/// Trades a refresh token for a new pair.
async fn exchange(
    url: reqwest::Url,
    user_agent: &str,
    refresh_token: &str,
) -> Result<(Token, Fields), Failure> {
    let origin = url.origin().ascii_serialization();
    let (target, user_agent) = (url.clone(), user_agent.to_owned());
    let http = off_runtime(move || http_client(&target, &user_agent)).await.map_err(|cause| {
        Failure::new(FailureKind::Rejected, SetupError::Http(cause).to_string())
    })?;
    let lost = |error| refusal::unreachable(&origin, error);
    let request =
        http.post(url).timeout(REFRESH_TIMEOUT).json(&json!({ "refreshToken": refresh_token }));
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
    let issued = parse_object(REFRESH, &body)?;
    let token = first(&issued, &["refreshToken"])
        .and(first(&issued, &["accessToken"]))
        .and_then(Token::new);
    Ok((token.ok_or_else(|| refusal::malformed(REFRESH, "lacks one of the two tokens"))?, issued))
}

fn is_expired(token: &Token) -> bool {
    token.grants.expires_at().is_some_and(|time| time <= Timestamp::now())
}

fn non_blank<'a>(fields: &'a Fields, keys: &[&str]) -> impl Iterator<Item = &'a str> {
    keys.iter()
        .filter_map(|key| fields.get(*key)?.as_str())
        .map(str::trim)
        .filter(|text| !text.is_empty())
}

fn first<'a>(fields: &'a Fields, keys: &[&str]) -> Option<&'a str> {
    non_blank(fields, keys).next()
}

/// At least one token, in order of precedence.
fn tokens(fields: &Fields) -> Result<Vec<Token>, String> {
    match non_blank(fields, &TOKEN_KEYS).map(Token::new).collect::<Option<Vec<_>>>() {
        None => Err("its token contains spaces or other characters that no token has".to_owned()),
        Some(tokens) if tokens.is_empty() => {
            Err(format!("it has no token under {}", TOKEN_KEYS.join(", ")))
        }
        Some(tokens) => Ok(tokens),
    }
}

fn read(path: &Path) -> Result<Fields, String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
        .map_err(|e| e.to_string())?;
    if bytes.len() > MAX_BYTES {
        return Err(format!("it is larger than {MAX_BYTES} bytes"));
    }
    let text = str::from_utf8(&bytes).map_err(|_| "it is not UTF-8; save it in that encoding")?;
    match text.trim_start_matches('\u{feff}').trim() {
        "" => Err("it is empty".to_owned()),
        json if json.starts_with(['{', '[', '"']) => match serde_json::from_str(json) {
            Ok(Value::Object(fields)) => Ok(fields),
            Ok(_) => Err(r#"it is not a JSON object like {"token": "..."}"#.to_owned()),
            Err(error) => Err(format!("it is not valid JSON: {error}")),
        },
        bare if Token::new(bare).is_some() => {
            Ok(Fields::from_iter([("token".to_owned(), bare.into())]))
        }
        _ => Err("it is neither a JSON object nor a bare token".to_owned()),
    }
}

/// Replaces the file whole, with mode 0600, through any symlink that names it.
fn write(path: &Path, fields: &Fields) -> io::Result<()> {
    let path = fs::canonicalize(path)?;
    let folder = path.parent().ok_or(io::ErrorKind::IsADirectory)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(format!("{:#}\n", json!(fields)).as_bytes())?;
    file.as_file().sync_all()?;
    file.persist(&path)?;
    File::open(folder)?.sync_all()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn open(content: &[u8]) -> Result<String, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, content).unwrap();
        CredentialsFile::open(file.path(), "test").map(|(_, token)| token.secret)
    }

    #[test]
    fn the_token_is_found_however_the_file_was_saved() {
        for content in [
            r#"{"token":"abc","accessToken":"other"}"#,
            r#"{"token":" ","accessToken":null,"relayfileToken":"abc"}"#,
            "\u{feff}\r\n{\r\n  \"accessToken\": \" abc \"\r\n}\r\n\r\n",
            "abc\r\n",
        ] {
            assert_eq!(open(content.as_bytes()).as_deref(), Ok("abc"), "{content:?}");
        }
    }

    #[test]
    fn a_bad_file_is_refused_with_its_cause_and_without_its_content() {
        for (content, cause) in [
            (&b" \n"[..], "empty"),
            (b"{}", "no token"),
            (b"{\"token\":\"hunter2", "not valid JSON"),
            (b"\"hunter2\"", "not a JSON object"),
            (b"token = hunter2", "neither"),
            (b"{\"token\":\"hunter2\\nX: y\"}", "characters"),
            (b"\xff\xfe{\0}\0", "UTF-8"),
        ] {
            let message = open(content).unwrap_err();
            assert!(message.contains(cause) && !message.contains("hunter2"), "{message}");
        }
    }
}
