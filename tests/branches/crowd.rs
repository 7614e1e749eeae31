//! Sandboxes on one branch add lines to the same files, publish, crash and lose replies, in a seeded
//! order. Each line that a flush vouched for must end in the workspace.
//!
//! `RELAYFILE_TEST_BRANCH_SEEDS` sets how many seeds run.

use fastrand::Rng;
use relayfile_fixtures::{Fault, Route};

use super::desk;
use crate::scene::{Process, Scene};

const FILES: [&str; 3] = ["a", "b", "new"];

#[test]
fn no_flushed_line_is_lost() {
    for seed in 0..std::env::var("RELAYFILE_TEST_BRANCH_SEEDS").map_or(2, |it| it.parse().unwrap())
    {
        let (mut rng, scene) = (Rng::with_seed(seed), Scene::with(&[("a", "a\n"), ("b", "b\n")]));
        let mut sandboxes = [(); 2].map(|()| (desk(&scene), None, Vec::new()));
        let (mut owed, mut story) = (Vec::new(), String::new());
        for step in 0..40 {
            let (at, action, file) = (rng.usize(..2), rng.u8(..14), FILES[rng.usize(..3)]);
            let ((mirror, daemon, saved), line) = (&mut sandboxes[at], format!("<{step}>\n"));
            story += &format!("{step}: sandbox {at}, action {action}, {file}\n");
            match action {
                0..=4 => {
                    mirror.shell(&format!("printf '{line}' >> {file}"));
                    saved.push(line);
                }
                5 | 6 if mirror.run(&["flush", "--conflicts", "both"]).code == Some(0) => {
                    owed.append(saved)
                }
                7 => drop(mirror.run(&["ready", "--current"])),
                8 => drop(mirror.run(&["publish"])),
                9 => {
                    scene.service.append(&scene.remote_path(FILES[step % 2]), &line);
                    owed.push(line);
                }
                10 => scene.service.fail_times(Route::Bulk, 1, Fault::DropAfter),
                11 | 12 => match daemon.take() {
                    Some(daemon) => Process::crash(daemon),
                    None => *daemon = Some(mirror.daemon(&[])),
                },
                13 => sandboxes[at] = (desk(&scene), None, Vec::new()),
                _ => {}
            }
        }
        drop(sandboxes);
        scene.service.clear_faults();
        let last = desk(&scene);
        last.run(&["flush", "--conflicts", "both"]).exits(0);
        last.run(&["publish"]).exits(0);
        let texts = scene.remote_files().into_iter().map(|name| scene.remote(&name).unwrap());
        let all: String = texts.collect();
        owed.retain(|line| !all.contains(line));
        assert!(owed.is_empty(), "seed {seed} lost {owed:?}:\n{story}");
    }
}
