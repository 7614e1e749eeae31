//! Names and files that one side cannot hold. Each is named, keeps its bytes and holds up no other.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use relayfile_fixtures::{Config, Fault, Profile, Route};

use crate::scene::{Finished, Process, Scene, fetches, files_below, is_root, wait_until};

#[test]
fn unsafe_remote_names_are_skipped_and_named() {
    let unsafe_names = ["../escaped", "d/../../escaped", "d/./dot", "d//empty", "nul\0byte"];
    for profile in Profile::ALL {
        let scene = Scene::on(profile);
        unsafe_names.iter().for_each(|name| scene.put(name, "untrusted"));
        scene.put(".relay/state.json", "untrusted");
        scene.put("good", "1");
        scene.sync();
        assert_eq!(scene.files(), ["good"]);
        assert!(scene.is_ready() && !scene.outside("escaped").exists());
        for name in unsafe_names.iter().chain(&[".relay/state.json"]) {
            assert!(
                scene.skipped().contains(&scene.remote_path(name)),
                "{name:?} in {:?}",
                scene.skipped()
            );
        }
    }
}

#[test]
fn an_unsafe_name_in_an_event_is_skipped_too() {
    let scene = Scene::with(&[]);
    let _daemon = scene.daemon(&[]);
    scene.put("../escaped", "untrusted");
    scene.put("good", "1");
    scene.wait_local("good", "1");
    wait_until("it is named", || scene.skipped() == [scene.remote_path("../escaped")]);
    assert!(!scene.outside("escaped").exists());
}

#[test]
fn the_list_of_skipped_paths_is_capped_and_counted() {
    let scene = Scene::seeded(Profile::Go, (0..300).map(|n| (format!("../{n}"), vec![])));
    scene.sync();
    assert!(scene.skipped().len() < 300);
    assert_eq!(scene.state()["skippedPathsTotal"], 300);
}

#[test]
fn of_a_file_and_a_directory_with_one_name_the_loser_is_named_and_comes_once_it_can() {
    let scene = Scene::with(&[("x", "file"), ("x/y", "below")]);
    scene.sync();
    let [winner] = &scene.files()[..] else { panic!("{:?}", scene.files()) };
    let loser = if winner == "x" { "x/y" } else { "x" };
    assert_eq!(scene.skipped(), [scene.remote_path(loser)]);
    scene.delete_remote(winner);
    scene.sync();
    scene.assert_mirrored();
    assert_eq!((scene.skipped(), scene.service.writes()), (vec![], vec![]));
}

#[test]
fn names_that_differ_only_in_case_or_normal_form_stay_apart() {
    let scene = Scene::with(&[
        ("a", "1"),
        ("A", "2"),
        ("\u{e9}", "3"),
        ("e\u{301}", "4"),
        ("b\\c\nd", "5"),
    ]);
    scene.sync();
    scene.assert_mirrored();
}

#[test]
fn a_name_too_long_for_the_disk_is_shortened_and_edits_go_to_the_original() {
    let (longest, too_long) = ("n".repeat(255), format!("{}.md", "\u{e9}".repeat(150)));
    let scene = Scene::with(&[(&longest, "fits"), (&too_long, "old")]);
    scene.sync();
    assert_eq!(scene.read(&longest).unwrap(), "fits");
    let short = scene
        .files()
        .into_iter()
        .find(|name| name.contains("~rf-") && name.ends_with(".md"))
        .unwrap();
    scene.write(&short, "new");
    scene.sync();
    assert_eq!(scene.remote(&too_long).unwrap(), "new");
    assert_eq!(scene.remote_files().len(), 2);
}

#[test]
fn a_conflict_on_the_longest_name_still_gets_its_copy() {
    let longest = "n".repeat(255);
    let scene = Scene::with(&[(&longest, "theirs")]);
    scene.write(&longest, "mine");
    scene.sync();
    assert_eq!(scene.conflict_copies(), [b"mine"]);
}

