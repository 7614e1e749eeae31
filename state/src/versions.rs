//! The versions of files that sync has replaced or removed: one file each, named by its hash.
//!
//! A file's time is when it was last kept, and the oldest go first. Each read is checked against its
//! name, so nothing here is flushed, and damage costs only the version that it hits.

use std::{
    collections::{BTreeSet, HashMap},
    fs::{self, DirBuilder, File},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
    time::SystemTime,
};

use nix::sys::statvfs::statvfs;

use crate::Hash;

/// Carries the format's version.
const DIR_NAME: &str = "history-v1";
/// What the smallest file takes on most disks.
const BLOCK_BYTES: u64 = 4 << 10;
/// Left free for the mirror and its index.
const RESERVE_BYTES: u64 = 64 << 20;

pub struct Versions {
    dir: PathBuf,
    max_bytes: u64,
    /// Listed on first use.
    stock: Mutex<Option<Stock>>,
}

#[derive(Default)]
struct Stock {
    kept: HashMap<Hash, (SystemTime, u64)>,
    by_age: BTreeSet<(SystemTime, Hash)>,
    bytes: u64,
}

impl Versions {
    pub fn new(folder: &Path, max_bytes: u64) -> Self {
        Self { dir: folder.join(DIR_NAME), max_bytes, stock: Mutex::new(None) }
    }

    pub fn has_room_for(&self, size: u64) -> bool {
        footprint(size) <= self.max_bytes
    }

    /// Whether the version is kept. If so, it counts as kept just now.
    pub fn renew(&self, hash: Hash) -> bool {
        let now = SystemTime::now();
        let renew = |file: File| file.set_modified(now).and_then(|()| file.metadata());
        let Ok(found) = File::open(self.file(hash)).and_then(renew) else { return false };
        self.with_stock(|stock| {
            stock.add(hash, now, found.len());
            Ok(())
        })
        .is_ok()
    }

    /// Makes room for `bytes`, and keeps them. Does nothing if they could never fit.
    pub fn put(&self, hash: Hash, bytes: &[u8]) -> io::Result<()> {
        let size = bytes.len() as u64;
        if !self.has_room_for(size) || self.renew(hash) {
            return Ok(());
        }
        DirBuilder::new().recursive(true).mode(0o700).create(&self.dir)?;
        let disk = statvfs(&self.dir)?;
        // Some file systems give no figures.
        let free = if disk.blocks() == 0 {
            u64::MAX
        } else {
            disk.blocks_available().saturating_mul(disk.fragment_size())
        };
        self.with_stock(|stock| {
            let fits_disk = stock.bytes.saturating_add(free).saturating_sub(RESERVE_BYTES);
            let room = self.max_bytes.min(fits_disk).checked_sub(footprint(size));
            self.shrink(stock, room.ok_or(io::ErrorKind::StorageFull)?, SystemTime::UNIX_EPOCH)?;
            stock.add(hash, SystemTime::now(), size);
            Ok(())
        })?;
        let partial = self.file(hash).with_extension("partial");
        let mut options = File::options();
        let file = options.write(true).create(true).truncate(true).mode(0o600).open(&partial);
        file.and_then(|mut file| file.write_all(bytes))
            .and_then(|()| fs::rename(&partial, self.file(hash)))
            .or_else(|error| remove(&partial).and(self.forget(hash)).and(Err(error)))
    }

    pub fn get(&self, hash: Hash) -> Option<Vec<u8>> {
        let bytes = fs::read(self.file(hash)).ok()?;
        if Hash::of(&bytes) == hash {
            return Some(bytes);
        }
        tracing::warn!("the version {hash} in {} is damaged, and is dropped", self.dir.display());
        self.forget(hash).ok();
        None
    }

    pub fn forget(&self, hash: Hash) -> io::Result<()> {
        self.with_stock(|stock| {
            stock.remove(hash);
            remove(&self.file(hash))
        })
    }

