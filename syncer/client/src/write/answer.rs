//! What the answer to a write says of each file. Its status says nothing: it is 202 even if all failed.

use std::collections::HashMap;

use relayfile_state::row::Revision;
use serde::Deserialize;
use serde_json::Value;

use super::{Outcome, wire::BULK};
use crate::{Failure, FailureKind, Stored, refusal, refusal::Refusal};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BulkAnswer {
    written: Option<usize>,
    error_count: Option<usize>,
    results: Option<Vec<Written>>,
    errors: Option<Vec<Refused>>,
    /// Paths, or objects with one.
    deduped_files: Option<Vec<Value>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Written {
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

impl Written {
    pub fn confirms_nothing(&self) -> bool {
        self.revision.is_none() && self.op_id.is_none() && self.status.is_none()
    }
}

impl BulkAnswer {
    /// One outcome for each of the `paths` that were sent, in their order.
    pub fn outcomes(self, paths: &[&str], secret: &str) -> Result<Vec<Outcome>, Failure> {
        if self.written.is_none() && self.results.is_none() && self.errors.is_none() {
            return Err(refusal::malformed(BULK, "says nothing of the files"));
        }
        let unnamed = if self.silence_is_success(paths) {
            Ok(Stored::default())
        } else {
            Err(refusal::malformed(BULK, "leaves the file out"))
        };
        // A repeat is not counted as written, but the answer need not say which file it was.
        let remembered = self.written_or_refused(paths) < paths.len();
        let named = self.by_path(secret);
        let outcome = |path: &&str| {
            let stored = named.get(*path).unwrap_or(&unnamed).clone()?;
            Ok(Stored { remembered, ..stored })
        };
        Ok(paths.iter().map(outcome).collect())
    }

    /// Only where the service lists no results, names each refused file, and its counts add up.
    fn silence_is_success(&self, paths: &[&str]) -> bool {
        let errors = self.errors.as_ref().map_or(0, Vec::len).max(self.error_count.unwrap_or(0));
        let repeats = self.deduped_files.as_ref().map_or(0, Vec::len);
        self.results.is_none()
            && self.refused(paths) == errors
            && self.written_or_refused(paths).saturating_add(repeats) >= paths.len()
    }

    /// How many errors name one of `paths`.
    fn refused(&self, paths: &[&str]) -> usize {
        let named = self.errors.iter().flatten().filter_map(|error| error.path.as_deref());
        named.filter(|path| paths.contains(path)).count()
    }

    fn written_or_refused(&self, paths: &[&str]) -> usize {
        self.written.unwrap_or(0).saturating_add(self.refused(paths))
    }

    /// Where a path is named twice, an error beats a result, and a result a mere repeat.
    fn by_path(self, secret: &str) -> HashMap<String, Outcome> {
        let repeats = self.deduped_files.into_iter().flatten().filter_map(|repeat| {
            let path = repeat.as_str().or(repeat["path"].as_str())?;
            Some((path.to_owned(), Ok(Stored::default())))
        });
        let results = self
            .results
            .into_iter()
            .flatten()
            .filter_map(|mut written| Some((written.path.take()?, Ok(written.into()))));
        let errors = self.errors.into_iter().flatten().filter_map(|Refused { path, refusal }| {
            Some((path?, Err(gone_is_conflict(refusal.into_failure(refusal::ITEM, secret)))))
        });
        repeats.chain(results).chain(errors).collect()
    }
}

/// A write over a file that was deleted has failed its precondition like any other.
pub fn gone_is_conflict(failure: Failure) -> Failure {
    if failure.kind == FailureKind::NotFound {
        Failure { kind: FailureKind::Conflict, ..failure }
    } else {
        failure
    }
}

#[cfg(test)]
mod tests {
    use FailureKind::*;
    use serde_json::json;

    use super::*;

    /// What an answer says of `/a` and `/b`: a revision (blank if unknown), or a failure.
    fn outcomes(answer: Value) -> Vec<Result<Revision, FailureKind>> {
        let outcomes =
            BulkAnswer::deserialize(answer).unwrap().outcomes(&["/a", "/b"], "").unwrap();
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
}
