use std::{
    fs,
    os::unix::fs::{MetadataExt, PermissionsExt},
};

use tempfile::TempDir;

use super::*;

fn directory_with(mode: u32, permissions: Permissions) -> (TempDir, Directory) {
    let home = tempfile::tempdir().unwrap();
    fs::set_permissions(&home, fs::Permissions::from_mode(mode)).unwrap();
    let root = Root::at(&home).unwrap();
    (home, Directory::new(root, permissions, None).unwrap())
}

fn directory() -> (TempDir, Directory) {
    directory_with(0o755, Permissions::default())
}

fn text(text: &str) -> NewFile<'_> {
    NewFile { bytes: text.as_bytes(), symlink: false, mode: NewMode::default() }
}

fn mode_of(home: &TempDir, path: &str) -> u32 {
    fs::metadata(home.path().join(path)).unwrap().mode() & 0o7777
}

#[test]
fn creating_overwrites_nothing_and_leaves_nothing_staged() {
    let (home, mut disk) = directory();
    disk.create("a/b/c", &text("first")).unwrap();
    assert_eq!(
        disk.create("a/b/c", &text("second")).unwrap_err().kind(),
        io::ErrorKind::AlreadyExists
    );
    assert_eq!(fs::read(home.path().join("a/b/c")).unwrap(), b"first");
    assert_eq!(disk.list(".relay/tmp").unwrap(), []);
}

#[test]
fn an_exchange_keeps_the_mode_and_the_old_bytes() {
    let (home, mut disk) = directory();
    disk.create("run", &text("old")).unwrap();
    fs::set_permissions(home.path().join("run"), fs::Permissions::from_mode(0o4771)).unwrap();
    disk.exchange("run", &text("new"), ".relay/tmp/old").unwrap();
    assert_eq!(mode_of(&home, "run"), 0o771);
    assert_eq!(disk.read("run").unwrap().content.hash, Hash::of("new"));
    assert_eq!(disk.read(".relay/tmp/old").unwrap().content.hash, Hash::of("old"));
}

#[test]
fn files_that_are_written_ahead_are_placed_as_they_are_or_leave_no_trace() {
    let (home, mut disk) = directory();
    let paths: Vec<_> = (0..=crate::MAX_SINGLE_FLUSHES).map(|n| format!("{n}/dir/file")).collect();
    disk.write_ahead(&Vec::from_iter(paths.iter().map(|path| (path.as_str(), text(path)))));
    assert_eq!(disk.list(".relay/tmp").unwrap().len(), paths.len());
    disk.create(&paths[0], &text(&paths[0])).unwrap();
    assert_eq!(disk.list(".relay/tmp").unwrap().len(), paths.len() - 1);
    disk.write_ahead(&[]);
    assert_eq!(disk.list(".relay/tmp").unwrap(), []);
    assert_eq!(fs::read_to_string(home.path().join(&paths[0])).unwrap(), paths[0]);
    assert_eq!(disk.stat("1").unwrap(), Node::Absent);
}

#[test]
fn a_write_straight_after_placing_changes_the_stamp() {
    let (home, mut disk) = directory();
    let placed = disk.create("a", &text("same")).unwrap().unwrap();
    assert_eq!(disk.stat("a").unwrap(), Node::File(placed));
    fs::write(home.path().join("a"), "size").unwrap();
    assert_ne!(disk.stat("a").unwrap(), Node::File(placed));
}

#[test]
fn a_setgid_mirror_passes_on_group_write() {
    let (home, mut disk) = directory_with(0o2775, Permissions::default());
    disk.create("dir/a", &text("")).unwrap();
    assert_eq!((mode_of(&home, "dir") & 0o2070, mode_of(&home, "dir/a") & 0o070), (0o2070, 0o060));
}

#[test]
fn the_services_mode_is_narrowed_by_the_umask() {
    let (_home, disk) =
        directory_with(0o755, Permissions { umask: Some(0o002), ..Permissions::default() });
    for (bits, read_only, mode) in [
        (None, false, 0o664),
        (None, true, 0o444),
        (Some(0o755), false, 0o775),
        (Some(0o4600), false, 0o600),
    ] {
        assert_eq!(
            disk.attributes(NewMode { bits, read_only, ..NewMode::default() }).0,
            mode,
            "{bits:?}"
        );
    }
}

#[test]
fn an_open_writer_is_seen_until_it_closes() {
    let (home, mut disk) = directory();
    let writer = File::create(home.path().join("log")).unwrap();
    assert_ne!(disk.has_writer("log"), Some(false));
    drop(writer);
    assert_ne!(disk.has_writer("log"), Some(true));
}

#[test]
fn placing_goes_on_after_the_relay_folder_is_removed() {
    let (home, mut disk) = directory();
    disk.create("a", &text("")).unwrap();
    fs::remove_dir_all(home.path().join(".relay")).unwrap();
    assert!(disk.create("b", &text("")).is_ok());
}

#[test]
fn two_directories_on_one_mirror_place_side_by_side() {
    let (home, mut first) = directory();
    let mut second = reopen(&home);
    std::thread::scope(|scope| {
        for (disk, dir) in [(&mut first, "a"), (&mut second, "b")] {
            scope.spawn(move || {
                for n in 0..200 {
                    disk.create(&format!("{dir}/{n}"), &text(dir)).unwrap();
                }
            });
        }
    });
    for dir in ["a", "b"] {
        assert!((0..200).all(|n| content(&home, &format!("{dir}/{n}")) == dir));
    }
}

fn reopen(home: &TempDir) -> Directory {
    let root = Root::at(home).unwrap();
    Directory::new(root, Permissions::default(), None).unwrap()
}

fn content(home: &TempDir, path: &str) -> String {
    fs::read_to_string(home.path().join(path)).unwrap()
}
