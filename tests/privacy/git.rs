//! `--gitignore`, on a repository that is being worked in.

use super::{GIT, SECRET, assert_private};
use crate::scene::{Scene, require_fuse, require_program};

#[test]
fn an_import_has_what_git_would_add_but_for_credentials() {
    if !require_program("git") {
        return;
    }
    let scene = Scene::with(&[]);
    scene.write("../.config/git/ignore", "users.cfg\n");
    scene.write(".gitignore", ".venv\ndist/\n!.git*\n");
    let tracked = [".gitignore", "dist/index.js", "test/node_modules/dep.js"];
    tracked[1..].iter().for_each(|name| scene.write(name, "code"));
    scene.shell(&format!("git init -q; git add -f {}", tracked.join(" ")));
    for name in [".env", ".venv/lib/a", "dist/other.js", "users.cfg", "test/node_modules/b"] {
        scene.write(name, SECRET);
    }
    let import = scene.run_script(&[], "true").exits(0);
    assert_eq!(scene.remote_files(), tracked);
    assert_eq!(import.log.matches(".env: it looks like").count(), 1, "{}", import.log);
    import
        .says(".venv, dist/other.js, test/node_modules/b, users.cfg: ignored, and so not imported");
}

#[test]
fn a_daemon_follows_gits_other_rules_and_its_index() {
    if !require_program("git") {
        return;
    }
    for face in [&[][..]].into_iter().chain(require_fuse().then_some(&["--fuse"][..])) {
        let scene = Scene::with(&[]);
        let _daemon = scene.daemon(&[face, &["--gitignore"]].concat());
        scene.run(&["ready", "--wait", "--current"]).exits(0);
        scene.shell(&format!(
            "git init -q; mkdir -p .git/info out; echo 'out/*' >> .git/info/exclude
             echo {SECRET} > out/private; echo work > out/forced; echo work > plain"
        ));
        scene.wait_remote("plain", "work\n");
        scene.shell(&format!("git add -f out/forced; {GIT} commit -qm one"));
        scene.run(&["flush"]).exits(0);
        assert_eq!(scene.remote_files(), ["out/forced", "plain"]);

        scene.shell("cp .git/index ../index; echo damaged > .git/index; echo work > later");
        scene.run(&["flush"]).exits(1).says(".git/index cannot be read");
        scene.shell("cp ../index .git/index");
        scene.run(&["flush"]).exits(0);
        assert_eq!(scene.remote("later").unwrap(), "work\n");
        assert_private(&scene);
    }
}
