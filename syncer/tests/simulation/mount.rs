//! One simulated sandbox: its disk and state, which outlive a crash, and its process, which does not.

use std::{cell::RefCell, collections::BTreeMap, rc::Rc, sync::LazyLock, time::Duration};

use relayfile_state::RemoteRoot;
use relayfile_syncer::{
    config::{Config, Face},
    engine::{Engine, Now},
    local::Rules,
    request::{Goal, Outcome},
};
use tokio::sync::oneshot;

use crate::{
    disk::{Files, MemoryDisk},
    ledger::{MemoryLedger, Stored},
};

#[derive(Default)]
pub struct Mount {
    pub files: Rc<RefCell<Files>>,
    pub stored: Rc<RefCell<Stored>>,
    pub process: Option<Process>,
    /// The step at which the user last changed each path.
    pub touched: BTreeMap<String, u64>,
}

pub struct Process {
    pub engine: Engine,
    /// Tells its calls from those of earlier processes.
    pub started: Moment,
    pub face: Face,
    pub live: bool,
    pub was_ready: bool,
    pub socket: Socket,
    pub goal: Option<(Goal, Moment, oneshot::Receiver<Outcome>)>,
}

/// A step of the scheduler, and how many changes the service had made by then.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Moment {
    pub step: u64,
    pub changes: usize,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Socket {
    Closed,
    Connecting(Option<String>),
    /// With the number of the last event sent.
    Open(usize),
}

impl Mount {
    pub fn start(&mut self, now: Now, started: Moment, rng: &mut fastrand::Rng, daemon: bool) {
        static RULES: LazyLock<Rules> = LazyLock::new(|| Rules::new(&[], false).unwrap());
        let config = Config {
            live: daemon || rng.u8(..5) > 0,
            face: if rng.u8(..4) == 0 { Face::Fuse } else { Face::Plain },
            websocket: rng.u8(..4) > 0,
            interval: Duration::from_secs(5),
            audit_interval: Some(Duration::from_secs(if rng.bool() { 4 } else { 3600 })),
            files_per_cycle: Some(3),
            ..Config::new(
                "ws".into(),
                RemoteRoot::new("/").unwrap(),
                "/mirror".into(),
                "/state".into(),
            )
        };
        let (face, live) = (config.face, config.live);
        let mut files = self.files.borrow_mut();
        (files.life, files.hints) = (None, Vec::new());
        drop(files);
        let (disk, ledger) =
            (MemoryDisk(self.files.clone()), MemoryLedger(self.stored.clone(), self.files.clone()));
        let past = self.stored.borrow_mut().reopen();
        let mut engine = Engine::new(
            config,
            RULES.clone(),
            Box::new(disk),
            Box::new(ledger),
            past,
            now,
            rng.u64(..),
        );
        engine.begin();
        let was_ready = engine.is_bootstrapped();
        self.process = Some(Process {
            engine,
            started,
            face,
            live,
            was_ready,
            socket: Socket::Closed,
            goal: None,
        });
    }

    pub fn holds_deletes(&self) -> bool {
        self.process.as_ref().is_some_and(|process| process.engine.report().held_deletes.remote > 0)
    }

    pub fn touched_since(&self, path: &str, step: u64) -> bool {
        self.touched.get(path).is_some_and(|at| *at >= step)
    }
}
