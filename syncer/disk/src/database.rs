//! An SQLite database and its journal files, read as one file that has every commit and no more.
//!
//! SQLite itself is not asked. It would change the user's files, its locks do not pass a FUSE mount, and
//! a journal can name any file for it to delete. So the two journal formats are applied here, to a copy
//! in memory, and what makes no sense in them is passed over.

#[cfg(test)]
mod tests;

use std::{
    fs::File,
    io::{self, Read},
};

use nix::errno::Errno;
use relayfile_engine::local::Database;
use relayfile_state::Body;

use crate::Root;

const MAGIC: &[u8; 16] = b"SQLite format 3\0";
const JOURNAL_MAGIC: [u8; 8] = [0xd9, 0xd5, 0x05, 0xf9, 0x20, 0xa1, 0x63, 0xd7];
/// With its last bit set, the sums are of big-endian words.
const LOG_MAGIC: u32 = 0x377f_0682;
const LOG_HEADER: usize = 32;
const FRAME_HEADER: usize = 24;
/// No service holds a larger file.
const MAX_BYTES: usize = 256 << 20;
/// A writer must leave the database itself alone for the time of two reads, once in so many.
const TRIES: usize = 20;

/// A file that cannot be read is none.
pub fn examine(root: &Root, path: &str) -> Database {
    let start = |suffix, bytes| read(root, path, suffix, bytes).ok().flatten();
    let has_journal = || start("-journal", 8).is_some_and(|it| it == JOURNAL_MAGIC);
    let has_log = || start("-wal", LOG_HEADER + 1).is_some_and(|it| it.len() > LOG_HEADER);
    match start("", MAGIC.len()) {
        Some(magic) if magic == MAGIC && (has_journal() || has_log()) => Database::Unfinished,
        Some(magic) if magic == MAGIC => Database::Whole,
        // Until its first commit it is empty.
        Some(magic) if magic.is_empty() && start("-journal", 0).or(start("-wal", 0)).is_some() => {
            Database::Whole
        }
        _ => Database::None,
    }
}

/// Whether the file is a database.
pub fn has_magic(file: &Body) -> bool {
    file.read(0..MAGIC.len() as u64).is_ok_and(|start| start == MAGIC[..])
}

/// The database as SQLite would leave it if its writer died now and another process opened and closed it.
pub fn snapshot(root: &Root, path: &str) -> io::Result<Vec<u8>> {
    let whole = |suffix| match read(root, path, suffix, MAX_BYTES + 1)? {
        Some(bytes) if bytes.len() > MAX_BYTES => Err(io::Error::from(io::ErrorKind::FileTooLarge)),
        bytes => Ok(bytes.unwrap_or_default()),
    };
    for _ in 0..TRIES {
        let (mut image, journal, log) = (whole("")?, whole("-journal")?, whole("-wal")?);
        // A checkpoint or a commit has changed the file, or the log has begun again under our read.
        let header = read(root, path, "-wal", LOG_HEADER)?.unwrap_or_default();
        if whole("")? == image && log.starts_with(&header) {
            roll_back(&mut image, &journal);
            replay(&mut image, &log);
            return Ok(image);
        }
    }
    Err(io::Error::other("the database keeps changing while it is read; pause its writer"))
}

fn read(root: &Root, path: &str, suffix: &str, limit: usize) -> io::Result<Option<Vec<u8>>> {
    let file = match root.open_to_read(format!("{path}{suffix}").as_ref()) {
        Err(Errno::ENOENT | Errno::ELOOP | Errno::ENAMETOOLONG | Errno::ENXIO) => return Ok(None),
        opened => File::from(opened?),
    };
    let mut bytes = Vec::new();
    let is_file = file.metadata()?.is_file();
    is_file.then(|| file.take(limit as u64).read_to_end(&mut bytes).map(|_| bytes)).transpose()
}

