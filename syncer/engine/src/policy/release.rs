//! `add`: the one way, besides a flag, in which a file that is kept local comes to be sent.

use std::io;

use relayfile_state::{RelPath, kept::Mark};

use super::{IsSynced, Reason, Rules, Subject, Verdict, credentials};
use crate::local::{Disk, Node};

impl Rules {
    /// Releases the file, or what the directory holds now but for its credentials. The top of the
    /// mirror stands only for what fails a flush. Returns the files that are now to be sent.
    /// The rules above `top` must be known.
    pub fn release(
        &mut self,
        disk: &mut dyn Disk,
        top: &RelPath,
        is_synced: IsSynced<'_>,
    ) -> io::Result<Vec<RelPath>> {
        let refuse = |why: &dyn ToString| Err(io::Error::other(why.to_string()));
        let (mut released, mut todo) = (Vec::new(), vec![(top.clone(), disk.stat(top.as_str())?)]);
        while let Some((path, node)) = todo.pop() {
            let subject = match node {
                Node::Absent | Node::UnderFile => return refuse(&"there is no such file"),
                Node::Dir => Subject::Dir,
                _ if is_synced(&path) => Subject::Synced,
                _ => Subject::read(disk, &path, node)?,
            };
            let is_credential = matches!(subject, Subject::New { holds_key }
                if holds_key || credentials::is_named_like_one(&path));
            let verdict = (!path.is_root()).then(|| self.verdict(&path, subject));
            match verdict.as_ref().and_then(Verdict::reason) {
                Some(why) if top.is_root() && !why.fails_flush() => match node {
                    Node::Dir if self.closes(&path).is_none() => {}
                    _ => continue,
                },
                Some(why @ (Reason::Barred(_) | Reason::Excluded | Reason::Journal))
                    if path == *top =>
                {
                    return refuse(why);
                }
                Some(Reason::Barred(_) | Reason::Excluded | Reason::Journal) => continue,
                Some(why)
                    if path == *top
                        || !(is_credential || node == Node::Dir && !why.fails_flush()) =>
                {
                    self.mark(&path, Some(Mark::Released));
                    released.extend((node != Node::Dir).then(|| path.clone()));
                }
                // It was free to go, or the release of its directory has made it so.
                None if node != Node::Dir && subject != Subject::Synced => {
                    released.push(path.clone())
                }
                _ => {}
            }
            if node == Node::Dir {
                let entries = disk.list(path.as_str())?;
                self.refresh(disk, (&path, Some(&entries)), is_synced);
                let named = |(name, node): (std::ffi::OsString, Node)| {
                    Some((path.join(name.to_str()?).ok()?, node))
                };
                todo.extend(entries.into_iter().filter_map(named));
            }
        }
        Ok(released)
    }
}
