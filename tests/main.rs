//! The real binary against the fixture service. One module for each area of promises; `scene` sets the stage.

pub mod scene;
