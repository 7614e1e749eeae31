//! Bytes that only the kernel has, against the claim that the service has everything.

use std::{process::Command, time::Duration};

use futures_channel::oneshot;
use parking_lot::Mutex;
use relayfile_state::{RelPath, RemoteRoot, changes::Verb, coverage::Look, ownership::Ownership};
use relayfile_syncer::{
    Cache, Mirror,
    config::Config,
    remote::{Client, ClientConfig, CredentialSource},
    request::{Goal, Patience, Verdict},
};
use tokio::runtime::Runtime;

use super::{mount_ready, needs_fuse};
use crate::scene::{Process, ROOT, Scene, require_program};

#[test]
fn a_flush_or_a_sync_sends_what_is_only_in_a_shared_map() {
    needs_fuse!();
    if !require_program("python3") {
        return;
    }
    const STORE: &str = "import mmap, os, signal, sys
shared = mmap.mmap(os.open(sys.argv[1], os.O_RDWR), 0)
shared[:] = b'new'
print('stored', file=sys.stderr)
signal.pause()";
    let scene = Scene::with(&[("flushed", "old"), ("synced", "old")]);
    let _daemon = mount_ready(&scene, &[]);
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
}

/// Takes each request to write back, and never answers it.
#[derive(Default)]
struct Stuck(Mutex<Vec<oneshot::Sender<()>>>);

impl Cache for Stuck {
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
        runtime.handle().clone(),
    )
    .unwrap();
    mirror.set_cache(Box::<Stuck>::default());
    for goal in [Goal::Flush { strict: true }, Goal::Reconcile { full: false }] {
        let outcome =
            runtime.block_on(mirror.reach(goal, Patience::at_most(Duration::from_millis(50))));
        assert_eq!(outcome.verdict, Verdict::Unfinished);
        assert!(outcome.message.contains("not written back"), "{}", outcome.message);
    }
    runtime.block_on(mirror.stop());
}
