//! Only this sandbox decides what leaves it, and nothing foreign arrives in it.

mod arrivals;
mod changing_rules;
mod git;
mod leaving;
mod safeguards;
mod token;

use crate::scene::Scene;

const SECRET: &str = "a made-up secret";
const GIT: &str = "git -c user.name=a -c user.email=a@example.com";

/// The names under which the service has `text`.
fn holders(scene: &Scene, text: &str) -> Vec<String> {
    let holds = |name: &String| scene.remote(name).is_some_and(|it| it.contains(text));
    scene.remote_files().into_iter().filter(holds).collect()
}

#[track_caller]
fn assert_private(scene: &Scene) {
    assert_eq!(holders(scene, SECRET), [""; 0], "the service has the secret");
}

fn private_key() -> String {
    format!("-----BEGIN OPENSSH {} KEY-----\n{SECRET}\n", "PRIVATE")
}
