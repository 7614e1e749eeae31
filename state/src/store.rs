//! Every version of a file that a mirror keeps outside its directory, found by hash.
//!
//! Bytes lie in `packs`, and stay for as long as a pin in the `catalog` names them. A merge base is
//! pinned until its path has another, and so is a text in doubt; a [`Version`] until it expires. Each read is checked against
//! its hash, so damage costs only what it hits. Everything here blocks.

mod catalog;
mod import;
mod marks;
mod packs;
mod room;
mod shared;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeSet,
    io,
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering},
};

use bytes::Bytes;
use jiff::Timestamp;
use nix::sys::statvfs::statvfs;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use self::{
    catalog::Catalog,
    packs::{PACK_BYTES, Packs, Place},
    room::footprint,
};
pub use self::{
    marks::{Mark, MarkedFile, MarkedFiles},
    shared::SharedCache,
};
use crate::{Body, Hash, RelPath, bases::is_mergeable};

/// Carries the format's version.
pub const DIR_NAME: &str = "store-v1";
/// The history leaves so much of its disk free for the mirror and its index.
const RESERVE_BYTES: u64 = 64 << 20;
/// The history passes its size by at most so much, or by one version, before room is made.
const COMMIT_BYTES: u64 = 16 << 20;

/// Why a version is kept.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Pin {
    /// Sync replaced it. These alone count against the history's size, and give way to newer ones.
    History,
    /// A restore needs it, or replaced it. The service has had it.
    Undo,
    /// It may be nowhere else, so it outlasts even a denial of its path.
    Copy,
    /// A mark has it. It never expires, and is not listed among the versions.
    Mark,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Version {
    pub path: RelPath,
    pub hash: Hash,
    pub size: u64,
    pub is_link: bool,
    /// Permission bits. Left out, they become those that the path was last seen with.
    pub mode: Option<u16>,
    /// When it was kept.
    pub time: Timestamp,
    pub pin: Pin,
}

/// A version, with a body that begins with its bytes.
pub type Deposit = (Version, Body);

/// Why a deposit was not kept.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum NotKept {
    #[error("it does not fit --history-max-size, or the disk of --state-dir")]
    NoRoom,
    #[error("it changed while it was being copied")]
    Changed,
    #[error("{0}; check the space and permissions of --state-dir")]
    Failed(String),
}

/// A change that a power cut may undo.
#[derive(Debug, Clone)]
pub enum Edit {
    /// Replaces the path's merge base. One that is `apart` shares no pack, so that dropping it frees
    /// all that it took.
    Base { path: RelPath, text: Option<Bytes>, is_apart: bool },
    /// The text of a write in doubt, which is kept until the path's next base.
    Sent { path: RelPath, text: Bytes },
    /// The disk has these bytes with this mode. That of the `agreed` ones is remembered too.
    Mode { path: RelPath, hash: Hash, mode: u16, agreed: Option<Hash> },
    /// Both sides have lost the path, so its modes expire with its versions.
    Deleted(RelPath, Timestamp),
    /// The service no longer lets the path be read, so the versions that came from there go.
    Denied(RelPath),
}

impl Edit {
    /// The path and the text that it brings, if it brings one.
    pub fn text(&self) -> Option<(&RelPath, &Bytes)> {
        match self {
            Self::Base { path, text: Some(text), .. } | Self::Sent { path, text } => {
                Some((path, text))
            }
            _ => None,
        }
    }
}

pub struct Store {
    folder: PathBuf,
    packs: Packs,
    history_bytes: u64,
    /// Opened on first use, which a restart with no change never makes.
    catalog: Mutex<Option<Catalog>>,
    is_closed: AtomicBool,
}

impl Store {
    pub fn new(folder: &Path, history_bytes: u64) -> Self {
        Self {
            folder: folder.to_owned(),
            packs: Packs::new(folder.join(DIR_NAME)),
            history_bytes,
            catalog: Mutex::new(None),
            is_closed: AtomicBool::new(false),
        }
    }

    /// Whether the history could hold a version of this size at all.
    pub fn has_room_for(&self, size: u64) -> bool {
        footprint(size) <= self.history_bytes
    }

