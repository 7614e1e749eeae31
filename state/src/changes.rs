//! The record of changes: lines of JSON, appended to numbered files in the state folder.
//!
//! Each file opens with a [`Head`], so a reader finds its place without reading what came before. An
//! append is one `write`, which outlives the process. A line that is torn or damaged is passed over,
//! and the gap in the numbers tells the reader.

#[cfg(test)]
mod tests;

use std::{
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    Hash, RelPath,
    files::if_present,
    lines::{self, Log},
    row::Content,
};

/// Carries the format's version.
pub const PREFIX: &str = "changes-v1-";
/// About 900 entries, which is the most that a reader has to read for nothing.
const FILE_BYTES: u64 = 256 << 10;
const MAX_FILES: usize = 256;
/// Holds a file's head, even after a try that a full disk tore.
const HEAD_BYTES: u64 = 256;

/// A moment at which a path became something else: on the disk, on the service, or on both.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// One more than the last entry's if there is a `change`, and otherwise the same.
    pub seq: u64,
    /// When it took effect.
    pub time: Timestamp,
    /// When the disk began to show it. Missing where only the service changed: for a write of ours.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub made: Option<Timestamp>,
    pub path: RelPath,
    /// What the disk showed until then, and from then on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub before: Option<Content>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub after: Option<Content>,
    /// The permission bits of `before`, if they are known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mode: Option<u16>,
    /// Whether `after` is known to have been created then, and not only to have first come here.
    #[serde(default, rename = "new", skip_serializing_if = "std::ops::Not::not")]
    pub is_new: bool,
    /// What `log` lists. Missing where only the disk changed, as for a save that is not sent yet.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub change: Option<Change>,
}

