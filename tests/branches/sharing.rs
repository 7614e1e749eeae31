//! Several sandboxes on one branch merge or conflict, and never overwrite.

use super::{FIX, desk, lines};
use crate::scene::Scene;

#[test]
fn their_edits_merge_and_those_that_collide_are_both_kept() {
    let scene = Scene::with(&[("a", &lines(&[])), ("b", "b\n")]);
    let [one, two] = [desk(&scene), desk(&scene)];
    for round in 0..2 {
        for (at, mirror) in [&one, &two].into_iter().enumerate() {
            mirror.shell(&format!("sed -i 's/line {}/edit {at}/' a", 6 * at + 2 * round));
            mirror.run(&["flush"]).exits(0);
        }
    }
    let merged = lines(&[(0, "edit 0"), (2, "edit 0"), (6, "edit 1"), (8, "edit 1")]);
    assert_eq!(desk(&scene).read("a").unwrap(), merged);

    one.write("b", "one\n");
    one.run(&["flush"]).exits(0);
    two.write("b", "two\n");
    two.run(&["flush"]).exits(1).says("conflict");
    two.spawn(&["--push-local-once"]).wait().exits(0);
    assert_eq!(desk(&scene).shell("cat b b.conflict-*").stdout, "one\ntwo\n");
}

#[test]
fn an_edit_of_what_another_sandbox_has_published_is_no_conflict() {
    let scene = Scene::with(&[("a", "base\n")]);
    scene.run_script(&FIX, "echo first | tee a new").exits(0);
    desk(&scene).run(&["publish"]).exits(0);
    scene.shell("echo second | tee a new");
    scene.run(&["publish"]).exits(0);
    assert_eq!(["a", "new"].map(|it| scene.remote(it).unwrap()), ["second\n"; 2]);
}

#[test]
fn a_change_that_conflicts_with_the_workspace_stays_in_the_branch_until_it_is_settled() {
    let scene = Scene::with(&[("a", "base\n")]);
    scene.run_script(&FIX, "echo mine > a").exits(0);
    scene.put("a", "theirs\n");
    desk(&scene).run(&["publish"]).exits(1).says("resolve");
    let reviewer = desk(&scene);
    assert_eq!(reviewer.conflict_copies(), [b"mine\n"]);
    reviewer.run(&["resolve", "--keep", "local", "a"]).exits(0);
    desk(&scene).run(&["publish"]).exits(0);
    assert_eq!(scene.remote("a").unwrap(), "mine\n");
}

#[test]
fn a_sandbox_drops_nothing_that_its_own_rules_would_keep() {
    let scene = Scene::with(&[]);
    scene.run_script(&FIX, "echo key > .env; touch notes.log out.csv excluded").exits(0);
    scene.run(&["add", ".env"]).exits(0);
    scene.run(&["flush"]).exits(0);
    scene.run_script(&[], "echo '*.csv' > .gitignore; echo more > out.csv").exits(0);

    let strict = scene.peer("strict");
    let flags = [&FIX[..], &["--ignore", "*.log", "--exclude", "excluded"]].concat();
    strict.once(&flags).exits(0).says("notes.log: its change is left out");
    strict.run(&["flush"]).exits(0);
    assert_eq!(strict.files(), [".env", ".gitignore", "out.csv"]);
    let last = desk(&scene);
    assert_eq!((last.files().len(), last.read("out.csv").unwrap()), (5, "more\n".into()));
}

#[test]
fn a_token_gets_no_file_that_the_service_denies_it() {
    let scene = Scene::with(&[("open", "o\n")]);
    scene.service.put_with_permissions(&scene.remote_path("pay"), "base\n", &["agent:owner"]);
    let mut owner = scene.peer("owner");
    owner.token = scene.service.token_for(&scene.workspace, "owner", &["fs:read", "fs:write"]);
    owner.run_script(&FIX, "echo raise | tee -a pay open").exits(0);
    let other = desk(&scene);
    other.run(&["publish"]).exits(0).says("published 1 change; branch fix still has 1 change");
    assert_eq!(other.files(), ["open"]);
    owner.run(&["publish"]).exits(0);
    assert_eq!(scene.remote("pay").unwrap(), "base\nraise\n");
}
