use std::{fs, io::Write, os::unix::fs::PermissionsExt, sync::Arc};

use rusqlite::Connection;
use tempfile::TempDir;

use super::*;

const BLOCK: u64 = 4 << 10;

fn path(text: &str) -> RelPath {
    RelPath::new(text).unwrap()
}

fn deposit(name: &str, text: &str, pin: Pin) -> Deposit {
    let (path, hash, size, time) =
        (path(name), Hash::of(text), text.len() as u64, Timestamp::now());
    let version = Version { path, hash, size, is_link: false, mode: None, time, pin };
    (version, Body::Bytes(text.to_owned().into()))
}

fn keep(store: &Store, name: &str, text: &str, pin: Pin) {
    assert_eq!(store.keep(&[deposit(name, text, pin)]), [Ok(())]);
}

fn base(name: &str, text: Option<&'static str>) -> Edit {
    Edit::Base { path: path(name), text: text.map(Bytes::from), is_apart: false }
}

fn has<const N: usize>(store: &Store, texts: [&str; N]) -> [bool; N] {
    texts
        .map(|text| store.get(Hash::of(text)).unwrap().inspect(|it| assert_eq!(it, text)).is_some())
}

fn packs(folder: &TempDir) -> Vec<PathBuf> {
    let files = fs::read_dir(folder.path().join(DIR_NAME)).unwrap().map(|it| it.unwrap().path());
    files.filter(|it| it.extension().is_some_and(|it| it == "zst" || it == "raw")).collect()
}

fn new(history_bytes: u64) -> (TempDir, Store) {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::new(folder.path(), history_bytes);
    (folder, store)
}

fn reopen(folder: &TempDir, store: Store) -> Store {
    store.close();
    Store::new(folder.path(), store.history_bytes)
}

#[test]
fn bases_and_versions_of_any_size_outlive_the_process_and_are_private() {
    let ((folder, store), large) = (new(1 << 20), "large".repeat(100_000));
    store.edit(&[base("a", Some("base")), base("b", Some("")), base("c", Some("\0"))]).unwrap();
    store.commit().unwrap();
    let deposits = [deposit("a", "\0\0", Pin::History), deposit("a", &large, Pin::Copy)];
    assert_eq!(store.keep(&deposits), [Ok(()), Ok(())]);
    let store = reopen(&folder, store);
    assert_eq!(has(&store, ["base", "", "\0", "\0\0", &large]), [true, true, false, true, true]);
    for file in packs(&folder).into_iter().chain([folder.path().join(DIR_NAME)]) {
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o077, 0);
    }
}

#[test]
fn bytes_stay_while_any_pin_names_them_and_leave_no_pack_behind() {
    let (folder, store) = new(1 << 20);
    store.edit(&[base("a", Some("one")), base("b", Some("one")), base("a", Some("two"))]).unwrap();
    (0..3).for_each(|n| keep(&store, &format!("old{n}"), "two", Pin::History));
    assert_eq!(packs(&folder).len(), 2);
    store.edit(&[base("a", None)]).unwrap();
    assert_eq!(has(&store, ["one", "two"]), [true, true]);
    store.edit(&[base("b", None)]).unwrap();
    store.expire(Timestamp::MAX).unwrap();
    assert_eq!((has(&store, ["one", "two"]), packs(&folder)), ([false, false], Vec::new()));
}

#[test]
fn the_last_few_texts_in_doubt_stay_until_the_next_base() {
    let (_folder, store) = new(0);
    let sent = |n: u8| Edit::Sent { path: path("a"), text: n.to_string().into() };
    store.edit(&[base("a", Some("base"))]).unwrap();
    store.edit(&(0..10).chain([9, 9]).map(sent).collect::<Vec<_>>()).unwrap();
    assert_eq!(has(&store, ["base", "0", "1", "9"]), [true, false, true, true]);
    store.edit(&[base("a", Some("9"))]).unwrap();
    assert_eq!(has(&store, ["base", "1", "9"]), [false, false, true]);
}

#[test]
fn a_base_that_is_apart_keeps_no_other_alive() {
    let (folder, store) = new(0);
    let apart = |name| Edit::Base { path: path(name), text: Some("text".into()), is_apart: true };
    store.edit(&[base("a", Some("a")), apart("b"), apart("c"), base("b", None)]).unwrap();
    store.commit().unwrap();
    assert_eq!(packs(&folder).len(), 2);
}

#[test]
fn the_oldest_history_gives_way_and_neither_pushes_out_a_pin_nor_is_pushed_out_by_one() {
    let ((_folder, store), large) = (new(3 * BLOCK - 1), "large".repeat(9000));
    keep(&store, "undo", "undo", Pin::Undo);
    ["a", "b", "a", "c"].iter().for_each(|text| keep(&store, text, text, Pin::History));
    assert_eq!(store.keep(&[deposit("large", &large, Pin::History)]), [Err(NotKept::NoRoom)]);
    keep(&store, "large", &large, Pin::Copy);
    assert_eq!(has(&store, ["a", "b", "c", "undo", &large]), [true, false, true, true, true]);
}

