//! The streamed export: an array of file objects, verified and handed over as it arrives.

use std::{
    collections::HashSet,
    hash::{BuildHasher, RandomState},
    mem,
    time::Duration,
};

use reqwest::Method;
use tokio::time::{Instant, timeout_at};

use super::{
    Failure, Fetched, Sink,
    file_object::{file_of, verified},
    refusal,
    scanner::{Record, Scanner},
    transport::{Answer, Caller, Request},
};

pub const ROUTE: &str = "fs/export";
/// A part is big enough to make its hand-over cheap, and small enough to stay in the cache.
pub const PART_BYTES: usize = 512 << 10;
pub const PART_FILES: usize = 128;
/// How long a verified file waits for others to join its part.
const PART_WAIT: Duration = Duration::from_millis(10);

/// Room for any indentation between two items.
const MAX_GAP_BYTES: usize = 64 << 10;
/// Forty times what the hosted service exports.
const MAX_FILES: usize = 2_000_000;
/// Items that are faulty, or repeat a path as virtual files do between the service's pages.
const MAX_USELESS_ITEMS: usize = 10_000;

#[derive(Clone, Copy, PartialEq)]
enum Expecting {
    Array,
    FirstItem,
    Item,
    RestOfItem,
    Comma,
    Nothing,
}

/// Takes an export in pieces of any size.
pub struct ExportParser {
    expecting: Expecting,
    scanner: Scanner,
    /// Bytes since the last item.
    gap: usize,
    /// Hashes of the paths so far.
    seen: HashSet<u64>,
    hasher: RandomState,
    useless: usize,
    /// Why the first item was left out.
    left_out: Option<Failure>,
}

impl Default for ExportParser {
    fn default() -> Self {
        Self {
            expecting: Expecting::Array,
            scanner: Scanner::new(ROUTE),
            gap: 0,
            seen: HashSet::new(),
            hasher: RandomState::new(),
            useless: 0,
            left_out: None,
        }
    }
}

impl ExportParser {
    /// Adds the files that end in `input` to `files`, all on this thread.
    pub fn feed(&mut self, mut input: &[u8], files: &mut Vec<Fetched>) -> Result<(), Failure> {
        while let Some(record) = self.next_record(&mut input)? {
            files.extend(self.admit(file_of(ROUTE, record))?);
        }
        Ok(())
    }

    /// Succeeds only if the array was closed and no item was left out.
    pub fn finish(self) -> Result<(), Failure> {
        match self.expecting {
            Expecting::Nothing => self.left_out.map_or(Ok(()), Err),
            Expecting::Array => Err(refusal::malformed(ROUTE, "is empty")),
            _ => Err(refusal::malformed(ROUTE, "is cut short")),
        }
    }

    fn next_record(&mut self, input: &mut &[u8]) -> Result<Option<Record>, Failure> {
        while self.expecting != Expecting::RestOfItem {
            let Some((&byte, rest)) = input.split_first() else { return Ok(None) };
            self.expecting = match (self.expecting, byte) {
                (Expecting::FirstItem | Expecting::Item, b'{') => break,
                (expecting, b' ' | b'\t' | b'\r' | b'\n') => expecting,
                (Expecting::Array, b'[') => Expecting::FirstItem,
                (Expecting::Comma, b',') => Expecting::Item,
                (Expecting::FirstItem | Expecting::Comma, b']') => Expecting::Nothing,
                _ => return Err(refusal::malformed(ROUTE, "is not a JSON array of files")),
            };
            *input = rest;
            self.gap += 1;
            if self.gap > MAX_GAP_BYTES {
                return Err(refusal::oversized(ROUTE, "bytes between files", MAX_GAP_BYTES));
            }
        }
        self.gap = 0;
        let record = self.scanner.feed(input)?;
        self.expecting = if record.is_some() { Expecting::Comma } else { Expecting::RestOfItem };
        Ok(record)
    }

