//! A model of the service, with pages small enough that every listing and poll takes several.

use std::collections::{BTreeMap, BTreeSet};

use relayfile_state::{
    Hash,
    row::{Revision, Version},
};
use relayfile_syncer::remote::{
    Body, Call, Change, Entry, Event, Failure, FailureKind, Features, Fetched, Page, Reply, Stored,
    Upload,
};

use crate::world::Safeguards;

const PAGE: usize = 4;
const DEPTH_CAP: u32 = 2;

#[derive(Debug, Clone, Copy)]
pub struct Profile {
    pub export: bool,
    pub bulk_read: bool,
    pub feed: bool,
    pub lists_hashes: bool,
}

pub struct Service {
    profile: Profile,
    safeguards: Safeguards,
    pub files: BTreeMap<String, (Revision, String)>,
    /// Every change ever made, as path and text. The `n`th is `evt_n` and `rev_n`, from 1.
    pub history: Vec<(String, Option<String>)>,
    /// How many of the oldest events the feed has dropped.
    pub expired: usize,
    /// Whether it has ever been empty. A mount that lists it then may take it to have been reset.
    pub was_empty: bool,
    identities: BTreeMap<String, Stored>,
}

fn refusal(kind: FailureKind, status: u16) -> Failure {
    Failure { status: Some(status), ..Failure::new(kind, format!("{kind:?}")) }
}

pub fn number(id: &str) -> usize {
    id[4..].parse().unwrap()
}

impl Service {
    pub fn new(profile: Profile, safeguards: Safeguards) -> Self {
        Self {
            profile,
            safeguards,
            files: BTreeMap::new(),
            history: Vec::new(),
            expired: 0,
            was_empty: false,
            identities: BTreeMap::new(),
        }
    }

    pub fn text(&self, path: &str) -> Option<&str> {
        self.files.get(path).map(|(_, text)| text.as_str())
    }

    pub fn change(&mut self, path: &str, text: Option<String>) -> Stored {
        self.history.push((path.into(), text.clone()));
        let revision = Revision::from(format!("rev_{}", self.history.len()));
        match text {
            Some(text) => self.files.insert(path.into(), (revision.clone(), text)),
            None => self.files.remove(path),
        };
        self.was_empty |= self.files.is_empty();
        Stored { revision: Some(revision), ..Stored::default() }
    }

    pub fn event(&self, number: usize, inline: bool) -> Event {
        let (path, text) = &self.history[number - 1];
        let (path, revision) = (format!("/{path}"), Revision::from(format!("rev_{number}")));
        let change = match text {
            Some(text) => {
                let version = self.version(&revision, text, inline);
                Change::Written { path, version, bytes: inline.then(|| text.clone().into()) }
            }
            None => Change::Deleted { path, revision },
        };
        Event { id: format!("evt_{number}"), timestamp: number.to_string(), change }
    }

    /// Returns the reply, and the files that an export streams before it.
    pub fn answer(&mut self, call: &Call) -> (Result<Reply, Failure>, Vec<Fetched>) {
        let unsupported = || Err(refusal(FailureKind::Unsupported, 404));
        let reply = match call {
            Call::Health => Ok(Reply::Features(Features::default())),
            Call::Events { .. } | Call::EventBefore { .. } if !self.profile.feed => {
                Err(refusal(FailureKind::Forbidden, 403))
            }
            Call::Events { after } => self.events(after.as_deref().map(number)),
            Call::EventBefore { before } => {
                let number = before.as_deref().map_or(self.history.len(), |id| number(id) - 1);
                Ok(Reply::Event((number > self.expired).then(|| self.event(number, false))))
            }
            Call::Tree { path, depth, cursor } => self.tree(path, *depth, cursor.as_deref()),
            Call::Export { path } if self.profile.export => {
                return (
                    Ok(Reply::Exported),
                    self.below(path).flat_map(|path| self.read(&path)).collect(),
                );
            }
            Call::Read { path } => self.read(path).map(|file| Reply::Files(vec![Ok(file)])),
            Call::BulkRead { paths } if self.profile.bulk_read => {
                Ok(Reply::Files(paths.iter().map(|path| self.read(path)).collect()))
            }
            Call::Export { .. } | Call::BulkRead { .. } => unsupported(),
            Call::Write(uploads) => {
                Ok(Reply::Written(uploads.iter().map(|upload| self.upload(upload)).collect()))
            }
            Call::Delete { path, revision } => {
                Ok(Reply::Written(vec![self.write(&path[1..], Some(revision), None)]))
            }
        };
        (reply, Vec::new())
    }

