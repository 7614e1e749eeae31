//! The host of a simulated branch. Each call waits its turn as a request to the world.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    io,
    rc::Rc,
};

use bytes::Bytes;
use futures_channel::oneshot;
use jiff::Timestamp;
use relayfile_state::{
    Hash, RelPath, RemoteRoot,
    row::{Content, Version},
};
use relayfile_syncer::{
    branch::{self, Branch, Host, Registry, Session},
    engine::Engine,
    local::Disk,
    remote::{Failure, Fetched, Stored, Upload},
    request::{Goal, Outcome, Patience},
};

use crate::{
    branches::{LAG, LAGGARD},
    service::Service,
    text::Text,
    verdict::Verdict,
    world::{World, wire::lost},
};

pub const NAME: &str = "b";

/// It lives as long as its process.
pub struct Desk {
    pub at: usize,
    pub branch: Branch,
    pub root: RemoteRoot,
    pub registry: Registry,
    pub now: Cell<Timestamp>,
    pub last_date: Rc<Cell<Option<Timestamp>>>,
    pub requests: RefCell<VecDeque<Request>>,
}

pub enum Request {
    Local(Box<dyn FnOnce(&mut World) -> Verdict>),
    /// What the service does, and what gives the caller its reply.
    Remote(Serve, Rc<dyn Fn()>),
}

/// With `true`, the service gets through only half of a batch. Returns what delivers the reply.
pub type Serve = Box<dyn FnOnce(&mut World, bool) -> Box<dyn FnOnce()>>;

impl Desk {
    pub fn session(&self) -> Session<'_, Self> {
        Session { host: self, branch: &self.branch }
    }

    fn post(&self, work: impl FnOnce(&mut World) -> Verdict + 'static) {
        self.requests.borrow_mut().push_back(Request::Local(Box::new(work)));
    }

    async fn locally<T: 'static>(&self, work: impl FnOnce(&mut World, usize) -> T + 'static) -> T {
        let ((answer, answered), at) = (oneshot::channel(), self.at);
        self.post(move |world| {
            answer.send(work(world, at)).ok();
            Ok(())
        });
        heard(answered).await
    }

    async fn in_engine<T: 'static>(
        &self,
        question: impl FnOnce(&mut Engine, oneshot::Sender<T>) + 'static,
    ) -> T {
        let ((answer, answered), at) = (oneshot::channel(), self.at);
        self.post(move |world| world.tell(at, |engine| question(engine, answer)));
        heard(answered).await
    }

    async fn remotely<T: 'static>(
        &self,
        what: String,
        serve: impl FnOnce(&mut Service, bool) -> Result<T, Failure> + 'static,
    ) -> Result<T, Failure> {
        let ((answer, answered), at) = (oneshot::channel(), self.at);
        let answer = Rc::new(Cell::new(Some(answer)));
        let send = move |reply| drop(answer.take().map(|it| it.send(reply)));
        let lose = Rc::new(send.clone());
        let last_date = self.last_date.clone();
        let serve: Serve = Box::new(move |world, is_cut| {
            let date = Some(world.now().wall);
            let reply = serve(&mut world.service, is_cut);
            let summary = reply.as_ref().map(drop).map_err(|it| it.kind);
            world.log(format_args!("the service hears mount {at} {what}: {summary:?}"));
            Box::new(move || {
                last_date.set(date.max(last_date.get()));
                send(reply)
            })
        });
        self.requests
            .borrow_mut()
            .push_back(Request::Remote(serve, Rc::new(move || lose(Err(lost())))));
        heard(answered).await
    }
}

/// No answer comes only if the process has died, and its callers with it.
async fn heard<T>(answered: oneshot::Receiver<T>) -> T {
    answered.await.expect("a task ends with its process")
}

impl branch::Service for Desk {
    fn workspace(&self) -> &str {
        "ws"
    }

    fn root(&self) -> &RemoteRoot {
        &self.root
    }

    fn agent(&self) -> String {
        "agent".into()
    }

    fn registry(&self) -> &Registry {
        &self.registry
    }

    fn now(&self) -> Timestamp {
        self.now.get()
    }

    fn last_date(&self) -> Option<Timestamp> {
        self.last_date.get()
    }

