//! Judging each change that a mount makes, on the service and on its own disk.

use std::collections::BTreeMap;

use relayfile_state::Hash;
use relayfile_syncer::remote::{Call, Upload};

use super::{Judge, Record, Scene};
use crate::{
    disk::{InodeId, News},
    paths::{are_nested, is_ignored, is_open_conflict, is_private, is_within},
    service::{Author, Change, Mark, Service},
    setup::Given,
    text::{LineId, Text, only_in},
    verdict::{Branch, Property, Verdict},
};

/// What the user had done to a path when a write of it left the mount.
#[derive(Default)]
pub struct Motive {
    act: Option<u64>,
    /// For a delete, where the file is now, if the user renamed it and a mount can tell.
    new_name: Option<String>,
}

impl Judge {
    pub fn motives(
        &mut self,
        scene: Scene<'_>,
        at: usize,
        call: &Call,
    ) -> BTreeMap<String, Motive> {
        if let Call::Write(uploads) = call {
            let offer =
                |it: &Upload| (self.setup.local(&it.path).to_owned(), it.body.held().map(Hash::of));
            self.records[at].offered.extend(uploads.iter().map(offer));
        }
        if let Call::Delete { path, .. } = call {
            self.records[at].offered.insert((self.setup.local(path).to_owned(), None));
        }
        let motive = |remote: &str, is_delete| {
            let path = self.setup.local(remote);
            let act = self.records[at].touched.get(path).copied();
            (
                path.to_owned(),
                Motive { act, new_name: self.new_name(scene, at, path).filter(|_| is_delete) },
            )
        };
        let motives: BTreeMap<_, _> = match call {
            Call::Write(uploads) => uploads.iter().map(|it| motive(&it.path, false)).collect(),
            Call::Delete { path, .. } => [motive(path, true)].into(),
            _ => BTreeMap::new(),
        };
        self.oracle.forgotten.retain(|(by, path)| *by != at || !motives.contains_key(path));
        motives
    }

    /// It has the old file's inode, or is in the mirror with its content.
    fn new_name(&self, scene: Scene<'_>, at: usize, old: &str) -> Option<String> {
        let (record, files) = (&self.records[at], scene.mounts[at].files.borrow());
        let stored = scene.service.text(old).filter(|_| record.vacated.contains(old))?;
        let cover = scene.mounts[at].covered.cover;
        // A move to an excluded name is a delete.
        let is_it = |text: &Text| text.bytes().starts_with(stored.bytes());
        if files.mirrored().any(|(path, text)| is_it(text) && cover.excludes(path)) {
            return None;
        }
        // Once a later file has been sent from there, the inode is no longer that of the stored one.
        let agreed = record
            .agreed
            .get(old)
            .filter(|(mark, _)| scene.service.changes_of(old, *mark).next().is_none());
        let inode = agreed.and_then(|(_, inode)| *inode);
        let mut candidates = files.within("").filter(|(path, text)| {
            let is_shown =
                !is_private(path) || (is_open_conflict(path) && !record.refilled.contains(old));
            let name = self.setup.origin_of(path).unwrap_or(path);
            let is_apart = name != old && !are_nested(name, old);
            is_shown && is_apart && !cover.excludes(name) && !self.may_stay_local(path, text)
        });
        let found = candidates.find(|(path, text)| {
            (*text == stored
                && record.touched.contains_key(*path)
                && !record.outwritten.contains(*path))
                || files.inode(path) == inode
        });
        found.map(|(path, _)| path.to_owned())
    }

