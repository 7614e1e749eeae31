//! The FUSE face: what it asks of the engine for each call that concerns an unfetched file.
//!
//! One call is under way at a time. The judge hears of a change only once the call has succeeded, so
//! whatever the engine does for one that failed or was cancelled, nobody asked for.

use std::{collections::BTreeMap, io};

use futures_channel::{
    oneshot,
    oneshot::{Receiver, Sender},
};
use relayfile_state::RelPath;
use relayfile_syncer::{
    engine::{Engine, Ticket},
    local::Node,
    request::Gap,
};

use super::{World, scene};
use crate::{
    paths::{self, are_nested, is_ignored, is_within, parent},
    trace::{Edit, FaceCall, Mode},
    verdict::{Branch, Verdict},
};

#[derive(Default)]
pub struct Face {
    call: Option<(FaceCall, Stage)>,
    is_paused: bool,
}

type Awaited<T> = Receiver<io::Result<T>>;

/// The answer that a call is waiting for.
enum Stage {
    Lookup(Awaited<Option<Gap>>),
    List(Awaited<Vec<Gap>>),
    Fetch(Awaited<()>),
    /// The lookup of a rename's new name.
    Target(Awaited<Option<Gap>>),
    /// With the size of the gap at the new name, if there was one.
    Move(Awaited<Ticket>, Option<u64>),
}

impl Face {
    pub fn is_busy(&self) -> bool {
        self.call.is_some()
    }

    pub fn is_changing(&self) -> bool {
        use FaceCall::*;
        matches!(self.call, Some((Unlink(_) | Clear(_) | Overwrite(_) | Rename(..), _)))
    }
}

fn rel(path: &str) -> RelPath {
    RelPath::new(path).expect("a trace has plain paths")
}

/// Nothing while the answer is awaited; then the answer, unless it is a failure.
fn poll<T>(awaited: &mut Awaited<T>) -> Option<Option<T>> {
    match awaited.try_recv() {
        Ok(None) => None,
        answer => Some(answer.ok().flatten().and_then(Result::ok)),
    }
}

impl World {
    pub(super) fn call_face(&mut self, at: usize, call: FaceCall) -> Verdict {
        let process = self.mounts[at].process.as_ref().filter(|it| it.mode == Mode::Fuse);
        let is_needed = process.is_some_and(|it| it.engine.has_gaps()) && !self.faces[at].is_busy();
        match call.clone() {
            FaceCall::Pause | FaceCall::Resume => {
                self.faces[at].is_paused = call == FaceCall::Pause;
                self.advance_face(at)
            }
            FaceCall::Cancel => self.cancel_call(at),
            _ if !is_needed => Ok(()),
            FaceCall::List(dir) | FaceCall::Clear(dir) => {
                let dir = rel(dir.trim_start_matches('.'));
                self.await_engine(at, call, Stage::List, |engine, answer| {
                    engine.list_gaps(dir, answer)
                })
            }
            FaceCall::Lookup(path)
            | FaceCall::Fetch(path)
            | FaceCall::Unlink(path)
            | FaceCall::Overwrite(path)
            | FaceCall::Rename(path, _) => {
                self.await_engine(at, call, Stage::Lookup, |engine, answer| {
                    engine.find_gap(rel(&path), answer)
                })
            }
        }
    }

    fn await_engine<T>(
        &mut self,
        at: usize,
        call: FaceCall,
        stage: impl FnOnce(Awaited<T>) -> Stage,
        question: impl FnOnce(&mut Engine, Sender<io::Result<T>>),
    ) -> Verdict {
        let (answer, awaited) = oneshot::channel();
        self.faces[at].call = Some((call, stage(awaited)));
        self.tell(at, |engine| question(engine, answer))
    }

