//! The lazy files that are on disk: how much they take, and which goes next under `--cache-max-size`.
//!
//! A file that is missing and has a base is a delete. So before one is evicted it is *marked*, in a
//! flushed commit, and a start takes a marked file that is missing for a gap. Marks are made ahead,
//! once the cache is half full, so that making room seldom waits for a commit. Any change of a file
//! ends its mark.

mod evicted_files;
mod evicting;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use relayfile_state::{
    RelPath,
    bases::{MAX_BASE_BYTES, is_mergeable},
    coverage::{CacheRecord, Look},
    row::{Kind, Local, Revision, Row},
};

pub use self::evicted_files::EvictedFiles;
use super::{Now, paths::Paths};
use crate::scope::Scope;

const BLOCK_BYTES: u64 = 4096;
/// Git reads these to find out that nothing has changed, so they are never evicted.
const GIT_FILES: [&str; 3] = [".gitignore", ".gitattributes", ".gitmodules"];

/// The FUSE face's part in an eviction. Unless the file is in use, it runs the removal while no call can
/// reach the file, and returns whether that succeeded.
pub type EvictionHook = Box<dyn Fn(&RelPath, &mut dyn FnMut(Look) -> bool) -> bool>;

#[derive(Default)]
pub struct Cache {
    limit: Option<u64>,
    boot: Option<u32>,
    /// Without it nothing is evicted.
    hook: Option<EvictionHook>,
    files: BTreeMap<RelPath, File>,
    /// Those that could go, least recently used first.
    order: BTreeMap<u64, RelPath>,
    /// Counts the uses of files, and says when the last one was.
    uses: (u64, Option<Instant>),
    bytes: Bytes,
    /// What is on its way from the service.
    expected: BTreeMap<RelPath, u64>,
    /// A guess for those: whether the last file to arrive was binary.
    expects_binary: bool,
    unmarked: BTreeSet<RelPath>,
    /// The files whose marks the commit under way has.
    marking: Vec<RelPath>,
    evicted_files: EvictedFiles,
    /// The paths whose records the index lacks.
    changed: BTreeSet<RelPath>,
    /// When to look again, after finding too little that could go.
    retry_at: Option<Instant>,
    /// Since when that has kept it over its size, and whether the log says so.
    over: Option<(Instant, bool)>,
}

#[derive(Debug, Default)]
struct Bytes {
    all: u64,
    expected: u64,
    /// Of the files that could go: with a committed mark, and without.
    marked: u64,
    loose: u64,
}

#[derive(Debug, Default)]
struct File {
    size: u64,
    is_binary: bool,
    used: u64,
    /// The revision that it is a true copy of. Nothing, while it must stay.
    spare: Option<Revision>,
    mark: Mark,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
enum Mark {
    #[default]
    None,
    Committing,
    Committed,
}

/// How a path's last step ended.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Progress {
    Settled,
    /// A chore is writing its file.
    Placing,
    Fetching,
    Other,
}

/// With its merge base, as if that did not compress.
fn cost(size: u64, is_binary: bool) -> u64 {
    // Sizes are the service's word, and sums of them must not overflow.
    let size = size.min(1 << 36);
    let has_base = !is_binary && size <= MAX_BASE_BYTES as u64;
    size.next_multiple_of(BLOCK_BYTES) + if has_base { size } else { 0 }
}

impl Cache {
    /// The marks among `records` have been acted on, and end here.
    pub fn load(
        (scope, paths): (&Scope, &Paths),
        records: BTreeMap<RelPath, CacheRecord>,
        boot: Option<u32>,
        now: Now,
    ) -> Self {
        let mut cache = Self { boot, limit: scope.coverage().cache_max_bytes, ..Self::default() };
        let root = RelPath::root();
        let rows = paths.below(&root).filter(|_| cache.limit.is_some());
        let mut by_age: Vec<_> = rows
            .filter_map(|(path, row)| match row.local {
                Local::File { stamp, .. } => Some((stamp.map(|it| it.ctime), path)),
                _ => None,
            })
            .collect();
        by_age.sort_by_key(|(changed, _)| changed.unwrap_or(i64::MAX));
        for (_, path) in by_age {
            cache.note(path, (scope, paths), Progress::Settled, now);
        }
        for (path, record) in records {
            let CacheRecord { may_go, is_binary, evicted_file, .. } = record;
            if is_binary && cache.files.contains_key(&path) {
                cache.update(&path, |file| file.is_binary = true);
            }
            let is_kept = scope.is_lazy(&path);
            cache.evicted_files.set(&path, evicted_file.filter(|_| is_kept));
            if cache.evicted_files.follow(&path, paths.row(&path), now) || may_go || !is_kept {
                cache.changed.insert(path);
            }
        }
        cache.uses.1 = None;
        cache
    }

