//! With `--lazy-repos`, the service itself may lack a repository's records until it is asked for them.

use std::{collections::HashMap, sync::Arc};

use fuser::INodeNo;
use parking_lot::Mutex;
use relayfile_state::RelPath;
use relayfile_syncer::providers::github;
use tokio::sync::OnceCell;

use super::Tree;
use crate::{
    call::{Call, Result},
    protocol::ToEngine,
};

/// Each repository that somebody has looked into, and whether the service has filled it.
#[derive(Default)]
pub struct LazyRepos(Mutex<HashMap<RelPath, Arc<OnceCell<()>>>>);

impl Tree {
    /// Comes before the engine is asked what `dir` holds. Calls that come together share one request,
    /// and the call after a failure asks again.
    pub(super) fn fill_repo(&self, call: &Call, dir: INodeNo) -> Result<()> {
        let dir = self.engine.rules().lazy_repos.then(|| self.workspace_dir(dir)).flatten();
        let Some(repo) = dir.as_ref().and_then(github::repo_around) else { return Ok(()) };
        let filled = Arc::clone(self.lazy_repos.0.lock().entry(repo.clone()).or_default());
        if filled.initialized() {
            return Ok(());
        }
        let fill = self.engine.ask(ToEngine::Materialize(repo.clone()));
        let fill = async move { filled.get_or_try_init(|| fill).await.copied() };
        call.wait_for(&repo, fill)
    }
}
