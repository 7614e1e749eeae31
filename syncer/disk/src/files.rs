//! Whole-file operations for what the mirror keeps in `.relay/`, where anyone who can write to the
//! directory may have planted a link or a FIFO.

use std::{
    fs::File,
    io::{self, Read, Write},
    os::{fd::OwnedFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
};

use nix::{
    errno::Errno,
    fcntl::{OFlag, renameat},
    sys::stat::{Mode, fchmod},
    unistd::{UnlinkatFlags, unlinkat},
};

use super::Root;

/// Launchers read these files, perhaps as another user.
const PUBLIC: Mode = Mode::from_bits_truncate(0o644);

impl Root {
    /// Opens a regular file, and fails at once on anything else.
    pub fn open_file(&self, path: &Path, flags: OFlag) -> io::Result<File> {
        let file =
            File::from(self.open(path, flags | OFlag::O_NONBLOCK | OFlag::O_NOCTTY, PUBLIC)?);
        if file.metadata()?.is_file() {
            Ok(file)
        } else {
            Err(io::Error::other("not a regular file"))
        }
    }

    pub fn read_file(&self, path: &Path, limit: u64) -> io::Result<Vec<u8>> {
        let (file, mut bytes) = (self.open_file(path, OFlag::O_RDONLY)?, Vec::new());
        if file.metadata()?.len() > limit {
            return Err(io::Error::new(
                io::ErrorKind::FileTooLarge,
                format!("larger than {limit} bytes"),
            ));
        }
        file.take(limit).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// Makes a whole file appear, with its directories, in place of whatever was there.
    pub fn replace_file(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        self.replace_file_by(path, |file| file.write_all(bytes))
    }

    /// The same, for content that is written piece by piece.
    pub fn replace_file_by(
        &self,
        path: &Path,
        write: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> io::Result<()> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::EINVAL)?;
        let (dir, temporary) = (self.make_dirs(parent)?, parent.join(".new"));
        self.remove_all(&temporary)?;
        let mut file =
            self.open_file(&temporary, OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL)?;
        fchmod(&file, PUBLIC)?;
        write(&mut file)?;
        Ok(renameat(&dir, ".new", &dir, name)?)
    }

    /// Appends to a log, which starts afresh once it is longer than `limit`.
    pub fn append_file(&self, path: &Path, bytes: &[u8], limit: u64) -> io::Result<()> {
        let opened = self.open_file(path, OFlag::O_WRONLY | OFlag::O_APPEND);
        // A second link could lead to a file elsewhere.
        let usable =
            |file: &File| file.metadata().is_ok_and(|it| it.nlink() == 1 && it.len() <= limit);
        match opened.ok().filter(usable) {
            Some(mut file) => file.write_all(bytes),
            None => self.replace_file(path, bytes),
        }
    }

    /// The paths of a directory's entries; none, if it is not there.
    pub fn children(&self, dir: &Path) -> io::Result<Vec<PathBuf>> {
        Ok(self.names(dir)?.into_iter().map(|name| dir.join(name)).collect())
    }

    /// Removes a file, a link or a tree, if it is there.
    pub fn remove_all(&self, path: &Path) -> io::Result<()> {
        let unlink = |flags| self.parent(path).and_then(|(dir, name)| unlinkat(dir, name, flags));
        match unlink(UnlinkatFlags::NoRemoveDir) {
            // The length of a path bounds the recursion.
            Err(Errno::EISDIR) if path.as_os_str().len() < libc::PATH_MAX as usize / 2 => {
                self.children(path)?.iter().try_for_each(|child| self.remove_all(child))?;
                Ok(unlink(UnlinkatFlags::RemoveDir)?)
            }
            Err(Errno::ENOENT) => Ok(()),
            removed => Ok(removed?),
        }
    }

    pub fn make_dirs(&self, path: &Path) -> nix::Result<OwnedFd> {
        self.make_dirs_with(path, Mode::from_bits_truncate(0o755), &|_| Ok(()))
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn nothing_planted_leads_a_write_or_a_removal_outside() {
        let home = tempfile::tempdir().unwrap();
        let (mirror, outside) = (home.path().join("mirror"), home.path().join("outside"));
        fs::create_dir_all(mirror.join("tree")).unwrap();
        fs::write(&outside, "untouched").unwrap();
        fs::hard_link(&outside, mirror.join("hard")).unwrap();
        for link in ["soft", ".new"] {
            std::os::unix::fs::symlink(&outside, mirror.join(link)).unwrap();
        }
        std::os::unix::fs::symlink(home.path(), mirror.join("tree/up")).unwrap();
        nix::unistd::mkfifo(&mirror.join("fifo"), PUBLIC).unwrap();
        let root = Root::at(&mirror).unwrap();
        assert!(root.read_file("fifo".as_ref(), 100).is_err());
        assert!(root.replace_file("tree/up/outside".as_ref(), b"").is_err());
        for name in ["hard", "soft", "fifo", "new/log"] {
            (0..2).for_each(|_| root.append_file(name.as_ref(), b"line\n", 100).unwrap());
            assert_eq!(root.read_file(name.as_ref(), 100).unwrap(), b"line\nline\n");
        }
        root.remove_all("tree".as_ref()).unwrap();
        assert!(!mirror.join("tree").exists());
        assert_eq!(fs::read_to_string(outside).unwrap(), "untouched");
    }
}
