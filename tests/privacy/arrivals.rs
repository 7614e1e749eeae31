//! What a peer, or a socket that ignores access rules, may put in a mirror.

use relayfile_fixtures::{Config, Profile};

use super::SECRET;
use crate::scene::{Scene, wait_until};

const DENY: &[&str] = &["deny:agent:agent"];

#[test]
fn no_version_control_folder_arrives_nor_a_link_into_one() {
    let scene = Scene::on(Config { symlinks: true, ..Profile::Go.into() });
    for name in ["app/.git/config", "lib/.git", "a/b/.hg/hgrc", "kept"] {
        scene.put(name, "theirs");
    }
    for (name, target) in [("to-git", "app/.git/hooks"), ("to-state", ".relay/state.json")] {
        scene.service.put_symlink(&scene.remote_path(name), target);
    }
    scene.sync();
    assert_eq!((scene.files(), scene.skipped().len()), (vec!["kept".into()], 5));
    scene.run(&["verify"]).exits(0);
}

#[test]
fn the_socket_brings_nothing_that_a_read_would_deny() {
    for hidden in ["/repo/hr", ""] {
        let scene = Scene::with(&[("hr/known", "1")]);
        let daemon = scene.daemon(&["--interval", "1h"]);
        wait_until("the socket is open", || scene.service.open_sockets() == 1);
        scene.run(&["flush"]).exits(0);
        scene.service.restrict(hidden, DENY);
        ["hr/known", "hr/known", "hr/new"].iter().for_each(|name| scene.put(name, SECRET));
        daemon.wait_for_log("hr/known is left as it is");
        daemon.wait_for_log("hr/new is left as it is");
        assert!(!scene.keeps(SECRET));
    }
}
