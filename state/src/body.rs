//! A file's bytes, in memory or still on disk.

use std::{fs::File, io, ops::Range, os::unix::fs::FileExt, sync::Arc};

use bytes::Bytes;

#[derive(Debug, Clone)]
pub enum Body {
    Bytes(Bytes),
    /// The first `len` bytes of a file too big to hold, read by offset. Somebody may write to it meanwhile.
    File {
        file: Arc<File>,
        len: u64,
    },
}

impl Body {
    /// The content, unless it is too big to have been held.
    pub fn held(&self) -> Option<&Bytes> {
        match self {
            Self::Bytes(bytes) => Some(bytes),
            Self::File { .. } => None,
        }
    }

    pub fn size(&self) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes.len() as u64,
            Self::File { len, .. } => *len,
        }
    }

    /// Fails if the range is not all there. Blocks, for a file.
    pub fn read(&self, range: Range<u64>) -> io::Result<Bytes> {
        match self {
            _ if range.end > self.size() => Err(io::ErrorKind::UnexpectedEof.into()),
            Self::Bytes(bytes) => Ok(bytes.slice(range.start as usize..range.end as usize)),
            Self::File { file, .. } => {
                let mut bytes = vec![0; (range.end - range.start) as usize];
                file.read_exact_at(&mut bytes, range.start).map(|()| bytes.into())
            }
        }
    }
}
