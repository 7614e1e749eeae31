//! The scheduler. Each step is one thing that could happen next, chosen by the seed.

mod network;
mod users;

use std::time::{Duration, Instant};

use jiff::Timestamp;
use relayfile_syncer::{
    engine::{Effect, Engine, Now},
    request::{Goal, Patience, Resolution, Verdict},
};
use tokio::sync::oneshot;

use self::network::Message;
use crate::{
    judge::{self, Judge},
    mount::{Moment, Mount, Socket},
    service::{Profile, Service},
};

const STEPS: u64 = 500;
/// Once the faults have stopped, everything must settle by itself within this long.
const SETTLING_TIME: Duration = Duration::from_secs(120);

/// Each can be removed, to show that the properties notice.
#[derive(Debug, Clone, Copy)]
pub struct Safeguards {
    pub preconditions: bool,
    pub identities: bool,
    pub journal: bool,
    pub writer_check: bool,
}

impl Safeguards {
    pub const ALL: Self =
        Self { preconditions: true, identities: true, journal: true, writer_check: true };
}

pub struct World {
    rng: fastrand::Rng,
    verbose: bool,
    step: u64,
    epoch: Instant,
    elapsed: Duration,
    service: Service,
    mounts: Vec<Mount>,
    messages: Vec<Message>,
    judge: Judge,
    paths: Vec<String>,
    /// Whether each path has one writer, who then must never meet a conflict.
    partitioned: bool,
    faulty: bool,
}

