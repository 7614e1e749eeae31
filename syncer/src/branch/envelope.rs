//! What a fork holds at a changed path: a line of JSON, and then the file's bytes.
//!
//! The base is in that line, as a difference from those bytes. So one conditional write stores both,
//! and whatever keeps a reader from the file keeps it from the base too.

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use relayfile_state::{Hash, RelPath, row::Content};
use serde::{Deserialize, Serialize};

use super::{FORMAT, damaged, parse};
use crate::{engine::branch::Change, remote::Failure};

/// No service holds a larger file.
const MAX_BASE_BYTES: usize = 64 << 20;

/// Without a change, it says that the branch has dropped or published the one that it had.
#[derive(Debug, Clone, Default)]
pub struct Envelope {
    pub change: Option<Change>,
    pub bytes: Bytes,
    pub base_bytes: Option<Bytes>,
}

#[derive(Serialize, Deserialize)]
struct Head {
    format: u32,
    change: Option<Change>,
    /// The base's size, and its bytes in zstd and base64, with the file's for a dictionary.
    base: Option<(usize, String)>,
}

impl Envelope {
    /// Blocks, like [`Self::open`].
    pub fn seal(&self) -> Bytes {
        let pack = |base: &Bytes| {
            let mut packer = zstd::bulk::Compressor::with_dictionary(0, &self.bytes).ok()?;
            Some((base.len(), BASE64_STANDARD.encode(packer.compress(base).ok()?)))
        };
        let base = self.base_bytes.as_ref().and_then(pack);
        let head = serde_json::json!(Head { format: FORMAT, change: self.change.clone(), base });
        [head.to_string().as_bytes(), b"\n", &self.bytes].concat().into()
    }

    pub fn open(path: &RelPath, sealed: &Bytes) -> Result<Self, Failure> {
        let what = format!("the branch's copy of {path}");
        let end = sealed.iter().position(|byte| *byte == b'\n').ok_or_else(|| damaged(&what))?;
        let Head { change, base, .. } = parse(&sealed[..end], &what)?;
        let bytes = sealed.slice(end + 1..);
        let unpack = |(size, packed): (usize, String)| {
            let mut unpacker = zstd::bulk::Decompressor::with_dictionary(&bytes).ok()?;
            let packed = BASE64_STANDARD.decode(packed).ok()?;
            unpacker.decompress(&packed, size.min(MAX_BASE_BYTES)).ok().map(Bytes::from)
        };
        let base_bytes = base.map(|it| unpack(it).ok_or_else(|| damaged(&what))).transpose()?;
        let is =
            |bytes: &Bytes, it: Option<Content>| it.is_none_or(|it| it.hash == Hash::of(bytes));
        let is_sound = change.as_ref().is_none_or(|Change { base, version, .. }| {
            base != version && is(&bytes, *version) && base_bytes.iter().all(|it| is(it, *base))
        });
        is_sound.then_some(Self { change, bytes, base_bytes }).ok_or_else(|| damaged(&what))
    }
}

#[cfg(test)]
mod tests {
    use relayfile_state::row::Kind;

    use super::*;

    const VERSION_1: &str = include_str!("envelope-v1.txt");

    fn open(sealed: impl Into<Bytes>) -> Result<Envelope, String> {
        Envelope::open(&RelPath::new("a").unwrap(), &sealed.into()).map_err(|it| it.message)
    }

    fn edit(base: &str, version: &str) -> Envelope {
        let content = |text| Some(Content { hash: Hash::of(text), kind: Kind::File });
        let change =
            Change { base: content(base), revision: "r".into(), version: content(version) };
        let [base, bytes] = [base, version].map(|text| Bytes::from(text.to_owned()));
        Envelope { change: Some(change), bytes, base_bytes: Some(base) }
    }

    #[test]
    fn the_base_of_an_edit_takes_little_room() {
        let base: String = (0..5000).map(|n| format!("{}\n", Hash::of(n.to_string()))).collect();
        let envelope = edit(&base, &format!("new\n{base}"));
        let sealed = envelope.seal();
        assert!(sealed.len() < base.len() + base.len() / 10, "{}", sealed.len());
        assert_eq!(open(sealed).unwrap().base_bytes, envelope.base_bytes);
    }

    #[test]
    fn version_1_opens_whole() {
        let (opened, expected) = (open(VERSION_1).unwrap(), edit("old\n", "new\n"));
        assert_eq!((opened.bytes, opened.base_bytes), (expected.bytes, expected.base_bytes));
        assert_eq!(opened.change, expected.change);
    }

    #[test]
    fn a_damaged_or_newer_one_is_refused() {
        for damaged in ["".into(), "{}\n".repeat(2), VERSION_1.replace("new\n", "other\n")] {
            assert!(open(damaged).unwrap_err().contains("is damaged"));
        }
        assert!(open("{\"format\":2}\n").unwrap_err().contains("newer"));
    }
}
