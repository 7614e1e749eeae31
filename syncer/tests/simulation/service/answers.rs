//! How the service answers calls, with pages small enough that most listings and polls take several.

use std::collections::BTreeSet;

use relayfile_state::row::{Revision, Version};
use relayfile_syncer::remote::{
    Call, Change, Entry, Event, Failure, FailureKind, Features, Fetched, Grants, Page, Reply,
    Stored, Upload,
};

use super::{Author, Service};
use crate::{
    paths::{ancestors, is_within},
    setup::{Given, Safeguard},
    text::Text,
    verdict::Branch,
};

const PAGE: usize = 4;
const DEPTH_CAP: u32 = 2;

type Answer<T> = Result<T, Failure>;

fn refuse<T>(kind: FailureKind, status: u16) -> Answer<T> {
    Err(Failure { status: Some(status), ..Failure::new(kind, format!("{kind:?}")) })
}

fn number(id: &str) -> usize {
    id["evt_".len()..].parse().expect("a cursor is an id that the service gave")
}

impl Service {
    /// With no hashes, nothing but its revision tells one version of a file from another.
    /// So such a service does not use one twice.
    fn revision(&self, number: usize) -> Revision {
        let is_unique = self.setup.is(Given::Hashless);
        format!("rev_{}", if is_unique { self.history[number - 1] + 1 } else { number }).into()
    }

    fn stored(&self, number: usize) -> Stored {
        Stored { revision: Some(self.revision(number)), ..Stored::default() }
    }

    /// Returns the reply, and the files that an export streams before it.
    pub fn answer(
        &mut self,
        call: &Call,
        at: usize,
        grants: &Grants,
    ) -> (Answer<Reply>, Vec<Fetched>) {
        let setup = self.setup;
        let reply = match call {
            Call::Health => {
                let symlinks = setup.is(Given::Symlinks);
                Ok(Reply::Features(Features { symlinks, ..Features::default() }))
            }
            Call::Events { .. } | Call::EventBefore { .. } if setup.is(Given::Scoped) => {
                refuse(FailureKind::Forbidden, 403)
            }
            Call::Events { after } => self.events(after.as_deref().map_or(0, number)),
            Call::EventBefore { before } => {
                let next = before.as_deref().map(number);
                let number = next.map_or(self.history.len(), |next| next - 1);
                let is_known = number > self.expired && next <= Some(self.history.len());
                Ok(Reply::Event(is_known.then(|| self.event(number, false))))
            }
            Call::Tree { path, depth, cursor } => {
                self.tree(setup.local(path), *depth, cursor.as_deref().map(|it| setup.local(it)))
            }
            Call::Export { path } if !setup.is(Given::NoExport) => {
                return (Ok(Reply::Exported), self.export(setup.local(path)));
            }
            Call::Read { path } => Ok(Reply::Files(vec![self.read(setup.local(path))])),
            Call::BulkRead { paths } if !setup.is(Given::NoBulkRead) => {
                Ok(Reply::Files(paths.iter().map(|path| self.read(setup.local(path))).collect()))
            }
            Call::Export { .. } | Call::BulkRead { .. } => refuse(FailureKind::Unsupported, 404),
            Call::Write(uploads) => Ok(Reply::Written(self.upload_all(uploads, at, grants))),
            Call::Delete { path, revision } => {
                let allowed = self.check_write(path, grants);
                let deleted = allowed.and_then(|()| self.write(path, Some(revision), None, at));
                Ok(Reply::Written(vec![deleted.map(|number| self.stored(number))]))
            }
        };
        (reply, Vec::new())
    }

    /// How many events a socket that opens with `cursor` skips. An unknown one replays nothing.
    pub fn socket_start(&self, cursor: Option<&str>) -> usize {
        let known = cursor.map(number).filter(|number| self.knows_event(*number));
        known.unwrap_or(self.history.len())
    }

    pub fn socket_event(&self, sent: usize) -> Option<Event> {
        (sent < self.history.len()).then(|| self.event(sent + 1, !self.setup.is(Given::BareEvents)))
    }

    pub fn has_dropped(&self, event: &str) -> bool {
        number(event) <= self.expired
    }

    fn knows_event(&self, number: usize) -> bool {
        (self.expired + 1..=self.history.len()).contains(&number)
    }

    fn event(&self, number: usize, inline: bool) -> Event {
        let mark = self.history[number - 1];
        let path = self.setup.remote(&self.log[mark].path);
        let change = match &self.log[mark].new {
            Some(text) => Change::Written {
                path,
                version: self.version(number, text, inline),
                bytes: inline.then(|| text.bytes().clone()),
                is_new: self.log[mark].old.is_none(),
            },
            None => Change::Deleted { path, revision: self.revision(number) },
        };
        let time = if self.setup.keeps(Safeguard::Timestamps) { mark } else { 0 };
        Event { id: format!("evt_{number}"), timestamp: time.to_string(), change }
    }

    fn version(&self, number: usize, text: &Text, with_content: bool) -> Version {
        Version {
            revision: self.revision(number),
            hash: (with_content || !self.setup.is(Given::Hashless)).then(|| text.hash()),
            size: text.bytes().len() as u64,
            symlink: text.is_link(),
            mode: None,
        }
    }

