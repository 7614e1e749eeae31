//! One call from the kernel, and how it waits.
//!
//! A call is first tried on a dispatcher, where it may not wait. If it needs the engine it stops
//! with [`Fault::WouldWait`] and is run again, from the start. So an operation must ask the engine
//! before it changes anything.
//!
//! Any number of calls may be waiting for a listing or a file, so those are run again once their answer
//! has come, and have no thread meanwhile. The others, which are brief or few, get one of their own.

use std::{
    any::Any,
    collections::{HashMap, HashSet},
    io,
    pin::Pin,
    sync::Arc,
    time::Duration,
};

use fuser::{INodeNo, Request, RequestId};
use nix::{errno::Errno, sys::signal::Signal};
use parking_lot::Mutex;
use relayfile_state::RelPath;
use tokio::{
    runtime::Handle,
    sync::{Semaphore, watch},
    time::{Instant, sleep_until},
};

use super::{engine::Engine, status::Status};

/// A retry that ends before it reaches us leaves its mark behind; past this many, all are dropped.
const MAX_RETRY_MARKS: usize = 1024;
/// So many calls whose answers have come are run at once.
const RERUNS: usize = 4;
/// Programs get these in the ordinary course, and do not expect them to fail a call on a file.
const ROUTINE_SIGNALS: [Signal; 8] = [
    Signal::SIGCHLD,
    Signal::SIGURG,
    Signal::SIGWINCH,
    Signal::SIGPROF,
    Signal::SIGVTALRM,
    Signal::SIGSTOP,
    Signal::SIGTSTP,
    Signal::SIGCONT,
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    Errno(Errno),
    WouldWait,
    /// The kernel acted on an outdated name. On `ESTALE` it looks the path up again and repeats
    /// the call, but only once: a [`Call::is_retry`] must make do.
    Outdated,
}

pub type Result<T> = std::result::Result<T, Fault>;

impl From<Errno> for Fault {
    fn from(errno: Errno) -> Self {
        Self::Errno(errno)
    }
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self::Errno(error.raw_os_error().map_or(Errno::EIO, Errno::from_raw))
    }
}

pub struct Call {
    id: RequestId,
    /// The calling thread; 0 for one outside our pid namespace.
    thread: u32,
    pub is_retry: bool,
    timeout: Duration,
    wait: Option<Wait>,
    /// Whether it is on a thread of its own.
    may_block: bool,
    memory: Mutex<Memory>,
}

type Answer = Result<Box<dyn Any + Send>>;
pub type Question =
    (RelPath, Pin<Box<dyn Future<Output = io::Result<Box<dyn Any + Send>>> + Send>>);

/// What one run of a call leaves to the next.
#[derive(Default)]
struct Memory {
    question: Option<Question>,
    answers: Vec<(RelPath, Answer)>,
    held: Vec<Arc<()>>,
}

struct Wait {
    runtime: Handle,
    deadline: Instant,
    /// Gets the error to give up with.
    cancelled: watch::Receiver<Option<Errno>>,
}

impl Call {
    pub fn new(request: &Request, calls: &Calls) -> Self {
        let (id, thread, timeout) =
            (request.request_id(), request.pid(), calls.engine.options.read().timeout);
        Self {
            id,
            thread,
            is_retry: false,
            timeout,
            wait: None,
            may_block: false,
            memory: Mutex::default(),
        }
    }

    pub fn thread(&self) -> u32 {
        self.thread
    }

    /// Keeps the reference until the call has ended.
    pub fn hold(&self, token: Arc<()>) {
        self.memory.lock().held.push(token);
    }

    fn blocking(&self) -> Result<&Wait> {
        self.wait.as_ref().filter(|_| self.may_block).ok_or(Fault::WouldWait)
    }

    /// It has been given a thread of its own.
    pub fn let_block(&mut self) {
        self.may_block = true;
    }

    /// Marks a slow step, which no dispatcher may take.
    pub fn leave_dispatcher(&self) -> Result<()> {
        self.blocking().map(drop)
    }

