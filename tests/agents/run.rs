//! `run`, and the beginnings and ends of a daemon that it relies on.

use std::process::Command;

use nix::sys::signal::Signal;
use relayfile_fixtures::{Fault, Gate};

use super::{faces, on_collision_course};
use crate::scene::{
    Process, Scene, fetches, require_fuse, require_program, require_root, wait_until, writes,
};

fn run_command(scene: &Scene, flags: &[&str], script: &str) -> Command {
    let mut command = scene.mount_command(&[&["run"], flags].concat());
    command.args(["--", "sh", "-ec", script]);
    command
}

fn run(scene: &Scene, flags: &[&str], script: &str) -> Process {
    Process::spawn(&mut run_command(scene, flags, script))
}

#[test]
fn the_command_sees_the_files_but_no_token_and_its_work_and_status_come_back() {
    for face in faces() {
        let scene = Scene::with(&[("in.md", "task"), (".gitignore", "target/\n")]);
        let script = "test -z \"$RELAYFILE_TOKEN\"; cat in.md | tee out.md; \
                      mkdir target; echo built > target/a; exit 7";
        let ended = run(&scene, face, script).wait().exits(7);
        assert_eq!((&*ended.stdout, &*ended.log), ("task", ""));
        assert_eq!(scene.remote_files(), [".gitignore", "in.md", "out.md"]);
        assert!(!scene.is_mounted());
    }
}

#[test]
fn a_finished_mirror_catches_up_before_the_command_starts_with_or_without_a_daemon() {
    for live in [false, true] {
        let scene = Scene::with(&[("a", "old")]);
        scene.sync();
        let _daemon = live.then(|| scene.daemon(&["--websocket=false", "--interval", "1h"]));
        scene.put("a", "new");
        run(&scene, &[], "cp a b").wait().exits(0);
        assert_eq!(scene.remote("b").unwrap(), "new");
    }
}

#[test]
fn work_that_is_not_stored_fails_the_run() {
    let scene = Scene::with(&[("in.md", "task")]);
    scene.service.fail_when(writes, Fault::refuse(403, "forbidden"));
    run(&scene, &[], "echo work > out.md").wait().exits(77).says("out.md");
    assert!(scene.keeps("work"));
}

#[test]
fn a_mirror_that_cannot_be_made_never_starts_the_command() {
    let mut scene = Scene::with(&[("in.md", "task")]);
    scene.mirror.token = "expired".into();
    run(&scene, &[], "touch ../started").wait().exits(77);
    assert!(!scene.outside("started").exists());
}

#[test]
fn a_missing_or_killed_command_exits_as_in_a_shell() {
    let scene = Scene::with(&[]);
    run(&scene, &[], "kill -KILL $$").wait().exits(137);
    Process::run(scene.mount_command(&["run"]).arg("no-such-agent")).exits(127);
}

#[test]
fn a_signal_goes_to_the_command_whose_last_write_is_stored() {
    for face in faces() {
        let scene = Scene::with(&[]);
        let script = "trap 'sleep 0.3; echo last > result.md; exit 3' TERM; touch ../started; \
                      while :; do sleep 0.05; done";
        let running = run(&scene, face, script);
        wait_until("the command starts", || scene.outside("started").exists());
        running.stop().exits(3);
        assert_eq!(scene.remote("result.md").unwrap(), "last\n");
    }
}

#[test]
fn as_a_containers_first_process_it_reaps_orphans() {
    if !require_root() || !require_program("unshare") {
        return;
    }
    let scene = Scene::with(&[]);
    let script = "test $PPID = 1; orphan=$(sleep 0.1 & echo $!); \
                  while test -e /proc/$orphan; do sleep 0.02; done; echo done > out.md";
    let inner = run_command(&scene, &[], script);
    let mut outer = Command::new("unshare");
    outer.args(["--pid", "--kill-child", "--mount-proc"]).arg(inner.get_program());
    outer.args(inner.get_args()).env("RELAYFILE_TOKEN", &scene.token).env("HOME", &scene.home);
    Process::run(&mut outer).exits(0);
    assert_eq!(scene.remote("out.md").unwrap(), "done\n");
}

#[test]
fn with_no_wait_the_command_starts_before_the_files_arrive() {
    if !require_fuse() {
        return;
    }
    let (scene, gate) = (Scene::with(&[("in.md", "task")]), Gate::default());
    run(&scene, &["--no-wait"], "true").wait().exits(2).says("needs FUSE");
    scene.service.fail_when(fetches, Fault::Hang(gate.clone()));
    let running = run(&scene, &["--fuse", "--no-wait"], "touch ../started; cp in.md out.md");
    wait_until("the command starts", || scene.outside("started").exists());
    gate.open();
    running.wait().exits(0);
    assert_eq!(scene.remote("out.md").unwrap(), "task");
}

#[test]
fn a_busy_mount_is_served_for_a_moment_after_sigterm() {
    if !require_fuse() {
        return;
    }
    let scene = Scene::with(&[]);
    let daemon = scene.daemon(&["--fuse"]);
    scene.run(&["ready", "--wait", "--current"]).exits(0);
    scene.shell(&format!("kill -TERM {}; sleep 1; echo last > \"$(pwd -P)/out\"", daemon.pid()));
    daemon.wait().exits(0);
    assert_eq!(scene.remote("out").unwrap(), "last\n");
}

