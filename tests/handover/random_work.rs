//! Random work with real tools. Whenever the flush exits 0, a fresh mirror equals this one in bytes,
//! execute bits and links, but for what the flush named.
//!
//! `RELAYFILE_TEST_WORK_SEEDS` sets how many seeds run.

use std::{collections::BTreeMap, fs, os::unix::fs::MetadataExt, path::Path};

use fastrand::Rng;

use super::next;
use crate::scene::{Scene, faces, require_program};

const NAMES: [&str; 7] = ["a", "b.sh", "c.json", "out.tmp", "d", "d/e", "d/f/g"];
const GIT: &str = "git -c user.name=test -c user.email=test@localhost";

fn step(rng: &mut Rng) -> String {
    let [one, other] = [(); 2].map(|()| NAMES[rng.usize(..NAMES.len())]);
    let text = rng.u16(..);
    let command = match rng.u8(..16) {
        0..=2 => format!("mkdir -p $(dirname {one}); echo {text} > {one}"),
        3 => format!("echo {text} >> {one}"),
        4 | 5 => format!("test -f {one} && chmod +x {one}"),
        6 => format!("test -f {one} && chmod -x {one}"),
        7 => format!("ln -sfnT {other} {one}"),
        8 => format!("mv -T {one} {other}"),
        9 => format!("rm -r {one}"),
        10 => format!("cp -aT {one} {other}"),
        11 => format!("git add -A; {GIT} commit -m {text}"),
        12 => format!("{GIT} stash --include-untracked"),
        13 => {
            ["git stash pop", "git checkout HEAD~1 -- .", "git reset --hard"][rng.usize(..3)].into()
        }
        14 => format!(
            "sqlite3 app.db 'create table if not exists t(n); insert into t values ({text})'"
        ),
        _ => {
            format!("sqlite3 app.db 'pragma journal_mode = {}'", ["wal", "delete"][rng.usize(..2)])
        }
    };
    format!("({command}) > /dev/null 2>&1 || true\n")
}

/// For each file its execute bit and bytes, and for each link its target.
fn tree(top: &Path, dir: &Path, found: &mut BTreeMap<String, String>) {
    for entry in fs::read_dir(dir).unwrap().map(Result::unwrap) {
        let (path, about) = (entry.path(), entry.metadata().unwrap());
        let name = path.strip_prefix(top).unwrap().to_str().unwrap().to_owned();
        if [".git", ".relay"].contains(&&*name) {
            continue;
        } else if about.is_dir() {
            tree(top, &path, found);
        } else if about.is_symlink() {
            found.insert(name, format!("link to {:?}", fs::read_link(&path).unwrap()));
        } else {
            let hash = relayfile_state::Hash::of(fs::read(&path).unwrap());
            found.insert(name, format!("{:o} {hash}", about.mode() & 0o100));
        }
    }
}

#[test]
fn a_fresh_mirror_has_whatever_a_flush_vouched_for() {
    if !require_program("git") || !require_program("sqlite3") {
        return;
    }
    let seeds = std::env::var("RELAYFILE_TEST_WORK_SEEDS").map_or(2, |it| it.parse().unwrap());
    let (mut flushes, mut compared) = (0, 0);
    for (seed, face) in (0..seeds).flat_map(|seed| faces().into_iter().map(move |it| (seed, it))) {
        let (mut rng, scene) = (Rng::with_seed(seed), Scene::with(&[("a", "first\n")]));
        let daemon = scene.daemon(face);
        scene.run(&["ready", "--wait"]).exits(0);
        let mut script = String::from("git init -q\n");
        scene.shell(&script);
        for _ in 0..4 {
            let work: String = (0..rng.usize(4..16)).map(|_| step(&mut rng)).collect();
            scene.shell(&work);
            script += &(work + "# flush\n");
            let flushed = scene.run(&["flush"]);
            flushes += 1;
            if flushed.code != Some(0) {
                continue;
            }
            let [ours, theirs] = [&*scene, &next(&scene)].map(|mirror| {
                let mut found = BTreeMap::new();
                tree(&mirror.dir, &mirror.dir, &mut found);
                found.retain(|name, _| !flushed.output().contains(&format!(" {name}: ")));
                found
            });
            assert_eq!(ours, theirs, "seed {seed} {face:?}:\n{script}{}", flushed.output());
            compared += 1;
        }
        daemon.stop();
    }
    assert!(compared * 10 >= flushes * 9, "only {compared} of {flushes} flushes exited 0");
}
