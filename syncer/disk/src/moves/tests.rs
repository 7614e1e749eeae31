use std::{
    fs,
    os::unix::fs::MetadataExt,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread,
};

use tempfile::TempDir;

use super::*;
use crate::{Directory, Root, TEMPORARY_DIR};

struct Bench {
    home: TempDir,
    root: Root,
    moves: Moves,
}

/// With no exchange, and each of the three ways to take a name.
fn benches() -> impl Iterator<Item = Bench> {
    [(true, false), (false, true), (false, false)].into_iter().map(|(no_replace, links)| {
        let home = tempfile::tempdir().unwrap();
        let root = Root::at(&home).unwrap();
        let temporary = root.make_dirs(TEMPORARY_DIR.as_ref()).unwrap();
        let abilities = Abilities { exchange: false, no_replace, links, leases: false };
        Bench { home, root, moves: Moves { temporary, abilities } }
    })
}

impl Bench {
    fn place<'a>(&self, path: &'a str) -> Place<'a> {
        Place { dir: self.root.dir(split(path).0.as_ref()).unwrap(), path }
    }

    fn write(&self, path: &str, text: &str) {
        fs::write(self.home.path().join(path), text).unwrap();
    }

    fn read(&self, path: impl AsRef<Path>) -> Option<String> {
        fs::read_to_string(self.home.path().join(path)).ok()
    }

    /// The name and text of each.
    fn temporaries(&self) -> Vec<(String, String)> {
        let paths = self.root.children(TEMPORARY_DIR.as_ref()).unwrap();
        let describe = |path: &Path| {
            (path.file_name().unwrap().display().to_string(), self.read(path).unwrap())
        };
        paths.iter().map(|path| describe(path)).collect()
    }

    /// As a process leaves it that died with the old file moved aside.
    fn crash_between_steps(&self) {
        self.write(".relay/tmp/incoming-1-0", "new text");
        self.write(".relay/tmp/incoming-1-0-plan-v1", r#"{"path":"a","displaced":"aside"}"#);
        self.write(".relay/tmp/aside", "old");
    }
}

#[test]
fn every_way_places_and_replaces_and_refuses_a_taken_name() {
    for bench in benches() {
        let (moves, a) = (&bench.moves, bench.place("a"));
        bench.write(".relay/tmp/staged", "one");
        moves.create("staged", &a).unwrap();
        bench.write(".relay/tmp/staged", "two");
        assert_eq!(moves.create("staged", &a).unwrap_err().kind(), io::ErrorKind::AlreadyExists);
        let old = bench.home.path().join("a").metadata().unwrap().ino();
        moves.exchange("staged", &a, "aside").unwrap();
        assert_eq!(bench.temporaries(), [("aside".into(), "one".into())]);
        assert_eq!(look((&moves.temporary, "aside")).unwrap().unwrap().st_ino, old);
        moves.rename(&a, &bench.place("b"), || true).unwrap();
        assert_eq!([bench.read("a"), bench.read("b")], [None, Some("two".into())]);
    }
}

#[test]
fn a_file_that_may_have_a_writer_is_not_moved_by_copying() {
    let bench = benches().last().unwrap();
    bench.write("a", "log");
    assert!(bench.moves.rename(&bench.place("a"), &bench.place("b"), || false).is_err());
    assert_eq!([bench.read("a"), bench.read("b")], [Some("log".into()), None]);
}

#[test]
fn withdrawing_a_file_spares_a_save_that_took_its_name() {
    for bench in benches() {
        bench.write("first", "");
        bench.write("a", "saved");
        let first = look(bench.place("first").at()).unwrap().unwrap();
        bench.moves.withdraw(&bench.place("a"), &first).unwrap();
        assert_eq!((bench.read("a").unwrap(), bench.temporaries()), ("saved".into(), vec![]));
    }
}

#[test]
fn no_save_is_lost_to_a_replacement_or_a_move_aside() {
    for bench in benches() {
        let done = AtomicBool::new(false);
        let saves = thread::scope(|scope| {
            // A link saves only where the name is free, so no save replaces another.
            let saver = scope.spawn(|| {
                let [draft, path] = ["draft", "a"].map(|name| bench.home.path().join(name));
                let mut saves = 0;
                while !done.load(SeqCst) {
                    bench.write("draft", "save");
                    saves += usize::from(fs::hard_link(&draft, &path).is_ok());
                    fs::remove_file(&draft).unwrap();
                }
                saves
            });
            for n in 0..300 {
                let (a, moved) = (bench.place("a"), format!("{TEMPORARY_DIR}/moved-{n}"));
                bench.write(".relay/tmp/staged", "ours");
                bench.moves.create("staged", &a).ok();
                bench.write(".relay/tmp/staged", "ours");
                bench.moves.exchange("staged", &a, &format!("aside-{n}")).ok();
                bench.moves.rename(&a, &bench.place(&moved), || true).ok();
            }
            done.store(true, SeqCst);
            saver.join().unwrap()
        });
        let texts = bench.temporaries().into_iter().map(|(_, text)| text).chain(bench.read("a"));
        assert_eq!(texts.filter(|text| text == "save").count(), saves);
    }
}

#[test]
fn a_start_finishes_a_replacement_that_a_crash_cut_in_two() {
    let bench = benches().next().unwrap();
    bench.crash_between_steps();
    Directory::new(bench.root.clone(), Default::default(), None).unwrap();
    assert_eq!(bench.read("a").unwrap(), "new text");
    assert_eq!(bench.temporaries(), [("aside".into(), "old".into())]);
}

#[test]
fn half_a_copy_is_made_whole() {
    let bench = benches().last().unwrap();
    bench.crash_between_steps();
    bench.write("a", "new t");
    bench.moves.finish(&bench.root, "incoming-1-0").unwrap();
    assert_eq!(bench.read("a").unwrap(), "new text");
}

#[test]
fn the_old_file_is_kept_if_a_save_took_the_name_after_the_crash() {
    for bench in benches() {
        bench.crash_between_steps();
        bench.write("a", "appended");
        bench.moves.finish(&bench.root, "incoming-1-0").unwrap();
        assert_eq!(bench.read("a").unwrap(), "appended");
        let label = format!("{}...", Hash::of("a").short());
        assert!(
            bench
                .temporaries()
                .iter()
                .any(|(name, text)| name.starts_with(&label) && text == "old")
        );
    }
}

#[test]
fn a_plan_leads_neither_outside_nor_into_our_own_folder() {
    for path in ["../a", ".relay/state.json"] {
        let bench = benches().next().unwrap();
        bench.write(".relay/tmp/incoming-1-0", "planted");
        bench.write(".relay/tmp/incoming-1-0-plan-v1", &format!(r#"{{"path":"{path}"}}"#));
        bench.moves.finish(&bench.root, "incoming-1-0").unwrap();
        assert_eq!(bench.temporaries().len(), 2);
    }
}
