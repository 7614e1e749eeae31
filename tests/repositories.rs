//! A cloned repository, mounted at its `contents` root.

mod heads;
mod migration;
mod names;
mod seed;
mod takeover;
mod writing;

use std::{collections::BTreeMap, fs, ops::Deref};

use relayfile_fixtures::{Config, Profile, Repository};

use crate::scene::{Mirror, Scene, wait_until};

const REPOSITORY: &str = "/github/repos/acme/app";
const OLD: &str = "0000000000000000000000000000000000000000";
const HEAD: &str = "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa";
const NEXT: &str = "bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb";
const ODD_NAME: &str = "app/[id]/a b+c@2.tsx";
const FILES: [(&str, &str); 5] = [
    ("README.md", "1\n2\n3\n4\n5\n"),
    ("src/app.ts", "app"),
    (ODD_NAME, "odd"),
    ("100%.txt", "percent"),
    ("empty", ""),
];

type Tree = BTreeMap<String, String>;

/// A scene whose mirror shows a clone.
struct Cloned {
    scene: Scene,
    repository: Repository,
}

impl Cloned {
    /// [`FILES`] at [`HEAD`], on the hosted service.
    fn new() -> Self {
        Self::on(Profile::Hosted)
    }

    fn on(config: impl Into<Config>) -> Self {
        let clone = Self::empty(config);
        clone.repository.import(HEAD, FILES);
        clone.repository.publish(HEAD);
        clone
    }

    /// Has enough files for the engine to ask for an export, and returns them.
    fn exportable(config: impl Into<Config>) -> (Self, Tree) {
        let mut files = tree(&[], &[]);
        files.extend((0..40).map(|n| (format!("lib/{n}"), format!("file {n}"))));
        let clone = Self::empty(config);
        clone.repository.import(HEAD, &files);
        clone.repository.publish(HEAD);
        (clone, files)
    }

    fn empty(config: impl Into<Config>) -> Self {
        let mut scene = Scene::on(config);
        let repository = Repository::new(scene.service.handle(), REPOSITORY);
        scene.mirror.root = repository.contents();
        Self { scene, repository }
    }

    fn peer(&self, name: &str) -> Mirror {
        let mut peer = self.scene.peer(name);
        peer.root = self.repository.contents();
        peer
    }

    /// Gives the mirror a token for `contents` alone, which reads neither the manifest nor the feed.
    fn scope_token(&mut self, action: &str) {
        let scope = format!("relayfile:fs:{action}:{}/**", self.root);
        self.scene.mirror.token = self.service.scoped_token(&[&scope]);
    }

    /// What the service has of a file at a commit.
    fn at(&self, name: &str, sha: &str) -> Option<String> {
        self.service.text(&self.repository.stored(name, sha))
    }

    fn wait_at(&self, name: &str, sha: &str, text: &str) {
        let what = format!("the service has {name} as {text:?}");
        wait_until(&what, || self.at(name, sha).as_deref() == Some(text));
    }

    /// The paths that mirrors have written or deleted, in order of name.
    fn written(&self) -> Vec<String> {
        let mut paths: Vec<_> = self.service.writes().into_iter().map(|it| it.path).collect();
        paths.sort();
        paths
    }

    /// The mirror holds `expected`, with no conflict, and has sent nothing.
    #[track_caller]
    fn assert_follows(&self, expected: &Tree) {
        assert_eq!(&tree_of(self), expected);
        assert_eq!((self.written(), self.conflict_copies()), (vec![], vec![]));
    }
}

impl Deref for Cloned {
    type Target = Scene;

    fn deref(&self) -> &Scene {
        &self.scene
    }
}

/// [`FILES`], with these written and those removed.
fn tree(written: &[(&str, &str)], removed: &[&str]) -> Tree {
    let kept = FILES.iter().chain(written).filter(|(name, _)| !removed.contains(name));
    kept.map(|(name, text)| (name.to_string(), text.to_string())).collect()
}

fn tree_of(mirror: &Mirror) -> Tree {
    let read = |name: String| Some((name.clone(), fs::read_to_string(mirror.path(&name)).ok()?));
    mirror.files().into_iter().filter_map(read).collect()
}

#[track_caller]
fn wait_tree(mirror: &Mirror, expected: &Tree) {
    wait_until(&format!("the mirror holds {expected:?}"), || tree_of(mirror) == *expected);
}
