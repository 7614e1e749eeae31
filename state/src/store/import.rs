//! Taking in what earlier releases kept in the state folder: `bases-v1.db` and `history-v1/`.
//!
//! Each is removed only once the store has what it held, so a crash or a full disk repeats the import.

use std::{
    collections::HashMap,
    fs::{self, File},
    io,
    path::Path,
    sync::Arc,
};

use bytes::Bytes;
use jiff::Timestamp;
use rusqlite::Connection;

use super::{Deposit, Edit, NotKept, Pin, Store, Version};
use crate::{Body, Hash, RelPath, changes, index::is_damage, row::Kind};

const BASES_FILE: &str = "bases-v1.db";
/// Has a file `<hash>.<first half of the path's hash>` for each version, dated when it was kept.
const HISTORY_DIR: &str = "history-v1";
const MAX_BLOCK_BYTES: usize = 2 << 20;
/// Versions that are open at once.
const BATCH: usize = 256;

impl Store {
    pub fn import(&self) -> io::Result<()> {
        let (bases, history) = (self.folder.join(BASES_FILE), self.folder.join(HISTORY_DIR));
        if bases.exists() {
            match self.import_bases(&bases) {
                // They were only a cache.
                Err(error)
                    if error.get_ref().and_then(|it| it.downcast_ref()).is_some_and(is_damage) => {}
                imported => imported?,
            }
            self.commit()?;
            // A database that was never written to has no journal.
            fs::remove_file(bases.with_extension("db-journal")).ok();
            fs::remove_file(bases)?;
        }
        if history.exists() {
            self.import_history(&history)?;
            fs::remove_dir_all(history)?;
        }
        Ok(())
    }

    fn import_bases(&self, file: &Path) -> io::Result<()> {
        let old = Connection::open(file).map_err(io::Error::other)?;
        let mut select = old.prepare("SELECT id, packed FROM blocks").map_err(io::Error::other)?;
        let blocks = select.query_map([], |row| Ok((row.get(0)?, row.get::<_, Vec<u8>>(1)?)));
        for block in blocks.map_err(io::Error::other)? {
            let (id, packed) = block.map_err(io::Error::other)?;
            let Ok(block) = zstd::bulk::decompress(&packed, MAX_BLOCK_BYTES) else { continue };
            let mut edits = Vec::new();
            for (path, start, end) in members(&old, id).map_err(io::Error::other)? {
                let text = block.get(start as usize..end as usize).map(Bytes::copy_from_slice);
                let Ok(path) = RelPath::new(&path) else { continue };
                // A run whose import failed may have saved a newer one.
                if !self.with_catalog(|catalog| catalog.has_base(&path))? {
                    edits.push(Edit::Base { path, text, is_apart: false });
                }
            }
            self.edit(&edits)?;
        }
        Ok(())
    }

    fn import_history(&self, dir: &Path) -> io::Result<()> {
        let (mut paths, mut links) = (HashMap::new(), Vec::new());
        for entry in changes::read_since(&self.folder, Timestamp::MIN)?.entries {
            links.extend(entry.before.filter(|it| it.kind == Kind::Symlink).map(|it| it.hash));
            paths.insert(Hash::of(entry.path.as_str()).short(), entry.path);
        }
        links.sort();
        let deposit = |name: &Path| -> io::Result<Option<Deposit>> {
            let parts = name.file_name().and_then(|name| name.to_str()?.split_once('.'));
            let Some((Ok(hash), owner)) = parts.map(|(hash, owner)| (hash.parse(), owner)) else {
                return Ok(None);
            };
            let file = File::open(name)?;
            let found = file.metadata()?;
            let version = Version {
                // One whose path the record has lost is still found by its hash.
                path: paths.get(owner).cloned().unwrap_or_default(),
                hash,
                size: found.len(),
                is_link: links.binary_search(&hash).is_ok(),
                mode: None,
                time: found.modified()?.try_into().unwrap_or_default(),
                pin: Pin::History,
            };
            Ok(Some((version, Body::File { file: Arc::new(file), len: found.len() })))
        };
        let names: Vec<_> =
            fs::read_dir(dir)?.map(|it| Ok(it?.path())).collect::<io::Result<_>>()?;
        for names in names.chunks(BATCH) {
            let deposits = names.iter().filter_map(|name| deposit(name).transpose());
            for outcome in self.keep(&deposits.collect::<io::Result<Vec<_>>>()?) {
                if let Err(NotKept::Failed(cause)) = outcome {
                    return Err(io::Error::other(cause));
                }
            }
            // At once, so that the import needs little room of its own.
            names.iter().try_for_each(fs::remove_file)?;
        }
        Ok(())
    }
}

fn members(old: &Connection, block: i64) -> rusqlite::Result<Vec<(String, u32, u32)>> {
    let mut select = old.prepare_cached("SELECT path, start, end FROM bases WHERE block = ?")?;
    select.query_map([block], |row| Ok((row.get(0)?, row.get(1)?, row.get(2)?)))?.collect()
}
