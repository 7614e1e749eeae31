//! The face's process: it serves the mount for whichever engine attaches, and ends when the mount does.

mod log;
mod mounted;

use std::{
    convert::Infallible,
    io,
    os::{fd::AsFd, unix::net},
    path::PathBuf,
    sync::{Arc, OnceLock, mpsc},
    time::{Duration, SystemTime},
};

use nix::{
    sys::prctl,
    unistd::{dup2_stdin, dup2_stdout, setsid},
};
use parking_lot::Mutex;
use relayfile_state::RelPath;
use relayfile_syncer::local::Root;
use tokio::{
    net::{UnixListener, UnixStream},
    runtime::Builder,
    signal::unix::{SignalKind, signal},
    sync::{SetOnce, oneshot},
    task::spawn_blocking,
    time::{sleep, timeout},
};

use self::mounted::Mounted;
use super::{
    backing, door,
    engine::Engine,
    host,
    protocol::{Hello, Options, ToEngine, ToFace, VERSION},
    wire::{Peer, Work, work},
};

/// An agent that got the same signal has this long for its last writes through the mount.
pub const BUSY_LIMIT: Duration = Duration::from_secs(5);
/// With no engine for this long, the mount goes as soon as nobody uses it.
const ABANDONED_AFTER: Duration = Duration::from_secs(600);
const IDLE_POLL: Duration = Duration::from_secs(10);
/// Calls wait for an eviction, so an engine that is suspended amid one is not waited for.
const HOLD_LIMIT: Duration = Duration::from_secs(1);
const FAREWELL_LIMIT: Duration = Duration::from_secs(1);
/// Accepting fails when descriptors run out, and at once again until some are freed.
const AFTER_FAILED_ACCEPT: Duration = Duration::from_millis(100);

struct Face {
    engine: Arc<Engine>,
    began_at: SystemTime,
    mounted: OnceLock<Mounted>,
    /// Dropping it ends the hold on a file that is being evicted.
    hold: Mutex<Option<mpsc::Sender<()>>>,
    /// The wish to leave, with how long a busy mount is served first.
    leaving: SetOnce<Duration>,
}

/// The whole of the process that [`door::Door::start`] starts. Call it before any other thread runs.
pub fn serve() -> io::Result<()> {
    // Neither a terminal's keys nor the end of the launcher's group may take the mount away.
    setsid()?;
    prctl::set_name(c"relayfile-face")?;
    host::drop_descriptors();
    let first = net::UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let engine = Arc::new(Engine::new(Root::new(io::stdout().as_fd())?));
    dup2_stdin(io::stderr()).and(dup2_stdout(io::stderr()))?;
    let log = log::forward_to(Arc::clone(&engine));
    let (mounted, hold, leaving) = Default::default();
    let face = Arc::new(Face { engine, began_at: SystemTime::now(), mounted, hold, leaving });
    let runtime = Builder::new_current_thread().enable_all().build()?;
    runtime.spawn(log);
    let ended = runtime.block_on(face.run(first));
    runtime.shutdown_background();
    ended
}

impl Face {
    async fn run(self: Arc<Self>, first: net::UnixStream) -> io::Result<()> {
        let (mut stops, mut interrupts) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        // Signals for the daemon that were sent by the program's name.
        drop([SignalKind::hangup(), SignalKind::user_defined1()].map(signal));
        first.set_nonblocking(true)?;
        let (face, first) = (Arc::clone(&self), UnixStream::from_std(first)?);
        tokio::spawn(async move {
            face.converse(first).await;
            if face.mounted.get().is_none() {
                face.leave(Duration::ZERO);
            }
        });
        tokio::select! {
            _ = self.leaving.wait() => {}
            _ = stops.recv() => self.leave(BUSY_LIMIT),
            _ = interrupts.recv() => self.leave(BUSY_LIMIT),
            never = self.unmount_when_abandoned() => match never {},
        }
        let (face, grace) = (Arc::clone(&self), *self.leaving.wait().await);
        let leave = move || face.mounted.get().is_none_or(|mounted| mounted.leave(grace));
        let is_written_back = spawn_blocking(leave).await?;
        let engine = self.engine.subscribe().borrow().clone();
        if let Some(engine) = engine {
            let farewell = engine.ask::<()>(ToEngine::Left(is_written_back));
            timeout(FAREWELL_LIMIT, farewell).await.ok();
        }
        Ok(())
    }

    /// The first wish counts.
    fn leave(&self, grace: Duration) {
        self.leaving.set(grace).ok();
    }

    async fn unmount_when_abandoned(self: &Arc<Self>) -> Infallible {
        let unmount = async || {
            let face = Arc::clone(self);
            spawn_blocking(move || face.mounted.get().map(Mounted::unmount_if_idle)).await.ok();
        };
        while_abandoned(&self.engine, unmount).await
    }

    async fn admit(self: Arc<Self>, listener: UnixListener) {
        // A new daemon must not attach to a mount that is about to go.
        while let Some(accepted) = tokio::select! {
            accepted = listener.accept() => Some(accepted),
            _ = self.leaving.wait() => None,
        } {
            let face = Arc::clone(&self);
            match accepted {
                Ok((stream, _)) => drop(tokio::spawn(async move { face.converse(stream).await })),
                Err(_) => sleep(AFTER_FAILED_ACCEPT).await,
            }
        }
    }