    fn version(&self, revision: &Revision, text: &str, with_content: bool) -> Version {
        let hash = (with_content || self.profile.lists_hashes).then(|| Hash::of(text));
        Version {
            revision: revision.clone(),
            hash,
            size: text.len() as u64,
            symlink: false,
            mode: None,
        }
    }

    fn below(&self, dir: &str) -> impl Iterator<Item = String> {
        let prefix = format!("{}/", dir.trim_end_matches('/'));
        self.files
            .keys()
            .map(|path| format!("/{path}"))
            .filter(move |path| path.starts_with(&prefix))
    }

    fn events(&self, after: Option<usize>) -> Result<Reply, Failure> {
        if after.is_some_and(|after| after <= self.expired) {
            return Err(refusal(FailureKind::CursorExpired, 410));
        }
        let mut numbers = after.unwrap_or(self.expired) + 1..=self.history.len();
        let events = numbers.by_ref().take(PAGE).map(|number| self.event(number, false)).collect();
        Ok(Reply::Events { events, more: numbers.next().is_some() })
    }

    fn tree(&self, dir: &str, depth: u32, cursor: Option<&str>) -> Result<Reply, Failure> {
        let start = dir.trim_end_matches('/').len() + 1;
        let mut paths = BTreeSet::new();
        for file in self.below(dir) {
            let ends =
                file[start..].match_indices('/').map(|(at, _)| start + at).chain([file.len()]);
            paths
                .extend(ends.take(depth.min(DEPTH_CAP) as usize).map(|end| file[..end].to_owned()));
        }
        if cursor.is_some_and(|cursor| !paths.contains(cursor)) {
            return Err(refusal(FailureKind::Rejected, 400));
        }
        let entry = |path: String| {
            let version = self
                .files
                .get(&path[1..])
                .map(|(revision, text)| self.version(revision, text, false));
            Entry { path, version }
        };
        let mut rest = paths.into_iter().filter(|path| Some(path.as_str()) > cursor);
        let entries: Vec<_> = rest.by_ref().take(PAGE).map(entry).collect();
        let next_cursor = rest.next().map(|_| entries[PAGE - 1].path.clone());
        Ok(Reply::Page(Page {
            entries,
            next_cursor,
            total_files: Some(self.below(dir).count() as u64),
        }))
    }

    fn read(&self, path: &str) -> Result<Fetched, Failure> {
        let (revision, text) =
            self.files.get(&path[1..]).ok_or_else(|| refusal(FailureKind::NotFound, 404))?;
        Ok(Fetched {
            path: path.into(),
            version: self.version(revision, text, true),
            bytes: text.clone().into(),
            checked: true,
        })
    }

    fn upload(&mut self, upload: &Upload) -> Result<Stored, Failure> {
        if let Some(first) =
            self.identities.get(&upload.identity.key).filter(|_| self.safeguards.identities)
        {
            return Ok(Stored { remembered: true, ..first.clone() });
        }
        let Body::Bytes(bytes) = &upload.body else { unreachable!("simulated files are small") };
        let stored = self.write(
            &upload.path[1..],
            upload.revision.as_ref(),
            Some(String::from_utf8_lossy(bytes).into()),
        )?;
        self.identities.insert(upload.identity.key.clone(), stored.clone());
        Ok(stored)
    }

    fn write(
        &mut self,
        path: &str,
        expected: Option<&Revision>,
        text: Option<String>,
    ) -> Result<Stored, Failure> {
        match self.files.get(path).map(|(revision, _)| revision) {
            None if text.is_none() => Err(refusal(FailureKind::NotFound, 404)),
            current if current != expected && self.safeguards.preconditions => {
                Err(refusal(FailureKind::Conflict, 409))
            }
            _ => Ok(self.change(path, text)),
        }
    }
}
