//! The requests that change files.

use relayfile_state::row::{Kind, Revision};
use reqwest::{
    Method, StatusCode,
    header::{CONTENT_TYPE, HeaderValue, IF_MATCH},
};
use serde_json::{Value, json};

use super::{
    Outcome,
    answer::{BulkAnswer, Written, gone_is_conflict},
};
use crate::{
    Body, Failure, FailureKind, Sink, Stored, Upload, modes,
    payload::{Content, Encoding, Payload},
    providers::takes_commands,
    read, refusal,
    transport::{Caller, Request},
};

pub const BULK: &str = "fs/bulk";
const FILE: &str = "fs/file";
const OPENING: &str = r#"{"files":["#;
const CLOSING: &str = "]}";

/// An upload, ready for any route.
pub struct Item {
    /// Its place in the call.
    pub index: usize,
    pub upload: Upload,
    content: Content,
    fields: Value,
    /// Its JSON object.
    object: Payload,
    /// What the file's properties must now say that it is. Only a request of its own can write them.
    pub new_kind: Option<Kind>,
}

impl Item {
    /// `is_native` says that the service keeps modes and symlinks itself.
    pub async fn new(index: usize, upload: Upload, is_native: bool) -> Result<Self, Failure> {
        // An update shows that this service keeps such a name. For a new file, nothing does.
        if bulk_would_trim(&upload.path) && upload.revision.is_none() {
            let message =
                "the name ends in white space, which the service would trim; rename the file";
            return Err(Failure::new(FailureKind::Rejected, message));
        }
        let content = Content::measure(upload.body.clone(), upload.hash).await?;
        let mut fields = fields(&upload, content.encoding)?;
        if is_native {
            add_native_kind(&mut fields, &upload, content.encoding)?;
        }
        // A provider's files have no mode, and their writes need the bulk route's identities.
        let is_carried = !is_native && !takes_commands(&upload.path);
        let (kind, is_news) = (upload.kind(), upload.kind_is_news);
        let (kind, is_news) = if is_carried { (kind, is_news) } else { (Kind::File, false) };
        fields["contentType"] = modes::content_type(&upload.path, kind, is_news).into();
        let object = object(&fields, &content);
        Ok(Self { index, upload, content, fields, object, new_kind: is_news.then_some(kind) })
    }
}

fn object(fields: &Value, content: &Content) -> Payload {
    let mut fields = fields.to_string();
    // The content goes inside the closing brace.
    fields.pop();
    Payload::default().literal(fields + r#","content":""#).content(content.clone()).literal(r#""}"#)
}

/// The bulk route would write such a path without its last white space, and so to another file.
pub fn bulk_would_trim(path: &str) -> bool {
    path.ends_with(char::is_whitespace)
}

/// Everything but the content.
fn fields(upload: &Upload, encoding: Encoding) -> Result<Value, Failure> {
    let mut fields = json!({
        "path": upload.path,
        "ifMatch": precondition(upload.revision.as_deref())?,
        "contentIdentity": identity(upload),
    });
    if encoding == Encoding::Base64 {
        fields["encoding"] = "base64".into();
    }
    Ok(fields)
}

fn add_native_kind(fields: &mut Value, upload: &Upload, encoding: Encoding) -> Result<(), Failure> {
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
    Ok(())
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

fn request<'a>(caller: &Caller<'_, impl Sink>, method: Method, route: &'static str) -> Request<'a> {
    let transport = caller.transport;
    Request::new(method, route)
        .silence(transport.config.write_timeout)
        .short_first_try(transport.config.short_first_tries.write)
}

pub async fn bulk(caller: &Caller<'_, impl Sink>, batch: &[Item]) -> Result<Vec<Outcome>, Failure> {
    let mut payload = Payload::default();
    for (at, item) in batch.iter().enumerate() {
        payload = payload.literal(if at == 0 { OPENING } else { "," }).append(&item.object);
    }
    let answer =
        caller.send(&request(caller, Method::POST, BULK).json(payload.literal(CLOSING))).await?;
    let token = answer.token.clone();
    let paths: Vec<_> = batch.iter().map(|item| item.upload.path.as_str()).collect();
    answer.json::<BulkAnswer>().await?.outcomes(&paths, token.secret())
}

/// Sends a batch of no files, in a body of at least `size` bytes, to see how far it gets.
pub async fn probe(caller: &Caller<'_, impl Sink>, size: u64) -> Result<(), Failure> {
    let payload = Payload::default().literal(OPENING).padded_to(size).literal(CLOSING);
    caller.send(&request(caller, Method::POST, BULK).json(payload)).await.map(drop)
}

pub async fn put(caller: &Caller<'_, impl Sink>, item: &Item) -> Outcome {
    let Upload { path, revision, .. } = &item.upload;
    let mut fields = item.fields.clone();
    if let Some(kind) = item.new_kind {
        // The precondition fails if these have changed by the time of the write.
        let had = match revision {
            Some(_) => read::semantics(caller, path).await?,
            None => Value::Null,
        };
        fields["semantics"] = modes::semantics(had, kind);
    }
    let request = request(caller, Method::PUT, FILE).json(object(&fields, &item.content));
    change(caller, request, path, revision.as_deref()).await.map_err(gone_is_conflict)
}

pub async fn put_raw(
    caller: &Caller<'_, impl Sink>,
    Item { upload, content, fields, .. }: &Item,
) -> Outcome {
    let mut request = request(caller, Method::PUT, FILE);
    request.payload = Some(Payload::default().content(content.raw()));
    let encoding = if content.encoding == Encoding::Text { "utf-8" } else { "base64" };
    let headers = &mut request.headers;
    headers.insert(CONTENT_TYPE, header("application/octet-stream")?);
    headers.insert("x-relayfile-encoding", header(encoding)?);
    let content_type = fields["contentType"].as_str().unwrap_or_default();
    headers.insert("x-relayfile-content-type", header(content_type)?);
    headers.insert("x-relayfile-content-identity", header(&ascii_json(&identity(upload)))?);
    if let Some(mode) = fields["mode"].as_u64() {
        headers.insert("x-relayfile-mode", header(&format!("{mode:o}"))?);
    }
    change(caller, request, &upload.path, upload.revision.as_deref())
        .await
        .map_err(gone_is_conflict)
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
    let written: Written = answer.json().await?;
    if written.confirms_nothing() {
        return Err(refusal::malformed(FILE, "confirms nothing"));
    }
    Ok(written.into())
}

fn header(text: &str) -> Result<HeaderValue, Failure> {
    HeaderValue::from_str(text).map_err(|_| {
        let text = refusal::quote(text, "");
        let message =
            format!("`{text}` cannot be sent in an HTTP header; ask the service's operator");
        Failure::new(FailureKind::Rejected, message)
    })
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
    use super::*;

    #[test]
    fn no_write_goes_out_with_a_precondition_that_matches_anything() {
        assert_eq!(precondition(None), Ok("0"));
        for revision in ["", " ", "*"] {
            assert_eq!(
                precondition(Some(&revision.into())).unwrap_err().kind,
                FailureKind::Conflict
            );
        }
    }
}
