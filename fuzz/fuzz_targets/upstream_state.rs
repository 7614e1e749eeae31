//! Upstream's private state yields only files below the root, and no base without a revision.

#![no_main]

use libfuzzer_sys::fuzz_target;
use relayfile_state::RemoteRoot;
use relayfile_syncer::{config::Config, upstream::read_private};

fuzz_target!(|json: &[u8]| {
    let config = Config::new(
        "ws".into(),
        RemoteRoot::new("/docs").unwrap(),
        "/mirror".into(),
        "/state".into(),
    );
    for file in read_private(json, &config).ok().flatten().unwrap_or_default() {
        assert!(config.root.strip(&file.remote_path).is_some());
        assert!(file.dirty || !file.revision.is_empty());
    }
});
