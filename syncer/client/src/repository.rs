//! A cloned repository, shown to the engine as if the service held it under its real names.
//!
//! The service keeps each file as `contents/<escaped path>@<sha>.json`, often under several shas at
//! once. A [`Repository`] answers the engine's calls from the one copy of each file that is live.
//!
//! | Module | Owns |
//! |---|---|
//! | `names` | The service's spelling |
//! | `manifest`, `count` | The record that names the head, and whether all the files that it promises are there |
//! | `catalog`, `memory` | Which copy is live, and what of that must outlast the process |
//! | `tree`, `seed`, `files`, `events` | Listings, exports, reads and writes, and events |

mod catalog;
mod count;
mod events;
mod files;
mod manifest;
mod memory;
mod names;
mod seed;
mod tree;

use std::{path::PathBuf, time::Duration};

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use relayfile_engine::config::Config;
use relayfile_state::report::{LIST_CAP, PathNote, Report};
use tokio::time::timeout;

use self::{catalog::Catalog, manifest::Manifest, memory::Memory};
pub use self::{
    events::Listener,
    names::{Contents, ends_in_commit, split_suffix},
};
use crate::{
    Call, Client, Failure, FailureKind, Reply, Sink, off_runtime, survey,
    survey::{Listing, Survey},
};

/// An explanation is worth having even when the service is down.
const LOOK_UP_LIMIT: Duration = Duration::from_secs(2);

pub struct Repository {
    config: Config,
    client: Client,
    contents: Contents,
    folder: PathBuf,
    known: Mutex<Known>,
    /// Held across a listing, so that calls which need one share it.
    listing: tokio::sync::Mutex<()>,
    /// Held across a save, so that records reach the file in order. True while saves fail.
    saving: tokio::sync::Mutex<bool>,
}

struct Known {
    catalog: Catalog,
    /// Whether the catalog has been filled in this process.
    listed: bool,
    /// The manifest as last read. The catalog is out of date while it has another.
    latest: Option<Manifest>,
    /// The manifest behind the engine's last whole listing, once it has had one.
    shown: Option<Option<Manifest>>,
    /// Whether another binary had found the clone whole, so that what it lacks now was deleted since.
    found_whole: bool,
    /// Whether the mirror has ever had the clone, so that an empty one is no unfinished import.
    was_ready: bool,
}

impl Repository {
    /// Nothing, unless the mirror's root is a repository's contents.
    pub fn of(config: &Config, client: &Client) -> Option<Self> {
        let contents = Contents::at(&config.root)?;
        let catalog = Catalog::new(contents.clone(), Memory::default());
        let known = Known {
            catalog,
            listed: false,
            latest: None,
            shown: None,
            found_whole: false,
            was_ready: false,
        };
        Some(Self {
            config: config.clone(),
            client: client.clone(),
            contents,
            folder: config.state_folder(),
            known: Mutex::new(known),
            listing: Default::default(),
            saving: Default::default(),
        })
    }

    /// Like [`Client::perform`], with real names in the call and in its reply.
    pub async fn perform(
        &self,
        call: Call,
        urgent: bool,
        sink: &impl Sink,
    ) -> Result<Reply, Failure> {
        let reply = match call {
            Call::Health | Call::EventBefore { .. } => {
                self.client.perform(call, urgent, sink).await
            }
            Call::Events { .. } => self.poll(call, urgent, sink).await,
            Call::Tree { path, depth, .. } => self.page(&path, depth, sink).await.map(Reply::Page),
            Call::Export { path } => self.seed(&path, sink).await.map(|()| Reply::Exported),
            Call::Read { path } => self.read(&[path], urgent, sink).await.map(Reply::Files),
            Call::BulkRead { paths } => self.read(&paths, urgent, sink).await.map(Reply::Files),
            Call::Write(uploads) => self.write(uploads, urgent, sink).await.map(Reply::Written),
            Call::Delete { path, revision } => {
                self.delete(&path, revision, sink).await.map(|it| Reply::Written(vec![it]))
            }
        };
        self.save().await;
        reply
    }

    /// Lists the service, and stores nothing.
    pub async fn survey(&self) -> Result<Survey, Failure> {
        let files = survey::patiently(|| self.list(&())).await?;
        self.check_count(&()).await?;
        let catalog = self.catalog();
        let live = catalog.below("").map(|(real, copy)| (copy.stored.clone(), real.clone()));
        Ok(Survey { files, live: Some(live.collect()), left_out: catalog.left_out().clone() })
    }

    pub fn allow_empty(&self) {
        self.known.lock().was_ready = true;
    }

    /// The mirror was ready before this process took it on.
    pub fn trust_count(&self) {
        self.known.lock().found_whole = true;
    }

