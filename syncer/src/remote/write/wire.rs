//! The requests that change files, and the reading of their answers.

use std::collections::HashMap;

use relayfile_state::row::Revision;
use reqwest::{
    Method, StatusCode,
    header::{CONTENT_TYPE, HeaderName, HeaderValue, IF_MATCH},
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::Outcome;
use crate::remote::{
    Body, Failure, FailureKind, Sink, Stored, Upload, content_type,
    payload::{Content, Encoding, Payload},
    refusal::{self, Refusal},
    transport::{Caller, Request},
};

const BULK: &str = "fs/bulk";
const FILE: &str = "fs/file";
const OPENING: &str = r#"{"files":["#;
const CLOSING: &str = "]}";

/// An upload, ready for any route.
pub struct Item {
    /// Its place in the call.
    pub index: usize,
    pub upload: Upload,
    content: Content,
    /// Its JSON object.
    object: Payload,
}

impl Item {
    pub async fn new(index: usize, upload: Upload) -> Result<Self, Failure> {
        // An update shows that this service keeps such a name. For a new file, nothing does.
        if bulk_would_trim(&upload.path) && upload.revision.is_none() {
            let message =
                "the name ends in white space, which the service would trim; rename the file";
            return Err(Failure::new(FailureKind::Rejected, message));
        }
        let content = Content::measure(upload.body.clone(), upload.hash).await?;
        let mut fields = fields(&upload, content.encoding)?.to_string();
        fields.pop();
        let object = Payload::default()
            .literal(fields + r#","content":""#)
            .content(content.clone())
            .literal(r#""}"#);
        Ok(Self { index, upload, content, object })
    }
}

pub fn bulk_would_trim(path: &str) -> bool {
    path.ends_with(char::is_whitespace)
}

/// Everything but the content.
fn fields(upload: &Upload, encoding: Encoding) -> Result<Value, Failure> {
    let mut fields = json!({
        "path": upload.path,
        "contentType": content_type::of(&upload.path),
        "ifMatch": precondition(upload.revision.as_ref())?,
        "contentIdentity": identity(upload),
    });
    if encoding == Encoding::Base64 {
        fields["encoding"] = "base64".into();
    }
    if let Some(mode) = upload.mode {
        fields["mode"] = mode.into();
    }
    if upload.symlink {
        let target = match &upload.body {
            Body::Bytes(target) if encoding == Encoding::Text => String::from_utf8_lossy(target),
            _ => {
                return Err(Failure::new(
                    FailureKind::Rejected,
                    "the symlink's target is not text; change it",
                ));
            }
        };
        (fields["type"], fields["target"]) = ("symlink".into(), target.into());
    }
    Ok(fields)
}

fn identity(upload: &Upload) -> Value {
    json!({ "kind": upload.identity.kind, "key": upload.identity.key, "ttlSeconds": upload.identity.ttl_seconds })
}

/// A blank or a star would match anything, and so overwrite what we have not seen.
fn precondition(revision: Option<&Revision>) -> Result<&str, Failure> {
    match revision.map(|revision| revision.trim()) {
        Some("" | "*") => Err(Failure::new(
            FailureKind::Conflict,
            "the file's revision is unknown; it will be read first",
        )),
        revision => Ok(revision.unwrap_or("0")),
    }
}

pub fn bulk_size(batch: &[Item]) -> u64 {
    let commas = batch.len().saturating_sub(1);
    batch.iter().map(|item| item.object.size()).sum::<u64>()
        + (OPENING.len() + commas + CLOSING.len()) as u64
}

/// How many of the first items fit a body of `limit` bytes; at least one.
pub fn fitting(batch: &[Item], limit: u64) -> usize {
    let sizes = batch.iter().scan(bulk_size(&[]), |size, item| {
        *size += item.object.size() + 1;
        Some(*size)
    });
    sizes.take_while(|&size| size <= limit).count().max(1)
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct BulkAnswer {
    written: Option<usize>,
    error_count: Option<usize>,
    results: Option<Vec<Written>>,
    errors: Option<Vec<Refused>>,
    /// Paths, or objects with one.
    deduped_files: Option<Vec<Value>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Written {
    path: Option<String>,
    #[serde(alias = "targetRevision")]
    revision: Option<Revision>,
    op_id: Option<String>,
    status: Option<String>,
}

#[derive(Deserialize)]
struct Refused {
    path: Option<String>,
    #[serde(flatten)]
    refusal: Refusal,
}

impl From<Written> for Stored {
    fn from(written: Written) -> Self {
        let revision = written.revision.filter(|revision| !revision.is_empty());
        Self { revision, op_id: written.op_id.filter(|id| !id.is_empty()), remembered: false }
    }
}

impl BulkAnswer {
    fn outcomes<'a>(
        self,
        paths: impl Iterator<Item = &'a str> + Clone,
        secret: &str,
    ) -> Result<Vec<Outcome>, Failure> {
        if self.written.is_none() && self.results.is_none() && self.errors.is_none() {
            return Err(refusal::malformed(BULK, "says nothing of the files"));
        }
        let errors = self.errors.unwrap_or_default();
        let ours = errors
            .iter()
            .filter(|error| paths.clone().any(|path| error.path.as_deref() == Some(path)))
            .count();
        let (sent, written) = (paths.clone().count(), self.written.unwrap_or(0));
        let repeats = self.deduped_files.as_ref().map_or(0, Vec::len);
        // Silence about a file means success only where the service lists none and its counts add up.
        let silence_is_success = self.results.is_none()
            && ours == errors.len().max(self.error_count.unwrap_or(0))
            && written.saturating_add(ours + repeats) >= sent;
        // A repeat is not counted as written, but the answer need not say which file it was.
        let remembered = written.saturating_add(ours) < sent;
        let mut known = HashMap::new();
        for repeat in self.deduped_files.unwrap_or_default() {
            known.insert(
                repeat.as_str().or(repeat["path"].as_str()).map(str::to_owned),
                Ok(Stored::default()),
            );
        }
        for mut written in self.results.unwrap_or_default() {
            known.insert(written.path.take(), Ok(written.into()));
        }
        for Refused { path, refusal } in errors {
            known.insert(path, Err(gone_is_conflict(refusal.into_failure(refusal::ITEM, secret))));
        }
        let silence = silence_is_success
            .then(Stored::default)
            .ok_or(refusal::malformed(BULK, "leaves the file out"));
        Ok(paths
            .map(|path| known.get(&Some(path.to_owned())).unwrap_or(&silence).clone())
            .map(|outcome| outcome.map(|stored| Stored { remembered, ..stored }))
            .collect())
    }
}

/// A write over a file that was deleted has failed its precondition like any other.
fn gone_is_conflict(failure: Failure) -> Failure {
    if failure.kind == FailureKind::NotFound {
        Failure { kind: FailureKind::Conflict, ..failure }
    } else {
        failure
    }
}

fn request<'a>(caller: &Caller<'_, impl Sink>, method: Method, route: &'static str) -> Request<'a> {
    Request::new(method, route).silence(caller.transport.config.write_timeout)
}

pub async fn bulk(caller: &Caller<'_, impl Sink>, batch: &[Item]) -> Result<Vec<Outcome>, Failure> {
    let mut payload = Payload::default();
    for (at, item) in batch.iter().enumerate() {
        payload = payload.literal(if at == 0 { OPENING } else { "," }).append(&item.object);
    }
    let answer =
        caller.send(&request(caller, Method::POST, BULK).json(payload.literal(CLOSING))).await?;
    let token = answer.token.clone();
    answer
        .json::<BulkAnswer>()
        .await?
        .outcomes(batch.iter().map(|item| item.upload.path.as_str()), token.secret())
}

/// Sends a batch of no files, in a body of at least `size` bytes, to see how far it gets.
pub async fn probe(caller: &Caller<'_, impl Sink>, size: u64) -> Result<(), Failure> {
    let payload = Payload::default().literal(OPENING).padded_to(size).literal(CLOSING);
    caller.send(&request(caller, Method::POST, BULK).json(payload)).await.map(drop)
}

pub async fn put(caller: &Caller<'_, impl Sink>, item: &Item) -> Outcome {
    let request = request(caller, Method::PUT, FILE).json(item.object.clone());
    change(caller, request, &item.upload.path, item.upload.revision.as_ref())
        .await
        .map_err(gone_is_conflict)
}

pub async fn put_raw(
    caller: &Caller<'_, impl Sink>,
    Item { upload, content, .. }: &Item,
) -> Outcome {
    let mut request = request(caller, Method::PUT, FILE);
    request.payload = Some(Payload::default().content(content.raw()));
    let mut set = |name, text: &str| header(text).map(|value| request.headers.insert(name, value));
    let named = HeaderName::from_static;
    set(CONTENT_TYPE, "application/octet-stream")?;
    set(
        named("x-relayfile-encoding"),
        if content.encoding == Encoding::Text { "utf-8" } else { "base64" },
    )?;
    set(named("x-relayfile-content-type"), content_type::of(&upload.path))?;
    set(named("x-relayfile-content-identity"), &ascii_json(&identity(upload)))?;
    if let Some(mode) = upload.mode {
        set(named("x-relayfile-mode"), &format!("{mode:o}"))?;
    }
    change(caller, request, &upload.path, upload.revision.as_ref()).await.map_err(gone_is_conflict)
}

pub async fn delete(caller: &Caller<'_, impl Sink>, path: &str, revision: &Revision) -> Outcome {
    change(caller, request(caller, Method::DELETE, FILE), path, Some(revision)).await
}

/// Sends a conditional request about one file.
async fn change<'a>(
    caller: &Caller<'_, impl Sink>,
    mut request: Request<'a>,
    path: &'a str,
    revision: Option<&Revision>,
) -> Outcome {
    request.headers.insert(IF_MATCH, header(precondition(revision)?)?);
    let answer = caller.send(&request.query("path", path)).await?;
    if answer.response.status() == StatusCode::NO_CONTENT {
        return Ok(Stored::default());
    }
    match answer.json().await? {
        Written { revision: None, op_id: None, status: None, .. } => {
            Err(refusal::malformed(FILE, "confirms nothing"))
        }
        written => Ok(written.into()),
    }
}

fn header(text: &str) -> Result<HeaderValue, Failure> {
    let unfit = |_| {
        format!(
            "`{}` cannot be sent in an HTTP header; ask the service's operator",
            refusal::quote(text, "")
        )
    };
    HeaderValue::from_str(text).map_err(|error| Failure::new(FailureKind::Rejected, unfit(error)))
}

/// JSON that a header carries unchanged, whatever names it holds.
fn ascii_json(value: &Value) -> String {
    let spell = |unit| match u8::try_from(unit) {
        Ok(byte @ b' '..=b'~') => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    value.to_string().encode_utf16().map(spell).collect()
}

#[cfg(test)]
mod tests {
    use FailureKind::*;

    use super::*;

    /// What an answer says of `/a` and `/b`: a revision (blank if unknown), or a failure.
    fn outcomes(answer: Value) -> Vec<Result<Revision, FailureKind>> {
        let outcomes = BulkAnswer::deserialize(answer)
            .unwrap()
            .outcomes(["/a", "/b"].into_iter(), "")
            .unwrap();
        outcomes
            .into_iter()
            .map(|outcome| {
                outcome.map(|stored| stored.revision.unwrap_or_default()).map_err(|f| f.kind)
            })
            .collect()
    }

    #[test]
    fn outcomes_are_matched_by_path_and_silence_is_not_success() {
        let b = json!({ "path": "/b", "revision": "r" });
        let error = |path, code| json!({ "path": path, "code": code, "message": "why" });
        for (answer, expected) in [
            (
                json!({ "results": [b], "errors": [error("/a", "conflict")] }),
                [Err(Conflict), Ok("r")],
            ),
            (json!({ "results": [b] }), [Err(Malformed), Ok("r")]),
            (json!({ "results": [b], "dedupedFiles": [{ "path": "/a" }] }), [Ok(""), Ok("r")]),
            (
                json!({ "written": 1, "errors": [error("/b", "forbidden")] }),
                [Ok(""), Err(Forbidden)],
            ),
            (json!({ "written": 1, "errorCount": 1 }), [Err(Malformed), Err(Malformed)]),
            (
                json!({ "errors": [error("/a", "not_found"), error("/b", "invalid_path")] }),
                [Err(Conflict), Err(Rejected)],
            ),
            (
                json!({ "errors": [error("/a", "internal_error"), error("/c", "conflict")] }),
                [Err(Unavailable), Err(Malformed)],
            ),
        ] {
            assert_eq!(
                outcomes(answer.clone()),
                expected.map(|outcome| outcome.map(Revision::from)),
                "{answer}"
            );
        }
    }

    #[test]
    fn no_write_goes_out_with_a_precondition_that_matches_anything() {
        assert_eq!(precondition(None), Ok("0"));
        for revision in ["", " ", "*"] {
            assert_eq!(precondition(Some(&revision.into())).unwrap_err().kind, Conflict);
        }
    }
}
