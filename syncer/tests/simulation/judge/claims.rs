//! Judging what a mount says: that it is ready, that a goal is reached, that deletes must be held, and
//! that a file is not there.
//!
//! A claim must be true of each file as the service had it at some moment between the question and the
//! answer. A file that the answer names as left out is no lie.

use std::collections::BTreeSet;

use relayfile_state::report::Report;
use relayfile_syncer::request::{self, Goal, Outcome};

use super::{Judge, Scene};
use crate::{
    paths::{COPIES, ancestors, are_nested, is_open_conflict, is_within},
    service::{Author, Mark, Service},
    text::LineId,
    verdict::{Branch, Property, Verdict},
};

/// So few deletes are never held.
const FEW: usize = 20;

/// A goal, and how things stood when it was asked for.
pub struct Asked {
    pub goal: Goal,
    mark: Mark,
    acts: u64,
    /// The lines that the mirror's files had, each with how many paths users had given it.
    saved: Vec<(String, LineId, usize)>,
}

impl Judge {
    pub fn ask(&self, scene: Scene<'_>, at: usize, goal: Goal) -> Asked {
        let files = scene.mounts[at].files.borrow();
        let sendable = files.mirrored().filter(|(path, text)| !self.may_stay_local(path, text));
        let lines =
            sendable.flat_map(|(path, text)| text.lines().iter().map(move |it| (path, *it)));
        let saved = lines
            .map(|(path, line)| (path.to_owned(), line, self.oracle.paths(line).count()))
            .collect();
        Asked { goal, mark: scene.service.mark(), acts: self.acts, saved }
    }

    pub fn check_ready(
        &self,
        scene: Scene<'_>,
        at: usize,
        since: Mark,
        report: &Report,
    ) -> Verdict {
        let named = report.skipped_paths.iter().map(|note| self.setup.local(&note.path));
        let named = named.chain(scene.left_out(at, None)).collect();
        // A file whose removal is held is on the disk on purpose.
        let holds = report.held_deletes.remote > 0;
        let mut wrong = self.wrong_paths(scene, at, since, named).into_iter();
        let is_leaving = |path: &String| {
            scene.service.states(path, since).any(|it| it.is_none())
                || scene.service.refusals.reads.iter().any(|top| is_within(path, top))
        };
        match wrong.find(|path| !(holds && is_leaving(path))) {
            Some(path) => {
                Property::FalseReady.broken(format!("mount {at} is ready, with {path} wrong"))
            }
            None => Ok(()),
        }
    }

    /// `strays` is how many calls of this mount a proxy has answered with 404.
    pub fn check_answer(
        &mut self,
        scene: Scene<'_>,
        at: usize,
        asked: &Asked,
        outcome: &Outcome,
        strays: u32,
    ) -> Verdict {
        let Asked { goal, mark, .. } = asked;
        let said = format!("mount {at} answered {goal:?} with \"{}\"", outcome.message);
        match outcome.verdict {
            request::Verdict::Done => {}
            request::Verdict::Unfinished => return Ok(()),
            _ if !outcome.paths.is_empty() || strays > 1 => return Ok(()),
            _ => return Property::FalseFailure.broken(said),
        }
        let named = outcome.warnings.iter().map(|note| note.path.as_str());
        let named: Vec<_> = named.chain(scene.left_out(at, Some(goal))).collect();
        let is_asked_for = |path: &String| match goal {
            Goal::Paths(tops) => {
                let is_there = scene.service.states(path, *mark).all(|state| state.is_some());
                is_there && tops.iter().any(|top| is_within(path, top.as_str()))
            }
            _ => true,
        };
        if matches!(goal, Goal::Reconcile { .. } | Goal::Paths(_))
            && let Some(path) =
                self.wrong_paths(scene, at, *mark, named.clone()).into_iter().find(is_asked_for)
        {
            return Property::FalseReady.broken(format!("{said}, with {path} wrong"));
        }
        if matches!(goal, Goal::Paths(_)) {
            self.reached.insert(Branch::PathsFetched);
            return Ok(());
        }
        if matches!(goal, Goal::Reconcile { .. }) && scene.mounts[at].is_under_review {
            return Ok(());
        }
        self.check_lines_sent(scene, at, asked, &named)
            .or_else(|fault| fault.property.broken(format!("{said}, but {}", fault.detail)))?;
        if let Some(path) = self.unsent_delete(scene, at, asked) {
            return Property::FalseFlush.broken(format!("{said}, with {path} not deleted"));
        }
        let is_flush = matches!(goal, Goal::Flush { .. });
        self.reached
            .extend((is_flush && scene.service.resets > 0).then_some(Branch::FlushedAfterReset));
        Ok(())
    }

    /// The paths that the user has left alone, and that are in no state the service has had since `mark`.
    fn wrong_paths(
        &self,
        scene: Scene<'_>,
        at: usize,
        mark: Mark,
        named: Vec<&str>,
    ) -> Vec<String> {
        let files = scene.mounts[at].files.borrow();
        let paths: BTreeSet<_> =
            scene.service.files().chain(files.mirrored()).map(|it| it.0).collect();
        let is_wrong = |path: &&str| {
            let local = files.text(path);
            !self.records[at].touched.contains_key(*path)
                && !scene.service.states(path, mark).any(|remote| remote == local)
                && !named.iter().any(|top| !top.is_empty() && is_within(path, top))
        };
        paths.into_iter().filter(is_wrong).map(String::from).collect()
    }

