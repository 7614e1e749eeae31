//! A branch keeps an agent's work on the service, apart from the workspace, until it is published.

mod crowd;
mod sharing;
mod trouble;

use serde_json::Value;

use crate::scene::{Mirror, Scene, faces, require_fuse, wait_until};

const FIX: [&str; 2] = ["--branch", "fix"];

/// Ten lines, of which some are replaced.
fn lines(edits: &[(usize, &str)]) -> String {
    let line = |n| edits.iter().find(|it| it.0 == n).map_or(format!("line {n}"), |it| it.1.into());
    (0..10).map(|n| line(n) + "\n").collect()
}

/// A fresh sandbox on the branch, which has just become ready.
#[track_caller]
fn desk(scene: &Scene) -> Mirror {
    let mirror = scene.peer(&format!("desk-{}", fastrand::u32(..)));
    mirror.once(&FIX).exits(0);
    mirror
}

fn listed(mirror: &Mirror) -> Vec<String> {
    let summary = |line| {
        let branch: Value = serde_json::from_str(line).unwrap();
        format!("{} {} {}", branch["name"], branch["state"], branch["paths"]).replace('"', "")
    };
    mirror.run(&["branches", "--json"]).exits(0).stdout.lines().map(summary).collect()
}

#[test]
fn the_next_sandbox_has_its_edits_deletes_modes_and_links_and_the_workspace_none() {
    for face in faces() {
        let mut scene = Scene::with(&[("a", "a\n"), ("gone", "g\n"), ("dir/x", "x\n"), ("f", "")]);
        scene.scope_token_to_root();
        let work = "echo more >> a; rm -r gone dir f; echo file > dir; mkdir f; touch f/empty; \
                    echo 'echo ran' > run; chmod +x run; ln -s run link; echo secret > .env";
        scene.run_script(&[face, &FIX].concat(), work).exits(0).says("is kept until");
        let mut next = scene.peer("next");
        next.token.clone_from(&scene.token);
        let ran = next.run_script(&[face, &FIX].concat(), "cat a dir; ./link; ls -A . f").exits(0);
        assert_eq!(
            ran.stdout,
            "a\nmore\nfile\nran\n.:\n.relay\na\ndir\nf\nlink\nrun\n\nf:\nempty\n"
        );
        assert!(scene.service.writes().is_empty() && !scene.service.in_forks().contains("secret"));

        next.run(&["publish"]).exits(0);
        assert_eq!(scene.remote_files(), ["a", "dir", "f/empty", "link", "run"]);
    }
}

#[test]
fn a_daemon_stores_each_save_and_is_ready_only_with_the_branch() {
    let scene = Scene::with(&[("a", "a\n")]);
    let daemon = scene.daemon(&FIX);
    scene.write("a", "saved and never flushed\n");
    wait_until("it is stored", || scene.service.in_forks().contains("never flushed"));
    scene.wait_state("nothing is pending", |state| state["pendingWriteback"] == 0);
    scene.run(&["status"]).says("fix, kept until");
    daemon.crash();

    let next = scene.peer("next");
    let _daemon = next.daemon(&FIX);
    assert_eq!(next.read("a").unwrap(), "saved and never flushed\n");
}

#[test]
fn the_disk_takes_a_peers_change_only_when_asked() {
    let scene = Scene::with(&[("a", &lines(&[])), ("b", "b\n"), ("c", "c\n")]);
    let _daemon = scene.daemon(&FIX);
    scene.put("a", lines(&[(9, "theirs")]));
    scene.put("b", "theirs\n");
    scene.put("new", "theirs\n");
    scene.delete_remote("c");
    scene.run(&["flush"]).exits(0);
    scene.run(&["status", "b"]).says("ready --current");
    assert_eq!(
        (scene.files(), scene.read("b").unwrap()),
        (["a", "b", "c"].map(String::from).into(), "b\n".into())
    );

    scene.write("a", lines(&[(1, "mine")]));
    let patch = scene.run(&["diff"]).exits(0).stdout;
    assert!(patch.contains("+mine") && !patch.contains("theirs"), "{patch}");
    scene.run(&["ready", "--current"]).exits(0);
    assert_eq!(scene.files(), ["a", "b", "new"]);
    for mirror in [&*scene, &desk(&scene)] {
        assert_eq!(mirror.read("a").unwrap(), lines(&[(1, "mine"), (9, "theirs")]));
    }
}

