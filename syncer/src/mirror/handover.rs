//! A flush's verdict: whether the next sandbox will have this one's work.
//!
//! Each entry of the directory is stored, or is named as staying, or fails the flush. The engine answers
//! for all that it can see. This adds what it cannot, the files on other file systems, and gives our
//! side of each conflict a name of its own when the sandbox is about to go.

use std::{
    fs, io,
    path::{Path, PathBuf},
    time::Instant,
};

use relayfile_state::{Code, RelPath, files::if_present, report::PathNote};
use serde::{Deserialize, Serialize};

use super::Mirror;
use crate::{
    engine::Engine,
    local::mounts,
    policy::Subject,
    remote::off_runtime,
    request::{Goal, Outcome, Patience, Verdict, counted},
};

/// What becomes of the local versions that have lost a conflict.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Conflicts {
    /// They wait for `resolve`.
    Hold,
    /// Each is put beside its file, and so is sent.
    Both,
    /// The same, where the new file can do no harm. The others fail the goal.
    Teardown,
}

impl Mirror {
    /// `state.json` is current when this returns. Dropping the future withdraws the goal.
    pub async fn reach(&self, goal: Goal, patience: Patience) -> Outcome {
        self.reach_with(goal, Conflicts::Hold, patience).await
    }

    /// The mount's own `--conflicts` counts too: `both` always, and `hold` against a teardown.
    pub async fn reach_with(
        &self,
        goal: Goal,
        asked: Conflicts,
        mut patience: Patience,
    ) -> Outcome {
        let conflicts = match asked {
            _ if matches!(goal, Goal::Paths(_)) => return self.reach_once(goal, patience).await,
            _ if self.safeguards().keep_both => Conflicts::Both,
            Conflicts::Teardown if self.safeguards().holds_conflicts => Conflicts::Hold,
            asked => asked,
        };
        let mut outcome = loop {
            let (began, moves) = (Instant::now(), *self.shared.moved_copies.lock().await);
            let outcome = self.reach_once(goal.clone(), patience).await;
            // A daemon may itself have moved a copy after the goal's scan, and before its verdict.
            let is_last = conflicts == Conflicts::Hold
                || self.keep_both_of_all(conflicts).await == moves
                || outcome.verdict == Verdict::Unfinished;
            if is_last {
                break outcome;
            }
            patience = patience.after(began.elapsed());
        };
        // The next start finds a stopped daemon's copies again, but a launcher may never make one.
        if goal == Goal::Drain || conflicts == Conflicts::Teardown {
            self.fail_for_conflicts(&goal, &mut outcome).await;
        }
        if self.config().sync_mode.pushes() {
            self.fail_for_volumes(&mut outcome).await;
        }
        outcome
    }

    async fn fail_for_conflicts(&self, goal: &Goal, outcome: &mut Outcome) {
        let mut open = self.unresolved().await.unwrap_or_default().conflicts;
        open.retain(|it| *goal == Goal::Drain || !it.is_invalid());
        if let Some(first) = open.first() {
            let message = format!(
                "the service lacks {}, such as {}; run `relayfile-mount resolve`",
                counted(open.len(), "conflict copy"),
                first.copy
            );
            let verdict = if *goal == Goal::Drain { Verdict::Unfinished } else { Verdict::Failed };
            outcome.fail(verdict, Code::Conflict, message);
        }
    }

    async fn fail_for_volumes(&self, outcome: &mut Outcome) {
        let mirror = self.clone();
        let found = off_runtime(move || {
            let top = fs::canonicalize(&mirror.config().local_dir)?;
            let files = volumes(&top)?.into_iter().map(|it| mirror.first_unignored(&top, it));
            files.filter_map(Result::transpose).collect::<io::Result<Vec<_>>>()
        });
        let reason = "it is on another file system, which is never synced; move it, or name it in .relayignore";
        match found.await {
            Ok(files) if !files.is_empty() => {
                let first = &files[0];
                outcome.fail(
                    Verdict::Failed,
                    Code::Unsendable,
                    format!("the service lacks {first}: {reason}"),
                );
                let note = |it: &RelPath| PathNote::new(it, reason).because(Code::Unsendable);
                outcome.paths.extend(files.iter().map(note));
            }
            Ok(_) => {}
            Err(error) => outcome.fail(
                Verdict::Failed,
                Code::Disk,
                format!("cannot read a volume in the mirror: {error}"),
            ),
        }
    }

    /// The first file at or below `volume` that no rule keeps local. Blocking.
    fn first_unignored(&self, top: &Path, volume: RelPath) -> io::Result<Option<RelPath>> {
        let mut todo = vec![volume];
        while let Some(path) = todo.pop() {
            let place = top.join(path.as_path());
            // Our own FUSE mount hides a volume that was there before it.
            let Some(found) = if_present(place.symlink_metadata())? else { continue };
            let is_dir = found.is_dir();
            let (asked, subject) =
                (path.clone(), if is_dir { Subject::Dir } else { Subject::UNREAD });
            let stays =
                move |engine: &mut Engine| engine.verdict(&asked, subject).reason().is_some();
            if path.name() == "lost+found"
                || tokio::runtime::Handle::current().block_on(self.read(stays))?
            {
                continue;
            }
            if !is_dir {
                return Ok(Some(path));
            }
            for entry in fs::read_dir(place)? {
                todo.extend(path.join(&entry?.file_name().to_string_lossy()));
            }
        }
        Ok(None)
    }
}

/// The mount points below `top`. Without /proc there is only the engine's warning of them.
fn volumes(top: &Path) -> io::Result<Vec<RelPath>> {
    let inside = |(point, _): (PathBuf, _)| RelPath::from_path(point.strip_prefix(top).ok()?).ok();
    Ok(mounts()?.into_iter().filter_map(inside).filter(|path| !path.is_root()).collect())
}
