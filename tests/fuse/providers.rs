//! A mount of the whole workspace: guides, records by id, and lazy repositories.

use std::fs;

use relayfile_fixtures::{Fault, Gate, Profile, Route};

use super::{Beneath, mount, mount_ready, needs_fuse};
use crate::providers::workspace;
use crate::scene::{Scene, files_below};

const RECORD: &str = "linear/issues/fix-bug__42.json";
const LAZY: &[&str] = &["--lazy-repos"];
const ISSUE: &str = "github/repos/o/r/issues/1.json";

#[test]
fn guides_can_be_listed_and_read_but_not_changed_and_reach_neither_side() {
    needs_fuse!();
    let scene = workspace(Profile::Go, &[(RECORD, "record"), ("src/a", "")]);
    let daemon = mount(&scene, &[]);
    assert!(scene.read("linear/.layout.md").unwrap().contains("`issues/`"));
    let guides =
        [".skills/activity-summary.md", "LAYOUT.md", "linear/.layout.md", "linear/LAYOUT.md"];
    assert_eq!(scene.files(), [&guides[..], &[RECORD, "src/a"]].concat());
    for guide in guides {
        scene.shell(&format!(
            "test $(stat -c %a:%s {guide}) = 444:$(cat {guide} | wc -c)
            for change in 'tee -a' 'truncate -s 0' 'chmod 644' unlink 'ln -t src' 'mv -t src'; do
                if $change {guide}; then exit 1; fi
            done
            grep -q '^# ' {guide}"
        ));
    }
    scene.run(&["flush"]).exits(0).says("every local file");
    scene.wait_ready();
    daemon.stop().exits(0);
    assert_eq!((scene.service.writes(), scene.has(".skills")), (vec![], false));
    scene.assert_mirrored();
}

#[test]
fn a_real_file_from_either_side_takes_a_guides_place() {
    needs_fuse!();
    let scene = workspace(Profile::Go, &[("linear/LAYOUT.md", "theirs")]);
    let _daemon = mount_ready(&scene, &[]);
    assert_eq!(scene.read("linear/LAYOUT.md").unwrap(), "theirs");
    let guide = scene.read("LAYOUT.md").unwrap();
    scene.put("LAYOUT.md", "newer");
    scene.wait_local("LAYOUT.md", "newer");
    scene.delete_remote("LAYOUT.md");
    scene.wait_local("LAYOUT.md", &guide);

    scene.shell("echo 1 > new; mv new LAYOUT.md; echo 2 > .skills/mine.md");
    scene.run(&["flush"]).exits(0);
    assert_eq!(scene.remote_files(), [".skills/mine.md", "LAYOUT.md", "linear/LAYOUT.md"]);
    assert!(scene.has(".skills/activity-summary.md"));
}

#[test]
fn a_mount_of_one_directory_has_neither_guides_nor_ids() {
    needs_fuse!();
    let scene = Scene::with(&[(RECORD, "record")]);
    let _daemon = mount_ready(&scene, &[]);
    assert_eq!((scene.files(), scene.has("linear/issues/42.json")), (vec![RECORD.into()], false));
}

#[test]
fn an_id_follows_its_record_and_yields_to_an_exact_name() {
    needs_fuse!();
    let others = [("slack/C1__general/a", "hello"), ("src/a__b.rs", ""), ("linear/a.md", "")];
    let scene = workspace(Profile::Go, &[&others[..], &[(RECORD, "record")]].concat());
    let _daemon = mount(&scene, &[]);
    assert_eq!(scene.read("linear/issues/42.json").unwrap(), "record");
    assert_eq!(scene.read("slack/general/a").unwrap(), "hello");
    assert_eq!(files_below(&scene.path("linear/issues")), ["fix-bug__42.json"]);
    for absent in ["linear/issues/42.md", "linear/issues/43.json", "linear/a.ts", "src/b.rs"] {
        assert!(!scene.has(absent), "{absent}");
    }
    for (name, text, short) in [
        (RECORD, "a longer record", "linear/issues/42.json"),
        ("linear/issues/new__43.json", "new", "linear/issues/43.json"),
        ("linear/issues/42.json", "exact", "linear/issues/42.json"),
    ] {
        scene.put(name, text);
        scene.wait_local(short, text);
    }
    scene.shell("cd linear/issues; mv new__43.json new__44.json; test -f 44.json -a ! -e 43.json");
}

