//! Execute bits and symlinks travel on a service that has neither.

use std::time::Duration;

use relayfile_fixtures::{Config, Profile, Route, Semantics};

use super::next;
use crate::scene::{Mirror, Scene, require_fuse, wait_until};

const WORK: &str = "echo 'echo built' > build.sh; chmod +x build.sh; ln -s build.sh link";
const MADE: &str = "-rwxr-xr-x 'build.sh'\nlrwxrwxrwx 'link' -> 'build.sh'\n";

fn kinds(mirror: &Mirror) -> String {
    mirror.shell("stat -c '%A %N' build.sh link || true").stdout
}

fn properties(pairs: &[(&str, &str)]) -> Semantics {
    let properties = pairs.iter().map(|&(key, value)| (key.into(), value.into())).collect();
    Semantics { properties, ..Semantics::default() }
}

#[test]
fn they_reach_the_next_sandbox_by_each_route() {
    let go = || Config::from(Profile::Go);
    let slow = Config { megabits: Some(8.0), round_trip: Duration::from_millis(10), ..go() };
    for (config, export) in [
        (go(), Some("json")),
        (slow, Some("tar")),
        (Config { export: false, ..go() }, None),
        (Config { export: false, bulk_read: false, ..go() }, None),
    ] {
        let filler = (0..8).map(|n| (format!("{n}.csv"), format!("{n},").repeat(100_000).into()));
        let scene = Scene::seeded(config, filler.take(if export == Some("tar") { 8 } else { 1 }));
        scene.run_script(&[], WORK).exits(0);
        scene.service.clear_journal();
        assert_eq!(kinds(&next(&scene)), MADE, "{export:?}");
        let requests = scene.service.requests();
        let mut formats = requests.iter().filter_map(|request| request.param("format"));
        assert!(export.is_none() || formats.next() == export);
        assert_eq!(scene.service.count(Route::Query), 1);
        assert!(scene.service.writes().is_empty());
    }
}

#[test]
fn they_are_published_restored_and_fetched_lazily() {
    let scene = Scene::with(&[("build.sh", "echo built\n")]);
    scene.run_script(&["--review"], WORK);
    scene.run(&["publish"]).exits(0);
    assert_eq!(kinds(&next(&scene)), MADE);

    let other = next(&scene);
    let then = jiff::Timestamp::now().to_string();
    other.run_script(&[], "rm build.sh link").exits(0);
    other.run(&["restore", "--to", &then, "."]).exits(0);
    other.sync();
    assert_eq!(kinds(&next(&scene)), MADE);

    if require_fuse() {
        let lazy = ["--fuse", "--lazy", "**"];
        let ran = scene.peer("lazy").run_script(&lazy, "test -x build.sh; readlink link; ./link");
        assert_eq!(ran.exits(0).stdout, "build.sh\nbuilt\n");
    }
}

#[test]
fn a_live_peer_follows_them_with_or_without_the_socket() {
    for flags in [&[][..], &["--websocket=false", "--interval", "50ms"]] {
        let scene = Scene::with(&[("build.sh", "echo built\n")]);
        let peer = scene.peer("peer");
        let _daemons = (scene.daemon(&[]), peer.daemon(flags));
        for change in [
            WORK,
            "echo more >> build.sh; ln -sf other link",
            "chmod -x build.sh; rm link; printf other > link",
            "chmod +x build.sh link",
        ] {
            scene.shell(change);
            scene.run(&["flush"]).exits(0);
            peer.run(&["ready", "--wait", "--current"]).exits(0);
            wait_until(change, || kinds(&peer) == kinds(&scene));
        }
        assert!(scene.conflict_copies().is_empty() && peer.conflict_copies().is_empty());
    }
}

#[test]
fn another_clients_edit_keeps_the_bit_and_makes_a_link_a_file() {
    let scene = Scene::with(&[]);
    scene.run_script(&[], WORK).exits(0);
    let _daemon = scene.daemon(&[]);
    scene.put("build.sh", "edited");
    scene.put("link", "text");
    scene.wait_local("build.sh", "edited");
    scene.wait_local("link", "text");
    for mirror in [&*scene, &next(&scene)] {
        assert_eq!(kinds(mirror), "-rwxr-xr-x 'build.sh'\n-rw-r--r-- 'link'\n");
    }
}

