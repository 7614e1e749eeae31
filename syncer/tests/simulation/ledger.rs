//! A state folder in memory. A commit takes effect only when a step says so, and only what is
//! committed is sure to survive a power cut.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    io,
    rc::Rc,
};

use bytes::Bytes;
use relayfile_state::{
    Hash, RelPath,
    coverage::{CacheRecord, Terms},
    index::{Batch, Snapshot},
    journal::Note,
    kept::{Mark, Marks},
    meta::{Meta, Suspicion},
    row::{Content, Damage, Kind, Row},
};
use relayfile_syncer::{
    engine::{
        Ledger, Passage, Past,
        custody::{Kept, Store},
    },
    history::Recorder,
    local::Reading,
};

use crate::{
    disk::{Files, News},
    service::Service,
    setup::{Given, Safeguard, Setup},
    text::Text,
};

#[derive(Default)]
pub struct Stored {
    meta: Meta,
    rows: BTreeMap<RelPath, Box<Row>>,
    /// Each with the generation that it comes after.
    notes: Vec<(u64, Note)>,
    /// The paths of those that could not be written.
    unnoted: Vec<(u64, String)>,
    /// Each path's base, and the texts that were sent since.
    bases: BTreeMap<RelPath, Vec<Bytes>>,
    users_dirs: BTreeSet<RelPath>,
    pub marks: Marks,
    skipped: BTreeMap<String, String>,
    terms: Terms,
    cache: BTreeMap<RelPath, CacheRecord>,
    committing: Option<Batch>,
    /// The store's versions, with whether each is flushed, and those that it is to fetch.
    versions: BTreeMap<Hash, (Text, bool)>,
    doomed: Vec<RelPath>,
    power_cuts: u32,
    /// The rows that the last commit replaced, and the time on the disk when it was made.
    undo: Vec<(RelPath, Option<Box<Row>>)>,
    committed_at: i64,
}

impl Stored {
    pub fn base(&self, path: &RelPath, hash: Hash) -> Option<Vec<u8>> {
        self.bases
            .get(path)?
            .iter()
            .find(|bytes| Hash::of(bytes) == hash)
            .map(|bytes| bytes.to_vec())
    }

    pub fn versions(&self) -> impl Iterator<Item = &Text> {
        self.versions.values().map(|(text, _)| text)
    }

    pub fn fetch_doomed(&mut self, service: &Service) {
        let texts = self.doomed.drain(..).filter_map(|path| service.text(path.as_str()));
        self.versions.extend(texts.map(|text| (text.hash(), (text.clone(), true))));
    }

    pub fn is_committing(&self) -> bool {
        self.committing.is_some()
    }

    pub fn finish_commit(&mut self, files: &mut Files, setup: Setup) {
        let Some(Batch { meta, rows, skipped, terms, cache, .. }) = self.committing.take() else {
            return;
        };
        if let Some(terms) = terms {
            self.terms = terms;
        }
        for (path, record) in cache {
            self.cache.remove(&path);
            self.cache
                .extend(record.filter(|_| setup.keeps(Safeguard::Marks)).map(|it| (path, it)));
        }
        for (path, reason) in skipped {
            self.skipped.remove(&path);
            self.skipped.extend(reason.map(|reason| (path, reason)));
        }
        (self.undo, self.committed_at) = (Vec::new(), files.time());
        for (path, row) in rows {
            self.undo.push((path.clone(), self.rows.get(&path).cloned()));
            if setup.keeps(Safeguard::FlushFirst) && files.text(path.as_str()).is_some() {
                files.flush(path.as_str());
            }
            match row {
                Some(row) => self.rows.insert(path, row),
                None => self.rows.remove(&path),
            };
        }
        self.notes.retain(|(after, _)| *after >= meta.epoch.generation);
        self.unnoted.retain(|(after, _)| *after >= meta.epoch.generation);
        self.meta = meta;
    }

    /// What the commit under way finds when it reads back its files, if their data was lost.
    pub fn fail_flush(&mut self, files: &mut Files) -> Vec<(RelPath, Damage, Text)> {
        self.notes.retain(|(_, note)| !note.is_unflushed());
        let rows = self.committing.iter_mut().flat_map(|batch| &mut batch.rows);
        let damage = |(path, row): &mut (RelPath, Option<Box<Row>>)| {
            let row = row.as_mut()?;
            let expected = row.base?;
            let lost = files.lose_unflushed(path.as_str(), expected.hash)?;
            let damage =
                Damage { expected, found: Some(Content { hash: Hash::of([]), ..expected }) };
            row.take_damage(damage);
            Some((path.clone(), damage, lost))
        };
        rows.filter_map(damage).collect()
    }

