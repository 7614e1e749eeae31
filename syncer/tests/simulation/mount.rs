//! One simulated sandbox: its disk and state, which outlive a crash, and its process, which does not.

use std::{
    cell::RefCell,
    collections::{BTreeSet, VecDeque},
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use futures_channel::oneshot;
use jiff::Timestamp;
use relayfile_state::RemoteRoot;
use relayfile_syncer::{
    config::{Config, Face},
    engine::{Chore, Done, Engine, Now},
    history::{Archive, Recorder},
    policy::{Memory, Rules},
    providers::CONVENTIONS,
    remote::Grants,
    request::Outcome,
    scope::Scope,
};

use crate::{
    annals::{Annals, MemoryArchive},
    cover::{Cover, Covered},
    disk::{Files, MemoryDisk},
    judge::Asked,
    ledger::{MemoryLedger, Stored},
    paths::SETTLED_COPIES,
    service::{Mark, Service},
    setup::{Given, Setup},
    text::{LineId, Text},
    trace::Mode,
};

/// How often a daemon polls.
pub const INTERVAL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Mount {
    pub files: Rc<RefCell<Files>>,
    pub stored: Rc<RefCell<Stored>>,
    pub process: Option<Process>,
    /// Whether a user or a process has ever been in it.
    pub is_used: bool,
    pub has_narrow_token: bool,
    /// The paths whose last read the service has refused it.
    pub refused: BTreeSet<String>,
    /// Whether its last process ended in good order.
    pub was_stopped: bool,
    pub next_cover: Cover,
    pub covered: Covered,
    pub is_under_review: bool,
    pub is_on_branch: bool,
    pub annals: Rc<RefCell<Annals>>,
    /// The time in its annals when its first process started.
    pub born: Option<Timestamp>,
}

pub struct Process {
    pub engine: Engine,
    pub mode: Mode,
    pub started: Mark,
    pub was_ready: bool,
    pub socket: Socket,
    pub is_socket_stalled: bool,
    /// Those that wait for the worker, and its results that the engine has yet to hear.
    pub chores: VecDeque<Chore>,
    pub done: VecDeque<Done>,
    pub is_worker_stalled: bool,
    pub goal: Option<(Asked, oneshot::Receiver<Outcome>)>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Socket {
    Closed,
    Connecting(Option<String>),
    /// With the number of the last event sent.
    Open(usize),
}

impl Mode {
    pub fn is_live(self) -> bool {
        matches!(self, Self::Daemon | Self::Fuse)
    }
}

impl Mount {
    pub fn start(&mut self, mode: Mode, setup: Setup, now: Now, started: Mark, seed: u64) {
        let root = RemoteRoot::new(&setup.remote("")).unwrap();
        let config = Config {
            live: mode.is_live(),
            face: if mode == Mode::Fuse { Face::Fuse } else { Face::Plain },
            websocket: !setup.is(Given::NoSocket),
            interval: INTERVAL,
            audit_interval: setup.is(Given::Audits).then_some(Duration::from_secs(4)),
            files_per_cycle: Some(3),
            ..Config::new("ws".into(), root, "/mirror".into(), "/state".into())
        };
        let disk = Box::new(self.disk(setup, mode.is_live() && !setup.is(Given::NoWatcher)));
        self.covered = Covered { cover: self.next_cover, ..Covered::default() };
        let scope = Scope::new(&config, &self.next_cover.coverage(), CONVENTIONS).unwrap();
        let past = self.stored.borrow_mut().reopen();
        let recorder = setup.is(Given::History).then(|| {
            let archive = MemoryArchive::new(self.annals.clone(), self.files.clone());
            let born = *self.born.get_or_insert(archive.now());
            Recorder::new(Box::new(archive), &scope, born, past.snapshot.meta.bootstrapped)
        });
        let ledger = Box::new(MemoryLedger {
            recorder,
            stored: self.stored.clone(),
            files: self.files.clone(),
            setup,
        });
        self.files.borrow_mut().reuses_numbers = setup.is(Given::ReusedInodes);

        let memory = Memory::new(self.stored.borrow().marks.clone());
        let rules = Rules::new(&config, &scope, memory).unwrap();
        let mut engine = Engine::new((config, scope), rules, disk, ledger, past, now, seed);
        if mode == Mode::Fuse {
            engine.set_eviction_hook(self.covered.hook());
        }
        engine.set_grants(self.grants(setup));
        engine.set_safeguards(self.is_under_review, Default::default());
        if setup.is(Given::NoPairing) {
            engine.set_matching(|_| None);
        } else if setup.is(Given::FalsePairing) {
            engine.set_matching(|key| (key % 4 > 0).then_some(key % 3));
        }
        if self.is_on_branch {
            engine.set_branch();
        }
        engine.begin();
        if setup.is(Given::AllChores) || setup.is(Given::SomeChores) {
            engine.delegate(if setup.is(Given::AllChores) {
                0
            } else {
                Text::of(&[0; 3]).bytes().len() as u64
            });
        }
        let was_ready = engine.is_bootstrapped();
        self.process = Some(Process {
            engine,
            mode,
            started,
            was_ready,
            socket: Socket::Closed,
            is_socket_stalled: false,
            chores: VecDeque::new(),
            done: VecDeque::new(),
            is_worker_stalled: false,
            goal: None,
        });
        self.is_used = true;
    }

    pub fn disk(&self, setup: Setup, has_watcher: bool) -> MemoryDisk {
        MemoryDisk { files: self.files.clone(), setup, has_watcher }
    }

    pub fn grants(&self, setup: Setup) -> Arc<Grants> {
        let writable = if self.has_narrow_token { "d/**" } else { "**" };
        let scope = |action, paths| format!("relayfile:fs:{action}:{}", setup.remote(paths));
        Arc::new(match self.has_narrow_token || setup.is(Given::Scoped) {
            true => Grants::of_scopes(vec![scope("read", "**"), scope("write", writable)]),
            false => Grants::default(),
        })
    }

    fn is_evicting(&self) -> bool {
        self.mode() == Some(Mode::Fuse) && matches!(self.covered.cover, Cover::Cache(_))
    }

    /// Whether it may destroy a file with this text, and keep no copy, before it can hear of a reset.
    pub fn may_drop(&self, service: &Service, text: &Text) -> bool {
        let was_stored_at = |path: &String| service.states(path, 0).any(|it| it == Some(text));
        self.is_evicting() || self.refused.iter().any(was_stored_at)
    }

    pub fn has_anywhere(&self, line: LineId) -> bool {
        self.files.borrow().within("").any(|(_, text)| text.has(line)) || self.has_expiring(line)
    }

    /// Whether the line is in a copy that nobody is asked to look at.
    pub fn has_expiring(&self, line: LineId) -> bool {
        self.files.borrow().within(SETTLED_COPIES).any(|(_, text)| text.has(line))
            || self.stored.borrow().versions().any(|text| text.has(line))
    }

    pub fn mode(&self) -> Option<Mode> {
        self.process.as_ref().map(|process| process.mode)
    }
}
