//! Which paths are drafts, and the identity by which the service recognises a repeated write.

use relayfile_state::Hash;

use crate::ContentIdentity;

const DAY_SECONDS: u32 = 24 * 3600;

/// Whether writing this path asks a provider to create something.
pub fn is_draft(remote_path: &str) -> bool {
    json_stem(remote_path).is_some_and(|stem| {
        let is_stamped =
            stem.strip_prefix("wb-").is_some_and(|time| time.starts_with(char::is_numeric));
        stem.starts_with("draft") || stem == "create" || is_stamped || is_create_draft(stem)
    })
}

/// The identity of a write. Creating a named draft goes by its content, so that the provider acts
/// once even if another process sends it again; any other write goes by `key`.
pub fn identity(
    workspace: &str,
    remote_path: &str,
    hash: Hash,
    creating: bool,
    key: &str,
) -> ContentIdentity {
    if creating && json_stem(remote_path).is_some_and(is_create_draft) {
        let key = format!("{workspace}:{remote_path}:{hash}");
        return ContentIdentity {
            kind: "mount-writeback-create-draft",
            key,
            ttl_seconds: 30 * DAY_SECONDS,
        };
    }
    ContentIdentity { kind: "mount-command", key: key.to_owned(), ttl_seconds: 7 * DAY_SECONDS }
}

fn json_stem(remote_path: &str) -> Option<&str> {
    remote_path.rsplit('/').next()?.strip_suffix(".json")
}

/// `<name> <uuid>` or `factory-create-*`.
fn is_create_draft(stem: &str) -> bool {
    let is_uuid = |text: &str| {
        text.split('-').map(str::len).eq([8, 4, 4, 4, 12])
            && text.bytes().all(|it| it == b'-' || it.is_ascii_hexdigit())
    };
    stem.starts_with("factory-create-")
        || stem.rsplit_once(' ').is_some_and(|(name, id)| !name.is_empty() && is_uuid(id))
}

#[cfg(test)]
mod tests {
    use super::*;

    const NAMED: &str = "/slack/hello 123e4567-e89b-12d3-a456-426614174000.json";

    #[test]
    fn drafts_are_known_by_their_names() {
        for path in [
            "/a/draft.json",
            "/a/draft-2.json",
            "/a/create.json",
            "/a/wb-1700000000.json",
            "/a/factory-create-x.json",
            NAMED,
        ] {
            assert!(is_draft(path), "{path}");
        }
        for path in ["/drafts/a.json", "/a/draft.md", "/a/created.json", "/a/hello 123e4567.json"] {
            assert!(!is_draft(path), "{path}");
        }
    }

    #[test]
    fn only_creating_a_named_draft_goes_by_content() {
        let hash = Hash::of("{}");
        assert_eq!(identity("ws", NAMED, hash, true, "key").key, format!("ws:{NAMED}:{hash}"));
        assert_eq!(identity("ws", NAMED, hash, false, "key").key, "key");
        assert_eq!(identity("ws", "/a/draft.json", hash, true, "key").key, "key");
    }
}
