//! `--review`, `diff` and `publish`.

use std::{fs, time::Duration};

use relayfile_fixtures::{Config, Fault, Gate, Profile, Request, Route};

use super::{begin, daemon, faces, objects};
use crate::scene::{Process, Scene, fetches, numbered, require_program, wait_until};

const LINES: &str = "1\n2\n3\n4\n5\n6\n7\n8\n";

/// Under review, with an edit, a delete, a new file and a rename.
fn edited(profile: Profile) -> Scene {
    let files = [("a", LINES), ("gone", "g\n"), ("old", "moved\n")];
    let scene = Scene::seeded(profile, files.map(|(name, text)| (name.into(), text.into())));
    scene.once(&["--review"]).exits(0);
    scene.shell("sed -i s/1/mine/ a; rm gone; echo new > new; mv old renamed");
    scene
}

fn commits(request: &Request) -> bool {
    request.route == Route::CommitFork
}

fn await_commit(scene: &Scene) {
    wait_until("the commit is asked for", || scene.service.requests().iter().any(commits));
}

#[track_caller]
fn assert_published_once(scene: &Scene) {
    scene.run(&["flush"]).exits(0);
    scene.assert_mirrored();
    assert_eq!(scene.remote_files(), ["a", "new", "renamed"]);
    assert_eq!((scene.service.writes().len(), scene.conflict_copies().len()), (5, 0));
    let log = objects(&scene.run(&["log", "--json"]).exits(0).stdout);
    assert_eq!(log.iter().filter(|record| record["from"] == "local").count(), 5);
}

#[test]
fn a_large_publication_learns_its_revisions_without_reading_each_file() {
    let scene = Scene::on(Profile::Bare);
    scene.once(&["--review"]).exits(0);
    scene.shell("for n in $(seq 200); do echo $n > $n; done").exits(0);
    scene.run(&["publish"]).exits(0).says("published 200 changes");
    let reads = scene.service.requests().iter().filter(|it| fetches(it)).count();
    assert!(reads < 100, "{reads} reads");
    let _mount = daemon(&scene, &[], &[]);
    for _ in 0..2 {
        scene.shell("echo again >> 1").exits(0);
        scene.run(&["publish"]).exits(0).says("published 1 change");
    }
    scene.assert_mirrored();
}

#[test]
fn a_publication_exports_nothing_even_if_its_listing_is_slow() {
    let scene = Scene::with(&[("large", &"x".repeat(1 << 20))]);
    scene.once(&["--review"]).exits(0);
    scene.shell("for n in $(seq 40); do echo $n > $n; done").exits(0);
    let gate = Gate::default();
    scene.service.clear_journal();
    scene.service.fail(Route::Tree, Fault::Hang(gate.clone()));
    let publishing = begin(&scene, &["publish"]);
    wait_until("the files are read instead", || scene.service.count(Route::Read) >= 10);
    gate.open();
    publishing.wait().exits(0);
    assert_eq!(scene.service.count(Route::Export), 0);
}

#[test]
fn nothing_is_sent_until_it_is_published_while_a_peers_edits_merge() {
    for face in faces() {
        let scene = edited(Profile::Go);
        let _mount = daemon(&scene, face, &["--review"]);
        scene.shell("echo bad > bad");
        scene.run(&["restore", "bad"]).exits(0);
        scene.put("a", LINES.replace('8', "theirs"));
        wait_until("it is merged", || scene.shell("cat a").stdout.ends_with("theirs\n"));
        scene.run(&["flush"]).exits(1).says("publish");
        scene.run(&["diff", "--stat"]).exits(0).says("updated a (+1 -1)").says("5 files changed");
        assert_eq!(
            (scene.service.writes().len(), &scene.state()["pendingWriteback"]),
            (0, &5.into())
        );
        scene.run(&["publish", "new"]).exits(0).says("published 1 change\n");
        assert_eq!(scene.service.writes().len(), 1);
        scene.run(&["publish"]).exits(0).says("published 4 changes\n");
        assert_published_once(&scene);
    }
}

#[test]
fn files_that_were_restored_leave_nothing_to_publish() {
    // The last gives `b` the inode of `c`, as a disk may when both are written anew.
    for mistake in ["rm a b; rm -r twins", "mv twins moved", "mv c t; cat b > t; mv t b"] {
        let twins = (0..20).map(|n| (format!("twins/{n}"), "alike\n".into()));
        let others = ["a", "b", "c"].map(|name| (name.to_owned(), name.into()));
        let scene = Scene::seeded(Profile::Go, twins.chain(others));
        let _mount = daemon(&scene, &[], &["--review", "--max-delete", "100%"]);
        scene.shell(mistake);
        scene.run(&["flush"]).exits(1);
        scene.run(&["restore", "."]).exits(0);
        scene.run(&["publish"]).exits(0).says("nothing to publish");
    }
}