#[test]
fn nothing_is_read_or_written_through_a_symlink() {
    let scene = Scene::with(&[
        ("linked-directory/new", "untrusted"),
        ("linked-file", "untrusted"),
        ("good", "1"),
    ]);
    let private = scene.outside("private");
    fs::create_dir(&private).unwrap();
    fs::write(private.join("key"), "secret").unwrap();
    symlink(&private, scene.path("linked-directory")).unwrap();
    symlink(private.join("key"), scene.path("linked-file")).unwrap();
    symlink(private.join("key"), scene.path("only-here")).unwrap();
    scene.sync();
    assert_eq!(
        (files_below(&private), fs::read(private.join("key")).unwrap()),
        (vec!["key".into()], b"secret".into())
    );
    assert_eq!((scene.service.writes(), scene.read("good")), (vec![], Some("1".into())));
}

#[test]
fn a_symlink_in_place_of_the_relay_folder_is_not_followed() {
    let scene = Scene::with(&[("a", "1")]);
    fs::create_dir(scene.outside("elsewhere")).unwrap();
    symlink(scene.outside("elsewhere"), scene.path(".relay")).unwrap();
    scene.once(&[]);
    assert_eq!(fs::read_dir(scene.outside("elsewhere")).unwrap().count(), 0);
}

#[test]
fn what_the_service_cannot_hold_stays_local_and_is_named() {
    let scene = Scene::with(&[]);
    let _daemon = scene.daemon(&[]);
    scene.shell(
        r#"mkfifo pipe; ln -s ../good link; echo bytes > "$(printf 'latin\351')"; echo 1 > good"#,
    );
    scene.wait_remote("good", "1\n");
    scene.run(&["flush"]).says("pipe").says("link").says("latin");
    wait_until("all three are named", || scene.skipped().len() == 3);
    assert_eq!((scene.remote_files(), scene.files().len()), (vec!["good".into()], 4));
}

#[test]
fn a_trailing_space_never_sends_bytes_to_another_path() {
    let scene = Scene::with(&[("name", "untouched")]);
    scene.sync();
    for name in ["name ", "new ", "plain"] {
        scene.write(name, "spaced");
    }
    scene.once(&[]);
    assert_eq!((scene.remote("name").unwrap(), scene.remote("new")), ("untouched".into(), None));
    for name in ["name ", "new "] {
        assert_eq!(scene.read(name).unwrap(), "spaced");
        assert!(scene.remote(name).is_some() || scene.skipped().contains(&scene.remote_path(name)));
    }
}

#[test]
fn a_file_that_the_service_has_under_a_trailing_space_can_be_edited() {
    let scene = Scene::with(&[("name ", "old"), ("name", "untouched")]);
    scene.sync();
    scene.write("name ", "edited");
    scene.sync();
    assert_eq!(scene.remote("name ").unwrap(), "edited");
    scene.assert_mirrored();
}

#[test]
fn an_oversized_file_is_named_left_alone_and_sent_once_it_shrinks() {
    let scene = Scene::on(Config { max_body: 10_000, ..Profile::Go.into() });
    let _daemon = scene.daemon(&[]);
    scene.write("large", "x".repeat(20_000));
    scene.write("small", "0");
    wait_until("it is named", || scene.skipped() == [scene.remote_path("large")]);
    scene.wait_remote("small", "0");

    scene.service.clear_journal();
    for round in ["1", "2", "3"] {
        scene.write("small", round);
        scene.wait_remote("small", round);
    }
    assert!(scene.service.requests().iter().filter(|request| request.route.writes()).count() <= 6);
    assert_ne!(scene.run(&["flush", "--timeout", "2s"]).says("large").code, Some(0));

    scene.write("large", "no longer");
    scene.wait_remote("large", "no longer");
    wait_until("it is no longer named", || scene.skipped().is_empty());
}

#[test]
fn a_revision_that_is_too_large_to_read_is_asked_for_once() {
    let scene = Scene::on(Profile::Bare);
    scene.put("large", "stands for 100 MiB");
    scene.service.fail(Route::Read, Fault::refuse(413, "too large"));
    let _daemon = scene.daemon(&["--websocket=false"]);
    scene.run(&["flush"]).exits(0).says("large");
    scene.run(&["flush"]).exits(0);
    assert_eq!(scene.service.count(Route::Read), 1);

    scene.service.clear_faults();
    scene.put("large", "no longer");
    scene.run(&["ready", "--current"]).exits(0);
    assert_eq!(scene.read("large").unwrap(), "no longer");
}

