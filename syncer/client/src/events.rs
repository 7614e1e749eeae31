//! The event feed, and the meaning of an event from the feed or the socket.
//!
//! The feed is never filtered by the service: a cursor from a filtered feed is unknown to any other.

use relayfile_state::{
    Hash,
    row::{Revision, Version},
};
use reqwest::Method;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{
    Change, Event, Failure, Sink, file_object,
    listing::announced,
    modes,
    operations::Listeners,
    refusal,
    transport::{Caller, Request},
};

const ROUTE: &str = "fs/events";
/// The most that the service gives.
const PAGE_EVENTS: &str = "1000";
/// A feed that hides events from a token may have empty pages, but not without end.
const MAX_EMPTY_PAGES: usize = 1000;

/// Enough to place an event in the feed, even if the rest of it cannot be read.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Head {
    event_id: Option<String>,
    timestamp: Option<serde_json::Value>,
    correlation_id: Option<serde_json::Value>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Details {
    #[serde(rename = "type")]
    kind: String,
    path: Option<String>,
    revision: Option<Revision>,
    content_hash: Option<String>,
    provider: Option<String>,
    size: Option<u64>,
    mode: Option<u32>,
    type_metadata: Option<TypeMetadata>,
    content_type: Option<String>,
    inline_content: Option<bool>,
    content: Option<String>,
    encoding: Option<String>,
}

#[derive(Default, Deserialize)]
struct TypeMetadata {
    #[serde(rename = "type")]
    kind: Option<String>,
    mode: Option<u32>,
}

/// Parses an event. One that changes no file may still say what became of a write.
pub fn receive(json: &[u8], provider: Option<&str>, listeners: &Listeners) -> Event {
    let (event, cause) = parse(json, provider);
    listeners.authors.note(&event.change, cause.as_deref());
    if matches!(event.change, Change::Other) {
        listeners.overhear(json);
    }
    event
}

/// An event that may have changed anything is `Reconcile`. Its id is empty if it has none.
/// With it comes its correlation id.
fn parse(json: &[u8], provider: Option<&str>) -> (Event, Option<String>) {
    let head: Head = serde_json::from_slice(json).unwrap_or_default();
    let change = serde_json::from_slice(json)
        .map_or(Change::Reconcile, |details: Details| details.change(provider));
    let timestamp =
        head.timestamp.map(|time| time.as_str().map_or_else(|| time.to_string(), str::to_owned));
    let (id, timestamp) = (head.event_id.unwrap_or_default(), timestamp.unwrap_or_default());
    let cause = head.correlation_id.and_then(|id| Some(id.as_str()?.to_owned()));
    (Event { id, timestamp, change }, cause)
}

impl Details {
    fn change(mut self, provider: Option<&str>) -> Change {
        if provider.is_some_and(|wanted| self.is_from_another_than(wanted)) {
            return Change::Other;
        }
        match (self.kind.as_str(), self.path.take().filter(|path| !path.is_empty())) {
            ("file.created" | "file.updated", Some(path)) => self.written(path),
            ("file.deleted", Some(path)) => {
                Change::Deleted { path, revision: self.revision.unwrap_or_default() }
            }
            ("sync.reconcile" | "dir.deleted" | "directory.deleted" | "", _) => Change::Reconcile,
            (kind, _) if kind.starts_with("file.") => Change::Reconcile,
            _ => Change::Other,
        }
    }

    /// An event that names no provider concerns everyone.
    fn is_from_another_than(&self, wanted: &str) -> bool {
        let origin = self.provider.as_deref().unwrap_or_default();
        !origin.is_empty() && origin != wanted && origin != wanted.to_lowercase()
    }

