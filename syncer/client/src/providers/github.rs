//! The layout below `/github/repos/<owner>/<name>`.

use relayfile_state::{RelPath, RemoteRoot};

/// Names that describe a folder, and so are never a command in it.
const AUXILIARY: [&str; 4] = ["_index.json", "LAYOUT.md", "digests", ".skills"];
const AUXILIARY_STEMS: [&str; 4] = [".schema", ".create.example", ".adapter", "partial"];

/// Where `--lazy-repos` applies, from the workspace's root.
const REPOSITORIES: [&str; 4] = ["github", "repos", "*", "*"];

/// The pattern for the repositories' files in a mirror of `root`.
pub(super) fn repositories_below(root: &str) -> Option<String> {
    let names: Vec<_> = root.split('/').filter(|name| !name.is_empty()).collect();
    let leads_there = names.iter().zip(&REPOSITORIES[..2]).all(|(name, wanted)| name == wanted);
    let rest = REPOSITORIES.iter().skip(names.len()).map(|name| format!("/{name}"));
    leads_there.then(|| rest.chain(["/**".into()]).collect())
}

/// `/github/repos/<owner>/<name>` and the rest, for a path below a repository.
pub fn split_repo(remote_path: &str) -> Option<(&str, &str)> {
    let (end, _) = remote_path.match_indices('/').nth(4)?;
    let (repo, below) = (&remote_path[..end], &remote_path[end + 1..]);
    repo.starts_with("/github/repos/").then_some((repo, below))
}

/// The repository, if `root` is exactly `/github/repos/OWNER/NAME/contents`.
pub fn repository_of_contents(root: &RemoteRoot) -> Option<RemoteRoot> {
    let (repository, below) = split_repo(root.as_str())?;
    RemoteRoot::new(repository).ok().filter(|_| below == "contents")
}

/// The repository that a directory is, or is in. Both are relative to the workspace's root.
pub fn repo_around(dir: &RelPath) -> Option<RelPath> {
    RelPath::new(&split_repo(&format!("/{dir}/"))?.0[1..]).ok()
}

/// Whether creating this file asks GitHub for an issue, a comment, a review, a reply or a merge.
/// What GitHub already has is named by its number.
pub fn is_command(remote_path: &str) -> bool {
    let Some((_, below)) = split_repo(remote_path) else { return false };
    let names: Vec<_> = below.split('/').collect();
    let is_new_comment = |name| !is_digits(name) && name != "meta";
    match names[..] {
        [.., name] if is_auxiliary(name) => false,
        ["issues", name] => !is_number(stem(name)),
        ["issues", issue, "comments", name] => is_item(issue) && is_new_comment(stem(name)),
        ["issues", issue, "comments", name, "meta.json"] => is_item(issue) && is_new_comment(name),
        ["pulls", pull, "merge.json"] => is_item(pull),
        ["pulls", pull, "reviews", name] => is_item(pull) && !is_digits(stem(name)),
        ["pulls", pull, "review-comments", comment, "replies", name] => {
            is_item(pull) && is_number(comment) && !is_digits(stem(name))
        }
        _ => false,
    }
}

fn stem(name: &str) -> &str {
    name.strip_suffix(".json").unwrap_or(name)
}

fn is_auxiliary(name: &str) -> bool {
    let stem = stem(name);
    AUXILIARY.contains(&name)
        || AUXILIARY_STEMS.contains(&stem)
        || stem.ends_with(".tmp")
        || stem.ends_with(".partial")
}

fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

fn is_number(text: &str) -> bool {
    is_digits(text) && !text.starts_with('0')
}

/// The folder of an issue or a pull request: `7`, or `7__its-title`.
fn is_item(name: &str) -> bool {
    let titled = name.split_once("__").filter(|(_, title)| !title.is_empty());
    is_number(titled.map_or(name, |(number, _)| number))
}

#[cfg(test)]
mod tests {
    use relayfile_engine::{config::Config, scope::Scope};

    use super::*;

    #[test]
    fn lazy_repositories_are_the_same_files_from_any_root() {
        for root in ["/", "/github", "/github/repos/o", "/github/repos/o/r/x", "/other"] {
            let config = Config {
                lazy_repos: true,
                ..Config::new("ws".into(), RemoteRoot::new(root).unwrap(), "/m".into(), "/s".into())
            };
            let scope = Scope::of(&config, crate::providers::CONVENTIONS);
            for file in ["f", "r/f", "repos/o/f", "repos/o/r/f", "github/repos/o/r/d/f"] {
                let expected = split_repo(&config.root.join(file)).is_some();
                assert_eq!(
                    scope.is_lazy(&RelPath::new(file).unwrap()),
                    expected,
                    "{file} below {root}"
                );
            }
        }
    }

    #[test]
    fn a_command_is_told_from_a_record() {
        for (below, command) in [
            ("issues/my-bug.json", true),
            ("issues/007", true),
            ("issues/7.json", false),
            ("issues/_index.json", false),
            ("issues/.schema.json", false),
            ("issues/x.partial.json", false),
            ("issues/1__x/comments/reply", true),
            ("issues/1/comments/reply/meta.json", true),
            ("issues/1/comments/09/meta.json", false),
            ("issues/1/comments/meta.json", false),
            ("issues/01/comments/reply.json", false),
            ("issues/1__/comments/reply.json", false),
            ("pulls/2/merge.json", true),
            ("pulls/2/merge", false),
            ("pulls/2__a__b/reviews/approve.json", true),
            ("pulls/2/reviews/03.json", false),
            ("pulls/2/review-comments/7/replies/r.json", true),
            ("pulls/2/review-comments/x/replies/r.json", false),
            ("src/issues/new.json", false),
        ] {
            assert_eq!(is_command(&format!("/github/repos/o/r/{below}")), command, "{below}");
        }
        assert!(!is_command("/gitlab/repos/o/r/issues/my-bug.json"));
    }
}
