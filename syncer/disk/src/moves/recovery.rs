//! A placement that takes more than one step is written down first, so that the start after a crash
//! can finish it. Otherwise an empty path would pass for a delete, and half a file for an edit.

use std::io::{self, Write};

use nix::{errno::Errno, fcntl::OFlag, sys::stat::fstat};
use relayfile_state::RelPath;
use serde::{Deserialize, Serialize};

use super::{Moves, Place, look, name_to_keep, open, read, remove, rename_among_ours, split};
use crate::{Root, access::Access};

/// Follows the staged file's name, and gives the version of the format.
const SUFFIX: &str = "-plan-v1";

#[derive(Serialize, Deserialize)]
pub struct Plan {
    path: String,
    /// Where in the temporary directory the old file goes.
    displaced: Option<String>,
}

impl Plan {
    pub fn new(to: &Place<'_>, displaced: Option<&str>) -> Self {
        Self { path: to.path.into(), displaced: displaced.map(Into::into) }
    }
}

impl Moves {
    pub(super) fn with_plan(
        &self,
        staged: &str,
        plan: Plan,
        steps: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<()> {
        let name = format!("{staged}{SUFFIX}");
        let at = (&self.temporary, name.as_str());
        let text = serde_json::to_vec(&plan)?;
        let written = Access::private().create(at)?.write_all(&text);
        let outcome = written.and_then(|()| steps());
        // One that stays is harmless without its staged file, and the next start removes it.
        remove(at).ok();
        outcome
    }

    /// Finishes what an earlier process planned for a staged file, if it had begun.
    pub fn finish(&self, root: &Root, staged: &str) -> io::Result<()> {
        // No step is taken before the plan is whole.
        let Some(Plan { path, displaced }) = self.plan_for(staged) else { return Ok(()) };
        let aside = displaced.as_deref().map(|name| (&self.temporary, name));
        if aside.map(look).transpose()?.is_some_and(|found| found.is_none()) {
            return Ok(());
        }
        let placed = root.dir(split(&path).0.as_ref()).map_err(io::Error::from).and_then(|dir| {
            let to = Place { dir, path: &path };
            match self.claim(staged, &to) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                    self.complete(staged, &to)
                }
                claimed => claimed,
            }
        });
        // The old file's name says that its bytes live on in the new one, which now they may not.
        if let (Err(_), Some(aside)) = (placed, aside) {
            rename_among_ours(aside, (&self.temporary, &name_to_keep(&path)))?;
        }
        Ok(())
    }

    /// Whoever can write in the mirror can write a plan, so it may name only an ordinary path.
    fn plan_for(&self, staged: &str) -> Option<Plan> {
        let file = open((&self.temporary, &format!("{staged}{SUFFIX}")), OFlag::O_RDONLY).ok()?;
        let plan: Plan = serde_json::from_slice(&read(&file).ok()?).ok()?;
        let is_a_name = plan.displaced.as_ref().is_none_or(|name| !name.contains('/'));
        (RelPath::new(&plan.path).is_ok() && is_a_name).then_some(plan)
    }

    /// Succeeds if the file at `to` is the staged one, or a copy that was cut short and is now whole.
    fn complete(&self, staged: &str, to: &Place<'_>) -> io::Result<()> {
        let source = open((&self.temporary, staged), OFlag::O_RDONLY)?;
        let (whole, found) = (read(&source)?, read(&open(to.at(), OFlag::O_RDONLY)?)?);
        let rest = whole.strip_prefix(&found[..]).ok_or(Errno::EEXIST)?;
        if rest.is_empty() {
            return Ok(());
        }
        let copy = open(to.at(), OFlag::O_WRONLY | OFlag::O_APPEND)?;
        // A second link could lead to a file elsewhere.
        if !self.must_copy() || fstat(&copy)?.st_nlink > 1 {
            return Err(Errno::EEXIST.into());
        }
        Access::of(&source)?.fill(copy, rest).map(drop)
    }
}
