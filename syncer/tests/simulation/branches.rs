//! Runs with a branch: their generator and their tests. Mount 2 is a plain peer, and the others share the branch.

use std::time::Duration;

use fastrand::Rng;

use crate::{
    campaign::{self, Ceiling},
    seeds,
    setup::{Given, Safeguard},
    trace::{
        Act, BranchEvent, Choice, Edit, Event, Fate, ForkCall, Incident, Mode, Question, Route,
        Step,
    },
    verdict::{Branch, Property},
    world::{Run, World},
};

pub const PEER: usize = 2;
/// This sandbox's clock is behind, so it may write on while another renews the branch.
pub const LAGGARD: usize = 1;
pub const LAG: Duration = Duration::from_secs(3600);
const DAY: u64 = 24 * 3600 * 1000;

/// Besides users' saves, goals and the daemon's rounds, a run has a few of these.
const THEMES: [fn(&mut Draw); 11] = [
    Draw::move_files,
    Draw::write_as_peer,
    Draw::publish,
    Draw::settle_conflict,
    Draw::spoil,
    Draw::spoil,
    Draw::crash,
    Draw::change_sandbox,
    Draw::age,
    Draw::lose,
    Draw::reset,
];

struct Draw {
    rng: Rng,
    paths: &'static [&'static str],
    members: &'static [usize],
    at: usize,
    steps: Vec<Step>,
}

fn run(seed: u64, without: Option<Safeguard>, verbose: bool) -> Run {
    let mut rng = Rng::with_seed(seed);
    let (paths, members) = (&["a", "d/b", "c"][..rng.usize(1..=3)], &[0, 1, 3][..rng.usize(1..=3)]);
    let mut steps = vec![Step::Given(Given::Branch)];
    let givens = [
        Given::NoSocket,
        Given::NoWatcher,
        Given::Hashless,
        Given::Scoped,
        Given::AllChores,
        Given::NoExchange,
    ];
    steps.extend(givens.into_iter().filter(|_| rng.u8(..6) == 0).map(Step::Given));
    steps.extend(without.map(Step::Without));
    let mut moves: Vec<fn(&mut Draw)> = vec![Draw::save, Draw::save, Draw::ask];
    moves.extend((0..rng.usize(1..6)).map(|_| THEMES[rng.usize(..THEMES.len())]));
    let mut draw = Draw { rng, paths, members, at: 0, steps };
    draw.open();
    for _ in 0..draw.rng.usize(4..24) {
        draw.at = draw.pick(members);
        draw.pick(&moves)(&mut draw);
    }
    World::replay(&draw.steps, verbose)
}

