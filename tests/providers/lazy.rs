//! `--lazy-repos` with plain files.

use relayfile_fixtures::{Fault, Profile};

use super::workspace;
use crate::scene::{Scene, fetches};

const LAZY: &[&str] = &["--lazy-repos"];
const NEWS: &str = "github/repos/o/r/pulls/2/meta.json";

fn lazily_synced() -> Scene {
    let scene = workspace(Profile::Go, &[("github/repos/o/r/meta.json", "{}")]);
    scene.once(LAZY).exits(0);
    scene
}

#[test]
fn commands_are_sent_and_a_flush_names_what_is_not() {
    let scene = lazily_synced();
    scene.write("github/repos/o/r/pulls/2/merge.json", "{}");
    scene.write("github/repos/o/r/src/new.py", "work");
    scene.run(&["flush"]).exits(0).says("1 path left out, such as github/repos/o/r/src/new.py");
    assert_eq!(
        scene.remote_files(),
        ["github/repos/o/r/meta.json", "github/repos/o/r/pulls/2/merge.json"]
    );
}

#[test]
fn a_daemon_fetches_what_an_event_announces_and_nothing_else() {
    let scene = lazily_synced();
    let _daemon = scene.daemon(LAZY);
    scene.put(NEWS, "news");
    scene.wait_local(NEWS, "news");
    assert_eq!(scene.files(), [NEWS]);
}

#[test]
fn an_announced_file_is_still_fetched_after_a_restart() {
    let scene = lazily_synced();
    scene.put(NEWS, "news");
    scene.service.fail_when(fetches, Fault::refuse(503, "not now"));
    scene.once(&["--lazy-repos", "--timeout", "1s"]).exits(75);
    scene.service.clear_faults();
    scene.once(LAZY).exits(0);
    assert_eq!(scene.files(), [NEWS]);
}