impl Entry {
    /// One that says nothing yet. The writer gives it its number.
    pub fn blank(path: RelPath, time: Timestamp) -> Self {
        Self { path, time, ..Self::default() }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Change {
    pub change: Verb,
    pub from: Origin,
    pub revision: Option<String>,
    pub hash: Option<Hash>,
    /// The branch whose publication made it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub branch: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verb {
    Created,
    Updated,
    Deleted,
}

impl Verb {
    /// Nothing, if the two are the same.
    pub fn between<T: PartialEq>(before: Option<T>, after: Option<T>) -> Option<Self> {
        match (before, after) {
            (before, after) if before == after => None,
            (None, _) => Some(Self::Created),
            (_, None) => Some(Self::Deleted),
            _ => Some(Self::Updated),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    Local,
    Remote,
}

/// The first line of a file.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
struct Head {
    /// The last number that earlier files used.
    after: u64,
    began: Timestamp,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Line {
    Head(Head),
    Entry(Entry),
}

/// Where a reader begins.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Start {
    Oldest,
    Now,
    After(u64),
    Since(Timestamp),
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Page {
    pub entries: Vec<Entry>,
    /// The next page starts after this number.
    pub last: u64,
    pub is_newest: bool,
    /// Whether changes that were asked for are no longer recorded.
    pub missed: bool,
}

pub struct Writer {
    folder: PathBuf,
    seq: u64,
    /// The newest file's number, and the file with its length while it may be appended to.
    number: u64,
    file: Option<(Log<Line>, u64)>,
}

impl Writer {
    /// Reads only the newest file.
    pub fn open(folder: &Path, now: Timestamp) -> io::Result<Self> {
        let files = files(folder)?;
        let number = files.last().map_or(0, |(number, _)| *number);
        let mut writer = Self { folder: folder.to_owned(), seq: 0, number, file: None };
        for (newer, (_, path)) in files.iter().rev().enumerate() {
            let text = fs::read(path)?;
            let Some(seq) = last_seq(&text) else { continue };
            // What a file beyond repair held is not known, so none of its numbers may be used again.
            writer.seq = seq + newer as u64 * FILE_BYTES;
            if newer == 0 && head(&text).is_some() {
                writer.file = Some((Log::new(path.clone()), text.len() as u64));
            }
            break;
        }
        if files.is_empty() {
            writer.begin_file(now)?;
        }
        Ok(writer)
    }

    pub fn seq(&self) -> u64 {
        self.seq
    }

    /// Numbers the entry. One that cannot be written has still used its number.
    pub fn append(&mut self, mut entry: Entry) -> io::Result<()> {
        let is_full = self.file.as_ref().is_none_or(|(_, length)| *length >= FILE_BYTES);
        let begun = if is_full { self.begin_file(entry.time) } else { Ok(()) };
        self.seq += u64::from(entry.change.is_some());
        entry.seq = self.seq;
        begun.and_then(|()| self.write_line(Line::Entry(entry)))
    }

    /// Removes the files that have only entries from before `time`, and any beyond the limit.
    pub fn trim(&self, time: Timestamp) -> io::Result<()> {
        let files = files(&self.folder)?;
        for (index, pair) in files.windows(2).enumerate() {
            let is_old = || read_head(&pair[1].1).is_some_and(|next| next.began < time);
            if files.len() - index <= MAX_FILES && !is_old() {
                break;
            }
            fs::remove_file(&pair[0].1)?;
        }
        Ok(())
    }

    fn begin_file(&mut self, now: Timestamp) -> io::Result<()> {
        let path = self.folder.join(format!("{PREFIX}{:010}", self.number + 1));
        self.file = Some((Log::new(path), 0));
        self.write_line(Line::Head(Head { after: self.seq, began: now }))
            .inspect_err(|_| self.file = None)?;
        self.number += 1;
        self.trim(Timestamp::MIN)
    }

    fn write_line(&mut self, line: Line) -> io::Result<()> {
        let (log, length) = self.file.as_mut().ok_or(io::ErrorKind::NotFound)?;
        log.append(&[line]).map(|written| *length += written)
    }
}

/// The changes from `start` to the end of the file that has the first of them.
pub fn read_page(folder: &Path, start: Start) -> io::Result<Page> {
    let files = files(folder)?;
    let (first, reaches_back) = find(&files, start);
    let mut page = Page { is_newest: true, missed: !reaches_back, ..Page::default() };
    for (index, (_, path)) in files.iter().enumerate().skip(first) {
        let text = read_if_present(path)?;
        let is_wanted = |entry: &Entry| match start {
            Start::Oldest => true,
            Start::Now => false,
            Start::After(seq) => entry.seq > seq,
            Start::Since(time) => entry.time >= time,
        };
        let listed = entries(&text).rev().filter(|entry| entry.change.is_some());
        page.entries = listed.take_while(is_wanted).collect();
        page.entries.reverse();
        page.last = last_seq(&text).unwrap_or(page.last);
        page.is_newest = index + 1 == files.len();
        if !page.entries.is_empty() {
            break;
        }
    }
    let asked = if let Start::After(seq) = start { Some(seq) } else { None };
    let seqs = asked.into_iter().chain(page.entries.iter().map(|entry| entry.seq));
    page.missed |= has_gap(seqs.chain([page.last]));
    Ok(page)
}

/// What is recorded of the time since some moment.
#[derive(Debug, Default)]
pub struct Span {
    pub entries: Vec<Entry>,
    /// When it was last written to before the moment.
    pub previous: Option<Timestamp>,
    /// When the record begins, if that is after the moment.
    pub begins: Option<Timestamp>,
    /// Whether changes since the moment were recorded, and are no longer.
    pub missed: bool,
}

pub fn read_since(folder: &Path, time: Timestamp) -> io::Result<Span> {
    let files = files(folder)?;
    let (first, reaches_back) = find(&files, Start::Since(time));
    let mut span = Span { missed: !reaches_back, ..Span::default() };
    // The last number before the moment.
    let mut reached = None;
    for (index, (_, path)) in files.iter().enumerate().skip(first) {
        let text = read_if_present(path)?;
        if let Some(head) = head(&text).filter(|_| index == first) {
            span.begins = Some(head.began).filter(|began| *began > time);
            (reached, span.previous) =
                (Some(head.after), Some(head.began).filter(|it| *it <= time));
        }
        for entry in entries(&text) {
            match entry.time < time && span.entries.is_empty() {
                true => (reached, span.previous) = (Some(entry.seq), Some(entry.time)),
                false => span.entries.push(entry),
            }
        }
    }
    span.missed |= has_gap(reached.into_iter().chain(span.entries.iter().map(|it| it.seq)));
    Ok(span)
}

/// The entries of the two newest files, which are at least a thousand if there are so many.
pub fn read_latest(folder: &Path) -> io::Result<Vec<Entry>> {
    let (files, mut latest) = (files(folder)?, Vec::new());
    for (_, path) in &files[files.len().saturating_sub(2)..] {
        latest.extend(entries(&read_if_present(path)?));
    }
    Ok(latest)
}

fn has_gap(seqs: impl Iterator<Item = u64> + Clone) -> bool {
    seqs.clone().zip(seqs.skip(1)).any(|(one, next)| next < one || next - one > 1)
}

/// The file in which `start` lies, and whether the record has lost nothing since then.
fn find(files: &[(u64, PathBuf)], start: Start) -> (usize, bool) {
    let found = files.iter().rposition(|(_, path)| match start {
        Start::Oldest => false,
        Start::Now => read_head(path).is_some(),
        Start::After(seq) => read_head(path).is_some_and(|head| head.after <= seq),
        Start::Since(time) => read_head(path).is_some_and(|head| head.began < time),
    });
    let is_whole = || {
        let is_first = |path| read_head(path).is_some_and(|head| head.after == 0);
        files.first().is_none_or(|(_, path)| is_first(path))
    };
    (found.unwrap_or(0), found.is_some() || start == Start::Oldest || is_whole())
}

fn files(folder: &Path) -> io::Result<Vec<(u64, PathBuf)>> {
    lines::numbered(folder, PREFIX)
}

/// The writer may have trimmed it since it was listed.
fn read_if_present(path: &Path) -> io::Result<Vec<u8>> {
    Ok(if_present(fs::read(path))?.unwrap_or_default())
}

fn read_head(path: &Path) -> Option<Head> {
    let mut start = Vec::new();
    File::open(path).ok()?.take(HEAD_BYTES).read_to_end(&mut start).ok()?;
    head(&start)
}

fn head(text: &[u8]) -> Option<Head> {
    lines::decode(&text[..text.len().min(HEAD_BYTES as usize)]).next()
}

fn entries(text: &[u8]) -> impl DoubleEndedIterator<Item = Entry> {
    lines::decode(text)
}

fn last_seq(text: &[u8]) -> Option<u64> {
    entries(text).next_back().map(|entry| entry.seq).or_else(|| Some(head(text)?.after))
}