impl World {
    pub fn new(seed: u64, safeguards: Safeguards, verbose: bool) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let profile = Profile {
            export: rng.bool(),
            bulk_read: rng.bool(),
            feed: rng.u8(..6) > 0,
            lists_hashes: rng.u8(..6) > 0,
        };
        let mounts: Vec<_> = (0..rng.usize(2..=3)).map(|_| Mount::default()).collect();
        for mount in &mounts {
            mount.files.borrow_mut().hides_writers = !safeguards.writer_check;
            mount.stored.borrow_mut().drops_notes = !safeguards.journal;
        }
        let paths = ["a", "d/b", "c", "d/e/f/g", "d/h", "i", "d/j", "k/l", "k/m", "n", "o", "p"];
        let world = Self {
            paths: paths[..rng.usize(2..=paths.len())]
                .iter()
                .map(|path| path.to_string())
                .collect(),
            partitioned: rng.u8(..4) == 0,
            service: Service::new(profile, safeguards),
            rng,
            verbose,
            step: 0,
            epoch: Instant::now(),
            elapsed: Duration::ZERO,
            mounts,
            messages: Vec::new(),
            judge: Judge::default(),
            faulty: true,
        };
        world.log(format_args!("{profile:?}, partitioned: {}", world.partitioned));
        world
    }

    /// Returns the service's history, which sums up the run.
    pub fn run(mut self) -> Result<Vec<(String, Option<String>)>, String> {
        self.seed_service();
        while self.step < STEPS {
            self.step += 1;
            self.take_step()?;
        }
        self.settle()?;
        self.judge.nothing_is_lost(&self.service, &self.mounts)?;
        for (at, mount) in
            self.mounts.iter().enumerate().filter(|_| self.partitioned && !self.service.was_empty)
        {
            if let Some((copy, _)) =
                mount.files.borrow().all().find(|(path, _)| path.starts_with(".relay/"))
            {
                return Err(format!("a path's only writer met a conflict: mount {at}, {copy}"));
            }
        }
        Ok(self.service.history)
    }

    fn take_step(&mut self) -> judge::Verdict {
        let at = self.rng.usize(..self.mounts.len());
        match self.rng.u8(..100) {
            _ if self.mounts[at].process.is_none() && self.rng.u8(..4) == 0 => {
                self.start(at, false)
            }
            0..48 => self.move_a_message(),
            48..58 => self.serve_socket(at),
            58..66 => self.deliver_hints(at),
            66..71 => self.finish_commit(at),
            71..84 => {
                let longest = if self.rng.u8(..10) == 0 { 3000 } else { 150 };
                let wait = Duration::from_millis(self.rng.u64(..longest));
                self.pass_time(wait)
            }
            84..94 => self.use_mount(at),
            94..96 => self.use_service(),
            96..98 => self.set_goal(at),
            _ => self.disrupt(at),
        }
    }

    fn disrupt(&mut self, at: usize) -> judge::Verdict {
        match self.rng.u8(..12) {
            0..4 => self.crash(at),
            4..8 => self.mounts[at].files.borrow_mut().life = Some(self.rng.u32(1..6)),
            8..10 => return self.drop_socket(at),
            10 => {
                self.service.expired = self
                    .service
                    .history
                    .len()
                    .saturating_sub(self.rng.usize(1..4))
                    .max(self.service.expired)
            }
            _ => self.wipe(at),
        }
        Ok(())
    }

    /// With no more faults, and nobody asking for anything.
    fn settle(&mut self) -> judge::Verdict {
        self.log(format_args!("settling"));
        self.faulty = false;
        let deadline = self.elapsed + SETTLING_TIME;
        for at in 0..self.mounts.len() {
            let mut files = self.mounts[at].files.borrow_mut();
            (files.writer, files.racing_line, files.life) = (None, None, None);
            drop(files);
            if self.mounts[at].process.as_ref().is_none_or(|process| !process.live) {
                self.start(at, true)?;
            }
        }
        while !(self.messages.is_empty()
            && self.mounts.iter().all(|mount| judge::has_converged(&self.service, mount)))
        {
            if self.elapsed > deadline {
                let stuck = self
                    .mounts
                    .iter()
                    .position(|mount| !judge::has_converged(&self.service, mount));
                let differs = |at: usize| {
                    self.paths.iter().find(|path| {
                        self.mounts[at].files.borrow().text(path) != self.service.text(path)
                    })
                };
                return Err(format!(
                    "mount {stuck:?} never converged; it differs at {:?}",
                    stuck.and_then(differs)
                ));
            }
            self.pass_time(Duration::from_millis(400))?;
            self.deliver_everything()?;
            if self.service.was_empty {
                (0..self.mounts.len()).try_for_each(|at| self.confirm_deletes(at))?;
            }
        }
        Ok(())
    }

    fn confirm_deletes(&mut self, at: usize) -> judge::Verdict {
        if !self.mounts[at].holds_deletes() {
            return Ok(());
        }
        let (answer, _answered) = oneshot::channel();
        self.tell(at, |engine| engine.resolve(&Resolution::ConfirmDeletes, answer))
    }

    fn deliver_everything(&mut self) -> judge::Verdict {
        for _ in 0..STEPS {
            self.step += 1;
            for at in 0..self.mounts.len() {
                self.serve_socket(at)
                    .and_then(|()| self.deliver_hints(at))
                    .and_then(|()| self.finish_commit(at))?;
            }
            if self.messages.is_empty() {
                return Ok(());
            }
            self.move_a_message()?;
        }
        Err("the mounts call the service in a loop".into())
    }

    fn start(&mut self, at: usize, daemon: bool) -> judge::Verdict {
        self.log(format_args!("mount {at} starts"));
        let (now, moment) = (self.now(), self.moment());
        self.mounts[at].start(now, moment, &mut self.rng, daemon);
        self.tell(at, |_| {})
    }

    fn crash(&mut self, at: usize) {
        self.log(format_args!("mount {at} crashes"));
        self.mounts[at].process = None;
    }

    fn set_goal(&mut self, at: usize) -> judge::Verdict {
        let goals = [
            Goal::Flush { strict: true },
            Goal::Drain,
            Goal::Reconcile { full: false },
            Goal::Reconcile { full: true },
        ];
        let (goal, moment) = (goals[self.rng.usize(..goals.len())].clone(), self.moment());
        self.log(format_args!("mount {at} is asked for {goal:?}"));
        let Some(process) =
            self.mounts[at].process.as_mut().filter(|process| process.goal.is_none())
        else {
            return Ok(());
        };
        let (answer, answered) = oneshot::channel();
        process.goal = Some((goal.clone(), moment, answered));
        self.tell(at, |engine| engine.reach(goal, Patience::default(), answer))
    }

    fn deliver_hints(&mut self, at: usize) -> judge::Verdict {
        let mut hints = std::mem::take(&mut self.mounts[at].files.borrow_mut().hints);
        hints.retain(|_| self.rng.u8(..8) > 0);
        if hints.is_empty() || self.mounts[at].process.as_ref().is_none_or(|process| !process.live)
        {
            return Ok(());
        }
        self.log(format_args!("mount {at} hears {hints:?}"));
        self.tell(at, |engine| engine.on_hints(hints))
    }

    fn finish_commit(&mut self, at: usize) -> judge::Verdict {
        if self.mounts[at].process.is_none() || !self.mounts[at].stored.borrow().is_committing() {
            return Ok(());
        }
        self.log(format_args!("mount {at} commits"));
        self.mounts[at].stored.borrow_mut().finish_commit();
        self.tell(at, |engine| engine.on_commit(Ok(())))
    }

    /// An engine is woken only if it asked to be, so a missing timer shows.
    fn pass_time(&mut self, wait: Duration) -> judge::Verdict {
        self.elapsed += wait;
        for at in 0..self.mounts.len() {
            let wake =
                self.mounts[at].process.as_ref().and_then(|process| process.engine.next_wake());
            if wake.is_some_and(|wake| wake <= self.now().instant) {
                self.tell(at, |_| {})?;
            }
        }
        Ok(())
    }

    /// Gives an engine some news and one turn, and judges whatever it then claims.
    fn tell(&mut self, at: usize, news: impl FnOnce(&mut Engine)) -> judge::Verdict {
        let now = self.now();
        let Some(process) = &mut self.mounts[at].process else { return Ok(()) };
        process.engine.set_time(now);
        news(&mut process.engine);
        let effects = process.engine.advance();
        self.note_races(at);
        if self.mounts[at].files.borrow().life == Some(0) {
            self.crash(at);
            return Ok(());
        }
        for effect in effects {
            match (effect, &mut self.mounts[at].process) {
                (Effect::Call { id, call, .. }, _) => self.send(at, id, call),
                (Effect::Listen { cursor }, Some(process)) => {
                    process.socket = Socket::Connecting(cursor)
                }
                (Effect::Answer(to, outcome), _) => to.send(outcome).unwrap(),
                _ => {}
            }
        }
        self.judge_claims(at)
    }

    fn judge_claims(&mut self, at: usize) -> judge::Verdict {
        let Some(process) = &mut self.mounts[at].process else { return Ok(()) };
        let became_ready =
            !std::mem::replace(&mut process.was_ready, process.engine.is_bootstrapped())
                && process.was_ready;
        let outcome = process.goal.as_mut().and_then(|(.., answered)| answered.try_recv().ok());
        let reached = process
            .goal
            .take_if(|_| outcome.is_some())
            .filter(|_| outcome.is_some_and(|outcome| outcome.verdict == Verdict::Done));
        let (started, mount) = (process.started, &self.mounts[at]);
        // A file whose deletion is held is on the disk on purpose.
        if became_ready && !mount.holds_deletes() {
            judge::is_mirrored(&self.service, mount, started, &self.paths)?;
        }
        let Some((goal, began, _)) = reached else { return Ok(()) };
        self.log(format_args!("mount {at} has reached {goal:?}"));
        if matches!(goal, Goal::Reconcile { .. }) {
            judge::is_mirrored(&self.service, mount, began, &self.paths)?;
        }
        judge::is_delivered(&self.service, mount, began)
    }

    fn now(&self) -> Now {
        Now { instant: self.epoch + self.elapsed, wall: Timestamp::UNIX_EPOCH + self.elapsed }
    }

    fn moment(&self) -> Moment {
        Moment { step: self.step, changes: self.service.history.len() }
    }

    fn log(&self, line: std::fmt::Arguments<'_>) {
        if self.verbose {
            println!("{:>4} {:>8.3} {line}", self.step, self.elapsed.as_secs_f64());
        }
    }
}
