//! The store's bytes: files that are written once, under random names. Small versions are compressed
//! together, as most are too small to compress well alone. A large one is a plain file.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use bytes::Bytes;
use jiff::Timestamp;
use parking_lot::Mutex;

use super::Version;
use crate::{
    Body, Hasher,
    bases::MAX_BASE_BYTES,
    files::{flush_dir, if_present, make_private_dir},
};

/// A read unpacks one pack; larger ones compress no better at this level.
pub const PACK_BYTES: u64 = 256 << 10;
const LEVEL: i32 = 1;

/// Positive for a compressed pack, and negative for a plain one.
pub type PackId = i64;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Place {
    pub pack: PackId,
    pub start: i64,
    pub size: i64,
}

pub struct Packs {
    dir: PathBuf,
    /// The one that was read last: a mass delete asks for its members in turn.
    unpacked: Mutex<Option<(PackId, Bytes)>>,
}

impl Packs {
    pub fn new(dir: PathBuf) -> Self {
        Self { dir, unpacked: Mutex::new(None) }
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Writes the texts as one pack, unless there are none.
    pub fn pack<'a>(
        &self,
        texts: impl Iterator<Item = &'a Bytes>,
        flush: bool,
    ) -> io::Result<Vec<Place>> {
        let (pack, mut joined, mut places) = (fastrand::i64(1..), Vec::new(), Vec::new());
        for text in texts {
            places.push(Place { pack, start: joined.len() as i64, size: text.len() as i64 });
            joined.extend_from_slice(text);
        }
        if !places.is_empty() {
            let packed = zstd::bulk::compress(&joined, LEVEL)?;
            self.create(pack, flush, |file| file.write_all(&packed).map(|()| true))?;
        }
        Ok(places)
    }

    /// Writes and flushes a plain pack. Nothing, if the body does not begin with the version.
    pub fn copy(
        &self,
        body: &Body,
        Version { hash, size, .. }: &Version,
    ) -> io::Result<Option<Place>> {
        let place = Place { pack: -fastrand::i64(1..), start: 0, size: size.cast_signed() };
        let is_whole = self.create(place.pack, true, |file| {
            let mut hasher = Hasher::default();
            for start in (0..*size).step_by(PACK_BYTES as usize) {
                let Ok(piece) = body.read(start..(start + PACK_BYTES).min(*size)) else {
                    return Ok(false);
                };
                hasher.update(&piece);
                file.write_all(&piece)?;
            }
            Ok(hasher.finish() == *hash)
        })?;
        Ok(is_whole.then_some(place))
    }

    /// The file stays only if `fill` says so.
    fn create(
        &self,
        pack: PackId,
        flush: bool,
        fill: impl FnOnce(&mut File) -> io::Result<bool>,
    ) -> io::Result<bool> {
        make_private_dir(&self.dir)?;
        let mut file =
            File::options().write(true).create_new(true).mode(0o600).open(self.file(pack))?;
        let made = match fill(&mut file) {
            Ok(true) if flush => file.sync_data().map(|()| true),
            filled => filled,
        };
        if !matches!(made, Ok(true)) {
            self.remove(pack);
        }
        made
    }

    /// Has the names of new packs, and that of their directory, outlive a power cut.
    pub fn flush_names(&self) -> io::Result<()> {
        self.dir.ancestors().take(2).try_for_each(flush_dir)
    }

    /// Nothing, if the pack is gone or damaged.
    pub fn read(&self, Place { pack, start, size }: Place) -> io::Result<Option<Bytes>> {
        let last = self.unpacked.lock().clone().filter(|(last, _)| *last == pack);
        let whole = last.map_or_else(|| self.unpack(pack), |(_, bytes)| Ok(Some(bytes)))?;
        Ok(whole.and_then(|whole| {
            let bytes = whole.get(start as usize..)?.get(..size as usize)?;
            // A copy, so that a small text does not keep its whole pack in memory.
            Some(if pack < 0 { whole.slice_ref(bytes) } else { Bytes::copy_from_slice(bytes) })
        }))
    }

    fn unpack(&self, pack: PackId) -> io::Result<Option<Bytes>> {
        let Some(stored) = if_present(fs::read(self.file(pack)))? else { return Ok(None) };
        if pack < 0 {
            return Ok(Some(stored.into()));
        }
        let whole = zstd::bulk::decompress(&stored, MAX_BASE_BYTES).ok().map(Bytes::from);
        *self.unpacked.lock() = whole.clone().map(|whole| (pack, whole));
        Ok(whole)
    }

    /// One that stays is a stray, and goes later.
    pub fn remove(&self, pack: PackId) {
        if let Err(error) = fs::remove_file(self.file(pack)) {
            tracing::debug!("cannot remove {}: {error}", self.file(pack).display());
        }
    }

    /// Removes the packs from before `time` that a crash, or a damaged catalog, left without a pin.
    pub fn remove_strays(
        &self,
        time: Timestamp,
        is_used: impl Fn(PackId) -> io::Result<bool>,
    ) -> io::Result<()> {
        for entry in if_present(fs::read_dir(&self.dir))?.into_iter().flatten() {
            let entry = entry?;
            let Some(pack) = entry.file_name().to_str().and_then(parse_name) else { continue };
            let made = entry.metadata().and_then(|found| found.modified());
            if made.is_ok_and(|made| made.try_into().is_ok_and(|made: Timestamp| made < time))
                && !is_used(pack)?
            {
                self.remove(pack);
            }
        }
        Ok(())
    }

    fn file(&self, pack: PackId) -> PathBuf {
        let extension = if pack < 0 { "raw" } else { "zst" };
        self.dir.join(format!("{:016x}.{extension}", pack.unsigned_abs()))
    }
}

fn parse_name(name: &str) -> Option<PackId> {
    let (number, extension) = name.split_once('.')?;
    let number = PackId::from_str_radix(number, 16).ok()?;
    match extension {
        "zst" => Some(number),
        "raw" => number.checked_neg(),
        _ => None,
    }
}