    /// The service's name for a real path, for somebody who is waiting. It lists the service if need be.
    pub async fn look_up(&self, real: &str) -> String {
        if !self.is_listed()
            && !matches!(timeout(LOOK_UP_LIMIT, self.catch_up(&())).await, Ok(Ok(())))
        {
            tracing::debug!("the stored name of {real:?} is not known without a listing");
        }
        self.stored_name(real)
    }

    /// The path itself, for a directory and until the service has been listed.
    fn stored_name(&self, real: &str) -> String {
        let known = self.known.lock();
        let is_dir = || known.catalog.below(&format!("{real}/")).next().is_some();
        if known.listed && !is_dir() { known.catalog.name(real) } else { real.into() }
    }

    /// Gives `files` the service's names, and adds the names that the engine was never shown.
    pub fn amend(&self, report: &mut Report) {
        if let Some(files) = &mut report.files {
            let by_real_name = std::mem::take(files).into_iter();
            files.extend(by_real_name.map(|(real, state)| (self.stored_name(&real), state)));
        }
        let catalog = self.catalog();
        let room = LIST_CAP.saturating_sub(report.skipped_paths.len());
        let notes = catalog.left_out().iter().take(room);
        report.skipped_paths.extend(notes.map(|(path, reason)| PathNote::new(path, reason)));
        report.skipped_paths_total += catalog.left_out().len() as u64;
    }

    fn catalog(&self) -> MappedMutexGuard<'_, Catalog> {
        MutexGuard::map(self.known.lock(), |known| &mut known.catalog)
    }

    fn is_listed(&self) -> bool {
        self.known.lock().listed
    }

    fn is_current(&self) -> bool {
        let known = self.known.lock();
        known.listed && known.latest.as_ref() == known.catalog.manifest()
    }

    /// Lists the service, unless the catalog is of the manifest that was last read.
    async fn catch_up(&self, sink: &impl Sink) -> Result<(), Failure> {
        if !self.is_current() {
            let _turn = self.listing.lock().await;
            if !self.is_current() {
                self.list(sink).await?;
            }
        }
        Ok(())
    }

    /// The same, but a token that may only write goes on with what its own writes have shown.
    async fn catch_up_if_allowed(&self, sink: &impl Sink) -> Result<(), Failure> {
        match self.catch_up(sink).await {
            Err(failure) if failure.kind == FailureKind::Forbidden => {
                let known = &mut *self.known.lock();
                if !known.listed {
                    known.catalog.assume(known.latest.clone());
                }
                Ok(())
            }
            outcome => outcome,
        }
    }

    /// The manifest comes first: an import writes it last, so the listing has all of its head's files.
    async fn list(&self, sink: &impl Sink) -> Result<Listing, Failure> {
        if !self.is_listed() {
            self.recall().await;
        }
        let began = self.catalog().now();
        let manifest = self.read_manifest().await?;
        let listing = survey::list(&self.config, &self.client, sink).await?;
        let known = &mut *self.known.lock();
        let named = known.catalog.left_out().clone();
        known.catalog.relist(manifest, &listing, began);
        known.listed = true;
        let left_out = known.catalog.left_out().iter();
        for (stored, reason) in left_out.filter(|(it, _)| !named.contains_key(*it)).take(LIST_CAP) {
            tracing::warn!("{stored:?} is left out: {reason}");
        }
        Ok(listing)
    }

    async fn read_manifest(&self) -> Result<Option<Manifest>, Failure> {
        let manifest = Manifest::read(&self.client, &self.contents).await?;
        self.known.lock().latest.clone_from(&manifest);
        Ok(manifest)
    }

    /// Notices a head that has moved ahead of its event.
    async fn check_head(&self) -> Result<(), Failure> {
        if self.catalog().manifest().is_some() {
            self.read_manifest().await?;
        }
        Ok(())
    }

    async fn recall(&self) {
        let folder = self.folder.clone();
        match off_runtime(move || Memory::load(&folder)).await {
            Ok(memory) => *self.catalog().memory() = memory,
            Err(error) => self.warn_of_memory("read", &error),
        }
    }

    /// Comes before the engine hears anything that rests on what is to be saved.
    async fn save(&self) {
        let mut failing = self.saving.lock().await;
        let Some(unsaved) = self.catalog().memory().take_unsaved() else { return };
        let folder = self.folder.clone();
        let saved = off_runtime(move || unsaved.save(&folder)).await;
        if let Err(error) = &saved {
            self.catalog().memory().save_all_next();
            if !*failing {
                self.warn_of_memory("write", error);
            }
        }
        *failing = saved.is_err();
    }

    fn warn_of_memory(&self, verb: &str, error: &std::io::Error) {
        tracing::warn!(
            "cannot {verb} the list of replaced files in {}: {error}; a deleted file's older \
             version may come back, so check the space and permissions of --state-dir",
            self.folder.display()
        );
    }
}
