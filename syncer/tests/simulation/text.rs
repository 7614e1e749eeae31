//! The content of simulated files: numbered lines, so that each save can be followed to the end.

use std::{fmt, rc::Rc};

use bytes::Bytes;
use relayfile_state::Hash;

use crate::trace::Edit;

pub type LineId = usize;

/// A file's bytes, or a symlink's target.
#[derive(Clone, PartialEq)]
pub struct Text(Rc<Parsed>);

#[derive(PartialEq)]
struct Parsed {
    hash: Hash,
    is_link: bool,
    bytes: Bytes,
    lines: Vec<LineId>,
}

impl Text {
    pub fn new(bytes: &[u8], is_link: bool) -> Self {
        let number = |line: &str| line.strip_prefix('L')?.parse().ok();
        let lines = String::from_utf8_lossy(bytes).lines().filter_map(number).collect();
        Self(Rc::new(Parsed {
            hash: Hash::of(bytes),
            is_link,
            bytes: bytes.to_vec().into(),
            lines,
        }))
    }

    /// Lines are of one length, so that an edit need not change a file's size.
    pub fn of(lines: &[LineId]) -> Self {
        Self::new(
            lines.iter().map(|line| format!("L{line:04}\n")).collect::<String>().as_bytes(),
            false,
        )
    }

    pub fn link(line: LineId) -> Self {
        Self::new(format!("L{line:04}").as_bytes(), true)
    }

    pub fn edited(old: Option<&Self>, edit: Edit, line: LineId) -> Self {
        let old = old.filter(|old| !old.is_link()).map_or(&[][..], Self::lines);
        Self::of(&match edit {
            Edit::Append => [old, &[line]].concat(),
            Edit::Prepend => [&[line], old].concat(),
            Edit::Amend => [&[line], old.get(1..).unwrap_or_default()].concat(),
            Edit::Rewrite => vec![line],
            Edit::Empty => Vec::new(),
        })
    }

    pub fn bytes(&self) -> &Bytes {
        &self.0.bytes
    }

    pub fn hash(&self) -> Hash {
        self.0.hash
    }

    pub fn is_link(&self) -> bool {
        self.0.is_link
    }

    pub fn lines(&self) -> &[LineId] {
        &self.0.lines
    }

    pub fn has(&self, line: LineId) -> bool {
        self.lines().contains(&line)
    }
}

impl fmt::Debug for Text {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}{:?}", if self.is_link() { "link" } else { "" }, self.lines())
    }
}

/// The lines of `text` that `other` lacks.
pub fn only_in(text: Option<&Text>, other: Option<&Text>) -> impl Iterator<Item = LineId> {
    let lines = text.into_iter().flat_map(Text::lines).copied();
    lines.filter(move |line| !other.is_some_and(|other| other.has(*line)))
}
