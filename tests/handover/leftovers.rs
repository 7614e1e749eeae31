//! What the next sandbox will not get is named, or fails the flush.

use std::process::Command;

use crate::scene::{Process, Scene, require_abilities, require_program, require_root};

const GIT: &str = "git -c user.name=a -c user.email=a@example.com";

#[test]
fn run_names_what_its_command_made_that_stays_but_for_caches() {
    let scene = Scene::with(&[(".gitignore", "out/\n*.csv\nenv/\nold*\n__pycache__\n")]);
    scene.write("older", "from before");
    scene.once(&["--gitignore"]).exits(0).says("older: ignored, and so not imported");
    let script = "mkdir -p out env/lib __pycache__ node_modules
                  touch out/a results.csv env/pyvenv.cfg env/lib/a __pycache__/a node_modules/a";
    let run = scene.run_script(&[], script).exits(0);
    assert_eq!(run.log.trim(), "warning: out, results.csv: ignored, and so only in this sandbox");
}

#[test]
fn run_names_the_commits_and_stashes_that_no_remote_has() {
    if !require_program("git") {
        return;
    }
    let scene = Scene::with(&[("a", "1")]);
    let commit = format!("{GIT} commit -q --allow-empty -m work");
    let pushed = format!(
        "git init -q -b main; git init -q --bare ../origin; git remote add origin ../origin
         git add a; {commit}; git push -q origin main"
    );
    assert_eq!(scene.run_script(&[], &pushed).exits(0).log, "");
    let unpushed = format!("git checkout -qb fix/1; {commit}; echo 2 > a; {GIT} stash -q");
    let run = scene.run_script(&[], &unpushed).exits(0);
    run.says(".git: no remote has the commits on fix/1, or 1 stash entry");
}

#[test]
fn an_unignored_file_on_a_volume_fails_the_flush() {
    if !require_root() || !require_abilities(&["mount namespaces"]) {
        return;
    }
    for (script, status) in [("true", 0), ("touch 'a volume/a.log'", 0), ("touch 'a volume/a'", 1)]
    {
        let scene = Scene::with(&[(".relayignore", "*.log\n")]);
        scene.shell("mkdir 'a volume'");
        let mut command = Command::new("unshare");
        command.args(["-m", "sh", "-ec", "mount -t tmpfs none \"$0\"; exec \"$@\""]);
        command.arg(scene.path("a volume")).arg(scene.binary().get_program());
        command.args(scene.mount_command(&["run"]).get_args()).args(["--", "sh", "-c", script]);
        let run =
            Process::run(command.env("RELAYFILE_TOKEN", &scene.token).env("HOME", &scene.home));
        assert_eq!(run.exits(status).log.contains("a volume/a: it is on another"), status == 1);
    }
}

#[test]
fn an_older_clone_does_not_bring_back_what_peers_have_deleted() {
    if !require_program("git") {
        return;
    }
    let scene = Scene::with(&["a", "b", "c", "d"].map(|name| (name, "1\n")));
    scene.shell(&format!(
        "git init -q; echo 1 | tee a b c d deleted wanted > edited; git add .; {GIT} commit -qm one
         echo 2 > edited; echo 1 > new"
    ));
    scene.run_script(&[], "true").exits(1).says("deleted: the workspace has most of this clone");
    assert_eq!(scene.remote_files(), ["a", "b", "c", "d", "edited", "new"]);
    scene.shell("rm deleted; touch .env");
    scene.run(&["add", "."]).exits(0);
    scene.run(&["flush"]).exits(0);
    assert_eq!(
        scene.differences(),
        scene.files().into_iter().filter(|it| it.starts_with('.')).collect::<Vec<_>>()
    );
}
