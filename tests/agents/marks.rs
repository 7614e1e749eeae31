//! `mark`, and `restore` to one.

use std::fs;

use relayfile_fixtures::{Fault, Profile};

use super::{daemon, faces};
use crate::scene::{Scene, fetches, files_below};

const CENSUS: &str = "find . -name .relay -prune -o -type l -printf '%p %l\\n' \
                      -o -type f -printf '%m ' -exec sha256sum {} ';' | sort";

fn project() -> Scene {
    let files =
        [("a.md", b"a\n".to_vec()), ("gone.md", b"g\n".to_vec()), ("logo", vec![0; 400_000])];
    Scene::seeded(Profile::Go, files.map(|(name, bytes)| (name.into(), bytes)))
}

#[test]
fn each_mark_is_returned_to_exactly_with_no_history_and_whatever_the_service_has_lost() {
    for face in faces() {
        let scene = project();
        let _mount = daemon(&scene, face, &["--review", "--history-max-size", "0"]);
        let mut states = Vec::new();
        for (name, script) in [
            ("one", "echo first > a.md; chmod 700 a.md; echo new > new.md; ln -s a.md link"),
            ("two", "echo second > a.md; echo x > logo; rm gone.md link; echo junk > junk.md"),
            ("three", "chmod 600 new.md; mv junk.md gone.md"),
        ] {
            scene.shell(script);
            scene.run(&["mark", name]).exits(0).says(name);
            states.push((name, scene.shell(CENSUS).stdout));
        }
        scene.service.fail_when(fetches, Fault::refuse(404, "lost"));
        for at in [0, 2, 1] {
            scene.run(&["restore", "--to", states[at].0, "."]).exits(0);
            assert_eq!(scene.shell(CENSUS).stdout, states[at].1);
        }
        assert_eq!(scene.service.writes().len(), 0);
    }
}

#[test]
fn marks_are_listed_replaced_and_deleted_without_a_daemon() {
    let scene = project();
    scene.sync();
    for (name, text) in [("step", "1\n"), ("other", "2\n"), ("step", "3\n")] {
        scene.write("a.md", text);
        scene.run(&["mark", name]).exits(0);
    }
    let names = || {
        scene
            .run(&["mark"])
            .exits(0)
            .stdout
            .lines()
            .map(|it| it[21..].to_owned())
            .collect::<Vec<_>>()
    };
    assert_eq!(names(), ["other", "step"]);
    scene.run(&["mark", "--delete", "other"]).exits(0);
    scene.run(&["mark", "--delete", "other"]).exits(1);
    scene.run(&["restore", "--to", "other", "."]).exits(2).says("`mark` lists");
    scene.shell("rm a.md logo");
    scene.run(&["restore", "--to", "step", "a.md"]).exits(0).says("restored 1 file");
    assert_eq!((scene.read("a.md").unwrap(), names()), ("3\n".into(), vec!["step".into()]));
    for name in ["10m", "a/b", ""] {
        scene.run(&["mark", name]).exits(2);
    }
}

#[test]
fn a_mark_that_cannot_be_kept_is_refused() {
    let scene = project();
    scene.sync();
    let catalog = files_below(&scene.state_dir).into_iter().find(|it| it.ends_with("pins.db"));
    let store = scene.state_dir.join(catalog.unwrap()).parent().unwrap().to_owned();
    fs::remove_dir_all(&store).unwrap();
    fs::write(&store, "in the way").unwrap();
    scene.run(&["mark", "good"]).exits(1).says("no mark is made");
    fs::remove_file(store).unwrap();
    assert_eq!(scene.run(&["mark"]).exits(0).stdout, "");
}
