//! Changes one file for `restore`. Like the engine, it moves the old file aside and then looks at it,
//! so a save that races it is kept too. Everything here blocks.

use std::{io, sync::Arc};

use bytes::Bytes;
use jiff::Timestamp;
use relayfile_state::{
    RelPath,
    changes::Entry,
    row::{Content, Kind},
};

use crate::{
    Mirror,
    engine::{LEADS_OUTSIDE, link_stays_inside, name_to_keep},
    history::{History, changed_at},
    local::{Directory, Disk, NewFile, NewMode, Node, Reading, Root},
    plan::same_bytes,
};

pub struct Editor {
    disk: Directory,
    root: Root,
    history: Arc<History>,
    /// Receives the files that had unsent bytes.
    dropped: String,
}

impl Editor {
    pub fn new(mirror: &Mirror) -> io::Result<Self> {
        let (root, now) = (mirror.root().clone(), Timestamp::now().strftime("%Y%m%dT%H%M%S%.3fZ"));
        Ok(Self {
            disk: Directory::new(root.clone(), mirror.config().permissions, None)?,
            root,
            history: mirror.shared.history.clone(),
            dropped: format!(".relay/conflicts/resolved/dropped-{now}"),
        })
    }

    /// Puts `new`, or nothing, at the path. If the old file did not have `base`, returns where it is now.
    pub fn replace(
        &mut self,
        path: &RelPath,
        base: Option<Content>,
        new: Option<(Bytes, Kind, Option<u16>)>,
    ) -> io::Result<Option<String>> {
        let file = new.as_ref().map(|(bytes, kind, bits)| {
            let bits = bits.or((*kind == Kind::Executable).then_some(0o755));
            NewFile {
                bytes,
                symlink: *kind == Kind::Symlink,
                mode: NewMode { bits, read_only: false },
            }
        });
        if file.is_some_and(|file| file.symlink && !link_stays_inside(path, file.bytes)) {
            return Err(io::Error::other(LEADS_OUTSIDE));
        }
        let (name, aside) = (path.as_str(), name_to_keep(path));
        let made = changed_at(&self.root, path, base.is_none());
        match (self.disk.stat(name)?, file) {
            (Node::File(_) | Node::Symlink(_), Some(file)) => {
                self.disk.exchange(name, &file, &aside)?;
            }
            (Node::File(_) | Node::Symlink(_), None) => {
                self.disk.rename(name, &aside)?;
                self.remove_empty_dirs(path);
            }
            (_, Some(file)) => {
                self.disk.remove_dir_if_empty(name);
                return self.disk.create(name, &file).map(|_| None);
            }
            (_, None) => return Ok(None),
        }
        self.put_away(path, &aside, base, made)
    }

    fn remove_empty_dirs(&mut self, removed: &RelPath) {
        for dir in removed.ancestors() {
            if self.disk.is_in_use(dir.as_str()) || !self.disk.remove_dir_if_empty(dir.as_str()) {
                break;
            }
        }
    }

    fn put_away(
        &mut self,
        path: &RelPath,
        aside: &str,
        base: Option<Content>,
        made: Timestamp,
    ) -> io::Result<Option<String>> {
        // Asked before reading: a writer that closes in between has then written already.
        let has_writer = self.disk.has_writer(aside) == Some(true);
        let Reading { content, mode, body, .. } = self.disk.read(aside)?;
        self.history.keep_body(content.hash, &body);
        if same_bytes(Some(content), base) && !has_writer {
            return self.disk.remove_file(aside).map(|()| None);
        }
        // The service never had these bytes, so no change of its own will lead back to them.
        let time = Timestamp::now();
        for (made, before, mode) in
            [(made.min(time), base, None), (time, Some(content), Some(mode))]
        {
            let (path, change) = (path.clone(), None);
            self.history.append(Entry { seq: 0, time, made, path, before, mode, change });
        }
        let copy = format!("{}/{path}", self.dropped);
        self.disk.rename(aside, &copy).map(|()| Some(copy))
    }
}