    /// What a start does on finding that the directory has lost its identity.
    pub fn suspect_directory(&mut self) {
        self.notes.clear();
        self.meta = Meta { suspicion: Some(Suspicion::OldDirectory), ..Meta::default() };
    }

    /// The directory's identity is then ahead of the index, which a start notices. Returns the paths that
    /// the commit had.
    pub fn lose_commit(&mut self) -> Vec<String> {
        let (rows, synced_until) = (std::mem::take(&mut self.undo), self.committed_at);
        let paths = rows.iter().map(|(path, _)| path.to_string()).collect();
        for (path, row) in rows.into_iter().rev() {
            self.rows.remove(&path);
            self.rows.extend(row.map(|row| (path, row)));
        }
        let suspicion = self.meta.suspicion.max(Some(Suspicion::OldIndex { synced_until }));
        self.meta = Meta { suspicion, ..Meta::default() };
        paths
    }

    /// By path, the key of the last write that the journal knows of.
    pub fn noted_writes(&self) -> BTreeMap<String, String> {
        let mut keys = BTreeMap::new();
        for (_, note) in &self.notes {
            if let Note::Row { path, row, .. } = note {
                keys.extend(row.sending().map(|it| (path.to_string(), it.key.clone())));
            }
        }
        keys
    }

    /// Returns the paths of the steps that only the journal knew of.
    pub fn cut_power(&mut self, surviving_notes: usize) -> Vec<String> {
        let path = |(_, note): &(_, Note)| {
            if let Note::Row { path, .. } = note { Some(path.to_string()) } else { None }
        };
        let noted = self.notes.iter().filter_map(path).collect();
        self.versions.retain(|_, (_, is_flushed)| *is_flushed);
        self.notes.truncate(surviving_notes);
        self.notes.retain(|(_, note)| !note.is_unflushed());
        self.bases.clear();
        self.power_cuts += 1;
        noted
    }

    /// The paths of the steps that neither the journal nor a commit has recorded.
    pub fn take_unnoted(&mut self) -> Vec<String> {
        self.unnoted.drain(..).map(|(_, path)| path).collect()
    }

    /// The files that it may have evicted, for all that a start can tell.
    pub fn marked(&self) -> Vec<String> {
        let is_noted = |path: &RelPath| {
            self.notes
                .iter()
                .any(|(_, it)| matches!(it, Note::Row { path: noted, .. } if noted == path))
        };
        let marked = self.cache.iter().filter(|(path, it)| it.may_go && !is_noted(path));
        marked.map(|(path, _)| path.to_string()).collect()
    }

    pub fn reopen(&mut self) -> Past {
        self.committing = None;
        self.notes.iter_mut().for_each(|(after, _)| *after = self.meta.epoch.generation);
        let snapshot = Snapshot {
            meta: self.meta.clone(),
            rows: self.rows.clone().into_iter().collect(),
            skipped: self.skipped.clone(),
            terms: self.terms.clone(),
            cache: self.cache.clone(),
            ..Snapshot::default()
        };
        Past { snapshot, notes: self.notes.iter().map(|(_, note)| note.clone()).collect() }
    }
}

pub struct MemoryLedger {
    pub stored: Rc<RefCell<Stored>>,
    /// For the process's life, which its writes spend.
    pub files: Rc<RefCell<Files>>,
    pub setup: Setup,
    pub recorder: Option<Recorder>,
}

impl MemoryLedger {
    pub fn alone(files: Rc<RefCell<Files>>, setup: Setup) -> Self {
        Self { stored: Rc::default(), files, setup, recorder: None }
    }
}

/// A version is flushed by the time that it is asked about again.
impl Store for MemoryLedger {
    fn keep(&mut self, path: &RelPath, reading: &Reading, pinned: bool) -> io::Result<()> {
        let mut files = self.files.borrow_mut();
        if !files.faults.lives_on() || files.faults.full {
            return Err(io::ErrorKind::StorageFull.into());
        }
        let bytes = reading.body.held().expect("simulated files are small");
        let text = Text::new(bytes, reading.content.kind == Kind::Symlink);
        files.news.extend(pinned.then(|| News::Pinned(path.to_string(), text.clone())));
        self.stored.borrow_mut().versions.entry(text.hash()).or_insert((text, false));
        Ok(())
    }

