//! Files that the `relayfile` command makes in a mirror.

use crate::scene::Scene;

#[test]
fn generated_files_stay_local_and_are_named_but_their_neighbours_are_sent() {
    let scene = Scene::with(&[]);
    for name in [".skills/activity-summary.md", "digests/today.md", "digests/sha.rs"] {
        scene.write(name, "text");
    }
    scene.sync();
    scene.run(&["flush"]).exits(0).says("2 paths left out").says("digests/today.md");
    scene.run(&["verify"]).exits(0);
    assert_eq!(scene.remote_files(), ["digests/sha.rs"]);

    scene.write(".relayignore", "!/digests/today.md\n");
    scene.sync();
    assert_eq!(scene.remote("digests/today.md").unwrap(), "text");
}

#[test]
fn a_digest_that_the_service_has_keeps_syncing() {
    let scene = Scene::with(&[("digests/today.md", "theirs")]);
    scene.sync();
    scene.write("digests/today.md", "mine");
    scene.run(&["flush"]).exits(0).says("every local file");
    assert_eq!(scene.remote("digests/today.md").unwrap(), "mine");
}
