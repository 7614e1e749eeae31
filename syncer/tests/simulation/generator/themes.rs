//! The themes of a run, and the moves of each. A move is one step, or a few that belong together.

use fastrand::Rng;

use super::{CROWD, CROWDED_DIR, EDITS, Generator, densely};
use crate::{
    judge::Scene,
    paths::RULES_FILE,
    trace::{Act, Choice, Edit, Event, FaceCall, Fate, Incident, Mode, Question, Route, Step},
    world::MOUNTS,
};

pub struct Theme {
    /// How many runs of a hundred have it, and the most weight that it can have in one.
    pub odds: u8,
    pub weight: usize,
    pub prepare: fn(&mut Generator),
    pub draw: fn(&mut Generator, Scene<'_>),
}

const fn theme(odds: u8, weight: usize, draw: fn(&mut Generator, Scene<'_>)) -> Theme {
    Theme { odds, weight, prepare: |_| {}, draw }
}

/// Some of them, each as often as its weight in this run.
pub fn draw_themes(all: &'static [Theme], rng: &mut Rng) -> Vec<&'static Theme> {
    let mut themes = Vec::new();
    for theme in all {
        if rng.u8(..100) < densely(theme.odds) {
            themes.extend(std::iter::repeat_n(theme, rng.usize(1..=theme.weight)));
        }
    }
    themes
}

pub static THEMES: &[Theme] = &[
    theme(100, 8, Generator::save),
    theme(50, 3, Generator::delete),
    theme(50, 4, Generator::provide),
    theme(40, 8, Generator::rename),
    Theme { prepare: Generator::make_twins, ..theme(15, 3, Generator::copy) },
    theme(20, 4, Generator::move_directory),
    Theme { prepare: |it| it.paths.extend(["d", "a/x"]), ..theme(12, 4, Generator::swap_kinds) },
    Theme { prepare: Generator::fill, ..theme(5, 8, Generator::move_crowd) },
    Theme {
        prepare: |it| it.paths.extend(["t.swp", "d/x.log"]),
        ..theme(10, 2, Generator::ignore)
    },
    theme(20, 6, Generator::hold_open),
    theme(60, 3, Generator::ask),
    theme(15, 2, Generator::resolve),
    Theme { prepare: Generator::leave_gaps, ..theme(15, 16, Generator::use_face) },
    Theme {
        prepare: |it| it.modes.extend([Mode::Once, Mode::Fetch]),
        ..theme(10, 3, Generator::run_once)
    },
    theme(60, 10, Generator::interleave),
    theme(55, 6, Generator::spoil_call),
    theme(30, 5, Generator::spoil_change),
    theme(20, 5, Generator::contend),
    theme(10, 2, |it, _| it.event(Event::StallWorker)),
    theme(6, 1, Generator::stray),
    theme(20, 2, Generator::lose_news),
    theme(25, 3, Generator::end_process),
    theme(10, 2, Generator::cut_power),
    theme(5, 1, |it, _| it.event(Event::Wipe)),
    theme(5, 2, Generator::clone_mount),
    theme(10, 2, Generator::break_disk),
    theme(22, 2, Generator::reset),
    theme(10, 2, Generator::refuse),
    Theme { prepare: Generator::blank_at_first, ..theme(4, 1, |it, _| it.blank()) },
];

/// Those in which nobody else writes, and no mount has cause to doubt its own files.
pub static THEMES_WITHOUT_PEERS: &[Theme] = &[
    theme(70, 4, Generator::save),
    theme(30, 3, Generator::copy),
    theme(30, 3, Generator::move_directory),
    theme(30, 2, Generator::ask),
    theme(50, 6, Generator::interleave),
    theme(60, 4, Generator::spoil_call),
    theme(30, 2, Generator::lose_news),
    theme(40, 3, Generator::end_process),
];

const DIRS: [&str; 5] = ["d", "d", "k", "n", "d/f"];

impl Generator {
    fn act(&mut self, act: Act) {
        self.steps.push_back(Step::User(self.at, act));
    }

    fn face(&mut self, call: FaceCall) {
        self.steps.push_back(Step::Face(self.at, call));
    }

    fn dir(&mut self) -> String {
        self.pick(&DIRS).into()
    }

    fn save(&mut self, scene: Scene<'_>) {
        let path = if self.chance(60) { self.file(scene) } else { self.path() };
        let (edit, in_place) = (self.edit(), self.chance(65));
        self.act(if in_place { Act::Write(path, edit) } else { Act::Save(path, edit) });
    }

    fn delete(&mut self, scene: Scene<'_>) {
        let path = self.file(scene);
        self.act(Act::Remove(path));
    }

    fn provide(&mut self, _: Scene<'_>) {
        let (path, edit, deletes) = (self.path(), self.edit(), self.chance(25));
        self.incident(if deletes { Incident::Remove(path) } else { Incident::Write(path, edit) });
    }

    fn rename(&mut self, scene: Scene<'_>) {
        let (from, to) = (self.file(scene), if self.chance(35) { "z".into() } else { self.path() });
        self.act(Act::Rename(from, to));
    }

    fn make_twins(&mut self) {
        self.paths.push("c");
        self.incident(Incident::Copy("a".into(), "c".into()));
    }

    fn copy(&mut self, scene: Scene<'_>) {
        let (from, to) = (self.file(scene), self.path());
        self.act(Act::Copy(from, to));
    }

    fn move_directory(&mut self, _: Scene<'_>) {
        let (dir, other) = (self.dir(), self.dir());
        let act = match self.rng.u8(..7) {
            6 => Act::Enter(dir),
            0 => Act::Mkdir(dir),
            1 => Act::Remove(dir),
            _ => Act::Rename(dir, other),
        };
        self.act(act);
    }

    /// Clears a name, and puts another kind of entry there.
    fn swap_kinds(&mut self, _: Scene<'_>) {
        let (name, aside) = (String::from(self.pick(&["d", "a"])), self.pick(&["n", "z"]));
        let clears = [Act::Remove(name.clone()), Act::Rename(name.clone(), aside.into())];
        let fills = [
            Act::Link(name.clone()),
            Act::Write(name.clone(), Edit::Append),
            Act::Write(format!("{name}/x"), Edit::Append),
            Act::Rename(aside.into(), format!("{name}/x")),
        ];
        for act in [self.pick(&clears), self.pick(&fills)] {
            self.act(act);
        }
    }

    fn fill(&mut self) {
        self.incident(Incident::Fill(CROWDED_DIR.into(), CROWD));
        self.moves_left = self.moves_left.min(15);
    }

    fn move_crowd(&mut self, scene: Scene<'_>) {
        let is_home = scene.mounts[self.at].files.borrow().within("p").next().is_none();
        let (dir, other) = if is_home { (CROWDED_DIR, "p") } else { ("p", CROWDED_DIR) };
        match self.rng.u8(..10) {
            0..2 if self.modes.contains(&Mode::Fuse) => self.face(FaceCall::Clear(dir.into())),
            0..2 => self.act(Act::Remove(dir.into())),
            2 => self.incident(Incident::Remove(dir.into())),
            3 => self.act(Act::Write(dir.into(), Edit::Append)),
            _ => self.act(Act::Rename(dir.into(), other.into())),
        }
    }

    fn ignore(&mut self, _: Scene<'_>) {
        let act = self.pick(&[Act::Ignore, Act::Ignore, Act::Remove(RULES_FILE.into())]);
        self.act(act);
    }

    fn hold_open(&mut self, scene: Scene<'_>) {
        let is_open = scene.mounts[self.at].files.borrow().writer.is_some();
        let act = match self.rng.u8(..8) {
            0..2 => Act::Race,
            _ if !is_open => Act::Open(self.file(scene)),
            2 => Act::Close,
            _ => Act::Log,
        };
        self.act(act);
    }

    fn ask(&mut self, _: Scene<'_>) {
        use Question::*;
        let question =
            self.pick(&[Flush, Flush, LenientFlush, Drain, Reconcile, Reconcile, FullReconcile]);
        let event =
            if self.chance(10) { Event::AskPath(self.path()) } else { Event::Ask(question) };
        self.event(event);
    }

    fn resolve(&mut self, _: Scene<'_>) {
        use Choice::*;
        let choice = self.pick(&[KeepLocal, KeepLocal, KeepRemote, ConfirmDeletes, RestoreDeletes]);
        self.event(Event::Resolve(choice));
    }

    /// Slow reads keep the files unfetched.
    fn leave_gaps(&mut self) {
        self.modes = vec![Mode::Fuse];
        for path in ["d/b", "d/e"].into_iter().take(self.rng.usize(..3)) {
            self.incident(Incident::Write(path.into(), Edit::Append));
        }
        let fate = self.pick(&[Fate::StallRequest, Fate::StallReply, Fate::Hang]);
        let routes = [Route::Export, Route::Read, Route::Read, Route::Read];
        for at in 0..self.rng.usize(..=self.mounts) {
            self.steps.extend(routes.map(|route| Step::Wire(at, fate, route)));
        }
    }

    fn use_face(&mut self, scene: Scene<'_>) {
        if scene.mounts[self.at].process.as_ref().is_some_and(|it| !it.was_ready) && self.chance(20)
        {
            let fate = self.pick(&[Fate::StallRequest, Fate::StallReply, Fate::LoseRequest]);
            let routes = [Route::Export, Route::Read, Route::Read];
            self.steps.extend(routes.map(|route| Step::Wire(self.at, fate, route)));
        }
        let (path, other, dir, other_dir) = (self.path(), self.path(), self.dir(), self.dir());
        let call = match self.rng.u8(..12) {
            0 => FaceCall::Lookup(if self.chance(50) { path } else { dir }),
            1 => FaceCall::List(if self.chance(50) { ".".into() } else { dir }),
            2 => FaceCall::Fetch(path),
            3..5 => FaceCall::Unlink(path),
            5 => FaceCall::Overwrite(path),
            6..9 => FaceCall::Rename(path, if self.chance(40) { "z".into() } else { other }),
            _ => FaceCall::Rename(dir, other_dir),
        };
        let is_slow = matches!(call, FaceCall::Rename(..)) && self.chance(30);
        self.steps.extend(is_slow.then_some(Step::Face(self.at, FaceCall::Pause)));
        self.face(call);
        let time = self.pick(&[0, 0, 0, 10, 700]);
        if self.chance(80) {
            self.steps.push_back(Step::Run(self.at, time));
        }
        if self.chance(10) {
            self.event(Event::Release);
        }
        if is_slow || self.chance(10) {
            let ending = self.pick(&[FaceCall::Cancel, FaceCall::Resume]);
            self.face(ending);
        }
    }

    fn run_once(&mut self, scene: Scene<'_>) {
        self.event(Event::Stop);
        if self.chance(50) {
            self.save(scene);
        }
        let path = if self.chance(50) { self.path() } else { self.dir() };
        let question = self.pick(&[Question::Reconcile, Question::Flush]);
        let runs = [(Mode::Once, Event::Ask(question)), (Mode::Fetch, Event::AskPath(path))];
        let (mode, goal) = self.pick(&runs);
        self.event(Event::Start(mode));
        self.event(goal);
    }

    /// A few single deliveries, in any order.
    fn interleave(&mut self, _: Scene<'_>) {
        for _ in 0..self.rng.u8(1..8) {
            match self.rng.u8(..20) {
                16 | 17 => self.event(Event::Chore),
                18 | 19 => self.event(Event::Done),
                n @ 0..8 => self.event(Event::Pass(usize::from(n / 3))),
                8..10 => self.event(Event::Socket),
                10..12 => self.event(Event::Hear),
                12 => self.event(Event::Commit),
                13 => self.at = self.rng.usize(..self.mounts),
                _ => {
                    let time = self.pick(&[6, 6, 160, 160, 400, 1100, 3000, 11_000]);
                    self.steps.push_back(Step::Wait(time));
                }
            }
        }
    }

    fn spoil_call(&mut self, _: Scene<'_>) {
        use {Fate::*, Route::*};
        if self.chance(25) {
            return self.event(Event::Release);
        }
        let fates = [
            LoseRequest,
            LoseReply,
            LoseReply,
            StallRequest,
            StallReply,
            StallReply,
            TimeOut,
            Throttle,
            ThrottleLate,
        ];
        let routes = [
            Write, Write, Write, Write, Delete, Delete, Read, Read, Feed, Feed, Tree, Export,
            Health,
        ];
        let (fate, route, time) =
            (self.pick(&fates), self.pick(&routes), self.pick(&[500, 3000, 15_000]));
        match self.chance(15) {
            true => self.event(Event::Outage(route, time)),
            false => self.steps.push_back(Step::Wire(self.at, fate, route)),
        }
    }

    /// A change goes out and meets a mishap, so that the next moves find it undecided.
    fn spoil_change(&mut self, scene: Scene<'_>) {
        use Fate::*;
        let (fate, route) =
            (self.pick(&[Hang, Hang, StallReply, StallRequest, TimeOut]), self.rng.u8(..8));
        if self.chance(50) {
            self.event(Event::StallSocket);
        }
        self.steps.push_back(Step::Wire(
            self.at,
            fate,
            if route < 6 { Route::Write } else { Route::Delete },
        ));
        let (file, edit) = (self.file(scene), self.edit());
        match route {
            0..5 => self.act(Act::Write(file.clone(), edit)),
            5..7 => self.rename(scene),
            _ => self.delete(scene),
        }
        let time = self.pick(&[10, 200, 700]);
        self.steps.push_back(Step::Run(self.at, time));
        if self.chance(50) {
            let peers_edit = self.pick(&EDITS);
            self.incident(Incident::Write(file.clone(), peers_edit));
            self.act(Act::Write(file, edit));
            self.event(Event::Release);
            if self.chance(50) {
                self.event(Event::Outage(Route::Feed, 2000));
            }
        }
    }

    /// Two users go for one file, before either hears of the other.
    fn contend(&mut self, scene: Scene<'_>) {
        let (file, other) = (self.file(scene), self.file(scene));
        for _ in 0..2 {
            let edit = self.edit();
            match self.rng.u8(..9) {
                0..3 => self.act(Act::Write(file.clone(), edit)),
                3 => self.incident(Incident::Write(file.clone(), edit)),
                4 => self.act(Act::Rename(file.clone(), "z".into())),
                5 => self.act(Act::Rename(file.clone(), other.clone())),
                6 => self.act(Act::Rename(other.clone(), file.clone())),
                7 => self.act(Act::Rename("d".into(), "n".into())),
                _ => self.act(Act::Remove(file.clone())),
            }
            let time = self.pick(&[10, 700]);
            if self.chance(50) {
                self.steps.push_back(Step::Run(self.at, time));
            }
            self.at = (self.at + 1) % self.mounts;
        }
    }

    fn stray(&mut self, _: Scene<'_>) {
        use Route::*;
        let route = self.pick(&[Tree, Tree, Feed, Export, Read, Write, Delete]);
        self.steps.push_back(Step::Wire(self.at, Fate::Stray, route));
    }

    fn lose_news(&mut self, _: Scene<'_>) {
        match self.rng.usize(..8) {
            7 => self.event(Event::StallWorker),
            6 => self.event(Event::StallSocket),
            0..2 => self.event(Event::Miss),
            2..4 => self.event(Event::DropSocket),
            kept => self.incident(Incident::Expire(kept - 3)),
        }
    }

    fn end_process(&mut self, _: Scene<'_>) {
        let soon = Event::DieAfter(self.rng.u32(1..6));
        let event = self.pick(&[Event::Stop, Event::Crash, Event::Crash, soon.clone(), soon]);
        self.event(event);
    }

    fn cut_power(&mut self, _: Scene<'_>) {
        let event = Event::PowerCut(self.chance(70), self.pick(&[0, 0, 1, 2, 99]));
        let event = if self.chance(20) { Event::LoseCommit } else { event };
        self.event(event);
    }

    fn clone_mount(&mut self, _: Scene<'_>) {
        if self.mounts < MOUNTS {
            self.event(Event::CloneTo(self.mounts));
            self.mounts += 1;
        }
    }

    fn break_disk(&mut self, _: Scene<'_>) {
        let failing = Event::DiskFails(self.rng.u32(..10), self.pick(&[1, 1, 2, 6]));
        let event = self.pick(&[
            failing.clone(),
            failing,
            Event::CommitFails,
            Event::FlushFails,
            Event::LoseNotes(3),
            Event::DiskFull(true),
            Event::DiskFull(false),
        ]);
        self.event(event);
    }

    fn reset(&mut self, scene: Scene<'_>) {
        let lost = self.pick(&[1, 1, 2, 3, 6]);
        let incident = if self.chance(35) { Incident::Reset } else { Incident::Restore(lost) };
        let file = self.file(scene);
        let [first, second] =
            [self.pick(&EDITS), self.pick(&EDITS)].map(|edit| Act::Write(file.clone(), edit));
        if self.chance(50) {
            self.act(first);
            self.steps.push_back(Step::Sync(700));
        }
        self.incident(incident);
        // The mount notices, and then waits for the new listing.
        if self.chance(40) {
            let fate = self.pick(&[Fate::StallRequest, Fate::StallReply]);
            self.steps
                .extend([Route::Tree, Route::Export].map(|route| Step::Wire(self.at, fate, route)));
            self.steps.push_back(Step::Run(self.at, 1500));
            self.act(second);
            self.event(Event::Hear);
        }
    }

    fn refuse(&mut self, _: Scene<'_>) {
        let path = if self.chance(25) { "z".into() } else { self.path() };
        match self.rng.usize(..10) {
            0..3 => self.incident(Incident::DenyWrites(path)),
            3..5 => self.incident(Incident::DenyReads(path)),
            5 => self.incident(Incident::Allow),
            6 | 7 => self.event(Event::NarrowToken(true)),
            lines => self.incident(Incident::Limit(lines - 6)),
        }
    }

    fn blank_at_first(&mut self) {
        if self.chance(50) {
            self.blank();
        }
    }

    /// Once in a run, since no mount can see through a service that keeps saying it is empty.
    fn blank(&mut self) {
        if !std::mem::replace(&mut self.has_blanked, true) {
            self.incident(Incident::Blank);
        }
    }
}
