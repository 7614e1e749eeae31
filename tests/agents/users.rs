//! What another user can get from a mirror's history and its review.

use std::{fs, os::unix::process::CommandExt, process::Command};

use jiff::Timestamp;

use super::{daemon, faces};
use crate::scene::{Finished, Process, Scene, files_below, require_root};

const AGENT: u32 = 2000;
const STRANGER: u32 = 2001;

/// With the token, the state directory's name, and a copy of the binary that anybody can reach.
fn run_as(scene: &Scene, user: u32, arguments: &[&str]) -> Finished {
    let mut command = Command::new(scene.outside("binary"));
    command.args(arguments).arg("--local-dir").arg(&scene.dir).uid(user).gid(user).env_clear();
    command.env("RELAYFILE_MOUNT_STATE_DIR", &scene.state_dir).current_dir("/");
    Process::run(command.env("RELAYFILE_TOKEN", &scene.token))
}

#[test]
fn another_user_gets_no_content_and_a_stranger_not_even_a_name() {
    if !require_root() {
        return;
    }
    for face in faces().into_iter().map(Some).chain([None]) {
        let scene = Scene::with(&[("private/hidden-name", "first secret")]);
        fs::copy(scene.binary().get_program(), scene.outside("binary")).unwrap();
        scene.once(&["--review"]).exits(0);
        scene.shell(&format!("chmod 755 .. .; chmod 700 private; chown {AGENT} ."));
        let _mount = face.map(|face| daemon(&scene, face, &["--review", "--allow-other"]));
        let before = Timestamp::now().to_string();
        scene.put("private/hidden-name", "second secret");
        scene.run(&["ready", "--current"]).exits(0);
        scene.shell("printf 'third secret' > private/hidden-name");

        let restore = ["restore", "--to", &before, "."];
        for command in [&restore[..], &["restore", "--dry-run", "."], &["diff"], &["publish"]] {
            for user in [AGENT, STRANGER] {
                let refused = run_as(&scene, user, command).exits(1).output();
                assert!(!refused.contains("secret") && !refused.contains("hidden"), "{refused}");
            }
        }
        for command in [&["log"][..], &["wait", "--timeout", "5s", "*"]] {
            assert!(!run_as(&scene, STRANGER, command).exits(1).output().contains("hidden"));
        }
        // The agent may follow a running mirror, but not into what is closed to it.
        for name in ["hidden-file", "open"] {
            scene.put(name, "1");
        }
        scene.run(&["ready", "--current"]).exits(0);
        scene.shell("chmod 600 hidden-file");
        for command in [&["log", "--json"][..], &["wait", "--timeout", "5s", "*"]] {
            let followed = run_as(&scene, AGENT, command).exits(face.is_none().into()).output();
            assert!(!followed.contains("hidden") && (face.is_none() || followed.contains("open")));
        }

        assert_eq!(scene.read("private/hidden-name").unwrap(), "third secret");
        assert_eq!(scene.service.writes().len(), 0);
        let history = files_below(&scene.state_dir).into_iter().filter(|it| it.contains("-v1"));
        for name in history {
            let mut cat = Command::new("cat");
            Process::run(cat.arg(scene.state_dir.join(name)).uid(AGENT).gid(AGENT)).exits(1);
        }
    }
}
