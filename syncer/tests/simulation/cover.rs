//! The flags by which a mount holds only part of the workspace, and what they let it leave out.

use std::{cell::Cell, rc::Rc};

use relayfile_state::coverage::{Coverage, Look};
use relayfile_syncer::{engine::EvictionHook, request::Goal};
use serde::{Deserialize, Serialize};

use crate::{
    judge::Scene,
    mount::Mount,
    paths::{is_ignored, is_within},
};

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cover {
    #[default]
    Whole,
    /// Everything is lazy.
    Lazy,
    /// `d` is lazy, and `k` excluded.
    Mixed,
    /// `d` is excluded.
    Excluding,
    /// Everything is lazy, in a cache for so many files.
    Cache(u64),
}

/// What one process was started with.
#[derive(Default)]
pub struct Covered {
    pub cover: Cover,
    /// Whether a call of the FUSE face is under way, which keeps its files.
    pub is_occupied: Rc<Cell<bool>>,
    /// Whether the last walk is in such a call.
    pub is_listing: bool,
    pub evictions: Rc<Cell<u64>>,
}

impl Cover {
    /// The directories that are lazy, and that are excluded.
    fn tops(self) -> (Option<&'static str>, Option<&'static str>) {
        match self {
            Self::Whole => (None, None),
            Self::Lazy | Self::Cache(_) => (Some(""), None),
            Self::Mixed => (Some("d"), Some("k")),
            Self::Excluding => (None, Some("d")),
        }
    }

    pub fn coverage(self) -> Coverage {
        let patterns = |top: Option<&str>| Vec::from_iter(top.map(|top| format!("{top}/**")));
        let cache_max_bytes = if let Self::Cache(files) = self { Some(files * 4500) } else { None };
        Coverage {
            lazy: patterns(self.tops().0),
            exclude: patterns(self.tops().1),
            cache_max_bytes,
        }
    }

    pub fn is_lazy(self, path: &str) -> bool {
        self.tops().0.is_some_and(|top| is_within(path, top) && path != top)
    }

    pub fn excludes(self, path: &str) -> bool {
        self.tops().1.is_some_and(|top| is_within(path, top) && path != top)
    }
}

impl Covered {
    pub fn hook(&self) -> EvictionHook {
        let (is_occupied, evictions) = (self.is_occupied.clone(), self.evictions.clone());
        Box::new(move |_, remove| {
            let is_gone = !is_occupied.get() && remove(Look::default());
            evictions.set(evictions.get() + u64::from(is_gone));
            is_gone
        })
    }
}

impl Mount {
    /// Whether its flags let the path differ from the service's. A lazy file may be missing, but not old;
    /// and a rule keeps a new file local for as long as nobody knows that the service has one there.
    pub fn leaves_out(&self, path: &str) -> bool {
        let cover = self.covered.cover;
        let is_unknown = self.files.borrow().text(path).is_none() || is_ignored(path, true);
        cover.excludes(path) || (cover.is_lazy(path) && is_unknown)
    }
}

impl<'a> Scene<'a> {
    /// The paths of which a mount's answer to `goal`, or with none its ready, says nothing.
    pub fn left_out(self, at: usize, goal: Option<&Goal>) -> Vec<&'a str> {
        let mount = &self.mounts[at];
        let is_asked_for = |path: &str| matches!(goal, Some(Goal::Paths(tops)) if tops.iter().any(|it| is_within(path, it.as_str())));
        let known = self.service.since(0).iter().map(|change| change.path.as_str());
        let lazy = known.filter(|path| mount.leaves_out(path) && !is_asked_for(path));
        lazy.chain(mount.covered.cover.tops().1).collect()
    }
}