    /// A little less than the call may wait, so that a limit of this length ends first.
    pub fn time_left(&self) -> Duration {
        let left = |wait: &Wait| wait.deadline.saturating_duration_since(Instant::now());
        self.wait.as_ref().map_or(self.timeout, left).mul_f32(0.9)
    }

    /// Waits for the engine's answer about `path`, until the deadline or an interrupt.
    pub fn ask<T>(&self, path: &RelPath, answer: impl Future<Output = io::Result<T>>) -> Result<T> {
        let wait = self.blocking()?;
        wait.runtime.block_on(wait.limit(path, answer))
    }

    /// Like [`Self::ask`], with no thread. A later run gets the answer, which it knows by its path and type.
    pub fn wait_for<T: Clone + Send + 'static>(
        &self,
        path: &RelPath,
        answer: impl Future<Output = io::Result<T>> + Send + 'static,
    ) -> Result<T> {
        if self.may_block {
            return self.ask(path, answer);
        }
        let mut memory = self.memory.lock();
        let mut answers = memory.answers.iter().filter(|(about, _)| about == path);
        let known = answers.find_map(|(_, answer)| match answer {
            Ok(answer) => answer.downcast_ref().cloned().map(Ok),
            Err(fault) => Some(Err(*fault)),
        });
        known.unwrap_or_else(|| {
            let boxed = async { answer.await.map(|it| Box::new(it) as Box<dyn Any + Send>) };
            memory.question = Some((path.clone(), Box::pin(boxed)));
            Err(Fault::WouldWait)
        })
    }

    pub fn forget_answers(&self) {
        self.memory.lock().answers.clear();
    }

    /// What the last run stopped to wait for, unless that needs a thread.
    pub fn take_question(&mut self) -> Option<Question> {
        self.memory.get_mut().question.take()
    }

    /// For a call that is parked.
    async fn await_answer(&mut self, (path, answer): Question) {
        let answer = match &self.wait {
            Some(wait) => wait.limit(&path, answer).await,
            None => Err(Errno::EIO.into()),
        };
        self.memory.get_mut().answers.push((path, answer));
    }

    /// For a change that asks the service nothing. It is waited for whatever happens, since one that
    /// had been given up would still be made.
    pub fn commit<T>(
        &self,
        path: &RelPath,
        answer: impl Future<Output = io::Result<T>>,
    ) -> Result<T> {
        self.blocking()?.runtime.block_on(answer).map_err(|error| failed(path, error))
    }
}

impl Wait {
    async fn limit<T>(
        &self,
        path: &RelPath,
        answer: impl Future<Output = io::Result<T>>,
    ) -> Result<T> {
        let mut cancelled = self.cancelled.clone();
        let cancelled =
            async move { cancelled.wait_for(Option::is_some).await.ok().and_then(|errno| *errno) };
        tokio::select! {
            biased;
            answer = answer => answer.map_err(|error| failed(path, error)),
            Some(errno) = cancelled => Err(errno.into()),
            () = sleep_until(self.deadline) => {
                tracing::warn!("{path:?} did not arrive within --timeout, so its caller got EIO; `status` says why");
                Err(Errno::EIO.into())
            }
        }
    }
}

fn failed(path: &RelPath, error: io::Error) -> Fault {
    tracing::warn!("cannot serve {path:?} through the mount: {error}");
    error.into()
}

/// The calls that wait, and the threads whose call the kernel is about to repeat.
pub struct Calls {
    runtime: Handle,
    engine: Arc<Engine>,
    waiting: Mutex<Waiting>,
    retrying: Mutex<HashSet<u32>>,
    reruns: Arc<Semaphore>,
}

#[derive(Default)]
struct Waiting {
    calls: HashMap<RequestId, Waiter>,
    closed: bool,
}

struct Waiter {
    thread: u32,
    /// The directories that the kernel keeps locked until the reply.
    locks: Vec<INodeNo>,
    cancel: watch::Sender<Option<Errno>>,
}