#[test]
fn sigterm_over_a_held_conflict_copy_is_no_success() {
    let scene = on_collision_course();
    let mut daemon = scene.spawn(&["--conflicts", "hold"]);
    scene.wait_state("the conflict shows", |state| state["pendingConflicts"] == 1);
    daemon.signal(Signal::SIGTERM);
    daemon.wait().exits(75).says("conflict copy");
}

#[test]
fn ready_current_waits_for_the_catch_up_and_the_mount() {
    for face in faces() {
        let scene = Scene::with(&[("a", "old")]);
        scene.sync();
        scene.put("a", "new");
        let daemon = scene.spawn(face);
        daemon.wait_for_log("mirroring");
        scene.run(&["ready", "--wait", "--current"]).exits(0);
        assert_eq!(scene.is_mounted(), !face.is_empty());
        assert_eq!(scene.shell("cat a").stdout, "new");
    }
}

#[test]
fn ready_wait_says_what_it_waits_for_and_ends_on_a_lasting_refusal() {
    let scene = Scene::with(&[("a", "1")]);
    scene.service.fail_when(|_| true, Fault::refuse(403, "forbidden"));
    let _daemon = scene.spawn(&[]);
    scene.wait_state("the refusal shows", |state| state["lastError"]["statusCode"] == 403);
    scene.run(&["ready"]).exits(75).says("403");
    scene.run(&["ready", "--wait", "--timeout", "3s"]).exits(77).says("still waiting").says("403");
}

#[test]
fn a_pull_only_run_has_nothing_to_store() {
    let scene = Scene::with(&[("in.md", "task")]);
    run(&scene, &["--sync-mode", "pull-only"], "cat in.md").wait().exits(0).says("task");
}

fn result_of(scene: &Scene) -> serde_json::Value {
    serde_json::from_slice(&std::fs::read(scene.outside("result")).unwrap()).unwrap()
}

#[test]
fn the_result_is_written_however_the_run_ends() {
    let mut scene = Scene::with(&[("a", "1"), ("b", "2")]);
    let file = scene.outside("result");
    let flags = ["--result", file.to_str().unwrap(), "--review"];
    let facts = |scene: &Scene| {
        ["commandStatus", "exitStatus", "stored"].map(|key| result_of(scene)[key].to_string())
    };
    run(&scene, &flags[..2], "echo 3 > a; echo 4 > c; rm b; exit 3").wait().exits(3);
    assert_eq!(facts(&scene), ["3", "3", "true"]);
    assert!(result_of(&scene)["error"].is_null());
    assert_eq!(
        result_of(&scene)["sent"],
        serde_json::json!({"created": 1, "updated": 1, "deleted": 1})
    );
    run(&scene, &flags, "echo 5 > d").wait().exits(1);
    assert_eq!(facts(&scene), ["0", "1", "false"]);
    let unsent = &result_of(&scene)["unsent"][0];
    assert_eq!((&unsent["path"], &unsent["code"]), (&"d".into(), &"unpublished".into()));
    scene.mirror.token = "expired".into();
    run(&scene, &flags, "true").wait().exits(77);
    assert_eq!(facts(&scene), ["null", "77", "false"]);
    assert_eq!(result_of(&scene)["error"]["code"], "unauthorized");
}

#[test]
fn the_last_flush_waits_out_an_outage_up_to_its_limit() {
    let scene = Scene::with(&[]);
    scene.service.fail_when(writes, Fault::refuse(503, "down"));
    let ended = run(&scene, &["--timeout", "1s", "--flush-timeout", "1s"], "echo 1 > a").wait();
    let log = ended.exits(75).says("`flush` sends the rest").log;
    assert!(!log.contains("run it again") && !log.contains("run again"), "{log}");
    let running = run(&scene, &["--timeout", "1s"], "echo 2 > a");
    running.wait_for_log("not stored yet");
    scene.service.clear_faults();
    running.wait().exits(0);
    assert_eq!(scene.remote("a").unwrap(), "2\n");
}

#[test]
fn the_command_has_the_limits_and_ignored_signals_that_run_was_given() {
    if !require_program("bash") {
        return;
    }
    let scene = Scene::with(&[]);
    let inner = run_command(&scene, &[], "kill -HUP $$; ulimit -Sn; exit 4");
    let mut outer = Command::new("bash");
    outer.args(["-c", "trap '' HUP CHLD; ulimit -Sn 500; exec \"$@\"", "-"]);
    outer.arg(inner.get_program()).args(inner.get_args());
    outer.envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?))));
    assert_eq!(Process::run(&mut outer).exits(4).stdout, "500\n");
}

#[test]
fn a_stop_reaches_an_agent_behind_a_shell_and_its_last_save_is_stored() {
    let scene = Scene::with(&[]);
    let agent = "trap 'sleep 0.3; echo last > out; exit' TERM; touch ../started; sleep 30 & wait";
    std::fs::write(scene.outside("agent"), agent).unwrap();
    let mut running = run(&scene, &[], "sh ../agent; echo never");
    wait_until("the agent starts", || scene.outside("started").exists());
    running.signal(Signal::SIGTERM);
    running.wait().exits(143);
    assert_eq!(scene.remote("out").unwrap(), "last\n");
}
