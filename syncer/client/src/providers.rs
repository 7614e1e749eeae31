//! What a path's name means on a workspace that providers such as GitHub or Linear fill.
//!
//! These are conventions of the service and of its command line. All are pure functions of names.

pub mod drafts;
pub mod github;

use relayfile_engine::conventions::Conventions;
use relayfile_state::RelPath;

/// The top directories that the service's adapters fill, less those that a source tree may well have.
const PROVIDERS: &str = "airtable asana calendly clickup confluence discord dropbox fathom freshdesk \
    github gitlab gmail google-calendar google-drive granola hubspot intercom jira linear mailgun \
    mixpanel notion onedrive pipedrive reddit salesforce sendgrid sharepoint shopify slack stripe \
    teams trello twilio zendesk";
const ALIAS_FOLDERS: [&str; 5] = ["by-id", "by-title", "by-name", "by-state", "by-edited"];
const DIGESTS: [&str; 4] = ["today", "yesterday", "this-week", "last-week"];

/// What the engine needs to know of all this.
pub const CONVENTIONS: Conventions = Conventions {
    is_record,
    is_request,
    takes_commands,
    is_alias,
    is_lasting_dir: is_provider_dir,
    is_generated,
    identity: drafts::identity,
    repository_of: |path| Some(github::split_repo(path)?.0),
    repositories_below: github::repositories_below,
    is_clone: |root| github::repository_of_contents(root).is_some(),
};

fn is_request(remote_path: &str) -> bool {
    drafts::is_draft(remote_path) || github::is_command(remote_path)
}

/// Whether a path of the workspace is a provider's top directory, or below one.
pub fn is_provider_dir(remote_path: &str) -> bool {
    let top = remote_path.split('/').find(|name| !name.is_empty());
    PROVIDERS.split(' ').any(|provider| Some(provider) == top)
}

/// Whether a new file at this path is a command to a provider, as it is not among a repository's files.
pub fn takes_commands(remote_path: &str) -> bool {
    let is_source =
        github::split_repo(remote_path).is_some_and(|(_, it)| it.starts_with("contents/"));
    is_provider_dir(remote_path) && !is_source
}

/// Whether deleting the file deletes something at a provider.
fn is_record(remote_path: &str) -> bool {
    remote_path.ends_with(".json") && takes_commands(remote_path) && !is_request(remote_path)
}

/// `42.json`, for `fix-bug__42.json`.
pub fn name_by_id(name: &str) -> Option<&str> {
    let (title, short) = name.rsplit_once("__")?;
    (!title.is_empty() && !short.is_empty() && !short.starts_with('.')).then_some(short)
}

/// Whether an absent name may stand for a record. Elsewhere two underscores mean nothing.
pub fn may_be_id(dir: &RelPath, name: &str) -> bool {
    is_provider_dir(dir.as_str()) || name.ends_with(".json")
}

/// Whether the path is a second name of a record, which the service may drop without an event.
fn is_alias(remote_path: &str) -> bool {
    remote_path.split('/').any(|name| ALIAS_FOLDERS.contains(&name))
}

/// Whether the `relayfile` command line writes this file for a mirror's readers. Other files in the
/// same folders are somebody's work.
pub fn is_generated(path: &RelPath) -> bool {
    let is_day = |stem: &str| stem.len() == 10 && stem.parse::<jiff::civil::Date>().is_ok();
    match path.split() {
        ("", "_PERMISSIONS.md") | (".skills", "activity-summary.md") => true,
        ("digests", name) => {
            name.strip_suffix(".md").is_some_and(|stem| DIGESTS.contains(&stem) || is_day(stem))
        }
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn path(text: &str) -> RelPath {
        RelPath::new(text).unwrap()
    }

    #[test]
    fn only_the_command_lines_own_names_are_generated() {
        for name in [".skills/activity-summary.md", "digests/today.md", "digests/2026-02-28.md"] {
            assert!(is_generated(&path(name)), "{name}");
        }
        for name in [".skills/mine.md", "digests/sha.rs", "a/digests/today.md", "today.md"] {
            assert!(!is_generated(&path(name)), "{name}");
        }
    }

    #[test]
    fn an_id_is_what_follows_the_last_two_underscores() {
        assert_eq!(name_by_id("fix__v1.2__42.json"), Some("42.json"));
        assert_eq!(name_by_id("thread__01H"), Some("01H"));
        for name in ["42.json", "__init__.py", "__42.json", "a__", "a__.json"] {
            assert_eq!(name_by_id(name), None, "{name}");
        }
    }
}
