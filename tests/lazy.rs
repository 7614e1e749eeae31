//! Workspaces larger than the disk: `--lazy`, `--exclude` and `--cache-max-size`.

mod cache;
mod demand;
mod exclusion;
mod kills;
mod walks;

use relayfile_fixtures::{Config, Route};

use crate::scene::{Scene, fetches};

const ALL_LAZY: [&str; 2] = ["--lazy", "**"];

/// `count` files of about `size` bytes, each unlike the others. A NUL makes them binary.
fn files(count: usize, size: usize, name: fn(usize) -> String) -> Vec<(String, Vec<u8>)> {
    (0..count).map(|n| (name(n), format!("{n:06}\0").repeat(size / 7).into())).collect()
}

/// Three levels: 10 directories of 10, with 5 text files in each. No size is a multiple of four.
fn tree(config: impl Into<Config>) -> Scene {
    let file =
        |n| (format!("d{}/e{}/{n:03}.md", n % 10, n / 10 % 10), format!("file {n:03}\n").into());
    Scene::seeded(config, (0..500).map(file))
}

fn fetch_count(scene: &Scene) -> usize {
    scene.service.requests().iter().filter(|it| fetches(it)).count()
}

/// The directories that have been listed, from the mirror's top.
fn listed(scene: &Scene) -> Vec<String> {
    let requests = scene.service.requests().into_iter().filter(|it| it.route == Route::Tree);
    let dir = |path: &str| path[scene.root.len()..].trim_start_matches('/').to_owned();
    requests.map(|it| dir(it.param("path").unwrap())).collect()
}
