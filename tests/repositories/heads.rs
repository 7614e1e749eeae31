//! A head that moves, and copies that must stay behind it.

use relayfile_fixtures::{Request, Route};

use super::*;
use crate::scene::{numbered, writes};

const SECOND: [(&str, &str); 1] = [("README.md", "1\n2\n3\n4\nfive\n")];

impl Cloned {
    /// Imports `files` as the next head when the first such request arrives, and may clear the old one away.
    fn move_head_at(
        &self,
        applies: impl Fn(&Request) -> bool + Send + 'static,
        files: Tree,
        clears: bool,
    ) {
        let mut repository = Some(self.repository.clone());
        self.service.intercept(move |request| {
            let repository = repository.take_if(|_| applies(request))?;
            repository.import(NEXT, &files);
            repository.publish(NEXT);
            if clears {
                repository.clear(HEAD);
            }
            None
        });
    }
}

#[test]
fn a_full_import_is_a_remote_edit_whenever_the_old_head_is_cleared() {
    for order in
        ["import publish", "import publish clear", "import clear publish", "clear import publish"]
    {
        for as_daemon in [true, false] {
            let clone = Cloned::new();
            clone.sync();
            let daemon = as_daemon.then(|| clone.daemon(&[]));
            for step in order.split(' ') {
                match step {
                    "import" => clone.repository.import(NEXT, tree(&SECOND, &[])),
                    "publish" => clone.repository.publish(NEXT),
                    _ => clone.repository.clear(HEAD),
                }
            }
            if daemon.is_some() {
                wait_tree(&clone, &tree(&SECOND, &[]));
            }
            clone.sync();
            clone.assert_follows(&tree(&SECOND, &[]));
        }
    }
}

#[test]
fn a_large_clone_that_is_imported_again_fetches_and_holds_nothing() {
    let clone = Cloned::empty(Profile::Hosted);
    clone.repository.import(HEAD, numbered(100));
    clone.repository.publish_complete(HEAD, 100);
    let _daemon = clone.daemon(&[]);
    clone.service.clear_journal();
    clone.repository.import(NEXT, numbered(99));
    clone.repository.publish_complete(NEXT, 99);
    clone.repository.clear(HEAD);
    wait_until("the dropped file has gone", || !clone.has("d/99"));
    clone.sync();
    assert_eq!((clone.files().len(), clone.written()), (99, vec![]));
    assert!(clone.service.sent_paths().iter().all(|path| !path.starts_with(&clone.root)));
}

#[test]
fn an_incremental_head_keeps_unchanged_files_in_old_and_new_mirrors() {
    let clone = Cloned::new();
    clone.sync();
    clone.service.delete(&clone.repository.stored("empty", HEAD));
    clone.repository.import(NEXT, [SECOND[0], ("new.md", "new")]);
    clone.repository.publish(NEXT);
    let (expected, fresh) =
        (tree(&[SECOND[0], ("new.md", "new")], &["empty"]), clone.peer("fresh"));
    clone.sync();
    fresh.sync();
    clone.assert_follows(&expected);
    assert_eq!(tree_of(&fresh), expected);
}

#[test]
fn an_older_copy_never_comes_back() {
    for seen_in_between in [true, false] {
        let clone = Cloned::new();
        clone.sync();
        clone.repository.import(NEXT, SECOND);
        clone.repository.publish(NEXT);
        if seen_in_between {
            clone.sync();
        }
        clone.service.delete(&clone.repository.stored("README.md", NEXT));
        clone.repository.publish("third");
        for _ in 0..2 {
            clone.sync();
            clone.assert_follows(&tree(&[], &["README.md"]));
        }
        clone.run(&["verify"]).exits(0);
    }
}

#[test]
fn a_file_that_has_become_a_directory_makes_way_and_so_does_the_reverse() {
    let clone = Cloned::new();
    clone.sync();
    let swapped = [("empty/now a directory", "inside"), ("src", "now a file")];
    let (expected, fresh) = (tree(&swapped, &["empty", "src/app.ts"]), clone.peer("fresh"));
    clone.repository.import(NEXT, &expected);
    clone.repository.publish(NEXT);
    clone.sync();
    fresh.sync();
    clone.assert_follows(&expected);
    assert_eq!(tree_of(&fresh), expected);
}

#[test]
fn a_change_to_a_replaced_copy_changes_nothing() {
    let clone = Cloned::new();
    clone.repository.import(NEXT, SECOND);
    clone.repository.publish("third");
    let _daemon = clone.daemon(&[]);
    clone.repository.import(HEAD, [("README.md", "stale"), ("src/app.ts", "live")]);
    clone.wait_local("src/app.ts", "live");
    clone.service.delete(&clone.repository.stored("README.md", HEAD));
    clone.sync();
    clone.assert_follows(&tree(&[SECOND[0], ("src/app.ts", "live")], &[]));
}

#[test]
fn a_head_that_moves_during_the_first_sync_is_the_one_that_is_ready() {
    for route in [Route::Tree, Route::Export, Route::BulkRead] {
        let profile = if route == Route::BulkRead { Profile::BulkOnly } else { Profile::Hosted };
        let (clone, mut files) = Cloned::exportable(profile);
        files.extend(tree(&SECOND, &[]));
        clone.move_head_at(move |request| request.route == route, files.clone(), true);
        clone.sync();
        clone.assert_follows(&files);
    }
}

#[test]
fn a_write_that_a_new_head_overtakes_is_merged_and_sent_again() {
    for clears in [false, true] {
        let clone = Cloned::new();
        clone.sync();
        clone.move_head_at(writes, tree(&SECOND, &[]), clears);
        clone.write("README.md", "one\n2\n3\n4\n5\n");
        clone.write("src/app.ts", "edited");
        clone.spawn(&["--push-local-once"]).wait().exits(0);
        assert_eq!(clone.at("README.md", NEXT).unwrap(), "one\n2\n3\n4\nfive\n");
        assert_eq!(clone.at("src/app.ts", NEXT).unwrap(), "edited");
    }
}

#[test]
fn an_edit_reaches_a_second_mirror_across_a_moving_head() {
    let clone = Cloned::new();
    let peer = clone.peer("peer");
    let _daemons = [clone.daemon(&[]), peer.daemon(&[])];
    clone.write("src/app.ts", "before");
    peer.wait_local("src/app.ts", "before");
    clone.repository.import(NEXT, SECOND);
    clone.repository.publish(NEXT);
    clone.write("new.md", "created");
    clone.wait_local("README.md", SECOND[0].1);
    clone.write("README.md", "after");
    let edits = [("src/app.ts", "before"), ("new.md", "created"), ("README.md", "after")];
    wait_tree(&peer, &tree(&edits, &[]));
    assert_eq!(clone.at("new.md", NEXT).unwrap(), "created");
    assert_eq!((clone.conflict_copies(), peer.conflict_copies()), (vec![], vec![]));
}