#[test]
fn a_change_of_mode_keeps_the_files_permissions_and_properties() {
    let scene = Scene::with(&[]);
    let path = scene.remote_path("build.sh");
    let had = Semantics {
        permissions: vec!["public".into()],
        ..properties(&[("content", "a property of that name"), ("owner", "ops")])
    };
    scene.service.put_with_semantics(&path, "", had.clone());
    scene.run_script(&[], WORK).exits(0);
    let mut has = scene.service.semantics(&path).unwrap();
    has.properties.retain(|key, _| !key.starts_with("relayfile."));
    assert_eq!((has, kinds(&next(&scene))), (had, MADE.into()));
}

#[test]
fn an_edit_costs_no_more_requests_than_that_of_a_plain_file() {
    let scene = Scene::with(&[]);
    let peer = scene.peer("peer");
    let _daemons = (scene.daemon(&[]), peer.daemon(&[]));
    scene.shell(WORK);
    wait_until("the work arrives", || kinds(&peer) == MADE);
    scene.run(&["flush"]).exits(0);
    scene.service.clear_journal();
    scene.append("build.sh", "again\n");
    peer.wait_local("build.sh", "echo built\nagain\n");
    let counts = [Route::Bulk, Route::Put, Route::Query].map(|route| scene.service.count(route));
    assert_eq!((counts, kinds(&peer)), ([1, 0, 0], MADE.into()));
}

#[test]
fn a_long_listing_takes_one_query_whatever_properties_its_files_have() {
    let scene = Scene::on(Config { page_size: 5, ..Profile::Go.into() });
    scene.run_script(&[], WORK).exits(0);
    for n in 0..40 {
        let path = scene.remote_path(&format!("d{}/{n}", n % 4));
        scene.service.put_with_semantics(&path, "", properties(&[("owner", "ops")]));
    }
    scene.service.clear_journal();
    assert_eq!(kinds(&next(&scene)), MADE);
    // The second is for a first page that came before the feed's newest event.
    assert!(scene.service.count(Route::Query) <= 2);
}

#[test]
fn a_checkout_sends_the_bits_that_the_workspace_lacks_once() {
    let scene = Scene::with(&[("build.sh", "echo built\n")]);
    scene.shell(WORK);
    scene.sync();
    scene.sync();
    assert_eq!((scene.service.writes().len(), scene.conflict_copies().len()), (2, 0));
    assert_eq!(kinds(&next(&scene)), MADE);
}

#[test]
fn the_services_metadata_gives_no_set_id_bit_and_a_malformed_mode_nothing() {
    let scene = Scene::with(&[]);
    for (name, mode) in [("build.sh", "6777"), ("link", "rwx")] {
        let semantics = properties(&[("relayfile.mode", mode), ("relayfile.hasMode", "1")]);
        scene.service.put_with_semantics(&scene.remote_path(name), "", semantics);
    }
    scene.sync().says("`rwx` is no octal mode");
    assert_eq!(kinds(&scene), "-rwxr-xr-x 'build.sh'\n-rw-r--r-- 'link'\n");
}

#[test]
fn a_link_that_leads_outside_is_named_and_stays() {
    let scene = Scene::with(&[]);
    scene.run_script(&[], "ln -s ../outside door; ln -s /etc/passwd users").exits(0).says("door");
    assert!(scene.remote_files().is_empty());
}

#[test]
fn a_mode_alone_writes_nothing_to_a_provider() {
    let mut scene = Scene::with(&[]);
    scene.mirror.root = "/linear".into();
    scene.put("issues/a.json", "{}");
    scene.run_script(&[], "chmod -R +x issues; ln -s a.json issues/b.json").exits(0).says("b.json");
    assert!(scene.service.writes().is_empty());
}