    fn written(self, path: String) -> Change {
        let metadata = self.type_metadata.unwrap_or_default();
        let version = announced(self.revision, self.content_hash.as_deref());
        // An empty file has the flag and no content.
        let inline = (self.inline_content == Some(true))
            .then(|| self.content.unwrap_or_default().into_bytes());
        let bytes = inline
            .and_then(|content| file_object::decode(content, self.encoding.as_deref()))
            .filter(|bytes| Some(Hash::of(bytes)) == version.hash);
        let version = Version {
            size: bytes.as_ref().map(|bytes| bytes.len() as u64).or(self.size).unwrap_or(0),
            symlink: metadata.kind.as_deref() == Some("symlink"),
            mode: file_object::mode(metadata.mode.or(self.mode)),
            ..version
        };
        let kind = modes::kind(&path, self.content_type.as_deref(), &serde_json::Value::Null);
        let version = modes::complete(version, kind);
        Change::Written {
            path,
            version,
            bytes: bytes.map(Into::into),
            is_new: self.kind == "file.created",
        }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Feed {
    events: Vec<Box<RawValue>>,
    next_cursor: Option<String>,
}

/// The events after `cursor`, and whether there are more.
pub async fn after(
    caller: &Caller<'_, impl Sink>,
    cursor: Option<String>,
) -> Result<(Vec<Event>, bool), Failure> {
    first_page(caller, cursor, || Request::new(Method::GET, ROUTE).query("limit", PAGE_EVENTS))
        .await
}

pub async fn before(
    caller: &Caller<'_, impl Sink>,
    cursor: Option<String>,
) -> Result<Option<Event>, Failure> {
    let silence = caller.transport.config.cursor_timeout;
    let request = || {
        Request::new(Method::GET, ROUTE)
            .query("direction", "desc")
            .query("limit", "1")
            .silence(silence)
            .short_first_try(caller.transport.config.short_first_tries.cursor)
    };
    let event = first_page(caller, cursor, request).await?.0.into_iter().next();
    if let Some(
        Change::Written { version: Version { revision, .. }, .. }
        | Change::Deleted { revision, .. },
    ) = event.as_ref().map(|event| &event.change)
    {
        caller.transport.modes.see(revision);
    }
    Ok(event)
}

/// The first page that has events, or else the last.
async fn first_page(
    caller: &Caller<'_, impl Sink>,
    mut cursor: Option<String>,
    request: impl Fn() -> Request<'static>,
) -> Result<(Vec<Event>, bool), Failure> {
    let provider = caller.transport.config.provider.as_deref();
    let listeners = &caller.transport.listeners;
    for _ in 0..MAX_EMPTY_PAGES {
        let feed: Feed = caller.json(&request().query("cursor", cursor.as_deref())).await?;
        let next = feed.next_cursor.filter(|next| !next.is_empty());
        if feed.events.is_empty() && next.is_some() && next != cursor {
            cursor = next;
            continue;
        }
        let events: Vec<_> = feed
            .events
            .iter()
            .map(|json| receive(json.get().as_bytes(), provider, listeners))
            .collect();
        // The feed could not be followed past such an event.
        if events.iter().any(|event| event.id.is_empty()) {
            return Err(refusal::malformed(ROUTE, "has an event without an id"));
        }
        let more = next.is_some() && !events.is_empty();
        return Ok((events, more));
    }
    Err(refusal::oversized(ROUTE, "empty pages", MAX_EMPTY_PAGES))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn parse(json: &[u8], provider: Option<&str>) -> Event {
        super::parse(json, provider).0
    }

    fn inline(fields: Value) -> Option<Vec<u8>> {
        let mut event =
            json!({ "eventId": "e", "type": "file.updated", "path": "/a", "revision": "r" });
        event.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        match parse(event.to_string().as_bytes(), None).change {
            Change::Written { bytes, .. } => bytes.map(Into::into),
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn inline_content_counts_only_when_it_matches_its_hash() {
        let hash = Hash::of("hi");
        assert_eq!(
            inline(json!({ "inlineContent": true, "content": "hi", "contentHash": hash })),
            Some(b"hi".into())
        );
        assert_eq!(
            inline(json!({ "inlineContent": true, "contentHash": Hash::of("") })),
            Some(Vec::new())
        );
        assert_eq!(
            inline(json!({ "inlineContent": true, "content": "ho", "contentHash": hash })),
            None
        );
        assert_eq!(inline(json!({ "inlineContent": true, "contentHash": hash })), None);
        assert_eq!(inline(json!({ "inlineContent": true, "content": "hi" })), None);
    }

    #[test]
    fn an_event_that_cannot_be_understood_asks_for_a_full_comparison() {
        for (json, id) in [
            ("garbage", ""),
            (r#"{"eventId":"e","type":"file.updated"}"#, "e"),
            (r#"{"eventId":"e","type":"file.updated","path":7}"#, "e"),
            (r#"{"eventId":"e","type":"file.moved","path":"/a"}"#, "e"),
            (r#"{"eventId":"e","type":"sync.reconcile"}"#, "e"),
        ] {
            let event = parse(json.as_bytes(), None);
            assert!(
                matches!(event.change, Change::Reconcile) && event.id == id,
                "{json}: {event:?}"
            );
        }
    }

    #[test]
    fn other_providers_and_other_types_change_nothing() {
        let deleted = br#"{"eventId":"e","type":"file.deleted","path":"/a","provider":"github"}"#;
        assert!(matches!(parse(deleted, Some("GitHub")).change, Change::Deleted { .. }));
        assert!(matches!(parse(deleted, Some("slack")).change, Change::Other));
        assert!(matches!(
            parse(br#"{"type":"writeback.failed","path":"/a"}"#, None).change,
            Change::Other
        ));
    }
}
