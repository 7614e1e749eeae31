//! Conflicts that outlive the sandbox: the local version is put beside the file, and so is sent.

use std::io;

use relayfile_engine::custody::{self, Backup, Hashed, Unlinked};
use relayfile_state::{MAX_NAME_BYTES, RelPath, changes::Verb};

use super::{Conflicts, Mirror, unfinished};
use crate::{
    engine::Engine,
    local::{Directory, Disk},
    policy::{Subject, holds_private_key},
    providers,
    remote::off_runtime,
    request::{Conflict, Outcome, Verdict},
};

/// Of the local version's hash, which tells one conflict on a file from another.
const HASH_DIGITS: usize = 8;
const MAX_EXTENSION_BYTES: usize = 16;

impl Mirror {
    /// Settles them on this side, like [`Mirror::resolve`].
    pub async fn keep_both(&self, conflicts: Vec<Conflict>) -> Outcome {
        let _turn = self.shared.moved_copies.lock().await;
        let open = match self.unresolved().await {
            Ok(unresolved) => unresolved.conflicts,
            Err(why) => return unfinished(why),
        };
        // Somebody else may have just settled some.
        for conflict in conflicts.into_iter().filter(|it| open.binary_search(it).is_ok()) {
            let moved = self.move_beside(conflict).await;
            if moved.verdict != Verdict::Done {
                return moved;
            }
        }
        Outcome::new(Verdict::Done, "both versions are kept".into())
    }

    /// For every conflict with a peer. Returns how many copies this run has moved.
    pub(super) async fn keep_both_of_all(&self, policy: Conflicts) -> u64 {
        let mut moves = self.shared.moved_copies.lock().await;
        let open = self.unresolved().await.unwrap_or_default().conflicts;
        for conflict in open.into_iter().filter(|conflict| !conflict.is_invalid()) {
            if policy == Conflicts::Teardown
                && let Some(why) = self.harm_of_a_copy(&conflict.path).await
            {
                tracing::warn!("the local version of {} is not stored: {why}", conflict.path);
                continue;
            }
            let Outcome { verdict, message, .. } = self.move_beside(conflict).await;
            *moves += u64::from(verdict == Verdict::Done);
            tracing::warn!("{message}");
        }
        *moves
    }

    /// Why a new file beside `path` should not be made unless somebody asks for it.
    async fn harm_of_a_copy(&self, path: &RelPath) -> Option<String> {
        let remote_path = self.config().root.join(path.as_str());
        let is_unsent = self.safeguards().review && self.shared.branch.is_none();
        if is_unsent || !self.config().sync_mode.pushes() {
            return Some("this mirror sends nothing by itself".into());
        }
        if providers::takes_commands(&remote_path) {
            return Some("a new file there is a command to a provider".into());
        }
        let stored = match &self.shared.repository {
            Some(repository) => repository.look_up(&remote_path).await,
            None => remote_path,
        };
        match self.client().has_permissions(&stored).await {
            Ok(has) => has.then(|| "a copy would lack the file's own permissions".into()),
            Err(failure) => Some(format!("cannot tell who may read the file: {failure}")),
        }
    }

    /// Keeps both sides of each conflict as it arises, until the engine stops.
    pub(super) async fn keep_both_from_now(self) {
        let (mut reports, mut left) = (self.reports(), 0);
        while reports.changed().await.is_ok() {
            let open = reports.borrow_and_update().pending_conflicts;
            if open > left {
                self.keep_both_of_all(Conflicts::Both).await;
                left = self.unresolved().await.unwrap_or_default().conflicts.len() as u64;
            }
            left = left.min(open);
        }
    }

    async fn move_beside(&self, conflict: Conflict) -> Outcome {
        let path = conflict.path.clone();
        match self.try_to_move_beside(conflict).await {
            Ok(name) => {
                Outcome::new(Verdict::Done, format!("the local version of {path} is now {name}"))
            }
            Err(error) => Outcome::new(
                Verdict::Failed,
                format!("cannot keep both versions of {path}: {error}; settle it with `resolve`"),
            ),
        }
    }

    async fn try_to_move_beside(&self, conflict: Conflict) -> io::Result<RelPath> {
        if conflict.is_invalid() {
            return Err(io::Error::other("its provider's schema refused the local one"));
        }
        let (root, permissions) = (self.root().clone(), self.config().permissions);
        let copy = conflict.copy.clone();
        let (mut disk, hash, holds_key) = off_runtime(move || {
            let mut disk = Directory::new(root, permissions, None)?;
            disk.read(&copy).map(|reading| {
                (disk, reading.content.hash.to_string(), holds_private_key(&reading.body))
            })
        })
        .await?;
        let name = conflict_name(conflict.path.name(), &hash[..HASH_DIGITS]);
        let beside = conflict.path.parent().join(&name).map_err(io::Error::other)?;
        // Another name must not carry out what its own name keeps in.
        let new = Subject::New { holds_key };
        let asked = [
            (beside.clone(), new),
            (conflict.path.clone(), Subject::Synced),
            (conflict.path.clone(), new),
        ];
        let first_reason = move |engine: &mut Engine| {
            asked.iter().find_map(|(path, it)| engine.verdict(path, *it).reason().cloned())
        };
        if let Some(reason) = self.read(first_reason).await? {
            return Err(io::Error::other(format!("{beside} would not be sent: {reason}")));
        }
        let to = beside.clone();
        off_runtime(move || match disk.rename(&conflict.copy, to.as_str()) {
            // The same bytes lost an earlier conflict too.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                let hashed = Hashed::of(&disk.read(&conflict.copy)?);
                match custody::unlink(&mut disk, &conflict.copy, hashed, Backup::File(to.as_str()))?
                {
                    Unlinked::Gone => Ok(()),
                    Unlinked::NotKept => Err(error),
                    _ => Err(io::Error::other(format!(
                        "{} may still be open for writing; close it, and flush",
                        conflict.copy
                    ))),
                }
            }
            moved => moved,
        })
        .await?;
        self.shared.mount.as_ref().inspect(|mount| mount.announce(&beside, Verb::Created));
        Ok(beside)
    }
}

/// `notes.conflict-1a2b3c4d.md`, for `notes.md`.
fn conflict_name(name: &str, mark: &str) -> String {
    let dot = name.rfind('.').filter(|at| *at > 0 && name.len() - at <= MAX_EXTENSION_BYTES);
    let (stem, extension) = name.split_at(dot.unwrap_or(name.len()));
    let tail = format!(".conflict-{mark}{extension}");
    format!("{}{tail}", &stem[..stem.floor_char_boundary(MAX_NAME_BYTES - tail.len())])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_conflict_name_keeps_the_extension_and_fits_a_directory() {
        let names = ["a.tar.gz", ".env", "Makefile"].map(|name| conflict_name(name, "1f"));
        assert_eq!(names, ["a.tar.conflict-1f.gz", ".env.conflict-1f", "Makefile.conflict-1f"]);
        assert!(conflict_name(&format!("{}.md", "é".repeat(126)), "1f").len() <= MAX_NAME_BYTES);
    }
}
