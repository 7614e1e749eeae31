//! Changes that do not come through the mount, against the kernel's caches.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use nix::fcntl::{AT_FDCWD, RenameFlags, renameat2};
use nix::sys::signal::Signal;

use super::{Beneath, mount_ready, needs_fuse};
use crate::scene::{Scene, wait_until};

#[test]
fn remote_changes_show_through_every_cache() {
    needs_fuse!();
    let scene = Scene::with(&[("dir/edited", "short"), ("dir/removed", "doomed")]);
    let _daemon = mount_ready(&scene, &[]);
    scene.shell("cat dir/*; ls -lR; [ ! -e dir/added ]; [ ! -e new/deep/file ]");
    scene.put("dir/edited", "a longer text");
    scene.delete_remote("dir/removed");
    scene.put("dir/added", "added");
    scene.put("dir/never-asked-for", "");
    scene.put("new/deep/file", "deep");
    // By `stat` alone, since an open would check the disk.
    wait_until("the names follow", || {
        scene.has("dir/added") && scene.has("new/deep/file") && !scene.has("dir/removed")
    });
    wait_until("the size follows", || fs::metadata(scene.path("dir/edited")).unwrap().len() == 13);
    wait_until("the listing follows", || scene.files() == scene.remote_files());
    scene.assert_mirrored();
}

#[test]
fn an_open_descriptor_keeps_its_version() {
    needs_fuse!();
    let old = "a".repeat(1 << 20);
    let scene = Scene::with(&[("file", &old)]);
    let _daemon = mount_ready(&scene, &[]);
    let mut file = File::open(scene.path("file")).unwrap();
    scene.put("file", "new");
    scene.wait_local("file", "new");
    assert_eq!(file.metadata().unwrap().len(), 1 << 20);
    assert_ne!(file.metadata().unwrap().ino(), fs::metadata(scene.path("file")).unwrap().ino());
    let mut text = String::new();
    file.read_to_string(&mut text).unwrap();
    assert!(text == old);
    assert_eq!(scene.read("file").unwrap(), "new");
}

#[test]
fn a_write_through_a_superseded_descriptor_is_kept() {
    needs_fuse!();
    let scene = Scene::with(&[("file", "old\0")]);
    let _daemon = mount_ready(&scene, &[]);
    let mut file = File::options().append(true).open(scene.path("file")).unwrap();
    scene.put("file", "theirs\0");
    scene.wait_local("file", "theirs\0");
    file.write_all(b"mine").unwrap();
    drop(file);
    wait_until("the write is a conflict copy", || scene.conflict_copies() == [b"old\0mine"]);
    assert_eq!(scene.read("file").unwrap(), "theirs\0");
}

#[test]
fn readers_see_one_whole_version_however_fast_a_file_is_replaced() {
    needs_fuse!();
    let version = |number: usize| vec![number as u8; 5000 + number % 256 * 40];
    let scene = Scene::with(&[]);
    let beneath = Beneath::of(&scene);
    fs::write(beneath.path("file"), version(0)).unwrap();
    let _daemon = mount_ready(&scene, &[]);
    let (file, finished) = (scene.path("file"), AtomicBool::new(false));
    thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                while !finished.load(Ordering::Relaxed) {
                    let bytes = fs::read(&file).unwrap();
                    assert!(bytes == version(bytes[0].into()), "a mix of versions");
                    fs::metadata(&file).unwrap();
                }
            });
        }
        // Past the mount and through it in turn. The disk reuses the same few inode numbers.
        let saved = (1..1000).try_for_each(|number| {
            let path =
                |name| if number % 200 < 100 { beneath.path(name) } else { scene.path(name) };
            let draft = if number % 200 < 100 { "beneath.tmp" } else { "through.tmp" };
            fs::write(path(draft), version(number))
                .and_then(|()| fs::rename(path(draft), path("file")))
        });
        finished.store(true, Ordering::Relaxed);
        saved.unwrap();
    });
}

#[test]
fn a_write_past_the_mount_shows_in_it_and_reaches_the_service() {
    needs_fuse!();
    let scene = Scene::with(&[("file", "one")]);
    let beneath = Beneath::of(&scene);
    let _daemon = mount_ready(&scene, &[]);
    let held = File::open(scene.path("file")).unwrap();
    let through_held = || {
        let mut bytes = [0; 3];
        std::os::unix::fs::FileExt::read_at(&held, &mut bytes, 0).unwrap();
        bytes
    };
    assert_eq!(&through_held(), b"one");
    fs::write(beneath.path("file"), "two").unwrap();
    wait_until("the cached page is dropped", || &through_held() == b"two");
    scene.wait_remote("file", "two");
}

