//! Links that are slow or hang, and fronts that compress.

use std::io::Write;
use std::time::Duration;

use relayfile_fixtures::{Config, Fault, Gate, Profile, Request, Route, workspace};
use relayfile_state::Hash;

use crate::scene::{Scene, fetches, numbered, wait_until, writes};

/// Files of 9 KB that compress well.
fn repetitive(count: usize) -> impl Iterator<Item = (String, Vec<u8>)> {
    (0..count).map(|n| (format!("d{}/{n}.md", n % 9), format!("line {n:03}\n").repeat(1000).into()))
}

fn behind_a_front(profile: Profile) -> Config {
    Config { compresses: true, ..profile.into() }
}

#[test]
fn every_transport_takes_compressed_replies() {
    for profile in Profile::ALL {
        let scene = Scene::seeded(behind_a_front(profile), repetitive(100));
        scene.sync();
        scene.assert_mirrored();
        let bytes = scene.service.bytes_down();
        assert!(bytes < 100_000, "{bytes} bytes on {profile:?}");
    }
}

#[test]
fn one_request_that_hangs_is_tried_again_within_the_same_run() {
    let scene = Scene::seeded(Profile::Go, numbered(3));
    scene.service.fail_times(Route::Events, 1, Fault::Hang(Gate::default()));
    scene.once(&["--timeout", "3s"]).exits(0).says("after 3s of silence");

    scene.write("report.bin", workspace::noise(600_000, 1));
    scene.service.fail_next(1, writes, Fault::Hang(Gate::default()));
    scene.spawn(&["--push-local-once", "--timeout", "3s"]).wait().exits(0);
    scene.assert_mirrored();
}

#[test]
fn a_service_that_is_slow_every_time_gets_the_longer_limit() {
    let scene = Scene::with(&[]);
    let daemon = scene.daemon(&["--timeout", "1s"]);
    scene.service.fail_when(writes, Fault::Hang(Gate::default()));
    scene.write("a", "text");
    daemon.wait_for_log("after 4s of silence");
}

#[test]
fn a_limit_that_was_asked_for_holds_from_the_first_try() {
    let scene = Scene::with(&[]);
    let daemon = scene.daemon(&["--timeout", "1s", "--outbox-timeout", "2s"]);
    scene.service.fail_when(writes, Fault::Hang(Gate::default()));
    scene.write("a", "text");
    wait_until("the upload is given up", || daemon.log().contains("(fs/bulk)"));
    assert!(daemon.log().contains("after 2s of silence"), "{}", daemon.log());
}

/// The socket's buffer takes the whole body at once, and drains for several times the limit.
#[test]
fn an_upload_that_advances_is_never_given_up() {
    let config =
        Config { megabits: Some(1.0), round_trip: Duration::from_millis(10), ..Profile::Go.into() };
    let scene = Scene::on(config);
    scene.sync();
    scene.write("report.bin", workspace::noise(750_000, 1));
    scene.spawn(&["--push-local-once", "--timeout", "2s"]).wait().exits(0);
    scene.assert_mirrored();
    assert_eq!(scene.service.requests().iter().filter(|request| writes(request)).count(), 1);
}

/// Slow enough to be measured as that on a busy machine.
fn slow(profile: Profile) -> Config {
    Config { megabits: Some(8.0), round_trip: Duration::from_millis(10), ..profile.into() }
}

pub fn is_tar(request: &Request) -> bool {
    request.route == Route::Export && request.param("format") == Some("tar")
}

/// The format of each export so far.
fn formats(scene: &Scene) -> Vec<String> {
    let requests = scene.service.requests();
    let exports = requests.iter().filter(|request| request.route == Route::Export);
    exports.map(|request| request.param("format").unwrap().to_owned()).collect()
}

#[test]
fn a_slow_link_gets_the_tar_unless_json_is_compressed_or_has_no_hashes() {
    for (config, format) in [
        (slow(Profile::Go), "tar"),
        (slow(Profile::Hosted), "tar"),
        (Config { compresses: true, ..slow(Profile::Hosted) }, "json"),
        (Config { hashes: false, ..slow(Profile::Go) }, "json"),
    ] {
        let scene = Scene::seeded(config, repetitive(150));
        scene.sync();
        scene.assert_mirrored();
        assert_eq!(formats(&scene), [format]);
    }
}

#[test]
fn a_few_large_files_come_as_a_tar_only_if_they_may_shrink() {
    for (name, format) in [("data.csv", "tar"), ("film.mp4", "json")] {
        let config = Config { round_trip: Duration::from_millis(10), ..Profile::Go.into() };
        let scene = Scene::seeded(config, [(name.into(), workspace::noise(2 << 20, 1))]);
        scene.sync();
        scene.assert_mirrored();
        assert_eq!(formats(&scene), [format]);
    }
}

/// Its first page is listed again, directory by directory.
#[test]
fn a_tree_whose_listing_is_split_comes_as_one_tar_and_one_listing() {
    let files = (0..4100).map(|n| (format!("d{}/{n}", n % 4), format!("{n:600}").into()));
    let scene = Scene::seeded(slow(Profile::Go), files);
    scene.sync();
    scene.assert_mirrored();
    assert_eq!(formats(&scene), ["tar"]);
    assert_eq!(scene.service.count(Route::Tree), 2 + 4 * 2);
}

