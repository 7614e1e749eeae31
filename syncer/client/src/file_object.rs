//! The JSON object that carries a file, and the checks that it passes on any route.

use base64::{
    Engine, alphabet,
    engine::{GeneralPurpose, general_purpose::PAD_INDIFFERENT},
};
use relayfile_state::{
    Hash,
    row::{Revision, Version},
};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{
    Failure, Fetched, modes,
    refusal::{self, Refusal, quote},
    scanner::{Contents, Record},
    transport::{off_runtime, parse_object},
};

/// Services return base64 as it was sent to them: perhaps unpadded, or with spare bits set.
const BASE64: GeneralPurpose =
    GeneralPurpose::new(&alphabet::STANDARD, PAD_INDIFFERENT.with_decode_allow_trailing_bits(true));
/// Hashing more than this would hold up the runtime for milliseconds.
const INLINE_BYTES: usize = 2 << 20;

/// A file object, or a bulk read's error item, from a [`Record`]'s outline.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WireFile {
    pub path: String,
    revision: Option<Revision>,
    content_hash: Option<String>,
    /// The number of a buffer in [`Contents`].
    content: Option<String>,
    encoding: Option<String>,
    #[serde(rename = "type")]
    kind: Option<String>,
    target: Option<String>,
    mode: Option<u32>,
    content_type: Option<String>,
    semantics: Option<Box<RawValue>>,
    pub error: Option<Refusal>,
}

impl WireFile {
    pub fn verify(self, route: &str, contents: &mut Contents) -> Result<Fetched, Failure> {
        let fault = |fault: &str| {
            refusal::malformed(route, format!("gives {} {fault}", quote(&self.path, "")))
        };
        let revision = self
            .revision
            .filter(|revision| !revision.is_empty())
            .ok_or_else(|| fault("no revision"))?;
        let claimed = self.content_hash.as_deref().filter(|hash| !hash.is_empty());
        let symlink = self.kind.as_deref() == Some("symlink");
        let content = self.content.and_then(|number| contents.take(&number));
        let bytes = match (content, self.target.filter(|_| symlink)) {
            (_, Some(target)) if !target.is_empty() => target.into_bytes(),
            (Some(content), _) => decode(content, self.encoding.as_deref())
                .ok_or_else(|| fault("a broken encoding"))?,
            // Only a hash can tell an empty file from a missing field.
            (None, _) => claimed.map(|_| Vec::new()).ok_or_else(|| fault("no content"))?,
        };
        let hash = Hash::of(&bytes);
        if claimed.is_some_and(|claimed| parse_hash(claimed) != Some(hash)) {
            return Err(fault("content that does not match its hash"));
        }
        let version = Version {
            revision,
            hash: Some(hash),
            size: bytes.len() as u64,
            symlink,
            mode: mode(self.mode),
        };
        let properties = modes::properties(self.semantics.as_deref());
        let kind = modes::kind(&self.path, self.content_type.as_deref(), &properties);
        let version = modes::complete(version, kind);
        let (bytes, checked) = (bytes.into_boxed_slice().into(), claimed.is_some());
        Ok(Fetched { path: self.path, version, bytes, checked })
    }
}

pub fn parse_hash(text: &str) -> Option<Hash> {
    text.strip_prefix("sha256:").unwrap_or(text).parse().ok()
}

/// Zero means unset, and the service may not hand out setuid bits.
pub fn mode(wire: Option<u32>) -> Option<u16> {
    wire.map(|mode| (mode & 0o777) as u16).filter(|&mode| mode != 0)
}

/// The bytes that a `content` string stands for.
pub fn decode(content: Vec<u8>, encoding: Option<&str>) -> Option<Vec<u8>> {
    match encoding.unwrap_or_default().to_ascii_lowercase().as_str() {
        "" | "utf-8" | "utf8" => Some(content),
        "base64" => decode_base64(content),
        _ => None,
    }
}

