//! A cache of files by hash, which several mirrors fill, read and trim at once. Everything here blocks.
//!
//! The store's catalog has one owner and must be writable, so this has none: an entry is a file named
//! by its hash. Nothing is flushed, and nothing is believed, since each read is checked. So a kill or a
//! power cut at any moment costs a fetch and no more. Readers take no lock.

use std::{
    fs::{self, File, TryLockError},
    io::{self, Read, Write},
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
    thread::sleep,
    time::{Duration, Instant, SystemTime},
};

use bytes::Bytes;
use nix::fcntl::OFlag;
use parking_lot::Mutex;

use super::{RESERVE_BYTES, free_bytes, room::footprint};
use crate::{
    Hash,
    files::{if_present, is_private, make_private_dir},
};

/// Carries the format's version.
const DIR_NAME: &str = "files-v1";
/// Locked by whoever fills. It holds no less than what the entries take, and that number's complement.
const TALLY: &str = "tally";
/// No file that the service gives is larger.
const MAX_ENTRY_BYTES: u64 = 96 << 20;
/// A full cache frees one part in so many at once, since choosing what goes looks at every entry.
const SLACK: u64 = 8;
/// An entry's time says when it was last used, to within this.
const TOUCH_GAP: Duration = Duration::from_secs(600);
const LOCK_PATIENCE: Duration = Duration::from_secs(2);
const LOCK_POLL: Duration = Duration::from_millis(2);
/// After a failure, so that a frozen or read-only cache costs nothing for each further file.
const REST: Duration = Duration::from_secs(60);

pub struct SharedCache {
    dir: PathBuf,
    max_bytes: u64,
    /// When filling last failed. Held while this process fills.
    failed_at: Mutex<Option<Instant>>,
}

impl SharedCache {
    pub fn new(dir: &Path, max_bytes: u64) -> Self {
        Self { dir: dir.join(DIR_NAME), max_bytes, failed_at: Mutex::new(None) }
    }

    pub fn is_empty(&self) -> bool {
        !fs::read_dir(&self.dir).is_ok_and(|all| all.flatten().any(|it| it.file_name() != TALLY))
    }

    pub fn get(&self, hash: Hash) -> Option<Bytes> {
        let path = self.entry(hash);
        let file = options().read(true).open(&path).ok()?;
        let found = file.metadata().ok()?;
        let mut bytes =
            vec![0; if found.len() > MAX_ENTRY_BYTES { 0 } else { found.len() as usize }];
        // Both changes below fail in a read-only cache, which is as good without them.
        if (&file).read_exact(&mut bytes).is_err() || Hash::of(&bytes) != hash {
            fs::remove_file(path).ok();
            return None;
        }
        if found.modified().is_ok_and(|at| at.elapsed().is_ok_and(|age| age > TOUCH_GAP)) {
            file.set_modified(SystemTime::now()).ok();
        }
        Some(bytes.into())
    }

    /// Adds those that it lacks and has room for.
    pub fn fill(&self, files: &[(Hash, Bytes)]) {
        let mut failed_at = self.failed_at.lock();
        if failed_at.is_some_and(|at| at.elapsed() < REST) {
            return;
        }
        if let Err(error) = self.add(files)
            && failed_at.replace(Instant::now()).is_none()
        {
            tracing::info!("nothing is added to the shared cache {}: {error}", self.dir.display());
        }
    }

    fn add(&self, files: &[(Hash, Bytes)]) -> io::Result<()> {
        let is_there = |(hash, bytes): &(Hash, Bytes)| {
            self.entry(*hash).symlink_metadata().is_ok_and(|it| it.len() == bytes.len() as u64)
        };
        let mut new: Vec<_> = files.iter().filter(|it| !is_there(it)).collect();
        if new.is_empty() {
            return Ok(());
        }
        let tally = self.lock()?;
        let mut used = read_tally(&tally).map_or_else(|| self.trim(u64::MAX), Ok)?;
        // Half of the disk's room at most, since the mirrors may need it.
        let room = free_bytes(&self.dir)?.saturating_add(used).saturating_sub(RESERVE_BYTES);
        let (limit, mut needed) = (self.max_bytes.min(room / 2), 0);
        new.retain(|(_, bytes)| {
            let total = needed + footprint(bytes.len() as u64);
            (total <= limit).then(|| needed = total).is_some()
        });
        if used.saturating_add(needed) > limit {
            used = self.trim((limit - limit / SLACK).min(limit - needed))?;
        }
        // Before the entries, so that a kill leaves it too high.
        let total = used + needed;
        tally.write_all_at([total, !total].map(u64::to_le_bytes).as_flattened(), 0)?;
        new.into_iter().try_for_each(|(hash, bytes)| {
            options()
                .write(true)
                .create(true)
                .truncate(true)
                .open(self.entry(*hash))?
                .write_all(bytes)
        })
    }

