//! `--cache-max-size`: what is evicted, what never is, and that nobody can tell.

use std::fs::{self, File};

use relayfile_fixtures::{Fault, Profile};

use super::{fetch_count, files};
use crate::{
    fuse::{Beneath, mount_ready, needs_fuse},
    scene::{Scene, files_below, require_program, wait_until, writes},
};

/// Room for ten of the files.
const CACHE: [&str; 4] = ["--lazy", "**", "--cache-max-size", "1MiB"];

fn scene() -> (Scene, Beneath) {
    let scene = Scene::seeded(Profile::Go, files(50, 100_000, |n| format!("data/{n:02}")));
    let beneath = Beneath::of(&scene);
    (scene, beneath)
}

fn cached(beneath: &Beneath) -> Vec<String> {
    files_below(&beneath.path("data"))
}

#[test]
fn the_least_recently_used_go_and_no_later_run_deletes_them() {
    needs_fuse!();
    let (scene, beneath) = scene();
    let daemon = mount_ready(&scene, &CACHE);
    scene.shell("for name in data/*; do cat $name data/00; done > /dev/null").exits(0);
    let kept = cached(&beneath);
    assert!(
        kept.len() <= 10 && kept.contains(&"00".into()) && kept.contains(&"49".into()),
        "{kept:?}"
    );
    scene.assert_mirrored();
    scene.run(&["verify"]).exits(0);
    daemon.stop().exits(0);
    // Only a crash leaves it in doubt whether a missing file was evicted.
    let deleted = scene.files().remove(0);
    fs::remove_file(scene.path(&deleted)).unwrap();
    scene.sync();
    scene.assert_mirrored();
    assert_eq!((scene.remote_files().len(), scene.remote(&deleted)), (49, None));
}

#[test]
fn what_is_open_unsent_or_pinned_stays_and_the_state_says_that_it_is_too_much() {
    needs_fuse!();
    let (scene, beneath) = scene();
    let _daemon = mount_ready(&scene, &CACHE);
    scene.service.fail_when(writes, Fault::refuse(503, "down"));
    let open = File::open(scene.path("data/00")).unwrap();
    scene.run(&["ready", "data/01"]).exits(0);
    scene.write("data/02", vec![1; 2 << 20]);
    scene.shell("cat data/* > /dev/null").exits(0);
    wait_until("the rest has gone", || cached(&beneath) == ["00", "01", "02"]);
    scene.wait_state("it says so", |state| state["coverage"]["cacheOverSize"] == true);
    scene.run(&["status"]).says("over its size");
    drop(open);
    wait_until("the closed file goes", || cached(&beneath) == ["01", "02"]);
}

#[test]
fn a_file_that_was_fetched_again_merges_and_one_in_conflict_stays() {
    needs_fuse!();
    let scene = Scene::with(&[("data/merged", "1\n2\n3\n4\n5\n"), ("data/contested", "old\n")]);
    let beneath = Beneath::of(&scene);
    let _daemon = mount_ready(&scene, &["--lazy", "**", "--cache-max-size", "1"]);
    scene.shell("cat data/*").exits(0);
    wait_until("all are evicted", || cached(&beneath).is_empty());
    scene.service.fail_when(writes, Fault::refuse(503, "down"));
    scene.shell("echo 6 >> data/merged; echo ours > data/contested").exits(0);
    scene.put("data/merged", "0\n1\n2\n3\n4\n5\n");
    scene.put("data/contested", "theirs\n");
    wait_until("they meet", || scene.conflict_copies().len() == 1);
    scene.service.clear_faults();
    scene.wait_remote("data/merged", "0\n1\n2\n3\n4\n5\n6\n");
    wait_until("only the merged one goes", || cached(&beneath) == ["contested"]);
}

#[test]
fn a_file_that_is_larger_than_the_cache_is_fetched_once_and_read() {
    needs_fuse!();
    let scene = Scene::seeded(Profile::Go, files(1, 6 << 20, |_| "data/large".into()));
    let beneath = Beneath::of(&scene);
    let _daemon = mount_ready(&scene, &CACHE);
    assert!(
        fs::read(scene.path("data/large")).ok()
            == scene.service.get(&scene.remote_path("data/large"))
    );
    assert_eq!(fetch_count(&scene), 1);
    wait_until("it goes", || cached(&beneath).is_empty());
}

#[test]
fn an_evicted_file_looks_the_same_until_it_changes() {
    needs_fuse!();
    let (scene, beneath) = scene();
    let arguments = ["--lazy", "data/", "--cache-max-size", "1"];
    let daemon = mount_ready(&scene, &arguments);
    // A `chmod` after the upload would look like a rename for a while, and keep the file that long.
    scene.shell("umask 027; echo new > data/new; cat data/00 > /dev/null").exits(0);
    let look = || scene.shell("stat -c '%i %s %a %u %y %z' data/00 data/new").exits(0).stdout;
    let before = look();
    let is_same_once_evicted = || {
        wait_until("all are evicted", || cached(&beneath).is_empty());
        scene.service.clear_journal();
        assert_eq!((look(), fetch_count(&scene)), (before.clone(), 0));
    };
    is_same_once_evicted();
    let open = ["data/00", "data/new"].map(|name| File::open(scene.path(name)).unwrap());
    assert_eq!(look(), before);
    drop(open);
    is_same_once_evicted();
    daemon.stop().exits(0);
    let _daemon = mount_ready(&scene, &arguments);
    is_same_once_evicted();
    let modified = || fs::metadata(scene.path("data/new")).unwrap().modified().unwrap();
    let built = std::time::SystemTime::now();
    scene.put("data/new", "newer");
    wait_until("make would see the change", || modified() >= built);
}

/// The disk gives an evicted file's own number to the next file that is made.
#[test]
fn a_new_file_has_its_lasting_number_from_the_start() {
    needs_fuse!();
    let (scene, _) = scene();
    let daemon = mount_ready(&scene, &CACHE);
    let number = scene.shell("echo new > data/new; stat -c %i data/new").exits(0).stdout;
    daemon.stop().exits(0);
    let _daemon = mount_ready(&scene, &CACHE);
    assert_eq!(scene.shell("stat -c %i data/new").exits(0).stdout, number);
}

#[test]
fn git_sees_no_change_and_fetches_nothing() {
    needs_fuse!();
    if !require_program("git") {
        return;
    }
    let (scene, beneath) = scene();
    let daemon = mount_ready(&scene, &["--lazy", "**"]);
    // Git reads again whatever was written in the second of its index.
    let commit =
        "git init -q; git add data; git -c user.name=a -c user.email=a@example.com commit -qm a";
    scene
        .shell(&format!("echo .relay > .gitignore; {commit}; touch -d '1 minute' .git/index"))
        .exits(0);
    daemon.stop().exits(0);
    let _daemon = mount_ready(&scene, &["--lazy", "**", "--cache-max-size", "0"]);
    wait_until("all are evicted", || cached(&beneath).is_empty());
    scene.service.clear_journal();
    assert_eq!(scene.shell("git status --porcelain data").exits(0).stdout, "");
    assert_eq!(fetch_count(&scene), 0);
}