    /// Takes in the service's changes since `mark`, which one call or incident made.
    pub fn service_changed(
        &mut self,
        scene: Scene<'_>,
        mark: Mark,
        motives: &BTreeMap<String, Motive>,
    ) -> Verdict {
        self.follow_pending(scene.service);
        for change in scene.service.since(mark) {
            if let Author::Mount(at) = change.by {
                let motive = &motives[&change.path];
                self.note(self.check_prompted(scene.service, at, change, motive));
                self.check_applied_once(at, change, motive)?;
                let named = self.check_named(scene.service, change, motive);
                self.note(named);
                let sent =
                    Text::of(&Vec::from_iter(only_in(change.new.as_ref(), change.old.as_ref())));
                self.oracle.check_unclaimed(scene, at, &change.path, &sent)?;

                self.count_branches(at, change);
            }
            only_in(change.old.as_ref(), change.new.as_ref())
                .for_each(|line| self.oracle.left_again(&change.path, line));
            self.records.iter_mut().for_each(|it| drop(it.forgotten.remove(&change.path)));
            only_in(change.new.as_ref(), None).for_each(|line| self.lines[line].was_stored = true);
            self.service_was_empty |= scene.service.files().next().is_none();
            change.new.iter().try_for_each(|new| self.oracle.check_single(&change.path, new))?;
            if change.by != Author::Reset {
                change.old.iter().try_for_each(|old| self.oracle.check_somewhere(scene, old))?;
            }
        }
        Ok(())
    }

    /// The reply to the call that made the changes since `mark` is on its way, and will not be lost.
    pub fn answered(&mut self, service: &Service, at: usize, mark: Mark) {
        for Change { path, new, .. } in service.since(mark) {
            self.records[at].offered.remove(&(path.clone(), new.as_ref().map(Text::hash)));
        }
    }

    /// Whether the mount has sent this text, and never heard that it was stored.
    pub fn is_unanswered(&self, at: usize, path: &str, text: &Text) -> bool {
        self.records[at].offered.contains(&(path.into(), Some(text.hash())))
    }

    fn check_prompted(
        &self,
        service: &Service,
        at: usize,
        change: &Change,
        motive: &Motive,
    ) -> Verdict {
        let Change { path, old, new, .. } = change;
        // What a service has lost, a mount may give back, or take for its own once a peer has.
        let was_ours = |it: &Change| it.by == change.by && it.new == *old;
        let gives_back =
            service.resets > 0 && (new.is_some() || service.changes_of(path, 0).any(was_ours));
        // A mount whose write went unanswered cannot tell it from a peer's write of the same bytes.
        let lines = old.as_ref().map_or(&[][..], Text::lines);
        let starts = (1..lines.len()).map(|end| Some(Text::of(&lines[..end]).hash()));
        let takes_back = starts
            .chain([old.as_ref().map(Text::hash)])
            .any(|hash| self.records[at].offered.contains(&(path.clone(), hash)));
        if motive.act.is_none() && !gives_back && !takes_back {
            let detail = format!("mount {at} made {path} {new:?}, which its user had left alone");
            return Property::Unprompted.broken(detail);
        }
        let is_new_name = service.changes_of(path, 0).all(|it| it.by == change.by);
        if is_ignored(path, false) && is_new_name {
            return Property::Unprompted
                .broken(format!("mount {at} sent {path}, which is ignored"));
        }
        Ok(())
    }

    fn check_applied_once(&mut self, at: usize, change: &Change, motive: &Motive) -> Verdict {
        let Change { path, old, new, .. } = change;
        let record = &mut self.records[at];
        if record.applied.iter().any(|(other, _, act)| other == path && *act > motive.act) {
            record.overtaken.insert(path.clone());
        }
        // A rename onto a file with the same bytes claims that name by writing them again.
        if old != new
            && !self.records[at].applied.insert((
                path.clone(),
                new.as_ref().map(Text::hash),
                motive.act,
            ))
        {
            return Property::AppliedTwice.broken(format!("mount {at} made {path} {new:?} twice"));
        }
        Ok(())
    }