fn word(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_be_bytes(*bytes.get(at..)?.first_chunk()?))
}

/// A power of two, as a page's or a sector's size must be.
fn size(bytes: &[u8], at: usize) -> Option<usize> {
    word(bytes, at)
        .filter(|it| it.is_power_of_two() && (32..=65536).contains(it))
        .map(|it| it as usize)
}

/// Pages count from 1. One that lies past the end belongs to no commit.
fn put_page(image: &mut [u8], number: u32, page: &[u8]) -> Option<()> {
    let start = (number as usize).checked_sub(1)? * page.len();
    image.get_mut(start..start + page.len()).map(|place| place.copy_from_slice(page))
}

fn resize(image: &mut Vec<u8>, pages: u32, page_size: usize) -> Option<()> {
    let bytes = Some(pages as usize * page_size).filter(|bytes| *bytes <= MAX_BYTES)?;
    image.resize(bytes, 0);
    Some(())
}

/// Undoes the transaction that a rollback journal holds the old pages of. It is a run of segments, each
/// with a header that fills a sector, and ends at the first thing that does not fit.
fn roll_back(image: &mut Vec<u8>, journal: &[u8]) -> Option<()> {
    journal.strip_prefix(&JOURNAL_MAGIC)?;
    let (sector, page_size, mut at) = (size(journal, 20)?, size(journal, 24)?, 0);
    resize(image, word(journal, 16)?, page_size)?;
    while journal.get(at..)?.starts_with(&JOURNAL_MAGIC) {
        let (count, nonce) = (word(journal, at + 8)?, word(journal, at + 12)?);
        at += sector;
        for _ in 0..count {
            let page = journal.get(at + 4..at + 4 + page_size)?;
            let sampled = page.iter().skip(1).rev().skip(199).step_by(200);
            let sum = sampled.fold(nonce, |sum, byte| sum.wrapping_add((*byte).into()));
            (word(journal, at + 4 + page_size)? == sum).then_some(())?;
            put_page(image, word(journal, at)?, page);
            at += page_size + 8;
        }
        at = at.next_multiple_of(sector);
    }
    Some(())
}

/// Applies the commits in a write-ahead log: its frames, for as long as their salt and running sum hold.
fn replay(image: &mut Vec<u8>, log: &[u8]) -> Option<()> {
    let (magic, page_size) = (word(log, 0).filter(|it| it & !1 == LOG_MAGIC)?, size(log, 8)?);
    let add = |sums: [u32; 2], bytes: &[u8]| {
        let words = bytes.as_chunks().0.iter();
        let words = words.map(|it| {
            if magic & 1 == 1 { u32::from_be_bytes(*it) } else { u32::from_le_bytes(*it) }
        });
        words.fold(sums, |[this, other], word| [other, this.wrapping_add(word).wrapping_add(other)])
    };
    let is_stored =
        |sums: [u32; 2], bytes, at| sums.map(Some) == [word(bytes, at), word(bytes, at + 4)];
    let (header, frames) = log.split_at_checked(LOG_HEADER)?;
    let mut sums = Some(add([0, 0], &header[..24])).filter(|it| is_stored(*it, header, 24))?;
    let frames = frames.chunks_exact(FRAME_HEADER + page_size);
    let is_sound = |frame: &&[u8]| {
        sums = add(add(sums, &frame[..8]), &frame[FRAME_HEADER..]);
        frame[8..16] == header[16..24] && [word(frame, 16), word(frame, 20)] == sums.map(Some)
    };
    let frames: Vec<_> = frames.take_while(is_sound).collect();
    // The frame that ends a commit gives the database's size.
    let last = frames.iter().rposition(|frame| word(frame, 4) != Some(0))?;
    resize(image, word(frames[last], 4)?, page_size)?;
    for frame in &frames[..=last] {
        put_page(image, word(frame, 0)?, &frame[FRAME_HEADER..]);
    }
    Some(())
}