    /// Asks the oracle about each line that the answer speaks of.
    fn check_lines_sent(
        &mut self,
        scene: Scene<'_>,
        at: usize,
        asked: &Asked,
        named: &[&str],
    ) -> Verdict {
        let (mount, files) = (&scene.mounts[at], scene.mounts[at].files.borrow());
        for (path, line, given) in &asked.saved {
            let is_in_conflict =
                files.within(COPIES).any(|it| is_open_conflict(it.0) && it.1.has(*line));
            // A drain asks the service nothing, so it speaks only of what was sent.
            let is_left_out = (asked.goal == Goal::Drain && self.lines[*line].was_stored)
                || (is_in_conflict && asked.goal != Goal::Flush { strict: true })
                || named.contains(&path.as_str())
                || mount.covered.cover.excludes(path)
                // Its user has taken it away since, and its return is a later save.
                || self.records[at].withheld.get(&(path.clone(), *line)) > Some(&asked.acts)
                || files.text(path).is_some_and(|text| self.may_stay_local(path, text));
            if !is_left_out {
                let is_changed = self.records[at].touched.get(path) > Some(&asked.acts);
                self.oracle.check_flushed(
                    scene,
                    (at, asked.mark),
                    (path, *line, *given),
                    is_changed,
                )?;
            }
        }
        Ok(())
    }

    fn unsent_delete(&self, scene: Scene<'_>, at: usize, asked: &Asked) -> Option<&String> {
        let record = &self.records[at];
        let earlier = record.touched.iter().filter(|(_, act)| **act <= asked.acts);
        earlier.map(|(path, _)| path).find(|path| {
            let is_renamed = record.vacated.contains(*path);
            let is_overtaken = is_renamed && self.acts > asked.acts;
            self.awaits_delete(scene, at, path) && !is_overtaken
        })
    }

    /// Whether the user has removed the very version that the service still has.
    pub(super) fn awaits_delete(&self, scene: Scene<'_>, at: usize, path: &str) -> bool {
        let Some((mark, Some(_))) = self.records[at].agreed.get(path) else { return false };
        let files = scene.mounts[at].files.borrow();
        // A file that may have been renamed to a name that a peer has taken keeps its old one.
        let is_displaced = |text| {
            self.records[at].vacated.contains(path) && scene.service.text(path) == Some(text)
        };
        let has_conflict =
            files.within(".relay").any(|it| is_open_conflict(it.0) || is_displaced(it.1));
        self.records[at].touched.contains_key(path)
            && !self.records[at].overtaken.contains(path)
            && !self.has_denials
            && !has_conflict
            && !scene.mounts[at].covered.cover.excludes(path)
            && files.text(path).is_none()
            && scene.service.changes_of(path, *mark).next().is_none()
    }

    /// A service that has no files left may as well have forgotten them, however few they were.
    pub fn check_report(&mut self, service: &Service, at: usize, report: &Report) {
        let held = report.held_deletes;
        self.reached.extend((report.counters.merges > 0).then_some(Branch::Merge));
        self.reached.extend((held.local > 0).then_some(Branch::HeldLocal));
        self.reached.extend((held.remote > 0).then_some(Branch::HeldRemote));
        let may_have_forgotten = service.resets > 0
            || (self.service_was_empty && (self.deletions > 0 || self.may_refetch));
        if self.deletions > FEW || (held.local == 0 && (held.remote == 0 || may_have_forgotten)) {
            return;
        }
        let detail = format!("mount {at} has {held:?}, after {} deletes", self.deletions);
        self.note(Property::NeedlessHold.broken(detail));
    }

    /// The FUSE face has shown nothing at `top`, nor below it.
    pub fn check_hidden(&self, scene: Scene<'_>, at: usize, top: &str) -> Verdict {
        match self.must_show(scene, at).into_iter().find(|path| is_within(path, top)) {
            Some(path) => Property::Hidden.broken(format!("mount {at} does not show {path}")),
            None => Ok(()),
        }
    }

    /// The files that have been on the service since before the mount began, under their present names.
    pub fn must_show(&self, scene: Scene<'_>, at: usize) -> Vec<String> {
        let (record, service) = (&self.records[at], scene.service);
        let Some(born) = record.born.filter(|_| !self.shaken) else { return Vec::new() };
        let is_steady = |path: &str| service.states(path, born).all(|state| state.is_some());
        let is_untouched_since = |path: &str, act: u64| {
            let touches = ancestors(path).chain([path]).filter_map(|it| record.touched.get(it));
            let below = record.touched.keys().map(String::as_str);
            let mut others = service.since(0).iter().map(|it| it.path.as_str()).chain(below);
            touches.max().is_none_or(|last| *last <= act) && !others.any(|it| are_nested(it, path))
        };
        let unmoved = service.files().map(|(path, _)| (path, path, 0));
        let moved =
            record.gap_moves.iter().map(|(to, (from, act))| (to.as_str(), from.as_str(), *act));
        let is_undeleted = |path: &str| {
            !service.changes_of(path, born).any(|it| it.new.is_none() && it.by != Author::Mount(at))
        };
        let shown = unmoved.chain(moved).filter(|(path, source, act)| {
            ![path, source].iter().any(|it| scene.mounts[at].covered.cover.excludes(it))
                && is_steady(source)
                && is_undeleted(path)
                && is_untouched_since(path, *act)
        });
        shown.map(|(path, ..)| path.to_owned()).collect()
    }
}