#[test]
fn git_applies_the_diff_whatever_the_names_and_the_bytes() {
    if !require_program("git") {
        return;
    }
    let names = ["plain", "sp ace", "line\nbreak", "q\"uo\\te\t", "é日", "-dash"];
    let contents: [&[u8]; 7] =
        [b"", b"one\n", b"no end", b"crlf\r\n\r\n-- a\n", b"\0\xff\x01", b"caf\xe9\n", &[7; 999]];
    let mut rng = fastrand::Rng::with_seed(14);
    let paths: Vec<_> = (0..12).flat_map(|dir| names.map(|name| format!("{dir}/{name}"))).collect();
    let mut pick = || rng.choice(contents).filter(|_| rng.u8(..4) > 0);
    let seed: Vec<_> = paths.iter().filter_map(|it| Some((it.clone(), pick()?.to_vec()))).collect();
    let scene = Scene::seeded(Config { symlinks: true, ..Profile::Go.into() }, seed);
    scene.put("script", "#!/bin/sh\n");
    scene.put("linked", "a file\n");
    scene.once(&["--review"]).exits(0);
    scene.shell("cp -r . ../before; chmod +x script; ln -sf script linked");
    for path in &paths {
        match pick() {
            Some(bytes) => scene.write(path, bytes),
            None => drop(fs::remove_file(scene.path(path))),
        }
    }
    fs::write(scene.outside("patch"), scene.run(&["diff"]).exits(0).stdout).unwrap();
    scene.shell("(cd ../before; git apply ../patch; test -x script); diff -r --no-dereference -x .relay . ../before");
    scene.shell("cd ../before; git apply -R ../patch; git apply ../patch");
}

#[test]
fn without_forks_it_goes_file_by_file_and_says_so() {
    let scene = edited(Profile::Hosted);
    scene.run(&["publish"]).exits(0).says("file by file");
    assert_published_once(&scene);
}

#[test]
fn a_peer_that_gets_in_first_is_merged_or_stops_all_of_it() {
    for (line, code) in [('8', 0), ('1', 1)] {
        let (scene, gate) = (edited(Profile::Go), Gate::default());
        scene.service.fail_when(commits, Fault::Hang(gate.clone()));
        let publishing = begin(&scene, &["publish"]);
        await_commit(&scene);
        scene.put("a", LINES.replace(line, "theirs"));
        gate.open();
        publishing.wait().exits(code);
        assert!(scene.keeps("mine") && scene.remote("a").unwrap().contains("theirs"));
        match code {
            0 => assert_published_once(&scene),
            _ => assert_eq!(scene.service.writes().len(), 0),
        }
    }
}

#[test]
fn what_a_large_publication_reads_again_is_whole_and_a_base_for_merges() {
    let scene = Scene::with(&[]);
    scene.once(&["--review"]).exits(0);
    let text = |first: &str, last: &str| format!("{first}\n{}\n{last}\n", "x".repeat(900_000));
    (10..22).for_each(|n| scene.write(&n.to_string(), text("first", &n.to_string())));
    scene.run(&["publish"]).exits(0);
    scene.assert_mirrored();
    scene.put("21", text("theirs", "21"));
    scene.write("21", text("first", "mine"));
    scene.run(&["publish"]).exits(0);
    assert!(scene.remote("21") == Some(text("theirs", "mine")));
}

#[test]
fn one_file_that_is_refused_keeps_all_of_it_back() {
    let scene = edited(Profile::Go);
    scene.write("large", vec![b'x'; 2 << 20]);
    scene.run(&["publish"]).exits(1).says("nothing is published").says("large");
    assert_eq!(scene.service.writes().len(), 0);
    scene.shell("rm large");
    scene.run(&["publish"]).exits(0);
    assert_published_once(&scene);
}

#[test]
fn a_commit_whose_request_or_reply_is_lost_is_published_once() {
    for fault in [Fault::DropBefore, Fault::DropAfter] {
        let (scene, mut fault) = (edited(Profile::Go), Some(fault));
        scene.service.intercept(move |request| fault.take_if(|_| commits(request)));
        scene.run(&["publish"]).exits(0).says("published 5 changes");
        assert_published_once(&scene);
    }
}

#[test]
fn a_kill_midway_leaves_all_or_nothing_and_a_later_edit_is_no_conflict() {
    for (hold, landed) in [(Fault::Hang as fn(_) -> _, 0), (Fault::Late, 5)] {
        let (scene, mut fault) = (edited(Profile::Go), Some(hold(Gate::default())));
        scene.service.intercept(move |request| fault.take_if(|_| commits(request)));
        let publishing = begin(&scene, &["publish"]);
        await_commit(&scene);
        wait_until("the service has acted", || scene.service.writes().len() == landed);
        publishing.crash();
        scene.write("new", "edited since\n");
        scene.once(&["--review"]).exits(0);
        assert_eq!(scene.service.writes().len(), landed);
        scene.run(&["publish"]).exits(0);
        assert_eq!(scene.service.in_forks(), "", "the first commit could still land");
        scene.run(&["flush"]).exits(0);
        assert_eq!(scene.remote("new").unwrap(), "edited since\n");
        scene.assert_mirrored();
    }
}

