//! Forks: overlays of writes and deletes, which the service applies to the workspace in one step.

use jiff::{SignedDuration, Timestamp};
use relayfile_state::Hash;
use reqwest::Method;
use serde::Deserialize;
use serde_json::json;

use super::Client;
use crate::{Call, Failure, authors, payload::Payload, refusal, transport::Request};

const FORKS: &str = "forks";

impl Client {
    /// The id and the expiry of the fork with this name, which is made if there is none, or of a new one.
    pub async fn open_fork(
        &self,
        name: Option<&str>,
        seconds: u32,
    ) -> Result<(String, Timestamp), Failure> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Opened {
            fork_id: String,
            expires_at: Option<Timestamp>,
        }
        let name = name.map_or_else(|| format!("mount-{:032x}", fastrand::u128(..)), String::from);
        let terms = Payload::json(&json!({ "proposalId": name, "ttlSeconds": seconds }));
        let request = Request::new(Method::POST, FORKS).json(terms);
        let Opened { fork_id, expires_at } = self.caller(true).json(&request).await?;
        let as_asked = Timestamp::now() + SignedDuration::from_secs(seconds.into());
        Ok((fork_id, expires_at.unwrap_or(as_asked)))
    }

    pub fn in_fork(&self, id: &str) -> Result<Self, Failure> {
        // With a blank id, the writes would go straight to the workspace.
        if matches!(id.trim(), "" | "." | "..") {
            return Err(refusal::malformed(FORKS, "names no fork"));
        }
        Ok(Self { fork: Some(id.into()), ..self.clone() })
    }

    /// The branch whose publication gave the path this hash, or deleted it. It is told once.
    pub fn author_of(&self, path: String, hash: Option<Hash>) -> Option<String> {
        self.transport.listeners.authors.take(path, hash)
    }

    /// `call`, with identities that no other fork has used.
    pub fn with_own_keys(&self, mut call: Call) -> Call {
        if let (Call::Write(uploads), Some(fork)) = (&mut call, &self.fork) {
            uploads.iter_mut().for_each(|upload| upload.identity.key += &format!(":{fork}"));
        }
        call
    }

    /// `Conflict` says that a peer has written one of its paths, and that nothing was applied.
    pub async fn commit_fork(&self, branch: Option<&str>) -> Result<(), Failure> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Committed {
            written_count: Option<u64>,
            deleted_count: Option<u64>,
        }
        let ids = &[self.fork.as_deref().unwrap_or_default(), "commit"];
        let request = Request { ids, ..Request::new(Method::POST, FORKS) };
        let mut request = request.json(Payload::json(&json!({})));
        let ours = self.transport.correlation_id.to_str().unwrap_or_default();
        if let Some(label) = branch.and_then(|name| authors::label(name, ours).parse().ok()) {
            request.headers.insert("x-correlation-id", label);
        }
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
