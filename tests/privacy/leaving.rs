//! What stays local with no flag, and how it is released.

use super::{SECRET, assert_private, holders, private_key};
use crate::scene::{Scene, require_root};

#[test]
fn credentials_stay_and_are_named_until_they_are_added() {
    for has_daemon in [false, true] {
        let scene = Scene::with(&[(".npmrc", "fund=false\n")]);
        scene.sync();
        let _daemon = has_daemon.then(|| scene.daemon(&[]));
        [".env", "app/.aws/credentials"].iter().for_each(|name| scene.write(name, SECRET));
        scene.write("app/deploy", private_key());
        scene.write(".env.example", "KEY=");
        scene.append(".npmrc", "audit=false\n");
        scene.run(&["flush"]).exits(0).says(".env: it looks like a credential").says("app/deploy");
        scene.run(&["verify"]).exits(0).says("app/deploy");
        scene.run(&["status", "app/deploy"]).says("add PATH");
        assert_eq!(scene.remote_files(), [".env.example", ".npmrc"]);
        assert_eq!(scene.remote(".npmrc").unwrap(), "fund=false\naudit=false\n");

        scene.run(&["add", "app", ".env"]).exits(0).says("1 file");
        scene.run(&["flush"]).exits(0);
        assert_eq!(holders(&scene, SECRET), [".env"], "a directory releases no credential");
    }
}

#[test]
fn add_releases_what_a_rule_keeps_and_refuses_what_never_leaves() {
    let scene = Scene::with(&[(".relayignore", "out/\nlogs/*\n")]);
    scene.sync();
    for name in ["out/a", "out/deep/b", "logs/1", "logs/2", "app/.git/config"] {
        scene.write(name, "text");
    }
    scene.run(&["add", "out/deep/b", "logs"]).exits(0).says("3 files");
    for (path, cause) in [("app/.git", "version control"), ("typo", "no such")] {
        scene.run(&["add", path]).exits(1).says(cause);
    }
    scene.once(&["--ignore", "!.git", "--ignore", "!app/.git/config"]).exits(0);
    assert_eq!(scene.remote_files(), [".relayignore", "logs/1", "logs/2", "out/deep/b"]);
    scene.once(&["--ignore", "!out/a"]).exits(0);
    assert_eq!(scene.remote("out/a").unwrap(), "text");
}

#[test]
fn a_file_outlives_the_rule_that_kept_it_even_if_it_was_never_seen() {
    let scene = Scene::with(&[("d/.relayignore", "private*\n")]);
    scene.sync();
    ["d/private.yml", "d/private/a"].iter().for_each(|name| scene.write(name, SECRET));
    scene.delete_remote("d/.relayignore");
    // This fetches, and need not scan first.
    scene.run(&["ready", "--current"]).exits(0);
    assert!(!scene.has("d/.relayignore"));
    scene.run(&["flush"]).exits(1).says("d/private.yml").says("add PATH").says(".relayignore");
    scene.run(&["verify"]).exits(1).says("d/private");
    scene.write(".relayignore", "private*\n");
    scene.run(&["flush"]).exits(0);
    assert_private(&scene);
}

#[test]
fn a_peers_file_of_the_same_name_opens_no_way() {
    for (name, was_here) in [("private.yml", true), ("private.yml", false), (".env", true)] {
        let scene = Scene::with(&[(".relayignore", "private.yml\n")]);
        scene.sync();
        was_here.then(|| scene.write(name, SECRET));
        scene.put(name, "key: changeme\n");
        scene.sync();
        scene.run(&["flush", "--conflicts", "both"]).exits(was_here.into());
        scene.delete_remote(".relayignore");
        scene.write(name, SECRET);
        scene.once(&[]).exits(1).says("edits stay here");
        assert!(!scene.run(&["diff"]).output().contains(SECRET));
        assert_private(&scene);
        scene.run(&["add", name]).exits(0);
        scene.sync();
        assert_eq!(holders(&scene, SECRET), [name]);
    }
}

#[test]
fn a_rule_and_a_file_that_come_in_one_bootstrap_came_together() {
    let scene = Scene::with(&[("d/-private", "changeme"), ("d/.relayignore", "-private\n")]);
    scene.sync();
    scene.write("d/-private", SECRET);
    scene.run(&["flush"]).exits(1);
    assert_private(&scene);
}

#[test]
fn a_temporary_waits_for_the_flush_and_goes_by_the_name_that_it_stands_for() {
    let scene = Scene::with(&[(".relayignore", "private.yml\n")]);
    let _daemon = scene.daemon(&[]);
    [".env.tmp-1", "private.yml.tmp"].iter().for_each(|name| scene.write(name, SECRET));
    ["results.tmp", "data.tmp/rows.csv"].iter().for_each(|name| scene.write(name, "work"));
    scene.wait_remote("data.tmp/rows.csv", "work");
    scene.run(&["status", "results.tmp"]).says("waits for a flush");
    assert_eq!(scene.remote("results.tmp"), None);
    scene.run(&["flush"]).exits(0);
    assert_eq!(scene.remote_files(), [".relayignore", "data.tmp/rows.csv", "results.tmp"]);
}

#[test]
fn a_rule_that_cannot_match_holds_new_files_back() {
    let scene = Scene::with(&[]);
    scene.write(".relayignore", "secret[.yml\n");
    scene.write("secret[.yml", SECRET);
    scene.once(&[]).exits(1).says("unclosed [");
    assert_private(&scene);
}

#[test]
fn a_conflict_copy_is_no_more_open_than_its_path_and_gets_its_mode_back() {
    if !require_root() {
        return;
    }
    let names = ["closed/deep/a", "group/a", "open/a"];
    let scene = Scene::with(&names.map(|name| (name, "base\n")));
    scene.sync();
    scene.shell("chmod 700 closed; chmod 750 group; chmod 664 closed/deep/a group/a open/a");
    for name in names {
        scene.write(name, SECRET);
        scene.put(name, "theirs\n");
    }
    scene.sync();
    let modes = scene.shell("find .relay/conflicts -type f | sort | xargs stat -c %a").stdout;
    assert_eq!(modes, "600\n660\n664\n");
    scene.run(&["resolve", "--keep", "local", "--all"]).exits(0);
    assert_eq!(scene.shell(&format!("stat -c %a {}", names.join(" "))).stdout, "664\n".repeat(3));
}

#[test]
fn a_mirror_without_a_memory_sends_nothing_that_its_former_rules_kept() {
    let scene = Scene::with(&[(".relayignore", "*.{key,cfg}\n")]);
    scene.once(&["--ignore", "by-flag"]).exits(0);
    // As version 0.1 leaves a mirror.
    scene.shell(&format!("rm {}/*/kept-v1.jsonl", scene.state_dir.display()));
    ["a.cfg", "b.tmp", "c.tmp/d", "by-flag"].iter().for_each(|name| scene.write(name, SECRET));
    ["new", "node_modules/m"].iter().for_each(|name| scene.write(name, "text"));
    scene.once(&["--ignore="]).exits(1).says("4 paths");
    assert_eq!(scene.remote_files(), [".relayignore", "new"]);
}
