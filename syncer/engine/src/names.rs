//! From the service's paths to the disk's and back, and the remote paths that have no place on disk.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
};

use relayfile_state::{Hash, MAX_NAME_BYTES, RelPath, RemoteRoot, index::Batch};

use crate::policy::refusal;

/// Upstream shortens a longer name to this, keeping an extension of up to the second length.
const SHORT_NAME_BYTES: usize = 220;
const MAX_EXTENSION_BYTES: usize = 32;

/// A short name is upstream's, and is cut at a character's edge within 220 bytes.
const MIN_SHORT_NAME_BYTES: usize = 217;
const MARK: &str = "~rf-";

#[derive(Debug)]
pub struct Names {
    root: RemoteRoot,
    credential_files: BTreeSet<RelPath>,
    remote_by_local: BTreeMap<String, String>,
    local_by_remote: BTreeMap<String, String>,
    skipped: BTreeMap<String, String>,
    changes: Batch,
}

impl Names {
    pub fn new(
        root: RemoteRoot,
        aliases: BTreeMap<String, String>,
        skipped: BTreeMap<String, String>,
    ) -> Self {
        let local_by_remote =
            aliases.iter().map(|(local, remote)| (remote.clone(), local.clone())).collect();
        let (credential_files, changes) = Default::default();
        Self { root, credential_files, remote_by_local: aliases, local_by_remote, skipped, changes }
    }

    /// Gives the service's files no place at these paths.
    pub fn sparing(self, credential_files: &BTreeSet<RelPath>) -> Self {
        Self { credential_files: credential_files.clone(), ..self }
    }

    /// Where a remote path belongs, or why it has no place; nothing, for a path outside the root.
    pub fn local(&mut self, remote: &str) -> Option<Result<RelPath, String>> {
        let tail = self.root.strip(remote)?;
        Some(self.place(tail))
    }

    fn place(&mut self, tail: &str) -> Result<RelPath, String> {
        if tail.is_empty() {
            return Err("the remote root is itself a file; mount its directory".into());
        }
        let spelled = if tail.len() < MIN_SHORT_NAME_BYTES {
            Cow::Borrowed(tail)
        } else {
            tail.split('/')
                .map(|name| self.spell(name))
                .collect::<Result<Vec<_>, _>>()?
                .join("/")
                .into()
        };
        let path = RelPath::new(&spelled).map_err(|error| error.to_string())?;
        refusal(&path, &self.credential_files).map_or(Ok(path), |why| Err(why.to_string()))
    }

    fn spell(&mut self, name: &str) -> Result<String, String> {
        if let Some(local) = self.local_by_remote.get(name) {
            return Ok(local.clone());
        }
        let local = if name.len() > MAX_NAME_BYTES { short_name(name) } else { name.to_owned() };
        if self.remote_by_local.contains_key(&local) {
            return Err("its name on disk is taken by the short form of another name".into());
        }
        // A name that only looks like a short form is claimed too, so that no long one takes it later.
        if local.contains(MARK) && local.len() >= MIN_SHORT_NAME_BYTES {
            self.alias(&local, name);
        }
        Ok(local)
    }

    pub fn remote(&self, path: &RelPath) -> String {
        if self.remote_by_local.is_empty() {
            return self.root.join(path.as_str());
        }
        let remote_name = |name| self.remote_by_local.get(name).map_or(name, String::as_str);
        self.root.join(&path.as_str().split('/').map(remote_name).collect::<Vec<_>>().join("/"))
    }

    /// Keeps the short names under which upstream's binary has already placed a file.
    pub fn adopt_spelling(&mut self, remote_path: &str, local_path: &str) {
        let names =
            self.root.strip(remote_path).unwrap_or_default().split('/').zip(local_path.split('/'));
        for (remote, local) in
            names.filter(|(remote, local)| remote != local && short_name(remote) == *local)
        {
            self.alias(local, remote);
        }
    }

