//! Writes whose reply does not tell what the service now holds.

use relayfile_fixtures::Fault;

use crate::scene::{Scene, writes};

#[test]
fn a_file_that_a_peer_has_consumed_is_not_sent_twice() {
    let scene = Scene::with(&[("other", "1")]);
    scene.sync();
    scene.write("command.json", "{}");
    let peer = scene.mirror.clone();
    scene.service.intercept(move |_| {
        peer.remote("command.json")?;
        peer.delete_remote("command.json");
        None
    });
    scene.service.fail_next(1, writes, Fault::DropAfter);
    scene.sync();
    scene.assert_mirrored();
    assert_eq!((scene.service.writes().len(), scene.files()), (1, vec!["other".into()]));
}

#[test]
fn a_line_that_both_sides_have_appended_to_is_kept_once_even_without_the_feed() {
    let mut scene = Scene::with(&[("log", "start\n")]);
    scene.scope_token_to_root();
    scene.sync();
    scene.append("log", "sent\n");
    let mirror = scene.mirror.clone();
    let append_and_lose_the_reply = Fault::rewrite(move |_| {
        mirror.put("log", "start\nsent\ntheirs\n");
        mirror.append("log", "mine\n");
        String::new()
    });
    scene.service.fail_next(1, writes, append_and_lose_the_reply);
    scene.once(&[]);
    scene.sync();
    let stored = scene.remote("log").unwrap();
    let mut lines: Vec<_> = stored.lines().collect();
    lines.sort_unstable();
    assert_eq!(lines, ["mine", "sent", "start", "theirs"]);
}

#[test]
fn a_draft_that_the_service_only_remembers_is_not_lost() {
    let (scene, name) = (Scene::with(&[("other", "1")]), "factory-create-1.json");
    scene.sync();
    scene.write(name, "draft");
    scene.sync();
    std::fs::remove_file(scene.path(name)).unwrap();
    scene.sync();
    scene.write(name, "draft");
    // The second run is the one that would act on finding no such file on the service.
    scene.once(&[]);
    scene.once(&[]);
    assert!(scene.keeps("draft"));
}

#[test]
fn a_flush_waits_for_the_undoing_of_a_write_in_doubt() {
    let scene = Scene::with(&[("a", "good")]);
    scene.sync();
    scene.write("a", "bad");
    let service = scene.service.handle();
    scene.service.intercept(move |request| match service.text("/repo/a").as_deref() {
        Some("bad") => Some(Fault::DropBefore),
        _ => writes(request).then_some(Fault::DropAfter),
    });
    scene.run(&["flush", "--timeout", "1s"]).exits(75);
    assert_eq!(scene.remote("a").unwrap(), "bad");
    scene.write("a", "good");
    scene.run(&["flush", "--timeout", "1s"]).exits(75);
}

#[test]
fn a_flush_restores_a_file_whose_delete_is_in_doubt() {
    let mut scene = Scene::with(&[("a", "good")]);
    scene.scope_token_to_root();
    scene.sync();
    scene.shell("rm a");
    scene.service.fail_when(writes, Fault::Late(Default::default()));
    scene.run(&["flush", "--timeout", "1s"]).exits(75);
    scene.service.clear_faults();
    assert_eq!(scene.remote("a"), None);
    scene.write("a", "good");
    scene.run(&["flush"]).exits(0);
    assert_eq!(scene.remote("a").unwrap(), "good");
}
