//! A spare copy of the identity, where `git clean -fdx` leaves it.
//!
//! That command removes all that git ignores, `.relay/` included, and a mirror with no identity is
//! taken for wiped: what was cleaned would be fetched again. But git spares a nested repository, so
//! the copy lies in an empty one. Its folder is itself called `.git`, a name that `git add` and
//! `git status` always pass over.

use std::io;

use super::{GITIGNORE, RelayDir, create, make_dir, open_dir, read_in, remove_if_present};
use crate::identity::FILE_NAME;

const GIT: &str = ".git";
/// What git looks for in a repository, with `HEAD`.
const GIT_DIRS: [&str; 2] = ["objects", "refs"];
const HEAD: &[u8] = b"ref: refs/heads/main\n";

impl RelayDir {
    /// The identity; after a `git clean`, its spare copy.
    pub fn read_identity(&self) -> io::Result<Option<Vec<u8>>> {
        match self.read(FILE_NAME)? {
            // `rm .relay/*` spares the copy too, but unlike git it leaves `.gitignore`.
            None if self.read(GITIGNORE)?.is_none() => Ok(self.spare_identity()),
            identity => Ok(identity),
        }
    }

    pub fn spare_identity(&self) -> Option<Vec<u8>> {
        let repository = open_dir(open_dir(self.open().ok()?, GIT).ok()?, GIT);
        read_in(repository, FILE_NAME).ok()?
    }

    /// A copy that is torn or old only makes the mirror look wiped, so it is written the quick way.
    pub fn keep_spare_identity(&self, identity: &[u8]) -> io::Result<()> {
        let repository = make_dir(&make_dir(&self.open()?, GIT)?, GIT)?;
        for name in GIT_DIRS {
            make_dir(&repository, name)?;
        }
        match create(&repository, "HEAD", HEAD) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            created => created?,
        }
        remove_if_present(&repository, FILE_NAME)?;
        create(&repository, FILE_NAME, identity)
    }
}
