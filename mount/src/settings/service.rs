//! How to reach the service, and the one client that a process makes from that.

use std::{path::PathBuf, time::Duration};

use relayfile_syncer::remote::{Client, ClientConfig, CredentialSource, ShortFirstTries};
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;

use super::positive;
use crate::{
    args::{Flags, values::Secret},
    disk,
    exit::{Fault, Result},
    off_runtime,
};

const TIMEOUT: Duration = Duration::from_secs(15);
const MAX_CONCURRENCY: u16 = 64;

/// What is left unset takes the client's default. The token itself is never stored.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Service {
    pub base_url: String,
    pub workspace: String,
    pub timeout: Duration,
    pub concurrency: Option<usize>,
    cursor_timeout: Option<Duration>,
    write_timeout: Option<Duration>,
    provider: Option<String>,
    correlation_id: Option<String>,
    log_http_status: bool,
    key: Key,
    /// Made on first use: a run that hands its work over needs neither it nor a token.
    #[serde(skip)]
    client: OnceCell<Client>,
}

/// Where the token comes from.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Key {
    CredsFile(PathBuf),
    TokenFile(PathBuf),
    /// Stored as an empty marker.
    Token(#[serde(skip)] Option<Secret>),
    #[default]
    Missing,
}

impl Service {
    pub fn from_flags(flags: &Flags) -> Result<Self> {
        let given = &flags.service;
        let missing =
            || Fault::setting("workspace is required: pass --workspace or set RELAYFILE_WORKSPACE");
        Ok(Self {
            base_url: given.base_url.trim().to_owned(),
            workspace: given.workspace.as_ref().ok_or_else(missing)?.trim().to_owned(),
            timeout: timeout(flags),
            concurrency: given.concurrency.map(|requests| requests.min(MAX_CONCURRENCY).into()),
            cursor_timeout: positive(given.cursor_timeout),
            write_timeout: positive(given.outbox_timeout),
            provider: given.provider.clone(),
            correlation_id: given
                .correlation_id
                .as_deref()
                .map(check_correlation_id)
                .transpose()?,
            log_http_status: flags.watch.log_http_status,
            key: Key::from_flags(flags)?,
            client: OnceCell::new(),
        })
    }

    /// Stored settings, with this run's credentials. Lacking any, a file that was used before serves if it is still there.
    pub fn with_credentials(&self, flags: &Flags) -> Result<Self> {
        let key = match (Key::from_flags(flags)?, &self.key) {
            (Key::Missing, Key::CredsFile(file) | Key::TokenFile(file)) if file.exists() => {
                self.key.clone()
            }
            (given, _) => given,
        };
        Ok(Self { key, ..self.clone() })
    }

    pub fn require_token(&self) -> Result<()> {
        match self.key {
            Key::Missing => Err(Fault::setting(
                "token is required: set RELAYFILE_TOKEN, or pass --token-file or --creds-file",
            )),
            _ => Ok(()),
        }
    }

    pub async fn client(&self) -> Result<Client> {
        let make = || {
            let service = self.clone();
            off_runtime(move || service.make_client())
        };
        self.client.get_or_try_init(make).await.cloned()
    }

    fn make_client(self) -> Result<Client> {
        let defaults = ClientConfig::new(self.base_url, self.workspace, self.key.source());
        let config = ClientConfig {
            provider: self.provider,
            timeout: self.timeout,
            export_timeout: defaults.export_timeout.max(self.timeout),
            cursor_timeout: self.cursor_timeout.unwrap_or(defaults.cursor_timeout),
            write_timeout: self.write_timeout.unwrap_or(self.timeout.saturating_mul(4)),
            // A limit that was asked for holds from the start.
            short_first_tries: ShortFirstTries {
                cursor: self.cursor_timeout.is_none(),
                write: self.write_timeout.is_none(),
            },
            concurrency: self.concurrency.unwrap_or(defaults.concurrency),
            correlation_id: self.correlation_id,
            log_http_status: self.log_http_status,
            ..defaults
        };
        Client::new(config).map_err(Fault::setting)
    }
}

impl Key {
    fn from_flags(flags: &Flags) -> Result<Self> {
        let given = &flags.service;
        Ok(match (&given.creds_file, &given.token_file, &given.token) {
            (Some(file), ..) => Self::CredsFile(disk::absolute(file)?),
            (_, Some(file), _) => Self::TokenFile(disk::absolute(file)?),
            (.., Some(token)) => Self::Token(Some(token.clone())),
            _ => Self::Missing,
        })
    }

    fn source(self) -> CredentialSource {
        match self {
            Self::CredsFile(file) => CredentialSource::File(file),
            Self::TokenFile(file) => CredentialSource::TokenFile(file),
            Self::Token(Some(Secret(token))) => CredentialSource::Token(token),
            Self::Token(None) | Self::Missing => CredentialSource::None,
        }
    }
}

pub fn timeout(flags: &Flags) -> Duration {
    positive(flags.service.timeout).unwrap_or(TIMEOUT)
}

fn check_correlation_id(id: &str) -> Result<String> {
    if (8..=128).contains(&id.len())
        && id.chars().all(|c| c.is_ascii_alphanumeric() || "._:-".contains(c))
    {
        return Ok(id.to_owned());
    }
    Err(Fault::setting(format!(
        "the correlation id {id:?} must be 8 to 128 letters, digits or `._:-`"
    )))
}
