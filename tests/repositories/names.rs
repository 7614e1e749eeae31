//! Stored names that are hard to show, and the commands that speak of both kinds of name.

use super::*;

#[test]
fn only_the_contents_root_has_real_names() {
    let mut clone = Cloned::new();
    clone.scene.mirror.root = REPOSITORY.into();
    clone.sync();
    clone.assert_mirrored();
}

#[test]
fn a_name_that_decodes_to_no_safe_path_is_named_and_left_out() {
    let clone = Cloned::new();
    let unsafe_names = ["%2E%2E/escaped", "..%2Fescaped", "%2Fescaped", ".relay/state.json", "%FF"]
        .map(|name| format!("{name}@{HEAD}.json"));
    unsafe_names.iter().for_each(|name| clone.put(name, "unsafe"));
    clone.sync();
    clone.assert_follows(&tree(&[], &[]));
    assert!(!clone.outside("escaped").exists());
    let skipped = clone.skipped();
    assert!(unsafe_names.iter().all(|it| skipped.contains(&clone.remote_path(it))), "{skipped:?}");
    clone.run(&["verify"]).exits(0).says("%2Fescaped");
}

#[test]
fn a_name_with_a_bad_escape_or_no_suffix_stands_for_itself() {
    let (clone, bad) = (Cloned::new(), format!("50%.txt@{HEAD}.json"));
    clone.put(&bad, "bad");
    clone.put("a%20b.txt", "plain");
    clone.sync();
    clone.assert_follows(&tree(&[(&bad, "bad"), ("a%20b.txt", "plain")], &[]));
    clone.write(&bad, "edited");
    clone.write("a%20b.txt", "edited");
    clone.sync();
    assert_eq!(clone.written(), [clone.remote_path(&bad), clone.remote_path("a%20b.txt")]);
}

#[test]
fn of_two_names_that_decode_alike_the_newer_is_shown_and_the_other_named() {
    let (clone, newer) = (Cloned::new(), format!("app/[id]/a b+c@2.tsx@{HEAD}.json"));
    clone.put(&newer, "newer");
    clone.sync();
    clone.assert_follows(&tree(&[(ODD_NAME, "newer")], &[]));
    assert_eq!(clone.skipped(), [clone.repository.stored(ODD_NAME, HEAD)]);
    clone.write(ODD_NAME, "edited");
    clone.sync();
    assert_eq!(clone.written(), [clone.remote_path(&newer)]);
}

#[test]
fn verify_status_and_the_seal_know_both_names() {
    let clone = Cloned::new();
    clone.repository.import(NEXT, [("README.md", "second")]);
    clone.repository.publish(NEXT);
    clone.sync();
    clone.run(&["verify"]).exits(0).says("5 files");
    let status = clone.run(&["status", clone.path(ODD_NAME).to_str().unwrap()]).exits(0);
    status.says(&clone.repository.stored(ODD_NAME, HEAD));
    let terms = ["--checkpoint-session", "s", "--checkpoint-generation", "1"];
    clone.spawn(&[&["--checkpoint-and-seal"][..], &terms].concat()).wait().exits(0).says("sealId");
    clone.write("README.md", FILES[0].1);
    clone.run(&["verify"]).exits(1).says("README.md");
    clone.once(&["--sync-mode", "pull-only"]);
    let stored = clone.repository.stored("README.md", NEXT);
    assert!(clone.state()["files"][&stored].is_object(), "{}", clone.state());
}

#[test]
fn a_clone_with_no_file_is_not_ready() {
    let clone = Cloned::empty(relayfile_fixtures::Profile::Hosted);
    clone.repository.publish(super::HEAD);
    clone.once(&[]).exits(1).says("has no file");
    assert!(!clone.is_ready());
}

#[test]
fn plain_names_with_an_at_sign_are_files_of_their_own() {
    let clone = Cloned::new();
    ["logo@2x.json", "logo@3x.json"].iter().for_each(|name| clone.put(name, name));
    clone.sync();
    assert_eq!(
        ["logo", "logo@2x.json", "logo@3x.json"].map(|it| clone.has(it)),
        [false, true, true]
    );
}
