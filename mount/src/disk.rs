//! Paths and small files outside the mirror. Everything here blocks.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::{Component, Path, PathBuf},
};

use crate::exit::{Fault, Result};

/// Far above any paths file, token or record of ours, and small enough to refuse a wrong file at once.
const MAX_TEXT_BYTES: u64 = 1 << 20;

/// Absolute and without `..`, judged by the text alone, as upstream spells the paths in its ids.
pub fn absolute(path: &Path) -> Result<PathBuf> {
    let failed = |why: &dyn std::fmt::Display| {
        Fault::failed(format!("cannot use the path {}: {why}", path.display()))
    };
    let mut clean = PathBuf::new();
    for component in std::path::absolute(path).map_err(|error| failed(&error))?.components() {
        match component {
            Component::ParentDir => drop(clean.pop()),
            name => clean.push(name),
        }
    }
    match clean.to_str() {
        Some(_) => Ok(clean),
        None => Err(failed(&"it is not valid UTF-8; rename it")),
    }
}

/// An absolute path with symlinks resolved, as far as it exists.
pub fn real(path: &Path) -> PathBuf {
    fs::canonicalize(path).unwrap_or_else(|_| match path.parent().zip(path.file_name()) {
        Some((parent, name)) => real(parent).join(name),
        None => path.to_owned(),
    })
}

/// The text of a small file, without the byte-order mark that some editors add.
pub fn read_text(file: File) -> io::Result<String> {
    let mut limited = file.take(MAX_TEXT_BYTES + 1);
    let mut text = String::new();
    let read = limited.read_to_string(&mut text);
    if limited.limit() == 0 {
        return Err(io::Error::other(format!("it is larger than {} MiB", MAX_TEXT_BYTES >> 20)));
    }
    read?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_is_cleaned_by_its_text_and_resolved_as_far_as_it_exists() {
        assert_eq!(absolute("/a/./b/../../../c//d/".as_ref()).unwrap(), Path::new("/c/d"));
        let home = tempfile::tempdir().unwrap();
        std::os::unix::fs::symlink(".", home.path().join("link")).unwrap();
        assert_eq!(real(&home.path().join("link/not/yet")), real(home.path()).join("not/yet"));
    }

    #[test]
    fn an_endless_file_is_refused() {
        let error = read_text(File::open("/dev/zero").unwrap()).unwrap_err();
        assert_eq!(error.to_string(), "it is larger than 1 MiB");
    }
}
