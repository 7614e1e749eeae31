//! Bytes that only the kernel has, against the claim that the service has everything.

use std::{
    collections::BTreeMap,
    process::Command,
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures_channel::oneshot;
use parking_lot::Mutex;
use relayfile_state::{
    RelPath, RemoteRoot,
    changes::Verb,
    coverage::{EvictedFile, Look},
    ownership::Ownership,
};
use relayfile_syncer::{
    Mirror, Mount,
    config::Config,
    remote::{Client, ClientConfig, CredentialSource},
    request::{Goal, Patience, Verdict},
};
use tokio::runtime::Runtime;

use super::{mount_ready, needs_fuse};
use crate::scene::{Process, ROOT, Scene, require_program};

#[test]
fn a_flush_or_a_sync_sends_what_is_only_in_a_shared_map_with_or_without_a_daemon() {
    needs_fuse!();
    if !require_program("python3") {
        return;
    }
    const STORE: &str = "import mmap, os, signal, sys
shared = mmap.mmap(os.open(sys.argv[1], os.O_RDWR), 0)
shared[:] = b'new'
print('stored', file=sys.stderr)
signal.pause()";
    let scene = Scene::with(&[("flushed", "old"), ("synced", "old"), ("alone", "old")]);
    let daemon = mount_ready(&scene, &[]);
    let store = |name| {
        let writer =
            Process::spawn(Command::new("python3").args(["-c", STORE]).arg(scene.path(name)));
        writer.wait_for_log("stored");
        writer
    };
    let _writer = store("flushed");
    scene.run(&["flush"]).exits(0);
    assert_eq!(scene.remote("flushed").unwrap(), "new");
    let _writer = store("synced");
    scene.sync();
    assert_eq!(scene.remote("synced").unwrap(), "new");
    daemon.crash();
    let _writer = store("alone");
    scene.run(&["flush"]).exits(0);
    assert_eq!(scene.remote("alone").unwrap(), "new");
}

/// Takes each request to write back, and never answers it.
#[derive(Default)]
struct Stuck(Mutex<Vec<oneshot::Sender<()>>>);

impl Mount for Stuck {
    fn began_at(&self) -> SystemTime {
        SystemTime::now()
    }

    fn set_standing(&self, _: bool, _: &[String]) {}

    fn set_evicted_files(&self, _: BTreeMap<RelPath, EvictedFile>) {}

    fn set_evicted_file(&self, _: &RelPath, _: Option<&EvictedFile>) {}

    fn has_removed(&self, _: &RelPath) -> bool {
        false
    }

    fn invalidate(&self, _: &RelPath) {}

    fn announce(&self, _: &RelPath, _: Verb) {}

    fn settle(&self, _: oneshot::Sender<()>) {}

    fn evict(&self, _: &RelPath, _: &mut dyn FnMut(Look) -> bool) -> bool {
        false
    }

    fn write_back(&self, done: oneshot::Sender<()>) {
        self.0.lock().push(done);
    }
}

#[test]
fn nothing_that_sends_succeeds_while_the_write_back_is_stuck() {
    let (scene, runtime) = (Scene::with(&[]), Runtime::new().unwrap());
    let _entered = runtime.enter();
    let token = CredentialSource::Token(scene.token.clone());
    let client = Client::new(ClientConfig::new(scene.url.clone(), scene.workspace.clone(), token));
    let root = RemoteRoot::new(ROOT).unwrap();
    let config =
        Config::new(scene.workspace.clone(), root, scene.dir.clone(), scene.state_dir.clone());
    let ownership = Ownership::acquire(&scene.dir).unwrap();
    let mirror = Mirror::start(
        config,
        Default::default(),
        &Default::default(),
        ownership,
        client.unwrap(),
        Some(Arc::<Stuck>::default()),
        runtime.handle().clone(),
    )
    .unwrap();
    for goal in [Goal::Flush { strict: true }, Goal::Reconcile { full: false }] {
        let outcome =
            runtime.block_on(mirror.reach(goal, Patience::at_most(Duration::from_millis(50))));
        assert_eq!(outcome.verdict, Verdict::Unfinished);
        assert!(outcome.message.contains("not written back"), "{}", outcome.message);
    }
    runtime.block_on(mirror.stop());
}
