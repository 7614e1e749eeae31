//! Who may do what: the token's scopes, and other users under a root daemon.

use std::fs::{self, File};
use std::io;

use super::{mount_ready, needs_fuse};
use crate::scene::{Scene, require_root};

const AS: &str =
    r#"as() { id=$1; shift; setpriv --reuid $id --regid $id --clear-groups sh -ec "$*"; }"#;

fn refusals(scene: &Scene, file: &str, new: &str) -> [Option<i32>; 5] {
    let errno = |outcome: io::Result<()>| outcome.err().and_then(|error| error.raw_os_error());
    let (file, new) = (scene.path(file), scene.path(new));
    [
        errno(File::options().append(true).open(&file).map(drop)),
        errno(File::create(&new).map(drop)),
        errno(nix::unistd::truncate(&file, 0).map_err(Into::into)),
        errno(fs::rename(&file, &new)),
        errno(fs::remove_file(&file)),
    ]
}

#[test]
fn a_path_that_the_token_may_not_write_is_refused_at_once() {
    needs_fuse!();
    let mut scene = Scene::with(&[("theirs/a.md", "theirs"), ("mine/a.md", "mine")]);
    scene.mirror.token =
        scene.service.scoped_token(&["fs:read", "relayfile:fs:write:/repo/mine/*"]);
    let _daemon = mount_ready(&scene, &[]);
    assert_eq!(refusals(&scene, "theirs/a.md", "theirs/new.md"), [Some(libc::EACCES); 5]);
    assert_eq!(scene.read("theirs/a.md").unwrap(), "theirs");
    scene.write("mine/a.md", "edited");
    scene.wait_remote("mine/a.md", "edited");
}

#[test]
fn a_pull_only_mount_is_read_only() {
    needs_fuse!();
    let scene = Scene::with(&[("a.md", "theirs")]);
    let _daemon = mount_ready(&scene, &["--sync-mode", "pull-only"]);
    assert_eq!(refusals(&scene, "a.md", "new.md"), [Some(libc::EROFS); 5]);
}

#[test]
fn other_users_own_what_they_create_and_are_held_to_the_modes() {
    needs_fuse!();
    if !require_root() {
        return;
    }
    let scene = Scene::with(&[("dir/a.md", "one")]);
    scene.shell("chmod 755 ..; chown 0:2000 .; chmod 2775 .; mkdir -m 777 open; chmod g-s open");
    let _daemon = mount_ready(&scene, &["--allow-other"]);
    let owners = scene.shell(&format!(
        "{AS}
        as 2000 'printf two > dir/a.md; mkdir -m 777 dir/shared'
        as 2001 'umask 0; for at in dir/shared open; do mkdir $at/d; : > $at/f; ln -s f $at/l; done'
        if as 2001 'echo intruder > dir/a.md' || as 2001 'rm -f dir/a.md'; then exit 1; fi
        stat -c '%u:%g %a' dir/shared/* open/*"
    ));
    let expected = "2001:2000 2777\n2001:2000 666\n2001:2000 777\n2001:2001 777\n2001:2001 666\n2001:2001 777\n";
    assert_eq!(owners.stdout, expected);
    scene.wait_remote("dir/a.md", "two");
}

#[test]
fn another_users_change_clears_setuid_and_setgid() {
    needs_fuse!();
    if !require_root() {
        return;
    }
    let scene = Scene::with(&[]);
    scene.shell("chmod 755 .. .");
    let _daemon = mount_ready(&scene, &["--allow-other"]);
    let modes = scene.shell(&format!(
        "{AS}
        for name in appended emptied resized grown; do echo x > $name; chmod 6777 $name; done
        as 2000 'echo y >> appended; : > emptied; truncate -s 1 resized; fallocate -l 9 grown'
        stat -c %a appended emptied resized grown"
    ));
    assert_eq!(modes.stdout, "777\n777\n777\n777\n");
}

#[test]
fn without_allow_other_nobody_else_gets_in() {
    needs_fuse!();
    if !require_root() {
        return;
    }
    let scene = Scene::with(&[("a.md", "one")]);
    scene.shell("chmod 755 .. .");
    let _daemon = mount_ready(&scene, &[]);
    scene.shell(&format!("{AS}; as 2000 'cat a.md' || true")).says("Permission denied");
}
