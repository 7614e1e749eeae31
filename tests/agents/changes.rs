//! `log`, `wait`, and watchers inside a mount.

use std::collections::BTreeSet;

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use serde_json::Value;

use super::{begin, daemon, faces, objects};
use crate::scene::{Scene, require_fuse, wait_for, wait_until};

fn brief(records: &[Value]) -> Vec<String> {
    let word = |record: &Value, key| record[key].as_str().unwrap().to_owned();
    records.iter().map(|it| ["from", "change", "path"].map(|key| word(it, key)).join(" ")).collect()
}

fn log(scene: &Scene, arguments: &[&str]) -> Vec<Value> {
    objects(&scene.run(&[&["log", "--json"], arguments].concat()).exits(0).stdout)
}

#[test]
fn the_log_streams_what_the_files_show_and_resumes_after_a_crash() {
    for face in faces() {
        let scene = Scene::with(&[("issues/1", "1"), ("other", "x")]);
        let mount = daemon(&scene, face, &[]);
        scene.shell("cat issues/1; test ! -e issues/2");
        let stream = begin(&scene, &["log", "--follow", "--after", "0", "--json", "issues/**"]);
        let streamed = |count| {
            wait_for("a record", || Some(objects(&stream.stdout())).filter(|it| it.len() == count))
        };
        scene.put("other", "unwatched");
        scene.put("issues/2", "2");
        streamed(1);
        assert_eq!(scene.shell("cat issues/2; printf edited > issues/1").stdout, "2");
        let records = streamed(2);
        assert_eq!(brief(&records), ["remote created issues/2", "local updated issues/1"]);
        assert_eq!(records[1]["hash"], relayfile_state::Hash::of("edited").to_string());
        assert!(records[1]["revision"].is_string());

        mount.crash();
        scene.delete_remote("issues/2");
        scene.sync();
        let since = log(&scene, &["--after", &records[1]["seq"].to_string()]);
        assert_eq!(brief(&since), ["remote deleted issues/2"]);
        assert_eq!(streamed(3)[2], since[0]);
        stream.stop().exits(0);
    }
}

#[test]
fn no_record_is_lost_or_repeated_whenever_the_daemon_is_killed() {
    let (scene, mut rng) = (Scene::with(&[("seed", "")]), fastrand::Rng::with_seed(14));
    let mut expected = BTreeSet::new();
    for round in 0..6 {
        let mount = daemon(&scene, &[], &[]);
        for n in 0..40 {
            scene.put(&format!("theirs/{round}-{n}"), format!("t{round}-{n}"));
            scene.write(&format!("ours/{round}-{n}"), format!("o{round}-{n}"));
            expected.insert(format!("remote created theirs/{round}-{n}"));
            expected.insert(format!("local created ours/{round}-{n}"));
        }
        let last = format!("ours/{round}-{}", rng.usize(..40));
        wait_until("some are sent", || scene.remote(&last).is_some());
        mount.crash();
    }
    scene.sync();
    let records = log(&scene, &[]);
    assert!(records.iter().zip(1..).all(|(record, seq)| record["seq"] == seq));
    let mut recorded = brief(&records);
    recorded.sort();
    assert_eq!(recorded, Vec::from_iter(expected));
}

#[test]
fn a_name_stays_text_and_a_reader_is_told_what_it_has_missed() {
    let scene = Scene::with(&[]);
    scene.sync();
    scene.write("a\n1 forged\x1b", "1");
    scene.sync();
    let text = scene.run(&["log", "--since", "1m"]).exits(0).stdout;
    assert!(text.lines().count() == 1 && text.ends_with("created a\\n1 forged\\u{1b}\n"), "{text}");
    scene.run(&["log", "--after", "7"]).exits(1).says("record ends");
}