    async fn converse(self: &Arc<Self>, stream: UnixStream) {
        let allow_other = self.engine.options.read().allow_other;
        let hello = Hello { version: VERSION, allow_other, began_at: self.began_at };
        if let Err(error) = door::greet(&stream, hello, &self.engine.root) {
            return tracing::debug!("a process could not attach to the mount: {error}");
        }
        let (peer, conversation) = Peer::new();
        let take = |message| match message {
            ToFace::Attach(terms) => {
                self.engine.attach(Arc::clone(&peer), terms);
                self.review_everything();
                None
            }
            // These are the last words of an engine that has a successor.
            _ if !self.engine.is_attached(&peer) => None,
            message => self.take(message),
        };
        if let Err(error) = conversation.run(stream, take).await {
            tracing::warn!("the FUSE face cannot understand its engine: {error}");
        }
        if self.engine.is_attached(&peer) {
            self.engine.detach();
            self.review_everything();
        }
    }

    /// Between two engines, nobody says what changes beneath the mount.
    fn review_everything(self: &Arc<Self>) {
        self.take(ToFace::Release);
        self.take(ToFace::Changed(RelPath::root(), None));
    }

    fn take(self: &Arc<Self>, message: ToFace) -> Option<Work> {
        let (engine, mounted) = (&self.engine, self.mounted.get());
        match message {
            ToFace::Attach(_) => {}
            ToFace::Mount(dir, options) => return work(Arc::clone(self).mount(dir, options)),
            ToFace::Standing(has_gaps, scopes) => engine.set_standing(has_gaps, scopes),
            ToFace::EvictedFiles(all) => *engine.evicted_files.lock() = all,
            ToFace::EvictedFile(path, Some(it)) => {
                drop(engine.evicted_files.lock().insert(path, it))
            }
            ToFace::EvictedFile(path, None) => drop(engine.evicted_files.lock().remove(&path)),
            ToFace::Changed(path, change) => mounted?.coherence.note_change(path, change),
            ToFace::Settle => return confirm(mounted.map(|it| it.coherence.settle())),
            ToFace::WriteBack => {
                // With nothing open the answer needs no thread, which may be busy or have stopped.
                let in_use = mounted.filter(|it| it.tree.has_open_files());
                return confirm(in_use.map(|it| it.coherence.write_back()));
            }
            ToFace::HasRemoved(path) => {
                let tree = mounted.map(|it| Arc::clone(&it.tree));
                let look = move || tree.is_some_and(|tree| tree.has_removed(&path));
                return work(async { Ok(spawn_blocking(look).await?) });
            }
            ToFace::Hold(path) => return self.hold(path),
            ToFace::Release => drop(self.hold.lock().take()),
            ToFace::Leave(grace) => self.leave(grace),
        }
        None
    }

    async fn mount(self: Arc<Self>, dir: PathBuf, options: Options) -> io::Result<()> {
        *self.engine.options.write() = options;
        if self.mounted.get().is_some() {
            return Ok(());
        }
        let source = host::new_source();
        let listener = door::listen(&source)?;
        listener.set_nonblocking(true)?;
        tokio::spawn(Arc::clone(&self).admit(UnixListener::from_std(listener)?));
        let mount = move || {
            let face = Arc::clone(&self);
            let on_end = move || face.leave(Duration::ZERO);
            let mounted = Mounted::new(dir, source, Arc::clone(&self.engine), self.began_at)?;
            self.mounted.get_or_init(|| mounted).serve(on_end)
        };
        spawn_blocking(mount).await?
    }

    fn hold(&self, path: RelPath) -> Option<Work> {
        let ((answer, answered), (hold, released)) = (oneshot::channel(), mpsc::channel());
        *self.hold.lock() = Some(hold);
        if let Some(mounted) = self.mounted.get() {
            let (tree, engine) = (Arc::clone(&mounted.tree), Arc::clone(&self.engine));
            spawn_blocking(move || {
                tree.evict(&path, |look| {
                    answer.send(look).ok();
                    released.recv_timeout(HOLD_LIMIT).ok();
                    // The engine may have died before it could say.
                    backing::find(&engine.root, path.as_path()).is_ok_and(|found| found.is_none())
                });
            });
        }
        work(async { Ok(answered.await.ok()) })
    }
}

/// Answers when the work is done, or at once if there is none.
fn confirm(done: Option<oneshot::Receiver<()>>) -> Option<Work> {
    work(async {
        let Some(done) = done else { return Ok(()) };
        done.await.map_err(|_| io::Error::other("the mount is leaving"))
    })
}

/// Runs `action` again and again whenever there has long been no engine.
async fn while_abandoned(engine: &Engine, action: impl AsyncFn()) -> Infallible {
    let (mut peers, mut wait) = (engine.subscribe(), ABANDONED_AFTER);
    loop {
        let is_calm = timeout(wait, peers.changed()).await.is_err();
        let is_abandoned = is_calm && peers.borrow().is_none();
        wait = if is_abandoned { IDLE_POLL } else { ABANDONED_AFTER };
        if is_abandoned {
            action().await;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{cell::RefCell, fs::File};

    use tokio::time::Instant;

    use super::*;
    use crate::protocol::Terms;

    #[tokio::test(start_paused = true)]
    async fn a_mount_is_abandoned_ten_minutes_after_its_last_engine_went() {
        let engine = Engine::new(Root::new(File::open("/").unwrap().as_fd()).unwrap());
        let (began, tries) = (Instant::now(), RefCell::new(Vec::new()));
        let engines = async {
            sleep(Duration::from_secs(500)).await;
            let (root, is_read_only, lazy_repos, gitignore, coverage) = Default::default();
            let terms = Terms { root, is_read_only, lazy_repos, gitignore, coverage };
            engine.attach(Peer::new().0, terms);
            sleep(Duration::from_secs(1500)).await;
            engine.detach();
            sleep(Duration::from_secs(615)).await;
        };
        let note = async || tries.borrow_mut().push(began.elapsed().as_secs());
        tokio::select! {
            () = engines => assert_eq!(*tries.borrow(), [2600, 2610]),
            never = while_abandoned(&engine, note) => match never {},
        }
    }
}
