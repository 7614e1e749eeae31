//! The tar of a directory or of a cloned repository, unpacked in memory as it arrives. No name in it reaches the disk.

use std::{
    cell::Cell,
    io::{self, BufRead, BufReader, Read},
    time::{Duration, Instant},
};

use bytes::{Buf, Bytes};
use flate2::bufread::GzDecoder;
use relayfile_state::Hash;
use reqwest::Method;
use tar::EntryType;
use tokio::sync::{Mutex, mpsc};

use super::{
    Failure, Fetched, Sink,
    export::{PART_BYTES, PART_FILES, ROUTE},
    refusal,
    transport::{Caller, LARGE_BYTES, Request, off_runtime},
};

/// The most that a mirror may write, and so the most that a clone holds.
const MAX_MEMBER_BYTES: u64 = 64 << 20;
/// A member's headers, with room for the longest path and link target.
const MAX_HEADER_BYTES: u64 = 64 << 10;
/// Directories, and files that were written after the listing.
const SPARE_MEMBERS: u64 = 1000;
const SPARE_BYTES: u64 = 256 << 20;
/// On a slow link a part is handed over before it is full, lest the export seem to hang.
const PART_WAIT: Duration = Duration::from_millis(50);
const QUEUED_CHUNKS: usize = 8;
const GZIP_FIRST_BYTE: u8 = 0x1f;

pub struct ArchiveQuery<'a> {
    pub root: &'a str,
    /// For a clone: the commit whose files it holds, under their real names.
    pub sha: Option<&'a str>,
    pub profile: Option<&'a str>,
    /// How many files the listing has for it, if that is known yet.
    pub members: u64,
}

/// Turns a member's name, hash and bytes (a symlink's target) into a file, if it is wanted.
pub trait Admit: FnMut(&str, Hash, Vec<u8>) -> Option<Fetched> + Send + 'static {}

impl<F: FnMut(&str, Hash, Vec<u8>) -> Option<Fetched> + Send + 'static> Admit for F {}

pub async fn stream(
    caller: &Caller<'_, impl Sink>,
    query: &ArchiveQuery<'_>,
    admit: impl Admit,
) -> Result<(), Failure> {
    let mut request =
        Request::new(Method::GET, ROUTE).query("format", "tar").query("path", query.root);
    if let Some(sha) = query.sha {
        request = request
            .query("decode", "github-working-tree")
            .query("pathPrefix", query.root)
            .query("headSha", sha)
            .query("sourceProfile", query.profile);
    }
    let request = request.query("gzip", caller.transport.gauge.read().is_fast().then_some("0"));
    let mut answer = caller.send(&request.silence(caller.transport.config.export_timeout)).await?;
    let (chunk_sender, chunks) = mpsc::channel(QUEUED_CHUNKS);
    let (part_sender, mut parts) = mpsc::channel(1);
    let download = async move {
        // The unpacker hangs up at the end of the archive, and at a fault.
        while let Some(chunk) = answer.chunk().await?
            && chunk_sender.send(chunk).await.is_ok()
        {}
        Ok(())
    };
    let (listed, large) = (query.members, caller.transport.large_answer.clone());
    let unpacking = off_runtime(move || {
        let (mut part, mut bytes, mut handed_at) = (Vec::new(), 0, Instant::now());
        let body = Body { chunks, current: Bytes::new() };
        let outcome = unpack(BufReader::new(body), listed, &large, admit, |file| {
            bytes += file.bytes.len();
            part.push(file);
            if bytes >= PART_BYTES || part.len() >= PART_FILES || handed_at.elapsed() >= PART_WAIT {
                (bytes, handed_at) = (0, Instant::now());
                part_sender.blocking_send(std::mem::take(&mut part)).ok();
            }
        });
        // Sending fails only once the call has been dropped, which also ends the body.
        part_sender.blocking_send(part).ok();
        outcome
    });
    let hand_over = async {
        while let Some(part) = parts.recv().await {
            caller.sink.files(part).await;
        }
    };
    let (downloaded, unpacked, ()) = tokio::join!(download, unpacking, hand_over);
    let unreadable = |error: io::Error| {
        refusal::malformed(
            ROUTE,
            format!("is a bad tar: {}", refusal::quote(&error.to_string(), "")),
        )
    };
    downloaded.and(unpacked.map_err(unreadable))
}

