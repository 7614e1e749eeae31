//! Decodes the body of a JSON string as it arrives. Nearly every mirrored byte passes through here.
//!
//! Bytes that need no decoding are not examined: the file's hash vouches for them.

/// How many bytes are copied and searched at a time. Source text has an escape about this often.
const WINDOW: usize = 32;
/// A surrogate pair.
const LONGEST_ESCAPE: usize = 12;

#[derive(Debug, PartialEq)]
pub struct BadEscape;

#[derive(Default)]
pub struct Unescaper {
    /// The start of an escape that the last piece cut.
    cut: Vec<u8>,
}

impl Unescaper {
    /// Decodes from the front of `input` onto `out`. True once it has consumed the closing quote.
    pub fn feed(&mut self, input: &mut &[u8], out: &mut Vec<u8>) -> Result<bool, BadEscape> {
        while !self.cut.is_empty() {
            let Some((&byte, rest)) = input.split_first() else { return Ok(false) };
            *input = rest;
            let mut joined = std::mem::take(&mut self.cut);
            joined.push(byte);
            if self.decode(&mut joined.as_slice(), out)? {
                return Ok(true);
            }
        }
        self.decode(input, out)
    }

    fn decode(&mut self, input: &mut &[u8], out: &mut Vec<u8>) -> Result<bool, BadEscape> {
        let mut rest = *input;
        let closed = loop {
            rest = copy_plain(rest, out);
            match rest {
                [] => break false,
                [b'"', tail @ ..] => {
                    rest = tail;
                    break true;
                }
                [_, letter, tail @ ..] if SHORT_ESCAPES[usize::from(*letter)] != 0 => {
                    out.push(SHORT_ESCAPES[usize::from(*letter)]);
                    rest = tail;
                }
                _ => match unicode_escape(rest)? {
                    Some((letter, len)) => {
                        out.extend_from_slice(letter.encode_utf8(&mut [0; 4]).as_bytes());
                        rest = &rest[len..];
                    }
                    None => self.cut.extend_from_slice(std::mem::take(&mut rest)),
                },
            }
        };
        *input = rest;
        Ok(closed)
    }
}

/// What follows a backslash, to what it stands for; zero where that is not one byte.
const SHORT_ESCAPES: [u8; 256] = {
    let (mut table, mut at) = ([0; 256], 0);
    let (letters, meanings) = (b"\"\\/bfnrt", b"\"\\/\x08\x0c\n\r\t");
    while at < letters.len() {
        table[letters[at] as usize] = meanings[at];
        at += 1;
    }
    table
};

/// Copies up to the first quote or backslash, and returns the rest.
#[inline(always)]
fn copy_plain<'a>(mut input: &'a [u8], out: &mut Vec<u8>) -> &'a [u8] {
    // Copying a whole window and giving back the excess beats a call to `memcpy` for each short run.
    while let Some(window) = input.first_chunk::<WINDOW>() {
        let plain = plain_len(window);
        out.extend_from_slice(window);
        if plain < WINDOW {
            out.truncate(out.len() - WINDOW + plain);
            return &input[plain..];
        }
        input = &input[WINDOW..];
    }
    let (plain, rest) = input.split_at(memchr::memchr2(b'"', b'\\', input).unwrap_or(input.len()));
    out.extend_from_slice(plain);
    rest
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn plain_len(window: &[u8; WINDOW]) -> usize {
    use std::arch::x86_64::{
        _mm_cmpeq_epi8, _mm_loadu_si128, _mm_movemask_epi8, _mm_or_si128, _mm_set1_epi8,
    };
    // SAFETY: every x86-64 processor has SSE2, and each load reads the 16 bytes of one array, unaligned.
    let marks = |half: &[u8; 16]| unsafe {
        let bytes = _mm_loadu_si128(half.as_ptr().cast());
        let equal = |byte: u8| _mm_cmpeq_epi8(bytes, _mm_set1_epi8(byte as i8));
        _mm_movemask_epi8(_mm_or_si128(equal(b'"'), equal(b'\\'))) as u32
    };
    let (halves, _) = window.as_chunks();
    (marks(&halves[0]) | marks(&halves[1]) << 16).trailing_zeros() as usize
}

#[cfg(not(target_arch = "x86_64"))]
fn plain_len(window: &[u8; WINDOW]) -> usize {
    memchr::memchr2(b'"', b'\\', window).unwrap_or(WINDOW)
}

/// The character and the length of the `\u` escape that starts `input`; nothing if it is cut.
/// Half a surrogate pair is U+FFFD, as it is to the services when they hash.
fn unicode_escape(input: &[u8]) -> Result<Option<(char, usize)>, BadEscape> {
    const SHORT: usize = LONGEST_ESCAPE / 2;
    let Some(high) = code_unit(input)? else { return Ok(None) };
    let alone = (char::from_u32(high.into()).unwrap_or(char::REPLACEMENT_CHARACTER), SHORT);
    if !(0xd800..0xdc00).contains(&high) {
        return Ok(Some(alone));
    }
    Ok(match code_unit(&input[SHORT..]) {
        Ok(None) => None,
        Ok(Some(low)) => {
            let pair = char::decode_utf16([high, low]).next().and_then(Result::ok);
            Some(pair.map_or(alone, |letter| (letter, LONGEST_ESCAPE)))
        }
        Err(BadEscape) => Some(alone),
    })
}

/// Reads `\uXXXX`; nothing if `input` is only the start of one.
fn code_unit(input: &[u8]) -> Result<Option<u16>, BadEscape> {
    let digits = match input {
        [] | [b'\\'] => return Ok(None),
        [b'\\', b'u', digits @ ..] => digits,
        _ => return Err(BadEscape),
    };
    let unit = digits
        .iter()
        .take(4)
        .try_fold(0, |unit, &digit| Some(unit << 4 | char::from(digit).to_digit(16)? as u16));
    Ok(Some(unit.ok_or(BadEscape)?).filter(|_| digits.len() >= 4))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(json: &str, piece_len: usize) -> Result<String, BadEscape> {
        let (mut unescaper, mut out) = (Unescaper::default(), Vec::new());
        for mut piece in json.as_bytes().chunks(piece_len) {
            if unescaper.feed(&mut piece, &mut out)? {
                return Ok(String::from_utf8(out).unwrap());
            }
        }
        panic!("{json} did not end");
    }

    #[test]
    fn every_escape_decodes_wherever_it_is_cut() {
        for (json, text) in [
            (r#"a\"\\\/\b\f\n\r\t\u003c\u00E9\u0000" tail"#, Ok("a\"\\/\u{8}\u{c}\n\r\t<é\0")),
            (r#"\ud83d\ude00""#, Ok("😀")),
            (r#"\ud83d""#, Ok("\u{fffd}")),
            (
                r#"\ude00\ud83d\n\ud83d\u0041\ud83d\ud83d\ude00""#,
                Ok("\u{fffd}\u{fffd}\n\u{fffd}A\u{fffd}😀"),
            ),
            (r#"\x""#, Err(BadEscape)),
            (r#"\u12""#, Err(BadEscape)),
            (r#"\ud83d\u+123""#, Err(BadEscape)),
        ] {
            for piece_len in 1..=json.len() {
                assert_eq!(
                    decode(json, piece_len).as_deref(),
                    text.as_deref(),
                    "{json} by {piece_len}"
                );
            }
        }
    }
}
