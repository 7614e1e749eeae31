//! Comparing a directory with the service.

use relayfile_fixtures::{Config, Fault, Profile, Route};
use relayfile_state::report::PathNote;
use relayfile_syncer::request::Verdict;

use super::*;

fn names(notes: &[PathNote]) -> Vec<&str> {
    notes.iter().map(|note| note.path.as_str()).collect()
}

#[tokio::test]
async fn a_listing_that_loses_its_cursor_starts_again() {
    let scene = Scene::new(Config { page_size: 2, ..Profile::Go.into() }, &["a", "b", "c"]);
    let lose_cursor = |times| {
        let gone = Fault::refuse(400, "invalid cursor");
        scene.service.fail_next(times, |request| request.param("cursor").is_some(), gone);
    };
    lose_cursor(1);
    assert_eq!(scene.verify().await.verdict, Verdict::Done);
    lose_cursor(usize::MAX);
    assert_eq!(scene.verify().await.verdict, Verdict::Unfinished);
}

#[tokio::test]
async fn a_listing_that_falls_short_of_its_count_starts_again() {
    let scene = Scene::new(Profile::Go, &["a"]);
    let short = || Fault::raw(200, r#"{"entries":[],"totalFiles":1}"#);
    scene.service.fail_times(Route::Tree, 1, short());
    assert_eq!(scene.verify().await.verdict, Verdict::Done);
    scene.service.fail(Route::Tree, short());
    assert_eq!(scene.verify().await.verdict, Verdict::Unfinished);
}

#[tokio::test]
async fn a_file_that_the_service_withholds_is_named_and_hides_no_other() {
    let scene = Scene::new(Config { hashes: false, ..Profile::Hosted.into() }, &["a", "b", "c"]);
    scene.service.fail_when(|request| request.path() == "/docs/a", Fault::refuse(403, "not yours"));
    fs::write(scene.dir.path().join("b"), "edited").unwrap();
    let outcome = scene.verify().await;
    assert_eq!((outcome.verdict, names(&outcome.paths)), (Verdict::Denied, vec!["a", "b"]));
}

#[tokio::test]
async fn what_has_no_place_on_disk_is_a_warning_and_is_not_counted_as_matching() {
    let scene = Scene::new(Profile::Go, &["a"]);
    scene.service.put("/docs/a/below-a-file", "x");
    let outcome = scene.verify().await;
    assert_eq!(names(&outcome.warnings), ["a/below-a-file"]);
    assert_eq!(
        (outcome.verdict, outcome.message.as_str()),
        (Verdict::Done, "the mirror matches the service: 1 file")
    );
}
