//! Judging a sandbox on a branch, for which a line is stored once the branch or the workspace has it.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use relayfile_syncer::request::{self, Goal, Outcome};

use super::{Judge, Scene};
use crate::{
    paths::is_open_conflict,
    service::{Author, Mark, Service},
    text::{LineId, Text, only_in},
    verdict::{Branch, Property, Verdict},
};

/// Any goal renews a branch that has less than half its fortnight left.
const LEAST_LIFE: SignedDuration = SignedDuration::from_hours(7 * 24);

type Lines = BTreeSet<(String, LineId)>;

/// A goal that has yet to be answered.
#[derive(Clone)]
pub struct Pending {
    goal: Goal,
    when: (Mark, Timestamp),
    /// The mirror's lines that have not been stored since it was asked for.
    unstored: Lines,
    /// The lines that the branch has shown all that while.
    shown: Lines,
}

fn lines<'a>(files: impl Iterator<Item = (&'a str, &'a Text)>) -> Lines {
    files.flat_map(|(path, text)| text.lines().iter().map(|it| (path.to_owned(), *it))).collect()
}

fn stored(service: &Service) -> Lines {
    let mut shelved = lines(service.shelved());
    shelved.retain(|(_, line)| !service.forks.late.contains(line));
    &shelved | &lines(service.files())
}

impl Judge {
    pub fn ask_on_branch(&mut self, scene: Scene<'_>, at: usize, goal: Goal, now: Timestamp) {
        let (shown, when) = (lines(scene.service.shown()), (scene.service.mark(), now));
        let unstored = &lines(scene.mounts[at].files.borrow().mirrored()) - &stored(scene.service);
        self.records[at].pending = Some(Pending { goal, when, unstored, shown });
    }

    /// For after any change of the service.
    pub(super) fn follow_pending(&mut self, service: &Service) {
        for pending in self.records.iter_mut().filter_map(|it| it.pending.as_mut()) {
            pending.unstored = &pending.unstored - &stored(service);
            pending.shown = &pending.shown & &lines(service.shown());
        }
    }

    /// The branch had these texts, and may not have them now.
    pub fn forks_changed(
        &mut self,
        scene: Scene<'_>,
        before: &[Text],
        is_disaster: bool,
    ) -> Verdict {
        self.follow_pending(scene.service);
        for text in before.iter().filter(|old| !scene.service.shelved().any(|it| it.1 == *old)) {
            if is_disaster {
                self.oracle.destroyed(scene, text);
            }
            self.oracle.check_somewhere(scene, text)?;
        }
        scene.service.shelved().try_for_each(|(path, text)| self.oracle.check_single(path, text))
    }

    /// A user has given a conflict copy a name of its own.
    pub fn kept_both(
        &mut self,
        at: usize,
        [origin, path]: [&str; 2],
        copy: &Text,
        file: Option<&Text>,
    ) {
        let (by, moved) = (Author::Mount(at), Text::of(&Vec::from_iter(only_in(Some(copy), file))));
        self.oracle.renamed(by, [origin, path], &moved, None);
        self.oracle.saved(by, path, Some(&moved), Some(copy));
        self.touch(at, path);
    }

    pub fn check_on_branch(&mut self, scene: Scene<'_>, at: usize, outcome: &Outcome) -> Verdict {
        let pending = self.records[at].pending.take().expect("it was asked");
        let Pending { goal, when: (mark, asked), unstored, shown } = pending;
        if outcome.verdict != request::Verdict::Done {
            return Ok(());
        }
        let said = format!("mount {at} answered {goal:?} with \"{}\"", outcome.message);
        if outcome.branch.as_ref().and_then(|it| it.expires_at) < Some(asked + LEAST_LIFE) {
            return Property::FalseFlush.broken(format!("{said}, and did not renew it"));
        }
        let files = scene.mounts[at].files.borrow();
        let is_named = |path: &str| outcome.warnings.iter().any(|it| it.path == path);
        let is_in_conflict =
            |line| files.within("").any(|it| is_open_conflict(it.0) && it.1.has(line));
        let is_lenient = goal != Goal::Flush { strict: true };
        for (path, line) in unstored {
            // A drain asks the service nothing about what was sent.
            let is_left_out = (goal == Goal::Drain && self.lines[line].was_stored)
                || (is_lenient && is_in_conflict(line))
                || is_named(&path);
            if !is_left_out {
                let flushed =
                    self.oracle.check_flushed(scene, (at, mark), (&path, line, usize::MAX), false);
                flushed.or_else(|it| it.property.broken(format!("{said}, but {}", it.detail)))?;
            }
        }
        if !matches!(goal, Goal::Reconcile { .. }) {
            return Ok(());
        }
        self.reached.extend(scene.service.shelved().next().map(|_| Branch::Loaded));
        let is_lacking = |(path, line): &(String, LineId)| {
            self.oracle.is_owed_at(*line, path)
                && !self.records[at].touched.contains_key(path)
                && !files.text(path).is_some_and(|text| text.has(*line))
                && !is_in_conflict(*line)
                && !is_named(path)
        };
        match shown.into_iter().find(is_lacking) {
            Some((path, line)) => {
                Property::FalseReady.broken(format!("{said}, without line {line} of {path}"))
            }
            None => Ok(()),
        }
    }
}