    async fn compute<T: 'static>(&self, work: impl FnOnce() -> T + 'static) -> T {
        self.locally(|_, _| work()).await
    }

    async fn open(&self, name: Option<&str>, seconds: u32) -> Result<(String, Timestamp), Failure> {
        let (name, now) =
            (name.map(String::from), self.now.get() + LAG * u32::from(self.at == LAGGARD));
        self.remotely("open".into(), move |it, _| Ok(it.forks.open(name, seconds, now))).await
    }

    async fn list(&self, fork: &str, top: &str) -> Result<Vec<(String, Version)>, Failure> {
        let (fork, top) = (fork.to_owned(), top.to_owned());
        self.remotely(format!("list {fork}"), move |it, _| it.list_fork(&fork, &top)).await
    }

    async fn read(&self, fork: &str, path: &str) -> Result<Fetched, Failure> {
        let (fork, path, may_lag) = (fork.to_owned(), path.to_owned(), self.at == LAGGARD);
        self.remotely(format!("read {fork} {path}"), move |it, _| {
            it.read_fork(&fork, &path, may_lag)
        })
        .await
    }

    async fn write(&self, fork: &str, uploads: Vec<Upload>) -> Vec<Result<Stored, Failure>> {
        let (fork, count) = (fork.to_owned(), uploads.len());
        let lines = |it: &Upload| Text::new(it.body.held().unwrap(), false);
        let files: Vec<_> = uploads.iter().map(|it| (&it.path, lines(it))).collect();
        let what = format!("write {fork} {files:?}");
        let write = move |service: &mut Service, is_cut| {
            let served = if is_cut { count / 2 } else { count };
            Ok(Vec::from_iter(uploads[..served].iter().map(|it| service.write_fork(&fork, it))))
        };
        let mut outcomes = self.remotely(what, write).await.unwrap_or_default();
        outcomes.resize(count, Err(lost()));
        outcomes
    }

    async fn discard(&self, fork: &str) -> Result<(), Failure> {
        let fork = fork.to_owned();
        self.remotely(format!("discard {fork}"), move |it, _| it.forks.discard(&fork)).await
    }
}

impl Host for Desk {
    fn tell(&self, news: impl FnOnce(&mut Engine) + 'static) {
        let at = self.at;
        self.post(move |world| world.tell(at, news));
    }

    async fn ask<T: 'static>(
        &self,
        question: impl FnOnce(&mut Engine) -> T + 'static,
    ) -> Result<T, Outcome> {
        Ok(self.in_engine(|engine, answer| drop(answer.send(question(engine)))).await)
    }

    async fn reach(&self, goal: Goal) -> Outcome {
        self.in_engine(|engine, answer| engine.reach(goal, Patience::default(), answer)).await
    }

    async fn vouch(&self) -> Result<(), Outcome> {
        self.in_engine(Engine::vouch).await;
        Ok(())
    }

    async fn settle(&self) {}

    fn excludes(&self, _: &RelPath) -> bool {
        false
    }

    async fn read_file(&self, path: &RelPath) -> io::Result<(Content, Bytes)> {
        let path = path.clone();
        let read = move |world: &mut World, at: usize| {
            world.mounts[at].disk(world.setup, false).read(path.as_str())
        };
        let reading = self.locally(read).await?;
        Ok((reading.content, reading.body.read(0..reading.body.size())?))
    }

    fn keep(&self, _: &RelPath, bytes: Bytes) {
        let at = self.at;
        self.post(move |world| {
            world.branches.sandboxes[at].ancestors.insert(Hash::of(&bytes), bytes);
            Ok(())
        });
    }

    async fn kept(&self, path: &RelPath, hash: Hash) -> Option<Bytes> {
        let path = path.clone();
        self.locally(move |world, at| {
            let base = world.mounts[at].stored.borrow().base(&path, hash).map(Bytes::from);
            base.or(world.branches.sandboxes[at].ancestors.get(&hash).cloned())
        })
        .await
    }

    async fn fetch(&self, path: &RelPath) -> Option<Bytes> {
        let path = path.clone();
        self.locally(move |world, _| Some(world.service.text(path.as_str())?.bytes().clone())).await
    }

    async fn remember(&self, json: Vec<u8>) -> io::Result<()> {
        self.locally(move |world, at| world.remember(at, &json)).await
    }
}
