//! `mark`: naming the mirror's present state, for `restore` to return to.

use std::io;

use jiff::Timestamp;
use relayfile_state::{
    Body, RelPath,
    row::{Kind, Local},
    store::{Mark, MarkedFile, MarkedFiles, Store},
};

use super::{Mirror, unfinished};
use crate::{
    engine::Engine,
    history::Marked,
    local::{Disk, Reading, stamp},
    remote::off_runtime,
    request::{Outcome, Verdict, counted},
};

impl Mirror {
    /// Asks nothing of the service. An earlier mark of this name is replaced.
    pub async fn mark(&self, name: String) -> Result<Outcome, Outcome> {
        let _turn = self.shared.publishing.lock().await;
        self.scan().await?;
        let (mark, files) = (Mark { name, time: Timestamp::now() }, self.present_files().await?);
        let message = format!("marked {} as {}", counted(files.len(), "file"), mark.name);
        let mut disk = self.directory().await?;
        let keep = move |store: &Store| store.mark(&mark, files, |path| read(&mut disk, path));
        self.in_store("no mark is made", keep).await.map(|()| Outcome::new(Verdict::Done, message))
    }

    pub async fn marks(&self) -> Result<Vec<Mark>, Outcome> {
        self.in_store("cannot list the marks", Store::marks).await
    }

    pub async fn unmark(&self, name: String) -> Result<Outcome, Outcome> {
        let _turn = self.shared.publishing.lock().await;
        let asked = name.clone();
        match self.in_store("cannot delete the mark", move |store| store.unmark(&asked)).await? {
            true => Ok(Outcome::new(Verdict::Done, format!("deleted the mark {name}"))),
            false => Err(no_such_mark(&name)),
        }
    }

    /// Call it just after a scan.
    pub(super) async fn marked(&self, name: &str) -> Result<Marked, Outcome> {
        let asked = name.to_owned();
        let found =
            self.in_store("cannot read the mark", move |store| store.marked(&asked)).await?;
        let (time, files) = found.ok_or_else(|| no_such_mark(name))?;
        Ok(Marked { time, files, present: self.present_files().await? })
    }

    /// Every file on disk that is not ignored. Only those that have changed since the scan are read.
    async fn present_files(&self) -> Result<MarkedFiles, Outcome> {
        let known = |engine: &mut Engine| {
            let top = RelPath::root();
            let files = engine.rows(&top).filter(|(path, row)| {
                row.local.content().is_some() && (row.base.is_some() || !engine.passes_over(path))
            });
            files.map(|(path, row)| (path.clone(), row.local)).collect::<Vec<_>>()
        };
        let known = self.read(known).await.map_err(unfinished)?;
        let (root, mut disk) = (self.root().clone(), self.directory().await?);
        let look = move |(path, local): (RelPath, Local)| {
            let file = match (root.stat(path.as_path()), local) {
                (Ok(found), Local::File { content, stamp: Some(known) })
                    if stamp(&found) == known =>
                {
                    let mode =
                        (content.kind != Kind::Symlink).then_some((found.st_mode & 0o777) as u16);
                    Ok(MarkedFile { hash: content.hash, mode })
                }
                _ => read(&mut disk, &path).map(|(file, _)| file),
            };
            match file {
                Ok(file) => Some(Ok((path, file))),
                Err(error) if error.kind() == io::ErrorKind::NotFound => None,
                Err(error) => {
                    Some(Err(Outcome::new(Verdict::Failed, format!("cannot read {path}: {error}"))))
                }
            }
        };
        off_runtime(move || known.into_iter().filter_map(look).collect()).await
    }

    async fn in_store<T: Send + 'static>(
        &self,
        failure: &str,
        work: impl FnOnce(&Store) -> io::Result<T> + Send + 'static,
    ) -> Result<T, Outcome> {
        let history = self.shared.history.clone();
        let done = off_runtime(move || work(&history.queue.store)).await;
        done.map_err(|error| Outcome::new(Verdict::Failed, format!("{failure}: {error}")))
    }
}

fn read(disk: &mut impl Disk, path: &RelPath) -> io::Result<(MarkedFile, Body)> {
    let Reading { content, mode, body, .. } = disk.read(path.as_str())?;
    Ok((
        MarkedFile { hash: content.hash, mode: (content.kind != Kind::Symlink).then_some(mode) },
        body,
    ))
}

fn no_such_mark(name: &str) -> Outcome {
    let message = format!("there is no mark {name}; `mark` lists them");
    Outcome::new(Verdict::Failed, message)
}
