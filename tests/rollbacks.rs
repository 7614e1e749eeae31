//! A directory that was wiped, rolled back or reused is never taken for somebody's edits.

use std::fs;

use nix::sys::signal::Signal;
use relayfile_fixtures::{Profile, workspace};

use crate::scene::{Scene, wait_until};

#[test]
fn a_mirror_wiped_while_stopped_is_filled_again() {
    // Too few files for the brake against mass deletes to be what saves them.
    let scene = Scene::with(&[("a", "1"), ("d/b", "2")]);
    scene.sync();
    fs::remove_dir_all(&scene.dir).unwrap();
    scene.sync();
    assert_eq!((scene.files(), scene.service.writes()), (vec!["a".into(), "d/b".into()], vec![]));
}

#[test]
fn a_mirror_wiped_under_a_daemon_is_filled_again() {
    for wipe in ["rm -rf .relay ./*", "rm -rf ./* .relay", r#"mv "$PWD" "$PWD.old""#] {
        let scene = Scene::with(&[("a", "1"), ("d/b", "2")]);
        let _daemon = scene.daemon(&["--interval", "1s"]);
        // The daemon may be writing its state again before `rm` has finished.
        scene.shell(&format!("{wipe} || true"));
        wait_until("it is whole and ready again", || scene.files().len() == 2 && scene.is_ready());
        assert_eq!(scene.service.writes(), [], "{wipe}");
    }
}

#[test]
fn a_mirror_rolled_back_after_a_crash_undoes_no_save() {
    let scene = Scene::with(&[("edited", "old")]);
    let mut daemon = scene.daemon(&[]);
    scene.run(&["flush"]).exits(0);
    daemon.signal(Signal::SIGSTOP);
    scene.shell("cp -a . ../snapshot");
    daemon.signal(Signal::SIGCONT);
    scene.shell("printf new > edited; printf new > created");
    scene.wait_mirrored();
    daemon.crash();
    scene.shell("cd ..; rm -r mirror; mv snapshot mirror");
    scene.service.clear_journal();

    scene.sync();
    scene.assert_mirrored();
    assert_eq!(scene.service.writes(), []);
}

#[test]
fn a_rolled_back_mirror_pushes_neither_its_old_bytes_nor_its_gaps() {
    let scene = Scene::with(&[("edited", "old"), ("deleted", "old")]);
    scene.sync();
    scene.shell("cp -a . ../snapshot");
    scene.shell("printf new > edited; printf new > created; rm deleted");
    scene.sync();
    fs::remove_dir_all(&scene.dir).unwrap();
    fs::rename(scene.outside("snapshot"), &scene.dir).unwrap();
    scene.service.clear_journal();

    scene.sync();
    assert_eq!(scene.service.writes(), []);
    assert_eq!([scene.read("edited").unwrap(), scene.read("created").unwrap()], ["new"; 2]);
}

#[test]
fn a_rolled_back_index_undoes_nothing() {
    let scene = Scene::with(&[("a", "1")]);
    scene.sync();
    scene.shell("cp -a ../mirror-state ../snapshot");
    for text in ["2", "3", "4"] {
        scene.put("a", text);
        scene.sync();
    }
    scene.shell("rm -r ../mirror-state; mv ../snapshot ../mirror-state");
    scene.put("a", "5");
    scene.sync();
    assert_eq!((scene.read("a").unwrap(), scene.service.writes()), ("5".into(), vec![]));
}

#[test]
fn a_path_is_not_ready_before_a_rollback_of_it_is_noticed() {
    // Deep enough, and behind enough other files, that the service answers before the scan gets there.
    let deep = "z/z/z/z/file";
    let others = (0..8000).map(|n| (format!("{}{n}", "z/".repeat(n / 2000)), Vec::new()));
    let scene = Scene::seeded(Profile::Go, others.chain([(deep.into(), b"old".to_vec())]));
    scene.sync();
    let identity = scene.read(".relay/identity.json").unwrap();
    scene.put(deep, "new");
    scene.sync();
    scene.write(deep, "old");
    scene.write(".relay/identity.json", identity);
    scene.run(&["ready", "--wait", deep]).exits(0);
    assert_eq!(scene.read(deep).unwrap(), "new");
}

#[test]
fn a_directory_of_another_root_or_workspace_is_refused_untouched() {
    let scene = Scene::with(&[("a", "1")]);
    scene.sync();
    let (mut other_root, mut other_workspace) = (scene.mirror.clone(), scene.mirror.clone());
    other_root.root = "/elsewhere".into();
    other_workspace.workspace = "another".into();
    for stranger in [other_root, other_workspace] {
        stranger.once(&[]).exits(1).says("/repo");
    }
    assert_eq!((scene.files(), scene.service.writes()), (vec!["a".into()], vec![]));
    assert_eq!(scene.state()["remoteRoot"], "/repo");
}

#[test]
fn an_edit_in_a_mirror_that_lost_only_its_relay_folder_is_not_lost() {
    let scene = Scene::with(&[("a", "old")]);
    scene.sync();
    scene.shell("rm -r .relay; printf edited > a; printf created > b");
    scene.sync();
    let kept = [
        scene.conflict_copies(),
        scene.files().iter().map(|name| fs::read(scene.path(name)).unwrap()).collect(),
    ]
    .concat();
    assert!(kept.contains(&b"edited".into()) && kept.contains(&b"created".into()));
}

#[test]
fn removing_a_live_mirror_succeeds_and_deletes_nothing_on_the_service() {
    let scene = Scene::seeded(Profile::Go, workspace::tiny(200, 1));
    let daemon = scene.daemon(&[]);
    // A write of `state.json` that was under way as `rm` began fails it once, as any writer's would.
    scene.shell("cd ..; rm -rf mirror || rm -rf mirror");
    daemon.stop();
    assert_eq!(scene.service.writes(), []);
}
