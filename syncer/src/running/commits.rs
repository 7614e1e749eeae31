//! The thread that makes a batch durable: the identity, then the files, then the index.
//!
//! Linux reports a lost write once, and a second flush then succeeds. So after a failure the files are read
//! back from the disk, and no row is committed for bytes that are not there.

use std::{
    collections::BTreeSet,
    io,
    path::{Path, PathBuf},
    sync::{
        Arc,
        mpsc::{Receiver, RecvTimeoutError},
    },
    time::Duration,
};

use nix::{errno::Errno, unistd::fsync};
use relayfile_state::{
    RELAY_DIR, RelPath, identity,
    index::{Batch, Index},
    journal::{self, Journal, Note},
    row::{Content, Damage, Local, Row},
};

use super::{Inbox, identity_file::IdentityFile};
use crate::local::{MAX_SINGLE_FLUSHES, Root, read_back};

const RETRY_GAP: Duration = Duration::from_secs(1);

pub struct Committer {
    pub folder: PathBuf,
    pub index: Index,
    pub root: Root,
    pub identity_file: Arc<IdentityFile>,
    pub inbox: Inbox,
}

impl Committer {
    pub fn run(mut self, batches: &Receiver<Batch>) {
        let mut doubted = None;
        while let Ok(mut batch) = batches.recv() {
            while let Err(message) = self.commit(&mut batch, &mut doubted) {
                self.inbox.tell(|engine| engine.on_commit(Err(message)));
                // No batch comes before this one is committed, so only the end of the mirror cuts the wait short.
                if !matches!(batches.recv_timeout(RETRY_GAP), Err(RecvTimeoutError::Timeout)) {
                    return;
                }
            }
            self.inbox.tell(|engine| engine.on_commit(Ok(())));
        }
    }

    /// A base that outlived its file in a power cut would make the torn file an edit; so files come first.
    /// `doubted` is the last generation whose files a failed flush may have had.
    fn commit(&mut self, batch: &mut Batch, doubted: &mut Option<u64>) -> Result<(), String> {
        let epoch = batch.meta.epoch;
        self.identity_file
            .write(epoch, false)
            .map_err(|error| format!("cannot write .relay/{}: {error}", identity::FILE_NAME))?;
        let flushed = self.flush(batch).map_err(io::Error::from);
        if flushed.is_err() {
            // The engine has gone on placing files, which are in the next batch.
            *doubted = Some(epoch.generation + 1);
            if let Err(error) =
                Journal::new(&self.folder, epoch.generation).append(&Note::FlushFailed)
            {
                tracing::warn!("cannot write the journal: {error}; check the space in --state-dir");
            }
        }
        let checked = if *doubted >= Some(epoch.generation) { self.check(batch) } else { Ok(()) };
        flushed
            .and(checked)
            .map_err(|error| format!("cannot flush the mirror to its disk: {error}"))?;
        self.index.commit(batch).map_err(|error| error.to_string())?;
        let covered = journal::remove(&self.folder, |generation| generation < epoch.generation);
        covered.map_err(|error| {
            format!("cannot clear the journal in {}: {error}", self.folder.display())
        })
    }

    /// Tells the engine of the batch's damaged files.
    fn check(&self, batch: &mut Batch) -> io::Result<()> {
        let (mut damaged, mut outcome) = (Vec::new(), Ok(()));
        for (path, row) in
            batch.rows.iter_mut().filter_map(|(path, row)| Some((path, row.as_mut()?)))
        {
            match find_damage(&self.root, path, row) {
                Ok(Some(damage)) => {
                    row.take_damage(damage);
                    damaged.push((path.clone(), damage));
                }
                Ok(None) => {}
                Err(error) => outcome = Err(error),
            }
        }
        if !damaged.is_empty() {
            tracing::warn!(
                "the disk has lost writes to {} files, which are fetched again",
                damaged.len()
            );
            self.inbox.tell(|engine| engine.on_damage(damaged));
        }
        outcome
    }

    fn flush(&self, batch: &Batch) -> nix::Result<()> {
        if batch.rows.len() > MAX_SINGLE_FLUSHES && self.root.flush_all()? {
            return Ok(());
        }
        let identity = Path::new(RELAY_DIR).join(identity::FILE_NAME);
        let files = batch.rows.iter().map(|(path, _)| path.as_path()).chain([identity.as_path()]);
        for path in files.flat_map(Path::ancestors).collect::<BTreeSet<_>>() {
            // What has gone, or cannot be opened, is not a file that we placed.
            let Ok(file) = self.root.open_to_read(path) else { continue };
            match fsync(file) {
                Ok(()) | Err(Errno::EINVAL) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

/// Nothing, unless the row says that the disk has the base, and it has other bytes.
fn find_damage(root: &Root, path: &RelPath, row: &Row) -> io::Result<Option<Damage>> {
    let Local::File { content: expected, stamp } = row.local else { return Ok(None) };
    // What has gone, or cannot be opened, is not a file that we placed.
    if row.base.is_none_or(|base| !base.same_bytes(&expected))
        || root.open_to_read(path.as_path()).is_err()
    {
        return Ok(None);
    }
    let (hash, now) = read_back(root, path.as_path())?;
    let is_untouched = stamp.is_some_and(|then| (then.inode, then.mtime) == (now.inode, now.mtime));
    let found = is_untouched.then_some(Content { hash, ..expected });
    Ok((hash != expected.hash).then_some(Damage { expected, found }))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use relayfile_state::{
        Hash,
        row::{Kind, Stamp},
    };

    use super::*;
    use crate::local::stamp;

    #[test]
    fn a_file_is_believed_only_if_the_disk_has_its_bytes() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("a"), "on disk").unwrap();
        let (root, path) = (Root::at(dir.path()).unwrap(), RelPath::new("a").unwrap());
        let now = stamp(&root.stat(path.as_path()).unwrap());
        let content = |text: &str| Content { hash: Hash::of(text), kind: Kind::File };
        let damage = |found| Some(Damage { expected: content("written"), found });
        for (written, stamp, found) in [
            ("on disk", now, None),
            ("written", now, damage(Some(content("on disk")))),
            ("written", Stamp { mtime: 0, ..now }, damage(None)),
        ] {
            let local = Local::File { content: content(written), stamp: Some(stamp) };
            let row = Row { base: Some(content(written)), local, ..Row::default() };
            assert_eq!(find_damage(&root, &path, &row).unwrap(), found);
        }
    }
}
