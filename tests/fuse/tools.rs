//! What tools expect of a disk beyond reading and writing: watches, steady times, attributes.

use std::fs::{self, File};

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};

use super::{mount_ready, needs_fuse};
use crate::scene::{Scene, fetches, require_program, wait_until};

const LAZY: [&str; 2] = ["--lazy", "**"];

#[test]
fn a_watch_on_one_file_hears_of_each_peers_edit_as_of_a_save_by_rename() {
    needs_fuse!();
    let scene = Scene::with(&[("conf/app", "0")]);
    let _daemon = mount_ready(&scene, &[]);
    let watcher = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).unwrap();
    let (unlinked, gone) = (AddWatchFlags::IN_ATTRIB, AddWatchFlags::IN_DELETE_SELF);
    for (text, is_open) in [("1", false), ("2", true), ("3", false)] {
        let watch = watcher.add_watch(&scene.path("conf/app"), unlinked | gone).unwrap();
        // While a file is open, a disk too says only that it has lost a name.
        let _open = is_open.then(|| File::open(scene.path("conf/app")).unwrap());
        scene.put("conf/app", text);
        wait_until("the watch fires", || {
            let events = watcher.read_events().unwrap_or_default();
            events
                .iter()
                .any(|it| it.wd == watch && it.mask == if is_open { unlinked } else { gone })
        });
        assert_eq!(scene.read("conf/app").unwrap(), text);
    }
    scene.run(&["flush"]).exits(0);
    assert!(scene.service.writes().is_empty());
}

#[test]
fn a_lazy_files_time_moves_for_a_peers_edit_and_not_for_a_read() {
    needs_fuse!();
    let scene = Scene::with(&[("read", "one"), ("edited", "one")]);
    let daemon = mount_ready(&scene, &LAZY);
    let time = |name| fs::metadata(scene.path(name)).unwrap().modified().unwrap();
    let listed = time("read");
    assert_eq!(time("edited"), listed);
    scene.put("edited", "two");
    wait_until("the edit shows", || time("edited") > listed);
    let edited = time("edited");
    assert_eq!(scene.shell("cat read edited").stdout, "onetwo");
    daemon.stop().exits(0);
    assert_eq!((time("read"), time("edited")), (listed, edited));
}

#[test]
fn user_attributes_are_kept_through_a_peers_edit_and_keep_their_file_from_eviction() {
    needs_fuse!();
    if !require_program("setfattr") {
        return;
    }
    let scene = Scene::with(&[("tagged", "one"), ("other", "one"), ("dir/a", "one")]);
    let beneath = super::Beneath::of(&scene);
    let _daemon = mount_ready(&scene, &[&LAZY[..], &["--cache-max-size", "1"]].concat());
    assert_eq!(scene.shell("getfattr -d tagged other").stdout, "");
    assert!(!scene.service.requests().iter().any(fetches));
    scene.shell(
        "setfattr -n user.a -v 1 tagged dir; setfattr -n user.b -v 2 tagged; setfattr -x user.b tagged
        if setfattr -n trusted.a -v 1 tagged || getfattr -n user.b tagged; then exit 1; fi; cat other",
    );
    wait_until("the other is evicted", || !beneath.path("other").exists());
    scene.put("tagged", "two");
    scene.wait_local("tagged", "two");
    let all = scene.shell("getfattr -d -m - tagged dir").stdout;
    assert_eq!(all, "# file: tagged\nuser.a=\"1\"\n\n# file: dir\nuser.a=\"1\"\n\n");
    assert!(scene.service.writes().is_empty());
}

#[test]
fn a_file_with_no_name_is_sent_once_it_has_one() {
    needs_fuse!();
    if !require_program("python3") {
        return;
    }
    let scene = Scene::with(&[]);
    let _daemon = mount_ready(&scene, &[]);
    let shown = scene.shell(
        r#"python3 -c "import os
kept, dropped = (os.open('.', os.O_TMPFILE | os.O_RDWR, 0o640) for _ in 'ab')
for file in kept, dropped: os.write(file, b'whole')
print(os.listdir('.'), os.pread(dropped, 9, 0), os.fstat(kept).st_nlink)
os.link(f'/proc/self/fd/{kept}', 'named', src_dir_fd=kept, follow_symlinks=True)"
        stat -c '%a %h %s' named"#,
    );
    assert_eq!(shown.stdout, "['.relay'] b'whole' 0\n640 1 5\n");
    scene.run(&["flush"]).exits(0);
    assert_eq!(
        (scene.remote_files(), scene.remote("named")),
        (vec!["named".into()], Some("whole".into()))
    );
}
