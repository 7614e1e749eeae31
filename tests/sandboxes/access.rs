//! Files arrive as a local program would make them, and none leaves that should stay.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::Command;

use crate::scene::{Process, Scene, require_program, require_root};

fn acl(scene: &Scene, name: &str) -> String {
    scene.shell(&format!("getfacl --omit-header --numeric {name}; stat -c '%a %g' {name}")).stdout
}

#[test]
fn an_update_keeps_the_acl_and_the_users_attributes() {
    if !crate::scene::require_abilities(&["ACLs"]) {
        return;
    }
    if !require_program("setfacl") || !require_program("setfattr") {
        return;
    }
    let scene = Scene::with(&[("a", "1")]);
    scene.sync();
    let note = "long ".repeat(200);
    scene.shell(&format!("setfacl -m u:1000:rw,g::-,o::- a; setfattr -n user.note -v '{note}' a"));
    let before = acl(&scene, "a");
    scene.put("a", "2");
    scene.sync();
    assert_eq!((scene.read("a").unwrap(), acl(&scene, "a")), ("2".into(), before));
    assert_eq!(scene.shell("getfattr --only-values -n user.note a").stdout, note);
}

#[test]
fn an_arrival_inherits_from_its_directory_as_a_local_file_does() {
    if !crate::scene::require_abilities(&["ACLs", "cap-chown"]) {
        return;
    }
    if !require_root() || !require_program("setfacl") {
        return;
    }
    let scene = Scene::with(&[]);
    scene.shell(
        "mkdir shared plain; chgrp 2000 shared; chmod 2775 shared; setfacl -dm u:1000:rwx,o::- shared
         setfacl -dm u:1001:rwx .
         for dir in shared plain; do mkdir $dir/local; echo > $dir/local/file; done",
    );
    for dir in ["shared", "plain"] {
        scene.put(&format!("{dir}/remote/file"), "1");
        scene.sync();
        for name in [".", "file"] {
            let [local, remote] =
                ["local", "remote"].map(|side| acl(&scene, &format!("{dir}/{side}/{name}")));
            assert_eq!(remote, local, "{dir}, {name}");
        }
    }
}

#[test]
fn a_directory_that_the_daemon_makes_belongs_to_the_uid() {
    if !require_root() || !crate::scene::require_kept(&["cap-chown", "cap-dac-override"]) {
        return;
    }
    for (layout, top) in [("exact", ""), ("scoped", "repo")] {
        let scene = Scene::with(&[("a", "1")]);
        fs::remove_dir(&scene.dir).unwrap();
        scene.once(&["--uid", "1000", "--gid", "1001", "--local-layout", layout]).exits(0);
        let found = scene.path(top).metadata().unwrap();
        assert_eq!((found.uid(), found.gid()), (1000, 1001));
    }
}

#[test]
fn a_uid_that_cannot_be_given_is_refused_at_the_start_and_by_doctor() {
    if !crate::scene::require_abilities(&["a bounding set that binds root"]) {
        return;
    }
    if !require_root() {
        return;
    }
    let scene = Scene::with(&[("a", "1")]).without("cap-chown");
    scene.once(&["--uid", "1000"]).exits(1).says("CAP_CHOWN");
    assert!(!scene.is_ready());
    Process::run(&mut scene.mount_command(&["doctor", "--uid", "1000"])).exits(1).says("CAP_CHOWN");
}

#[test]
fn a_script_runs_whenever_it_is_there() {
    if !crate::scene::require_abilities(&["links"]) {
        return;
    }
    let scene = Scene::with(&[("run", "#!/bin/true\n")]);
    let _daemon = scene.daemon(&[]);
    fs::set_permissions(scene.path("run"), fs::Permissions::from_mode(0o755)).unwrap();
    for version in 0..200 {
        scene.put("run", format!("#!/bin/true\n# {version}\n"));
        let busy = |error: std::io::Error| error.raw_os_error() == Some(libc::ETXTBSY);
        assert!(!Command::new(scene.path("run")).status().is_err_and(busy), "version {version}");
    }
}

#[test]
fn new_files_wait_while_an_ignore_file_cannot_be_read() {
    let scene = Scene::with(&[]);
    scene.sync();
    scene.write(".relayignore", b"\xff\xfes\0e\0c\0r\0e\0t\0\n\0");
    scene.shell("echo 1 > secret; echo 1 > public");
    scene.run(&["flush"]).exits(1).says("save it as UTF-8");
    assert_eq!(scene.remote("secret"), None);
    scene.write(".relayignore", "secret\n");
    scene.run(&["flush"]).exits(0);
    assert_eq!(scene.remote_files(), [".relayignore", "public"]);
}
