//! `publish`: sending the changes of a mirror under review, all or none of them where the service has forks.
//!
//! It reaches the engine and the service only through a [`Channel`], so the simulation runs it too.

mod delivery;
mod retries;

use std::{collections::HashMap, path::Path};

use relayfile_state::{RelPath, report::PathNote};

pub use self::delivery::{Delivered, deliver};
pub(crate) use self::retries::Retries;
use crate::{
    engine::{Engine, Unsent},
    remote::{Call, Failure, FailureKind, Reply},
    request::{Outcome, Verdict, counted},
};

/// A peer that gets in first, or a commit that is never answered, costs one.
const TRIES: usize = 3;
/// Enough for any publication. After it, the service drops a fork that a crash left behind.
pub const FORK_SECONDS: u32 = 6 * 3600;

#[expect(async_fn_in_trait, reason = "the simulation's futures are not `Send`")]
pub trait Channel {
    /// Fails only if the engine has stopped.
    async fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(&mut Engine) -> T + Send + 'static,
    ) -> Result<T, Outcome>;

    async fn reconcile(&self) -> Outcome;

    /// Runs [`deliver`] to its end even if the caller leaves, since the engine must hear how it ended.
    async fn deliver(&self, paths: Vec<RelPath>) -> Delivered;

    /// The id of a new fork, or why there can be none.
    async fn open_fork(&self) -> Result<Result<String, &'static str>, Failure>;

    /// A write or a delete: in the fork, or without one in the workspace itself. Like the other calls to
    /// the service, it has waited out what it could.
    async fn perform(&self, fork: Option<&str>, call: Call) -> Result<Reply, Failure>;

    /// `Conflict` says that a peer has written one of its paths, and that nothing was applied.
    async fn commit(&self, fork: &str) -> Result<(), Failure>;

    /// The operations, by path, that the commit which has just succeeded made for these paths.
    async fn operations(&self, paths: &[String]) -> HashMap<String, String>;

    /// It is tried only once, unless it `is_needed`. `NotFound` says that the fork has gone already.
    async fn discard(&self, fork: &str, is_needed: bool) -> Result<(), Failure>;

    /// The most calls to make at once.
    fn width(&self) -> usize;
}

/// The unsent changes at or below `tops`, in order and each once.
pub fn unsent(engine: &Engine, tops: &[RelPath]) -> Vec<Unsent> {
    let mut found: Vec<_> = tops.iter().flat_map(|top| engine.unsent(top)).collect();
    found.sort_by(|one, other| one.path.cmp(&other.path));
    found.dedup_by(|one, other| one.path == other.path);
    found
}

pub async fn publish(channel: &impl Channel, tops: &[RelPath]) -> Outcome {
    // How many changes are in doubt, and why the last try did not succeed.
    let (mut in_doubt, mut setback) = (0, String::new());
    let mut tries = 0..TRIES;
    let mut failure = loop {
        let paths = match publishable(channel, tops).await {
            Ok(paths) if paths.is_empty() => return published(in_doubt, ""),
            Ok(paths) if tries.next().is_some() => paths,
            Ok(_) => {
                let message = format!("it is not published: {setback}; run it again");
                break Outcome::new(Verdict::Unfinished, message);
            }
            Err(failure) => break failure,
        };
        let count = paths.len();
        let how = match channel.deliver(paths).await {
            Delivered::Whole => String::new(),
            Delivered::Singly(why) => format!(", file by file since {why}"),
            Delivered::Overtaken(why) => {
                setback = why;
                continue;
            }
            Delivered::InDoubt(why) => {
                (in_doubt, setback) = (count, why);
                continue;
            }
            Delivered::Failed(failure) => break failure,
        };
        // This learns the new revisions, which a commit does not give. The changes are stored either way.
        channel.reconcile().await;
        return published(count, &how);
    };
    if in_doubt > 0 {
        failure.message.insert_str(0, "all of it or none was published, and then: ");
    }
    failure
}

/// Merges what peers have done, and refuses if any change could not go with the others.
async fn publishable(channel: &impl Channel, tops: &[RelPath]) -> Result<Vec<RelPath>, Outcome> {
    // Such a commit must not land after the look at the service, where it could undo a peer's delete.
    for fork in channel.ask(|engine| engine.forks_in_doubt(FORK_SECONDS)).await? {
        if let Err(failure) = channel.discard(&fork, true).await
            && failure.kind != FailureKind::NotFound
        {
            let message =
                format!("an earlier publication cannot be called off: {failure}; run it again");
            return Err(Outcome::new(Verdict::Unfinished, message).because(failure.kind.code()));
        }
    }
    let synced = channel.reconcile().await;
    // A failure that names paths may be about others than these.
    if synced.verdict == Verdict::Unfinished
        || (synced.verdict != Verdict::Done && synced.paths.is_empty())
    {
        return Err(synced);
    }
    let asked = tops.to_vec();
    let look =
        move |engine: &mut Engine| (engine.unresolved().conflicts, whole_renames(engine, &asked));
    let (conflicts, unsent) = channel.ask(look).await?;
    let conflicts = conflicts.into_iter().map(|it| {
        (it.path, format!("its local version is in {}; run `relayfile-mount resolve`", it.copy))
    });
    let obstacles = unsent.iter().filter_map(|it| Some((it.path.clone(), it.obstacle.clone()?)));
    let is_asked =
        |it: &PathNote| tops.iter().any(|top| Path::new(&it.path).starts_with(top.as_path()));
    let notes = conflicts.chain(obstacles).map(|(path, reason)| PathNote::new(path, reason));
    let mut paths: Vec<_> = notes.filter(is_asked).collect();
    if paths.is_empty() {
        // A name that cannot be synced has no row.
        paths.extend(synced.paths.into_iter().filter(is_asked));
    }
    let Some(PathNote { path, reason, .. }) = paths.first() else {
        return Ok(unsent.into_iter().map(|it| it.path).collect());
    };
    let message = format!("nothing is published, because of {path}: {reason}");
    let verdict = synced.verdict.max(Verdict::Failed);
    Err(Outcome { paths, ..Outcome::new(verdict, message) })
}

/// The unsent changes, in which an old name is an obstacle unless its new one goes too, or has gone.
fn whole_renames(engine: &Engine, tops: &[RelPath]) -> Vec<Unsent> {
    let is_left_out = |path: &&RelPath| {
        !tops.iter().any(|top| path.starts_with(top)) && !engine.unsent(path).is_empty()
    };
    let mut changes = unsent(engine, tops);
    for change in &mut changes {
        if let Some(new) = engine.new_name(&change.path).filter(is_left_out) {
            change.obstacle = Some(format!("it was renamed to {new}; publish that with it"));
        }
    }
    changes
}

fn published(count: usize, how: &str) -> Outcome {
    let message = match count {
        0 => "there is nothing to publish".into(),
        _ => format!("published {}{how}", counted(count, "change")),
    };
    Outcome::new(Verdict::Done, message)
}
