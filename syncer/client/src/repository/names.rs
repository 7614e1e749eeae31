//! How the service spells a cloned file: `contents/<escaped path>@<sha>.json`.

use crate::providers::github::repository_of_contents;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use relayfile_state::{InvalidPath, RelPath, RemoteRoot};

/// What the importer escapes, which is what JavaScript's `encodeURIComponent` does, less the slash.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'/')
    .remove(b'-')
    .remove(b'_')
    .remove(b'.')
    .remove(b'!')
    .remove(b'~')
    .remove(b'*')
    .remove(b'\'')
    .remove(b'(')
    .remove(b')');
/// Stands for the sha where none is known, and a name without a suffix would be misread.
const NO_SHA: &str = "local";

/// The `contents` directory of one repository. All paths here are whole remote paths.
#[derive(Debug, Clone)]
pub struct Contents {
    root: RemoteRoot,
    repository: RemoteRoot,
}

#[derive(Debug, PartialEq)]
pub struct Decoded<'a> {
    pub real: String,
    /// Nothing, for a name that stands for itself.
    pub sha: Option<&'a str>,
}

impl Contents {
    /// Nothing, unless `root` is exactly `/github/repos/OWNER/NAME/contents`.
    pub fn at(root: &RemoteRoot) -> Option<Self> {
        Some(Self { root: root.clone(), repository: repository_of_contents(root)? })
    }

    pub fn root(&self) -> &RemoteRoot {
        &self.root
    }

    pub fn repository(&self) -> &RemoteRoot {
        &self.repository
    }

    /// Where the manifest may be, in the order in which to look.
    pub fn manifests(&self) -> [String; 2] {
        [".relayfile/clone.json", "meta.json"].map(|name| self.repository.join(name))
    }

    pub fn holds(&self, path: &str) -> bool {
        self.root.strip(path).is_some()
    }

    /// The real path of a stored name, or why it can have none. As with upstream, a name without
    /// a suffix or with a bad escape stands for itself.
    pub fn decode<'a>(&self, stored: &'a str) -> Result<Decoded<'a>, String> {
        self.decode_at(stored, None)
    }

    /// Some importers store plain names, and `logo@2x.json` is then no copy of `logo`. So where the `head`
    /// is known, a suffix must look like it or like a commit.
    pub fn decode_at<'a>(
        &self,
        stored: &'a str,
        head: Option<&str>,
    ) -> Result<Decoded<'a>, String> {
        let is_a_head = |sha: &str| {
            sha == NO_SHA || head.is_none_or(|it| it.len() == sha.len()) || ends_in_commit(stored)
        };
        let suffixed = self.root.strip(stored).and_then(split_suffix).filter(|it| is_a_head(it.1));
        let Some((escaped, sha)) = suffixed.filter(|(escaped, _)| is_well_escaped(escaped)) else {
            return Ok(Decoded { real: stored.into(), sha: None });
        };
        let names: Vec<_> = escaped.split('/').map(unescape).collect::<Result<_, _>>()?;
        Ok(Decoded { real: self.root.join(&names.join("/")), sha: Some(sha) })
    }

    /// The stored name for a new file, which decodes to `real` again.
    pub fn encode(&self, real: &str, head: Option<&str>) -> String {
        let tail = self.root.strip(real).unwrap_or_default();
        match head.or(split_suffix(tail).map(|_| NO_SHA)) {
            Some(sha) => {
                self.root.join(&format!("{}@{sha}.json", utf8_percent_encode(tail, ESCAPED)))
            }
            None => real.into(),
        }
    }
}

/// The escaped path and the sha.
pub fn split_suffix(stored: &str) -> Option<(&str, &str)> {
    stored.strip_suffix(".json")?.rsplit_once('@').filter(|(_, sha)| !sha.contains('/'))
}

/// Whether a name that the service has not vouched for is a stored one, unlike `icon@2x.json`.
pub fn ends_in_commit(name: &str) -> bool {
    let is_commit = |sha: &str| sha.len() >= 40 && sha.bytes().all(|it| it.is_ascii_hexdigit());
    split_suffix(name).is_some_and(|(_, sha)| is_commit(sha))
}

fn is_well_escaped(text: &str) -> bool {
    let has_digits = |rest: &str| rest.bytes().take(2).filter(u8::is_ascii_hexdigit).count() == 2;
    text.split('%').skip(1).all(has_digits)
}

fn unescape(segment: &str) -> Result<String, String> {
    let name = percent_decode_str(segment)
        .decode_utf8()
        .map_err(|_| "its real name is not valid UTF-8".to_owned())?;
    let fault = match RelPath::new(&name) {
        _ if name.contains('/') => "a segment of it holds a slash".into(),
        Ok(path) if path.is_root() => InvalidPath::Traversal.to_string(),
        // The engine shortens a long name.
        Ok(_) | Err(InvalidPath::NameTooLong | InvalidPath::TooLong) => return Ok(name.into()),
        Err(fault) => fault.to_string(),
    };
    Err(format!("its real name cannot be used: {fault}"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const ROOT: &str = "/github/repos/acme/app/contents";

    fn contents() -> Contents {
        Contents::at(&RemoteRoot::new(ROOT).unwrap()).unwrap()
    }

    #[test]
    fn only_a_repositorys_contents_directory_is_translated() {
        for root in [
            "/github/repos/acme/app",
            "/github/repos/acme/contents",
            "/github/repos/acme/app/contents/src",
            "/github/repos/acme/app/contents/contents",
            "/gitlab/repos/acme/app/contents",
        ] {
            assert!(Contents::at(&RemoteRoot::new(root).unwrap()).is_none(), "{root}");
        }
    }

    #[test]
    fn each_stored_name_has_its_real_one_or_none() {
        for (stored, real) in [
            ("a%20b/%5Bid%5D.tsx@1.json", Some("a b/[id].tsx")),
            ("a b+c@2.tsx@1.json", Some("a b+c@2.tsx")),
            ("100%2525@1.json", Some("100%25")),
            ("a%20b.txt", Some("a%20b.txt")),
            ("@types/package.json", Some("@types/package.json")),
            ("100%.txt@1.json", Some("100%.txt@1.json")),
            ("%2E%2E/x@1.json", None),
            ("a%2Fb@1.json", None),
            ("a/%2Erelay/x@1.json", None),
            ("a/@1.json", None),
            ("%FF@1.json", None),
            ("%00@1.json", None),
        ] {
            let decoded = contents().decode(&format!("{ROOT}/{stored}")).ok().map(|it| it.real);
            assert_eq!(decoded, real.map(|real| format!("{ROOT}/{real}")), "{stored}");
        }
    }

    #[test]
    fn a_new_file_is_spelled_as_the_importer_would() {
        let stored = contents().encode(&format!("{ROOT}/a b/n+@!'(é).ts"), Some("1"));
        assert_eq!(stored, format!("{ROOT}/a%20b/n%2B%40!'(%C3%A9).ts@1.json"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_new_file_decodes_to_its_own_name(tail in "(/a(@|%|%41|é| |\\.json){0,4}){1,3}", head in prop::option::of("[0-9a-f]{4}")) {
            let real = format!("{ROOT}{tail}");
            let stored = contents().encode(&real, head.as_deref());
            prop_assert_eq!(contents().decode(&stored).unwrap().real, real);
        }
    }
}