    fn check_named(&mut self, service: &Service, change: &Change, motive: &Motive) -> Verdict {
        let mut dropped = only_in(change.old.as_ref(), change.new.as_ref());
        let Some(new_name) = &motive.new_name else {
            self.may_leave_service(dropped);
            return Ok(());
        };
        let is_nameless = |line: LineId| {
            let must_stay = self.oracle.is_owed(line) && !self.lines[line].may_leave;
            must_stay && !service.files().any(|(_, text)| text.has(line))
        };
        if !dropped.any(is_nameless) {
            return Ok(());
        }
        Property::Nameless
            .broken(format!("{} became {new_name}, and the service has neither", change.path))
    }

    fn count_branches(&mut self, at: usize, Change { old, new, .. }: &Change) {
        let record = &self.records[at];
        self.reached.extend(record.is_clone.then_some(Branch::CloneWrote));
        for line in only_in(new.as_ref(), old.as_ref()) {
            let line = &self.lines[line];
            self.reached
                .extend((line.has_raced && !line.was_stored).then_some(Branch::CarriedAppend));
        }
    }

    /// A user wrote this line through an open file.
    pub fn logged(&mut self, at: usize, path: &str, line: LineId) {
        self.saved(Author::Mount(at), path, None, Some(&Text::of(&[line])));
        self.lines[line].is_unflushed = true;
    }

    pub fn disk_changed(&mut self, scene: Scene<'_>, at: usize, news: &[News]) -> Verdict {
        for news in news {
            if let News::Raced(path, line) = news {
                self.saved(Author::Mount(at), path, None, Some(&Text::of(&[*line])));
            }
        }
        news.iter().try_for_each(|news| match news {
            News::Dropped(text) => self.oracle.check_somewhere(scene, text),
            News::Placed(path, Some(text)) => {
                let placed = self.check_placed(scene.service, at, path, text);
                self.note(placed.and(self.check_left_alone(scene.service, at, path)));
                match is_open_conflict(path) {
                    true => {
                        let origin = self.setup.origin_of(path).unwrap_or(path);
                        self.oracle.check_unclaimed(scene, at, origin, text)
                    }
                    false => self.oracle.check_single(path, text),
                }
            }
            News::RemovedUsersDir(dir, made) => {
                self.note(self.check_dir_may_go(scene.service, at, dir, *made));
                Ok(())
            }
            News::Raced(_, line) => {
                self.lines[*line].has_raced = true;
                Ok(())
            }
            News::Pinned(path, text) => {
                self.reached.insert(Branch::QuietCopy);
                let Record { forgotten, was_asked, touched, .. } = &self.records[at];
                // A service that one reset has emptied cannot pass for one whose files a peer has deleted.
                if forgotten.get(path) == Some(text)
                    && !was_asked
                    && !touched.contains_key(path)
                    && scene.service.files().next().is_none()
                {
                    let detail =
                        format!("mount {at} quietly removed {path}, which the service had lost");
                    self.note(Property::Unnoticed.broken(detail));
                }
                Ok(())
            }
            News::Failed => {
                self.reached.insert(Branch::DiskError);
                Ok(())
            }
            // A file that the mount has taken away, as by an eviction, is no delete of its user's.
            News::Placed(path, None) => {
                let last = scene.service.changes_of(path, 0).last();
                if let Some(Change { by: Author::Reset, old: Some(lost), .. }) = last
                    && scene.service.resets == 1
                    && scene.service.files().next().is_none()
                    && scene.service.since(0).last().is_some_and(|it| it.by == Author::Reset)
                {
                    self.records[at].forgotten.insert(path.clone(), lost.clone());
                }
                if self.may_refetch {
                    self.records[at].agreed.entry(path.clone()).and_modify(|it| it.1 = None);
                }
                Ok(())
            }
        })
    }

