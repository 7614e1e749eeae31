//! All that a branch needs from outside, so that the simulation runs it too.

#![expect(async_fn_in_trait, reason = "whoever spawns a future knows its host")]

use std::io;

use bytes::Bytes;
use jiff::Timestamp;
use relayfile_state::{
    Hash, RelPath, RemoteRoot,
    row::{Content, Version},
};

use super::Registry;
use crate::{
    engine::Engine,
    remote::{Failure, Fetched, Stored, Upload},
    request::{Goal, Outcome},
};

/// The service's forks, by their ids. Each call has waited out what it could, and `NotFound` says that the
/// fork, or the file, is not there.
pub trait Service {
    fn workspace(&self) -> &str;
    fn root(&self) -> &RemoteRoot;
    fn agent(&self) -> String;
    fn registry(&self) -> &Registry;
    fn now(&self) -> Timestamp;
    /// The service's own time, as of its latest reply.
    fn last_date(&self) -> Option<Timestamp>;

    /// Runs work that may take long.
    async fn compute<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T;

    /// The id and the expiry of the fork with this name, or of a new one.
    async fn open(&self, name: Option<&str>, seconds: u32) -> Result<(String, Timestamp), Failure>;
    async fn list(&self, fork: &str, top: &str) -> Result<Vec<(String, Version)>, Failure>;
    async fn read(&self, fork: &str, path: &str) -> Result<Fetched, Failure>;
    /// One outcome for each upload.
    async fn write(&self, fork: &str, uploads: Vec<Upload>) -> Vec<Result<Stored, Failure>>;
    async fn discard(&self, fork: &str) -> Result<(), Failure>;
}

/// A running mirror. A call fails with an outcome only if its engine has stopped.
pub trait Host: Service {
    /// Must not wait, nor overtake a question.
    fn tell(&self, news: impl FnOnce(&mut Engine) + Send + 'static);
    async fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(&mut Engine) -> T + Send + 'static,
    ) -> Result<T, Outcome>;
    /// The engine's own verdict, which knows of no branch.
    async fn reach(&self, goal: Goal) -> Outcome;
    /// Returns once the directory is known not to have been wiped, and `state.json` is written.
    async fn vouch(&self) -> Result<(), Outcome>;
    /// Returns once the mirror's users see what is on its disk.
    async fn settle(&self);

    fn excludes(&self, path: &RelPath) -> bool;
    async fn read_file(&self, path: &RelPath) -> io::Result<(Content, Bytes)>;
    /// The mirror's store, which may forget.
    fn keep(&self, path: &RelPath, bytes: Bytes);
    async fn kept(&self, path: &RelPath, hash: Hash) -> Option<Bytes>;
    /// The workspace's file.
    async fn fetch(&self, path: &RelPath) -> Option<Bytes>;
    /// Replaces [`MEMORY_FILE`](super::MEMORY_FILE) in `.relay/`.
    async fn remember(&self, json: Vec<u8>) -> io::Result<()>;
}
