//! A mount behaves as a local directory does, and what is done in it reaches the service.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};

use relayfile_fixtures::{Profile, workspace};

use super::{mount_ready, needs_fuse};
use crate::scene::{Scene, require_program};

#[test]
fn everyday_commands_work_and_their_outcome_reaches_the_service() {
    needs_fuse!();
    let scene = Scene::with(&[("a.md", "alpha\n"), ("dir/b.md", "beta\n"), ("gone.md", "")]);
    let daemon = mount_ready(&scene, &[]);
    scene.shell(
        r#"sed -i s/alpha/ALPHA/ a.md; echo more >> a.md; mv dir moved; rm gone.md
        printf '#!/bin/sh\necho ran\n' > run; chmod 751 run; [ "$(./run)" = ran ]; [ $(stat -c %a run) = 751 ]
        touch -d @-1.5 run; [ $(stat -c %.1Y run) = -1.5 ]
        ln -s a.md link; cmp link a.md; rm link; mkfifo pipe; [ -p pipe ]; rm pipe; mkdir empty; rmdir empty
        fallocate -l 9000 sized; truncate -s 3 sized; sync sized .; [ $(stat -f -c %b .) -gt 0 ]"#,
    );
    daemon.stop().exits(0);
    assert_eq!(scene.remote_files(), ["a.md", "moved/b.md", "run", "sized"]);
    assert_eq!(scene.remote("a.md").unwrap(), "ALPHA\nmore\n");
    scene.assert_mirrored();
}

#[test]
fn an_open_file_outlives_its_names_and_hard_links_are_one_file() {
    if !crate::scene::require_abilities(&["links"]) {
        return;
    }
    needs_fuse!();
    let scene = Scene::with(&[("dir/a.md", "one")]);
    let _daemon = mount_ready(&scene, &[]);
    let file = File::options().read(true).write(true).open(scene.path("dir/a.md")).unwrap();
    scene.shell("mv dir moved; ln moved/a.md hard.md");
    file.write_all_at(b"two", 0).unwrap();
    assert_eq!(scene.read("hard.md").unwrap(), "two");
    assert_eq!(fs::metadata(scene.path("hard.md")).unwrap().ino(), file.metadata().unwrap().ino());

    scene.shell("rm moved/a.md; [ $(stat -c %h hard.md) = 1 ]; rm hard.md");
    file.set_len(2).unwrap();
    let metadata = file.metadata().unwrap();
    assert_eq!((metadata.len(), metadata.nlink()), (2, 0));
    let reopened = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&file));
    assert_eq!(fs::read_to_string(reopened).unwrap(), "tw");
}

#[test]
fn a_lock_excludes_others_and_holds_up_nothing_else() {
    needs_fuse!();
    let scene = Scene::with(&[("a.md", "one")]);
    let _daemon = mount_ready(&scene, &[]);
    let file = File::open(scene.path("a.md")).unwrap();
    file.lock().unwrap();
    scene.shell("if flock -n a.md true; then exit 1; fi; flock a.md touch after & echo two > b.md; [ ! -e after ]");
    drop(file);
    scene.wait_local("after", "");
}

#[test]
fn a_listing_shows_each_lasting_name_once_while_others_come_and_go() {
    needs_fuse!();
    let scene = Scene::seeded(Profile::Go, workspace::flat(1500, 10, 1));
    let _daemon = mount_ready(&scene, &[]);
    let lasting = scene.remote_files();
    let (dir, _) = lasting[0].rsplit_once('/').unwrap_or_default();
    let mut seen = Vec::new();
    for (number, entry) in fs::read_dir(scene.path(dir)).unwrap().enumerate() {
        seen.push(entry.unwrap().path());
        if number % 50 == 0 {
            let passing = scene.path(dir).join(format!("passing-{number}"));
            fs::write(&passing, "").unwrap();
            // A second reader replaces the listing that the first one resumes from.
            assert!(
                fs::read_dir(scene.path(dir))
                    .unwrap()
                    .any(|entry| entry.unwrap().path() == passing)
            );
        }
    }
    let distinct = BTreeSet::from_iter(&seen);
    assert_eq!(distinct.len(), seen.len());
    assert!(lasting.iter().all(|name| distinct.contains(&scene.path(name))));
}

#[test]
fn walking_the_tree_holds_no_descriptors() {
    needs_fuse!();
    let scene = Scene::seeded(Profile::Go, workspace::tiny(1000, 1));
    let daemon = mount_ready(&scene, &[]);
    scene.shell("find . -type f -exec cat {} + > /dev/null");
    let held = || fs::read_dir(format!("/proc/{}/fd", daemon.pid())).unwrap().count();
    crate::scene::wait_until("the daemon has closed what was read", || held() < 100);
}

#[test]
fn a_name_that_the_service_cannot_hold_is_an_ordinary_local_file() {
    needs_fuse!();
    let scene = Scene::with(&[]);
    let _daemon = mount_ready(&scene, &[]);
    let odd = scene.dir.join(OsStr::from_bytes(b"caf\xe9"));
    fs::write(&odd, "latin").unwrap();
    assert!(fs::read_dir(&scene.dir).unwrap().any(|entry| entry.unwrap().path() == odd));
    fs::rename(odd, scene.path("cafe")).unwrap();
    scene.wait_remote("cafe", "latin");
}

#[test]
fn git_switches_branches_in_a_mount() {
    needs_fuse!();
    if !require_program("git") {
        return;
    }
    let scene = Scene::with(&[("kept.md", "kept"), ("dir/a.md", "main")]);
    let daemon = mount_ready(&scene, &[]);
    scene.shell(
        r#"git() { command git -c user.name=a -c user.email=a@example.com "$@"; }
        git init -q -b main; git add -A; git commit -qm main
        git switch -qc other; git rm -qr dir; echo other > dir; git add -A; git commit -qm other
        git switch -q main; [ $(cat dir/a.md) = main ]; git switch -q other; git gc -q; git fsck
        [ -z "$(git status --short)" ]"#,
    );
    daemon.stop().exits(0);
    assert_eq!(scene.remote_files(), ["dir", "kept.md"]);
}

#[test]
fn two_processes_share_a_sqlite_database_in_wal_mode() {
    needs_fuse!();
    if !require_program("python3") {
        return;
    }
    let scene = Scene::with(&[]);
    let daemon = mount_ready(&scene, &[]);
    let output = scene.shell(
        r#"sql() { python3 -c 'import sqlite3, sys
db = sqlite3.connect("db", timeout=20, isolation_level=None)
for statement in sys.argv[2:] * int(sys.argv[1]): print(*db.execute(statement).fetchone() or [])' "$@"; }
        sql 1 'pragma journal_mode=wal' 'create table t (x)'
        for writer in 1 2; do sql 100 'insert into t values (randomblob(2000))' > /dev/null & done; wait
        sql 1 'select count(*) from t' 'pragma integrity_check'"#,
    );
    assert_eq!(output.stdout, "wal\n\n200\nok\n");
    daemon.stop().exits(0);
    scene.assert_mirrored();
}