    /// Passes a sound file on. A faulty one spoils the export's end, but not the files after it.
    fn admit(&mut self, item: Result<Fetched, Failure>) -> Result<Option<Fetched>, Failure> {
        let file = item.map_err(|failure| self.left_out.get_or_insert(failure)).ok();
        let is_new =
            file.as_ref().is_some_and(|file| self.seen.insert(self.hasher.hash_one(&file.path)));
        self.useless += usize::from(!is_new);
        if self.useless > MAX_USELESS_ITEMS {
            return Err(refusal::oversized(ROUTE, "faulty or repeated files", MAX_USELESS_ITEMS));
        }
        if self.seen.len() > MAX_FILES {
            return Err(refusal::oversized(ROUTE, "files", MAX_FILES));
        }
        Ok(file)
    }
}

/// Files that wait to be handed over.
struct Part<'a, S> {
    sink: &'a S,
    files: Vec<Fetched>,
    bytes: usize,
    due: Option<Instant>,
}

impl<S: Sink> Part<'_, S> {
    async fn add(&mut self, file: Fetched) {
        self.due.get_or_insert_with(|| Instant::now() + PART_WAIT);
        self.bytes += file.bytes.len();
        self.files.push(file);
        if self.bytes >= PART_BYTES || self.files.len() >= PART_FILES {
            self.hand_over().await;
        }
    }

    async fn hand_over(&mut self) {
        if self.due.take().is_some() {
            self.bytes = 0;
            self.sink.files(mem::take(&mut self.files)).await;
        }
    }

    /// Awaits `next`. If the part falls due first, hands it over instead and gives nothing.
    async fn during<T>(&mut self, next: impl Future<Output = T>) -> Option<T> {
        let Some(due) = self.due else { return Some(next.await) };
        let outcome = timeout_at(due, next).await.ok();
        if outcome.is_none() {
            self.hand_over().await;
        }
        outcome
    }
}

pub async fn stream(caller: &Caller<'_, impl Sink>, path: &str) -> Result<(), Failure> {
    let request = Request::new(Method::GET, ROUTE).query("format", "json").query("path", path);
    let answer = caller.send(&request.silence(caller.transport.config.export_timeout)).await?;
    let mut part = Part { sink: caller.sink, files: Vec::new(), bytes: 0, due: None };
    let outcome = receive(answer, &mut part).await;
    part.hand_over().await;
    outcome
}

async fn receive(
    mut answer: Answer<'_, impl Sink>,
    part: &mut Part<'_, impl Sink>,
) -> Result<(), Failure> {
    let mut parser = ExportParser::default();
    loop {
        let Some(chunk) = part.during(answer.chunk()).await else { continue };
        let Some(chunk) = chunk? else { return parser.finish() };
        let mut input = &chunk[..];
        while let Some(record) = parser.next_record(&mut input)? {
            let item = verified(record, |record| file_of(ROUTE, record)).await;
            answer.hold(0).await;
            if let Some(file) = parser.admit(item)? {
                part.add(file).await;
            }
        }
        answer.hold(parser.scanner.held()).await;
    }
}

#[cfg(test)]
mod tests {
    use base64::{Engine, engine::general_purpose::STANDARD};
    use proptest::{prelude::*, test_runner::RngSeed};
    use relayfile_state::Hash;
    use serde_json::{Value, json};

    use super::*;
    use crate::FailureKind;

    type Files = Vec<(String, Vec<u8>)>;

