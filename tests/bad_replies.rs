//! A service that refuses, fails or talks nonsense.

use std::collections::HashSet;

use relayfile_fixtures::{Config, Fault, Gate, Profile, Route, workspace};
use serde_json::Value;

use crate::scene::{ROOT, Scene, fetches, numbered, wait_until};

/// Each is a way to spoil a reply that carries the content `genuine`.
fn spoilers() -> [(&'static str, Fault); 7] {
    [
        ("cut", Fault::Cut),
        ("dropped", Fault::DropBefore),
        ("empty", Fault::raw(200, "")),
        ("html", Fault::raw(200, "<html>Please sign in</html>")),
        ("short but well framed", Fault::rewrite(|body| body[..body.len() / 2].into())),
        ("wrongly hashed", Fault::rewrite(|body| body.replace("genuine", "altered"))),
        ("a proxy's 502", Fault::raw(502, "Bad Gateway")),
    ]
}

#[test]
fn each_kind_of_failure_has_its_own_message_and_exit_code() {
    let cases = [
        (Some(Fault::refuse(401, "the token has lapsed")), 77, "the token has lapsed"),
        (Some(Fault::refuse(403, "not your workspace")), 77, "not your workspace"),
        (Some(Fault::refuse(429, "over quota")), 75, "over quota"),
        (Some(Fault::refuse(503, "moving house")), 75, "moving house"),
        (Some(Fault::Hang(Gate::default())), 75, ""),
        (None, 75, ""),
    ];
    let count = cases.len();
    let runs = cases.map(|(fault, code, sentence)| {
        let scene = Scene::with(&[("a", "1")]);
        match fault {
            Some(fault) => scene.service.fail_when(|_| true, fault),
            None => scene.service.set_online(false),
        }
        (scene.spawn(&["--once", "--bootstrap-timeout", "1s"]), scene, code, sentence)
    });
    let messages = runs.map(|(run, scene, code, sentence)| {
        let run = run.wait().exits(code).says(sentence);
        assert!(!scene.is_ready() && !run.output().contains(&scene.token));
        let message =
            scene.state()["lastError"]["message"].as_str().expect("a lastError").to_owned();
        assert!(message.contains(sentence) && !message.contains('\n'), "{message}");
        message
    });
    assert_eq!(messages.iter().collect::<HashSet<_>>().len(), count, "{messages:#?}");
}

#[test]
fn a_spoiled_reply_is_asked_for_again() {
    for profile in [Profile::Go, Profile::BulkOnly, Profile::Bare] {
        let runs = spoilers().map(|(_, fault)| {
            let scene = Scene::seeded(profile, numbered(40));
            scene.service.fail_next(2, fetches, fault);
            (scene.spawn(&["--once"]), scene)
        });
        for (run, scene) in runs {
            run.wait().exits(0);
            scene.assert_mirrored();
        }
    }
}

#[test]
fn a_spoiled_reply_is_never_installed() {
    let runs = spoilers().map(|(how, fault)| {
        let scene = Scene::with(&[("a", "genuine")]);
        scene.service.fail_when(fetches, fault);
        (scene.spawn(&["--once", "--bootstrap-timeout", "1s"]), scene, how)
    });
    for (run, scene, how) in runs {
        run.wait().exits(75);
        assert!(!scene.is_ready() && !scene.has("a"), "{how}");
    }
}

#[test]
fn a_listing_that_cannot_be_believed_is_not_an_empty_workspace() {
    let faults = [
        Fault::raw(200, "{}"),
        Fault::raw(200, "null"),
        Fault::raw(404, "no such upstream"),
        Fault::raw(200, r#"{"path":"/repo","entries":[],"nextCursor":null,"totalFiles":1}"#),
        Fault::raw(200, r#"{"path":"/repo","entries":[],"nextCursor":"/repo/again"}"#),
        Fault::raw(200, "[".repeat(100_000)),
    ];
    let runs = faults.map(|fault| {
        let scene = Scene::seeded(Profile::Bare, workspace::tiny(1, 1));
        scene.service.fail(Route::Tree, fault);
        (scene.spawn(&["--once", "--bootstrap-timeout", "1s"]), scene)
    });
    for (case, (run, scene)) in runs.into_iter().enumerate() {
        let run = run.wait();
        assert!(matches!(run.code, Some(1 | 75)) && !scene.is_ready(), "case {case}: {run:?}");
    }
}

#[test]
fn an_export_that_leaves_files_out_is_made_good() {
    let scene = Scene::seeded(Profile::Go, workspace::tiny(50, 1));
    scene.service.fail(Route::Export, Fault::raw(200, "[]"));
    scene.sync();
    scene.assert_mirrored();
}

#[test]
fn an_endless_reply_is_given_up_and_asked_for_again() {
    for (route, start) in
        [(Route::Tree, r#"{"path":""#), (Route::Events, r#"{"events":[{"path":""#)]
    {
        let scene = Scene::with(&[("a", "1")]);
        scene.service.fail_times(route, 1, Fault::endless(start, "x"));
        scene.sync();
        scene.assert_mirrored();
    }
}

#[test]
fn retry_after_is_obeyed() {
    let scene = Scene::with(&[("a", "1")]);
    scene.service.fail(Route::Tree, Fault::throttle(60, "come back in a minute"));
    scene.once(&["--bootstrap-timeout", "1500ms"]).exits(75);
    assert_eq!(scene.service.count(Route::Tree), 1);
}

#[test]
fn a_daemon_reports_a_failure_when_it_happens_and_outlives_it() {
    for status in [401, 403, 429, 500] {
        let scene = Scene::with(&[("a", "1")]);
        scene.service.fail_when(|_| true, Fault::refuse(status, "not just now"));
        let daemon = scene.spawn(&[]);
        daemon.wait_for_log("not just now");
        scene.wait_state("the state names the status", |state| {
            state["lastError"]["statusCode"] == status
        });
        scene.service.clear_faults();
        scene.wait_state("all is well", |state| {
            state["status"] == "ready" && state["lastError"].is_null()
        });
        scene.assert_mirrored();
    }
}

#[test]
fn the_services_words_cannot_forge_a_log_line() {
    let scene = Scene::with(&[]);
    scene.service.fail_when(|_| true, Fault::refuse(403, "no\nmount sync cycle completed\x1b[2J"));
    let output = scene.once(&[]).exits(77).output();
    assert!(!output.contains('\x1b') && !output.contains("\nmount sync"), "{output:?}");
}

#[test]
fn content_without_a_hash_is_checked_against_the_listing() {
    for profile in [Profile::Go, Profile::BulkOnly, Profile::Bare] {
        let scene = Scene::seeded(profile, numbered(40));
        let spoil = |body: &str| body.replace("contentHash", "other").replace("genuine", "altered");
        scene.service.fail_next(3, fetches, Fault::rewrite(spoil));
        scene.sync();
        scene.assert_mirrored();
    }
}

/// Leaves the file `d/10` out of the array that is at `pointer` in a reply.
fn omit_a_file(pointer: &'static str) -> Fault {
    Fault::rewrite(move |body| {
        let mut reply: Value = serde_json::from_str(body).unwrap();
        let entries = reply.pointer_mut(pointer).and_then(Value::as_array_mut).unwrap();
        entries.retain(|entry| entry["path"] != format!("{ROOT}/d/10"));
        reply.to_string()
    })
}

#[test]
fn an_edit_during_a_listing_does_not_excuse_a_missing_entry() {
    let scene = Scene::seeded(Config { page_size: 20, ..Profile::Bare.into() }, numbered(30));
    let later_pages = Gate::default();
    scene.service.fail_times(Route::Tree, 1, omit_a_file("/entries"));
    scene.service.fail(Route::Tree, Fault::Hang(later_pages.clone()));
    let _daemon = scene.spawn(&[]);
    wait_until("the listing is under way", || scene.service.count(Route::Tree) > 1);
    scene.put("d/1", "edited");
    scene.wait_local("d/1", "edited");
    later_pages.open();
    scene.wait_ready();
    scene.assert_mirrored();
}

#[test]
fn a_short_export_does_not_vouch_for_a_short_listing() {
    let scene = Scene::seeded(Profile::Go, numbered(50));
    scene.service.fail(Route::Tree, omit_a_file("/entries"));
    scene.service.fail(Route::Export, omit_a_file(""));
    scene.once(&["--bootstrap-timeout", "4s"]).exits(75);
    assert!(!scene.is_ready());
}

#[test]
fn a_directory_that_could_not_be_listed_is_listed_by_the_next_run() {
    let scene = Scene::on(Profile::BulkOnly);
    scene.put(&format!("{}leaf", "d/".repeat(14)), "deep");
    scene.service.fail_next(
        1,
        |request| request.route == Route::Tree && request.path() != ROOT,
        Fault::raw(404, "<html>No such upstream</html>"),
    );
    scene.once(&[]);
    scene.sync();
    scene.assert_mirrored();
}

#[test]
fn files_refused_while_everything_was_are_fetched_before_ready() {
    let scene = Scene::seeded(Profile::Bare, numbered(20));
    let mut refusing = false;
    scene.service.intercept(move |request| {
        refusing |= request.route == Route::Read;
        refusing.then(|| Fault::refuse(403, "missing required scope: fs:read"))
    });
    let _daemon = scene.spawn(&[]);
    wait_until("each file is refused, and then something else", || {
        let last = scene.service.requests().pop();
        scene.service.count(Route::Read) >= 20 && last.is_some_and(|last| !fetches(&last))
    });
    scene.service.clear_faults();
    scene.wait_ready();
    scene.assert_mirrored();
}

#[test]
fn an_export_that_hangs_or_is_always_throttled_gives_way_to_reads() {
    let runs = [Fault::Hang(Gate::default()), Fault::throttle(1, "busy")].map(|fault| {
        let scene = Scene::seeded(Profile::Hosted, numbered(100));
        scene.service.fail(Route::Export, fault);
        (scene.spawn(&["--once"]), scene)
    });
    for (run, scene) in runs {
        run.wait().exits(0);
        scene.assert_mirrored();
        assert!((1..=3).contains(&scene.service.count(Route::Export)));
    }
}

#[test]
fn a_feed_that_expires_every_cursor_is_left_alone() {
    let scene = Scene::seeded(Profile::Hosted, numbered(10));
    scene.service.fail_when(
        |request| request.route == Route::Events && request.param("cursor").is_some(),
        Fault::refuse(410, "cursor has expired"),
    );
    let _daemon = scene.daemon(&[]);
    scene.put("later", "1");
    scene.wait_mirrored();
    let requests = scene.service.requests().len();
    assert!(requests < 60, "{requests} requests");
}

#[test]
fn a_proxy_that_turns_reads_away_does_not_excuse_the_files() {
    let runs = [302, 407].map(|status| {
        let scene = Scene::seeded(Profile::Bare, numbered(3));
        scene.service.fail(Route::Read, Fault::raw(status, "sign in first"));
        (scene.spawn(&["--once", "--bootstrap-timeout", "2s"]), scene)
    });
    for (run, scene) in runs {
        run.wait().exits(75);
        assert!(!scene.is_ready());
        scene.service.clear_faults();
        scene.sync();
        scene.assert_mirrored();
    }
}
