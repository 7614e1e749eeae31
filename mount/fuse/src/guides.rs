//! The guides that a FUSE mount of the whole workspace shows to agents, where the service has none.

use relayfile_state::RelPath;
use relayfile_syncer::providers::is_provider_dir;

/// The one directory that exists only to hold a guide.
pub const SKILLS_DIR: &str = ".skills";

const WORKSPACE: &str = "\
# This workspace

Each top directory such as `linear/` or `github/` holds one provider's records, a file for each.
Its own `LAYOUT.md` lists what it has.

## Finding a record

- Start with the `_index.json` beside the records, if there is one. It has a row for each.
- A record is usually named `<title>__<id>.json`. For reading, `<id>.json` finds it too.
- A provider may offer the same records under `by-id/`, `by-title/`, `by-name/`, `by-state/<state>/`
  and `by-edited/<YYYY-MM-DD>/`. These are much quicker than a search of the whole tree.
- With `--lazy-repos`, the first look into `github/repos/<owner>/<name>/` can take a while.

## Changing one

Saving a record edits it at the provider, and deleting it can delete it there. A new file beside the
records asks the provider to create something, so keep scratch files elsewhere.
`relayfile-mount flush --delivered` says whether the providers took your changes.
";

const ACTIVITY: &str = "\
# Summarising recent activity

1. Read the digest for the period: `digests/today.md`, `digests/yesterday.md` or
   `digests/<YYYY-MM-DD>.md`. `relayfile digest rebuild --window today` writes one that is missing.
2. For more, narrow down by date in a provider's `_index.json` or `by-edited/`.
3. Open single records last. `LAYOUT.md` says how they are named.
";

const PROVIDER: &str = "
Look for `_index.json` and the `by-*` directories before opening records one by one.
To create something, save a draft such as `wb-<timestamp>.json` beside the records of its kind.
A `.schema.json` there, if the provider has one, says what the draft must hold.
";

/// The names of the guides in `dir`, and of the directory that leads to one.
pub fn names_in(dir: &RelPath) -> &'static [&'static str] {
    match dir.split() {
        ("", "") => &["LAYOUT.md", SKILLS_DIR],
        ("", SKILLS_DIR) => &["activity-summary.md"],
        ("", name) if is_provider_dir(name) => &["LAYOUT.md", ".layout.md"],
        _ => &[],
    }
}

/// The text of the guide in `dir`. A provider's names the subdirectories, which are sorted.
pub fn text(dir: &RelPath, subdirectories: impl Iterator<Item = String>) -> String {
    match dir.as_str() {
        "" => WORKSPACE.into(),
        SKILLS_DIR => ACTIVITY.into(),
        provider => {
            let list: String =
                subdirectories.map(|name| format!("- `{}/`\n", name.escape_debug())).collect();
            format!("# The records of {provider}\n\n{list}{PROVIDER}")
        }
    }
}
