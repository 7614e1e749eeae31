//! Mirrors on one machine fetch each file once, and need nothing of the cache that they share.

use std::{fs, os::unix::fs::MetadataExt, path::PathBuf};

use nix::mount::{MsFlags, mount};
use relayfile_fixtures::{Profile, workspace};

use crate::scene::{Mirror, Scene, fetches, files_below, require, wait_until};

fn flag(scene: &Scene) -> String {
    format!("--shared-cache={}", scene.outside("cache").display())
}

fn entries(scene: &Scene) -> Vec<PathBuf> {
    let cache = scene.outside("cache");
    files_below(&cache).iter().map(|name| cache.join(name)).collect()
}

/// Makes a new mirror, and returns how many requests for content that took.
fn bootstrap(scene: &Scene, name: &str) -> (Mirror, usize) {
    scene.service.clear_journal();
    let mirror = scene.peer(name);
    mirror.once(&[&flag(scene)]).exits(0);
    let fetched = scene.service.requests().iter().filter(|it| fetches(it)).count();
    mirror.run(&["verify"]).exits(0);
    (mirror, fetched)
}

#[test]
fn a_later_mirror_fetches_only_what_is_new_and_gets_modes_and_links() {
    for profile in [Profile::Go, Profile::Hosted] {
        let scene = Scene::seeded(profile, workspace::tiny(200, 1));
        scene.write("tool", "#!/bin/sh");
        scene.shell("chmod +x tool; ln -s tool link");
        scene.sync();
        bootstrap(&scene, "first");
        let (second, fetched) = bootstrap(&scene, "second");
        second.shell("test -x tool; test -L link");
        assert!(fetched <= 2, "{fetched} requests on {profile:?}");
        scene.put("new", "1");
        assert!(bootstrap(&scene, "third").1 <= 3);
        assert!(entries(&scene).iter().all(|it| it.metadata().unwrap().mode() & 0o077 == 0));
    }
}

#[test]
fn a_file_that_the_token_cannot_list_does_not_come_from_the_cache() {
    let scene = Scene::with(&[("open", "1"), ("closed/secret", "2")]);
    bootstrap(&scene, "first");
    scene.service.restrict(&scene.remote_path("closed"), &["allow:agent:somebody-else"]);
    scene.once(&[&flag(&scene)]).exits(0);
    assert!(scene.has("open") && !scene.has("closed/secret"));
}

#[test]
fn a_damaged_cache_mends_and_an_unusable_one_is_done_without() {
    let scene = Scene::seeded(Profile::Go, workspace::tiny(50, 1));
    bootstrap(&scene, "first");
    for entry in entries(&scene) {
        fs::write(&entry, vec![b'?'; entry.metadata().unwrap().len() as usize]).unwrap();
    }
    assert!(bootstrap(&scene, "second").1 > 0);
    assert_eq!(bootstrap(&scene, "third").1, 0);
    fs::remove_dir_all(scene.outside("cache")).unwrap();
    fs::write(scene.outside("cache"), "").unwrap();
    bootstrap(&scene, "fourth");
    let inside = format!("--shared-cache={}", scene.path("cache").display());
    scene.once(&[&inside]).exits(1).says("is inside the mirror");
}

#[test]
fn a_full_disk_gets_no_entry_and_a_read_only_one_gives_what_it_has() {
    let scene = Scene::seeded(Profile::Go, workspace::tiny(50, 1));
    let (cache, tmpfs) = (scene.outside("cache"), Some("tmpfs"));
    fs::create_dir(&cache).unwrap();
    let mount_as = |flags, size| mount(tmpfs, &cache, tmpfs, flags, Some(size));
    if !require("the right to mount a tmpfs", mount_as(MsFlags::empty(), "size=64k").is_ok()) {
        return;
    }
    bootstrap(&scene, "first");
    assert!(entries(&scene).len() <= 1);
    mount_as(MsFlags::MS_REMOUNT, "size=4g").unwrap();
    assert!(bootstrap(&scene, "second").1 > 0);
    mount_as(MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY, "size=4g").unwrap();
    assert_eq!(bootstrap(&scene, "third").1, 0);
    scene.put("new", "1");
    assert!(bootstrap(&scene, "fourth").0.has("new"));
}

#[test]
fn mirrors_that_are_killed_as_they_fill_and_trim_harm_no_other() {
    let scene = Scene::seeded(Profile::Go, workspace::tiny(300, 1));
    let flags = ["--once", &flag(&scene), "--shared-cache-max-size=200KiB"];
    let mirrors = ["a", "b", "c", "d"].map(|name| scene.peer(name));
    let [a, b, c, d] = mirrors.each_ref().map(|mirror| mirror.spawn(&flags));
    wait_until("the cache is being filled", || entries(&scene).len() > 1);
    [a, b].into_iter().for_each(|run| run.crash());
    for run in [c, d, mirrors[0].spawn(&flags), mirrors[1].spawn(&flags)] {
        run.wait().exits(0);
    }
    mirrors.iter().for_each(Mirror::assert_mirrored);
    assert!(entries(&scene).len() <= 200 / 4 + 1);
}
