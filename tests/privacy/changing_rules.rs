//! However the rules change, a file that was once kept local stays so until it is released here.

use std::collections::BTreeSet;

use fastrand::Rng;
use jiff::Timestamp;

use super::{GIT, holders};
use crate::scene::{Process, Scene, require_program};

const FILES: [&str; 7] = ["a.cfg", "b.log", "d/a.cfg", "d/c", "out/a", "out/e/b.log", "d/.env"];
const RULE_FILES: [&str; 4] = [".relayignore", "d/.relayignore", ".gitignore", "d/.gitignore"];
const RULES: [&str; 10] =
    ["*.cfg", "*.log", "out/", "/d", "c", "d/*", "!*.cfg", "!*", "!.*", "!out/"];
const STEPS: usize = 30;

struct Run {
    scene: Scene,
    rng: Rng,
    daemon: Option<Process>,
    times: Vec<Timestamp>,
    /// The files that a flush has left local, and that have not been released.
    kept: BTreeSet<&'static str>,
    /// For a failure's message.
    steps: Vec<String>,
}

impl Run {
    fn pick(&mut self, words: &[&'static str]) -> &'static str {
        words[self.rng.usize(..words.len())]
    }

    fn rules(&mut self) -> String {
        (0..self.rng.usize(..4)).map(|_| format!("{}\n", self.pick(&RULES))).collect()
    }

    fn shell(&mut self, script: &str) {
        self.scene.shell(&format!("{{ {script}; }} || true"));
        self.steps.push(script.into());
    }

    fn command(&mut self, words: &[&str]) {
        let code = self.scene.run(words).code;
        self.steps.push(format!("{words:?}: {code:?}"));
    }

    fn restart(&mut self) {
        self.daemon.take().into_iter().for_each(Process::crash);
        let flags =
            ["--gitignore", "--gitignore=false", "--ignore=", "--ignore=*.log", "--ignore=d"];
        let flags = [self.pick(&flags), self.pick(&flags)];
        self.steps.push(format!("restart with {flags:?}"));
        match self.rng.bool() {
            true => self.daemon = Some(self.scene.daemon(&flags)),
            false => drop(self.scene.once(&flags)),
        }
    }

    fn step(&mut self) {
        let (file, rule_file, rules) = (self.pick(&FILES), self.pick(&RULE_FILES), self.rules());
        self.steps.push(format!("with {file}, {rule_file} and {rules:?}:"));
        match self.rng.u8(..12) {
            0..3 => self.shell(&format!("mkdir -p d out/e; echo 'ours at {file}.' > {file}")),
            3 => self.shell(&format!(
                "mkdir -p d; printf '%s' '{rules}' > {rule_file}; git add -f {rule_file}; {GIT} commit -qm rules"
            )),
            4 => self.scene.put(rule_file, rules),
            5 => {
                let stored = RULE_FILES.iter().filter(|name| self.scene.remote(name).is_some());
                stored.for_each(|name| self.scene.delete_remote(name));
            }
            6 => self.scene.put(file, "theirs\n"),
            7 => self.shell("git checkout -qf HEAD~1"),
            8 => {
                let time = self.times[self.rng.usize(..self.times.len())].to_string();
                self.command(&["restore", "--to", &time, "."]);
            }
            9 => self.restart(),
            10 => self.command(&["flush", "--conflicts", "both"]),
            _ => {
                self.kept.remove(file);
                self.command(&["add", file]);
            }
        }
    }

    /// Returns how many files are being kept.
    fn check(&mut self, seed: u64) -> usize {
        self.command(&["ready", "--current"]);
        self.command(&["flush"]);
        self.times.push(Timestamp::now());
        for file in FILES {
            let text = format!("ours at {file}.");
            let holders = holders(&self.scene, &text);
            let has_leaked = self.kept.contains(file) && !holders.is_empty();
            assert!(!has_leaked, "seed {seed}: {file} is in {holders:?} after {:#?}", self.steps);
            let is_new = self.scene.service.sent_paths().iter().all(|it| !it.contains(file));
            let is_here = self.scene.read(file).is_some_and(|it| it.contains(&text));
            let is_added =
                self.steps.iter().any(|it| it.starts_with(&format!("[\"add\", \"{file}")));
            if holders.is_empty() && is_new && is_here && !is_added {
                self.kept.insert(file);
            }
        }
        self.kept.len()
    }
}

#[test]
fn no_change_of_rules_sends_what_was_once_kept() {
    if !require_program("git") {
        return;
    }
    let seeds = std::env::var("RELAYFILE_TEST_RULE_SEEDS").map_or(4, |it| it.parse().unwrap());
    let mut kept = 0;
    for seed in 0..seeds {
        let scene = Scene::with(&[(".relayignore", "*.cfg\n"), (".gitignore", "out/\n*.log\n")]);
        scene.once(&["--gitignore"]).exits(0);
        scene.shell(&format!("git init -q; {GIT} commit -q --allow-empty -m none"));
        scene.shell(&format!("git add .; {GIT} commit -qm rules"));
        let (rng, times) = (Rng::with_seed(seed), vec![Timestamp::now()]);
        let mut run = Run { scene, rng, daemon: None, times, kept: BTreeSet::new(), steps: vec![] };
        for file in FILES.into_iter().filter(|_| run.rng.bool()) {
            run.scene.write(file, format!("ours at {file}.\n"));
        }
        for step in 0..STEPS {
            if step % 3 == 0 {
                run.check(seed);
            }
            run.step();
        }
        kept += run.check(seed);
    }
    assert!(kept as u64 >= seeds, "only {kept} files were kept");
}
