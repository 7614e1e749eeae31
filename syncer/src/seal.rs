//! `--checkpoint-and-seal`: has the service attest that it holds exactly what the directory does.
//!
//! The digest takes its hashes from the disk, and the service compares it with its own. So a stale
//! or incomplete listing can only make the seal fail.

use std::{collections::BTreeMap, io, os::unix::ffi::OsStrExt, path::Path, time::Duration};

use nix::{
    fcntl::{OFlag, readlinkat},
    sys::stat::Mode,
};
use relayfile_state::{Hash, Hasher, RelPath, RemoteRoot, row::Version};
use serde_json::{Value, json};

use crate::{
    config::Config,
    local::Root,
    remote::{Call, Client, Failure, FailureKind, Reply, off_runtime},
    request::Verdict,
    upstream::short_name,
};

/// Every service lists this deep.
const DEPTH: u32 = 10;
/// The waits before each repeat of a request that may yet succeed.
const RETRY_WAITS: [Duration; 3] =
    [Duration::from_millis(100), Duration::from_millis(500), Duration::from_secs(2)];
/// What a launcher needs of a seal, beside what repeats the request.
const ISSUED_FIELDS: [&str; 6] =
    ["sealId", "sealToken", "workspaceRevision", "eventCursor", "issuedAt", "expiresAt"];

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
            Self::Service(failure) => match failure.kind {
                FailureKind::Unauthorized | FailureKind::Forbidden => Verdict::Denied,
                _ if failure.is_transient() => Verdict::Unfinished,
                _ => Verdict::Failed,
            },
            Self::Differs(_) => Verdict::Unfinished,
            Self::Unreadable(..) => Verdict::Failed,
        }
    }
}

/// Returns the service's seal, which holds a one-use token. Call it after a successful reconcile.
pub async fn seal(
    config: &Config,
    root: &Root,
    client: &Client,
    session: &str,
    generation: u64,
    ttl: Duration,
) -> Result<Value, SealError> {
    let files = list(client, &config.root).await?;
    let (disk, remote_root) = (root.clone(), config.root.clone());
    let digest = off_runtime(move || digest(&disk, &remote_root, &files)).await?;
    let mut claim = json!({
        "root": config.root, "sessionId": session, "generation": generation,
        "expectedDigest": digest, "ttlSeconds": ttl.as_secs(),
    });
    // The same claim has the same key, so a repeat after a lost answer gets its seal, even in a new process.
    let key = Hash::of_parts(&[config.workspace.as_bytes(), claim.to_string().as_bytes()]);
    claim["issuanceIdempotencyKey"] = format!("mount-{key}").into();
    let seal = patiently(|| client.seal(&claim)).await?;

    let repeats_the_claim =
        ["root", "sessionId", "generation"].iter().all(|field| seal[field] == claim[field]);
    let is_complete =
        ISSUED_FIELDS.iter().all(|field| seal[field].as_str().is_some_and(|text| !text.is_empty()));
    if repeats_the_claim
        && is_complete
        && seal["digest"] == digest
        && seal["workspaceId"] == config.workspace
    {
        return Ok(seal);
    }
    let message = "the service's seal is incomplete, or is for something else; check --base-url";
    Err(Failure::new(FailureKind::Malformed, message).into())
}

async fn patiently<T, F: Future<Output = Result<T, Failure>>>(
    attempt: impl Fn() -> F,
) -> Result<T, Failure> {
    for wait in RETRY_WAITS {
        match attempt().await {
            Err(failure) if failure.is_transient() => tokio::time::sleep(wait).await,
            outcome => return outcome,
        }
    }
    attempt().await
}

/// Every file below the root, in the digest's order.
async fn list(client: &Client, root: &RemoteRoot) -> Result<BTreeMap<String, Version>, Failure> {
    let (mut files, mut pages) = (BTreeMap::new(), vec![(root.as_str().to_owned(), None)]);
    while let Some((dir, cursor)) = pages.pop() {
        let call = Call::Tree { path: dir.clone(), depth: DEPTH, cursor };
        let Reply::Page(page) = patiently(|| client.perform(call.clone(), false, &())).await?
        else {
            unreachable!("a listing is answered by a page");
        };
        for entry in page.entries {
            let levels = entry
                .path
                .strip_prefix(dir.trim_end_matches('/'))
                .map(|tail| tail.matches('/').count());
            match entry.version {
                Some(version) => drop(files.insert(entry.path, version)),
                None if levels == Some(DEPTH as usize) => pages.push((entry.path, None)),
                None => {}
            }
        }
        pages.extend(page.next_cursor.map(|cursor| (dir, Some(cursor))));
    }
    Ok(files)
}

/// The root, then each file's path, revision and hash; every field as `<length>:<text>` and a NUL.
fn digest(
    disk: &Root,
    root: &RemoteRoot,
    files: &BTreeMap<String, Version>,
) -> Result<String, SealError> {
    let mut hasher = Hasher::default();
    let mut add = |field: &str| hasher.update(format!("{}:{field}\0", field.len()).as_bytes());
    add(root.as_str());
    for (path, version) in files {
        let hash = local_path(root, path)
            .and_then(|local| hash_on_disk(disk, local.as_path(), version.symlink));
        let hash = hash.map_err(|error| SealError::Unreadable(path.clone(), error))?;
        if version.hash.is_some_and(|remote| remote != hash) {
            return Err(SealError::Differs(path.clone()));
        }
        [path, version.revision.as_str(), &hash.to_string()].into_iter().for_each(&mut add);
    }
    Ok(format!("sha256:{}", hasher.finish()))
}

fn local_path(root: &RemoteRoot, remote_path: &str) -> io::Result<RelPath> {
    let tail = root.strip(remote_path).ok_or_else(|| io::Error::other("it is outside the root"))?;
    let on_disk = |name: &str| {
        if name.len() > libc::NAME_MAX as usize { short_name(name) } else { name.to_owned() }
    };
    RelPath::new(&tail.split('/').map(on_disk).collect::<Vec<_>>().join("/"))
        .map_err(io::Error::other)
}

fn hash_on_disk(disk: &Root, path: &Path, symlink: bool) -> io::Result<Hash> {
    if symlink {
        return Ok(Hash::of(
            readlinkat(disk.open(path, OFlag::O_PATH, Mode::empty())?, "")?.as_bytes(),
        ));
    }
    let mut hasher = Hasher::default();
    io::copy(&mut disk.open_file(path, OFlag::O_RDONLY)?, &mut hasher)?;
    Ok(hasher.finish())
}
