//! Forks: overlays of writes and deletes, which the service applies to the workspace in one step.

use reqwest::Method;
use serde::Deserialize;
use serde_json::json;

use super::Client;
use crate::{Call, Failure, payload::Payload, refusal, transport::Request};

const FORKS: &str = "forks";
/// Enough for any publication. After it, the service drops a fork that a crash left behind.
const TTL_SECONDS: u32 = 6 * 3600;

impl Client {
    /// A client whose calls are about a new fork.
    pub async fn open_fork(&self) -> Result<Self, Failure> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Opened {
            fork_id: String,
        }
        let name = format!("mount-{:032x}", fastrand::u128(..));
        let terms = Payload::json(&json!({ "proposalId": name, "ttlSeconds": TTL_SECONDS }));
        let request = Request::new(Method::POST, FORKS).json(terms);
        let Opened { fork_id } = self.caller(true).json(&request).await?;
        // With a blank id, the writes would go straight to the workspace.
        if matches!(fork_id.trim(), "" | "." | "..") {
            return Err(refusal::malformed(FORKS, "names no fork"));
        }
        Ok(Self { fork: Some(fork_id.into()), ..self.clone() })
    }

    /// `call`, with identities that no other fork has used.
    pub fn with_own_keys(&self, mut call: Call) -> Call {
        if let (Call::Write(uploads), Some(fork)) = (&mut call, &self.fork) {
            uploads.iter_mut().for_each(|upload| upload.identity.key += &format!(":{fork}"));
        }
        call
    }

    /// `Conflict` says that a peer has written one of its paths, and that nothing was applied.
    pub async fn commit_fork(&self) -> Result<(), Failure> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Committed {
            written_count: Option<u64>,
            deleted_count: Option<u64>,
        }
        let ids = &[self.fork.as_deref().unwrap_or_default(), "commit"];
        let request = Request { ids, ..Request::new(Method::POST, FORKS) };
        let request = request.json(Payload::json(&json!({})));
        let answer: Committed =
            self.caller(true).json(&request.silence(self.transport.config.write_timeout)).await?;
        let count = answer.written_count.or(answer.deleted_count);
        count.map(drop).ok_or_else(|| refusal::malformed(FORKS, "confirms nothing"))
    }

    pub async fn discard_fork(&self) -> Result<(), Failure> {
        let ids = &[self.fork.as_deref().unwrap_or_default()];
        let request = Request { ids, ..Request::new(Method::DELETE, FORKS) };
        self.caller(true).send(&request).await.map(drop)
    }
}
