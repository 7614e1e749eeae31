//! The difference between two versions of a file, as a patch that `git apply` takes.

use std::{fmt::Write as _, io::Write as _};

use bytes::Bytes;
use flate2::{Compression, write::ZlibEncoder};
use relayfile_state::{RelPath, bases::is_mergeable, changes::Verb, row::Kind};
use serde::{Deserialize, Serialize};
use sha1::{Digest, Sha1};

const CONTEXT_LINES: usize = 3;
const NO_FILE: &str = "/dev/null";
/// The digits of git's base 85, and the most bytes that one line of it holds.
const DIGITS: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";
const LINE_BYTES: usize = 52;

#[derive(Debug, Clone, PartialEq)]
pub struct Side {
    pub bytes: Bytes,
    pub kind: Kind,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FilePatch {
    pub path: RelPath,
    pub change: Verb,
    /// Lines. Both are missing where the patch holds the whole file in git's binary form.
    pub added: Option<usize>,
    pub removed: Option<usize>,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub patch: String,
}

impl FilePatch {
    /// The patch calls the file `name`. Nothing, if the two are the same.
    pub fn between(
        (path, name): (RelPath, &str),
        old: Option<Side>,
        new: Option<Side>,
    ) -> Option<Self> {
        let (old, new) = (old.as_ref(), new.as_ref());
        let change = Verb::between(old, new)?;
        let mut file =
            Self { path, change, added: Some(0), removed: Some(0), patch: String::new() };
        let is_link = |side: Option<&Side>| side.map(|side| side.kind == Kind::Symlink);
        if change == Verb::Updated && is_link(old) != is_link(new) {
            file.add(name, old, None);
            file.add(name, None, new);
        } else {
            file.add(name, old, new);
        }
        Some(file)
    }

    fn add(&mut self, name: &str, old: Option<&Side>, new: Option<&Side>) {
        let [from, to] = ["a", "b"].map(|side| quoted(&format!("{side}/{name}")));
        self.patch += &format!("diff --git {from} {to}\n");
        self.patch += &match (old.map(mode), new.map(mode)) {
            (None, Some(mode)) => format!("new file mode {mode}\n"),
            (Some(mode), None) => format!("deleted file mode {mode}\n"),
            (Some(old), Some(new)) if old != new => format!("old mode {old}\nnew mode {new}\n"),
            _ => String::new(),
        };
        let [before, after] = [old, new].map(|side| side.map_or(&[][..], |side| &side.bytes));
        if before == after {
            return;
        }
        let Some((before, after)) = text(before).zip(text(after)) else {
            let (old_id, new_id) = (blob_id(old), blob_id(new));
            self.patch += &format!(
                "index {old_id}..{new_id}\nGIT binary patch\n{}\n{}\n",
                literal(after),
                literal(before)
            );
            (self.added, self.removed) = (None, None);
            return;
        };
        let (from, to) = (old.map_or(NO_FILE, |_| &from), new.map_or(NO_FILE, |_| &to));
        self.patch += &format!("--- {from}\n+++ {to}\n");
        let (skipped, patch) = compare(before, after);
        for hunk in patch.hunks() {
            let [old, new] = [hunk.old_range(), hunk.new_range()].map(|it| match it.len() {
                1 => (it.start() + skipped).to_string(),
                count => format!("{},{count}", it.start() + skipped),
            });
            self.patch += &format!("@@ -{old} +{new} @@\n");
            hunk.lines().iter().for_each(|line| self.add_line(line));
        }
    }

    fn add_line(&mut self, line: &diffy::Line<'_, str>) {
        let (sign, text, count) = match line {
            diffy::Line::Context(text) => (' ', text, None),
            diffy::Line::Delete(text) => ('-', text, self.removed.as_mut()),
            diffy::Line::Insert(text) => ('+', text, self.added.as_mut()),
        };
        count.into_iter().for_each(|count| *count += 1);
        self.patch.push(sign);
        self.patch += text;
        if !text.ends_with('\n') {
            self.patch += "\n\\ No newline at end of file\n";
        }
    }
}

/// Comparing by line hashes each, so the lines that both begin or end with are left out, but for a hunk's
/// context. Also returns how many the patch's numbers lack.
fn compare<'a>(before: &'a str, after: &'a str) -> (usize, diffy::Patch<'a, str>) {
    fn common<'a>(lines: impl Iterator<Item = (&'a str, &'a str)>) -> (usize, usize) {
        let sizes: Vec<_> = lines.take_while(|it| it.0 == it.1).map(|it| it.0.len()).collect();
        let count = sizes.len().saturating_sub(CONTEXT_LINES);
        (count, sizes[..count].iter().sum())
    }
    let lines = |text: &'a str| text.split_inclusive('\n');
    let (skipped, start) = common(lines(before).zip(lines(after)));
    let [old, new] = [before, after].map(|text| &text[start..]);
    let (_, end) = common(lines(old).rev().zip(lines(new).rev()));
    let patch = diffy::create_patch(&old[..old.len() - end], &new[..new.len() - end]);
    // Among equal lines a change may slide into its context, and `git apply` then looks at the file's end.
    let is_context = |line: &diffy::Line<'_, str>| matches!(line, diffy::Line::Context(_));
    let lines = || patch.hunks().iter().flat_map(|hunk| hunk.lines());
    let has_context = (start == 0 || lines().take(CONTEXT_LINES).all(is_context))
        && (end == 0 || lines().rev().take(CONTEXT_LINES).all(is_context));
    if has_context { (skipped, patch) } else { (0, diffy::create_patch(before, after)) }
}

