//! The forks that hold a branch: overlays that are found by name, expire, and are never committed.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};
use relayfile_state::row::Version;
use relayfile_syncer::remote::{Failure, FailureKind, Fetched, Stored, Upload};
use serde_json::Value;

use super::Service;
use crate::{
    paths::is_within,
    setup::Safeguard,
    text::{LineId, Text, only_in},
};

#[derive(Clone, Default)]
pub struct Forks {
    /// By id.
    open: BTreeMap<String, Fork>,
    /// Numbers both ids and revisions.
    count: usize,
    /// The branch's record, in the newest registry that has one.
    record: Value,
    /// Lines that came once a renewal had begun, so that its copy may lack them.
    pub late: BTreeSet<LineId>,
}

#[derive(Clone)]
struct Fork {
    name: Option<String>,
    expires_at: Timestamp,
    /// By remote path, each version that it has had.
    files: BTreeMap<String, Vec<(Version, Text)>>,
}

fn gone() -> Failure {
    Failure::new(FailureKind::NotFound, "no such fork")
}

impl Forks {
    pub fn open(
        &mut self,
        name: Option<String>,
        seconds: u32,
        now: Timestamp,
    ) -> (String, Timestamp) {
        if let Some((id, fork)) = self.open.iter().find(|it| name.is_some() && it.1.name == name) {
            return (id.clone(), fork.expires_at);
        }
        self.count += 1;
        let (id, expires_at) =
            (format!("f{}", self.count), now + SignedDuration::from_secs(seconds.into()));
        self.open.insert(id.clone(), Fork { name, expires_at, files: BTreeMap::new() });
        (id, expires_at)
    }

    pub fn discard(&mut self, id: &str) -> Result<(), Failure> {
        self.open.remove(id).map(drop).ok_or_else(gone)
    }

    pub fn expire(&mut self, now: Timestamp) {
        self.open.retain(|_, fork| fork.expires_at > now);
        self.find_record();
    }

    pub fn clear(&mut self) {
        self.expire(Timestamp::MAX);
    }

    /// The id of the fork that holds the branch, though it may be gone.
    pub fn branch(&self) -> Option<&str> {
        self.record["fork"]["id"].as_str().filter(|_| self.record["isDiscarded"] == false)
    }

    /// Whether it is named, and gone.
    pub fn is_lost(&self) -> bool {
        self.branch().is_some_and(|id| !self.open.contains_key(id))
    }

    /// The branch that no record names any more cannot be found, and so is as good as lost.
    fn find_record(&mut self) {
        let record = |fork: &Fork| {
            let fortnight: i64 = fork.name.as_ref()?.rsplit('-').next()?.parse().ok()?;
            Some((fortnight, fork.files.values().next()?.last()?.1.clone()))
        };
        let newest = self.open.values().filter_map(record).max_by_key(|it| it.0);
        self.record =
            newest.map_or(Value::Null, |it| serde_json::from_slice(it.1.bytes()).unwrap());
    }
}

impl Service {
    /// The branch's envelopes, whose lines are those of their files.
    pub fn shelved(&self) -> impl Iterator<Item = (&str, &Text)> {
        self.marked().map(|(path, envelope, _)| (path, envelope))
    }

    /// What every sandbox must find: the workspace under the branch, but for envelopes whose markers lag.
    pub fn shown(&self) -> impl Iterator<Item = (&str, &Text)> {
        let is_announced = |(_, envelope, marker): &(_, &Text, &Text)| {
            marker.bytes().starts_with(envelope.hash().to_string().as_bytes())
        };
        let is_changed = |path| {
            self.marked()
                .any(|it| it.0 == path && !(is_announced(&it) && it.2.bytes().ends_with(b"void")))
        };
        let files: Vec<_> = self.files().filter(|(path, _)| !is_changed(*path)).collect();
        self.marked().filter(is_announced).map(|it| (it.0, it.1)).chain(files)
    }

    /// Each envelope that has a marker, without which nobody finds it.
    fn marked(&self) -> impl Iterator<Item = (&str, &Text, &Text)> {
        let fork = self.forks.branch().and_then(|id| self.forks.open.get(id));
        fork.into_iter().flat_map(|Fork { files, .. }| {
            files.iter().filter_map(|(path, all)| {
                let path = self.setup.local(path);
                let marker = files.get(&self.setup.remote(&format!(".relay/branch/{path}")))?;
                Some((path, &all.last()?.1, &marker.last()?.1))
            })
        })
    }

    pub fn list_fork(&self, id: &str, top: &str) -> Result<Vec<(String, Version)>, Failure> {
        let Some(fork) = self.forks.open.get(id) else {
            return if self.setup.keeps(Safeguard::LostForks) {
                Err(gone())
            } else {
                Ok(Vec::new())
            };
        };
        let below = fork.files.iter().filter(|(path, _)| is_within(path, top));
        Ok(below.map(|(path, all)| (path.clone(), all[all.len() - 1].0.clone())).collect())
    }

    pub fn read_fork(&self, id: &str, path: &str, may_lag: bool) -> Result<Fetched, Failure> {
        let fork = self.forks.open.get(id).ok_or_else(gone)?;
        let Some(all) = fork.files.get(path) else { return self.read(self.setup.local(path)) };
        let lags = may_lag
            && fork.name.is_some()
            && !self.setup.keeps(Safeguard::Fence)
            && self.is_fenced();
        let (version, text) = all[all.len().saturating_sub(1 + usize::from(lags))].clone();
        Ok(Fetched { path: path.into(), version, bytes: text.bytes().clone(), checked: true })
    }

    pub fn write_fork(&mut self, id: &str, upload: &Upload) -> Result<Stored, Failure> {
        let is_late = self.is_fenced() && self.forks.branch() == Some(id);
        let current =
            self.read_fork(id, &upload.path, false).ok().map(|file| file.version.revision);
        let Forks { open, count, late, .. } = &mut self.forks;
        let fork = open.get_mut(id).ok_or_else(gone)?;
        if current.as_ref() != upload.revision.as_deref()
            && self.setup.keeps(Safeguard::ForkPreconditions)
        {
            return Err(Failure::new(FailureKind::Conflict, "it has another revision"));
        }
        *count += 1;
        let text = Text::new(upload.body.held().expect("an envelope is held"), false);
        let (revision, hash, size) =
            (format!("fork:{id}:{count}").into(), Some(text.hash()), upload.body.size());
        let version = Version { revision, hash, size, symlink: false, mode: None };
        let stored = Stored { revision: Some(version.revision.clone()), ..Stored::default() };
        let all = fork.files.entry(upload.path.clone()).or_default();
        late.extend(only_in(Some(&text), all.last().map(|it| &it.1)).filter(|_| is_late));
        all.push((version, text));
        if fork.name.is_some() {
            self.forks.find_record();
        }
        Ok(stored)
    }

    pub fn is_fenced(&self) -> bool {
        self.forks.record["successor"].is_object()
    }
}