    /// Drops what was kept before `time`, and whatever is over the limit.
    pub fn expire(&self, time: SystemTime) -> io::Result<()> {
        self.with_stock(|stock| self.shrink(stock, self.max_bytes, time))
    }

    fn shrink(&self, stock: &mut Stock, bytes: u64, time: SystemTime) -> io::Result<()> {
        while let Some(&(kept_at, hash)) = stock.by_age.first()
            && (stock.bytes > bytes || kept_at < time)
        {
            remove(&self.file(hash))?;
            stock.remove(hash);
        }
        Ok(())
    }

    fn with_stock(&self, work: impl FnOnce(&mut Stock) -> io::Result<()>) -> io::Result<()> {
        let mut stock = self.stock.lock().unwrap_or_else(PoisonError::into_inner);
        work(match &mut *stock {
            Some(stock) => stock,
            unlisted => unlisted.insert(self.list()?),
        })
    }

    /// Also removes what a crash left half written.
    fn list(&self) -> io::Result<Stock> {
        let mut stock = Stock::default();
        let entries = match fs::read_dir(&self.dir) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(stock),
            entries => entries?,
        };
        for entry in entries {
            let entry = entry?;
            let found = entry.metadata()?;
            match entry.file_name().to_str().and_then(|name| name.parse().ok()) {
                _ if !found.is_file() => {}
                Some(hash) => stock.add(hash, found.modified()?, found.len()),
                None => remove(&entry.path())?,
            }
        }
        Ok(stock)
    }

    fn file(&self, hash: Hash) -> PathBuf {
        self.dir.join(hash.to_string())
    }
}

impl Stock {
    fn add(&mut self, hash: Hash, time: SystemTime, size: u64) {
        self.remove(hash);
        self.kept.insert(hash, (time, footprint(size)));
        self.by_age.insert((time, hash));
        self.bytes += footprint(size);
    }

    fn remove(&mut self, hash: Hash) {
        if let Some((time, bytes)) = self.kept.remove(&hash) {
            self.by_age.remove(&(time, hash));
            self.bytes -= bytes;
        }
    }
}

fn footprint(size: u64) -> u64 {
    size.div_ceil(BLOCK_BYTES).max(1).saturating_mul(BLOCK_BYTES)
}

fn remove(file: &Path) -> io::Result<()> {
    match fs::remove_file(file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    fn put(versions: &Versions, text: &str) {
        versions.put(Hash::of(text), text.as_bytes()).unwrap();
    }

    fn kept(versions: &Versions) -> [bool; 3] {
        ["a", "b", "c"].map(|text| versions.get(Hash::of(text)).is_some())
    }

    #[test]
    fn the_first_format_is_read_and_a_damaged_version_is_not() {
        let folder = tempfile::tempdir().unwrap();
        let dir = folder.path().join("history-v1");
        fs::create_dir(&dir).unwrap();
        fs::write(
            dir.join("ca978112ca1bbdcafac231b39a23dc4da786eff8147c4e72b9807785afee48bb"),
            "a",
        )
        .unwrap();
        fs::write(dir.join(Hash::of("b").to_string()), "damaged").unwrap();
        assert_eq!(kept(&Versions::new(folder.path(), 1 << 20)), [true, false, false]);
    }

    #[test]
    fn the_version_that_was_kept_longest_ago_goes_first() {
        let folder = tempfile::tempdir().unwrap();
        let versions = Versions::new(folder.path(), 2 * BLOCK_BYTES);
        ["a", "b", "a", "c", &"too large".repeat(1000)].iter().for_each(|it| put(&versions, it));
        assert_eq!(kept(&versions), [true, false, true]);
        let mode = versions.file(Hash::of("a")).metadata().unwrap().permissions().mode();
        assert_eq!(mode & 0o077, 0);

        let later = Versions::new(folder.path(), 2 * BLOCK_BYTES);
        later.expire(SystemTime::now()).unwrap();
        assert_eq!(kept(&later), [false; 3]);
    }
}