    pub fn into_aliases(self) -> BTreeMap<String, String> {
        self.remote_by_local
    }

    fn alias(&mut self, local: &str, remote: &str) {
        self.remote_by_local.insert(local.into(), remote.into());
        self.local_by_remote.insert(remote.into(), local.into());
        self.changes.aliases.insert(local.into(), remote.into());
    }

    pub fn skipped(&self) -> &BTreeMap<String, String> {
        &self.skipped
    }

    /// Records why a remote path is left out, or that it no longer is.
    pub fn set_skipped(&mut self, remote: &str, reason: Option<String>) {
        if self.skipped.get(remote) == reason.as_ref() {
            return;
        }
        match &reason {
            Some(reason) => self.skipped.insert(remote.into(), reason.clone()),
            None => self.skipped.remove(remote),
        };
        self.changes.skipped.insert(remote.into(), reason);
    }

    pub fn has_changes(&self) -> bool {
        !self.changes.skipped.is_empty() || !self.changes.aliases.is_empty()
    }

    pub fn take_changes(&mut self) -> Batch {
        std::mem::take(&mut self.changes)
    }
}

/// Where upstream puts a path below the root.
pub fn short_path(path: &str) -> String {
    path.split('/').map(short_name).collect::<Vec<_>>().join("/")
}

/// Upstream's name on disk for one segment of a path.
pub fn short_name(name: &str) -> String {
    if name.len() <= SHORT_NAME_BYTES {
        return name.to_owned();
    }
    let dot = name.rfind('.').filter(|&dot| name.len() - dot <= MAX_EXTENSION_BYTES);
    let tail = format!("~rf-{}{}", Hash::of(name).short(), dot.map_or("", |dot| &name[dot..]));
    format!("{}{tail}", &name[..name.floor_char_boundary(SHORT_NAME_BYTES - tail.len())])
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use relayfile_state::Hash;

    use super::*;

    fn names() -> Names {
        Names::new(RemoteRoot::new("/root").unwrap(), BTreeMap::new(), BTreeMap::new())
    }

    #[test]
    fn a_name_stays_exact_up_to_the_limit_and_is_short_beyond_it() {
        let mut names = names();
        let exact = "n".repeat(255);
        assert_eq!(names.local(&format!("/root/{exact}")).unwrap().unwrap().as_str(), exact);
        let long = format!("{}.md", "é".repeat(200));
        let dir = names.local(&format!("/root/{long}/a")).unwrap().unwrap().parent();
        assert_eq!(dir.as_str(), format!("{}~rf-{}.md", "é".repeat(90), Hash::of(&long).short()));
        assert_eq!(names.remote(&dir.join("new").unwrap()), format!("/root/{long}/new"));
    }

    #[test]
    fn two_remote_names_never_share_one_on_disk() {
        let long = "n".repeat(300);
        for pair in [[long.clone(), short_name(&long)], [short_name(&long), long.clone()]] {
            let mut names = names();
            assert_eq!(
                pair.map(|name| names.local(&format!("/root/{name}")).unwrap().is_ok()),
                [true, false]
            );
        }
    }

    #[test]
    fn unsafe_paths_have_no_place_and_foreign_ones_are_not_ours() {
        for remote in [
            "/root",
            "/root/../x",
            "/root/a\0",
            "/root/a/.relay/x",
            "/root//a",
            "/root/.git/hooks/x",
            "/root/app/.git/config",
            "/root/app/.git",
            "/root/a/.HG/hgrc",
        ] {
            assert!(names().local(remote).unwrap().is_err(), "{remote:?}");
        }
        assert!(names().local("/root-sibling/a").is_none());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_placed_path_maps_back_exactly(tail in "(/([aé.~\\x00]{0,3}|[aé.]{200,260})){1,4}") {
            let (mut names, remote) = (names(), format!("/root{tail}"));
            if let Some(Ok(path)) = names.local(&remote) {
                prop_assert_eq!(names.remote(&path), remote);
            }
        }
    }
}
