//! Workspaces that providers fill: their commands, their refusals, and the files of the `relayfile` command.

mod deliveries;
mod lazy;
mod local_files;
mod records;
mod refusals;
mod unsent;

use relayfile_fixtures::Config;

use crate::scene::Scene;

/// A mirror of the whole workspace, which has these files.
pub fn workspace(config: impl Into<Config>, files: &[(&str, &str)]) -> Scene {
    let mut scene = Scene::on(config);
    scene.mirror.root = "/".into();
    files.iter().for_each(|(name, text)| scene.put(name, text));
    scene
}
