//! Upstream's lease on a mirror, and the acknowledgement file beside it.
//!
//! Upstream knows nothing of our lock on the directory. Holding its lease as well keeps the two
//! programs apart, and lets either one's `--notify-flush` reach the other's daemon. Everything here blocks.

use std::{
    env,
    fs::{File, TryLockError},
    io::{self, Write},
    os::unix::{ffi::OsStrExt, fs::OpenOptionsExt},
    path::{Path, PathBuf},
    process, thread,
    time::Duration,
};

use jiff::Timestamp;
use nix::unistd::Pid;
use relayfile_state::{Code, Hash, files};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use url::Url;

use crate::{
    disk,
    exit::{Fault, Result},
    settings::Settings,
};

/// A killed predecessor loses its two locks a moment apart, and a `--notify-flush` probes by locking.
const TRIES: u32 = 10;
const BETWEEN_TRIES: Duration = Duration::from_millis(20);

/// Where one mirror's lease is, held or not.
#[derive(Clone)]
pub struct Lease {
    path: PathBuf,
    /// What this process writes in the file on taking it.
    record: serde_json::Value,
}

/// A daemon's answer to SIGUSR1.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Ack {
    pub seq: u64,
    pub pid: u32,
    pub at: Timestamp,
    pub ok: bool,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub error: String,
}

impl Lease {
    /// Nothing, without a cache directory; upstream cannot run without one either.
    pub fn of(settings: &Settings) -> Option<Self> {
        let absolute =
            |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
        let cache = absolute("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")))?;
        let (server, workspace) = (server(&settings.service.base_url), &settings.service.workspace);
        let record = serde_json::json!({
            "pid": process::id(),
            "server": server,
            "workspaceId": workspace,
            "localRoot": settings.dir.to_string_lossy(),
            "startedAt": Timestamp::now(),
        });
        let name = format!("{}.lock", id(&server, workspace, &settings.dir));
        Some(Self { path: cache.join("relayfile/mount-leases").join(name), record })
    }

    /// Holds the lease while the file stays open. Where this user cannot keep one, as with a
    /// read-only home, there is no file, and neither could upstream have one.
    pub fn take(&self) -> Result<Option<File>> {
        for _ in 0..TRIES {
            match self.try_take() {
                Ok(file) => return Ok(Some(file)),
                Err(TryLockError::WouldBlock) => thread::sleep(BETWEEN_TRIES),
                Err(TryLockError::Error(error)) => {
                    tracing::debug!(
                        "going without upstream's lease {}: {error}",
                        self.path.display()
                    );
                    return Ok(None);
                }
            }
        }
        let holder =
            self.holder().map_or_else(|| "another process".into(), |pid| format!("process {pid}"));
        let remedy = "upstream's relayfile-mount or `relayfile mount` is using this directory; stop it first";
        Err(Fault::failed(format!("mount lease is already held by {holder}: {remedy}"))
            .because(Code::Owned))
    }

    fn try_take(&self) -> Result<File, TryLockError> {
        let mut file = self.open().map_err(TryLockError::Error)?;
        file.try_lock()?;
        file.set_len(0)
            .and_then(|()| file.write_all(format!("{}\n", self.record).as_bytes()))
            .map_err(TryLockError::Error)?;
        Ok(file)
    }

    fn open(&self) -> io::Result<File> {
        files::make_private_dir(self.path.parent().unwrap_or(&self.path))?;
        File::options()
            .write(true)
            .create(true)
            .mode(0o600)
            .custom_flags(libc::O_NOFOLLOW)
            .open(&self.path)
    }

    /// The process that holds the lease now.
    pub fn holder(&self) -> Option<Pid> {
        let probe = File::open(&self.path).ok()?.try_lock_shared();
        if !matches!(probe, Err(TryLockError::WouldBlock)) {
            return None;
        }
        let pid = read::<serde_json::Value>(&self.path)?["pid"].as_i64()?;
        // To `kill`, zero and below mean whole groups of processes.
        pid.try_into().ok().filter(|pid| *pid > 0).map(Pid::from_raw)
    }

    /// Before the first, one with `seq` zero.
    pub fn last_ack(&self) -> Ack {
        read(&self.ack_path()).unwrap_or_default()
    }

    pub fn acknowledge(&self, failure: Option<String>) -> io::Result<()> {
        let seq = self.last_ack().seq.wrapping_add(1);
        let (ok, error) = (failure.is_none(), failure.unwrap_or_default());
        let ack = Ack { seq, pid: process::id(), at: Timestamp::now(), ok, error };
        files::replace(&self.ack_path(), &serde_json::to_vec(&ack)?, 0o600, false)
    }

    fn ack_path(&self) -> PathBuf {
        self.path.with_extension("flush-ack")
    }
}

fn read<T: DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_str(&File::open(path).and_then(disk::read_text).ok()?).ok()
}

fn id(server: &str, workspace: &str, dir: &Path) -> Hash {
    Hash::of_parts(&[server.as_bytes(), workspace.as_bytes(), dir.as_os_str().as_bytes()])
}

/// The service's address as the lease spells it, and as it is safe to show: without credentials.
pub fn server(base_url: &str) -> String {
    let Ok(url) = Url::parse(base_url) else { return base_url.trim_end_matches('/').to_owned() };
    format!("{}{}", url.origin().ascii_serialization(), url.path().trim_end_matches('/'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lease_has_upstreams_name() {
        let id = id(&server("http://127.0.0.1:8080/"), "ws_demo", "/workspace".as_ref());
        assert_eq!(
            id.to_string(),
            "d1eed234fece3f523bb4e8be5876620401671f82d453072c86d3448451a9121e"
        );
    }

    #[test]
    fn spellings_of_one_service_share_a_lease() {
        assert_eq!(
            server("HTTPS://user:pass@Files.Example:443/Api//"),
            "https://files.example/Api"
        );
        assert_eq!(server("http://[::1]:80"), "http://[::1]");
    }

    #[test]
    fn a_lease_has_one_holder_and_counts_its_acknowledgements() {
        let cache = tempfile::tempdir().unwrap();
        let lease = Lease {
            path: cache.path().join("leases/id.lock"),
            record: serde_json::json!({ "pid": 7 }),
        };
        let held = lease.take().unwrap();
        assert_eq!(lease.holder(), Some(Pid::from_raw(7)));
        assert!(
            lease
                .take()
                .unwrap_err()
                .message
                .starts_with("mount lease is already held by process 7")
        );
        drop(held);
        assert_eq!(lease.holder(), None);
        lease.acknowledge(None).unwrap();
        lease.acknowledge(Some("offline".into())).unwrap();
        let ack = lease.last_ack();
        assert_eq!((ack.seq, ack.ok, ack.error.as_str()), (2, false, "offline"));
    }
}
