//! What is lazy is listed and fetched when it is asked for, and then stays current.

use std::{collections::BTreeSet, fs};

use relayfile_fixtures::Profile;

use super::{ALL_LAZY, fetch_count, listed, tree};
use crate::{
    fuse::{Beneath, mount_ready, needs_fuse},
    scene::{Scene, wait_until},
};

#[test]
fn ready_lists_nothing_lazy_and_says_so() {
    for profile in Profile::ALL {
        let scene = tree(profile);
        scene.once(&["--lazy", "d*/", "--lazy", "!/d1/"]).exits(0);
        assert_eq!(scene.files().len(), 50, "{profile:?}");
        assert!(listed(&scene).iter().all(|dir| dir.is_empty() || dir.starts_with("d1")));
        assert_eq!(scene.state()["coverage"]["unlistedDirectories"], 9);
        scene.run(&["status"]).says("but for what is lazy").says("d*/: --lazy");
        scene.run(&["status", "d2/e0/002.md"]).says("has not been listed");
        scene.run(&["verify"]).exits(0).says("50 files");
        scene.sync();
        scene.assert_mirrored();
        assert!(scene.state()["coverage"].is_null() && scene.service.writes().is_empty());
    }
}

#[test]
fn a_token_that_may_read_nothing_is_never_ready() {
    let mut scene = tree(Profile::Go);
    scene.mirror.token = scene.service.scoped_token(&["relayfile:fs:read:/elsewhere/**"]);
    scene.once(&ALL_LAZY).exits(77);
}

#[test]
fn ready_of_a_path_keeps_it_current_across_runs() {
    let scene = tree(Profile::Go);
    scene.once(&ALL_LAZY).exits(0);
    scene.run(&["ready", "d1/e1"]).exits(0);
    assert_eq!(
        (scene.files().len(), listed(&scene)),
        (5, ["", "d1", "d1/e1"].map(String::from).into())
    );
    scene.put("d1/e1/sub/new.md", "new");
    scene.put("d1/e2/other.md", "other");
    scene.once(&ALL_LAZY).exits(0);
    assert_eq!((scene.files().len(), scene.read("d1/e1/sub/new.md").unwrap()), (6, "new".into()));
    scene.run(&["ready", "d1/nothing"]).exits(1).says("no such file");
    scene.run(&["wait", "--timeout", "30s", "d1/e2/o*.md"]).exits(0).says("d1/e2/other.md");
}

#[test]
fn new_files_are_sent_by_the_services_rules_and_overwrite_nothing_unseen() {
    let scene =
        Scene::with(&[("a/theirs", "theirs"), ("a/same", "same"), (".relayignore", "*.log\n")]);
    for (name, text) in [("a/theirs", "ours"), ("a/same", "same"), ("b/new", "new"), ("x.log", "")]
    {
        scene.write(name, text);
    }
    scene.once(&ALL_LAZY).exits(0);
    let written: Vec<_> = scene.service.writes().into_iter().map(|it| it.path).collect();
    assert_eq!(written, [scene.remote_path("b/new")]);
    assert_eq!((scene.remote("a/theirs").unwrap(), scene.keeps("ours")), ("theirs".into(), true));
}

#[test]
fn what_has_been_seen_stays_current_and_the_rest_costs_nothing() {
    needs_fuse!();
    let scene = tree(Profile::Go);
    let beneath = Beneath::of(&scene);
    let _daemon = mount_ready(&scene, &ALL_LAZY);
    assert_eq!(scene.read("d7/e0/007.md").unwrap(), "file 007\n");
    assert_eq!((listed(&scene).len(), fetch_count(&scene)), (3, 1));
    scene.shell("[ $(ls d7/e1 | wc -l) = 5 ]").exits(0);
    let tracked = scene.wait_state("it has listed", |it| it["trackedFiles"] == 10);
    for n in 0..50 {
        scene.put(&format!("d8/e8/{n}"), "elsewhere");
        scene.put(&format!("fresh/{n}/file"), "elsewhere");
    }
    scene.put("d7/e0/007.md", "edited");
    wait_until("the edit is on disk", || {
        fs::read(beneath.path("d7/e0/007.md")).unwrap() == b"edited"
    });
    scene.run(&["ready", "--current"]).exits(0);
    assert_eq!(scene.state()["trackedFiles"], tracked["trackedFiles"]);
    assert_eq!(scene.read("fresh/9/file").unwrap(), "elsewhere");
    (0..5).for_each(|n| scene.delete_remote(&format!("d7/e1/{n}17.md")));
    wait_until("the emptied directory goes", || !scene.has("d7/e1"));
}

