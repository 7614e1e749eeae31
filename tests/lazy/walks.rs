//! Reading ahead, and callers that wait.

use std::{fs, time::Duration};

use relayfile_fixtures::{Config, Fault, Gate, Profile, Request};

use super::{ALL_LAZY, fetch_count, tree};
use crate::{
    fuse::{mount_ready, needs_fuse},
    scene::{Scene, fetches, wait_until},
};

#[test]
fn a_walk_is_read_ahead_and_not_beyond_where_it_began() {
    needs_fuse!();
    let scene = tree(Config { round_trip: Duration::from_millis(10), ..Profile::Go.into() });
    let _daemon = mount_ready(&scene, &ALL_LAZY);
    scene.shell("grep -r file d3 | wc -l").says("50");
    scene.run(&["ready", "--current"]).exits(0);
    assert_eq!(scene.state()["counters"]["filesDownloaded"], 50);
    scene.service.clear_journal();
    scene.shell("grep -r --exclude-dir=.relay file . | wc -l").says("500");
    let calls = scene.service.requests().len();
    assert!(calls < 150, "{calls} calls");
}

#[test]
fn listing_and_scattered_reads_fetch_little() {
    needs_fuse!();
    let scene = tree(Profile::Go);
    let _daemon = mount_ready(&scene, &ALL_LAZY);
    scene.shell("ls -lR | grep -c md").says("500");
    assert_eq!(fetch_count(&scene), 0);
    scene.shell("cat d?/e4/14?.md").exits(0);
    scene.run(&["ready", "--current"]).exits(0);
    assert!(scene.state()["counters"]["filesDownloaded"].as_u64() < Some(60));
}

#[test]
fn a_tool_that_asks_only_for_sizes_does_not_wait_for_each_file() {
    needs_fuse!();
    // Every fourth size could be that of base64. No two are alike, or the store would have them.
    let text = |n: usize| format!("{n:0width$}", width = 4 + n / 10 % 4).into();
    let file = |n: usize| (format!("d{}/e{}/{n}", n % 2, n % 10), text(n));
    let scene = Scene::seeded(Profile::Go, (0..4000).map(file));
    let _daemon = mount_ready(&scene, &ALL_LAZY);
    scene.shell("find d1 > /dev/null; ls -lR d1 > /dev/null").exits(0);
    scene.run(&["ready", "--current"]).exits(0);
    assert!(fetch_count(&scene) < 400, "{} requests", fetch_count(&scene));
    assert_eq!(scene.state()["counters"]["filesDownloaded"], 500);
    let is_within = |it: &Request| it.param("path").is_none_or(|path| path.contains("/d1"));
    assert!(scene.service.requests().iter().filter(|it| fetches(it)).all(is_within));
}

#[test]
fn callers_that_wait_take_no_threads() {
    needs_fuse!();
    let (scene, gate) = (tree(Profile::Bare), Gate::default());
    let _daemon = mount_ready(&scene, &["--lazy", "**", "--timeout", "2m"]);
    scene.shell("ls -R").exits(0);
    scene.service.fail_when(fetches, Fault::Hang(gate.clone()));
    std::thread::scope(|threads| {
        for name in scene.remote_files().into_iter().take(200) {
            let path = scene.path(&name);
            threads.spawn(move || assert_eq!(fs::read(path).unwrap().len(), 9));
        }
        let is_full = || scene.state()["pendingDownloads"].as_u64() >= Some(200);
        wait_until("they all wait", is_full);
        let running =
            fs::read_dir(format!("/proc/{}/task", crate::fuse::face_of(&scene))).unwrap().count();
        gate.open();
        assert!(running < 50, "{running} threads");
    });
}