    fn check_placed(&mut self, service: &Service, at: usize, path: &str, text: &Text) -> Verdict {
        self.records[at].forgotten.remove(path);
        // What the mount has brought to a path once more, it may send once more.
        self.records[at]
            .applied
            .retain(|(other, hash, _)| other != path || *hash != Some(text.hash()));
        // Whichever file was renamed away from here, it is not this one.
        self.records[at]
            .agreed
            .entry(path.into())
            .and_modify(|(_, inode)| *inode = inode.and(Some(InodeId::MAX)));
        if !is_open_conflict(path) {
            return Ok(());
        }
        self.reached.insert(Branch::ConflictCopy);
        // A new file that has lost a conflict can pass for a deleted one that had its inode.
        let may_restore = std::mem::replace(&mut self.records[at].has_had_conflict, true)
            && self.setup.is(Given::ReusedInodes);
        self.records[at].outwritten.extend(self.setup.origin_of(path).map(String::from));
        let record = &self.records[at];
        let had_rival = |path: &String| self.had_rival(service, at, path);
        // The version that it gave way to may be back because a peer has taken its new name.
        let winner = self.setup.origin_of(path).and_then(|origin| service.text(origin));
        let lines = text.lines().iter().chain(winner.into_iter().flat_map(Text::lines));
        let mut places = lines.flat_map(|line| self.oracle.paths(*line));
        let crossed_rename = !record.vacated.is_empty() && record.vacated.iter().any(had_rival);
        // After a death amid an eviction, nothing tells an edit of the file from a new one in its place.
        let crossed_eviction = self.may_refetch && self.reached.contains(&Branch::DiedMidway);
        // A restore is a rival of whoever has the file open, or saves it in that instant.
        let is_sudden =
            |line: &LineId| self.lines[*line].is_unflushed || self.lines[*line].has_raced;
        let crossed_restore = self.setup.is(Given::History) && text.lines().iter().any(is_sudden);
        if self.shaken
            || crossed_restore
            || crossed_eviction
            || self.has_denials
            || self.has_withdrawals
            || text.lines().is_empty()
            || crossed_rename
            || may_restore
            || places.any(had_rival)
        {
            return Ok(());
        }
        Property::NeedlessConflict.broken(format!("mount {at} was the only writer, yet has {path}"))
    }

    /// Whether somebody else has changed the path since the mirror last agreed with the service on it.
    fn had_rival(&self, service: &Service, at: usize, path: &str) -> bool {
        let record = &self.records[at];
        let agreed = record.agreed.get(path).map_or(0, |(mark, _)| *mark);
        record.overtaken.contains(path)
            || service.changes_of(path, agreed).any(|change| change.by != Author::Mount(at))
    }

    /// The mount has put a file at the path. Where its user has been at work, that takes a cause.
    fn check_left_alone(&self, service: &Service, at: usize, path: &str) -> Verdict {
        let touched = &self.records[at].touched;
        let has_cause = self.shaken
            || self.has_denials
            || self.has_withdrawals
            || self.may_refetch
            || self.setup.is(Given::History)
            || self.records[at].has_had_conflict
            || [Branch::HeldLocal, Branch::QuietCopy].iter().any(|it| self.reached.contains(it))
            || touched.keys().any(|other| self.had_rival(service, at, other));
        if has_cause || !touched.contains_key(path) {
            return Ok(());
        }
        Property::Undone.broken(format!("mount {at} was the only writer, yet placed {path}"))
    }

    /// A directory that a user made, or works in, may go only to make room for a file.
    /// One that is made where the service has had files already is the service's.
    fn check_dir_may_go(
        &self,
        service: &Service,
        at: usize,
        dir: &str,
        made: Option<Mark>,
    ) -> Verdict {
        if service.since(0)[..made.unwrap_or(0)].iter().any(|change| is_within(&change.path, dir)) {
            return Ok(());
        }
        let files = service.since(0).iter().map(|change| change.path.as_str());
        if files.chain(self.gap_destinations(at)).any(|file| is_within(dir, file)) {
            return Ok(());
        }
        Property::DirectoryRemoved.broken(format!("mount {at} removed {dir}, which was its user's"))
    }
}