    /// Takes the call as far as the engine's answers allow.
    pub(super) fn advance_face(&mut self, at: usize) -> Verdict {
        let Some((call, mut stage)) = self.faces[at].call.take() else { return Ok(()) };
        let next = match (&call, &mut stage) {
            (_, Stage::Lookup(awaited)) => poll(awaited)
                .map(|gap| gap.map(|gap| self.looked_up(at, call.clone(), gap.map(|it| it.size)))),
            (FaceCall::List(dir) | FaceCall::Clear(dir), Stage::List(awaited)) => {
                let (dir, clears) =
                    (dir.trim_start_matches('.'), matches!(call, FaceCall::Clear(_)));
                poll(awaited).map(|gaps| gaps.map(|gaps| self.listed(at, dir, &gaps, clears)))
            }
            (FaceCall::Fetch(path), Stage::Fetch(awaited)) => poll(awaited).map(|done| {
                self.judge.reached.extend(done.map(|()| Branch::GapFetched));
                done.map(|()| self.check_shown(at, path))
            }),
            (FaceCall::Rename(from, to), Stage::Target(awaited)) => poll(awaited)
                .map(|gap| gap.map(|gap| self.begin_move(at, from, to, gap.map(|it| it.size)))),
            (FaceCall::Rename(from, to), Stage::Move(awaited, replaced_gap))
                if !self.faces[at].is_paused =>
            {
                poll(awaited).map(|ticket| {
                    ticket.map(|ticket| self.end_move(at, (from, to), ticket, *replaced_gap))
                })
            }
            _ => None,
        };
        let Some(verdict) = next else {
            self.faces[at].call = Some((call, stage));
            return Ok(());
        };
        verdict.unwrap_or(Ok(()))?;
        self.judge_disk(at)
    }

    fn node(&self, at: usize, path: &str) -> Node {
        self.mounts[at].files.borrow().node(path)
    }

    /// The engine has no gap at the path, so whatever must be there is on the disk.
    fn check_shown(&self, at: usize, path: &str) -> Verdict {
        let was_told_so = self.judge.reached.contains(&Branch::BlankListing);
        match self.node(at, path) {
            Node::Absent if !was_told_so => self.judge.check_hidden(scene!(self), at, path),
            _ => Ok(()),
        }
    }

    fn looked_up(&mut self, at: usize, call: FaceCall, gap: Option<u64>) -> Verdict {
        let is_gap = gap.is_some();
        match call.clone() {
            FaceCall::Rename(from, to) if is_gap || self.node(at, &from) != Node::Absent => self
                .await_engine(at, call, Stage::Target, |engine, answer| {
                    engine.find_gap(rel(&to), answer)
                }),
            FaceCall::Fetch(path) if is_gap => {
                self.await_engine(at, call, Stage::Fetch, |engine, answer| {
                    engine.fetch_gap(rel(&path), answer)
                })
            }
            FaceCall::Unlink(path) if let Some(size) = gap => self.unlink_gap(at, &path, size),
            FaceCall::Overwrite(path) if let Some(size) = gap => {
                self.overwrite_gap(at, &path, size)
            }
            FaceCall::Lookup(path) | FaceCall::Fetch(path) if !is_gap => {
                self.check_shown(at, &path)
            }
            _ => Ok(()),
        }
    }

    fn listed(&mut self, at: usize, dir: &str, gaps: &[Gap], clears: bool) -> Verdict {
        let gaps: BTreeMap<_, _> =
            gaps.iter().map(|gap| (paths::join(dir, &gap.name), gap.size)).collect();
        for path in self.judge.must_show(scene!(self), at) {
            let mut entries = paths::ancestors(&path).chain([path.as_str()]);
            if let Some(entry) =
                entries.find(|it| parent(it) == dir).filter(|it| !gaps.contains_key(*it))
            {
                self.check_shown(at, entry)?;
            }
        }
        gaps.iter().filter(|_| clears).try_for_each(|(path, size)| self.unlink_gap(at, path, *size))
    }

