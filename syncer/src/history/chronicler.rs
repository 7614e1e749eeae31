//! Turns what the engine does into history, on the engine's thread: each entry is written before the
//! engine can commit the step that it describes.

use std::{
    collections::{HashMap, HashSet},
    fs::File,
    io,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    sync::{Arc, mpsc},
    thread::{self, JoinHandle},
};

use jiff::{SignedDuration, Timestamp};
use nix::{
    fcntl::{OFlag, readlinkat},
    sys::stat::Mode,
};
use relayfile_state::{
    Hash, RelPath,
    changes::{Change, Entry, Origin, Start, Verb, read_page},
    row::{Content, Kind},
};

use super::{History, read_as};
use crate::{
    config::Config,
    engine::{Agreed, Passage, is_lazy},
    local::{Root, stamp},
    plan::same_bytes,
};

/// A larger file is copied on another thread.
const COPIED_AT_ONCE: u64 = 256 << 10;
/// A file's times come from a clock that lags by up to one of the kernel's ticks.
const CLOCK_LAG: SignedDuration = SignedDuration::from_millis(10);
/// The index is committed long before a change is this old.
const UNCOMMITTED_AGE: SignedDuration = SignedDuration::from_secs(60);
/// As many as the largest rename that is likely to be under way.
const MAX_NEW_NAMES: usize = 50_000;

/// A change, as far as needed to know it again.
type Step = (Verb, Option<Hash>);

/// Tells a FUSE mount of a peer's change, which must come before a reader can hear of it.
type Announce = Box<dyn Fn(&RelPath, Verb)>;

pub struct Chronicler {
    history: Arc<History>,
    config: Config,
    root: Root,
    is_bootstrapped: bool,
    announce: Announce,
    /// What the disk showed at the paths that are being replaced, with its permission bits.
    shown: HashMap<RelPath, (Content, u16)>,
    /// The content of the files that this run created on the service, and has not changed since.
    new_names: HashSet<Hash>,
    /// The number of the earlier run's last change, and once they are needed, its last changes.
    inherited: (u64, Option<HashMap<RelPath, Step>>),
    copier: Option<(mpsc::Sender<Hash>, JoinHandle<()>)>,
}

impl Chronicler {
    pub fn start(
        history: Arc<History>,
        config: &Config,
        root: Root,
        is_bootstrapped: bool,
        announce: Announce,
    ) -> io::Result<Self> {
        history.with_writer(|_| Ok(()));
        let inherited = (*history.newest.borrow(), None);
        let ((hashes, queue), keeper) = (mpsc::channel(), history.clone());
        let copy_all = move || queue.iter().for_each(|hash| copy(&keeper, hash));
        let copier = Some((hashes, thread::Builder::new().name("history".into()).spawn(copy_all)?));
        let (config, shown, new_names) = (config.clone(), HashMap::new(), HashSet::new());
        Ok(Self {
            history,
            config,
            root,
            is_bootstrapped,
            announce,
            shown,
            new_names,
            inherited,
            copier,
        })
    }

    pub fn set_bootstrapped(&mut self, is_bootstrapped: bool) {
        self.is_bootstrapped = is_bootstrapped;
    }

    /// `base_text` gives the path's merge base, if that has this hash.
    pub fn witness(
        &mut self,
        path: &RelPath,
        passage: Passage,
        base_text: impl FnOnce(Hash) -> Option<Vec<u8>>,
    ) {
        match passage {
            Passage::Replacing { local, base } => self.keep_file(path, (local, base), base_text),
            Passage::Sending { remote_path, hash, size, is_delete } => {
                self.keep_remote((remote_path, is_delete), (hash, size), base_text);
            }
            Passage::Agreed(agreed) => self.record(path.clone(), agreed),
            Passage::Denied => self.history.deny(path),
        }
    }

    fn record(&mut self, path: RelPath, agreed: Agreed) {
        let Agreed { from, before, after, revision, is_recovered } = agreed;
        let revision = revision.filter(|it| !it.is_empty()).map(String::from);
        let shown = self.shown.remove(&path).filter(|_| from == Origin::Remote);
        let change = match (before, after) {
            _ if before == after => return,
            (None, _) => Verb::Created,
            (_, None) => Verb::Deleted,
            _ => Verb::Updated,
        };
        let hash = after.map(|after| after.hash);
        // The first fetch of a file is no change of it.
        let is_first_fetch = (change, from) == (Verb::Created, Origin::Remote)
            && (!self.is_bootstrapped || is_lazy(&self.config, &path));
        if is_first_fetch || (is_recovered && self.was_recorded(&path, (change, hash))) {
            return;
        }
        if (change, from) == (Verb::Created, Origin::Local) && self.new_names.len() < MAX_NEW_NAMES
        {
            self.new_names.extend(hash);
        }
        if from == Origin::Remote {
            (self.announce)(&path, change);
        }
        let time = Timestamp::now();
        let made = match from {
            Origin::Local => changed_at(&self.root, &path, before.is_none()).min(time),
            Origin::Remote => time,
        };
        let (shown, mode) = shown.unzip();
        let change = Some(Change { change, from, revision, hash });
        self.history.append(Entry {
            seq: 0,
            time,
            made,
            path,
            before: shown.or(before),
            mode,
            change,
        });
    }

