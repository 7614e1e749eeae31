//! A program learns why something failed from a code, wherever it reads of the failure.

use relayfile_fixtures::Fault;
use serde_json::Value;

use super::on_collision_course;
use crate::scene::{Finished, Process, Scene, writes};

/// Of the first error in a log of JSON.
fn logged(ended: &Finished) -> Value {
    let mut lines = ended.log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    lines.find(|line| line["level"] == "error").expect("an error is logged")["code"].clone()
}

#[test]
fn a_refusal_has_one_code_in_the_result_the_log_and_the_answer() {
    for (status, code) in [(401, "unauthorized"), (403, "forbidden"), (400, "unsendable")] {
        let scene = Scene::with(&[]);
        scene.service.fail_when(writes, Fault::refuse(status, "no"));
        let file = scene.outside("result");
        let flags = ["--log-format=json", "--result", file.to_str().unwrap()];
        let ended = scene.run_script(&flags, "echo 1 > a");
        let result: Value = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
        let flushed = scene.run(&["flush", "--json"]).json();
        let told = [&result["error"]["code"], &result["unsent"][0]["code"], &flushed["code"]];
        assert_eq!((told, logged(&ended)), ([&code.into(); 3], code.into()));
    }
}

#[test]
fn a_deadline_has_the_code_of_what_held_the_work_up() {
    let scene = Scene::with(&[]);
    let _daemon = scene.daemon(&[]);
    scene.service.fail_when(|_| true, Fault::refuse(503, "down"));
    scene.write("a", "1");
    scene.wait_state("the outage shows", |state| state["status"] == "offline");
    let code = &scene.run(&["flush", "--json", "--timeout=200ms"]).exits(75).json()["code"];
    assert!(code == "offline" || code == "unresponsive", "{code}");
}

#[test]
fn each_unsent_path_has_its_own_code() {
    let scene = on_collision_course();
    scene.once(&["--conflicts", "hold"]);
    let flushed = scene.run(&["flush", "--json"]).exits(1).json();
    assert_eq!([&flushed["code"], &flushed["paths"][0]["code"]], ["conflict"; 2]);
}

#[test]
fn a_command_that_cannot_begin_still_answers_in_json() {
    let scene = Scene::with(&[]);
    for command in ["status", "flush", "log", "branches"] {
        let ended = scene.run(&[command, "--json", "--log-format=json"]).exits(1);
        assert_eq!([&ended.json()["code"], &logged(&ended)], ["no_mirror"; 2], "{command}");
    }
    let unset = Process::run(scene.binary().args(["--once", "--log-format=json"]));
    assert_eq!(logged(&unset.exits(1)), "settings");
}