#[test]
fn nothing_that_is_done_to_an_id_changes_its_record() {
    needs_fuse!();
    let scene = workspace(Profile::Go, &[(RECORD, "record"), ("linear/issues/b__7.json", "b")]);
    let _daemon = mount_ready(&scene, &[]);
    scene.shell(
        "cd linear/issues; exec 3< 42.json
        for change in 'chmod 600' unlink 'mv -t ..'; do if $change 42.json; then exit 1; fi; done
        printf mine > 42.json; printf more >> 7.json",
    );
    scene.run(&["flush"]).exits(0);
    let texts = ["42.json", "7.json", "fix-bug__42.json", "b__7.json"]
        .map(|name| scene.remote(&format!("linear/issues/{name}")).unwrap());
    assert_eq!(
        (texts, scene.service.writes().len()),
        (["mine", "more", "record", "b"].map(String::from), 2)
    );
}

/// The service gets [`ISSUE`] when it is asked to fill the repository.
fn lazy_repo(announces: bool) -> Scene {
    let files = [("github/repos/o/r/meta.json", "{}"), ("github/repos/o/other/meta.json", "{}")];
    let scene = workspace(Profile::Hosted, &files);
    let service = scene.service.handle();
    scene.service.intercept(move |request| {
        if request.route == Route::Materialize {
            let path = format!("/{ISSUE}");
            if announces {
                service.put(&path, "one");
            } else {
                service.put_silently(&path, "one");
            }
        }
        None
    });
    scene
}

#[test]
fn the_first_look_into_a_lazy_repository_has_it_filled_with_or_without_events() {
    needs_fuse!();
    for announces in [true, false] {
        let scene = lazy_repo(announces);
        let beneath = Beneath::of(&scene);
        let _daemon = mount_ready(&scene, LAZY);
        scene.shell("ls -l github/repos/o");
        assert_eq!(scene.service.count(Route::Materialize), 0);
        scene.shell("cd github/repos/o/r; ls & ls & test \"$(cat issues/1.json)\" = one; wait");
        assert_eq!(scene.service.count(Route::Materialize), 1);
        assert!(!beneath.path("github/repos/o/other/meta.json").exists());
    }
}

#[test]
fn a_lazy_repository_does_not_wait_for_the_rest_of_the_bootstrap() {
    needs_fuse!();
    let scene = lazy_repo(false);
    scene.put("slack/a.json", "{}");
    let is_whole = |request: &relayfile_fixtures::Request| {
        let is_deep = request.param("path") == Some("/slack");
        request.route == Route::Export || (request.route == Route::Tree && is_deep)
    };
    scene.service.fail_when(is_whole, Fault::Hang(Gate::default()));
    let _daemon = mount(&scene, LAZY);
    assert_eq!((scene.read(ISSUE).as_deref(), scene.is_ready()), (Some("one"), false));
}

#[test]
fn a_failure_to_fill_fails_the_call_but_a_denial_leaves_what_is_listed() {
    needs_fuse!();
    let scene = workspace(Profile::Hosted, &[(ISSUE, "one")]);
    let _daemon = mount_ready(&scene, LAZY);
    scene.service.fail(Route::Materialize, Fault::refuse(503, "not now"));
    assert_eq!(fs::read(scene.path(ISSUE)).unwrap_err().raw_os_error(), Some(libc::EIO));
    scene.service.clear_faults();
    scene.service.fail(Route::Materialize, Fault::refuse(403, "read only"));
    assert_eq!(scene.read(ISSUE).unwrap(), "one");
    assert_eq!(scene.service.count(Route::Materialize), 2);
}