    /// Has the engine change something at once, and returns its answer. The judge must hear of the
    /// change before the engine's next turn. A process that died meanwhile may have made it too.
    fn change_now<T>(&mut self, at: usize, change: impl FnOnce(&mut Engine) -> T) -> Option<T> {
        let now = self.now();
        let engine = &mut self.mounts[at].process.as_mut()?.engine;
        engine.set_time(now);
        Some(change(engine))
    }

    fn unlink_gap(&mut self, at: usize, path: &str, size: u64) -> Verdict {
        let discarded = self.change_now(at, |engine| engine.discard_gap(&rel(path)));
        if matches!(discarded, Some(Ok(true))) {
            self.judge.unlinked_gap(&self.service, at, path, size);
        }
        self.tell(at, |_| {})
    }

    fn overwrite_gap(&mut self, at: usize, path: &str, size: u64) -> Verdict {
        if let Some(Ok(())) = self.change_now(at, |engine| engine.empty_gap(&rel(path))) {
            self.judge.unlinked_gap(&self.service, at, path, size);
            self.judge_disk(at)?;
            self.edit_all(at, path, Edit::Rewrite, true);
        }
        self.tell(at, |_| {})
    }

    /// Both names have been looked up.
    fn begin_move(
        &mut self,
        at: usize,
        from: &str,
        to: &str,
        replaced_gap: Option<u64>,
    ) -> Verdict {
        let (source, target) = (self.node(at, from), self.node(at, to));
        let files = self.service.since(0).iter().map(|change| change.path.as_str());
        let is_below_file =
            files.chain(self.judge.gap_destinations(at)).any(|it| it != to && is_within(to, it));
        let is_taken = replaced_gap.is_some() || target != Node::Absent;
        let is_refused =
            matches!(target, Node::Dir | Node::UnderFile) || (source == Node::Dir && is_taken);
        if is_refused || is_below_file || from == to || are_nested(from, to) || is_ignored(to, true)
        {
            return Ok(());
        }
        self.mounts[at].files.borrow_mut().make_dirs(parent(to), Some(self.service.mark()));
        let (call, stage) =
            (FaceCall::Rename(from.into(), to.into()), |it| Stage::Move(it, replaced_gap));
        self.await_engine(at, call, stage, |engine, answer| {
            engine.prepare_move(rel(from), rel(to), answer)
        })
    }

    /// Renames on disk, and commits the ticket if that succeeds.
    fn end_move(
        &mut self,
        at: usize,
        (from, to): (&str, &str),
        ticket: Ticket,
        replaced_gap: Option<u64>,
    ) -> Verdict {
        let gaps = self.judge.gaps_within(scene!(self), at, from);

        let fits_as_gap = ticket.is_gap() && self.node(at, to) != Node::Dir;
        if !fits_as_gap && !self.can_rename(at, from, to) {
            return Ok(());
        }
        if let Some(size) = replaced_gap {
            self.judge.unlinked_gap(&self.service, at, to, size);
        }
        if ticket.is_gap() {
            self.remove(at, to);
        } else {
            self.rename(at, from, to);
        }
        if self.change_now(at, |engine| engine.commit_move(ticket)) == Some(true) {
            self.judge.reached.insert(Branch::GapMoved);
            // A call that never returned may have moved only some of a directory's gaps.
            self.judge.shaken |= gaps.len() > 1 && self.mounts[at].files.borrow().faults.has_died();
            for gap in gaps {
                self.judge.renamed_gap(&self.service, at, &gap, &paths::moved(&gap, from, to));
            }
        }
        self.tell(at, |_| {})
    }

    fn cancel_call(&mut self, at: usize) -> Verdict {
        let is_move = matches!(self.faces[at].call, Some((_, Stage::Move(..))));
        self.judge.reached.extend(is_move.then_some(Branch::RenameCancelled));
        self.faces[at] = Face::default();
        Ok(())
    }
}