#[test]
fn a_bad_pattern_time_size_or_path_is_named() {
    let scene = Scene::with(&[]);
    scene.sync();
    for arguments in [
        &["log", "a["][..],
        &["wait", "../a"],
        &["log", "--since", "teatime"],
        &["restore", "a", "--to", "12"],
        &["restore", "../a"],
        &["diff", "/etc"],
        &["publish", ".relay"],
        &["--protect", "*.[a"],
        &["--history-max-size", "lots"],
    ] {
        scene.run(arguments).exits(2).says(arguments.last().unwrap().trim_start_matches("../"));
    }
}

#[test]
fn wait_prints_a_peers_file_once_it_can_be_read_with_or_without_a_daemon() {
    for face in faces().into_iter().map(Some).chain([None]) {
        let scene = Scene::with(&[("a.md", "a")]);
        scene.sync();
        let _mount = face.map(|face| daemon(&scene, face, &[]));
        assert_eq!(scene.run(&["wait", "*.md"]).exits(0).stdout, "a.md\n");
        scene.run(&["wait", "--timeout", "200ms", "handoff/*.json"]).exits(75);
        let waiting = begin(&scene, &["wait", "handoff/*.json"]);
        scene.put("handoff/done.json", "done");
        assert_eq!(waiting.wait().exits(0).output(), "handoff/done.json\n");
        assert_eq!(scene.shell("cat handoff/done.json").stdout, "done");
    }
}

#[test]
fn inotify_in_the_mount_sees_a_peers_creates_edits_and_deletes_and_nothing_is_sent() {
    if !require_fuse() {
        return;
    }
    let scene = Scene::with(&[("a", "old"), ("unseen", "u")]);
    let _mount = daemon(&scene, &["--fuse"], &[]);
    let watcher = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).unwrap();
    watcher.add_watch(&scene.dir, AddWatchFlags::IN_CREATE | AddWatchFlags::IN_MODIFY).unwrap();
    for (path, name, mask) in [
        ("a", "a", AddWatchFlags::IN_MODIFY),
        ("b", "b", AddWatchFlags::IN_CREATE),
        ("dir/c", "dir", AddWatchFlags::IN_CREATE | AddWatchFlags::IN_ISDIR),
    ] {
        scene.put(path, "new");
        wait_until("the event arrives", || {
            let events = watcher.read_events().unwrap_or_default();
            events.iter().any(|it| it.mask == mask && it.name.as_deref() == Some(name.as_ref()))
        });
        assert_eq!(scene.shell(&format!("cat {path}")).stdout, "new");
    }
    let deletes = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).unwrap();
    for dir in ["", "dir"] {
        deletes.add_watch(&scene.path(dir), AddWatchFlags::IN_DELETE).unwrap();
    }
    // Nobody has looked at `unseen`, so the kernel does not know it.
    ["a", "unseen", "dir/c"].iter().for_each(|path| scene.delete_remote(path));
    let mut names = BTreeSet::new();
    wait_until("each delete is heard of", || {
        names
            .extend(deletes.read_events().unwrap_or_default().into_iter().filter_map(|it| it.name));
        names.iter().eq(["a", "c", "dir", "unseen"])
    });
    assert_eq!(scene.shell("ls; test ! -e a; test ! -e dir").stdout, "b\n");
    scene.put("dir/c", "back");
    scene.wait_local("dir/c", "back");
    scene.run(&["flush"]).exits(0);
    assert_eq!(scene.service.writes().len(), 0);
}

#[test]
fn a_pattern_may_begin_with_the_mirrors_directory_and_a_time_may_count_days() {
    let scene = Scene::with(&[]);
    scene.sync();
    scene.put("handoff/done", "1");
    let pattern = scene.path("handoff/*").display().to_string();
    scene.run(&["wait", "--timeout", "10s", &pattern]).exits(0).says("handoff/done");
    scene.run(&["log", "--since", "2d", &pattern]).exits(0).says("handoff/done");

    scene.run(&["restore", "--to", "2999-01-01T00:00:00Z", "."]).exits(2).says("future");
}
