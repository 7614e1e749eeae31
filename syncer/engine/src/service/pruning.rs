//! Which directories a listing enters, and which events count, in a mirror that is lazy or excludes some.

use relayfile_state::RelPath;

use super::{Intake, listing::Complete};
use crate::bootstrap::Reach;

impl Intake<'_> {
    /// Tells the pass what to do with each directory that it has come to.
    pub(super) fn guide_listing(&mut self) {
        for remote_dir in self.service.listing.take_forks() {
            let dir = match self.names.local(&remote_dir) {
                _ if remote_dir == self.config.root.as_str() => Some(RelPath::root()),
                placed => placed.and_then(Result::ok),
            };
            match dir {
                // Its files have no place on disk, and are to be named for that.
                None => self.service.listing.descend(&remote_dir, Reach::Tree),
                Some(dir) if self.scope.excludes_dir(&dir) => {
                    self.service.frontier.withhold(dir.parent());
                    self.service.listing.leave_out(None);
                }
                Some(dir) => match self.reach_into(&dir) {
                    Some(reach) => self.service.listing.descend(&remote_dir, reach),
                    None => self.service.listing.leave_out(Some(dir)),
                },
            }
        }
    }

    /// What has been seen of a lazy directory is listed again, and no more of it.
    fn reach_into(&self, dir: &RelPath) -> Option<Reach> {
        // With no feed, nothing else shows that the token may read the root.
        let is_proof = dir.is_root() && self.service.feed.is_closed();
        let is_whole = match self.scope.is_lazy_dir(dir) {
            true if self.is_unseen(dir) => return is_proof.then_some(Reach::Children),
            true => {
                self.service.listing.listed_at().is_some()
                    && self.service.frontier.lacks(dir, Reach::Tree).is_none()
            }
            false => true,
        };
        Some(if is_whole && !self.scope.forks_at(dir) { Reach::Tree } else { Reach::Children })
    }

    fn is_unseen(&self, dir: &RelPath) -> bool {
        self.paths.below(dir).all(|(_, row)| row.is_spent())
            && !self.service.frontier.is_below(dir)
            && !self.scope.has_pins_below(dir)
    }

    pub(super) fn take_frontier(&mut self, pass: &Complete) {
        self.service.frontier.set_unseen_files(pass.unseen_files);
        for dir in self.service.frontier.replace(&pass.unlisted) {
            self.outlet.changed(&dir);
        }
    }

    /// Whether an event about the file is to be taken. If not, a listing will show what it did.
    pub(super) fn follows(&mut self, file: &RelPath, deleted: bool) -> bool {
        let is_known = !self.paths.row(file).is_spent() || self.paths.sight(file).seen > 0;
        // A listing that is under way may have passed the file already.
        if is_known
            || !self.scope.prunes()
            || self.service.listing.walker().is_some()
            || self.service.peeks.is_running_over(file)
            || self.scope.is_pinned(file)
            || (file.parent().is_root() && !self.scope.is_lazy(file))
            || self.scope.fetches_announced(file)
        {
            return true;
        }
        if self.service.frontier.above(file).is_some() {
            if deleted {
                self.service.frontier.count_off();
            }
        } else {
            let is_new = |dir: &RelPath| self.scope.is_lazy_dir(dir) && self.is_unseen(dir);
            let is_unlisted = |dir: &RelPath| is_new(dir) && !self.service.peeks.is_running_in(dir);
            let Some(dir) = file.ancestors().take_while(is_unlisted).last() else { return true };
            if !deleted {
                self.service.frontier.close(&dir);
            }
        }
        self.outlet.changed(file);
        false
    }

    /// Whether the file is excluded. If so, no export may take the directory that has it.
    pub(super) fn withholds(&mut self, file: &RelPath) -> bool {
        let is_excluded = self.scope.excludes(file);
        if is_excluded {
            let top = file.ancestors().take_while(|dir| self.scope.excludes_dir(dir)).last();
            let holder = top.as_ref().unwrap_or(file).parent();
            // Its directory's listing will say so, and until then no export takes it.
            if self.service.frontier.above(file).is_none()
                || self.service.peeks.is_running_over(file)
                || self.service.listing.walker().is_some()
            {
                self.service.frontier.withhold(holder);
            }
        }
        is_excluded
    }
}
