//! Running an agent, following its changes, undoing them and reviewing them.

mod changes;
mod codes;
mod crowds;
mod marks;
mod restore;
mod review;
mod run;
mod safeguards;
mod terminal;
mod users;

use serde_json::Value;

use crate::scene::{Process, Scene, faces};

/// A daemon that is current, with its mount up if it has one.
fn daemon(scene: &Scene, face: &[&str], flags: &[&str]) -> Process {
    let daemon = scene.daemon(&[face, flags].concat());
    scene.run(&["ready", "--wait", "--current"]).exits(0);
    daemon
}

/// Starts a command on the mirror, and does not wait.
fn begin(scene: &Scene, arguments: &[&str]) -> Process {
    let mut command = scene.binary();
    command.args(arguments).arg("--local-dir").arg(&scene.dir);
    Process::spawn(command.env("RELAYFILE_TOKEN", &scene.token))
}

/// The whole lines of a command's output, as JSON.
fn objects(output: &str) -> Vec<Value> {
    let lines = output.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    lines.map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// A finished mirror in which `a.md` is about to lose "mine" to a peer's "theirs".
fn on_collision_course() -> Scene {
    let scene = Scene::with(&[("a.md", "base\n")]);
    scene.sync();
    scene.write("a.md", "mine\n");
    scene.put("a.md", "theirs\n");
    scene
}