#[test]
fn it_is_reviewed_published_logged_and_reverted_from_other_sandboxes() {
    let scene = Scene::with(&[("a", &lines(&[])), ("b", "b\n"), ("old", "\0binary")]);
    let peer = scene.peer("peer");
    let _daemon = peer.daemon(&[]);
    let work = "sed -i 's/line 1/mine/' a; echo bad > b; rm old; echo new > new";
    scene.run_script(&FIX, work).exits(0);
    desk(&scene).run(&["restore", "b"]).exits(0);
    assert_eq!(listed(&peer), ["fix open 3"]);
    peer.run(&["revert", "fix"]).exits(1).says("is not published");

    desk(&scene).run(&["publish"]).exits(0).says("3 changes");
    assert_eq!(
        (listed(&peer), scene.remote("b").unwrap()),
        (vec!["fix published 3".into()], "b\n".into())
    );
    peer.run(&["ready", "--current"]).exits(0);
    let log = peer.run(&["log", "--json", "--after", "0"]).stdout;
    assert_eq!(log.matches(r#""branch":"fix""#).count(), 3, "{log}");

    // The first sandbox follows, and brings nothing back.
    scene.run(&["ready", "--current"]).exits(0);
    scene.assert_mirrored();
    assert_eq!(listed(&peer), ["fix published 3"]);

    scene.put("a", lines(&[(1, "mine"), (9, "later")]));
    peer.run(&["revert", "fix"]).exits(0).says("reverted 3 changes");
    peer.run(&["flush"]).exits(0);
    assert_eq!(scene.remote_files(), ["a", "b", "old"]);
    assert_eq!(scene.remote("a").unwrap(), lines(&[(9, "later")]));
}

#[test]
fn revert_leaves_and_names_what_others_have_built_on() {
    let scene = Scene::with(&[("a", "a\n"), ("b", "b\n")]);
    scene.run_script(&FIX, "echo mine | tee a b new").exits(0);
    scene.run(&["publish"]).exits(0);
    ["a", "new"].iter().for_each(|name| scene.put(name, "mine, and better\n"));
    let other = scene.peer("other");
    other.sync();
    other.run(&["revert", "fix"]).exits(1).says("reverted 1 change of branch fix, but not 2 paths");
    assert_eq!(other.shell("cat a b new").stdout, "mine, and better\nb\nmine, and better\n");
}

#[test]
fn each_root_has_branches_of_its_own_and_discard_drops_one() {
    let scene = Scene::with(&[]);
    let mut elsewhere = scene.peer("elsewhere");
    elsewhere.root = "/other".into();
    elsewhere.run_script(&FIX, "echo there > a; touch b").exits(0);
    scene.run_script(&FIX, "echo here > a").exits(0);
    assert_eq!([listed(&scene), listed(&elsewhere)], [["fix open 1"], ["fix open 2"]]);
    scene.run(&["discard", "fix"]).exits(0);
    scene.run(&["discard", "fix"]).exits(1).says("no branch fix");
    assert!(listed(&scene).is_empty() && !scene.service.in_forks().contains("\nhere"));
    assert!(desk(&scene).files().is_empty());
}

#[test]
fn it_works_beside_lazy_files() {
    if !require_fuse() {
        return;
    }
    let scene = Scene::with(&[("d/a", &lines(&[])), ("d/gone", "g\n"), ("e/b", "b\n")]);
    let flags = [&FIX[..], &["--fuse", "--lazy", "**"]].concat();
    scene.run_script(&flags, "sed -i 's/line 1/mine/' d/a; rm d/gone").exits(0);
    scene.put("d/a", lines(&[(9, "theirs")]));
    let ran = scene.peer("next").run_script(&flags, "cat d/* e/b").exits(0);
    assert_eq!(ran.stdout, lines(&[(1, "mine"), (9, "theirs")]) + "b\n");
}
