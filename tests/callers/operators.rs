//! systemd, logs, metrics, `doctor`, and what the binary says about itself.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
    os::unix::net::UnixDatagram,
};

use relayfile_fixtures::Fault;
use serde_json::Value;

use super::{hold_downloads, text};
use crate::scene::{Process, Scene, wait_until};

#[test]
fn systemd_hears_ready_only_once_the_guard_passes() {
    let scene = Scene::with(&[("a", "1")]);
    let gate = hold_downloads(&scene);
    let (address, token) = (scene.outside("notify"), scene.outside("token"));
    let manager = UnixDatagram::bind(&address).unwrap();
    manager.set_nonblocking(true).unwrap();
    fs::write(&token, format!("{}\n", scene.token)).unwrap();
    let mut heard = String::new();
    let mut wait_to_hear = |word: &str| {
        wait_until(word, || {
            let mut message = [0; 4096];
            heard += &String::from_utf8_lossy(
                manager.recv(&mut message).map_or(&[], |len| &message[..len]),
            );
            heard.contains(word)
        });
        heard.clone()
    };
    let mut command = scene.mount_command(&["--token-file", text(&token)]);
    let daemon =
        Process::spawn(command.env_remove("RELAYFILE_TOKEN").env("NOTIFY_SOCKET", &address));
    for word in ["STATUS=bootstrapping", "EXTEND_TIMEOUT_USEC=", "WATCHDOG=1"] {
        assert!(!wait_to_hear(word).contains("READY=1"));
    }
    gate.open();
    wait_to_hear("READY=1");
    assert!(scene.is_ready());
    daemon.stop().exits(0);
    wait_to_hear("STOPPING=1");
}

#[test]
fn the_unit_gives_the_daemon_no_mount_namespace() {
    let unit = include_str!("../../packaging/relayfile-mount@.service");
    let hiding = [
        "Private",
        "Protect",
        "ReadWrite",
        "ReadOnly",
        "Inaccessible",
        "Bind",
        "Root",
        "DynamicUser",
        "MountFlags",
    ];
    assert_eq!(unit.lines().find(|line| hiding.iter().any(|key| line.starts_with(key))), None);
}

#[test]
fn every_line_of_a_json_log_is_json() {
    let scene = Scene::with(&[("a", "1")]);
    let log = scene.once(&["--log-format", "json"]).exits(0).log;
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(
        lines
            .iter()
            .any(|line| line["level"] == "info" && line["message"] == "mount sync cycle completed"),
        "{log}"
    );
}

#[test]
fn metrics_are_served_on_the_address_that_the_log_names() {
    let scene = Scene::with(&[("a", "1")]);
    let daemon = scene.daemon(&["--metrics-addr", "127.0.0.1:0", "--log-format", "json"]);
    daemon.wait_for_log("/metrics");
    let log = daemon.log();
    let address =
        log.split("metrics at http://").nth(1).and_then(|rest| rest.split('/').next()).unwrap();
    let get = |path: &str| {
        let (mut stream, mut reply) = (TcpStream::connect(address).unwrap(), String::new());
        write!(stream, "GET {path} HTTP/1.1\r\nHost: {address}\r\n\r\n").unwrap();
        stream.read_to_string(&mut reply).unwrap();
        reply
    };
    let ready =
        format!("relayfile_mount_ready{{workspace=\"{}\",root=\"/repo\"}} 1\n", scene.workspace);
    wait_until("the metrics say ready", || get("/metrics").contains(&ready));
    assert!(get("/other").starts_with("HTTP/1.1 404"));
    scene.peer("second").spawn(&["--metrics-addr", address]).wait().exits(1).says("--metrics-addr");
}

#[test]
fn doctor_names_what_is_wrong_and_changes_nothing() {
    let mut scene = Scene::with(&[]);
    let doctor = |scene: &Scene| Process::run(&mut scene.mount_command(&["doctor"]));
    doctor(&scene).exits(0).says("/repo is empty");
    scene.mirror.token = scene.service.scoped_token(&["fs:read"]);
    doctor(&scene).exits(0).says("ask for fs:write");
    scene
        .service
        .fail_when(|request| request.mentions("/repo"), Fault::refuse(403, "not your workspace"));
    doctor(&scene).exits(77).says("not your workspace");
    scene.service.set_online(false);
    doctor(&scene).exits(75).says("FAIL  service");
    assert!(!scene.has(".relay") && !scene.state_dir.exists() && scene.service.writes().is_empty());
}

#[test]
fn doctor_says_when_it_is_not_testing_what_it_was_given() {
    let scene = Scene::with(&[]);
    scene.run(&["doctor"]).exits(1).says("is not a mirror");
    scene.sync();
    let elsewhere = format!("{}/elsewhere", scene.url);
    scene.run(&["doctor", "--base-url", &elsewhere]).exits(0).says("--base-url: used only");
}

#[test]
fn the_state_names_the_build_that_the_binary_claims() {
    let scene = Scene::with(&[]);
    scene.sync();
    let (claimed, writer) =
        (scene.run(&["version", "--json"]).exits(0).json(), &scene.state()["writer"]);
    assert_eq!([&claimed["version"], &claimed["commit"]], [&writer["version"], &writer["commit"]]);
    assert_eq!(scene.run(&["-version"]).exits(0).output().trim(), writer["version"]);
}

#[test]
fn the_manual_the_completions_and_the_reference_know_every_flag() {
    let scene = Scene::with(&[]);
    let pages = [
        scene.run(&["man"]).exits(0).stdout.replace(r"\-", "-"),
        scene.run(&["completions", "bash"]).exits(0).stdout,
        include_str!("../../docs/commands.md").into(),
    ];
    let definition = relayfile_mount::args::definition();
    let commands = definition.get_subcommands().chain([&definition]);
    for flag in
        commands.flat_map(|command| command.get_arguments()).filter_map(|arg| arg.get_long())
    {
        assert_eq!(
            pages.iter().position(|page| !page.contains(&format!("--{flag}"))),
            None,
            "--{flag}"
        );
    }
}
