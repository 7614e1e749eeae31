//! Checkpoint seals.

use relayfile_fixtures::{Fault, Profile, Route};
use relayfile_syncer::{request::Verdict, seal::SealError};

use super::*;

#[tokio::test]
async fn the_digest_covers_the_root_and_each_files_path_revision_and_hash() {
    let seal = Scene::new(Profile::Hosted, &["é"]).seal(1).await.unwrap();
    let fields = ["5:/docs", "8:/docs/é", "5:rev_1", &format!("64:{}", Hash::of("é")), ""];
    assert_eq!(seal["digest"], format!("sha256:{}", Hash::of(fields.join("\0"))));
}

#[tokio::test]
async fn a_deep_paged_tree_is_sealed_despite_a_lost_answer_and_generations_must_rise() {
    let config =
        relayfile_fixtures::Config { page_size: 3, hashes: false, ..Profile::Hosted.into() };
    let scene = Scene::new(config, &["a.md", "a/b", &format!("{}deep", "d/".repeat(22))]);
    scene.service.fail_times(Route::Seal, 1, Fault::DropAfter);
    assert_eq!(scene.seal(2).await.unwrap()["generation"], 2);
    assert_eq!(scene.seal(1).await.unwrap_err().verdict(), Verdict::Failed);
}

#[tokio::test]
async fn a_directory_that_differs_is_never_sealed() {
    for hashes in [true, false] {
        let scene =
            Scene::new(relayfile_fixtures::Config { hashes, ..Profile::Hosted.into() }, &["a"]);
        fs::write(scene.dir.path().join("a"), "edited").unwrap();
        let error = scene.seal(1).await.unwrap_err();
        assert!(
            error.to_string().contains(if hashes { "/docs/a" } else { "checkpoint_diverged" }),
            "{error}"
        );
        fs::remove_file(scene.dir.path().join("a")).unwrap();
        assert!(matches!(scene.seal(1).await, Err(SealError::Unreadable(..))));
    }
}

#[tokio::test]
async fn a_missing_route_or_an_incomplete_answer_is_no_seal() {
    assert_eq!(Scene::new(Profile::Go, &[]).seal(1).await.unwrap_err().verdict(), Verdict::Failed);
    let scene = Scene::new(Profile::Hosted, &[]);
    scene.service.fail(Route::Seal, Fault::rewrite(|text| text.replace("sealToken", "other")));
    assert!(scene.seal(1).await.unwrap_err().to_string().contains("incomplete"));
}
