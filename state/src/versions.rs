//! The versions of files that sync has replaced or removed: one file each, named `<hash>.<owner>`.
//! The owner is a hash of the path that it was last kept for.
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
    time::{SystemTime, UNIX_EPOCH},
};

use nix::sys::statvfs::statvfs;

use crate::{Hash, RelPath};

/// Carries the format's version.
const DIR_NAME: &str = "history-v1";
/// What the smallest file takes on most disks.
const BLOCK_BYTES: u64 = 4 << 10;
/// Left free for the mirror and its index.
const RESERVE_BYTES: u64 = 64 << 20;
/// Where room is short, a path that has more than a few versions may take one share of it.
const FEW: usize = 2;
const SHARES: u64 = 8;
const PARTIAL: &str = "partial";

pub struct Versions {
    dir: PathBuf,
    max_bytes: u64,
    /// Listed on first use.
    stock: Mutex<Option<Stock>>,
}

#[derive(Default)]
struct Stock {
    kept: HashMap<Hash, Kept>,
    bytes: u64,
    by_age: BTreeSet<(SystemTime, Hash)>,
    by_owner: BTreeSet<(Owner, SystemTime, Hash)>,
    /// How many versions each owner has, and their bytes.
    shares: HashMap<Owner, (usize, u64)>,
    /// The owners of more than [`FEW`] versions, by the bytes that those take.
    busy: BTreeSet<(u64, Owner)>,
}

/// The first half of a path's hash.
type Owner = [u8; 16];

struct Kept {
    owner: Owner,
    time: SystemTime,
    bytes: u64,
}

impl Versions {
    pub fn new(folder: &Path, max_bytes: u64) -> Self {
        Self { dir: folder.join(DIR_NAME), max_bytes, stock: Mutex::new(None) }
    }

    pub fn has_room_for(&self, size: u64) -> bool {
        footprint(size) <= self.max_bytes
    }

    /// Whether the version is kept. If so, it counts as kept just now, for `path`.
    pub fn renew(&self, path: &RelPath, hash: Hash) -> bool {
        let (owner, time) = (owner(path), SystemTime::now());
        let renewed = self.with_stock(|stock| {
            let old = stock.kept.get(&hash).ok_or(io::ErrorKind::NotFound)?;
            fs::rename(self.file(hash, &old.owner), self.file(hash, &owner))?;
            let file = File::open(self.file(hash, &owner));
            stock.add(hash, Kept { owner, time, bytes: old.bytes });
            file?.set_modified(time)
        });
        renewed.is_ok()
    }

    /// Makes room for `bytes`, and keeps them. Does nothing if they could never fit.
    pub fn put(&self, path: &RelPath, hash: Hash, bytes: &[u8]) -> io::Result<()> {
        let size = footprint(bytes.len() as u64);
        if size > self.max_bytes || self.renew(path, hash) {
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
        let file = self.file(hash, &owner(path));
        self.with_stock(|stock| {
            let fits_disk = stock.bytes.saturating_add(free).saturating_sub(RESERVE_BYTES);
            let room = self.max_bytes.min(fits_disk).checked_sub(size);
            self.shrink(stock, room.ok_or(io::ErrorKind::StorageFull)?)?;
            stock.add(hash, Kept { owner: owner(path), time: SystemTime::now(), bytes: size });
            Ok(())
        })?;
        let partial = file.with_extension(PARTIAL);
        let mut options = File::options();
        let made = options.write(true).create(true).truncate(true).mode(0o600).open(&partial);
        made.and_then(|mut made| made.write_all(bytes))
            .and_then(|()| fs::rename(&partial, file))
            .or_else(|error| remove(&partial).and(self.forget(hash)).and(Err(error)))
    }

    pub fn get(&self, hash: Hash) -> Option<Vec<u8>> {
        let file = |stock: &mut Stock| stock.kept.get(&hash).map(|it| self.file(hash, &it.owner));
        let bytes = fs::read(self.with_stock(|stock| Ok(file(stock))).ok()??).ok()?;
        if Hash::of(&bytes) == hash {
            return Some(bytes);
        }
        tracing::warn!("the version {hash} in {} is damaged, and is dropped", self.dir.display());
        self.forget(hash).ok();
        None
    }

    /// Drops every version that was last kept for `path`.
    pub fn forget_path(&self, path: &RelPath) -> io::Result<()> {
        let owner = owner(path);
        self.with_stock(|stock| {
            while let Some(hash) = stock.oldest_of(owner) {
                self.discard(stock, hash)?;
            }
            Ok(())
        })
    }

    /// Drops what was kept before `time`, and whatever is over the limit.
    pub fn expire(&self, time: SystemTime) -> io::Result<()> {
        self.with_stock(|stock| {
            while let Some(&(_, hash)) = stock.by_age.first().filter(|(kept_at, _)| *kept_at < time)
            {
                self.discard(stock, hash)?;
            }
            self.shrink(stock, self.max_bytes)
        })
    }

    fn forget(&self, hash: Hash) -> io::Result<()> {
        self.with_stock(|stock| self.discard(stock, hash))
    }

    /// A log that grows all day would push every other file out, so a path that has many versions,
    /// and more than its share, gives up its own first.
    fn shrink(&self, stock: &mut Stock, bytes: u64) -> io::Result<()> {
        while stock.bytes > bytes {
            let hog = stock.busy.last().filter(|(taken, _)| *taken > bytes / SHARES);
            let own = hog.and_then(|(_, owner)| stock.oldest_of(*owner));
            let Some(hash) = own.or(stock.by_age.first().map(|(_, hash)| *hash)) else { break };
            self.discard(stock, hash)?;
        }
        Ok(())
    }

    fn discard(&self, stock: &mut Stock, hash: Hash) -> io::Result<()> {
        stock.kept.get(&hash).map_or(Ok(()), |kept| remove(&self.file(hash, &kept.owner)))?;
        stock.remove(hash);
        Ok(())
    }

    fn with_stock<T>(&self, work: impl FnOnce(&mut Stock) -> io::Result<T>) -> io::Result<T> {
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
            let (name, found) = (entry.file_name(), entry.metadata()?);
            let parts = name.to_str().and_then(|name| name.split_once('.'));
            match parts.and_then(|(hash, owner)| Some((hash.parse().ok()?, parse_owner(owner)?))) {
                _ if !found.is_file() => {}
                Some((hash, owner)) if !stock.kept.contains_key(&hash) => {
                    let (time, bytes) = (found.modified()?.max(UNIX_EPOCH), footprint(found.len()));
                    stock.add(hash, Kept { owner, time, bytes });
                }
                _ => remove(&entry.path())?,
            }
        }
        Ok(stock)
    }