fn unpack(
    mut body: impl BufRead,
    listed: u64,
    large: &Mutex<()>,
    mut admit: impl Admit,
    mut deliver: impl FnMut(Fetched),
) -> io::Result<()> {
    let is_gzip = body.fill_buf()?.first() == Some(&GZIP_FIRST_BYTE);
    let plain: Box<dyn Read> =
        if is_gzip { Box::new(GzDecoder::new(body)) } else { Box::new(body) };
    let allowance = Cell::new(MAX_HEADER_BYTES);
    let mut archive = tar::Archive::new(Rationed { inner: plain, allowance: &allowance });
    let (mut admitted, mut unused, mut spare_bytes) = (0, 0, SPARE_BYTES);
    for entry in archive.entries()? {
        let mut entry = entry?;
        if entry.size() > MAX_MEMBER_BYTES {
            return Err(io::Error::other(format!("a member has over {MAX_MEMBER_BYTES} bytes")));
        }
        allowance.set(entry.size() + MAX_HEADER_BYTES);
        let _room = (entry.size() > LARGE_BYTES as u64).then(|| large.blocking_lock());
        let mut bytes = Vec::with_capacity(entry.size() as usize);
        entry.read_to_end(&mut bytes)?;
        if entry.header().entry_type() == EntryType::Symlink {
            bytes = entry.link_name_bytes().unwrap_or_default().into_owned();
        }
        let path = entry.path_bytes();
        let name = str::from_utf8(path.strip_prefix(b"./").unwrap_or(&path)).ok();
        match name.and_then(|name| admit(name, Hash::of(&bytes), bytes)) {
            Some(file) => {
                admitted += 1;
                spare_bytes += entry.size();
                deliver(file);
            }
            None => {
                unused += 1;
                spare_bytes = spare_bytes.saturating_sub(entry.size());
            }
        }
        // An archive is asked for when at least half of it is wanted.
        if unused > SPARE_MEMBERS + admitted + listed / 2 || spare_bytes == 0 {
            return Err(io::Error::other("its members are not those of the listing"));
        }
    }
    if admitted == 0 { Err(io::Error::other("no member matches the listing")) } else { Ok(()) }
}

/// The body of the answer, for a thread that may block.
struct Body {
    chunks: mpsc::Receiver<Bytes>,
    current: Bytes,
}

impl Read for Body {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.current.is_empty() {
            let Some(chunk) = self.chunks.blocking_recv() else { return Ok(0) };
            self.current = chunk;
        }
        (&mut self.current).reader().read(buffer)
    }
}

/// The tar reader holds an extended header whole, however long it claims to be.
struct Rationed<'a, R> {
    inner: R,
    allowance: &'a Cell<u64>,
}

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.inner.read(buffer)?;
        let left = self.allowance.get().checked_sub(len as u64).ok_or_else(|| {
            io::Error::other(format!("a header has over {MAX_HEADER_BYTES} bytes"))
        })?;
        self.allowance.set(left);
        Ok(len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn header(kind: EntryType, size: u64) -> Vec<u8> {
        let mut header = tar::Header::new_ustar();
        header.set_path("name").unwrap();
        header.set_entry_type(kind);
        header.set_size(size);
        header.set_cksum();
        header.as_bytes().into()
    }

    #[test]
    fn a_few_huge_strangers_are_refused_too() {
        let member = || {
            let start = io::Cursor::new(header(EntryType::Regular, MAX_MEMBER_BYTES));
            Read::chain(start, io::repeat(0).take(MAX_MEMBER_BYTES))
        };
        let body = BufReader::new(member().chain(member()).chain(member()).chain(member()));
        let error = unpack(body, 10, &Mutex::default(), |_: &str, _, _| None, drop).unwrap_err();
        assert!(error.to_string().contains("not those of the listing"), "{error}");
    }

    #[test]
    fn an_endless_archive_is_refused() {
        let strangers = header(EntryType::Regular, 0).repeat(2000);
        for (start, fault) in [
            (header(EntryType::Regular, 1 << 32), "a member has over"),
            (header(EntryType::XHeader, 1 << 32), "a header has over"),
            (header(EntryType::GNULongName, 1 << 32), "a header has over"),
            (strangers, "not those of the listing"),
        ] {
            let body = BufReader::new(Read::chain(start.as_slice(), io::repeat(b'a')));
            let error =
                unpack(body, 10, &Mutex::default(), |_: &str, _, _| None, drop).unwrap_err();
            assert!(error.to_string().contains(fault), "{error}");
        }
    }
}
