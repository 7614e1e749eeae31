//! Running an agent, following its changes, undoing them and reviewing them.

mod run;

use crate::scene::{Scene, require_fuse};

/// The flags of each face that this machine can show.
fn faces() -> Vec<&'static [&'static str]> {
    let fuse = require_fuse().then_some(&["--fuse"][..]);
    [&[][..]].into_iter().chain(fuse).collect()
}

/// A finished mirror in which `a.md` is about to lose "mine" to a peer's "theirs".
fn on_collision_course() -> Scene {
    let scene = Scene::with(&[("a.md", "base\n")]);
    scene.sync();
    scene.write("a.md", "mine\n");
    scene.put("a.md", "theirs\n");
    scene
}