    fn lock(&self) -> io::Result<File> {
        make_private_dir(&self.dir)?;
        let found = self.dir.symlink_metadata()?;
        if !found.is_dir() || !is_private(&found) {
            return Err(io::Error::other("it is not this user's alone; give it mode 700"));
        }
        let tally = options().read(true).write(true).create(true).open(self.dir.join(TALLY))?;
        let deadline = Instant::now() + LOCK_PATIENCE;
        loop {
            match tally.try_lock() {
                Err(TryLockError::WouldBlock) if Instant::now() < deadline => sleep(LOCK_POLL),
                locked => return Ok(locked.map(|()| tally)?),
            }
        }
    }

    /// Removes the least recently used entries down to `limit`, and returns what the rest take.
    fn trim(&self, limit: u64) -> io::Result<u64> {
        let describe = |entry: fs::DirEntry| {
            let hash: Hash = entry.file_name().to_str()?.parse().ok()?;
            let found = entry.metadata().ok().filter(|it| !it.is_dir())?;
            Some((found.modified().ok()?, footprint(found.len()), hash))
        };
        let mut entries: Vec<_> = fs::read_dir(&self.dir)?.flatten().filter_map(describe).collect();
        entries.sort_unstable();
        let mut used = entries.iter().map(|(_, bytes, _)| bytes).sum();
        for (_, bytes, hash) in entries {
            if used <= limit {
                break;
            }
            if_present(fs::remove_file(self.entry(hash)))?;
            used -= bytes;
        }
        Ok(used)
    }

    fn entry(&self, hash: Hash) -> PathBuf {
        self.dir.join(hash.to_string())
    }
}

/// Neither a symlink nor a FIFO that stands in an entry's place leads anywhere.
fn options() -> fs::OpenOptions {
    let mut options = File::options();
    options.mode(0o600).custom_flags((OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK).bits());
    options
}

fn read_tally(tally: &File) -> Option<u64> {
    let mut words = [[0; 8]; 2];
    tally.read_exact_at(words.as_flattened_mut(), 0).ok()?;
    let [total, complement] = words.map(u64::from_le_bytes);
    (total == !complement).then_some(total)
}

#[cfg(test)]
mod tests {
    use std::{os::unix::fs::PermissionsExt, thread};

    use super::*;

    const BLOCK: u64 = 4096;

    fn file(number: usize) -> (Hash, Bytes) {
        (Hash::of(number.to_string()), number.to_string().into())
    }

    fn held(cache: &SharedCache, below: usize) -> Vec<usize> {
        (0..below).filter(|number| cache.get(file(*number).0).is_some()).collect()
    }

    #[test]
    fn version_1_is_read_and_a_damaged_entry_gives_way_to_a_good_one() {
        let top = tempfile::tempdir().unwrap();
        let cache = SharedCache::new(top.path(), 1 << 20);
        assert!(cache.is_empty());
        cache.fill(&[file(0)]);
        let one = "files-v1/6b86b273ff34fce19d6b804eff5a3f5747ada4eaa22f1d49c01e52ddb7875b4b";
        for (text, numbers) in [("1", vec![0, 1]), ("2", vec![0])] {
            fs::write(top.path().join(one), text).unwrap();
            assert_eq!(held(&cache, 3), numbers);
        }
        cache.fill(&[file(1)]);
        assert_eq!((held(&cache, 3), cache.is_empty()), (vec![0, 1], false));
    }

    #[test]
    fn the_least_recently_used_go_even_if_the_tally_is_damaged() {
        let top = tempfile::tempdir().unwrap();
        let cache = SharedCache::new(top.path(), 3 * BLOCK);
        cache.fill(&[0, 1, 2].map(file));
        for number in 0..3 {
            let long_ago = SystemTime::UNIX_EPOCH + Duration::from_secs(number as u64);
            File::open(cache.entry(file(number).0)).unwrap().set_modified(long_ago).unwrap();
        }
        cache.get(file(0).0).unwrap();
        fs::write(cache.dir.join(TALLY), [0; 16]).unwrap();
        cache.fill(&[file(3), (Hash::of([0; 20_000]), vec![0; 20_000].into())]);
        assert_eq!(held(&cache, 4), [0, 2, 3]);
    }

    #[test]
    fn many_that_fill_at_once_keep_to_its_size_and_read_only_true_bytes() {
        let top = tempfile::tempdir().unwrap();
        let work = |seed| {
            let (cache, mut dice) =
                (SharedCache::new(top.path(), 20 * BLOCK), fastrand::Rng::with_seed(seed));
            for _ in 0..100 {
                cache.fill(&[(); 3].map(|()| file(dice.usize(..60))));
                let (hash, bytes) = file(dice.usize(..60));
                assert!(cache.get(hash).is_none_or(|found| found == bytes));
            }
        };
        thread::scope(|scope| (0..4).for_each(|seed| drop(scope.spawn(move || work(seed)))));
        assert!((1..=20).contains(&held(&SharedCache::new(top.path(), 0), 60).len()));
    }

    #[test]
    fn a_folder_that_others_can_enter_is_read_and_never_filled() {
        let top = tempfile::tempdir().unwrap();
        let cache = SharedCache::new(top.path(), 1 << 20);
        cache.fill(&[file(0)]);
        fs::set_permissions(&cache.dir, fs::Permissions::from_mode(0o755)).unwrap();
        cache.fill(&[file(1)]);
        assert_eq!(held(&cache, 2), [0]);
    }
}
