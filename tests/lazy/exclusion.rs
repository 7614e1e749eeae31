//! `--exclude`, and adding or dropping it.

use std::fs;

use relayfile_fixtures::{Profile, Route};

use super::{listed, tree};
use crate::{
    fuse::{mount_ready, needs_fuse},
    scene::Scene,
};

#[test]
fn what_is_excluded_is_neither_listed_nor_fetched_nor_sent() {
    let scene = tree(Profile::Go);
    scene.write("d1/mine", "mine");
    scene.once(&["--exclude", "d1/", "--exclude", "002.md"]).exits(0);
    assert_eq!((scene.files().len(), scene.service.writes().len()), (450, 0));
    assert!(!listed(&scene).contains(&"d1".into()));
    let exports = scene.service.requests().into_iter().filter(|it| it.route == Route::Export);
    for export in exports {
        assert!(!scene.remote_path("d2/e0/002.md").starts_with(export.param("path").unwrap()));
    }
    scene.run(&["verify"]).exits(0);
    scene.run(&["status", "d1/mine"]).says("--exclude");
    scene.run(&["ready", "d1"]).exits(1).says("--exclude");
    scene.run(&["flush"]).exits(0).says("such as d1");
}

#[test]
fn dropping_it_sends_edits_and_deletes_nothing() {
    let names = ["x/removed", "x/edited", "x/outdated", "x/deleted"];
    let scene = Scene::with(&names.map(|name| (name, "old")));
    scene.sync();
    scene.once(&["--exclude", "x"]).exits(0);
    fs::remove_file(scene.path("x/removed")).unwrap();
    scene.write("x/edited", "ours");
    scene.put("x/outdated", "theirs");
    scene.delete_remote("x/deleted");
    scene.once(&["--exclude", "x"]).exits(0);
    assert_eq!(
        (scene.read("x/outdated").unwrap(), scene.service.writes().len()),
        ("old".into(), 0)
    );
    scene.sync();
    scene.assert_mirrored();
    let texts = names.map(|name| scene.read(name));
    assert_eq!(
        texts,
        [Some("old"), Some("ours"), Some("theirs"), None].map(|it| it.map(String::from))
    );
}

#[test]
fn a_mount_shows_none_of_it() {
    needs_fuse!();
    let scene = Scene::with(&[("a/x/1", "1"), ("a/2.iso", "2"), ("a/3", "3")]);
    let _daemon = mount_ready(&scene, &["--lazy", "**", "--exclude", "x/", "--exclude", "*.iso"]);
    scene.put("a/x/later", "");
    scene.put("a/later", "");
    scene.wait_local("a/later", "");
    assert_eq!(scene.shell("find a | sort").stdout, "a\na/3\na/later\n");
    scene.shell("rm -r a").exits(0);
    scene.run(&["flush"]).exits(0);
    assert_eq!(scene.remote_files(), ["a/2.iso", "a/x/1", "a/x/later"]);
}