/// What is too long to merge is too long to compare by line.
fn text(bytes: &[u8]) -> Option<&str> {
    str::from_utf8(bytes).ok().filter(|_| is_mergeable(bytes))
}

fn mode(side: &Side) -> &'static str {
    match side.kind {
        Kind::File => "100644",
        Kind::Executable => "100755",
        Kind::Symlink => "120000",
    }
}

/// In C's notation, where the name could otherwise be misread.
fn quoted(name: &str) -> String {
    let is_odd = |letter: char| letter.is_control() || matches!(letter, '"' | '\\');
    if !name.contains(|letter| is_odd(letter) || letter == ' ') {
        return name.into();
    }
    let mut quoted = String::from('"');
    for letter in name.chars() {
        if !is_odd(letter) {
            quoted.push(letter);
            continue;
        }
        for byte in letter.encode_utf8(&mut [0; 4]).bytes() {
            write!(quoted, "\\{byte:03o}").expect("a string accepts any text");
        }
    }
    quoted + "\""
}

/// git applies a binary patch only to the very bytes that it was made from.
fn blob_id(side: Option<&Side>) -> String {
    let Some(Side { bytes, .. }) = side else { return "0".repeat(40) };
    let head = format!("blob {}\0", bytes.len());
    hex::encode(Sha1::new().chain_update(head).chain_update(bytes).finalize())
}

fn literal(bytes: &[u8]) -> String {
    let mut packer = ZlibEncoder::new(Vec::new(), Compression::fast());
    let packed = packer.write_all(bytes).and_then(|()| packer.finish());
    let mut text = format!("literal {}\n", bytes.len());
    for line in packed.expect("a vector accepts any bytes").chunks(LINE_BYTES) {
        // The length, as a letter from A to z.
        text.push(DIGITS[9 + line.len()].into());
        for group in line.chunks(4) {
            let mut word = [0; 4];
            word[..group.len()].copy_from_slice(group);
            let digit =
                |place| DIGITS[(u32::from_be_bytes(word) / 85_u32.pow(place) % 85) as usize];
            text.extend((0..5).rev().map(digit).map(char::from));
        }
        text.push('\n');
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `git apply` takes a hunk with less context for one at the start or the end of the file.
    #[test]
    fn a_patch_of_texts_with_common_ends_applies_and_has_its_context() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..3000 {
            let line = |rng: &mut fastrand::Rng| ["a\n", "b\n", "\u{e9}\n"][rng.usize(..3)];
            let old: Vec<_> = (0..rng.usize(1..30)).map(|_| line(&mut rng)).collect();
            let (mut new, at) = (old.clone(), rng.usize(..old.len()));
            let added: Vec<_> = (0..rng.usize(..3)).map(|_| line(&mut rng)).collect();
            new.splice(at..old.len().min(at + rng.usize(..3)), added);
            let side =
                |lines: &[&str]| Some(Side { bytes: lines.concat().into(), kind: Kind::File });
            let Some(file) = FilePatch::between((RelPath::root(), "f"), side(&old), side(&new))
            else {
                continue;
            };
            let patch = diffy::Patch::from_str(&file.patch).unwrap();
            assert_eq!(diffy::apply(&old.concat(), &patch).unwrap(), new.concat());
            for hunk in patch.hunks() {
                let (range, is_context) =
                    (hunk.old_range(), |it: &_| matches!(it, diffy::Line::Context(_)));
                let kept = hunk.lines().iter().filter_map(|it| match it {
                    diffy::Line::Context(text) | diffy::Line::Delete(text) => Some(*text),
                    diffy::Line::Insert(_) => None,
                });
                assert!(
                    kept.eq(old[range.start() - 1..range.end() - 1].iter().copied()),
                    "{}",
                    file.patch
                );
                assert!(is_context(&hunk.lines()[0]) || range.start() == 1, "{}", file.patch);
                assert!(
                    is_context(hunk.lines().last().unwrap()) || range.end() > old.len(),
                    "{}",
                    file.patch
                );
            }
        }
    }
}
