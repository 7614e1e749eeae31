//! The real binary against the fixture service. One module for each area of promises; `scene` sets the stage.

mod agents;
mod bad_paths;
mod bad_replies;
mod callers;
mod conflicts;
mod crashes;
mod credentials;
mod down;
mod features;
mod fuse;
mod guards;
mod lazy;
mod lost_replies;
mod providers;
mod ready;
mod recovery;
mod renames;
mod repositories;
mod resets;
mod rollbacks;
mod sandboxes;
mod scene;
mod shared_maps;
mod teardown;
mod up;
mod wire;
