//! The end of a run with a branch: its sandboxes publish all that it has, and leave it.

use std::time::Duration;

use relayfile_syncer::request;

use crate::{
    paths::{COPIES, is_open_conflict},
    trace::{BranchEvent, Choice, Event, Mode},
    verdict::{Property, Verdict},
    world::{MOUNTS, World},
};

/// A publication may end in a conflict, whose copy the next one takes, and each sandbox may have one.
const TURNS: usize = 8;

impl World {
    /// As `--conflicts both` does, and as a user might.
    pub(super) fn keep_both(&mut self, at: usize) -> Verdict {
        let mut files = self.mounts[at].files.borrow_mut();
        let copies = files.within(COPIES).filter(|(copy, _)| is_open_conflict(copy));
        for (copy, text) in Vec::from_iter(copies.map(|it| (it.0.to_owned(), it.1.clone()))) {
            let beside = format!("conflict-{:.8}", text.hash().to_string());
            let origin = self.setup.origin_of(&copy).expect("it is a copy");
            self.judge.kept_both(at, [origin, &beside], &text, files.text(origin));
            files.flush(&copy);
            files.rename(&copy, &beside);
        }
        drop(files);
        self.judge_disk(at)
    }

    pub(in crate::world) fn end_branch(&mut self) -> Verdict {
        let members: Vec<_> =
            self.used_mounts().into_iter().filter(|at| self.mounts[*at].is_on_branch).collect();
        for sandbox in &mut self.branches.sandboxes {
            sandbox.traps.clear();
            sandbox.flights.iter_mut().for_each(|it| it.fate = None);
        }
        let mut obstacle = None;
        for turn in 0..TURNS {
            obstacle = None;
            for &at in &members {
                self.finish_tasks(at)?;
                // Nobody has it any more.
                if turn > 0 && self.service.forks.is_lost() {
                    self.befall_branch(at, BranchEvent::Discard)?;
                    self.finish_tasks(at)?;
                }
                self.befall(at, Event::Resolve(Choice::ConfirmDeletes))?;
                self.keep_both(at)?;
                self.begin_publishing(at, ".");
                self.finish_tasks(at)?;
                let last = self.publications.last.take().expect("it has ended");
                let is_over =
                    last.verdict == request::Verdict::Done && last.message.contains("nothing");
                obstacle =
                    obstacle.or((!is_over).then(|| format!("mount {at} says: {}", last.message)));
            }
            let left = self.service.shelved().find(|(_, text)| !text.lines().is_empty());
            obstacle = obstacle.or(left.map(|(path, _)| format!("the branch still has {path}")));
            if obstacle.is_none() {
                break;
            }
        }
        obstacle.map_or(Ok(()), |it| Property::Stuck.broken(it))?;
        members.into_iter().try_for_each(|at| {
            self.befall(at, Event::Stop)?;
            (self.mounts[at].is_under_review, self.mounts[at].is_on_branch) = (false, false);
            self.befall(at, Event::Start(Mode::Daemon))
        })
    }

    fn finish_tasks(&mut self, at: usize) -> Verdict {
        let deadline = self.elapsed + Duration::from_secs(400);
        while self.branches.is_busy(at) || self.publications.is_busy(at) {
            if self.elapsed > deadline {
                return Property::Stuck.broken(format!("mount {at} leaves a caller waiting"));
            }
            self.work(0..MOUNTS, Duration::from_millis(400))?;
        }
        Ok(())
    }
}
