//! The command lines, signals and files of the launchers that were written for upstream.

use std::{fs, path::PathBuf, process::Command};

use nix::sys::signal::Signal;
use relayfile_fixtures::{Fault, Profile};
use serde_json::{Value, json};

use super::{hold_downloads, text};
use crate::scene::{Process, Scene, files_below, wait_for, writes};

fn lease_file(scene: &Scene, extension: &str) -> Option<PathBuf> {
    let folder = scene.home.join(".cache/relayfile/mount-leases");
    files_below(&folder).iter().find(|name| name.ends_with(extension)).map(|name| folder.join(name))
}

fn read_json(file: PathBuf) -> Value {
    serde_json::from_slice(&fs::read(file).unwrap()).unwrap()
}

#[test]
fn the_environment_alone_starts_a_mount_even_without_a_home() {
    let scene = Scene::with(&[("a", "1")]);
    let mut command = scene.binary();
    command.env("HOME", scene.outside("missing/home")).env("XDG_CACHE_HOME", "/dev/null").envs([
        ("RELAYFILE_BASE_URL", format!("{}/", scene.url).as_str()),
        ("RELAYFILE_WORKSPACE", &scene.workspace),
        ("RELAYFILE_REMOTE_PATH", &scene.root),
        ("RELAYFILE_LOCAL_DIR", text(&scene.dir)),
        ("RELAYFILE_MOUNT_TOKEN", &scene.token),
        ("RELAYFILE_MOUNT_INTERVAL", "1s"),
        ("TMPDIR", text(&scene.home)),
    ]);
    let daemon = Process::spawn(&mut command);
    scene.wait_ready();
    scene.assert_mirrored();
    assert_eq!(scene.state()["intervalMs"], 5000);
    assert!(!daemon.stop().exits(0).says("mount sync stopping").output().contains("401"));
}

#[test]
fn what_is_missing_or_misplaced_exits_1_and_a_bad_word_exits_2() {
    let scene = Scene::with(&[]);
    Process::run(scene.mount_command(&[]).env_remove("RELAYFILE_TOKEN"))
        .exits(1)
        .says("token is required");
    Process::run(&mut scene.binary()).exits(1).says("workspace is required");
    scene.once(&["--state-file", text(&scene.path("f"))]).exits(1).says("inside the mirror");
    scene.once(&["--creds-file", "missing.json"]).exits(1).says("missing.json");
    scene.spawn(&["stray"]).wait().exits(2).says("stray");
    assert!(scene.service.requests().is_empty());
}

#[test]
fn flags_that_mean_nothing_here_get_one_notice() {
    let scene = Scene::with(&[]);
    let log = scene.once(&["-pprof-addr", "127.0.0.1:6060", "-mount-kind=flush"]).exits(0).log;
    assert_eq!(
        log.lines().filter(|line| line.ends_with("--pprof-addr, --mount-kind")).count(),
        1,
        "{log}"
    );
}

#[test]
fn each_teardown_mode_delivers_with_or_without_a_daemon() {
    for live in [true, false] {
        let scene = Scene::with(&[]);
        scene.sync();
        let _daemon = live.then(|| scene.daemon(&[]));
        for mode in ["--once", "--push-local-once", "--flush-outbox-once", "--notify-flush"] {
            scene.service.fail_when(writes, Fault::refuse(503, "down"));
            scene.write("draft.json", mode);
            scene.spawn(&[mode, "--timeout", "300ms"]).wait().exits(75);
            scene.service.clear_faults();
            scene.spawn(&[mode]).wait().exits(0);
            assert_eq!(scene.remote("draft.json").unwrap(), mode);
        }
    }
}

#[test]
fn a_pull_only_mirror_never_claims_a_flush() {
    let scene = Scene::with(&[]);
    scene
        .spawn(&["--push-local-once", "--sync-mode", "pull-only"])
        .wait()
        .exits(1)
        .says("pull-only");
}

#[test]
fn a_signal_ends_a_bootstrap_as_resumable_but_hup_and_usr1_do_not() {
    let scene = Scene::with(&[("a", "1")]);
    let gate = hold_downloads(&scene);
    let mut once = scene.spawn(&["--once"]);
    scene.wait_state("it has begun", |state| state["status"] == "bootstrapping");
    once.stop().exits(75).says("initial bootstrap incomplete");

    once = scene.spawn(&["--once"]);
    scene.wait_state("it has begun again", |state| state["writer"]["pid"] == once.pid());
    once.signal(Signal::SIGHUP);
    once.signal(Signal::SIGUSR1);
    gate.open();
    once.wait().exits(0);
}