#[test]
fn a_directory_that_is_replaced_past_the_mount_shows_its_new_names() {
    needs_fuse!();
    let scene = Scene::with(&[("dir/old", "old"), ("next/new", "new")]);
    let beneath = Beneath::of(&scene);
    let _daemon = mount_ready(&scene, &[]);
    assert!(scene.has("dir/old") && !scene.has("dir/new"));
    let (dir, next) = (beneath.path("dir"), beneath.path("next"));
    renameat2(AT_FDCWD, &dir, AT_FDCWD, &next, RenameFlags::RENAME_EXCHANGE).unwrap();
    wait_until("the names follow", || scene.has("dir/new") && !scene.has("dir/old"));
}

#[test]
fn changes_that_overflowed_the_watcher_show_in_the_mount() {
    needs_fuse!();
    let scene = Scene::with(&[("dir/edited", "short"), ("a", ""), ("b", "")]);
    let beneath = Beneath::of(&scene);
    let mut daemon = mount_ready(&scene, &[]);
    // Its change is reported after the bootstrap's, so that none of those is still to come.
    assert!(!scene.has("marker"));
    fs::write(beneath.path("marker"), "").unwrap();
    wait_until("the marker shows", || scene.has("marker"));
    scene.shell("ls -l dir; [ ! -e dir/added ]");

    daemon.signal(Signal::SIGSTOP);
    let queue = fs::read_to_string("/proc/sys/fs/inotify/max_queued_events").unwrap();
    // Two files in turn, since the kernel folds equal events into one.
    for name in ["a", "b"].iter().cycle().take(queue.trim().parse::<usize>().unwrap() * 2) {
        File::options().write(true).open(beneath.path(name)).unwrap();
    }
    fs::write(beneath.path("dir/edited"), "a longer text").unwrap();
    fs::write(beneath.path("dir/added"), "").unwrap();
    daemon.signal(Signal::SIGCONT);
    wait_until("the name follows", || scene.has("dir/added"));
    wait_until("the size follows", || fs::metadata(scene.path("dir/edited")).unwrap().len() == 13);
}

#[test]
fn files_in_the_relay_folder_show_at_once() {
    needs_fuse!();
    let scene = Scene::with(&[]);
    let beneath = Beneath::of(&scene);
    let _daemon = mount_ready(&scene, &[]);
    scene.shell("ls .relay; [ ! -e .relay/note ]");
    for text in ["one", "two", "longer"] {
        fs::write(beneath.path(".relay/note"), text).unwrap();
        let seen =
            scene.shell("ls .relay | grep note; stat -c %s .relay/note; cat .relay/note").stdout;
        assert_eq!(seen, format!("note\n{}\n{text}", text.len()));
    }
    // Quickly, so that the kernel still trusts what it knows of the directories.
    fs::create_dir(beneath.path(".relay/notes")).unwrap();
    for count in 1..20 {
        let name = format!(".relay/notes/{count}");
        assert!(!scene.has(&name));
        fs::write(beneath.path(&name), "").unwrap();
        assert_eq!(fs::read_dir(scene.path(".relay/notes")).unwrap().count(), count);
        assert!(scene.has(&name));
    }
}

#[test]
fn a_change_that_only_a_scan_finds_shows_in_the_mount() {
    needs_fuse!();
    let scene = Scene::with(&[("file", "short")]);
    scene.sync();
    // The watcher hears nothing of a write by this name.
    fs::hard_link(scene.path("file"), scene.outside("link")).unwrap();
    let _daemon = mount_ready(&scene, &[]);
    scene.run(&["flush"]).exits(0);
    assert_eq!(fs::metadata(scene.path("file")).unwrap().len(), 5);
    fs::write(scene.outside("link"), "a longer text").unwrap();
    scene.run(&["flush"]).exits(0);
    wait_until("the size follows", || fs::metadata(scene.path("file")).unwrap().len() == 13);
}

#[test]
fn gaps_that_only_a_listing_finds_or_loses_show_in_the_mount() {
    needs_fuse!();
    let mut scene = Scene::with(&[]);
    scene.mirror.root = "/github/repos/acme/api".into();
    ["lost/a", "lost/b", "grown/a"].iter().for_each(|name| scene.put(name, "short"));
    let _daemon = mount_ready(&scene, &["--lazy-repos"]);
    scene.shell("ls -lR; [ ! -e found ]");
    scene.service.delete_silently(&scene.remote_path("lost/a"));
    scene.service.put_silently(&scene.remote_path("found/a"), "");
    scene.service.put_silently(&scene.remote_path("grown/a"), "a longer text");
    scene.once(&["--lazy-repos", "--full-reconcile"]).exits(0);
    wait_until("the names follow", || scene.has("found/a") && !scene.has("lost/a"));
    wait_until("the size follows", || fs::metadata(scene.path("grown/a")).unwrap().len() == 13);
}
