//! `--checkpoint-and-seal`: has the service attest that it holds exactly what the directory does.
//!
//! The digest takes its hashes from the disk, and the service compares it with its own. So a stale
//! or incomplete listing can only make the seal fail. For a file that is excluded or may
//! not arrive, and a lazy one that is
//! not on disk, the service's own hash stands in.

use std::{collections::BTreeSet, io, time::Duration};

use relayfile_state::{Hash, Hasher, RelPath};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    config::Config,
    local::{Directory, Disk, Root},
    policy::refusal,
    remote::{
        Client, Failure, FailureKind, off_runtime, survey,
        survey::{Locator, Survey},
    },
    request::Verdict,
    scope::Scope,
};

/// What a launcher needs of a seal, beside what repeats the request.
const ISSUED_FIELDS: [&str; 6] =
    ["sealId", "sealToken", "workspaceRevision", "eventCursor", "issuedAt", "expiresAt"];

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SealTerms {
    pub session: String,
    pub generation: u64,
    pub ttl: Duration,
}

#[derive(Debug, thiserror::Error)]
pub enum SealError {
    #[error("cannot seal: {0}")]
    Service(#[from] Failure),
    #[error(
        "cannot seal: {0:?} differs between the directory and the service; stop its writers and run again"
    )]
    Differs(String),
    #[error(
        "cannot seal: the directory has no readable copy of {0:?}: {1}; see `relayfile-mount status`"
    )]
    Unreadable(String, #[source] io::Error),
}

impl SealError {
    pub fn verdict(&self) -> Verdict {
        match self {
            Self::Service(failure) => failure.verdict(),
            Self::Differs(_) => Verdict::Unfinished,
            Self::Unreadable(..) => Verdict::Failed,
        }
    }
}

/// Returns the service's seal, which holds a one-use token. Call it after a successful reconcile.
pub async fn seal(
    (config, scope): (&Config, &Scope),
    root: &Root,
    client: &Client,
    SealTerms { session, generation, ttl }: SealTerms,
) -> Result<Value, SealError> {
    let survey = Survey::take(config, client).await?;
    let (top, scope, disk) = (config.root.clone(), scope.clone(), root.clone());
    let credential_files = config.credential_files.clone();
    let (mut survey, hidden) = off_runtime(move || {
        let is_left_out = |real| {
            let path = top.strip(real).and_then(|tail| RelPath::new(tail).ok());
            path.is_some_and(|path| {
                refusal(&path, &credential_files).is_some()
                    || scope.leaves_out(&path, || disk.lacks(&path))
            })
        };
        let hidden = survey.files.keys().filter(|it| survey.shown_as(it).is_none_or(is_left_out));
        let hidden: BTreeSet<_> = hidden.cloned().collect();
        (survey, hidden)
    })
    .await;
    hash_hidden_files(client, &mut survey, &hidden).await?;
    let (settings, root) = (config.clone(), root.clone());
    let digest = off_runtime(move || digest(&settings, root, &survey, &hidden)).await?;
    let mut claim = json!({
        "root": config.root, "sessionId": session, "generation": generation,
        "expectedDigest": digest, "ttlSeconds": ttl.as_secs(),
    });
    // The same claim has the same key, so a repeat after a lost answer gets its seal, even in a new process.
    let key = Hash::of_parts(&[config.workspace.as_bytes(), claim.to_string().as_bytes()]);
    claim["issuanceIdempotencyKey"] = format!("mount-{key}").into();
    let seal = survey::patiently(|| client.seal(&claim)).await?;
    if answers(&seal, &claim, &config.workspace) {
        return Ok(seal);
    }
    let message = "the service's seal is incomplete, or is for something else; check --base-url";
    Err(Failure::new(FailureKind::Malformed, message).into())
}

/// The digest covers what no disk has too, such as a clone's replaced copies.
async fn hash_hidden_files(
    client: &Client,
    survey: &mut Survey,
    hidden: &BTreeSet<String>,
) -> Result<(), Failure> {
    for path in hidden {
        if let Some(version) = survey.files.get_mut(path).filter(|it| it.hash.is_none()) {
            *version = survey::read(client, path).await??.version;
        }
    }
    Ok(())
}

/// Whether `seal` is complete, and is for what was claimed.
fn answers(seal: &Value, claim: &Value, workspace: &str) -> bool {
    let has = |field: &&str| seal[field].as_str().is_some_and(|text| !text.is_empty());
    ISSUED_FIELDS.iter().all(has)
        && ["root", "sessionId", "generation"].iter().all(|field| seal[field] == claim[field])
        && seal["digest"] == claim["expectedDigest"]
        && seal["workspaceId"] == workspace
}

/// The root, then each file's path, revision and hash; every field as `<length>:<text>` and a NUL.
fn digest(
    config: &Config,
    root: Root,
    survey: &Survey,
    hidden: &BTreeSet<String>,
) -> Result<String, SealError> {
    let unreadable = |path: &str, error| SealError::Unreadable(path.to_owned(), error);
    let mut disk = Directory::new(root, config.permissions, None)
        .map_err(|error| unreadable(config.root.as_str(), error))?;
    let (mut locator, mut hasher) = (Locator::new(config), Hasher::default());
    let mut add = |field: &str| hasher.update(format!("{}:{field}\0", field.len()).as_bytes());
    add(config.root.as_str());
    for (path, version) in &survey.files {
        let hash = match (survey.shown_as(path), version.hash) {
            (_, Some(listed)) if hidden.contains(path) => listed,
            (real, _) => {
                let Some(place) = locator.locate(&mut disk, real.unwrap_or(path)) else { continue };
                let reading =
                    place.map_err(io::Error::other).and_then(|place| disk.read(place.as_str()));
                reading.map_err(|error| unreadable(path, error))?.content.hash
            }
        };
        if version.hash.is_some_and(|remote| remote != hash) {
            return Err(SealError::Differs(path.clone()));
        }
        add(path);
        add(&version.revision);
        add(&hash.to_string());
    }
    Ok(format!("sha256:{}", hasher.finish()))
}
