//! Both sides changed. Whatever the outcome, every saved byte is still somewhere.

use std::fs;
use std::io::Write;

use relayfile_fixtures::{Config, Profile};

use crate::scene::{Scene, wait_until};

/// Syncs `base`, changes both sides, and syncs again.
fn diverge(base: impl AsRef<[u8]>, local: impl AsRef<[u8]>, remote: impl AsRef<[u8]>) -> Scene {
    let scene = Scene::with(&[]);
    scene.put("d/a", base);
    scene.sync();
    scene.write("d/a", local);
    scene.put("d/a", remote);
    scene.sync();
    scene.assert_mirrored();
    scene
}

#[test]
fn edits_to_different_lines_are_merged() {
    let scene = diverge("a\r\nb\r\nc\r\nd", "A\r\nb\r\nc\r\nd", "a\r\nb\r\nc\r\nD");
    assert_eq!(
        (scene.read("d/a").unwrap(), scene.conflict_copies()),
        ("A\r\nb\r\nc\r\nD".into(), vec![])
    );
}

#[test]
fn both_of_two_appends_are_kept() {
    let scene = diverge("start\n", "start\nmine\n", "start\ntheirs\n");
    let merged = scene.read("d/a").unwrap();
    assert!(
        ["start\ntheirs\nmine\n", "start\nmine\ntheirs\n"].contains(&merged.as_str()),
        "{merged:?}"
    );
}

#[test]
fn the_same_edit_on_both_sides_is_no_conflict() {
    let scene = diverge("old", "new", "new");
    assert_eq!((scene.service.writes(), scene.conflict_copies()), (vec![], vec![]));
}

#[test]
fn overlapping_edits_leave_the_remote_version_and_a_copy() {
    let scene = diverge("base\n", "mine\n", "theirs\n");
    assert_eq!(scene.read("d/a").unwrap(), "theirs\n");
    assert_eq!(scene.read(".relay/conflicts/repo/d/a.rev_1.local").unwrap(), "mine\n");
    let state = scene.state();
    assert_eq!((&state["status"], &state["pendingConflicts"]), (&"conflict".into(), &1.into()));
    scene.run(&["ready"]).exits(0);
}

#[test]
fn binary_files_are_never_merged() {
    let scene = diverge(b"\0a\n1\n2\n3\n", b"\0b\n1\n2\n3\n", b"\0a\n1\n2\n4\n");
    assert_eq!(scene.conflict_copies(), [b"\0b\n1\n2\n3\n"]);
}

#[test]
fn a_conflict_stays_open_through_later_edits_and_no_copy_replaces_another() {
    let scene = diverge("base\n", "mine\n", "theirs\n");
    scene.write("d/a", "carrying on\n");
    scene.sync();
    assert_eq!(scene.state()["pendingConflicts"], 1);
    for round in 0..2 {
        scene.delete_remote("d/a");
        scene.sync();
        scene.write("d/a", format!("created here {round}"));
        scene.put("d/a", "created there");
        scene.sync();
    }
    assert_eq!(scene.conflict_copies().len(), 3);
}

#[test]
fn an_edit_beats_a_delete_on_either_side() {
    let scene = Scene::with(&[("edited-here", "1"), ("edited-there", "1")]);
    scene.sync();
    scene.shell("echo 2 > edited-here; rm edited-there");
    scene.delete_remote("edited-here");
    scene.put("edited-there", "2\n");
    scene.sync();
    scene.assert_mirrored();
    assert_eq!(
        [scene.read("edited-here").unwrap(), scene.read("edited-there").unwrap()],
        ["2\n"; 2]
    );
}

#[test]
fn a_new_local_file_survives_the_remote_deletion_of_its_directory() {
    let scene = Scene::with(&[("d/old", "1")]);
    scene.sync();
    scene.write("d/new", "mine");
    scene.delete_remote("d/old");
    scene.sync();
    assert_eq!((scene.files(), scene.remote_files()), (vec!["d/new".into()], vec!["d/new".into()]));
}

#[test]
fn a_change_that_no_event_announced_is_not_overwritten() {
    let scene = Scene::with(&[("a", "base")]);
    let _daemon = scene.daemon(&[]);
    scene.service.put_silently(&scene.remote_path("a"), "theirs");
    scene.write("a", "mine");
    scene.wait_state("the conflict shows", |state| state["pendingConflicts"] == 1);
    scene.wait_local("a", "theirs");
    assert_eq!(scene.conflict_copies(), [b"mine"]);
}

#[test]
fn a_writer_that_still_holds_a_replaced_file_loses_nothing() {
    let scene = Scene::with(&[("log", "start\n")]);
    let _daemon = scene.daemon(&[]);
    let mut held = fs::File::options().append(true).open(scene.path("log")).unwrap();
    scene.put("log", "start\ntheirs\n");
    scene.wait_local("log", "start\ntheirs\n");
    held.write_all(b"mine\n").unwrap();
    drop(held);
    scene.run(&["flush"]);
    let on_service = scene.remote("log").unwrap().contains("mine");
    assert!(on_service || scene.conflict_copies() == [b"start\nmine\n"]);
}

