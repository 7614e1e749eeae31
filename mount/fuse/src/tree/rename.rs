//! Renaming. What is on the disk moves there, and gaps move in the engine.
//!
//! A call that fails or is interrupted must have moved nothing. So the engine first does all that can
//! wait or fail, and gives a ticket; the disk is next; and the ticket's commit can no longer fail. The
//! kernel keeps both directories locked, so no other call sees the steps in between.

use fuser::INodeNo;
use nix::{
    errno::Errno,
    fcntl::{RenameFlags, renameat2},
    unistd::UnlinkatFlags,
};
use relayfile_state::RelPath;

use super::{Tree, synced_name};
use crate::{
    call::{Call, Fault, Result},
    nodes::Name,
};

/// A rename, in the kernel's names and in the engine's.
struct Move<'a> {
    from: &'a Name,
    to: &'a Name,
    source: RelPath,
    target: RelPath,
    flags: RenameFlags,
}

impl Tree {
    pub fn rename(&self, call: &Call, from: &Name, to: &Name, flags: RenameFlags) -> Result<()> {
        if !(RenameFlags::RENAME_NOREPLACE | RenameFlags::RENAME_EXCHANGE).contains(flags) {
            return Err(Errno::EINVAL.into());
        }
        self.check_writable(&self.path_at(from)?)?;
        self.check_writable(&self.path_at(to)?)?;
        [from, to].iter().for_each(|at| self.occupy(call, at.parent));
        if self.gaps_at(from)?.is_none() && self.gaps_at(to)?.is_none() {
            return self.rename_on_disk(from, to, flags);
        }
        call.leave_dispatcher()?;
        if flags.contains(RenameFlags::RENAME_EXCHANGE) {
            self.exchange(call, from, to)
        } else {
            self.replace(call, from, to, flags)
        }
    }

    /// The engine cannot swap, so one side steps aside.
    fn exchange(&self, call: &Call, first: &Name, second: &Name) -> Result<()> {
        let aside = Name::new(first.parent, format!(".exchange-{}", self.known(first)?.0).as_ref());
        let step = |from, to| self.replace(call, from, to, RenameFlags::RENAME_NOREPLACE);
        step(first, &aside)?;
        let moved = step(second, first);
        step(&aside, if moved.is_ok() { second } else { first })?;
        moved
    }

    fn replace(&self, call: &Call, from: &Name, to: &Name, flags: RenameFlags) -> Result<()> {
        let ino = self.known(from)?;
        let Some(source) = self.gaps_at(from)? else {
            return self.move_file(call, from, to, flags);
        };
        match (synced_name(&self.path_at(to)?), self.is_directory(ino)) {
            (Some(target), true) => {
                self.check_empty(call, to)?;
                self.move_with_gaps(call, Move { from, to, source, target, flags })
            }
            (Some(target), false) => {
                self.move_with_gaps(call, Move { from, to, source, target, flags })
            }
            // No gap can be where the service has no name. On EXDEV, `mv` copies and so fetches.
            (None, true) => Err(Errno::EXDEV.into()),
            (None, false) => {
                self.hydrate(call, ino)?;
                self.move_file(call, from, to, flags)
            }
        }
    }

    /// Moves something that is wholly on the disk to a name that may be a gap.
    fn move_file(&self, call: &Call, from: &Name, to: &Name, flags: RenameFlags) -> Result<()> {
        self.check_no_gaps(call, to)?;
        let Some(target) = self.gaps_at(to)? else { return self.rename_on_disk(from, to, flags) };
        let source = RelPath::from_path(&self.path_at(from)?).unwrap_or_else(|_| target.clone());
        self.move_with_gaps(call, Move { from, to, source, target, flags })
    }

    fn move_with_gaps(
        &self,
        call: &Call,
        Move { from, to, source, target, flags }: Move,
    ) -> Result<()> {
        let ticket = call.ask(&source, self.engine.prepare_move(source.clone(), target))?;
        if ticket.is_gap {
            self.rename_gap(from, to, flags)?;
        } else {
            self.rename_on_disk(from, to, flags)?;
        }
        call.commit(&source, self.engine.commit_move(ticket))
    }

    /// A gap is not on the disk, but what it replaces may be.
    fn rename_gap(&self, from: &Name, to: &Name, flags: RenameFlags) -> Result<()> {
        if !flags.contains(RenameFlags::RENAME_NOREPLACE) {
            match self.remove(to, UnlinkatFlags::NoRemoveDir) {
                Ok(()) | Err(Fault::Errno(Errno::ENOENT)) => {}
                Err(fault) => return Err(fault),
            }
        }
        let _paths = self.paths.write();
        self.nodes.lock().rename(from, to, false);
        Ok(())
    }

    /// Refuses a directory with any entry. Asking for its gaps puts its subdirectories on the disk.
    fn check_empty(&self, call: &Call, at: &Name) -> Result<()> {
        self.check_no_gaps(call, at)?;
        match self.directory_at(at) {
            Some(dir) if !self.names_on_disk(dir)?.is_empty() => Err(Errno::ENOTEMPTY.into()),
            _ => Ok(()),
        }
    }

    fn rename_on_disk(&self, from: &Name, to: &Name, flags: RenameFlags) -> Result<()> {
        let _paths = self.paths.write();
        let root = &self.engine.root;
        let (source, target) =
            (root.dir(&self.path(from.parent)?)?, root.dir(&self.path(to.parent)?)?);
        renameat2(source, &*from.name, target, &*to.name, flags)?;
        let is_swap = flags.contains(RenameFlags::RENAME_EXCHANGE);
        self.note_removal(from);
        if is_swap {
            self.note_removal(to);
        }
        self.nodes.lock().rename(from, to, is_swap);
        Ok(())
    }

    /// The engine's name for a gap, or for a directory that may hold gaps.
    fn gaps_at(&self, at: &Name) -> Result<Option<RelPath>> {
        let Some(ino) = self.nodes.lock().child(at) else { return Ok(None) };
        if self.is_directory(ino) {
            Ok(self.gap_path(&self.path_at(at)?))
        } else {
            self.unfetched(ino)
        }
    }

    fn known(&self, at: &Name) -> Result<INodeNo> {
        Ok(self.nodes.lock().child(at).ok_or(Errno::ENOENT)?)
    }
}