    fn kept(&mut self, hash: Hash) -> Kept {
        match self
            .stored
            .borrow_mut()
            .versions
            .get_mut(&hash)
            .map(|it| std::mem::replace(&mut it.1, true))
        {
            Some(true) => Kept::Flushed,
            Some(false) => Kept::Pending,
            None => Kept::Missing,
        }
    }

    fn wait(&mut self) {
        self.stored.borrow_mut().versions.values_mut().for_each(|it| it.1 = true);
    }

    fn keep_remote(
        &mut self,
        path: &RelPath,
        remote_path: String,
        old: Content,
        size: u64,
        is_delete: bool,
    ) -> bool {
        if let Some(recorder) = &mut self.recorder {
            recorder.sending(path, remote_path, old, size, is_delete, |hash| {
                self.stored.borrow().base(path, hash)
            });
        }
        self.stored.borrow_mut().doomed.push(path.clone());
        true
    }
}

impl Ledger for MemoryLedger {
    fn note(&mut self, note: &Note) {
        let (mut stored, faults) = (self.stored.borrow_mut(), &mut self.files.borrow_mut().faults);
        let is_lost = faults.lost_notes > 0;
        faults.lost_notes -= u32::from(is_lost);
        let newest = stored.committing.as_ref().map_or(&stored.meta, |batch| &batch.meta);
        let after = newest.epoch.generation;
        if faults.lives_on() && !is_lost && self.setup.keeps(Safeguard::Journal) {
            stored.notes.push((after, note.clone()));
        } else if is_lost && let Note::Row { path, .. } = note {
            stored.unnoted.push((after, path.to_string()));
        }
    }

    fn commit(&mut self, batch: Batch) {
        self.recorder.iter_mut().for_each(|it| it.set_bootstrapped(batch.meta.bootstrapped));
        let earlier = self.stored.borrow_mut().committing.replace(batch);
        assert!(earlier.is_none(), "one commit is under way at a time");
    }

    fn boot(&self) -> Option<u32> {
        Some(self.stored.borrow().power_cuts)
    }

    /// A simulated mount ends with its engine.
    fn was_removed(&self, _: &RelPath) -> bool {
        false
    }

    fn save_base(&mut self, path: &RelPath, bytes: Option<Bytes>) {
        if self.files.borrow_mut().faults.lives_on() {
            self.stored.borrow_mut().bases.insert(path.clone(), vec![bytes.unwrap_or_default()]);
        }
    }

    fn save_sent(&mut self, path: &RelPath, text: Bytes) {
        if self.files.borrow_mut().faults.lives_on() {
            self.stored.borrow_mut().bases.entry(path.clone()).or_default().push(text);
        }
    }

    fn load_base(&mut self, path: &RelPath, hash: Hash) -> Option<Vec<u8>> {
        self.stored.borrow().base(path, hash)
    }

    fn recall(&mut self, _: &RelPath, hash: Hash) -> Option<Bytes> {
        let stored = self.has_cache().then(|| self.stored.borrow())?;
        let mut texts = stored.versions().map(Text::bytes).chain(stored.bases.values().flatten());
        texts.find(|bytes| Hash::of(bytes) == hash).cloned()
    }

    fn has_cache(&self) -> bool {
        self.setup.is(Given::Recalls)
    }

    fn witness(&mut self, path: &RelPath, passage: Passage) {
        if let Some(recorder) = &mut self.recorder {
            recorder.witness(path, passage, |hash| self.stored.borrow().base(path, hash));
        }
    }

    fn last_shown(&mut self) -> BTreeMap<RelPath, Option<Content>> {
        self.recorder.as_ref().map(Recorder::last_shown).unwrap_or_default()
    }

    fn was_uprooted(&mut self) -> bool {
        false
    }

    fn note_directory(&mut self, dir: &RelPath, is_users: bool) {
        if !self.files.borrow().faults.has_died() {
            let dirs = &mut self.stored.borrow_mut().users_dirs;
            dirs.remove(dir);
            dirs.extend(is_users.then(|| dir.clone()));
        }
    }

    fn note_marks(&mut self, marks: &[(RelPath, Option<Mark>)]) {
        let stored = &mut self.stored.borrow_mut().marks;
        for (path, mark) in marks {
            match mark {
                Some(mark) => stored.insert(path.clone(), *mark),
                None => stored.remove(path),
            };
        }
    }

    fn flush_marks(&mut self) -> std::io::Result<()> {
        Ok(())
    }

    fn users_directories(&mut self) -> Vec<RelPath> {
        self.stored.borrow().users_dirs.iter().cloned().collect()
    }
}
