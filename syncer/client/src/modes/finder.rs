//! The modes of listed files. A listing only counts a file's properties, so a query supplies them.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use relayfile_engine::revision_number;
use relayfile_state::row::{Kind, Revision, Version};
use reqwest::Method;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::Mutex;

use super::MARK;
use crate::{
    Failure, FailureKind, Sink, refusal,
    transport::{Caller, Request},
};

const QUERY: &str = "fs/query";
const FILTER: &str = "property.relayfile.hasMode";
/// The most that the service gives.
const PAGE_ITEMS: &str = "1000";
const MAX_PAGES: usize = 10_000;
/// An answer serves the pages of one listing. A service that is reset uses its revisions again.
const LIFETIME: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Finder {
    is_native: AtomicBool,
    /// The highest revision number that the service has shown.
    newest: AtomicU64,
    /// The topmost directories that were listed. One query covers all that is below each.
    tops: parking_lot::Mutex<HashMap<String, Arc<Mutex<Option<Found>>>>>,
}

struct Found {
    kinds: HashMap<String, (Revision, Option<Kind>)>,
    /// Every revision up to this one was there when the query began.
    newest: u64,
    at: Instant,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Page {
    items: Option<Vec<Item>>,
    next_cursor: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Item {
    path: String,
    revision: Revision,
    content_type: Option<String>,
    #[serde(default)]
    properties: Value,
}

impl Finder {
    /// Whether the service has said that it keeps modes and symlinks itself.
    pub fn is_native(&self) -> bool {
        self.is_native.load(Relaxed)
    }

    pub fn set_native(&self, is_native: bool) {
        self.is_native.store(is_native, Relaxed);
    }

    pub fn see(&self, revision: &Revision) {
        self.newest.fetch_max(revision_number(revision).unwrap_or(0), Relaxed);
    }

    /// Completes those `files` of a page of `dir` that have properties.
    pub async fn complete(
        &self,
        caller: &Caller<'_, impl Sink>,
        dir: &str,
        files: Vec<(&str, &mut Version)>,
    ) -> Result<(), Failure> {
        let (top, found) = self.top_of(dir);
        if files.is_empty() || self.is_native() {
            return Ok(());
        }
        files.iter().for_each(|(_, version)| self.see(&version.revision));
        let mut found = found.lock().await;
        let found = match found.take().filter(|it| files.iter().all(|file| it.covers(file))) {
            Some(earlier) => found.insert(earlier),
            None => found.insert(self.query(caller, &top).await?),
        };
        for (path, version) in files {
            let kind = found.kinds.get(path).filter(|(revision, _)| *revision == version.revision);
            *version = super::complete(version.clone(), kind.and_then(|(_, kind)| *kind));
        }
        Ok(())
    }

    fn top_of(&self, dir: &str) -> (String, Arc<Mutex<Option<Found>>>) {
        let mut tops = self.tops.lock();
        let mut above = dir.match_indices('/').map(|(at, _)| &dir[..at.max(1)]);
        let top = above.find(|top| tops.contains_key(*top)).unwrap_or(dir);
        (top.to_owned(), tops.entry(top.to_owned()).or_default().clone())
    }

    async fn query(&self, caller: &Caller<'_, impl Sink>, top: &str) -> Result<Found, Failure> {
        let newest = self.newest.load(Relaxed);
        let mut found = Found { kinds: HashMap::new(), newest, at: Instant::now() };
        let mut cursor: Option<String> = None;
        for _ in 0..MAX_PAGES {
            let request = Request::new(Method::GET, QUERY)
                .query("path", top)
                .query(FILTER, MARK.1)
                .query("limit", PAGE_ITEMS)
                .query("cursor", cursor.as_deref());
            let page: Page = match caller.json(&request).await {
                Ok(page) => page,
                // The file that the cursor names has gone.
                Err(failure) if failure.status == Some(400) && cursor.is_some() => {
                    return Err(Failure { kind: FailureKind::Unavailable, ..failure });
                }
                Err(failure) if matches!(failure.status, Some(400 | 403..=405 | 501)) => {
                    tracing::warn!("execute bits and symlinks show only when read: {failure}");
                    return Ok(Found { newest: u64::MAX, ..found });
                }
                Err(failure) => return Err(failure),
            };
            for Item { path, revision, content_type, properties } in page.items.unwrap_or_default()
            {
                let kind = super::kind(&path, content_type.as_deref(), &properties);
                found.kinds.insert(path, (revision, kind));
            }
            match page.next_cursor.filter(|next| !next.is_empty() && cursor.as_ref() != Some(next))
            {
                None => return Ok(found),
                next => cursor = next,
            }
        }
        Err(refusal::oversized(QUERY, "pages", MAX_PAGES))
    }
}

impl Found {
    /// Whether the query named the file as it is listed, or would have if it had a mode.
    fn covers(&self, (path, Version { revision, .. }): &(&str, &mut Version)) -> bool {
        let is_named = self.kinds.get(*path).is_some_and(|(named, _)| named == revision);
        let was_there = revision_number(revision).unwrap_or(u64::MAX) <= self.newest;
        self.at.elapsed() < LIFETIME && (is_named || was_there)
    }
}