impl Draw {
    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())].clone()
    }

    fn path(&mut self) -> String {
        self.pick(self.paths).into()
    }

    fn edit(&mut self) -> Edit {
        self.pick(&[
            Edit::Append,
            Edit::Append,
            Edit::Prepend,
            Edit::Prepend,
            Edit::Amend,
            Edit::Rewrite,
        ])
    }

    fn event(&mut self, event: Event) {
        self.steps.push(Step::Mount(self.at, event));
    }

    fn open(&mut self) {
        for path in self.paths {
            let versions = self.pick(&[0, 1, 3, 3]);
            let write = Step::Service(Incident::Write((*path).into(), Edit::Append));
            self.steps.extend(vec![write; versions]);
        }
        for &at in self.members {
            self.at = at;
            self.start();
        }
        self.steps.push(Step::Sync(2000));
    }

    fn start(&mut self) {
        let mode = self.pick(&[Mode::Daemon, Mode::Daemon, Mode::Once]);
        self.event(Event::Start(mode));
        self.event(Event::Ask(Question::Reconcile));
    }

    /// Most often to the end, and else for a few requests.
    fn work(&mut self) {
        let step = match self.rng.u8(..8) {
            0 | 1 => {
                Step::Mount(self.at, Event::Branch(BranchEvent::Advance(self.rng.usize(..60))))
            }
            2 => Step::Sync(self.pick(&[10, 700, 7000])),
            _ => Step::Run(self.at, self.pick(&[10, 700, 700])),
        };
        self.steps.push(step);
    }

    fn save(&mut self) {
        let write = self.pick(&[Act::Write, Act::Save]);
        let act = write(self.path(), self.edit());
        self.steps.push(Step::User(self.at, act));
        if self.rng.bool() {
            self.ask();
        }
    }

    fn ask(&mut self) {
        if self.rng.u8(..3) == 0 {
            self.steps.push(Step::Run(self.at, 700));
            self.event(Event::Branch(BranchEvent::Keep));
        } else {
            let question = self.pick(&[
                Question::Flush,
                Question::Flush,
                Question::Reconcile,
                Question::Reconcile,
                Question::Drain,
            ]);
            self.event(Event::Ask(question));
        }
        self.work();
    }

    fn move_files(&mut self) {
        let (path, other) = (self.path(), self.pick(&["a", "c", "z"]).to_owned());
        let act = match self.rng.u8(..6) {
            0 | 1 => Act::Remove(path),
            2 => Act::Rename(path, other),
            3 => Act::Rename(other, path),
            4 => Act::Revert(path, 0),
            _ => Act::Race,
        };
        self.steps.push(Step::User(self.at, act));
    }

    fn write_as_peer(&mut self) {
        let (path, edit) = (self.path(), self.edit());
        match self.rng.u8(..6) {
            0 => self.steps.push(Step::Service(Incident::Remove(path))),
            1 => self.steps.extend([
                Step::Mount(PEER, Event::Start(Mode::Daemon)),
                Step::Run(PEER, 2000),
                Step::User(PEER, Act::Write(path, edit)),
            ]),
            _ => self.steps.push(Step::Service(Incident::Write(path, edit))),
        }
    }

    fn publish(&mut self) {
        let top = if self.rng.u8(..4) == 0 { self.path() } else { ".".into() };
        if self.rng.u8(..3) == 0 {
            let fate = self.pick(&[Fate::LoseReply, Fate::StallReply, Fate::TimeOut]);
            self.event(Event::SpoilFork(fate, ForkCall::Commit));
        }
        self.event(Event::Publish(top));
        self.work();
    }

    fn settle_conflict(&mut self) {
        let both = Event::Branch(BranchEvent::KeepBoth);
        let event = self.pick(&[
            Event::Resolve(Choice::KeepLocal),
            Event::Resolve(Choice::KeepRemote),
            both,
        ]);
        self.event(event);
    }

    fn spoil(&mut self) {
        use Fate::*;
        let fate = self.pick(&[
            LoseRequest,
            LoseReply,
            StallRequest,
            StallRequest,
            StallReply,
            TimeOut,
            Throttle,
        ]);
        let spoil =
            Event::Branch(BranchEvent::Spoil(fate, self.pick(&[0, 1, 2, 2, 2, 3, 4, 5, 7, 9])));
        match self.rng.u8(..8) {
            0 | 1 => self.event(Event::Release),
            2 => self.event(Event::Branch(BranchEvent::GiveUp)),
            3 => self.steps.push(Step::Wire(self.at, fate, Route::Feed)),
            _ => self.event(spoil),
        }
        self.save();
    }

    fn crash(&mut self) {
        let writes = self.rng.u32(1..8);
        match self.rng.u8(..6) {
            0 => self.event(Event::Stop),
            1 => self.event(Event::PowerCut(true, writes as usize - 1)),
            2 | 3 => self.event(Event::Crash),
            _ => {
                self.event(Event::DieAfter(writes));
                self.ask();
            }
        }
        self.start();
        self.work();
    }

    /// A launcher flushes, throws the sandbox away, and makes another.
    fn change_sandbox(&mut self) {
        self.event(Event::Ask(Question::Flush));
        self.work();
        self.event(Event::Wipe);
        self.start();
        self.work();
    }

    /// Past the time for a renewal, or past the expiry. A renewal then often stalls halfway.
    fn age(&mut self) {
        let days = self.pick(&[3, 7, 7, 7, 7, 8, 14]);
        self.steps.push(Step::Wait(days * DAY + LAG.as_millis() as u64 / 2));
        let (renewer, nth) = (self.at, self.rng.usize(2..16));
        self.event(Event::Branch(BranchEvent::Spoil(Fate::StallRequest, nth)));
        self.ask();
        self.at = if self.rng.bool() { LAGGARD } else { self.pick(self.members) };
        self.save();
        self.ask();
        self.steps.push(Step::Mount(renewer, Event::Release));
    }

    fn lose(&mut self) {
        let event = self.pick(&[BranchEvent::Lose, BranchEvent::Discard]);
        self.event(Event::Branch(event));
    }

    fn reset(&mut self) {
        let lost = self.rng.usize(..4);
        let incident = self.pick(&[Incident::Reset, Incident::Restore(lost), Incident::Expire(1)]);
        self.steps.extend([Step::Service(incident), Step::Wait(1500)]);
    }
}

#[test]
fn sandboxes_that_share_a_branch_lose_no_line() {
    let (default, ceiling) = (0..300, Ceiling { expiring: 8, inconvenient: 0 });
    let seeds = seeds().unwrap_or(default.clone());
    let verbose = seeds.end - seeds.start == 1;
    let reached =
        campaign::check("branches", seeds.clone(), ceiling, |seed| run(seed, None, verbose));
    let rare = [Branch::Loaded, Branch::Renewed, Branch::WroteAmidRenewal, Branch::ForkLost];
    let missed = Vec::from_iter(rare.iter().filter(|it| seeds == default && !reached.contains(it)));
    assert!(missed.is_empty(), "no run reached {missed:?}");
}

#[test]
fn removing_a_safeguard_of_branches_is_noticed() {
    for safeguard in [Safeguard::ForkPreconditions, Safeguard::Fence, Safeguard::LostForks] {
        let is_noticed = |seed: &u64| {
            let Run { mut trace, faults, .. } = run(*seed, Some(safeguard), false);
            trace.0.retain(|step| *step != Step::Without(safeguard));
            faults.iter().any(|it| it.property != Property::Stuck)
                && World::replay(&trace.0, false).faults.is_empty()
        };
        let seed = (0..3000).find(is_noticed);
        println!("without {safeguard:?}: {seed:?}");
        assert!(seed.is_some(), "nothing noticed {safeguard:?}");
    }
}
