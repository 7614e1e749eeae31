//! SIGKILL at seeded moments of bootstraps, uploads and conflicts: no false ready, no lost line, none twice.
//!
//! `RELAYFILE_TEST_KILLS=1000` makes a long run of it. A seed fixes the edits, but not the timing.

use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;
use relayfile_fixtures::{Config, Profile, workspace};

use crate::scene::{Scene, detach, require_fuse};

const KILLS_A_SCENE: u64 = 15;
const LOGS: [&str; 3] = ["logs/a", "logs/b", "logs/c"];

#[test]
fn plain_files_survive_being_killed() {
    seeds().for_each(|seed| Trial::new(seed).run("poll"));
}

#[test]
fn a_fuse_mount_survives_being_killed() {
    if require_fuse() {
        seeds().for_each(|seed| Trial::new(seed).run("fuse"));
    }
}

#[test]
fn a_daemon_that_is_killed_as_it_mounts_really_ends() {
    if !require_fuse() {
        return;
    }
    let scene = Scene::with(&[]);
    for _ in 0..40 {
        let mut daemon = scene.spawn(&["--mode", "fuse"]);
        // The moment is too short for any pause between looks.
        while !scene.is_mounted() {
            assert!(daemon.is_running());
        }
        daemon.crash();
        detach(&scene.dir);
    }
}

fn seeds() -> std::ops::Range<u64> {
    let kills =
        std::env::var("RELAYFILE_TEST_KILLS").map_or(2 * KILLS_A_SCENE, |n| n.parse().unwrap());
    0..kills.div_ceil(KILLS_A_SCENE)
}

struct Trial {
    seed: u64,
    rng: Rng,
    scene: Scene,
    /// Files that nobody edits, so a ready mirror must have them.
    untouched: Vec<String>,
    /// Each line that was saved on disk, or appended to a log on the service.
    lines: Vec<String>,
}

impl Trial {
    fn new(seed: u64) -> Self {
        let profile = Profile::ALL[seed as usize % Profile::ALL.len()];
        let config = Config { round_trip: Duration::from_millis(4), ..profile.into() };
        let scene = Scene::seeded(config, workspace::tiny(80, seed));
        Self {
            seed,
            rng: Rng::with_seed(seed),
            untouched: scene.remote_files(),
            scene,
            lines: vec![],
        }
    }

    fn run(mut self, mode: &str) {
        for _ in 0..KILLS_A_SCENE {
            (0..self.rng.usize(..4)).for_each(|_| self.edit());
            let daemon =
                self.scene.spawn(&["--mode", mode, "--bootstrap-max-files-per-cycle", "20"]);
            sleep(Duration::from_millis(self.rng.u64(..200)));
            daemon.crash();
            if self.scene.is_mounted() {
                detach(&self.scene.dir);
            }
            self.assert_ready_is_true();
        }
        self.scene.sync();
        self.scene.assert_mirrored();
        self.assert_each_line_is_kept();
    }

    fn edit(&mut self) {
        let (scene, line) = (&self.scene, format!("line {}.\n", self.lines.len()));
        let log = self.rng.choice(LOGS).unwrap();
        std::fs::create_dir_all(scene.path("logs")).unwrap();
        match self.rng.u8(..4) {
            0 => scene.write(&format!("new/{}", self.lines.len()), &line),
            1 => scene.service.append(&scene.remote_path(log), &line),
            _ => scene.append(log, &line),
        }
        self.lines.push(line);
    }

    fn assert_ready_is_true(&self) {
        let wrong = self.scene.differences().into_iter().find(|name| self.untouched.contains(name));
        assert!(
            !self.scene.is_ready() || wrong.is_none(),
            "seed {}: ready without {wrong:?}",
            self.seed
        );
    }

    fn assert_each_line_is_kept(&self) {
        let scene = &self.scene;
        let stored: String =
            scene.remote_files().iter().filter_map(|name| scene.remote(name)).collect();
        let copies = String::from_utf8(scene.conflict_copies().concat()).unwrap();
        for line in &self.lines {
            let times = stored.matches(line).count();
            let kept = times == 1 || (times == 0 && copies.contains(line));
            assert!(
                kept,
                "seed {}: {line:?} is stored {times} times: {:?}",
                self.seed,
                LOGS.map(|log| scene.remote(log))
            );
        }
    }
}
