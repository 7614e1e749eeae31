//! Local changes, which go to the service's own spelling.

use super::*;

#[test]
fn edits_go_to_the_live_name_and_new_files_to_the_head() {
    let clone = Cloned::new();
    clone.repository.publish(NEXT);
    let _daemon = clone.daemon(&[]);
    clone.write(ODD_NAME, "edited");
    clone.write("new dir/é.md", "created");
    clone.shell("rm empty; mv src/app.ts src/main.ts");
    clone.run(&["flush"]).exits(0);
    let expected = [
        (ODD_NAME, HEAD),
        ("empty", HEAD),
        ("new dir/é.md", NEXT),
        ("src/app.ts", HEAD),
        ("src/main.ts", NEXT),
    ];
    let mut written = clone.written();
    written.dedup();
    assert_eq!(written, expected.map(|(name, sha)| clone.repository.stored(name, sha)));
    let fresh = clone.peer("fresh");
    fresh.sync();
    assert_eq!(tree_of(&fresh), tree_of(&clone));
}

#[test]
fn a_delete_takes_every_copy_so_that_no_mirror_gets_an_older_one() {
    let clone = Cloned::new();
    clone.repository.import(NEXT, [("README.md", "second")]);
    clone.repository.publish(NEXT);
    clone.sync();
    clone.shell("rm README.md");
    clone.sync();
    assert_eq!([HEAD, NEXT].map(|sha| clone.at("README.md", sha)), [None, None]);
    assert_eq!(tree_of(&clone), tree(&[], &["README.md"]));
}

#[test]
fn a_token_for_the_contents_alone_follows_imports_and_writes() {
    let mut clone = Cloned::new();
    clone.scope_token("manage");
    let _daemon = clone.daemon(&[]);
    wait_until("the socket is open", || clone.service.open_sockets() == 1);
    clone.repository.import(NEXT, [("README.md", "second")]);
    clone.wait_local("README.md", "second");
    clone.write("README.md", "edited");
    clone.write("a b@2x.json", "would be misread");
    clone.write("a b.md", "plain");
    clone.run(&["flush"]).exits(0);
    assert_eq!(clone.at("README.md", NEXT).unwrap(), "edited");
    assert_eq!(clone.remote("a b.md").unwrap(), "plain");
    let fresh = clone.peer("fresh");
    clone.repository.publish(NEXT);
    fresh.sync();
    assert_eq!(tree_of(&fresh), tree_of(&clone));
}

#[test]
fn a_write_only_mirror_uses_the_head_if_its_token_may_read_it() {
    for may_read in [true, false] {
        let mut clone = Cloned::new();
        if !may_read {
            clone.scope_token("write");
        }
        for text in ["created", "edited"] {
            clone.write("new.md", text);
            clone.once(&["--sync-mode", "write-only"]).exits(0);
            let stored = if may_read { clone.at("new.md", HEAD) } else { clone.remote("new.md") };
            assert_eq!(stored.unwrap(), text);
        }
        assert_eq!(clone.files(), ["new.md"]);
    }
}