    fn parse<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) -> (Files, Result<(), Failure>) {
        let (mut parser, mut files) = (ExportParser::default(), Vec::new());
        let outcome = pieces.into_iter().try_for_each(|piece| parser.feed(piece, &mut files));
        (
            files.into_iter().map(|file| (file.path, file.bytes.into())).collect(),
            outcome.and_then(|()| parser.finish()),
        )
    }

    fn item(path: &str, bytes: &[u8]) -> Value {
        let (content, encoding) = match str::from_utf8(bytes) {
            Ok(text) => (text.to_owned(), None),
            Err(_) => (STANDARD.encode(bytes), Some("base64")),
        };
        let semantics = json!({ "comments": ["}]", { "content": path }] });
        json!({ "path": path, "revision": "r", "contentHash": Hash::of(bytes), "content": content, "encoding": encoding, "semantics": semantics })
    }

    /// Spells everything beyond ASCII, and `<`, as `\u` escapes.
    fn escape_more(json: &str) -> String {
        let spell = |unit| match u8::try_from(unit) {
            Ok(byte) if byte.is_ascii() && byte != b'<' => char::from(byte).to_string(),
            _ => format!("\\u{unit:04x}"),
        };
        json.encode_utf16().map(spell).collect()
    }

    fn files() -> impl Strategy<Value = Files> {
        let text = r#"([a-z ]{0,70}|["\\\n<{}\x00é😀]){0,12}"#;
        let bytes = prop_oneof![
            text.prop_map(String::into_bytes),
            prop::collection::vec(any::<u8>(), 0..7000)
        ];
        prop::collection::vec((text, bytes), 0..5)
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn any_chunking_and_spelling_gives_the_files_back(files in files(), len in 1..200_usize, style in 0..3) {
            let export = Value::from_iter(files.iter().map(|(path, bytes)| item(path, bytes)));
            let json = [export.to_string(), format!("{export:#}\n"), escape_more(&export.to_string())];
            prop_assert_eq!(parse(json[style as usize].as_bytes().chunks(len)), (files, Ok(())));
        }

        #[test]
        fn no_export_that_is_cut_passes_for_whole(files in files(), cut in any::<prop::sample::Index>()) {
            let json = Value::from_iter(files.iter().map(|(path, bytes)| item(path, bytes))).to_string();
            let (received, outcome) = parse([&json.as_bytes()[..cut.index(json.len())]]);
            prop_assert!(files.starts_with(&received));
            prop_assert_eq!(outcome.unwrap_err().kind, FailureKind::Malformed);
        }

        #[test]
        fn what_is_accepted_after_damage_is_what_serde_json_reads(at in any::<prop::sample::Index>(), byte in 0x20..0x7f_u8) {
            let mut json = br#"[{"path":"/a","revision":"r","content":"x\n\"y\\"} ,{"content":"","x":[{}],"path":"/b","revision":"r"}]"#.to_vec();
            *at.get_mut(&mut json) = byte;
            if let (files, Ok(())) = parse([&json[..]]) {
                let items: Vec<Value> = serde_json::from_slice(&json).unwrap();
                let text = |item: &Value, key: &str| item[key].as_str().unwrap().to_owned();
                let expected: Vec<_> = items.iter().map(|item| (text(item, "path"), text(item, "content").into_bytes())).collect();
                prop_assert_eq!(files, expected);
            }
        }
    }

    #[test]
    fn a_wrongly_hashed_file_is_left_out_and_spoils_only_the_end() {
        let mut wrong = item("/b", b"two");
        wrong["content"] = "2".into();
        let (files, outcome) = parse([json!([item("/a", b"one"), wrong, item("/c", b"three")])
            .to_string()
            .as_bytes()]);
        assert_eq!(files.iter().map(|(path, _)| path).collect::<Vec<_>>(), ["/a", "/c"]);
        assert!(outcome.unwrap_err().message.contains("/b content that does not match its hash"));
    }

    #[test]
    fn only_an_empty_array_is_an_empty_export() {
        assert_eq!(parse([&b" [ ]\n"[..]]), (Vec::new(), Ok(())));
        for json in ["", "{}", "null", "<html>", "[", "[,]", "[{}]", "[null]", "[][]"] {
            assert_eq!(
                parse([json.as_bytes()]).1.unwrap_err().kind,
                FailureKind::Malformed,
                "{json}"
            );
        }
    }

    #[test]
    fn an_endless_export_is_refused() {
        for (start, unit) in [
            ("[", " "),
            ("[]", "\n"),
            ("[{", " "),
            (r#"[{"x":"#, "["),
            (r#"[{"path":""#, "a"),
            (r#"[{"content":""#, "a"),
            ("[{", r#""content":"","#),
            ("[", "{},"),
            ("[", r#"{"path":"/a","revision":"r","content":""},"#),
        ] {
            let piece = unit.repeat(4096);
            let failure =
                parse([start.as_bytes()].into_iter().chain(std::iter::repeat(piece.as_bytes())))
                    .1
                    .unwrap_err();
            assert!(failure.message.contains("passes the limit"), "{start}{unit}: {failure}");
        }
    }
}