    pub fn set_eviction_hook(&mut self, hook: EvictionHook) {
        self.hook = Some(hook);
    }

    /// Ends evictions, and the marks with them: what is deleted before the next start is a delete.
    pub fn stop(&mut self) {
        if self.hook.take().is_some() {
            for path in self.order.values().cloned().collect::<Vec<_>>() {
                self.update(&path, |file| file.mark = Mark::None);
            }
        }
    }

    pub fn evicted_files(&self) -> &EvictedFiles {
        &self.evicted_files
    }

    /// How much it takes, if there is a limit, and whether that is too much.
    pub fn usage(&self) -> (Option<u64>, bool) {
        (self.limit.map(|_| self.bytes.all), self.limit.is_some_and(|it| self.bytes.all > it))
    }

    pub fn len(&self) -> usize {
        self.files.len() + self.expected.len() + self.evicted_files.len()
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.retry_at
    }

    /// What a file of this listed size is likely to take.
    pub fn estimate(&self, size: u64) -> u64 {
        cost(size, self.expects_binary)
    }

    /// How much may be fetched ahead of a reader, in all and in addition to what is on its way.
    pub fn room_ahead(&self) -> Option<(u64, u64)> {
        self.limit.map(|limit| (limit / 2, (limit / 2).saturating_sub(self.bytes.expected)))
    }

    /// The path has been considered. Returns whether it was marked, and a user has deleted it.
    pub fn note(
        &mut self,
        path: &RelPath,
        (scope, paths): (&Scope, &Paths),
        progress: Progress,
        now: Now,
    ) -> bool {
        if !scope.is_lazy(path) {
            return false;
        }
        let row = paths.row(path);
        if self.evicted_files.follow(path, row, now) {
            self.changed.insert(path.clone());
        }
        if !scope.is_cached(path) {
            return false;
        }
        let listed = row.remote.version().map_or(0, |version| version.size);
        self.expect(path, (progress == Progress::Fetching).then(|| self.estimate(listed)));
        let size = match row.local {
            Local::File { content, .. } if content.kind == Kind::Symlink => None,
            Local::File { stamp: Some(stamp), .. } => Some(stamp.size),
            Local::File { .. } => Some(listed.max(paths.sight(path).size.into())),
            _ => (progress == Progress::Placing).then_some(listed),
        };
        let Some(size) = size else {
            let is_deleted = row.base.is_some();
            return self.forget(path).is_some_and(|it| it.mark != Mark::None) && is_deleted;
        };
        let stays = scope.is_pinned(path) || GIT_FILES.contains(&path.name());
        let is_spare = progress == Progress::Settled && Paths::is_in_sync(row) && !stays;
        let spare = is_spare.then(|| row.base_revision.clone());
        if self.files.get(path).is_none_or(|file| (file.size, &file.spare) != (size, &spare)) {
            self.uses = (self.uses.0 + 1, Some(now.instant));
            let (used, mark) = (self.uses.0, Mark::None);
            self.update(path, |file| *file = File { size, used, spare, mark, ..*file });
            self.retry_at.take_if(|_| is_spare);
        }
        false
    }

    /// `content` is about to be placed at the path. Returns how much more the cache will take for it.
    pub fn note_arriving(&mut self, path: &RelPath, row: &Row, content: &[u8], now: Now) -> u64 {
        if self.evicted_files.follow(path, row, now) {
            self.changed.insert(path.clone());
        }
        let is_binary = !is_mergeable(content);
        self.expects_binary = is_binary;
        self.update(path, |file| (file.is_binary, file.spare) = (is_binary, None));
        let size = self.files.get(path).map_or(0, |file| file.size);
        cost(content.len() as u64, is_binary).saturating_sub(cost(size, is_binary))
    }

    /// A peer has changed a lazy file that is not on disk.
    pub fn note_gap_change(&mut self, path: &RelPath, row: &Row, now: Now) {
        if self.evicted_files.note_change(path, row, now) {
            self.changed.insert(path.clone());
        }
    }

