//! Request bodies, of known length and encoded piece by piece, so that no file is in memory twice.
//!
//! A file on disk is read twice, to measure and to send. Its last piece is held back unless the
//! bytes had the promised hash, so the service never receives a whole body with other content.

use std::{
    collections::VecDeque,
    io, mem,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering},
    },
};

use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use relayfile_state::{Hash, Hasher};
use serde_json::Value;
use tokio::sync::Notify;

use super::{Body, Failure, FailureKind, transport::off_runtime};

/// A multiple of three, so that pieces of base64 join without padding.
const PIECE_BYTES: u64 = 192 << 10;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Encoding {
    /// Escaped for a JSON string.
    Text,
    Base64,
    Raw,
}

/// A file's bytes, and how they travel.
#[derive(Clone)]
pub struct Content {
    body: Body,
    hash: Hash,
    pub encoding: Encoding,
    /// Once encoded.
    size: u64,
}

impl Content {
    /// Chooses text for UTF-8 without odd control characters, which every service stores exactly.
    pub async fn measure(body: Body, hash: Hash) -> Result<Self, Failure> {
        let (encoding, size) = match escapes_as_text(&body).await? {
            Some(escapes) => (Encoding::Text, body.size() + escapes),
            None => (Encoding::Base64, body.size().div_ceil(3) * 4),
        };
        Ok(Self { body, hash, encoding, size })
    }

    pub fn raw(&self) -> Self {
        Self { encoding: Encoding::Raw, size: self.body.size(), ..self.clone() }
    }
}

/// How many bytes of `body` need an escape; nothing, if it cannot travel as text.
async fn escapes_as_text(body: &Body) -> Result<Option<u64>, Failure> {
    let (mut offset, mut escapes) = (0, 0);
    while offset < body.size() {
        let piece = read_piece(body, offset).await?;
        let is_last = offset + piece.len() as u64 == body.size();
        let text = match str::from_utf8(&piece) {
            Ok(_) => &piece[..],
            // A character that the piece's end cut starts the next piece.
            Err(error) if error.error_len().is_none() && !is_last => &piece[..error.valid_up_to()],
            Err(_) => return Ok(None),
        };
        let Some(count) = count_escapes(text) else { return Ok(None) };
        offset += text.len() as u64;
        escapes += count;
        tokio::task::coop::consume_budget().await;
    }
    Ok(Some(escapes))
}

/// The letter that follows a backslash in place of `byte`.
fn escape(byte: u8) -> Option<u8> {
    match byte {
        b'"' | b'\\' => Some(byte),
        b'\n' => Some(b'n'),
        b'\r' => Some(b'r'),
        b'\t' => Some(b't'),
        _ => None,
    }
}

/// Nothing, if `text` has a control character without a short escape.
fn count_escapes(text: &[u8]) -> Option<u64> {
    let is_odd = |byte: u8| byte.is_ascii_control() && escape(byte).is_none();
    let count = text.iter().filter(|&&byte| escape(byte).is_some()).count();
    (!text.iter().copied().any(is_odd)).then_some(count as u64)
}

async fn read_piece(body: &Body, offset: u64) -> Result<Bytes, Failure> {
    let (range, body) = (offset..body.size().min(offset + PIECE_BYTES), body.clone());
    let read = match body {
        Body::Bytes(_) => body.read(range),
        Body::File { .. } => off_runtime(move || body.read(range)).await,
    };
    read.map_err(|error| match error.kind() {
        io::ErrorKind::UnexpectedEof => changed(),
        _ => Failure::new(
            FailureKind::Changed,
            format!("the file could not be read for sending: {error}"),
        ),
    })
}

fn changed() -> Failure {
    Failure::new(
        FailureKind::Changed,
        "the file changed while it was being sent; its new content will follow",
    )
}

#[derive(Clone)]
enum Segment {
    Literal(Bytes),
    Content(Content),
}

#[derive(Clone, Default)]
pub struct Payload {
    segments: VecDeque<Segment>,
    size: u64,
}

impl Payload {
    pub fn json(value: &Value) -> Self {
        Self::default().literal(value.to_string())
    }

    pub fn literal(mut self, bytes: impl Into<Bytes>) -> Self {
        let bytes = bytes.into();
        self.size += bytes.len() as u64;
        self.segments.push_back(Segment::Literal(bytes));
        self
    }

    pub fn content(mut self, content: Content) -> Self {
        self.size += content.size;
        self.segments.push_back(Segment::Content(content));
        self
    }

    pub fn append(mut self, other: &Self) -> Self {
        self.size += other.size;
        self.segments.extend(other.segments.iter().cloned());
        self
    }

