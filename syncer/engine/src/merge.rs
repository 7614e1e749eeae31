//! The three-way merge of text by lines. It needs nothing from the service.

mod structure;

use std::collections::HashMap;

use relayfile_state::{Hash, Hasher, bases::is_mergeable};

pub use self::structure::{is_broken_by_merge, is_structured};

/// The line diff takes time in proportion to lines times changed lines, so both are bounded.
const MAX_LINES: usize = 50_000;
const MAX_CHANGED_LINES: usize = 5_000;

/// Both edits in one text, or nothing if they collide.
pub fn merge(base: &[u8], local: &[u8], remote: &[u8]) -> Option<Vec<u8>> {
    // An emptied file is more often a save or a crash caught halfway than an edit.
    if local.is_empty() || ![base, local, remote].into_iter().all(is_mergeable) {
        return None;
    }
    match (appended(base, local), appended(base, remote)) {
        (Some(_), Some(_)) if local.starts_with(remote) => Some(local.to_vec()),
        (Some(_), Some(_)) if remote.starts_with(local) => Some(remote.to_vec()),
        (Some(tail), Some(_)) => Some(append(remote, tail)),
        (Some(tail), None) => {
            by_lines(base, local, remote).or_else(|| append_to_edited(base, remote, tail))
        }
        (None, Some(tail)) => {
            by_lines(base, local, remote).or_else(|| append_to_edited(base, local, tail))
        }
        (None, None) => by_lines(base, local, remote),
    }
}

/// The same, where both sides may have one and the same edit that `base` lacks, as when a sandbox has
/// taken it from its branch and another has published it. Only joining two tails would double that.
pub fn merge_kin(base: &[u8], local: &[u8], remote: &[u8]) -> Option<Vec<u8>> {
    merge(base, local, remote).filter(|merged| {
        !repeats_a_line(local, remote, merged) || by_lines(base, local, remote).is_some()
    })
}

/// Whether `merged` has some line, not a blank one, more often than either side has.
pub fn repeats_a_line(local: &[u8], remote: &[u8], merged: &[u8]) -> bool {
    let [local, remote] = [local, remote].map(tally);
    let most = |line| local.get(line).max(remote.get(line)).copied().unwrap_or(0);
    tally(merged).iter().any(|(line, count)| *count > most(line))
}

/// Whether `other` has every line that `edited` adds to `base`, of which there is one at least.
pub fn has_additions(base: &[u8], edited: &[u8], other: &[u8]) -> bool {
    let [base, edited, other] = [base, edited, other].map(tally);
    let mut added = edited.iter().filter(|(line, count)| base.get(*line) < Some(*count)).peekable();
    added.peek().is_some() && added.all(|(line, count)| other.get(line) >= Some(count))
}

/// Whether `edited` keeps at least half of the lines of `base`.
pub fn resembles(base: &[u8], edited: &[u8]) -> bool {
    let [base, edited] = [base, edited].map(tally);
    base.keys().filter(|line| edited.contains_key(*line)).count() * 2 >= base.len()
}

/// How often each line occurs that is not blank.
fn tally(text: &[u8]) -> HashMap<&[u8], usize> {
    let mut counts = HashMap::new();
    for line in lines(text).map(<[u8]>::trim_ascii_end).filter(|line| !line.is_empty()) {
        *counts.entry(line).or_default() += 1;
    }
    counts
}

/// The first lines of `text`, if there are some with that hash: an earlier state of a log.
pub fn leading_lines(text: &[u8], hash: Hash) -> Option<&[u8]> {
    if !is_mergeable(text) {
        return None;
    }
    let (mut hasher, mut end) = (Hasher::default(), 0);
    lines(text).take(MAX_LINES).find_map(|line| {
        hasher.update(line);
        end += line.len();
        (hasher.clone().finish() == hash).then(|| &text[..end])
    })
}

/// The lines that `side` adds after `base`, if it changes nothing else.
fn appended<'a>(base: &[u8], side: &'a [u8]) -> Option<&'a [u8]> {
    let tail = side.strip_prefix(base)?;
    match base.last() {
        Some(b'\n') => Some(tail),
        Some(_) => tail.strip_prefix(b"\n").or_else(|| tail.strip_prefix(b"\r\n")),
        // Filling an empty file is an append only if it adds whole lines.
        None => tail.ends_with(b"\n").then_some(tail),
    }
}

/// Ends an unfinished last line first, the way that `text` ends its other lines.
fn append(text: &[u8], tail: &[u8]) -> Vec<u8> {
    let line_end: &[u8] = match lines(text).next() {
        _ if text.ends_with(b"\n") => b"",
        Some(first) if first.ends_with(b"\r\n") => b"\r\n",
        _ => b"\n",
    };
    [text, line_end, tail].concat()
}

/// For a side that edited elsewhere and appended too, but kept the line that the other appended after.
fn append_to_edited(base: &[u8], edited: &[u8], tail: &[u8]) -> Option<Vec<u8>> {
    let last = lines(base).next_back()?;
    lines(edited).any(|line| line == last).then(|| append(edited, tail))
}

fn by_lines(base: &[u8], local: &[u8], remote: &[u8]) -> Option<Vec<u8>> {
    let affordable = [local, remote].into_iter().all(|side| is_affordable(base, side));
    if affordable { diffy::merge_bytes(base, local, remote).ok() } else { None }
}