#[test]
fn two_mounts_that_append_to_one_file_keep_every_line() {
    if !crate::scene::require_abilities(&["exchange"]) {
        return;
    }
    let scene = Scene::on(Config {
        round_trip: std::time::Duration::from_millis(10),
        ..Profile::Go.into()
    });
    scene.put("log", "start\n");
    let mirrors = [scene.mirror.clone(), scene.peer("peer")];
    let _daemons = mirrors.each_ref().map(|mirror| mirror.daemon(&[]));
    let mut lines = vec!["start".to_owned()];
    for round in 0..10 {
        for (who, mirror) in mirrors.iter().enumerate() {
            lines.push(format!("line {round} of {who}"));
            mirror.append("log", &format!("line {round} of {who}\n"));
        }
        wait_until("a line of this round is stored", || {
            scene.remote("log").unwrap().contains(&format!("line {round}"))
        });
    }
    lines.sort();
    wait_until("both mirrors hold each line once", || {
        let mut stored: Vec<_> = scene.remote("log").unwrap().lines().map(String::from).collect();
        stored.sort();
        stored == lines && mirrors.iter().all(|mirror| mirror.differences().is_empty())
    });
}

#[test]
fn resolve_lists_and_diffs_without_settling() {
    let scene = diverge("base\n", "mine\n", "theirs\n");
    scene.run(&["resolve"]).says("d/a");
    scene.run(&["resolve", "--diff"]).says("mine").says("theirs");
    assert_eq!(scene.conflict_copies().len(), 1);
}

#[test]
fn resolve_keeps_either_side_with_or_without_a_daemon() {
    for (side, text, live) in
        [("local", "mine\n", true), ("local", "mine\n", false), ("remote", "theirs\n", true)]
    {
        let scene = diverge("base\n", "mine\n", "theirs\n");
        let _daemon = live.then(|| scene.daemon(&[]));
        scene.run(&["resolve", "--keep", side, "d/a"]).exits(0);
        scene.run(&["flush"]).exits(0);
        assert_eq!([scene.read("d/a").unwrap(), scene.remote("d/a").unwrap()], [text; 2]);
        scene.wait_state("no conflict is left", |state| state["pendingConflicts"] == 0);
    }
}

#[test]
fn a_file_here_and_a_directory_there_lose_nothing() {
    for (mine, theirs) in [("x", "x/y"), ("x/y", "x")] {
        let scene = Scene::with(&[]);
        scene.sync();
        scene.write(mine, "mine");
        scene.put(theirs, "theirs");
        scene.once(&[]);
        let flushed = scene.run(&["flush"]).code == Some(0);
        assert!(scene.read(mine).is_some() || scene.conflict_copies() == [b"mine"]);
        assert!(!flushed || scene.remote(mine).is_some(), "{mine} was called flushed");
        assert_eq!(scene.remote(theirs).unwrap(), "theirs");
    }
}

#[test]
fn a_flush_does_not_pass_over_bytes_that_only_a_conflict_copy_has() {
    let scene = diverge("base\n", "mine\n", "theirs\n");
    assert_ne!(scene.run(&["flush"]).says("d/a").code, Some(0));
}

#[test]
fn older_text_on_a_reset_service_is_not_merged_in_as_a_peers_edit() {
    let text = |first: &str, last: &str| format!("{first}\n2\n3\n4\n5\n6\n{last}\n");
    let scene = Scene::with(&[("a", &text("1", "7"))]);
    scene.sync();
    scene.write("a", text("saved", "7"));
    scene.sync();
    scene.service.forget_everything();
    scene.put("a", text("1", "7"));
    scene.write("a", text("saved", "later"));
    scene.once(&[]);
    assert!(scene.keeps(&text("saved", "later")));
}

#[test]
fn the_teardown_push_does_not_pass_over_a_conflict_that_it_meets() {
    let scene = Scene::with(&[("d/a", "base\n")]);
    scene.sync();
    scene.write("d/a", "mine\n");
    scene.put("d/a", "theirs\n");
    let ended = scene.spawn(&["--push-local-once", "--conflicts", "hold"]).wait();
    assert_ne!(ended.says("d/a").code, Some(0));
    assert_eq!(scene.conflict_copies(), [b"mine\n"]);
}

#[test]
fn a_conflict_in_a_directory_called_resolved_is_open_like_any_other() {
    let mut scene = Scene::with(&[]);
    scene.mirror.root = "/".into();
    scene.put("resolved/a", "base");
    scene.sync();
    scene.put("resolved/a", "theirs");
    scene.write("resolved/a", "mine");
    scene.run(&["flush"]).exits(1).says("resolved/a");
    scene.run(&["resolve", "--keep", "local", "resolved/a"]).exits(0);
    assert_eq!(scene.remote("resolved/a").unwrap(), "mine");
}

#[test]
fn resolve_settles_more_conflicts_than_fit_one_call() {
    for (side, text, files) in
        [("local", "mine", 1), ("remote", "theirs", 1), ("both", "theirs", 2)]
    {
        let scene = Scene::with(&[]);
        scene.sync();
        for n in 0..210 {
            scene.write(&format!("d/{n}"), "mine");
            scene.put(&format!("d/{n}"), "theirs");
        }
        scene.sync();
        scene.run(&["resolve", "--keep", side, "--all"]).exits(0).says("settled 210 conflicts");
        scene.assert_mirrored();
        assert_eq!(scene.remote("d/99").unwrap(), text);
        assert_eq!((scene.files().len(), scene.conflict_copies()), (210 * files, vec![]));
    }
}
