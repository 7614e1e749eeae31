//! The real engine in a few sandboxes, a model service, and a clock that moves only when told.
//!
//! A world takes steps, and has the judge look at everything that each leads to. The same steps
//! always lead to the same things.

mod branches;
mod clock;
mod covers;
mod face;
mod incidents;
mod publications;
mod restores;
mod sandboxes;
mod users;
mod wire;

use std::{
    collections::BTreeSet,
    fmt,
    panic::{AssertUnwindSafe, catch_unwind},
    time::Duration,
};

use relayfile_syncer::engine::{Effect, Engine};

use self::{branches::Branches, face::Face, publications::Publications, wire::Wire};
use crate::{
    judge::{Judge, Scene},
    mount::{Mount, Socket},
    service::Service,
    setup::{Given, Setup},
    trace::{Step, Trace},
    verdict::{Branch, Fault, Property, Verdict},
};

/// The last is for a clone.
pub const MOUNTS: usize = 4;

pub struct World {
    setup: Setup,
    verbose: bool,
    /// The steps so far.
    trace: Trace,
    elapsed: Duration,
    /// How many processes have been started.
    starts: u64,
    service: Service,
    mounts: [Mount; MOUNTS],
    faces: [Face; MOUNTS],
    wire: Wire,
    publications: Publications,
    branches: Branches,
    judge: Judge,
}

/// How a run went.
#[derive(Debug, PartialEq)]
pub struct Run {
    pub trace: Trace,
    /// The first of each lesser kind, and then the one that ended the run.
    pub faults: Vec<Fault>,
    pub reached: BTreeSet<Branch>,
    /// How many changes the service saw, and how long it all took.
    pub extent: (usize, Duration),
}

impl Run {
    pub fn fault(&self, property: Property) -> Option<&Fault> {
        self.faults.iter().find(|fault| fault.property == property)
    }
}

/// Borrows only what the judge looks at, so that the judge itself can be borrowed beside it.
macro_rules! scene {
    ($world:expr) => {
        $crate::judge::Scene { service: &$world.service, mounts: &$world.mounts }
    };
}
use scene;