    /// The room that is left on its disk.
    pub fn free_bytes(&self) -> io::Result<u64> {
        free_bytes(&self.folder)
    }

    /// The bytes with this hash, whatever they are kept for.
    pub fn get(&self, hash: Hash) -> io::Result<Option<Bytes>> {
        while let Some(place) = self.read(|catalog| catalog.find(hash))? {
            match self.packs.read(place)? {
                Some(bytes) if Hash::of(&bytes) == hash => return Ok(Some(bytes)),
                // A power cut tore it, or it has just been moved to another pack.
                _ => self.with_catalog(|catalog| catalog.drop_place(hash, place))?,
            }
        }
        Ok(None)
    }

    /// The versions at and below `top`, by path and then by age.
    pub fn versions(&self, top: &RelPath) -> io::Result<Vec<Version>> {
        self.read(|catalog| catalog.versions(top))
    }

    /// The mode that the path had with these bytes, or else the one that it last had.
    pub fn mode(&self, path: &RelPath, hash: Hash) -> io::Result<Option<u16>> {
        self.read(|catalog| catalog.mode(path, hash))
    }

    /// The edits outlive the process after [`Self::commit`].
    pub fn edit(&self, edits: &[Edit]) -> io::Result<()> {
        let size = |edit: &Edit| match edit {
            Edit::Base { text: Some(_), is_apart: true, .. } => u64::MAX,
            _ => edit.text().map_or(0, |(_, text)| text.len() as u64),
        };
        for edits in groups(edits, size, PACK_BYTES) {
            let texts = edits.iter().map(|edit| Some(edit.text()?.1).filter(|it| is_mergeable(it)));
            let texts: Vec<_> = texts.collect();
            let mut places = self.packs.pack(texts.iter().flatten().copied(), false)?.into_iter();
            let kept = texts.iter().map(|text| Some((Hash::of(text.as_ref()?), places.next()?)));
            let kept: Vec<_> = kept.collect();
            let edit = |catalog: &mut Catalog| {
                edits.iter().zip(&kept).try_for_each(|(edit, text)| catalog.edit(edit, *text))
            };
            let places = kept.iter().flatten().map(|(_, place)| *place);
            self.with_catalog(edit).inspect_err(|_| self.remove_unpinned(places))?;
        }
        Ok(())
    }

    pub fn commit(&self) -> io::Result<()> {
        self.with_catalog(|catalog| catalog.commit(&self.packs))
    }

    /// Says for each deposit whether it now outlives a power cut. Its bytes are always written anew,
    /// so no earlier flush is believed.
    pub fn keep(&self, deposits: &[Deposit]) -> Vec<Result<(), NotKept>> {
        let failed = |error: io::Error| NotKept::Failed(error.to_string());
        let keep = |deposits: &[Deposit]| match self.keep_together(deposits) {
            Ok(outcomes) => outcomes,
            Err(error) => vec![Err(failed(error)); deposits.len()],
        };
        groups(deposits, |(version, _)| version.size, COMMIT_BYTES).flat_map(keep).collect()
    }

    fn keep_together(&self, deposits: &[Deposit]) -> io::Result<Vec<Result<(), NotKept>>> {
        let weight = self.with_catalog(Catalog::weight)?;
        let spare = weight.saturating_add(self.free_bytes()?).saturating_sub(RESERVE_BYTES);
        let room = self.history_bytes.min(spare);
        let places: Vec<_> = groups(deposits, |(version, _)| version.size, PACK_BYTES)
            .flat_map(|group| self.write(group, room))
            .collect();
        let written: Vec<_> = (deposits.iter().zip(&places))
            .filter_map(|((version, _), place)| Some((version, *place.as_ref().ok()?)))
            .collect();
        if !written.is_empty() {
            let pin = |catalog: &mut Catalog| catalog.pin_durably(&written, room, &self.packs);
            let pinned = self.packs.flush_names().and_then(|()| self.with_catalog(pin));
            pinned
                .inspect_err(|_| self.remove_unpinned(written.iter().map(|(_, place)| *place)))?;
        }
        Ok(places.into_iter().map(|place| place.map(drop)).collect())
    }