#[test]
fn a_denied_write_keeps_its_bytes_and_fails_the_flush() {
    let mut scene = Scene::with(&[("locked/a", "theirs")]);
    let writable = format!("relayfile:fs:write:{}/**", scene.remote_path("open"));
    scene.mirror.token = scene.service.scoped_token(&["fs:read", &writable]);
    let _daemon = scene.daemon(&[]);
    scene.write("locked/new", "mine");
    scene.write("open/new", "mine");
    scene.wait_remote("open/new", "mine");
    scene.wait_state("the denial is counted", |state| state["deniedPaths"] == 1);
    scene.run(&["flush", "--timeout", "2s"]).exits(77).says("locked/new");
    assert_eq!(scene.read("locked/new").unwrap(), "mine");
}

#[test]
fn a_listed_file_that_may_not_be_read_is_named_and_not_taken_for_deleted() {
    let scene = Scene::on(Profile::Bare);
    scene.put("secret", "1");
    scene.put("public", "2");
    let secret = scene.remote_path("secret");
    scene.service.fail_when(
        move |request| request.mentions(&secret),
        Fault::refuse(403, "access denied by ACL"),
    );
    scene.sync();
    scene.sync();
    assert_eq!(
        (scene.files(), scene.skipped()),
        (vec!["public".into()], vec![scene.remote_path("secret")])
    );
    assert_eq!(scene.service.writes(), []);
}

/// A `--once` that file permissions bind, even when the tests run as root.
fn once_unprivileged(scene: &Scene) -> Finished {
    let mount = scene.mount_command(&["--once", "--timeout", "2s"]);
    let mut command = Command::new("setpriv");
    command.args(is_root().then_some("--bounding-set=-dac_override,-dac_read_search"));
    command.arg(mount.get_program()).args(mount.get_args());
    Process::run(command.envs(mount.get_envs().filter_map(|(name, value)| Some((name, value?)))))
}

#[test]
fn what_cannot_be_read_is_named_and_not_taken_for_deleted() {
    if !crate::scene::require_abilities(&["a bounding set that binds root"]) {
        return;
    }
    let scene = Scene::with(&[("file", "1"), ("directory/a", "1")]);
    scene.sync();
    scene.shell("echo 2 > file; chmod 000 file directory; echo 1 > good");
    let run = once_unprivileged(&scene);
    scene.shell("chmod 755 file directory");
    assert_ne!(run.says("file").says("directory").code, Some(0));
    assert_eq!(scene.remote_files(), ["directory/a", "file", "good"]);
    once_unprivileged(&scene).exits(0);
    scene.assert_mirrored();
}

#[test]
fn a_directory_that_cannot_be_written_holds_up_no_other() {
    if !crate::scene::require_abilities(&["a bounding set that binds root"]) {
        return;
    }
    let scene = Scene::with(&[("locked/a", "1"), ("open/a", "1")]);
    scene.shell("mkdir -m 555 locked");
    once_unprivileged(&scene).exits(1).says("locked/a");
    assert_eq!(
        (scene.files(), scene.skipped(), scene.is_ready()),
        (vec!["open/a".into()], vec![scene.remote_path("locked/a")], false)
    );
    scene.shell("chmod 755 locked");
    once_unprivileged(&scene).exits(0);
    scene.assert_mirrored();
}

#[test]
fn a_write_that_the_service_always_fails_holds_up_no_other() {
    let scene = Scene::with(&[]);
    let poison = scene.remote_path("poison");
    scene.service.fail_when(
        move |request| request.route.writes() && request.mentions(&poison),
        Fault::refuse(500, "cannot store that"),
    );
    scene.shell("echo 1 > before; echo 1 > poison; echo 1 > since");
    let _daemon = scene.spawn(&[]);
    wait_until("the others are stored", || scene.remote_files() == ["before", "since"]);
}

#[test]
fn ready_does_not_pass_for_a_path_whose_new_version_is_denied() {
    let scene = Scene::with(&[("a", "old")]);
    scene.sync();
    scene.put("a", "new");
    scene.service.fail_when(fetches, Fault::refuse(403, "not now"));
    scene.run(&["ready", "--wait", "a"]).exits(1);
}