#[test]
fn a_lost_cursor_has_only_what_was_seen_listed_again() {
    needs_fuse!();
    let scene = tree(Profile::Hosted);
    let daemon = mount_ready(&scene, &ALL_LAZY);
    assert!(scene.read("d7/e0/007.md").is_some());
    daemon.stop().exits(0);
    scene.put("d7/e0/007.md", "edited");
    scene.put("d7/e0/new.md", "new");
    scene.service.expire_cursors();
    scene.service.clear_journal();
    let _daemon = mount_ready(&scene, &ALL_LAZY);
    scene.run(&["ready", "--current"]).exits(0);
    assert_eq!(BTreeSet::from_iter(listed(&scene)), ["", "d7", "d7/e0"].map(String::from).into());
    scene.shell("cat d7/e0/007.md d7/e0/new.md").says("editednew");
}

#[test]
fn offline_what_is_cached_reads_and_the_rest_fails() {
    needs_fuse!();
    let scene = tree(Profile::Go);
    let arguments = ["--lazy", "**", "--timeout", "1s"];
    let daemon = mount_ready(&scene, &arguments);
    assert!(scene.read("d7/e0/007.md").is_some());
    daemon.stop().exits(0);
    scene.service.set_online(false);
    let _daemon = mount_ready(&scene, &arguments);
    scene.shell("cat d7/e0/007.md; ls d7/e0").says("file 007").says("107.md");
    for name in ["d7/e0/107.md", "d8/e0/008.md"] {
        assert_eq!(fs::read(scene.path(name)).unwrap_err().raw_os_error(), Some(libc::EIO));
    }
    scene.service.set_online(true);
    wait_until("it reads again", || fs::read(scene.path("d8/e0/008.md")).is_ok());
}

#[test]
fn the_brake_counts_files_that_were_never_listed() {
    needs_fuse!();
    let file = |n| (format!("d{}/{n:03}.md", n % 5), format!("file {n:03}\n").into());
    let scene = Scene::seeded(Profile::Go, (0..125).map(file));
    let _daemon = mount_ready(&scene, &ALL_LAZY);
    scene.shell("rm -r d1").exits(0);
    scene.run(&["flush"]).exits(0);
    assert_eq!(scene.remote_files().len(), 100);
    scene.shell("mv d2 moved").exits(0);
    scene.run(&["flush"]).exits(0);
    assert_eq!(scene.remote("moved/002.md").unwrap(), "file 002\n");
    scene.shell("rm -r *").exits(0);
    scene.run(&["flush"]).exits(1).says("mass delete");
    assert!(scene.remote_files().len() >= 50);
}

#[test]
fn a_seal_covers_what_is_not_on_disk() {
    let scene = tree(Profile::Hosted);
    let seal =
        ["--checkpoint-and-seal", "--checkpoint-session", "s", "--checkpoint-generation", "1"];
    let partial = ["--lazy", "d?/", "--exclude", "d1/"];
    scene.spawn(&[&seal[..], &partial].concat()).wait().exits(0).says("sealToken");
    assert_eq!(scene.files(), [""; 0]);
}

#[test]
fn flags_that_cannot_work_are_refused() {
    let scene = Scene::with(&[]);
    for (arguments, cause) in [
        (&["--lazy", "a["][..], "a["),
        (&["--exclude", "../up"], "outside"),
        (&["--fuse", "--lazy", "**", "--cache-max-size", "lots"], "512MiB"),
        (&["--lazy", "**", "--cache-max-size", "1G"], "needs FUSE"),
        (&["--fuse", "--cache-max-size", "1G"], "add --lazy"),
    ] {
        scene.spawn(arguments).wait().exits(2).says(cause);
    }
}
