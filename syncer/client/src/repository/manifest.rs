//! The record that an import writes last, which names the head.

use relayfile_state::row::Revision;
use serde_json::Value;

use super::names::Contents;
use crate::{Call, Client, Failure, FailureKind, Reply};

/// The profile of a clone whose head has every file, so that other heads count for nothing.
pub const COMPLETE: &str = "complete-v1";
const MAX_HEAD_BYTES: usize = 128;

#[derive(Debug, Clone, PartialEq)]
pub struct Manifest {
    pub head: String,
    pub complete: bool,
    pub expected_files: Option<u64>,
    /// Whether it is `meta.json`, with no `clone.json` beside it.
    pub legacy: bool,
    /// Of the manifest's own file.
    pub revision: Revision,
}

impl Manifest {
    /// Nothing, if there is none that this token may read. A failure that may pass proves neither.
    pub async fn read(client: &Client, contents: &Contents) -> Result<Option<Self>, Failure> {
        let places = contents.manifests().into_iter().zip([false, true]);
        for (path, legacy) in places.filter(|(path, _)| client.grants().may_read(path)) {
            let reply = client.perform(Call::Read { path }, true, &()).await;
            let file = reply.and_then(Reply::into_file).flatten();
            match file.map(|file| Self::parse(&file.bytes, file.version.revision)) {
                Ok(Some(manifest)) => return Ok(Some(Self { legacy, ..manifest })),
                Err(failure) if failure.is_transient() => return Err(failure),
                Err(failure) if failure.kind == FailureKind::Unauthorized => return Err(failure),
                Ok(None) | Err(_) => {}
            }
        }
        Ok(None)
    }

    fn parse(bytes: &[u8], revision: Revision) -> Option<Self> {
        let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let json: Value = serde_json::from_slice(json).ok()?;
        let text = |keys: &[&str]| {
            keys.iter()
                .filter_map(|key| json[key].as_str())
                .map(str::trim)
                .find(|it| !it.is_empty())
        };
        let count = |key: &str| json[key].as_u64().or_else(|| text(&[key])?.parse().ok());
        // The head becomes part of a path.
        let is_plain = |head: &&str| {
            head.len() <= MAX_HEAD_BYTES
                && head.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_.".contains(&it))
        };
        Some(Self {
            head: text(&["headSha", "headSHA", "head_sha"]).filter(is_plain)?.into(),
            complete: text(&["sourceProfile", "source_profile"])
                .is_some_and(|profile| profile.eq_ignore_ascii_case(COMPLETE)),
            expected_files: count("filesExpected").or_else(|| count("files_expected")),
            legacy: false,
            revision,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(json: &str) -> Option<(String, bool, Option<u64>)> {
        Manifest::parse(json.as_bytes(), "r".into())
            .map(|it| (it.head, it.complete, it.expected_files))
    }

    #[test]
    fn each_spelling_is_read_and_a_head_is_required() {
        assert_eq!(
            parse(r#"{"headSha":"a","filesExpected":2}"#),
            Some(("a".into(), false, Some(2)))
        );
        let legacy = r#"{"headSha":" ","head_sha":" b ","source_profile":"Complete-V1","files_expected":"3"}"#;
        assert_eq!(parse(legacy), Some(("b".into(), true, Some(3))));
        for json in ["", "[]", "{}", r#"{"headSha":7}"#, r#"{"headSha":"../a"}"#] {
            assert_eq!(parse(json), None, "{json}");
        }
    }
}
