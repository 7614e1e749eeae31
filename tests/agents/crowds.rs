//! Callers that wait, or an owner that is frozen, hold nobody else up.

use std::{fs, process::Command};

use nix::sys::signal::Signal;

use super::begin;
use crate::scene::{Process, Scene, require_fuse, require_program, wait_until};

fn waiters(scene: &Scene, count: usize) -> Vec<Process> {
    (0..count).map(|_| begin(scene, &["wait", "done"])).collect()
}

fn descriptors(process: &Process) -> usize {
    fs::read_dir(format!("/proc/{}/fd", process.pid())).unwrap().count()
}

fn flush_and_release(scene: &Scene, waiters: Vec<Process>) {
    scene.write("work", "1");
    scene.run(&["flush"]).exits(0);
    scene.put("done", "");
    waiters.into_iter().for_each(|waiter| drop(waiter.wait().exits(0).says("done")));
}

#[test]
fn every_waiting_caller_is_served_at_once_beside_a_flush() {
    let scene = Scene::with(&[]);
    let daemon = scene.daemon(&[]);
    let (idle, crowd) = (descriptors(&daemon), waiters(&scene, 100));
    wait_until("more are served than the door holds", || descriptors(&daemon) > idle + 80);
    flush_and_release(&scene, crowd);
}

#[test]
fn callers_for_whom_there_are_no_descriptors_take_turns() {
    if !require_program("prlimit") {
        return;
    }
    let scene = Scene::with(&[]);
    let (inner, mut outer) = (scene.mount_command(&[]), Command::new("prlimit"));
    outer.arg("--nofile=256").arg(inner.get_program()).args(inner.get_args());
    outer.envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let daemon = Process::spawn(&mut outer);
    scene.wait_ready();
    let crowd = waiters(&scene, 140);
    wait_until("every seat is taken", || descriptors(&daemon) > 128);
    flush_and_release(&scene, crowd);
}

#[test]
fn status_ends_while_the_mount_is_suspended() {
    if !require_fuse() {
        return;
    }
    let scene = Scene::with(&[]);
    let mut daemon = scene.daemon(&["--fuse"]);
    scene.run(&["ready", "--wait"]).exits(0);
    daemon.signal(Signal::SIGSTOP);
    let status = scene.run(&["status", "--json"]).json();
    daemon.signal(Signal::SIGCONT);
    assert!(status["code"] == "unresponsive" || status["running"] == false, "{status}");
}