#[test]
fn usr1_syncs_and_is_acknowledged_beside_the_lease() {
    let scene = Scene::with(&[]);
    let mut daemon = scene.daemon(&["--websocket=false", "--interval", "1h"]);
    assert_eq!(read_json(lease_file(&scene, ".lock").unwrap())["pid"], daemon.pid());
    scene.put("a", "1");
    daemon.signal(Signal::SIGUSR1);
    let ack = read_json(wait_for("it acknowledges", || lease_file(&scene, ".flush-ack")));
    assert_eq!(
        [&ack["seq"], &ack["pid"], &ack["ok"]],
        [&json!(1), &json!(daemon.pid()), &json!(true)]
    );
    scene.assert_mirrored();
}

#[test]
fn a_directory_whose_lease_upstream_holds_is_left_alone() {
    let scene = Scene::with(&[("a", "1")]);
    scene.sync();
    let lease = fs::File::open(lease_file(&scene, ".lock").unwrap()).unwrap();
    lease.lock().unwrap();
    let before = scene.state();
    for mode in [&["--once"][..], &[]] {
        scene.spawn(mode).wait().exits(1).says("mount lease is already held");
    }
    assert_eq!(scene.state(), before);
}

#[test]
fn notify_flush_gives_the_answer_of_upstreams_daemon() {
    let scene = Scene::with(&[]);
    scene.sync();
    let path = lease_file(&scene, ".lock").unwrap();
    let lease = fs::File::open(&path).unwrap();
    lease.lock().unwrap();
    for (ack, timeout, code, words) in [
        (r#"{"seq":1,"ok":true}"#, "15s", 0, "flush acknowledged"),
        (r#"{"seq":2,"ok":false,"error":"no route"}"#, "15s", 75, "no route"),
        (r#"{"seq":2,"ok":true}"#, "100ms", 75, "did not answer"),
    ] {
        let script =
            r#"trap 'echo "$0" > "$1"' USR1; echo listening >&2; while sleep 0.02; do :; done"#;
        let daemon = Process::spawn(
            Command::new("sh").args(["-c", script, ack]).arg(path.with_extension("flush-ack")),
        );
        daemon.wait_for_log("listening");
        fs::write(&path, json!({ "pid": daemon.pid() }).to_string()).unwrap();
        scene.spawn(&["--notify-flush", "--timeout", timeout]).wait().exits(code).says(words);
    }
}

#[test]
fn a_seal_is_one_json_object_and_covers_the_last_write() {
    let scene = Scene::on(Profile::Hosted);
    scene.sync();
    scene.spawn(&["--checkpoint-and-seal"]).wait().exits(1).says("--checkpoint-session");
    scene.write("last", "words");
    let terms = [
        "--checkpoint-and-seal",
        "--checkpoint-session",
        "session-1",
        "--checkpoint-generation",
        "2",
    ];
    let seal = scene.spawn(&terms).wait().exits(0).json();
    assert_eq!([&seal["sessionId"], &seal["generation"]], [&json!("session-1"), &json!(2)]);
    assert_eq!(scene.remote("last").unwrap(), "words");
}

#[test]
fn no_seal_is_given_while_an_edit_is_only_in_a_conflict_copy() {
    let scene = Scene::on(Profile::Hosted);
    scene.put("a", "base\n");
    scene.sync();
    scene.write("a", "mine\n");
    scene.put("a", "theirs\n");
    let terms = ["--checkpoint-and-seal", "--checkpoint-session=s", "--checkpoint-generation=1"];
    assert_eq!(scene.spawn(&terms).wait().exits(1).says(".relay/conflicts/").stdout, "");
    scene.run(&["resolve", "--keep", "local", "a"]).exits(0);
    scene.spawn(&terms).wait().exits(0);
}

#[test]
fn a_mount_started_as_the_sdk_does_says_not_ready_before_it_reads_its_credentials() {
    let scene = Scene::with(&[("a", "1")]);
    fs::create_dir(scene.path(".relay")).unwrap();
    let launch = |variable: &str, value: &str| {
        Process::run(scene.binary().arg("--once").envs([
            ("RELAYFILE_BASE_URL", scene.url.as_str()),
            ("RELAYFILE_WORKSPACE", &scene.workspace),
            ("RELAYFILE_REMOTE_PATH", &scene.root),
            ("RELAYFILE_LOCAL_DIR", text(&scene.dir)),
            (variable, value),
        ]))
    };
    launch("RELAYFILE_MOUNT_LOCAL_LAYOUT", "scoped").exits(1);
    assert!(scene.state().is_null(), "the parent of scoped roots is not a mirror");

    launch("RELAYFILE_MOUNT_CREDS_FILE", "missing.json").exits(1);
    assert_eq!(scene.state()["status"], "bootstrapping");
    assert!(!scene.is_ready());

    launch("RELAYFILE_TOKEN", &scene.token).exits(0);
    scene.assert_mirrored();
    launch("RELAYFILE_MOUNT_CREDS_FILE", "missing.json").exits(1);
    assert!(scene.is_ready(), "a state that is there is left alone");
}
