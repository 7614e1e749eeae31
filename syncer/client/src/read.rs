//! Reading files, singly and in batches.

use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Failure, FailureKind, Fetched, Sink,
    file_object::{WireFile, file_of, verified},
    payload::Payload,
    refusal,
    scanner::{Record, Scanner},
    transport::{Answer, Caller, Request, parse_object},
};

const FILE: &str = "fs/file";
const BULK: &str = "fs/bulk-read";

pub async fn one(caller: &Caller<'_, impl Sink>, path: &str) -> Result<Fetched, Failure> {
    let mut answer = caller.send(&Request::new(Method::GET, FILE).query("path", path)).await?;
    let file = verified(scan(&mut answer).await?, |record| file_of(FILE, record)).await?;
    if file.path == path {
        Ok(file)
    } else {
        Err(refusal::malformed(FILE, "is about another file"))
    }
}

/// The file's properties, permissions and the like. Null, if there is no such file.
pub async fn semantics(caller: &Caller<'_, impl Sink>, path: &str) -> Result<Value, Failure> {
    let mut answer = match caller.send(&Request::new(Method::GET, FILE).query("path", path)).await {
        Err(failure) if failure.kind == FailureKind::NotFound => return Ok(Value::Null),
        answer => answer?,
    };
    let mut record = scan(&mut answer).await?;
    let mut file: Value = parse_object(FILE, &record.outline)?;
    // The scanner has lifted out a property of this name, too.
    if let Some(lifted) = file.pointer_mut("/semantics/properties/content")
        && let Some(text) = lifted.as_str().and_then(|number| record.contents.take(number))
    {
        *lifted = String::from_utf8_lossy(&text).into();
    }
    Ok(file.get_mut("semantics").map(Value::take).unwrap_or_default())
}

/// Halves a batch whose answer the service finds too large.
pub async fn many(
    caller: &Caller<'_, impl Sink>,
    paths: &[String],
) -> Result<Vec<Result<Fetched, Failure>>, Failure> {
    let (mut files, mut batch_len) = (Vec::with_capacity(paths.len()), paths.len());
    while let Some(next) = paths[files.len()..].chunks(batch_len.max(1)).next() {
        match batch(caller, next).await {
            Ok(read) => files.extend(read),
            Err(failure) if !is_too_large_for_the_service(&failure) => return Err(failure),
            Err(_) if next.len() > 1 => batch_len = next.len() / 2,
            Err(_) => files.push(one(caller, &next[0]).await),
        }
    }
    Ok(files)
}

/// A reply past our own limit has no status, and is not asked for again in halves.
fn is_too_large_for_the_service(failure: &Failure) -> bool {
    failure.kind == FailureKind::TooLarge && failure.status.is_some()
}

async fn batch(
    caller: &Caller<'_, impl Sink>,
    paths: &[String],
) -> Result<Vec<Result<Fetched, Failure>>, Failure> {
    let request = Request::new(Method::POST, BULK).json(Payload::json(&json!({ "paths": paths })));
    let mut answer = caller.send(&request).await?;
    let (paths, token) = (paths.to_vec(), answer.token.clone());
    let record = scan(&mut answer).await?;
    verified(record, move |record| files_of(record, &paths, token.secret())).await
}

/// Verifies the answer to a bulk read, and gives one item for each of `paths`.
fn files_of(
    mut record: Record,
    paths: &[String],
    secret: &str,
) -> Result<Vec<Result<Fetched, Failure>>, Failure> {
    #[derive(Deserialize)]
    struct Batch {
        files: Vec<WireFile>,
    }
    let Batch { mut files } = parse_object(BULK, &record.outline)?;
    if !files.iter().any(|file| paths.contains(&file.path)) {
        return Err(refusal::malformed(BULK, "has none of the files that were asked for"));
    }
    let item = |path: &String| {
        let Some(at) = files.iter().position(|file| file.path == *path) else {
            return Err(refusal::malformed(BULK, "leaves the file out"));
        };
        let mut file = files.swap_remove(at);
        match file.error.take() {
            Some(refusal) => Err(refusal.into_failure(refusal::ITEM, secret)),
            None => file.verify(BULK, &mut record.contents),
        }
    };
    Ok(paths.iter().map(item).collect())
}

/// Reads a body that is one object.
async fn scan(answer: &mut Answer<'_, impl Sink>) -> Result<Record, Failure> {
    /// Services end a body with one newline.
    const MAX_TRAILING_BYTES: usize = 1024;
    let mut scanner = Scanner::new(answer.route);
    let (mut record, mut trailing) = (None, 0);
    while let Some(chunk) = answer.chunk().await? {
        let mut input = &chunk[..];
        if record.is_none() {
            answer.hold(scanner.held() + input.len()).await;
            record = scanner.feed(&mut input)?;
        }
        trailing += input.len();
        if trailing > MAX_TRAILING_BYTES || !input.trim_ascii().is_empty() {
            return Err(refusal::malformed(answer.route, "goes on after its end"));
        }
    }
    record.ok_or_else(|| refusal::malformed(answer.route, "is empty or cut short"))
}
