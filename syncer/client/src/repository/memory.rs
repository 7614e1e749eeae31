//! What a mirror remembers of a clone between runs, because no listing can tell it again.
//!
//! It is a log in the state folder, one JSON record a line, which each listing compacts. Losing it
//! loses no work: the mirror then shows what a fresh one would.

use std::{collections::BTreeMap, io, path::Path};

use relayfile_state::{lines::Log, row::Revision};
use serde::{Deserialize, Serialize};

/// It carries the format's version.
const FILE_NAME: &str = "repository-v1.jsonl";

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Record {
    Superseded(String, Revision),
    Restored(String),
    Counted(String),
}

#[derive(Debug, Default)]
pub struct Memory {
    /// Stored names that a newer copy has replaced, each with the revision that it had.
    superseded: BTreeMap<String, Revision>,
    /// The head whose files were last found to be all there. Mirrors may have deleted some since.
    counted: Option<String>,
    unsaved: Unsaved,
}

/// What the file has yet to be told.
#[derive(Debug, Default)]
pub struct Unsaved {
    records: Vec<Record>,
    replaces_all: bool,
}

impl Memory {
    /// Blocks. A torn record is passed over.
    pub fn load(folder: &Path) -> io::Result<Self> {
        let mut memory = Self::default();
        Log::new(folder.join(FILE_NAME)).read()?.iter().for_each(|record| memory.apply(record));
        Ok(memory)
    }

    pub fn is_superseded(&self, stored: &str, revision: &Revision) -> bool {
        self.superseded.get(stored) == Some(revision)
    }

    pub fn supersede(&mut self, stored: &str, revision: &Revision) {
        if !self.is_superseded(stored, revision) {
            self.add(Record::Superseded(stored.into(), revision.clone()));
        }
    }

    pub fn restore(&mut self, stored: &str) {
        if self.superseded.contains_key(stored) {
            self.add(Record::Restored(stored.into()));
        }
    }

    pub fn has_counted(&self, head: &str) -> bool {
        self.counted.as_deref() == Some(head)
    }

    pub fn count(&mut self, head: &str) {
        if !self.has_counted(head) {
            self.add(Record::Counted(head.into()));
        }
    }

    /// Forgets the names that the service no longer has.
    pub fn retain(&mut self, exists: impl Fn(&str) -> bool) {
        let before = self.superseded.len();
        self.superseded.retain(|stored, _| exists(stored));
        if self.superseded.len() < before {
            self.save_all_next();
        }
    }

    pub fn save_all_next(&mut self) {
        self.unsaved.replaces_all = true;
    }

    pub fn take_unsaved(&mut self) -> Option<Unsaved> {
        let mut unsaved = std::mem::take(&mut self.unsaved);
        if unsaved.replaces_all {
            let superseded = self.superseded.clone().into_iter();
            unsaved.records = (superseded.map(|(name, at)| Record::Superseded(name, at)))
                .chain(self.counted.clone().map(Record::Counted))
                .collect();
        }
        (unsaved.replaces_all || !unsaved.records.is_empty()).then_some(unsaved)
    }

    fn add(&mut self, record: Record) {
        self.apply(&record);
        self.unsaved.records.push(record);
    }

    fn apply(&mut self, record: &Record) {
        match record {
            Record::Superseded(stored, revision) => {
                self.superseded.insert(stored.clone(), revision.clone());
            }
            Record::Restored(stored) => drop(self.superseded.remove(stored)),
            Record::Counted(head) => self.counted = Some(head.clone()),
        }
    }
}

impl Unsaved {
    /// Blocks.
    pub fn save(&self, folder: &Path) -> io::Result<()> {
        let mut log = Log::new(folder.join(FILE_NAME));
        if self.replaces_all {
            log.replace(&self.records)
        } else {
            log.append(&self.records).map(drop)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const V1_SAMPLE: &str = r#"
{"superseded":["/a@1.json","rev_1"]}
{"superseded":["/b@1.json","rev_2"]}
{"restored":"/b@1.json"}
{"counted":"2"}
{"superseded":["/to"#;

    #[test]
    fn format_1_opens_and_survives_a_torn_record_and_compaction() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join(FILE_NAME), V1_SAMPLE).unwrap();
        let reopen = |change: &dyn Fn(&mut Memory)| {
            let mut memory = Memory::load(folder.path()).unwrap();
            change(&mut memory);
            memory.take_unsaved().unwrap().save(folder.path()).unwrap();
            let memory = Memory::load(folder.path()).unwrap();
            assert!(memory.has_counted("2"));
            memory.superseded.into_keys().collect::<Vec<_>>()
        };
        let appended = reopen(&|memory| memory.supersede("/c@1.json", &"rev_3".into()));
        assert_eq!(appended, ["/a@1.json", "/c@1.json"]);
        assert_eq!(reopen(&|memory| memory.retain(|name| name != "/a@1.json")), ["/c@1.json"]);
    }
}
