//! SIGKILL at seeded moments amid evictions, with flags that change from run to run.
//!
//! `RELAYFILE_TEST_KILLS=300` makes a long run of it.

use std::{
    fs,
    sync::atomic::{AtomicUsize, Ordering},
    thread,
    time::Duration,
};

use fastrand::Rng;
use relayfile_fixtures::Profile;

use super::files;
use crate::{
    fuse::{crash_whole, mount, needs_fuse},
    scene::{Scene, detach, wait_until},
};

const KILLS_A_SCENE: u64 = 10;

#[test]
fn no_eviction_becomes_a_delete() {
    needs_fuse!();
    let kills = std::env::var("RELAYFILE_TEST_KILLS").map_or(KILLS_A_SCENE, |n| n.parse().unwrap());
    let evicted: usize = (0..kills.div_ceil(KILLS_A_SCENE)).map(trial).sum();
    assert!(evicted > 0, "no kill came after an eviction");
}

/// Returns how many kills came after an eviction.
fn trial(seed: u64) -> usize {
    // Too few for the brake, which would hide a delete.
    let workspace = files(18, 20_000, |n| format!("d{}/{n}", n % 3));
    let scene = Scene::seeded(Profile::ALL[seed as usize % Profile::ALL.len()], workspace.clone());
    let (mut rng, mut evicted) = (Rng::with_seed(seed), 0);
    for _ in 0..KILLS_A_SCENE {
        let daemon = mount(&scene, &["--lazy", "**", "--cache-max-size", "100K"]);
        let (reads, enough) = (AtomicUsize::new(0), rng.usize(1..30));
        thread::scope(|threads| {
            let (dir, reads, workspace) = (&scene.dir, &reads, &workspace);
            threads.spawn(move || {
                for (name, bytes) in workspace.iter().cycle() {
                    let Ok(read) = fs::read(dir.join(name)) else { return };
                    assert!(read == *bytes, "{name} differs");
                    reads.fetch_add(1, Ordering::Relaxed);
                }
            });
            wait_until("some files have been read", || reads.load(Ordering::Relaxed) >= enough);
            thread::sleep(Duration::from_micros(rng.u64(..20_000)));
            crash_whole(&scene, daemon);
        });
        detach(&scene.dir);
        evicted += usize::from(scene.files().len() < reads.into_inner().min(workspace.len()));
        if let Some(flags) = [&[][..], &["--lazy", "d1/"], &["--exclude", "d2"]].get(rng.usize(..6))
        {
            scene.once(flags).exits(0);
        }
        assert_eq!(scene.service.writes().len(), 0, "seed {seed}");
    }
    scene.sync();
    scene.assert_mirrored();
    assert_eq!((scene.remote_files().len(), scene.conflict_copies().len()), (18, 0), "seed {seed}");
    evicted
}