    /// A cursor from beyond the history is no error: the feed starts again.
    fn events(&mut self, after: usize) -> Answer<Reply> {
        if (1..=self.expired).contains(&after) {
            self.reached.push(Branch::CursorExpired);
            return refuse(FailureKind::CursorExpired, 410);
        }
        let after = if self.knows_event(after) { after } else { self.expired };
        let mut numbers = after + 1..=self.history.len();
        let events = numbers.by_ref().take(PAGE).map(|number| self.event(number, false)).collect();
        let more = numbers.next().is_some() && self.setup.keeps(Safeguard::Paging);
        Ok(Reply::Events { events, more })
    }

    fn below<'a>(&'a self, dir: &'a str) -> impl Iterator<Item = &'a str> {
        self.files
            .keys()
            .map(String::as_str)
            .filter(move |path| *path != dir && is_within(path, dir))
    }

    fn tree(&mut self, dir: &str, depth: u32, cursor: Option<&str>) -> Answer<Reply> {
        if dir.is_empty() && cursor.is_none() && std::mem::take(&mut self.blank.0) {
            self.reached.push(Branch::BlankListing);
            return Ok(Reply::Page(Page { total_files: Some(0), ..Page::default() }));
        }
        // A name may be a file and a directory at once, and is then listed as both.
        let mut names = BTreeSet::new();
        for file in self.below(dir) {
            let dirs = ancestors(file).filter(|it| it.len() > dir.len()).map(|it| (it, false));
            names.extend(dirs.chain([(file, true)]).take(depth.min(DEPTH_CAP) as usize));
        }
        if cursor.is_some_and(|cursor| !names.iter().any(|(name, _)| *name == cursor)) {
            return refuse(FailureKind::Rejected, 400);
        }
        let rest: Vec<_> = names.into_iter().filter(|(name, _)| Some(*name) > cursor).collect();
        let last = rest.get(PAGE - 1).map(|(name, _)| *name);
        let entry = |&(name, is_file): &(&str, bool)| {
            let file = self.files.get(name).filter(|_| is_file);
            let version = file.map(|(number, text)| self.version(*number, text, false));
            Entry { path: self.setup.remote(name), version }
        };
        let page = rest.iter().take_while(|(name, _)| last.is_none_or(|last| *name <= last));
        let entries: Vec<_> = page.map(entry).collect();
        let next_cursor =
            last.filter(|_| entries.len() < rest.len()).map(|it| self.setup.remote(it));
        let total_files = Some(self.below(dir).count() as u64);
        Ok(Reply::Page(Page { entries, next_cursor, total_files }))
    }

    fn export(&mut self, dir: &str) -> Vec<Fetched> {
        if dir.is_empty() && std::mem::take(&mut self.blank.1) {
            return Vec::new();
        }
        self.below(dir).flat_map(|path| self.read(path)).collect()
    }

    pub(super) fn read(&self, path: &str) -> Answer<Fetched> {
        let Some((number, text)) = self.files.get(path) else {
            return refuse(FailureKind::NotFound, 404);
        };
        if self.refusals.reads.iter().any(|denied| is_within(path, denied)) {
            return refuse(FailureKind::Forbidden, 403);
        }
        let (path, version) = (self.setup.remote(path), self.version(*number, text, true));
        Ok(Fetched { path, version, bytes: text.bytes().clone(), checked: true })
    }

    /// The answer does not say which files of a batch were repeats.
    fn upload_all(
        &mut self,
        uploads: &[Upload],
        at: usize,
        grants: &Grants,
    ) -> Vec<Answer<Stored>> {
        let remembered = uploads.iter().any(|it| self.identities.contains_key(&it.identity.key));
        self.reached.extend(remembered.then_some(Branch::RepeatedKey));
        let store = |upload| {
            let number = self.upload(upload, at, grants)?;
            Ok(Stored { remembered, ..self.stored(number) })
        };
        uploads.iter().map(store).collect()
    }

    /// A known key is answered as it was the first time, whatever the path and content now.
    fn upload(&mut self, upload: &Upload, at: usize, grants: &Grants) -> Answer<usize> {
        self.check_write(&upload.path, grants)?;
        if let Some(first) = self.identities.get(&upload.identity.key) {
            return Ok(*first);
        }
        let text =
            Text::new(upload.body.held().expect("simulated files are small"), upload.symlink);
        if self.refusals.most_lines.is_some_and(|most| text.lines().len() > most) {
            self.reached.push(Branch::TooLarge);
            return refuse(FailureKind::TooLarge, 413);
        }
        let number = self.write(&upload.path, upload.revision.as_deref(), Some(text), at)?;
        if self.setup.keeps(Safeguard::Identities) {
            self.identities.insert(upload.identity.key.clone(), number);
        }
        Ok(number)
    }

    fn check_write(&mut self, remote: &str, grants: &Grants) -> Answer<()> {
        let is_denied = |denied: &String| is_within(self.setup.local(remote), denied);
        if self.refusals.writes.iter().any(is_denied) || !grants.may_write(remote) {
            self.reached.push(Branch::Denied);
            return refuse(FailureKind::Forbidden, 403);
        }
        Ok(())
    }

    fn write(
        &mut self,
        remote: &str,
        expected: Option<&Revision>,
        text: Option<Text>,
        at: usize,
    ) -> Answer<usize> {
        let path = self.setup.local(remote);
        let safeguard = match text {
            Some(_) => Safeguard::WritePreconditions,
            None => Safeguard::DeletePreconditions,
        };
        match self.files.get(path).map(|(number, _)| self.revision(*number)) {
            None if text.is_none() => refuse(FailureKind::NotFound, 404),
            current if current.as_ref() != expected && self.setup.keeps(safeguard) => {
                refuse(FailureKind::Conflict, 409)
            }
            _ => Ok(self.change(path, text, Author::Mount(at))),
        }
    }
}
