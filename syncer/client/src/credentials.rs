//! The token in use, and its renewal after a 401.
//!
//! One renewal serves every request that was in flight when it began, and only a refusal of the
//! current token starts one.

mod file;
mod refresh;

use std::{path::PathBuf, sync::Arc};

use parking_lot::Mutex;
use reqwest::header::HeaderValue;

use self::file::CredentialsFile;
use super::{Failure, FailureKind, Grants, SetupError};

/// It is not `Debug`, so that no log can have the token.
#[derive(Clone)]
pub enum CredentialSource {
    Token(String),
    File(PathBuf),
    /// A file that holds nothing but the token.
    TokenFile(PathBuf),
    /// Every call fails, saying how to give a token.
    None,
}

pub struct Token {
    secret: String,
    header: HeaderValue,
    grants: Arc<Grants>,
}

impl Token {
    /// Nothing, for text that cannot be a bearer token.
    fn new(text: &str) -> Option<Self> {
        let secret = text.trim();
        if secret.is_empty() || !secret.bytes().all(|byte| byte.is_ascii_graphic()) {
            return None;
        }
        let mut header = HeaderValue::try_from(format!("Bearer {secret}")).ok()?;
        header.set_sensitive(true);
        Some(Self { secret: secret.to_owned(), header, grants: Arc::new(Grants::of_token(secret)) })
    }

    pub fn secret(&self) -> &str {
        &self.secret
    }

    pub fn header(&self) -> HeaderValue {
        self.header.clone()
    }
}

/// Why there is no better token.
#[derive(Clone)]
pub enum Unrenewed {
    NothingNewer,
    /// The file or the refresh token is no good.
    Broken(String),
    /// The refresh endpoint may answer later.
    Postponed(Failure),
}

impl From<Failure> for Unrenewed {
    fn from(refresh: Failure) -> Self {
        if refresh.is_transient() {
            Self::Postponed(refresh)
        } else {
            Self::Broken(refresh.message)
        }
    }
}

impl Unrenewed {
    /// The failure of a call that met `refusal` and could not be repeated.
    pub fn explain(self, refusal: Failure) -> Failure {
        match self {
            Self::NothingNewer => refusal,
            Self::Broken(cause) => Failure { message: format!("{refusal} ({cause})"), ..refusal },
            Self::Postponed(failure) => Failure {
                message: format!("the token could not be refreshed: {failure}"),
                ..failure
            },
        }
    }
}

pub struct Credentials {
    state: Mutex<State>,
    /// Locked for the length of a renewal.
    file: Option<tokio::sync::Mutex<CredentialsFile>>,
}

struct State {
    token: Option<Arc<Token>>,
    /// How many renewals have ended, and why the last to fail did.
    renewals: u64,
    unrenewed: Unrenewed,
}

impl Credentials {
    pub fn load(source: &CredentialSource) -> Result<Self, SetupError> {
        let (token, file) = match source {
            CredentialSource::None => (None, None),
            CredentialSource::Token(text) => {
                (Some(Token::new(text).ok_or(SetupError::Header("token"))?), None)
            }
            CredentialSource::File(path) | CredentialSource::TokenFile(path) => {
                let is_bare = matches!(source, CredentialSource::TokenFile(_));
                let (file, token) = CredentialsFile::open(path, is_bare)?;
                (Some(token), Some(file.into()))
            }
        };
        let state =
            State { token: token.map(Arc::new), renewals: 0, unrenewed: Unrenewed::NothingNewer };
        Ok(Self { state: Mutex::new(state), file })
    }

    /// The token to send, and the count to give [`Self::renew`] if it is refused.
    pub fn current(&self) -> Result<(Arc<Token>, u64), Failure> {
        let state = self.state.lock();
        let missing = "unauthorized: there is no token; give one with --token, RELAYFILE_TOKEN or --creds-file";
        let token =
            state.token.clone().ok_or_else(|| Failure::new(FailureKind::Unauthorized, missing))?;
        Ok((token, state.renewals))
    }

    pub fn grants(&self) -> Arc<Grants> {
        self.state.lock().token.as_ref().map(|token| token.grants.clone()).unwrap_or_default()
    }

    /// Succeeds when the current token is no longer `refused`.
    pub async fn renew(
        self: &Arc<Self>,
        refused: Arc<Token>,
        renewals: u64,
    ) -> Result<(), Unrenewed> {
        // A refresh token works once, so a cancelled call must not abandon its exchange halfway.
        let this = self.clone();
        let renewal = tokio::spawn(async move { this.renew_once(&refused, renewals).await });
        renewal.await.unwrap_or(Err(Unrenewed::NothingNewer))
    }

    async fn renew_once(&self, refused: &Arc<Token>, renewals: u64) -> Result<(), Unrenewed> {
        let mut file = self.file.as_ref().ok_or(Unrenewed::NothingNewer)?.lock().await;
        if let Some(outcome) = self.state.lock().outcome_since(refused, renewals) {
            return outcome;
        }
        let renewed = file.successor(refused.secret()).await;
        let mut state = self.state.lock();
        state.renewals += 1;
        let token = renewed.inspect_err(|unrenewed| state.unrenewed = unrenewed.clone())?;
        state.token = Some(Arc::new(token));
        tracing::info!("the mount's token was renewed");
        Ok(())
    }
}

impl State {
    /// What came of any renewal that ended after `refused` was sent.
    fn outcome_since(&self, refused: &Arc<Token>, renewals: u64) -> Option<Result<(), Unrenewed>> {
        if self.renewals == renewals {
            return None;
        }
        let replaced = self.token.as_ref().is_some_and(|token| !Arc::ptr_eq(token, refused));
        Some(if replaced { Ok(()) } else { Err(self.unrenewed.clone()) })
    }
}
