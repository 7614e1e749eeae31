//! The first sync: the tar, what stands in for it, and the manifest's promises.

use std::os::unix::fs::PermissionsExt;

use relayfile_fixtures::{Fault, Gate, Route};
use serde_json::json;

use super::*;
use crate::scene::{fetches, numbered, require_fuse};

#[test]
fn a_large_clone_comes_from_one_tar_and_a_restart_fetches_nothing() {
    let clone = Cloned::new();
    clone.repository.import(HEAD, numbered(1200));
    clone.sync();
    assert_eq!(clone.files().len(), 1200 + FILES.len());
    assert_eq!(clone.read("d/1199").unwrap(), "genuine 1199");
    assert_eq!([Route::Export, Route::BulkRead].map(|it| clone.service.count(it)), [1, 0]);
    assert!(clone.service.requests().len() <= 15, "{}", clone.service.requests().len());
    clone.service.clear_journal();
    clone.sync();
    assert!(clone.service.sent_paths().iter().all(|path| !path.starts_with(&clone.root)));
}

#[test]
fn a_tar_that_is_refused_or_wrong_gives_way_to_reads() {
    for fault in [
        Fault::refuse(400, "bad"),
        Fault::refuse(403, "no"),
        Fault::refuse(404, "route not found"),
        Fault::refuse(413, "too large"),
        Fault::refuse(500, "broken"),
        Fault::Cut,
        Fault::raw(200, ""),
        Fault::raw(200, "[]"),
        Fault::rewrite(|tar| tar.replace("percent", "PERCENT")),
        Fault::endless("", "a"),
        Fault::Stall(Gate::default()),
    ] {
        let (clone, files) = Cloned::exportable(Profile::Hosted);
        clone.service.fail(Route::Export, fault);
        clone.sync();
        clone.assert_follows(&files);
        assert_eq!(clone.service.count(Route::Export), 1);
    }
}

#[test]
fn every_kind_of_service_gives_the_same_tree() {
    let unhashed = Config { hashes: false, ..Profile::Hosted.into() };
    let gzipped = Config { always_gzip: true, ..Profile::Hosted.into() };
    for config in Profile::ALL.map(Config::from).into_iter().chain([unhashed, gzipped]) {
        let has_tar = config.hosted && config.export && config.hashes;
        let (clone, files) = Cloned::exportable(config);
        clone.sync();
        clone.assert_follows(&files);
        assert!(!has_tar || clone.service.count(Route::BulkRead) == 0);
    }
}

#[test]
fn the_head_is_the_manifests_and_without_one_the_newest_import_counts() {
    let clone = Cloned::empty(Profile::Hosted);
    clone.repository.import(OLD, [("only-old", "kept")]);
    clone.repository.import(HEAD, FILES);
    clone.repository.import(NEXT, [("README.md", "later"), ("only-later", "given up")]);
    clone.sync();
    clone.assert_follows(&tree(
        &[("README.md", "later"), ("only-old", "kept"), ("only-later", "given up")],
        &[],
    ));
    clone.service.put(&format!("{REPOSITORY}/meta.json"), json!({ "head_sha": HEAD }).to_string());
    clone.sync();
    clone.assert_follows(&tree(&[("only-old", "kept")], &[]));
}

#[test]
fn a_manifest_that_cannot_be_read_just_now_is_not_taken_for_missing() {
    let clone = Cloned::new();
    clone.repository.import(NEXT, [("README.md", "unpublished")]);
    let is_manifest =
        |request: &relayfile_fixtures::Request| request.path().ends_with("clone.json");
    clone.service.delete(&format!("{REPOSITORY}/meta.json"));
    clone.service.fail_next(3, is_manifest, Fault::refuse(503, "busy"));
    clone.sync();
    clone.assert_follows(&tree(&[], &[]));
}

#[test]
fn a_complete_clone_shows_its_head_alone_and_is_not_ready_while_short() {
    let clone = Cloned::new();
    clone.repository.import(NEXT, [("README.md", "other"), ("gone", "other")]);
    clone.repository.publish_complete(HEAD, FILES.len() + 1);
    clone.once(&[]).exits(1).says("expects 6 files, and the service has 5");
    assert!(!clone.is_ready());
    clone.repository.import(HEAD, [("a", "late"), ("b", "one more than promised")]);
    clone.sync();
    clone.assert_follows(&tree(&[("a", "late"), ("b", "one more than promised")], &[]));
}

#[test]
fn deleting_from_a_complete_clone_stops_neither_this_mirror_nor_a_new_one() {
    let clone = Cloned::new();
    clone.repository.publish_complete(HEAD, FILES.len());
    clone.sync();
    clone.shell("rm README.md");
    clone.sync();
    clone.once(&["--full-reconcile"]).exits(0);
    let fresh = clone.peer("fresh");
    fresh.sync();
    assert_eq!(tree_of(&fresh), tree(&[], &["README.md"]));
}

#[test]
fn modes_and_symlinks_come_from_the_listing() {
    let clone = Cloned::on(Config { symlinks: true, ..Profile::Hosted.into() });
    let stored = |name| clone.repository.stored(name, HEAD);
    clone.service.put_with_mode(&stored("run.sh"), "#!/bin/sh\n", 0o755);
    clone.service.put_symlink(&stored("src/link"), "../README.md");
    clone.service.put_symlink(&stored("out"), "../outside");
    clone.sync();
    assert_eq!(clone.path("run.sh").metadata().unwrap().permissions().mode() & 0o777, 0o755);
    assert_eq!(fs::read_link(clone.path("src/link")).unwrap().to_str(), Some("../README.md"));
    assert_eq!((clone.has("out"), clone.skipped().len()), (false, 1));
}

#[test]
fn a_lazy_clone_starts_empty_and_fetches_what_is_asked_for() {
    let clone = Cloned::new();
    let _daemon = clone.daemon(&["--lazy-repos"]);
    assert_eq!(clone.files(), [""; 0]);
    clone.run(&["ready", clone.path(ODD_NAME).to_str().unwrap(), "--wait"]).exits(0);
    assert_eq!(clone.files(), [ODD_NAME]);
}

#[test]
fn fuse_lists_real_names_before_the_files_arrive() {
    if !require_fuse() {
        return;
    }
    let (clone, gate) = (Cloned::new(), Gate::default());
    let root = clone.root.clone();
    let is_content =
        move |it: &_| fetches(it) && (it.route != Route::Read || it.path().starts_with(&root));
    clone.service.fail_when(is_content, Fault::Hang(gate.clone()));
    let _daemon = clone.spawn(&["--mode", "fuse"]);
    wait_until("it is mounted", || clone.is_mounted());
    clone.shell("ls app/*").says("a b+c@2.tsx");
    gate.open();
    clone.shell("test \"$(cat src/app.ts)\" = app; mv src/app.ts 'src/main 2.ts'");
    clone.wait_at("src/main 2.ts", HEAD, "app");
    wait_until("the old name has gone", || clone.at("src/app.ts", HEAD).is_none());
}
