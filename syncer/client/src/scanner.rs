//! Reads one JSON object as it arrives, and lifts the files' contents out of it.
//!
//! Each string under a `content` key is decoded straight into a buffer of its own. What is left,
//! the outline, is small, has the buffer's number in the string's place, and goes to serde_json,
//! which does the validating.

use std::mem;

use super::{Failure, FailureKind, refusal, unescape::Unescaper};

/// The largest file that any service takes, 64 MiB, is 88 MiB as wrapped base64.
const MAX_CONTENT_BYTES: usize = 96 << 20;
/// A file's description is some hundred bytes, and more with comments and properties.
const MAX_OUTLINE_BYTES: usize = 4 << 20;
const MAX_DEPTH: usize = 64;
/// Content up to this size is copied out of a buffer that stays warm; larger content takes it along.
const COPIED_BYTES: usize = 256 << 10;

#[derive(Debug, Default)]
pub struct Record {
    pub outline: Vec<u8>,
    pub contents: Contents,
}

#[derive(Debug, Default)]
pub struct Contents {
    buffers: Vec<Vec<u8>>,
    size: usize,
}

impl Contents {
    /// The content that `number` stands for in the outline.
    pub fn take(&mut self, number: &str) -> Option<Vec<u8>> {
        self.buffers.get_mut(number.parse::<usize>().ok()?).map(mem::take)
    }

    pub fn size(&self) -> usize {
        self.size
    }
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// Outside any string.
    Structure(Seen),
    /// In a string of the outline, which starts at `start`.
    Text {
        start: usize,
        escaped: bool,
    },
    Content,
}

/// How much of `"content":` came just before.
#[derive(Clone, Copy, PartialEq)]
enum Seen {
    Nothing,
    Key,
    Colon,
}

pub struct Scanner {
    route: &'static str,
    state: State,
    depth: usize,
    record: Record,
    unescaper: Unescaper,
    content: Vec<u8>,
}

impl Scanner {
    pub fn new(route: &'static str) -> Self {
        Self {
            route,
            state: State::Structure(Seen::Nothing),
            depth: 0,
            record: Record::default(),
            unescaper: Unescaper::default(),
            content: Vec::new(),
        }
    }

    /// The bytes in memory.
    pub fn held(&self) -> usize {
        self.record.contents.size + self.content.len()
    }

    /// Consumes `input` up to the object's end, and is then ready for another object.
    pub fn feed(&mut self, input: &mut &[u8]) -> Result<Option<Record>, Failure> {
        while !input.is_empty() {
            let closed = match self.state {
                State::Structure(seen) => self.structure(input, seen)?,
                State::Text { start, escaped } => {
                    self.text(input, start, escaped);
                    false
                }
                State::Content => self.content(input).map(|()| false)?,
            };
            if self.record.outline.len() > MAX_OUTLINE_BYTES {
                return Err(refusal::oversized(
                    self.route,
                    "bytes beside the content",
                    MAX_OUTLINE_BYTES,
                ));
            }
            if closed {
                let outline = Vec::with_capacity(self.record.outline.len());
                return Ok(Some(mem::replace(
                    &mut self.record,
                    Record { outline, contents: Contents::default() },
                )));
            }
        }
        Ok(None)
    }

    /// Consumes one byte, and says whether it closed the object.
    fn structure(&mut self, input: &mut &[u8], seen: Seen) -> Result<bool, Failure> {
        let byte = input[0];
        *input = &input[1..];
        let start = self.record.outline.len();
        self.record.outline.push(byte);
        self.state = State::Structure(Seen::Nothing);
        match byte {
            b' ' | b'\t' | b'\r' | b'\n' => self.state = State::Structure(seen),
            _ if self.depth == 0 && byte != b'{' => {
                return Err(refusal::malformed(self.route, "is not a JSON object"));
            }
            b'"' if seen == Seen::Colon => self.state = State::Content,
            b'"' => self.state = State::Text { start, escaped: false },
            b':' if seen == Seen::Key => self.state = State::Structure(Seen::Colon),
            b'{' | b'[' if self.depth == MAX_DEPTH => {
                return Err(refusal::oversized(self.route, "levels of nesting", MAX_DEPTH));
            }
            b'{' | b'[' => self.depth += 1,
            b'}' | b']' => {
                self.depth -= 1;
                return Ok(self.depth == 0);
            }
            _ => {}
        }
        Ok(false)
    }

    fn text(&mut self, input: &mut &[u8], start: usize, escaped: bool) {
        let len = if escaped {
            1
        } else {
            memchr::memchr2(b'"', b'\\', input).map_or(input.len(), |at| at + 1)
        };
        let (piece, rest) = input.split_at(len);
        *input = rest;
        self.record.outline.extend_from_slice(piece);
        self.state = match piece[len - 1] {
            b'"' if !escaped && is_content_key(&self.record.outline[start..]) => {
                State::Structure(Seen::Key)
            }
            b'"' if !escaped => State::Structure(Seen::Nothing),
            last => State::Text { start, escaped: last == b'\\' && !escaped },
        };
    }

    fn content(&mut self, input: &mut &[u8]) -> Result<(), Failure> {
        let closed = (self.unescaper.feed(input, &mut self.content))
            .map_err(|_| refusal::malformed(self.route, "is not valid JSON"))?;
        if self.held() > MAX_CONTENT_BYTES {
            let (route, limit) = (self.route, MAX_CONTENT_BYTES >> 20);
            let message = format!(
                "the reply to {route} is too large: it passes the limit of {limit} MiB of content; split the file"
            );
            return Err(Failure::new(FailureKind::TooLarge, message));
        }
        if closed {
            let content = if self.content.len() > COPIED_BYTES {
                mem::take(&mut self.content)
            } else {
                self.content.clone()
            };
            self.content.clear();
            let Record { outline, contents } = &mut self.record;
            outline.extend_from_slice(format!("{}\"", contents.buffers.len()).as_bytes());
            contents.size += content.len();
            contents.buffers.push(content);
            self.state = State::Structure(Seen::Nothing);
        }
        Ok(())
    }
}

/// Any spelling counts. One that was missed would reach serde_json as a buffer's number.
fn is_content_key(quoted: &[u8]) -> bool {
    let starts_like_it = matches!(quoted[1], b'c' | b'\\');
    quoted == b"\"content\""
        || starts_like_it
            && quoted.contains(&b'\\')
            && serde_json::from_slice::<String>(quoted).is_ok_and(|key| key == "content")
}