    pub fn note_use(&mut self, path: &RelPath, now: Instant) {
        if self.files.contains_key(path) {
            self.uses = (self.uses.0 + 1, Some(now));
            let used = self.uses.0;
            self.update(path, |file| file.used = used);
        }
    }

    fn expect(&mut self, path: &RelPath, bytes: Option<u64>) {
        self.bytes.expected -= self.expected.remove(path).unwrap_or(0);
        self.bytes.expected += bytes.unwrap_or(0);
        self.expected.extend(bytes.map(|bytes| (path.clone(), bytes)));
    }

    /// Every change of a file's entry goes through here, or through [`Self::forget`].
    fn update(&mut self, path: &RelPath, change: impl FnOnce(&mut File)) {
        let mut file = self.take_out(path).unwrap_or_default();
        let stored = |file: &File| (file.mark != Mark::None, file.is_binary);
        let before = stored(&file);
        change(&mut file);
        let bytes = cost(file.size, file.is_binary);
        self.bytes.all += bytes;
        if file.spare.is_some() {
            *self.bytes.share(file.mark) += bytes;
            self.order.insert(file.used, path.clone());
            self.unmarked.extend((file.mark == Mark::None).then(|| path.clone()));
        } else {
            file.mark = Mark::None;
        }
        if stored(&file) != before {
            self.changed.insert(path.clone());
        }
        self.files.insert(path.clone(), file);
    }

    fn forget(&mut self, path: &RelPath) -> Option<File> {
        let file = self.take_out(path)?;
        self.changed.insert(path.clone());
        Some(file)
    }

    fn take_out(&mut self, path: &RelPath) -> Option<File> {
        let file = self.files.remove(path)?;
        let bytes = cost(file.size, file.is_binary);
        self.bytes.all -= bytes;
        if file.spare.is_some() {
            *self.bytes.share(file.mark) -= bytes;
            self.order.remove(&file.used);
            self.unmarked.remove(path);
        }
        Some(file)
    }

    // Marks.

    /// The limit, while evictions are on and it is near.
    fn nearing(&self) -> Option<u64> {
        let is_near = |limit: &u64| self.bytes.all + self.bytes.expected > limit / 2;
        self.limit.filter(|_| self.hook.is_some()).filter(is_near)
    }

    pub fn has_changes(&self) -> bool {
        !self.changed.is_empty() || (self.nearing().is_some() && !self.unmarked.is_empty())
    }

    /// Whether a commit should begin now.
    pub fn wants_marks(&self) -> bool {
        let is_due = self.nearing().is_some_and(|limit| self.bytes.loose > limit / 6);
        !self.unmarked.is_empty() && (is_due || self.awaits_marks())
    }

    /// Whether what is fetched now would have no room until a commit has ended. A quarter is kept in
    /// hand, since some of the marked files will be in use when their turn comes.
    pub fn awaits_marks(&self) -> bool {
        let Bytes { all, expected, marked, loose } = self.bytes;
        self.nearing()
            .is_some_and(|limit| loose > limit / 16 && all + expected - marked > limit / 4 * 3)
    }

    /// For a commit that is beginning.
    pub fn take_changes(&mut self) -> BTreeMap<RelPath, Option<CacheRecord>> {
        if self.nearing().is_some() {
            self.marking = self.unmarked.iter().cloned().collect();
            for path in self.marking.clone() {
                self.update(&path, |file| file.mark = Mark::Committing);
            }
        }
        let record = |path: RelPath| {
            let file = self.files.get(&path);
            let may_go = file.is_some_and(|file| file.mark != Mark::None);
            let record = CacheRecord {
                may_go,
                boot: self.boot.filter(|_| may_go),
                is_binary: file.is_some_and(|file| file.is_binary),
                evicted_file: self.evicted_files.of(&path),
            };
            (path, Some(record).filter(|record| *record != CacheRecord::default()))
        };
        std::mem::take(&mut self.changed).into_iter().map(record).collect()
    }

    pub fn on_committed(&mut self) {
        for path in std::mem::take(&mut self.marking) {
            if self.files.get(&path).is_some_and(|file| file.mark == Mark::Committing) {
                self.update(&path, |file| file.mark = Mark::Committed);
                self.retry_at = None;
            }
        }
    }
}

impl Bytes {
    fn share(&mut self, mark: Mark) -> &mut u64 {
        if mark == Mark::Committed { &mut self.marked } else { &mut self.loose }
    }
}
