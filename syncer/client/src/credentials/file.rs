//! The credentials file: a JSON object or a bare token, which something else may rotate at any time.

use std::{
    collections::HashSet,
    fs::{self, File, TryLockError},
    io::{self, Read},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use jiff::Timestamp;
use relayfile_state::files;
use serde_json::{Map, Value, json};
use tokio::time::{Instant, sleep};

use super::{Token, Unrenewed, refresh};
use crate::{
    Failure, FailureKind, SetupError,
    transport::{http_url, off_runtime},
};

/// A real file, or a refresh's answer, is a few kilobytes.
pub const MAX_BYTES: usize = 1 << 20;
/// Then the call fails, and is tried again. Longer than another mount's refresh can take.
const TURN_PATIENCE: Duration = Duration::from_secs(12);
const TURN_POLL: Duration = Duration::from_millis(20);

const TOKEN_KEYS: [&str; 3] = ["token", "accessToken", "relayfileToken"];
/// The order after a refusal. Whatever rotates the file writes `accessToken`, and may leave an old `token`.
const REREAD_TOKEN_KEYS: [&str; 3] = ["accessToken", "token", "relayfileToken"];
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

pub type Fields = Map<String, Value>;

pub struct CredentialsFile {
    path: PathBuf,
    /// Whether it may hold only a token.
    is_bare: bool,
    /// The file as last read or written.
    on_disk: Fields,
    /// Ahead of `on_disk` when a refreshed pair could not be saved.
    fields: Fields,
    /// The tokens that were refused since `fields` last changed.
    refused: HashSet<String>,
}

impl CredentialsFile {
    pub fn open(path: &Path, is_bare: bool) -> Result<(Self, Token), SetupError> {
        let unusable = |cause| unusable(path, is_bare, cause);
        let fields = read(path, is_bare).map_err(unusable)?;
        let token = tokens(&fields, &TOKEN_KEYS).map_err(unusable)?.swap_remove(0);
        let file = Self {
            path: path.to_owned(),
            is_bare,
            on_disk: fields.clone(),
            fields,
            refused: HashSet::new(),
        };
        Ok((file, token))
    }

    /// A token to use instead of `refused`: another from the file, or else a refreshed one.
    pub async fn successor(&mut self, refused: &str) -> Result<Token, Unrenewed> {
        self.reread().await?;
        let mut turn = None;
        if first(&self.fields, &REFRESH_TOKEN_KEYS).is_some() {
            turn = self.take_turn().await?;
            self.reread().await?;
        }
        let _turn = turn;
        self.refused.insert(refused.to_owned());
        let mut others =
            tokens(&self.fields, &REREAD_TOKEN_KEYS).map_err(|cause| self.broken(&cause))?;
        others.retain(|token| token.secret != refused);
        let is_promising =
            |token: &Token| !self.refused.contains(&token.secret) && !is_expired(token);
        if let Some(at) = others.iter().position(is_promising) {
            return Ok(others.swap_remove(at));
        }
        if let Some(refresh_token) = first(&self.fields, &REFRESH_TOKEN_KEYS).map(str::to_owned) {
            return self.refresh(&refresh_token).await;
        }
        // The refusals, or our clock, may have been wrong: so the round begins again.
        self.refused = HashSet::from([refused.to_owned()]);
        others.into_iter().min_by_key(is_expired).ok_or(Unrenewed::NothingNewer)
    }

    /// A refresh token works once, so all who share the file renew one after another, under the lock
    /// that upstream's CLI takes. The second then finds the first's new pair. Where no lock can be
    /// made, no pair can be saved either.
    async fn take_turn(&self) -> Result<Option<File>, Failure> {
        let path = self.path.with_added_extension("lock");
        let open = move || File::options().append(true).create(true).mode(0o600).open(path);
        let Ok(file) = off_runtime(open).await else { return Ok(None) };
        let is_taken = || matches!(file.try_lock(), Err(TryLockError::WouldBlock));
        if is_taken() {
            let waiting =
                format!("waiting for another process to renew the token in {:?}", self.path);
            tracing::info!("{waiting}");
            let deadline = Instant::now() + TURN_PATIENCE;
            while is_taken() {
                if Instant::now() >= deadline {
                    return Err(Failure::new(FailureKind::Deadline, waiting));
                }
                sleep(TURN_POLL).await;
            }
        }
        Ok(Some(file))
    }

    async fn reread(&mut self) -> Result<(), Unrenewed> {
        let (path, is_bare) = (self.path.clone(), self.is_bare);
        // A pipe can be read only once, and opening it again may wait for ever.
        let is_pipe = |path: &Path| path.metadata().is_ok_and(|it| !it.is_file());
        let read = off_runtime(move || (!is_pipe(&path)).then(|| read(&path, is_bare))).await;
        let Some(read) = read else { return Ok(()) };
        let fields = read.map_err(|cause| self.broken(&cause))?;
        if fields != self.on_disk {
            (self.on_disk, self.fields) = (fields.clone(), fields);
            self.refused.clear();
        }
        Ok(())
    }

    async fn refresh(&mut self, refresh_token: &str) -> Result<Token, Unrenewed> {
        let url = refresh_url(&self.fields).map_err(|cause| self.broken(&cause))?;
        let (token, issued) = refresh::exchange(url, refresh_token).await?;
        self.adopt(issued).await;
        Ok(token)
    }

    /// Puts a refreshed pair in the place of the old, in memory even if the file cannot be written.
    async fn adopt(&mut self, issued: Fields) {
        self.refused.clear();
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
        Unrenewed::Broken(unusable(&self.path, self.is_bare, cause.into()).to_string())
    }
}

fn unusable(path: &Path, is_bare: bool, cause: String) -> SetupError {
    match is_bare {
        true => SetupError::TokenFile { path: path.into(), cause },
        false => SetupError::Credentials { path: path.into(), cause },
    }
}

fn refresh_url(fields: &Fields) -> Result<reqwest::Url, String> {
    let url = match (first(fields, &["refreshUrl"]), first(fields, &["relayauthUrl"])) {
        (Some(url), _) => url.to_owned(),
        (None, Some(base)) => format!("{}/v1/tokens/refresh", base.trim_end_matches('/')),
        (None, None) => {
            return Err("it has a refresh token but no refreshUrl or relayauthUrl".into());
        }
    };
    http_url(&url).map_err(|cause| format!("its refresh URL is not usable: {cause}"))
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

/// The first of `keys` that holds more than blanks.
pub fn first<'a>(fields: &'a Fields, keys: &[&str]) -> Option<&'a str> {
    non_blank(fields, keys).next()
}