impl World {
    /// Takes the steps that `next` gives until there is none or one breaks a promise, and then lets
    /// everything settle.
    pub fn play(
        setup: Setup,
        verbose: bool,
        mut next: impl FnMut(Scene<'_>) -> Option<Step>,
    ) -> Run {
        let mut world = Self::new(setup, verbose);
        let played = catch_unwind(AssertUnwindSafe(|| {
            while let Some(step) = next(scene!(world)) {
                world.take(step)?;
            }
            world.settle()?;
            world.check_expectations()
        }));
        let verdict = played.unwrap_or_else(|panic| {
            let message = panic.downcast_ref::<String>().map(String::as_str);
            Property::Unsound.broken(message.or(panic.downcast_ref().copied()).unwrap_or("a panic"))
        });
        let extent = (world.service.mark(), world.elapsed);
        let faults = world.judge.lesser.into_iter().chain(verdict.err()).collect();
        Run { trace: world.trace, faults, reached: world.judge.reached, extent }
    }

    pub fn replay(steps: &[Step], verbose: bool) -> Run {
        let mut rest = steps.iter().cloned();
        Self::play(Setup::of(steps), verbose, |_| rest.next())
    }

    fn new(setup: Setup, verbose: bool) -> Self {
        Self {
            setup,
            verbose,
            trace: Trace::default(),
            elapsed: Duration::ZERO,
            starts: 0,
            service: Service::new(setup),
            mounts: std::array::from_fn(|at| {
                let is_on_branch = at != crate::branches::PEER && setup.is(Given::Branch);
                let is_under_review = is_on_branch || (at == 0 && setup.is(Given::Review));
                Mount { is_under_review, is_on_branch, ..Mount::default() }
            }),
            branches: Branches::default(),
            publications: Publications::default(),
            faces: Default::default(),
            wire: Wire::default(),
            judge: Judge::new(setup),
        }
    }

    fn take(&mut self, step: Step) -> Verdict {
        self.log(format_args!("== {step}"));
        self.trace.0.push(step.clone());
        self.note_moment();
        match step {
            Step::Given(_) | Step::Without(_) | Step::Expect(_) | Step::Tolerate(_) => Ok(()),
            Step::User(at, act) => self.act_past_the_mount(at, &act),
            Step::Face(at, call) => self.call_face(at, call),
            Step::Mount(at, event) => self.befall(at, event),
            Step::Wire(at, fate, route) => {
                self.wire.doom(at, fate, route);
                Ok(())
            }
            Step::Service(incident) => self.disturb_service(incident),
            Step::Wait(time) => self.wait(Duration::from_millis(time)),
            Step::Run(at, time) => self.work(at..at + 1, Duration::from_millis(time)),
            Step::Sync(time) => self.work(0..MOUNTS, Duration::from_millis(time)),
        }
    }

    fn check_expectations(&self) -> Verdict {
        self.trace.0.iter().try_for_each(|step| match step {
            Step::Expect(branch) if !self.judge.reached.contains(branch) => {
                Property::Unmet.broken(format!("{branch:?} was not reached"))
            }
            _ => Ok(()),
        })
    }

    /// Gives an engine some news and one turn, and judges whatever it then does and claims.
    fn tell(&mut self, at: usize, news: impl FnOnce(&mut Engine)) -> Verdict {
        let now = self.now();
        let covered = &self.mounts[at].covered;
        let has_writer =
            self.setup.is(Given::HiddenWriters) && self.mounts[at].files.borrow().writer.is_some();
        covered.is_occupied.set(has_writer || covered.is_listing || self.faces[at].is_busy());
        let before = self.mounts[at].covered.evictions.get();
        let Some(process) = &mut self.mounts[at].process else { return Ok(()) };
        process.engine.set_time(now);
        news(&mut process.engine);
        let (effects, audit) = (process.engine.advance(), process.engine.audit());
        process.chores.extend(process.engine.take_chores());
        let has_evicted = self.mounts[at].covered.evictions.get() > before;
        self.judge.reached.extend(has_evicted.then_some(Branch::Evicted));
        self.judge_disk(at)?;
        if self.has_died(at) {
            self.judge.reached.extend(has_evicted.then_some(Branch::DiedEvicting));
            // Its next start cannot tell whether these left.
            for effect in &effects {
                if let Effect::Call { call, .. } = effect {
                    self.judge.motives(scene!(self), at, call);
                }
            }
            return Ok(());
        }
        audit.or_else(|fault| Property::Unsound.broken(format!("in mount {at}, {fault}")))?;
        for effect in effects {
            match (effect, &mut self.mounts[at].process) {
                (Effect::Call { id, call, .. }, _) => {
                    self.check_reviewed(at, &call)?;
                    self.send(at, id, call)?;
                }
                (Effect::Listen { cursor }, Some(process)) => {
                    process.socket = Socket::Connecting(cursor)
                }
                // Whoever settles a conflict does not wait for the answer.
                (Effect::Answer(to, outcome), _) => drop(to.send(outcome)),
                _ => {}
            }
        }
        self.judge_claims(at)?;
        self.advance_face(at)
    }

    /// Ends a process that has had its last write.
    fn has_died(&mut self, at: usize) -> bool {
        let has_died = self.mounts[at].files.borrow().faults.has_died();
        if has_died {
            self.judge.reached.insert(Branch::DiedMidway);
            self.crash(at);
        }
        has_died
    }

    fn judge_disk(&mut self, at: usize) -> Verdict {
        self.mounts[at].files.borrow_mut().calls = 0;
        self.keep_annals(at);
        self.mounts[at].stored.borrow_mut().fetch_doomed(&self.service);
        let news = std::mem::take(&mut self.mounts[at].files.borrow_mut().news);
        news.iter().for_each(|news| self.log(format_args!("disk {at}: {news:?}")));
        self.judge.disk_changed(scene!(self), at, &news)
    }

    fn judge_claims(&mut self, at: usize) -> Verdict {
        let Some(process) = &mut self.mounts[at].process else { return Ok(()) };
        let (report, started) = (process.engine.report(), process.started);
        let was_ready = std::mem::replace(&mut process.was_ready, process.engine.is_bootstrapped());
        let outcome = process.goal.as_mut().and_then(|(_, answered)| answered.try_recv().ok()?);
        let answered = process.goal.take_if(|_| outcome.is_some()).zip(outcome);
        self.judge.check_report(&self.service, at, &report);
        if report.is_ready() && !was_ready && !self.mounts[at].is_on_branch {
            self.log(format_args!("mount {at} is ready"));
            self.judge.check_ready(scene!(self), at, started, &report)?;
        }
        let Some(((asked, _), outcome)) = answered else { return Ok(()) };
        self.log(format_args!("mount {at} answers {outcome:?}"));
        self.judge.check_answer(scene!(self), at, &asked, &outcome, self.wire.strays(at))
    }

    fn log(&self, line: fmt::Arguments<'_>) {
        if self.verbose {
            println!("{:>8.3} {line}", self.elapsed.as_secs_f64());
        }
    }
}
