//! The mount's own token stays out of the workspace, the process list and the command's reach.

use std::{fs, os::unix::process::CommandExt, process::Command};

use serde_json::json;

use super::holders;
use crate::scene::{Process, Scene, require_abilities, require_root};

#[test]
fn a_credentials_file_in_the_mirror_neither_leaves_nor_is_replaced() {
    let scene = Scene::with(&[("auth.json", "{}")]);
    scene.sync();
    let ours = json!({ "token": scene.token }).to_string();
    ["auth.json", "auth.json.tmp-1", "auth.json.lock"]
        .iter()
        .for_each(|name| scene.write(name, &ours));
    scene.once(&["--creds-file", scene.path("auth.json").to_str().unwrap()]).exits(0);
    scene.put("auth.json", r#"{"token": "a peer's"}"#);
    // A later run need not name it.
    scene.once(&["--ignore", "!auth.json"]).exits(0);
    scene.run(&["add", "auth.json"]).exits(1).says("own credentials");
    assert_eq!((scene.read("auth.json").unwrap(), holders(&scene, &scene.token)), (ours, vec![]));
}

#[test]
fn the_token_leaves_the_command_line_and_the_environment() {
    let scene = Scene::with(&[]);
    for flag in [vec!["--token", &scene.token], vec![&format!("-token={}", scene.token)]] {
        let daemon = scene.daemon(&flag);
        let shown = |name| fs::read_to_string(format!("/proc/{}/{name}", daemon.pid()));
        assert!(shown("cmdline").unwrap().contains("--workspace"));
        for name in ["cmdline", "environ"] {
            assert!(!shown(name).unwrap_or_default().contains(&scene.token), "it is in {name}");
        }
    }
}

#[test]
fn the_command_cannot_look_into_the_process_that_runs_it() {
    if !require_root() || !require_abilities(&["a closed /proc"]) {
        return;
    }
    let scene = Scene::with(&[]);
    fs::copy(scene.binary().get_program(), scene.outside("binary")).unwrap();
    scene.shell("chown -R 2000 ..");
    let mut command = Command::new(scene.outside("binary"));
    command.args(scene.mount_command(&["run"]).get_args()).uid(2000).gid(2000).current_dir("/");
    command.env("RELAYFILE_TOKEN", &scene.token).env("HOME", &scene.home);
    let script = "env; cat /proc/$PPID/environ /proc/$PPID/maps; echo work > a";
    let run = Process::run(command.args(["--", "sh", "-c", script])).exits(0).says("denied");
    assert!(!run.output().contains(&scene.token) && !run.output().contains("[heap]"));
    assert_eq!(scene.remote("a").unwrap(), "work\n");
}

#[test]
fn a_token_file_in_another_shape_is_refused_with_the_cause() {
    let scene = Scene::with(&[]);
    let file = scene.outside("token");
    let once = |text: &str| {
        fs::write(&file, text.replace("TOKEN", &scene.token)).unwrap();
        let run = scene.once(&["--token-file", file.to_str().unwrap()]);
        assert!(!run.output().contains(&scene.token));
        run
    };
    once("\u{feff}TOKEN\r\n\r\n").exits(0);
    once("\"TOKEN\"\n").exits(1).says("in quotes");
    once("KEY=TOKEN\n").exits(1).says("NAME=VALUE");
    once("Bearer TOKEN\n").exits(1).says("more than one word");
}