    fn was_recorded(&mut self, path: &RelPath, step: Step) -> bool {
        let (last, steps) = &mut self.inherited;
        let steps = steps.get_or_insert_with(|| last_steps(&self.history, *last));
        steps.remove(path) == Some(step)
    }

    fn keep_file(
        &mut self,
        path: &RelPath,
        (local, base): (Option<Content>, Option<Content>),
        base_text: impl FnOnce(Hash) -> Option<Vec<u8>>,
    ) {
        let is_edited = !same_bytes(local, base);
        if let Some(text) = base.filter(|_| is_edited).and_then(|base| base_text(base.hash)) {
            self.history.keep(&text);
        }
        let Some(local) = local else { return };
        if is_edited {
            let (time, path) = (Timestamp::now(), path.clone());
            let made = changed_at(&self.root, &path, base.is_none()).min(time);
            let (before, mode, change) = (base, None, None);
            self.history.append(Entry { seq: 0, time, made, path, before, mode, change });
        }
        self.new_names.remove(&local.hash);
        match self.keep_bytes(path, local) {
            Ok(mode) => drop(self.shown.insert(path.clone(), (local, mode))),
            // The swap meets the same change or error, and deals with it.
            Err(error) => tracing::debug!("cannot keep {path} in the history: {error}"),
        }
    }

    fn keep_bytes(&self, path: &RelPath, local: Content) -> io::Result<u16> {
        let history = &self.history;
        if local.kind == Kind::Symlink {
            let link = self.root.open(path.as_path(), OFlag::O_PATH, Mode::empty())?;
            history.keep(readlinkat(&link, "")?.as_bytes());
            return Ok(0o777);
        }
        let file = File::from(self.root.open_to_read(path.as_path())?);
        let found = file.metadata()?;
        if found.is_file() && history.versions.has_room_for(found.len()) {
            history.in_transit.lock().insert(local.hash, Arc::new(file));
            let copier = self.copier.as_ref().filter(|_| found.len() > COPIED_AT_ONCE);
            if copier.is_none_or(|(hashes, _)| hashes.send(local.hash).is_err()) {
                copy(history, local.hash);
            }
        }
        Ok((found.mode() & 0o777) as u16)
    }

    /// A delete may be the second half of a rename, which destroys nothing.
    fn keep_remote(
        &mut self,
        (remote_path, is_delete): (String, bool),
        (hash, size): (Hash, u64),
        base_text: impl FnOnce(Hash) -> Option<Vec<u8>>,
    ) {
        let (history, is_renamed) = (&self.history, self.new_names.remove(&hash) && is_delete);
        if !history.versions.has_room_for(size) || history.versions.renew(hash) {
            return;
        }
        match base_text(hash) {
            Some(text) => history.keep(&text),
            None if is_renamed => {}
            None => drop(history.doomed.lock().insert(remote_path)),
        }
    }
}

impl Drop for Chronicler {
    fn drop(&mut self) {
        if let Some((hashes, thread)) = self.copier.take() {
            drop(hashes);
            // A panic has printed itself already.
            thread.join().ok();
        }
        self.history.forget_denied();
    }
}

fn copy(history: &History, hash: Hash) {
    let file = history.in_transit.lock().get(&hash).cloned();
    if let Some(bytes) = file.and_then(|file| read_as(&file, hash)) {
        history.survive(history.versions.put(hash, &bytes));
    }
    history.in_transit.lock().remove(&hash);
}

/// The last change of each path in the minute that ends with change number `last`.
fn last_steps(history: &History, last: u64) -> HashMap<RelPath, Step> {
    let start = Start::After(last.saturating_sub(1));
    let page = read_page(&history.folder, start).unwrap_or_default();
    let since = page.entries.first().and_then(|it| it.time.checked_sub(UNCOMMITTED_AGE).ok());
    let span = since.and_then(|since| history.since(since).ok()).unwrap_or_default();
    let entries = span.entries.into_iter().take_while(|entry| entry.seq <= last);
    entries
        .filter_map(|it| it.change.map(|change| (it.path, (change.change, change.hash))))
        .collect()
}

/// When the file at `path` last changed; for one that is gone, now. One that `is_new` may have come with a
/// directory, whose rename changes that directory's ctime and not its mtime.
pub fn changed_at(root: &Root, path: &RelPath, is_new: bool) -> Timestamp {
    let look = |path: &RelPath| root.stat(path.as_path()).ok().map(|found| stamp(&found));
    let dirs = path.ancestors().filter(|_| is_new).filter_map(|dir| look(&dir));
    let moved = dirs.filter(|dir| dir.ctime != dir.mtime).map(|dir| dir.ctime);
    let ctime = look(path).map(|file| moved.fold(file.ctime, i64::max));
    let time = ctime.and_then(|ctime| Timestamp::from_nanosecond(ctime.into()).ok());
    time.and_then(|time| time.checked_add(CLOCK_LAG).ok()).unwrap_or_else(Timestamp::now)
}
