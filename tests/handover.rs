//! After exit 0, the next sandbox has this one's work, whole.

mod conflicts;
mod databases;
mod half_made;
mod leftovers;
mod modes;
mod present;
mod random_work;

use crate::scene::{Mirror, Scene};

/// A fresh sandbox, which has just become ready.
#[track_caller]
fn next(scene: &Scene) -> Mirror {
    let mirror = scene.peer(&format!("next-{}", fastrand::u32(..)));
    mirror.sync();
    mirror
}