#[test]
fn files_from_a_tar_have_their_revisions_and_kinds() {
    let config = Config { symlinks: true, page_size: 130, ..slow(Profile::Go) };
    let scene = Scene::seeded(config, repetitive(150));
    scene.service.put_symlink(&scene.remote_path("link"), "d0/0.md");
    scene.once(&["--concurrency", "1"]).exits(0);
    assert_eq!(formats(&scene), ["tar"]);
    assert!(scene.path("link").is_symlink());
    scene.write("d1/1.md", "edited");
    scene.sync();
    assert_eq!(scene.remote("d1/1.md").as_deref(), Some("edited"));
    assert_eq!(scene.service.count(Route::Read), 0);
}

#[test]
fn a_tree_that_is_too_large_for_json_comes_as_one_tar() {
    let config = Config { max_export_bytes: 100_000, ..behind_a_front(Profile::Hosted) };
    let scene = Scene::seeded(config, repetitive(150));
    scene.sync();
    scene.assert_mirrored();
    assert_eq!(formats(&scene), ["json", "tar"]);
    assert_eq!(scene.service.count(Route::BulkRead), 0);
}

/// An archive of these files, with their names unchecked.
fn archive(members: impl Iterator<Item = (String, Vec<u8>)>) -> Fault {
    let mut tar = tar::Builder::new(Vec::new());
    for (name, bytes) in members {
        let mut header = tar::Header::new_gnu();
        (&mut header.as_old_mut().name[..]).write_all(name.as_bytes()).unwrap();
        header.set_size(bytes.len() as u64);
        header.set_cksum();
        tar.append(&header, &bytes[..]).unwrap();
    }
    Fault::raw(200, tar.into_inner().unwrap())
}

#[test]
fn a_tar_is_believed_only_where_the_listing_agrees() {
    let genuine = || repetitive(150).map(|(name, bytes)| (format!("repo/{name}"), bytes));
    let forged = ["repo/d0/0.md", "repo/unlisted", "repo/../../escaped", "../escaped"];
    let forged = forged.map(|name| (name.to_owned(), b"forged".to_vec()));
    let faults = [
        archive(forged.into_iter().chain(genuine().skip(3))),
        archive(genuine().take(20)),
        Fault::Cut,
        Fault::raw(200, "<html>"),
        Fault::refuse(404, "route not found"),
    ];
    let runs = faults.map(|fault| {
        let scene = Scene::seeded(slow(Profile::Go), repetitive(150));
        scene.service.fail_when(is_tar, fault);
        (scene.spawn(&["--once"]), scene)
    });
    for (run, scene) in runs {
        run.wait().exits(0);
        scene.assert_mirrored();
        assert_eq!(formats(&scene)[0], "tar");
        assert!(!scene.outside("escaped").exists());
    }
}

#[test]
fn a_budget_holds_with_the_tar_and_the_next_run_fetches_only_the_rest() {
    let scene = Scene::seeded(slow(Profile::Go), repetitive(180));
    scene.once(&["--max-cycles", "1", "--bootstrap-max-files-per-cycle", "40"]).exits(75);
    assert_eq!(scene.files().len(), 40);
    scene.sync();
    scene.assert_mirrored();
    assert!(formats(&scene).iter().all(|format| format == "tar"));
    assert!(scene.service.sent_paths().len() <= 180 + 40);
}

#[test]
fn a_peers_edit_of_every_other_file_comes_as_an_export() {
    let scene = Scene::seeded(Profile::Go, repetitive(150));
    scene.sync();
    repetitive(150).step_by(2).for_each(|(name, _)| scene.put(&name, "edited"));
    scene.service.clear_journal();
    scene.sync();
    scene.assert_mirrored();
    assert_eq!([Route::Export, Route::Read].map(|route| scene.service.count(route)), [1, 0]);
}

#[test]
fn a_peers_revert_or_rename_downloads_nothing() {
    let large = "first ".repeat(20_000);
    let scene = Scene::with(&[("a", &large)]);
    let _daemon = scene.daemon(&["--websocket=false"]);
    let catch_up = || scene.run(&["ready", "--current"]).exits(0);
    scene.put("a", "second");
    catch_up();
    wait_until("the first version is kept", || {
        scene.run(&["restore", "--list", "a"]).output().contains(&Hash::of(&large).to_string()[..8])
    });

    scene.service.fail_when(fetches, Fault::Hang(Gate::default()));
    scene.put("a", &large);
    catch_up();
    scene.put("b", &large);
    scene.delete_remote("a");
    catch_up();
    assert_eq!((scene.files(), scene.read("b")), (vec!["b".into()], Some(large)));
}

#[test]
fn kept_bytes_are_not_put_where_the_token_may_not_read() {
    let scene = Scene::seeded(Profile::Go, repetitive(20));
    scene.service.restrict(&scene.remote_path("closed"), &["agent:another"]);
    scene.sync();
    repetitive(20).for_each(|(name, bytes)| scene.put(&format!("closed/{name}"), bytes));
    scene.sync();
    assert!(!scene.files().iter().any(|name| name.starts_with("closed/d")));
}