/// Keeps a call among the waiting ones.
pub struct Parked(Arc<Calls>, RequestId);

impl Drop for Parked {
    fn drop(&mut self) {
        self.0.waiting.lock().calls.remove(&self.1);
    }
}

impl Calls {
    pub fn new(runtime: Handle, engine: Arc<Engine>) -> Self {
        let reruns = Arc::new(Semaphore::new(RERUNS));
        Self { runtime, engine, waiting: Mutex::default(), retrying: Mutex::default(), reruns }
    }

    /// Has `rerun` go on with the call once its question is answered.
    pub fn resume_after(
        &self,
        mut call: Call,
        question: Question,
        rerun: impl FnOnce(Call) + Send + 'static,
    ) {
        let reruns = Arc::clone(&self.reruns);
        self.runtime.spawn(async move {
            call.await_answer(question).await;
            let _turn = reruns.acquire().await;
            // After a panic, the dropped reply has said EIO.
            tokio::task::spawn_blocking(move || rerun(call)).await.ok();
        });
    }

    /// Whether the call repeats one that was [`Fault::Outdated`]. Those of a nameless thread cannot be
    /// told apart, and all count as retries.
    pub fn take_retry(&self, call: &Call) -> bool {
        call.thread == 0 || self.retrying.lock().remove(&call.thread)
    }

    /// Lets `call` wait, from now until the deadline.
    pub fn park(self: &Arc<Self>, call: &mut Call, locks: &[INodeNo]) -> Parked {
        let mut waiting = self.waiting.lock();
        let (cancel, cancelled) = watch::channel(waiting.closed.then_some(Errno::EIO));
        waiting
            .calls
            .insert(call.id, Waiter { thread: call.thread, locks: locks.to_vec(), cancel });
        call.wait = Some(Wait {
            runtime: self.runtime.clone(),
            deadline: Instant::now() + call.timeout,
            cancelled,
        });
        Parked(Arc::clone(self), call.id)
    }

    /// The one place where a fault becomes the kernel's error.
    pub fn errno(&self, call: &Call, fault: Fault) -> fuser::Errno {
        match fault {
            Fault::Errno(errno) => fuser::Errno::from_i32(errno as i32),
            Fault::WouldWait => fuser::Errno::EIO,
            Fault::Outdated => {
                let mut retrying = self.retrying.lock();
                if retrying.len() >= MAX_RETRY_MARKS {
                    retrying.clear();
                }
                retrying.insert(call.thread);
                fuser::Errno::ESTALE
            }
        }
    }

    /// Ends a wait whose caller got a signal. False for a routine signal: the kernel tells of only
    /// the first one, so ask again later.
    pub fn interrupt(&self, id: RequestId) -> bool {
        let waiter =
            self.waiting.lock().calls.get(&id).map(|waiter| (waiter.thread, waiter.cancel.clone()));
        let Some((thread, cancel)) = waiter else { return true };
        let routine = has_only_routine_signals(thread);
        if !routine {
            cancel.send_replace(Some(Errno::EINTR));
        }
        !routine
    }

    /// Whether the kernel has `dir` locked for a call that waits.
    pub fn is_locked(&self, dir: INodeNo) -> bool {
        self.waiting.lock().calls.values().any(|waiter| waiter.locks.contains(&dir))
    }

    /// Fails every wait, from now on.
    pub fn close(&self) {
        let mut waiting = self.waiting.lock();
        waiting.closed = true;
        for waiter in waiting.calls.values() {
            waiter.cancel.send_replace(Some(Errno::EIO));
        }
    }
}

fn has_only_routine_signals(thread: u32) -> bool {
    // In the kernel's masks, signal 1 is the lowest bit.
    let routine: u64 = ROUTINE_SIGNALS.iter().map(|&signal| 1 << (signal as u64 - 1)).sum();
    Status::of(&thread.to_string()).is_ok_and(|status| {
        let pending = status.bits("SigPnd") | status.bits("ShdPnd");
        let unblocked = pending & !status.bits("SigBlk");
        unblocked & !routine == 0
    })
}
