//! What agents do in their mirrors, and what providers do on the service.

use relayfile_state::RelPath;
use relayfile_syncer::config::Face;
use tokio::sync::oneshot;

use super::World;
use crate::judge::Verdict;

impl World {
    pub(super) fn seed_service(&mut self) {
        for path in self.paths.clone() {
            if self.rng.u8(..4) > 0 {
                let text: String = (0..3).map(|_| self.judge.new_line()).collect();
                self.judge.saved(None, Some(&text));
                self.service.change(&path, Some(text));
            }
        }
    }

    /// A path that `writer` may change. The service is the writer after the last mount.
    fn pick_path(&mut self, writer: usize) -> Option<String> {
        let allowed = (0..self.paths.len())
            .filter(|n| !self.partitioned || n % (self.mounts.len() + 1) == writer);
        self.rng.choice(allowed.collect::<Vec<_>>()).map(|n| self.paths[n].clone())
    }

    /// The file after an append, a new first line, a rewrite or a delete.
    fn edit(&mut self, old: Option<&str>) -> Option<String> {
        let (line, text) = (self.judge.new_line(), old.unwrap_or_default());
        let new = match self.rng.u8(..10) {
            0..4 => Some(format!("{text}{line}")),
            4..6 => Some(line + text.split_once('\n').map_or("", |(_, rest)| rest)),
            6..8 => Some(line),
            _ => None,
        };
        self.judge.saved(old, new.as_deref());
        new
    }

    pub(super) fn use_service(&mut self) -> Verdict {
        let Some(path) = self.pick_path(self.mounts.len()) else { return Ok(()) };
        let old = self.service.text(&path).map(String::from);
        let new = self.edit(old.as_deref());
        self.log(format_args!("a provider makes {path} {new:?}"));
        if old != new {
            self.service.change(&path, new);
        }
        Ok(())
    }

    pub(super) fn use_mount(&mut self, at: usize) -> Verdict {
        let (Some(path), Some(other)) = (self.pick_path(at), self.pick_path(at)) else {
            return Ok(());
        };
        let shared = self.mounts[at].files.clone();
        let old = shared.borrow().text(&path).map(String::from);
        match self.rng.u8(..16) {
            0..3 if old.is_none() => return self.use_gap(at, &path, &other),
            // A path's only writer knows what is in it, and does not write before it has arrived.
            _ if self.partitioned && !self.has_arrived(at) => {}
            0..2 if path != other => self.rename(at, &path, &other),
            2 => {
                self.log(format_args!("user {at} opens {path}"));
                shared.borrow_mut().open(&path);
                self.touch(at, &path);
            }
            3..=5 if shared.borrow().writer.is_some() => self.append_to_open(at),
            6 if !self.partitioned => shared.borrow_mut().racing_line = Some(self.judge.new_line()),
            _ => {
                let new = self.edit(old.as_deref());
                self.log(format_args!("user {at} makes {path} {new:?}"));
                let mut files = shared.borrow_mut();
                files.close(&path);
                match new {
                    Some(text) => files.write(&path, text, self.rng.bool()),
                    None => _ = files.remove(&path),
                }
                self.touch(at, &path);
            }
        }
        Ok(())
    }

    fn has_arrived(&self, at: usize) -> bool {
        let mount = &self.mounts[at];
        !mount.touched.is_empty() || mount.process.as_ref().is_some_and(|process| process.was_ready)
    }

    fn rename(&mut self, at: usize, from: &str, to: &str) {
        self.log(format_args!("user {at} renames {from} to {to}"));
        let mut files = self.mounts[at].files.borrow_mut();
        self.judge.saved(files.text(to), None);
        self.judge.renamed(at, files.text(from));
        files.close(to);
        files.rename(from, to);
        drop(files);
        [from, to].iter().for_each(|path| self.touch(at, path));
    }

    fn append_to_open(&mut self, at: usize) {
        let line = self.judge.new_line();
        let Some(path) = self.mounts[at].files.borrow_mut().append_to_open(&line) else { return };
        self.log(format_args!("user {at} appends {line:?} to the open {path}"));
        self.judge.saved(None, Some(&line));
        self.touch(at, &path);
    }

    /// Through FUSE, a file can be unlinked or renamed before it is fetched.
    fn use_gap(&mut self, at: usize, path: &str, other: &str) -> Verdict {
        let free = self.mounts[at].files.borrow().text(other).is_none();
        if self.partitioned
            || !free
            || self.mounts[at].process.as_ref().is_none_or(|process| process.face != Face::Fuse)
        {
            return Ok(());
        }
        self.log(format_args!(
            "user {at} renames the unfetched {path} to {other}, or unlinks it if they are one"
        ));
        // Whichever version was unlinked or replaced, the user meant to be rid of it.
        let doomed = self.service.history.iter().filter(|(changed, _)| {
            changed == other || self.mounts[at].touched.contains_key(changed)
        });
        doomed.for_each(|(_, text)| self.judge.saved(text.as_deref(), None));
        [path, other].iter().for_each(|path| self.touch(at, path));
        let [from, to] = [path, other].map(|path| RelPath::new(path).unwrap());
        let (answer, _answered) = oneshot::channel();
        self.tell(at, |engine| {
            if from == to {
                _ = engine.discard_gap(&from)
            } else {
                engine.move_gaps(from, to, answer)
            }
        })
    }

    /// The directory is emptied while nothing runs. What had not been stored is the user's loss.
    pub(super) fn wipe(&mut self, at: usize) {
        if self.partitioned {
            return;
        }
        self.crash(at);
        self.log(format_args!("mount {at} is wiped"));
        let mount = &mut self.mounts[at];
        let mut files = mount.files.borrow_mut();
        let at_risk = files
            .all()
            .filter(|(path, _)| path.starts_with(".relay/") || mount.touched.contains_key(*path));
        at_risk.for_each(|(_, text)| self.judge.saved(Some(text), None));
        files.wipe();
        mount.touched.clear();
        mount.stored.borrow_mut().suspect_directory();
    }

    pub(super) fn note_races(&mut self, at: usize) {
        for (path, line) in std::mem::take(&mut self.mounts[at].files.clone().borrow_mut().raced) {
            self.log(format_args!("user {at} appends {line:?} to {path} just as it is moved"));
            self.judge.saved(None, Some(&line));
            self.touch(at, &path);
        }
    }

    fn touch(&mut self, at: usize, path: &str) {
        self.mounts[at].touched.insert(path.into(), self.step);
    }
}