#[test]
fn many_paths_with_the_same_bytes_count_once() {
    let (_folder, store) = new(3 * BLOCK);
    keep(&store, "first", "first", Pin::History);
    let twins: Vec<_> = (0..9).map(|n| deposit(&format!("d/{n}"), "same", Pin::History)).collect();
    (0..2).for_each(|_| assert!(store.keep(&twins).iter().all(Result::is_ok)));
    assert_eq!((has(&store, ["first"]), store.versions(&path("d")).unwrap().len()), ([true], 9));
}

#[test]
fn files_that_keep_changing_push_out_only_their_own_versions() {
    let (folder, store) = new(32 * BLOCK);
    ["a", "b"].iter().for_each(|text| keep(&store, "edited twice", text, Pin::History));
    let store = reopen(&folder, store);
    for line in 0..60 {
        keep(&store, ["x.log", "y.log"][line % 2], &line.to_string(), Pin::History);
    }
    assert_eq!(has(&store, ["a", "b", "20", "58", "59"]), [true, true, false, true, true]);
}

#[test]
fn a_denial_drops_all_but_the_copies_that_may_be_nowhere_else() {
    let (_folder, store) = new(1 << 20);
    for (text, pin) in [("history", Pin::History), ("undo", Pin::Undo), ("copy", Pin::Copy)] {
        keep(&store, "a", text, pin);
    }
    store.edit(&[base("a", Some("base")), Edit::Denied(path("a"))]).unwrap();
    assert_eq!(has(&store, ["base", "history", "undo", "copy"]), [false, false, false, true]);
}

#[test]
fn a_version_gets_the_mode_that_its_bytes_were_seen_with() {
    let (_folder, store) = new(1 << 20);
    let agreed = Some(Hash::of("agreed"));
    let seen = |text, mode| Edit::Mode { path: path("a"), hash: Hash::of(text), mode, agreed };
    store.edit(&[seen("agreed", 0o600), seen("saved", 0o640), seen("again", 0o755)]).unwrap();
    keep(&store, "a", "agreed", Pin::History);
    let later = Timestamp::now() - jiff::SignedDuration::from_secs(9);
    store.edit(&[Edit::Deleted(path("a"), Timestamp::UNIX_EPOCH)]).unwrap();
    store.expire(later).unwrap();
    let modes = ["agreed", "again"].map(|text| store.mode(&path("a"), Hash::of(text)).unwrap());
    assert_eq!(modes, [Some(0o600), None]);
}

#[test]
fn a_file_that_has_changed_is_not_kept_and_holds_up_no_other() {
    for size in [10, 600_000] {
        let ((folder, store), text) = (new(1 << 20), "a".repeat(size));
        let mut file = tempfile::tempfile().unwrap();
        file.write_all("b".repeat(size).as_bytes()).unwrap();
        let body = Body::File { file: Arc::new(file), len: size as u64 };
        let deposits = [(deposit("a", &text, Pin::Copy).0, body), deposit("b", "b", Pin::Copy)];
        assert_eq!(store.keep(&deposits), [Err(NotKept::Changed), Ok(())]);
        assert_eq!((has(&store, [&text, "b"]), packs(&folder).len()), ([false, true], 1));
    }
}

#[test]
fn a_damaged_pack_is_never_served_nor_taken_for_a_copy() {
    let (folder, store) = new(1 << 20);
    ["a", "b"].iter().for_each(|text| keep(&store, text, text, Pin::Copy));
    packs(&folder).iter().for_each(|pack| fs::write(pack, "torn").unwrap());
    keep(&store, "a", "a", Pin::History);
    assert_eq!(has(&store, ["a", "b"]), [true, false]);
}

#[test]
fn a_damaged_catalog_starts_afresh_and_its_packs_stay_until_they_would_have_expired() {
    let (folder, store) = new(1 << 20);
    keep(&store, "a", "a", Pin::Copy);
    let store = reopen(&folder, store);
    fs::write(folder.path().join(DIR_NAME).join("pins.db"), "garbage".repeat(900)).unwrap();
    store.edit(&[base("b", Some("b"))]).unwrap();
    store.expire(Timestamp::UNIX_EPOCH).unwrap();
    assert_eq!(packs(&folder).len(), 2);
    store.expire(Timestamp::MAX).unwrap();
    assert_eq!((has(&store, ["a", "b"]), packs(&folder).len()), ([false, true], 1));
}