    /// After a failure, so that trying again does not use up what room a full disk has left.
    fn remove_unpinned(&self, places: impl Iterator<Item = Place>) {
        for pack in places.map(|place| place.pack).collect::<BTreeSet<_>>() {
            if self.with_catalog(|catalog| catalog.uses(pack)).is_ok_and(|is_used| !is_used) {
                self.packs.remove(pack);
            }
        }
    }

    /// Writes one pack: of a large version, or of several small ones.
    fn write(&self, deposits: &[Deposit], room: u64) -> Vec<Result<Place, NotKept>> {
        let failed = |error: &io::Error| NotKept::Failed(error.to_string());
        let fit = |Version { pin, size, .. }: &Version| match pin {
            Pin::History if footprint(*size) > room => Err(NotKept::NoRoom),
            _ => Ok(()),
        };
        if let [(version, body)] = deposits
            && version.size > PACK_BYTES
        {
            let copy = |()| self.packs.copy(body, version).map_err(|error| failed(&error));
            return vec![fit(version).and_then(copy).and_then(|it| it.ok_or(NotKept::Changed))];
        }
        let read = |(version, body): &Deposit| {
            let bytes = fit(version).map(|()| body.read(0..version.size).ok())?;
            bytes.filter(|bytes| Hash::of(bytes) == version.hash).ok_or(NotKept::Changed)
        };
        let texts: Vec<_> = deposits.iter().map(read).collect();
        let mut places = self.packs.pack(texts.iter().flatten(), true).map(Vec::into_iter);
        let mut place =
            |_| places.as_mut().map_err(|it| failed(it))?.next().ok_or(NotKept::Changed);
        texts.into_iter().map(|text| text.and_then(&mut place)).collect()
    }

    /// Drops what was kept before `time`, and what of the history is over its size.
    pub fn expire(&self, time: Timestamp) -> io::Result<()> {
        self.read(|catalog| catalog.expire(time, self.history_bytes, &self.packs))?;
        self.packs.remove_strays(time, |pack| self.with_catalog(|catalog| catalog.uses(pack)))
    }

    /// Lets another owner of the folder open it. Every later call fails.
    pub fn close(&self) {
        self.is_closed.store(true, Ordering::Release);
        *self.catalog.lock() = None;
    }

    /// Makes no store where there is none yet.
    fn read<T: Default>(
        &self,
        work: impl FnOnce(&mut Catalog) -> rusqlite::Result<T>,
    ) -> io::Result<T> {
        let exists = self.catalog.lock().is_some() || self.packs.dir().exists();
        if exists { self.with_catalog(work) } else { Ok(T::default()) }
    }

    /// A failure undoes all that is not committed, and the next call opens the catalog afresh.
    fn with_catalog<T>(
        &self,
        work: impl FnOnce(&mut Catalog) -> rusqlite::Result<T>,
    ) -> io::Result<T> {
        let mut slot = self.catalog.lock();
        let mut catalog = match slot.take() {
            Some(catalog) => catalog,
            None if self.is_closed.load(Ordering::Acquire) => {
                return Err(io::Error::other("the mount has stopped"));
            }
            None => Catalog::open(&self.packs)?,
        };
        match work(&mut catalog) {
            Ok(done) => {
                *slot = Some(catalog);
                Ok(done)
            }
            Err(error) => Err(catalog.give_up(error, &self.packs)),
        }
    }
}

fn free_bytes(dir: &Path) -> io::Result<u64> {
    let disk = statvfs(dir)?;
    // Some file systems give no figures.
    Ok(match disk.blocks() {
        0 => u64::MAX,
        _ => disk.blocks_available().saturating_mul(disk.fragment_size()),
    })
}

/// Runs of items whose sizes add up to no more than `limit`, or single larger items.
fn groups<T>(mut items: &[T], size: impl Fn(&T) -> u64, limit: u64) -> impl Iterator<Item = &[T]> {
    std::iter::from_fn(move || {
        let mut total = 0_u64;
        let fitting = items.iter().take_while(|item| {
            total = total.saturating_add(size(item));
            total <= limit
        });
        items.split_off(..fitting.count().max(1))
    })
}