    fn file(&self, hash: Hash, owner: &Owner) -> PathBuf {
        self.dir.join(format!("{hash}.{:032x}", u128::from_be_bytes(*owner)))
    }
}

impl Stock {
    fn add(&mut self, hash: Hash, kept: Kept) {
        self.remove(hash);
        self.bytes += kept.bytes;
        self.by_age.insert((kept.time, hash));
        self.by_owner.insert((kept.owner, kept.time, hash));
        self.change_share(kept.owner, |count, bytes| (count + 1, bytes + kept.bytes));
        self.kept.insert(hash, kept);
    }

    fn remove(&mut self, hash: Hash) {
        let Some(kept) = self.kept.remove(&hash) else { return };
        self.bytes -= kept.bytes;
        self.by_age.remove(&(kept.time, hash));
        self.by_owner.remove(&(kept.owner, kept.time, hash));
        self.change_share(kept.owner, |count, bytes| (count - 1, bytes - kept.bytes));
    }

    fn change_share(&mut self, owner: Owner, change: impl Fn(usize, u64) -> (usize, u64)) {
        let (count, bytes) = self.shares.remove(&owner).unwrap_or_default();
        self.busy.remove(&(bytes, owner));
        let (count, bytes) = change(count, bytes);
        self.busy.extend((count > FEW).then_some((bytes, owner)));
        self.shares.extend((count > 0).then_some((owner, (count, bytes))));
    }

    fn oldest_of(&self, owner: Owner) -> Option<Hash> {
        let (found, _, hash) = self.by_owner.range((owner, UNIX_EPOCH, Hash([0; 32]))..).next()?;
        (*found == owner).then_some(*hash)
    }
}

fn owner(path: &RelPath) -> Owner {
    let Hash(hash) = Hash::of(path.as_str());
    std::array::from_fn(|index| hash[index])
}

fn parse_owner(text: &str) -> Option<Owner> {
    u128::from_str_radix(text, 16).ok().filter(|_| text.len() == 32).map(u128::to_be_bytes)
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
        put_for(versions, &text[..1], text);
    }

    fn put_for(versions: &Versions, path: &str, text: &str) {
        versions.put(&RelPath::new(path).unwrap(), Hash::of(text), text.as_bytes()).unwrap();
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
            dir.join("ca978112ca1bbdcafac231b39a23dc4da786eff8147c4e72b9807785afee48bb.ca978112ca1bbdcafac231b39a23dc4d"),
            "a",
        )
        .unwrap();
        fs::write(dir.join(format!("{}.{}", Hash::of("b"), Hash::of("b").short())), "damaged")
            .unwrap();
        assert_eq!(kept(&Versions::new(folder.path(), 1 << 20)), [true, false, false]);
    }

    #[test]
    fn the_version_that_was_kept_longest_ago_goes_first() {
        let folder = tempfile::tempdir().unwrap();
        let versions = Versions::new(folder.path(), 2 * BLOCK_BYTES);
        ["a", "b", "a", "c", &"too large".repeat(1000)].iter().for_each(|it| put(&versions, it));
        assert_eq!(kept(&versions), [true, false, true]);
        let mode = versions
            .file(Hash::of("a"), &owner(&RelPath::new("a").unwrap()))
            .metadata()
            .unwrap()
            .permissions()
            .mode();
        assert_eq!(mode & 0o077, 0);

        let later = Versions::new(folder.path(), 2 * BLOCK_BYTES);
        later.expire(SystemTime::now()).unwrap();
        assert_eq!(kept(&later), [false; 3]);
    }

    #[test]
    fn files_that_keep_changing_push_out_only_their_own_versions_across_restarts_too() {
        let folder = tempfile::tempdir().unwrap();
        let open = || Versions::new(folder.path(), 32 * BLOCK_BYTES);
        ["a", "b"].iter().for_each(|text| put_for(&open(), "edited twice", text));
        (0..200).for_each(|line| put_for(&open(), ["x.log", "y.log"][line % 2], &line.to_string()));
        put(&open(), "c");
        assert_eq!(kept(&open()), [true; 3]);
        assert_eq!(
            ["100", "198", "199"].map(|it| open().get(Hash::of(it)).is_some()),
            [false, true, true]
        );

        open().forget_path(&RelPath::new("edited twice").unwrap()).unwrap();
        assert_eq!(kept(&open()), [false, false, true]);
    }
}