#[test]
fn a_run_under_review_fails_while_its_work_is_unpublished_and_refuses_a_daemon_that_sends() {
    let scene = Scene::with(&[]);
    let run = || {
        let mut command = scene.mount_command(&["run", "--review"]);
        Process::run(command.args(["touch", "work"]))
    };
    assert_eq!(run().exits(1).says("publish").log.matches("not in sync").count(), 1);
    scene.run(&["restore", "work"]).exits(0);
    let _mount = daemon(&scene, &[], &["--review=false"]);
    run().exits(1).says("without --review");
    scene.run(&["publish"]).exits(1).says("not under --review");
    assert_eq!((scene.has("work"), scene.service.writes().len()), (false, 0));
}

#[test]
fn a_wait_that_began_before_the_review_keeps_to_it() {
    let scene = Scene::with(&[("a", "1")]);
    scene.sync();
    let (_waiting, gate) = (begin(&scene, &["wait", "never"]), Gate::default());
    let feeds = || scene.service.requests().iter().filter(|it| it.route == Route::Events).count();
    let await_a_look = || {
        let before = feeds();
        wait_until("the wait asks the service", || feeds() > before);
    };
    await_a_look();
    let mount = daemon(&scene, &[], &["--review"]);
    scene.write("a", "unreviewed");
    mount.stop();
    // It has the directory for as long as its look lasts, and so does the work of a flush.
    scene.service.fail_when(|request| request.route == Route::Events, Fault::Hang(gate.clone()));
    await_a_look();
    let flushing = begin(&scene, &["flush", "--timeout", "2s"]);
    flushing.wait();
    gate.open();
    scene.run(&["flush"]).exits(1);
    assert_eq!(scene.service.writes().len(), 0);
}

#[test]
fn a_pull_only_mirror_shows_its_edits() {
    let scene = Scene::with(&[("a", "1\n")]);
    scene.once(&["--sync-mode", "pull-only"]).exits(0);
    scene.shell("chmod u+w a; echo 2 >> a; echo new > new; echo ignored > x.swp");
    scene.run(&["diff", "--stat"]).exits(0).says("updated a (+1 -0)").says("2 files changed");
    assert!(scene.service.writes().is_empty());
}

#[test]
fn a_publication_outlasts_a_rate_limit_in_one_fork_and_keeps_to_the_hosted_gate() {
    let limited = Config { max_a_second: 25, ..Profile::Go.into() };
    let round_trip = Duration::from_millis(5);
    let gated = Config { max_writes_in_flight: 4, round_trip, ..Profile::Hosted.into() };
    for config in [limited, gated] {
        let files = numbered(40).map(|(name, bytes)| (format!("old/{name}"), bytes));
        let scene = Scene::seeded(config, files);
        scene.once(&["--review"]).exits(0);
        scene.shell("mv old new");
        scene.run(&["publish"]).exits(0).says("published 80 changes");
        scene.assert_mirrored();
        assert_eq!(
            (scene.service.count(Route::DiscardFork), scene.service.writes().len()),
            (0, 80)
        );
    }
}

#[test]
fn a_publication_goes_on_after_a_passing_fault_of_any_of_its_calls_and_applies_each_write_once() {
    for profile in [Profile::Go, Profile::Hosted] {
        for fault in [Fault::refuse(503, "not now"), Fault::DropAfter, Fault::RefuseAfter(429)] {
            let (scene, mut seen) = (edited(profile), Vec::new());
            scene.service.intercept(move |request| {
                let call = (request.route, request.param("path").map(String::from));
                let is_first = !seen.contains(&call);
                seen.push(call);
                (is_first && (request.route.writes() || commits(request))).then(|| fault.clone())
            });
            scene.run(&["publish"]).exits(0).says("published 5 changes");
            assert_eq!(scene.service.count(Route::OpenFork), 1);
            assert_published_once(&scene);
        }
    }
}

#[test]
fn a_publication_that_cannot_get_through_ends_at_its_timeout_with_nothing_sent() {
    let scene = edited(Profile::Go);
    scene.service.fail(Route::Delete, Fault::refuse(503, "not now"));
    scene.run(&["publish", "--timeout", "2s"]).exits(75);
    assert_eq!(scene.service.writes().len(), 0);
    scene.service.clear_faults();
    scene.run(&["publish"]).exits(0);
    assert_published_once(&scene);
}