/// Decodes in place, so that a big file is in memory once.
fn decode_base64(mut buffer: Vec<u8>) -> Option<Vec<u8>> {
    const BLOCK: usize = 4096;
    if memchr::memchr2(b'\r', b'\n', &buffer).is_some() {
        buffer.retain(|byte| !matches!(byte, b'\r' | b'\n'));
    }
    let (mut block, mut len) = ([0; BLOCK / 4 * 3], 0);
    for start in (0..buffer.len()).step_by(BLOCK) {
        let end = buffer.len().min(start + BLOCK);
        let decoded = BASE64.decode_slice(&buffer[start..end], &mut block).ok()?;
        // Padding belongs at the very end only.
        if decoded < block.len() && end < buffer.len() {
            return None;
        }
        buffer[len..len + decoded].copy_from_slice(&block[..decoded]);
        len += decoded;
    }
    buffer.truncate(len);
    Some(buffer)
}

/// Runs `verify` on a record, elsewhere if it is big.
pub async fn verified<T: Send + 'static>(
    record: Record,
    verify: impl FnOnce(Record) -> T + Send + 'static,
) -> T {
    if record.contents.size() > INLINE_BYTES {
        off_runtime(move || verify(record)).await
    } else {
        verify(record)
    }
}

/// Verifies a record that is one file object.
pub fn file_of(route: &str, mut record: Record) -> Result<Fetched, Failure> {
    parse_object::<WireFile>(route, &record.outline)?.verify(route, &mut record.contents)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{FailureKind, scanner::Scanner};

    const ROUTE: &str = "fs/file";

    fn read(json: &str) -> Result<Fetched, Failure> {
        file_of(ROUTE, Scanner::new(ROUTE).feed(&mut json.as_bytes())?.expect("a whole object"))
    }

    #[test]
    fn base64_is_read_as_leniently_as_the_service_stores_it() {
        for content in ["AAEC/w==", "AAEC/w", r"AAEC\r\n/w==\n", "AAEC/x=="] {
            let json = format!(
                r#"{{"path":"/a","revision":"r","content":"{content}","encoding":"base64"}}"#
            );
            assert_eq!(read(&json).unwrap().bytes, [0, 1, 2, 255][..], "{content}");
        }
    }

    #[test]
    fn a_doubtful_object_is_never_a_file() {
        let wrong_hash =
            format!(r#"{{"path":"/a","revision":"r","contentHash":"{}"}}"#, Hash::of("x"));
        for json in [
            "{}",
            "<html>",
            r#"{"path":"/a","content":"x"}"#,
            r#"{"path":"/a","revision":"r"}"#,
            r#"{"path":"/a","revision":"r","content":null}"#,
            r#"{"path":"/a","revision":"r","content":0,"semantics":{"content":"x"}}"#,
            r#"{"path":"/a","revision":"r","content":"x","content":"y"}"#,
            r#"{"path":"/a","revision":"r","content":"x","encoding":"rot13"}"#,
            r#"{"path":"/a","revision":"r","content":"!!","encoding":"base64"}"#,
            r#"{"path":"/a","revision":"r","content":"x","contentHash":"nonsense"}"#,
            &wrong_hash,
        ] {
            assert_eq!(read(json).unwrap_err().kind, FailureKind::Malformed, "{json}");
        }
    }

    #[test]
    fn only_the_files_own_content_key_counts_however_it_is_spelled() {
        let json = r#"{"semantics":{"content":"no"},"revision":"content","path":"/a\\","cont\u0065nt" : "0"}"#;
        let file = read(json).unwrap();
        assert_eq!(
            (file.path.as_str(), file.version.revision.as_str(), &file.bytes[..]),
            ("/a\\", "content", &b"0"[..])
        );
    }

    #[test]
    fn a_symlink_is_its_target_and_a_mode_has_no_special_bits() {
        let file =
            read(r#"{"path":"/a","revision":"r","type":"symlink","target":"b","mode":2541}"#)
                .unwrap();
        assert_eq!(
            (file.version.symlink, file.version.mode, &file.bytes[..]),
            (true, Some(0o755), &b"b"[..])
        );
    }
}
