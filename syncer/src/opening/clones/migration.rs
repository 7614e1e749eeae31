//! Giving real names to a mirror that has the stored ones on disk, as the first release made it.
//!
//! The [`Plan`] is written first, and the directory's identity then shuts the first release out. Every
//! file moves aside and then to its place, so each half can be repeated after a crash. The index
//! follows in one commit, and the plan goes last.

mod plan;

use std::{collections::BTreeMap, io};

use nix::unistd::sync;
use relayfile_engine::custody::{self, Backup, Hashed, Unlinked, Waiver};
use relayfile_state::{
    Hash, RelPath,
    files::if_present,
    index::{Batch, Snapshot},
    meta::{Meta, Suspicion},
    row::{Intent, Remote},
};
use serde::{Deserialize, Serialize};

pub use self::plan::draw_up;
use super::adoption::{CONFLICTS_DIR, rename_conflicts};
use crate::{
    local::{Disk, Node, Root},
    remote::repository::Contents,
};

const WORK_DIR: &str = ".relay/migration";
/// It carries the format's version.
const PLAN_FILE: &str = ".relay/migration/plan-v1.json";
const MAX_PLAN_BYTES: u64 = 1 << 30;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Plan {
    /// Of the index once it has the real names.
    index_id: u32,
    /// As the directory was judged before any of this.
    suspicion: Option<Suspicion>,
    aliases: BTreeMap<String, String>,
    moves: Vec<Move>,
    /// Whether every file has been moved aside.
    set_aside: bool,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Move {
    from: RelPath,
    to: RelPath,
    on_disk: bool,
    /// Of a file's copies, one takes the path and keeps its row.
    takes_path: bool,
    /// Any other is removed if it has these bytes, which the service holds, and else is a conflict copy.
    spare_if: Option<Hash>,
}

impl Plan {
    /// The plan that an earlier run did not finish.
    pub fn load(root: &Root) -> io::Result<Option<Self>> {
        let json = if_present(root.read_file(PLAN_FILE.as_ref(), MAX_PLAN_BYTES))?;
        Ok(json.map(|json| serde_json::from_slice(&json)).transpose()?)
    }

    /// Everything before it is on the disk first, and so is the plan when this returns.
    pub fn save(&self, root: &Root) -> io::Result<()> {
        flush(root)?;
        root.replace_file(PLAN_FILE.as_ref(), &serde_json::to_vec(self)?)?;
        flush(root)
    }

    /// What the index says of itself afterwards: it has yet to list the service.
    pub fn meta(&self, before: &Meta) -> Meta {
        let mut meta = Meta {
            sync_mode: before.sync_mode.clone(),
            scopes: before.scopes.clone(),
            suspicion: self.suspicion.max(before.suspicion),
            ..Meta::default()
        };
        meta.epoch.index_id = self.index_id;
        meta
    }

    pub fn move_files(
        &mut self,
        contents: &Contents,
        root: &Root,
        disk: &mut impl Disk,
    ) -> io::Result<()> {
        if !self.set_aside {
            flush(root)?;
            for (aside, step) in self.steps() {
                step.set_aside(disk, &aside)?;
            }
            rename_conflicts(contents, disk, &[])?;
            self.set_aside = true;
            self.save(root)?;
        }
        for (aside, step) in self.steps() {
            step.finish(contents, disk, &aside)?;
        }
        flush(root)
    }

    /// Each file to move, with the name that it has in between.
    fn steps(&self) -> impl Iterator<Item = (String, &Move)> {
        let on_disk = self.moves.iter().enumerate().filter(|(_, step)| step.on_disk);
        on_disk.map(|(number, step)| (format!("{WORK_DIR}/{number}"), step))
    }

    /// The old and the new path of each row that is kept.
    pub fn renamed(&self) -> impl Iterator<Item = (&RelPath, &RelPath)> {
        self.moves.iter().filter(|step| step.takes_path).map(|step| (&step.from, &step.to))
    }

    /// Returns the new index, and the batch that makes `old` into it. Call it once the files have moved.
    pub fn rewrite(&self, old: Snapshot, disk: &mut impl Disk) -> (Snapshot, Batch) {
        let mut rows = BTreeMap::from_iter(old.rows);
        let dropped: Vec<_> = rows.keys().map(|path| (path.clone(), None)).collect();
        let taken: Vec<_> = self.moves.iter().map(|step| (step, rows.remove(&step.from))).collect();
        for (step, row) in taken.into_iter().filter(|(step, _)| step.takes_path) {
            // A file that found its place taken must not pass for deleted.
            let arrived = !step.on_disk || is_file(disk, step.to.as_str()).unwrap_or(false);
            rows.extend(row.filter(|_| arrived).map(|row| (step.to.clone(), row)));
        }
        for row in rows.values_mut() {
            (row.remote, row.unconfirmed) = (Remote::Unknown, false);
            // Such a file was never on disk, and so comes back under its old name.
            row.intent.take_if(|intent| matches!(**intent, Intent::Move { .. }));
        }
        rows.retain(|_, row| !row.is_spent());
        let kept = rows.iter().map(|(path, row)| (path.clone(), Some(row.clone())));
        let batch = Batch {
            meta: self.meta(&old.meta),
            rows: dropped.into_iter().chain(kept).collect(),
            skipped: old.skipped.into_keys().map(|path| (path, None)).collect(),
            aliases: self.aliases.clone(),
            ..Batch::default()
        };
        let snapshot = Snapshot {
            meta: batch.meta.clone(),
            rows: rows.into_iter().collect(),
            skipped: BTreeMap::new(),
            aliases: self.aliases.clone(),
            ..old
        };
        (snapshot, batch)
    }

    /// Call it once the index is committed.
    pub fn retire(root: &Root) -> io::Result<()> {
        root.remove_all(WORK_DIR.as_ref())
    }
}

impl Move {
    fn set_aside(&self, disk: &mut impl Disk, aside: &str) -> io::Result<()> {
        if !is_file(disk, aside)? && is_file(disk, self.from.as_str())? {
            disk.rename(self.from.as_str(), aside).map_err(|error| self.stuck(&error))?;
        }
        // An escaped directory would stay behind, empty.
        let _ = self
            .from
            .ancestors()
            .all(|dir| self.to.starts_with(&dir) || disk.remove_dir_if_empty(dir.as_str()));
        Ok(())
    }

    fn finish(&self, contents: &Contents, disk: &mut impl Disk, aside: &str) -> io::Result<()> {
        if !is_file(disk, aside)? {
            return Ok(());
        }
        if self.takes_path {
            let is_free = disk.stat(self.to.as_str()).is_ok_and(|node| node == Node::Absent);
            if is_free {
                return disk.rename(aside, self.to.as_str()).map_err(|error| self.stuck(&error));
            }
        }
        if let Some(hash) = self.spare_if
            && let Ok(reading) = disk.read(aside)
            && reading.content.hash == hash
            && let Unlinked::Waived(_) = custody::unlink(
                disk,
                aside,
                Hashed::of(&reading),
                Backup::Waived(Waiver::Superseded),
            )?
        {
            return Ok(());
        }
        let (path, label) = (&self.to, Hash::of(self.from.as_str()).short());
        // As a directory, the name has room for any label.
        let copy = format!("{CONFLICTS_DIR}{}/{label}.local", contents.root().join(path.as_str()));
        tracing::warn!(
            "conflict on {path}: {} is kept as {copy}; settle it with `relayfile-mount resolve`",
            self.from
        );
        disk.rename(aside, &copy).map_err(|error| self.stuck(&error))
    }

    fn stuck(&self, error: &io::Error) -> io::Error {
        let message = format!("cannot give {} its real name {}: {error}", self.from, self.to);
        io::Error::new(error.kind(), message)
    }
}

fn is_file(disk: &mut impl Disk, path: &str) -> io::Result<bool> {
    Ok(matches!(disk.stat(path)?, Node::File(_) | Node::Symlink(_)))
}

fn flush(root: &Root) -> io::Result<()> {
    if !root.flush_all()? {
        sync();
    }
    Ok(())
}