    /// Adds spaces until the payload has `size` bytes.
    pub fn padded_to(mut self, size: u64) -> Self {
        let spaces = Bytes::from(vec![b' '; PIECE_BYTES.min(size) as usize]);
        while self.size < size {
            let len = spaces.len().min((size - self.size) as usize);
            self = self.literal(spaces.slice(..len));
        }
        self
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn body(&self, progress: Arc<Progress>) -> reqwest::Body {
        let encoder = Encoder { segments: self.segments.clone(), position: Position::default() };
        let next = |(mut encoder, progress): (Encoder, Arc<Progress>)| async move {
            let chunk = progress.note(encoder.chunk().await)?;
            Ok::<_, Failure>((!chunk.is_empty()).then_some((chunk, (encoder, progress))))
        };
        reqwest::Body::wrap_stream(futures_util::stream::try_unfold((encoder, progress), next))
    }
}

/// What the connection's task has done with a body.
#[derive(Default)]
pub struct Progress {
    pub moved: Notify,
    /// Why the body was broken off.
    pub failure: OnceLock<Failure>,
    handed: AtomicU64,
}

impl Progress {
    /// Passes on what the encoder gave, and keeps a record of it.
    fn note(&self, chunk: Result<Vec<u8>, Failure>) -> Result<Vec<u8>, Failure> {
        let chunk = chunk.map_err(|failure| self.failure.get_or_init(|| failure).clone())?;
        self.handed.fetch_add(chunk.len() as u64, Ordering::Relaxed);
        self.moved.notify_one();
        Ok(chunk)
    }

    /// The bytes that the connection has taken.
    pub fn handed(&self) -> u64 {
        self.handed.load(Ordering::Relaxed)
    }
}

struct Encoder {
    segments: VecDeque<Segment>,
    position: Position,
}

/// How far the first segment has come, if it is content.
#[derive(Default)]
struct Position {
    read: u64,
    encoded: u64,
    hasher: Hasher,
}

impl Encoder {
    /// Small segments share a chunk, and so a packet. Empty at the end.
    async fn chunk(&mut self) -> Result<Vec<u8>, Failure> {
        let mut chunk = Vec::new();
        while (chunk.len() as u64) < PIECE_BYTES
            && let Some(segment) = self.segments.front()
        {
            let finished = match segment {
                Segment::Literal(bytes) => {
                    chunk.extend_from_slice(bytes);
                    true
                }
                Segment::Content(content) => self.position.advance(content, &mut chunk).await?,
            };
            if finished {
                self.segments.pop_front();
            }
        }
        Ok(chunk)
    }
}

impl Position {
    /// Encodes one piece, and says whether it was the last.
    async fn advance(&mut self, content: &Content, chunk: &mut Vec<u8>) -> Result<bool, Failure> {
        let (piece, start) = (read_piece(&content.body, self.read).await?, chunk.len());
        match content.encoding {
            Encoding::Raw => chunk.extend_from_slice(&piece),
            Encoding::Base64 => chunk.extend_from_slice(STANDARD.encode(&piece).as_bytes()),
            Encoding::Text => piece.iter().for_each(|&byte| match escape(byte) {
                Some(letter) => chunk.extend([b'\\', letter]),
                None => chunk.push(byte),
            }),
        }
        self.hasher.update(&piece);
        self.read += piece.len() as u64;
        self.encoded += (chunk.len() - start) as u64;
        if self.read < content.body.size() {
            return if self.encoded < content.size { Ok(false) } else { Err(changed()) };
        }
        let Self { encoded, hasher, .. } = mem::take(self);
        if encoded == content.size && hasher.finish() == content.hash {
            Ok(true)
        } else {
            Err(changed())
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use std::io::Write;

    use super::*;

    async fn encode(content: Content) -> Result<Vec<u8>, Failure> {
        let payload = Payload::default().literal("\"").content(content).literal("\"");
        let (mut encoder, mut sent) =
            (Encoder { segments: payload.segments, position: Position::default() }, Vec::new());
        while !encoder.segments.is_empty() {
            sent.extend(encoder.chunk().await?);
        }
        assert_eq!(sent.len() as u64, payload.size);
        Ok(sent)
    }

    #[tokio::test]
    async fn content_arrives_exactly_and_as_text_only_if_it_is_text() {
        let long = format!("a{}", "é\"😀\n".repeat(60_000));
        for (bytes, encoding) in [
            (&b""[..], Encoding::Text),
            (b"a\\\"\t\r\n", Encoding::Text),
            (long.as_bytes(), Encoding::Text),
            (b"nul\0", Encoding::Base64),
            (&long.as_bytes()[..long.len() - 2], Encoding::Base64),
        ] {
            let content = Content::measure(Body::Bytes(bytes.to_vec().into()), Hash::of(bytes))
                .await
                .unwrap();
            assert_eq!(content.encoding, encoding);
            let text: String = serde_json::from_slice(&encode(content).await.unwrap()).unwrap();
            let received = if encoding == Encoding::Text {
                text.into_bytes()
            } else {
                STANDARD.decode(text).unwrap()
            };
            assert!(received == bytes);
        }
    }

    #[tokio::test]
    async fn a_file_that_changes_is_never_sent_whole() {
        for new in ["b", "\n", ""] {
            let (mut file, old) = (tempfile::tempfile().unwrap(), "a".repeat(500_000));
            file.write_all(old.as_bytes()).unwrap();
            let body = Body::File { file: Arc::new(file.try_clone().unwrap()), len: 500_000 };
            let content = Content::measure(body, Hash::of(old)).await.unwrap();
            file.set_len(0).unwrap();
            file.write_all_at(new.repeat(500_000).as_bytes(), 0).unwrap();
            assert_eq!(encode(content).await.unwrap_err().kind, FailureKind::Changed);
        }
    }
}