#[test]
fn a_mark_keeps_its_bytes_until_it_is_deleted_and_reads_only_what_no_mark_has() {
    let (folder, store) = new(0);
    let file = |text| MarkedFile { hash: Hash::of(text), mode: Some(0o644) };
    let mark = |name: &str, texts: [&'static str; 2], readable: &[&str]| {
        let files = texts.map(|text| (path(&text[..1]), file(text)));
        store.mark(&Mark { name: name.into(), time: Timestamp::UNIX_EPOCH }, files.into(), |path| {
            let text =
                texts.into_iter().find(|it| it.starts_with(path.as_str()) && readable.contains(it));
            text.map(|text| (file(text), Body::Bytes(text.into())))
                .ok_or(io::ErrorKind::NotFound.into())
        })
    };
    mark("one", ["a1", "b1"], &["a1", "b1"]).unwrap();
    mark("two", ["a1", "b2"], &["b2"]).unwrap();
    mark("two", ["a3", "b3"], &["a3"]).unwrap_err();
    store.expire(Timestamp::MAX).unwrap();
    assert_eq!(has(&store, ["a1", "b1", "b2", "a3"]), [true, true, true, false]);
    assert!(store.unmark("one").unwrap());
    assert_eq!(
        store.marked("two").unwrap().unwrap().1,
        [(path("a"), file("a1")), (path("b"), file("b2"))].into()
    );
    assert_eq!(has(&store, ["a1", "b1", "b2"]), [true, false, true]);
    assert!(store.unmark("two").unwrap() && packs(&folder).is_empty());
}

#[test]
fn a_store_of_format_1_opens_whole() {
    let (folder, store) = new(1 << 20);
    let dir = folder.path().join("store-v1");
    fs::create_dir(&dir).unwrap();
    fs::write(dir.join("000000000000000a.zst"), zstd::bulk::compress(b"ab", 1).unwrap()).unwrap();
    fs::write(dir.join("000000000000000b.raw"), "c").unwrap();
    let [a, b, c] = ["a", "b", "c"].map(Hash::of);
    let sample = format!(
        "INSERT INTO pins VALUES ('p', 'base', x'{a}', 10, 0, 1, 0, NULL, NULL, 0),
            ('p', 'history', x'{b}', 10, 1, 1, 0, 384, 1000, 4096), ('q', 'copy', x'{c}', -11, 0, 1, 1, NULL, 2000, 0);
        INSERT INTO modes VALUES ('p', x'{a}', 493, NULL);"
    );
    let catalog = Connection::open(dir.join("pins.db")).unwrap();
    catalog.execute_batch(&[include_str!("v1.sql"), &sample].concat()).unwrap();
    drop(catalog);
    assert_eq!(
        (has(&store, ["a", "b", "c"]), store.mode(&path("p"), a).unwrap()),
        ([true; 3], Some(0o755))
    );
    let versions = store.versions(&RelPath::root()).unwrap().into_iter();
    let versions: Vec<_> =
        versions.map(|it| (it.hash, it.pin, it.mode, it.is_link, it.time.as_second())).collect();
    assert_eq!(versions, [(b, Pin::History, Some(0o600), false, 1), (c, Pin::Copy, None, true, 2)]);
}

#[test]
fn the_bases_and_the_history_of_earlier_releases_are_taken_in() {
    let (folder, store) = new(1 << 20);
    let block = hex::encode(zstd::bulk::compress(b"firstsecondstale", 1).unwrap());
    let sample = format!(
        "CREATE TABLE blocks (id INTEGER PRIMARY KEY, packed BLOB NOT NULL);
        CREATE TABLE bases (path TEXT PRIMARY KEY, block INTEGER NOT NULL, start INTEGER NOT NULL, end INTEGER NOT NULL) WITHOUT ROWID;
        INSERT INTO blocks VALUES (1, x'00'), (2, x'{block}');
        INSERT INTO bases VALUES ('torn', 1, 0, 1), ('x', 2, 0, 5), ('y', 2, 5, 11), ('z', 2, 11, 16);"
    );
    Connection::open(folder.path().join("bases-v1.db")).unwrap().execute_batch(&sample).unwrap();
    store.edit(&[base("z", Some("newer"))]).unwrap();
    let history = folder.path().join("history-v1");
    fs::create_dir(&history).unwrap();
    fs::write(folder.path().join("changes-v1-0000000001"), include_str!("../changes/v1-sample"))
        .unwrap();
    for (named, owner, bytes) in [("a", "a", "a"), ("b", "unrecorded", "b"), ("c", "a", "damaged")]
    {
        fs::write(history.join(format!("{}.{}", Hash::of(named), Hash::of(owner).short())), bytes)
            .unwrap();
    }
    store.import().unwrap();
    let store = reopen(&folder, store);
    assert_eq!(has(&store, ["first", "second", "newer", "a", "b"]), [true; 5]);
    assert_eq!(has(&store, ["stale", "c", "damaged"]), [false; 3]);
    assert_eq!(store.versions(&path("a")).unwrap().len(), 1);
    assert!(!history.exists() && !folder.path().join("bases-v1.db").exists());

    fs::write(folder.path().join("bases-v1.db"), "garbage".repeat(900)).unwrap();
    store.import().unwrap();
    assert!(!folder.path().join("bases-v1.db").exists());
}