fn is_affordable(base: &[u8], side: &[u8]) -> bool {
    let [base, side] = [base, side].map(|text| lines(text).take(MAX_LINES + 1).collect::<Vec<_>>());
    base.len().max(side.len()) <= MAX_LINES && is_within_edits(&base, &side, MAX_CHANGED_LINES)
}

/// Whether removing and adding at most `most` lines turns `old` into `new`. A moved line is one of each.
///
/// This is the forward search of Myers's diff, which the merge library offers no way to cut off.
fn is_within_edits(old: &[&[u8]], new: &[&[u8]], most: usize) -> bool {
    // Item `added` is the furthest line of `old` that is reached if that many of the edits are additions.
    let mut furthest: Vec<usize> = Vec::new();
    for edits in 0..=most {
        let before = std::mem::take(&mut furthest);
        for added in 0..=edits {
            let by_removing = before.get(added).map_or(0, |line| line + 1);
            let by_adding = if added > 0 { before[added - 1] } else { 0 };
            let mut in_old = by_removing.max(by_adding);
            let mut in_new = in_old + added - (edits - added);
            while in_old < old.len() && in_new < new.len() && old[in_old] == new[in_new] {
                (in_old, in_new) = (in_old + 1, in_new + 1);
            }
            if in_old >= old.len() && in_new >= new.len() {
                return true;
            }
            furthest.push(in_old);
        }
    }
    false
}

fn lines(text: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    text.split_inclusive(|byte| *byte == b'\n')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn edits_merge_unless_they_collide() {
        for (case, base, local, remote, merged) in [
            ("separate lines", "1\n2\n3\n", "L\n2\n3\n", "1\n2\nR\n", Some("L\n2\nR\n")),
            ("line endings stay", "1\r\n2\r\n3", "L\r\n2\r\n3", "1\r\n2\r\nR", Some("L\r\n2\r\nR")),
            ("the same line", "1\n2\n", "L\n2\n", "R\n2\n", None),
            ("two appends", "1\n", "1\nL\n", "1\nR\n", Some("1\nR\nL\n")),
            ("two appends with no final newline", "1", "1\nL", "1\nR", Some("1\nR\nL")),
            ("the same with CRLF", "1", "1\r\nL", "1\r\nR", Some("1\r\nR\r\nL")),
            ("two appends to an empty log", "", "L\n", "R\n", Some("R\nL\n")),
            ("an append that holds the other", "1\n", "1\n2\n3\n", "1\n2\n", Some("1\n2\n3\n")),
            ("an edit and two appends", "1\n2\n", "E\n2\nL\n", "1\n2\nR\n", Some("E\n2\nL\nR\n")),
            ("two endings of one line", "1", "1L", "1R", None),
            ("two documents in an empty file", "", "{1}", "{2}", None),
            ("a rewrite and an append", "1\n", "L\n", "1\nR\n", None),
            ("an emptied file", "1\n2\n3\n", "", "1\n2\n3\n4\n", None),
            ("binary", "\0\n1\n2\n", "\0\n1\n2\nL\n", "\0\n1\n2\nR\n", None),
        ] {
            let outcome = merge(base.as_bytes(), local.as_bytes(), remote.as_bytes());
            assert_eq!(outcome.as_deref(), merged.map(str::as_bytes), "{case}");
        }
    }

    #[test]
    fn an_earlier_state_of_a_log_is_found_by_its_hash() {
        assert_eq!(leading_lines(b"1\n2\n3\n", Hash::of("1\n2\n")), Some(&b"1\n2\n"[..]));
        assert_eq!(leading_lines(b"1\n23\n", Hash::of("1\n2")), None);
    }

    #[test]
    fn a_rewrite_past_the_limit_is_not_diffed() {
        let numbered =
            |tag: &str| (0..MAX_CHANGED_LINES).map(|n| format!("{tag}{n}\n")).collect::<String>();
        let [base, local, remote] = [("a", "end"), ("b", "end"), ("a", "END")]
            .map(|(tag, last)| format!("{}gap\n{last}\n", numbered(tag)));
        assert_eq!(merge(base.as_bytes(), local.as_bytes(), remote.as_bytes()), None);
    }

    #[test]
    fn lines_that_only_moved_count_towards_the_limit() {
        let lines: Vec<_> = (0..MAX_CHANGED_LINES).map(|n| format!("{n}\n")).collect();
        let reversed: String = lines.iter().rev().map(String::as_str).collect();
        assert!(!is_affordable(lines.concat().as_bytes(), reversed.as_bytes()));
    }

    #[test]
    fn edits_are_counted_exactly() {
        for (old, new, edits) in [
            ("", "ab", 2),
            ("ab", "", 2),
            ("abc", "axc", 2),
            ("abcd", "cdab", 4),
            ("abcabba", "cbabac", 5),
        ] {
            let [old, new] = [old, new].map(|text| text.as_bytes().chunks(1).collect::<Vec<_>>());
            assert!(is_within_edits(&old, &old, 0));
            assert!(is_within_edits(&old, &new, edits), "{old:?} to {new:?}");
            assert!(!is_within_edits(&old, &new, edits - 1), "{old:?} to {new:?}");
        }
    }
}
