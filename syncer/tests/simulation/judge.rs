//! The properties. Every save adds a line that is unique, so each can be followed to the end.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    mount::{Moment, Mount},
    service::Service,
};

pub type Verdict = Result<(), String>;

#[derive(Default)]
pub struct Judge {
    /// Lines that were saved, and that no user has since seen and removed.
    owed: BTreeSet<String>,
    /// The mount in which each line's file was first renamed.
    renamers: BTreeMap<String, usize>,
    lines: u64,
    /// Writes that were applied: mount, path, text, and the save that led to it.
    applied: BTreeSet<(usize, String, Option<String>, u64)>,
}

impl Judge {
    pub fn new_line(&mut self) -> String {
        self.lines += 1;
        format!("line {}\n", self.lines)
    }

    /// A user made `old` into `new`.
    pub fn saved(&mut self, old: Option<&str>, new: Option<&str>) {
        let [old, new] =
            [old, new].map(|text| text.unwrap_or_default().lines().collect::<BTreeSet<_>>());
        self.owed.retain(|line| !old.contains(line.as_str()) || new.contains(line.as_str()));
        self.owed.extend(new.difference(&old).map(|line| line.to_string()));
    }

    /// The service has no rename. When two users move one file, each deletes a name that the other
    /// may have moved it to, so its lines are no longer owed.
    pub fn renamed(&mut self, mount: usize, text: Option<&str>) {
        for line in text.unwrap_or_default().lines() {
            if *self.renamers.entry(line.into()).or_insert(mount) != mount {
                self.owed.remove(line);
            }
        }
    }

    /// `save` is the step of the user's last change to the path when the write was sent.
    pub fn applied(
        &mut self,
        mount: usize,
        (path, text): (String, Option<String>),
        save: Option<u64>,
    ) -> Verdict {
        let Some(save) = save else {
            return Err(format!("mount {mount} wrote {path}, which its user never touched"));
        };
        match self.applied.replace((mount, path, text, save)) {
            Some(write) => Err(format!("a write was applied twice: {write:?}")),
            None => Ok(()),
        }
    }

    pub fn nothing_is_lost(&self, service: &Service, mounts: &[Mount]) -> Verdict {
        let mut kept: BTreeSet<_> =
            service.files.values().flat_map(|(_, text)| text.lines().map(String::from)).collect();
        for mount in mounts {
            let files = mount.files.borrow();
            let copies = files.all().filter(|(path, _)| path.starts_with(".relay/conflicts/"));
            kept.extend(copies.flat_map(|(_, text)| text.lines().map(String::from)));
        }
        self.owed.difference(&kept).next().map_or(Ok(()), |line| Err(format!("{line} was lost")))
    }
}

/// For a claim to be ready: whatever neither side has changed since `began` is the same on both.
pub fn is_mirrored(service: &Service, mount: &Mount, began: Moment, paths: &[String]) -> Verdict {
    let still = |path: &&String| {
        !service.history[began.changes..].iter().any(|(changed, _)| changed == *path)
    };
    let files = mount.files.borrow();
    let wrong = paths
        .iter()
        .filter(still)
        .find(|path| !mount.touched.contains_key(*path) && files.text(path) != service.text(path));
    wrong.map_or(Ok(()), |path| Err(format!("ready was claimed while {path} was wrong")))
}

/// For a claim to be flushed: the service has had every line of each file that was saved before `began`.
pub fn is_delivered(service: &Service, mount: &Mount, began: Moment) -> Verdict {
    let was_stored = |line: &str| {
        service
            .history
            .iter()
            .flat_map(|(_, text)| text)
            .any(|text| text.lines().any(|other| other == line))
    };
    let files = mount.files.borrow();
    let mut earlier = files
        .all()
        .filter(|(path, _)| !path.starts_with(".relay/") && !mount.touched_since(path, began.step));
    let unsent = earlier.find(|(_, text)| !text.lines().all(was_stored));
    unsent.map_or(Ok(()), |(path, _)| Err(format!("a flush succeeded while {path} was unsent")))
}

pub fn has_converged(service: &Service, mount: &Mount) -> bool {
    let files = mount.files.borrow();
    let mirror = files.all().filter(|(path, _)| !path.starts_with(".relay/conflicts/"));
    let same =
        mirror.eq(service.files.iter().map(|(path, (_, text))| (path.as_str(), text.as_str())));
    same && mount.process.as_ref().map(|process| process.engine.report()).is_some_and(|report| {
        report.is_ready()
            && report.pending_writeback + report.pending_downloads == 0
            && report.last_error.is_none()
    })
}