/// At least one token, in the order of `keys`.
fn tokens(fields: &Fields, keys: &[&str]) -> Result<Vec<Token>, String> {
    match non_blank(fields, keys).map(Token::new).collect::<Option<Vec<_>>>() {
        None => Err("its token contains spaces or other characters that no token has".to_owned()),
        Some(tokens) if tokens.is_empty() => {
            Err(format!("it has no token under {}", TOKEN_KEYS.join(", ")))
        }
        Some(tokens) => Ok(tokens),
    }
}

fn read(path: &Path, is_bare: bool) -> Result<Fields, String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
        .map_err(|e| e.to_string())?;
    if bytes.len() > MAX_BYTES {
        return Err(format!("it is larger than {} MiB", MAX_BYTES >> 20));
    }
    let text = str::from_utf8(&bytes).map_err(|_| "it is not UTF-8; save it in that encoding")?;
    match text.trim_start_matches('\u{feff}').trim() {
        "" => Err("it is empty; write the token into it".to_owned()),
        text if is_bare && let Some(mistake) = mistake_in_bare(text) => Err(mistake.to_owned()),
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

fn mistake_in_bare(text: &str) -> Option<&'static str> {
    Some(match text {
        _ if text.starts_with('{') => "it holds JSON; pass it as --creds-file",
        _ if text.starts_with(['"', '\'', '`']) => "the token is in quotes; leave only the token",
        // Base64 has `=` only at its end.
        _ if text.trim_end_matches('=').contains('=') => {
            "it holds NAME=VALUE; leave only the token"
        }
        _ if text.contains(char::is_whitespace) => {
            "it holds more than one word; leave only the token"
        }
        _ => return None,
    })
}

/// Replaces the file whole, with mode 0600, through any symlink that names it.
fn write(path: &Path, fields: &Fields) -> io::Result<()> {
    let text = format!("{:#}\n", json!(fields));
    files::replace(&fs::canonicalize(path)?, text.as_bytes(), 0o600, true)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn open(content: &[u8]) -> Result<String, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, content).unwrap();
        let opened = CredentialsFile::open(file.path(), false);
        opened.map(|(_, token)| token.secret).map_err(|error| error.to_string())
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
