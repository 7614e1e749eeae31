//! How a [`Row`] is spelled in the columns of the `rows` table, in their order.

use rusqlite::{Error, Result, Statement, params, types::Type};
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    Hash, RelPath,
    row::{Awaited, Content, Kind, Local, Remote, Row, Stamp, Version},
};

pub const SELECT: &str = "SELECT * FROM rows ORDER BY path";
pub const REPLACE: &str =
    "REPLACE INTO rows VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)";

const KINDS: [Kind; 3] = [Kind::File, Kind::Executable, Kind::Symlink];

pub fn encode(replace: &mut Statement<'_>, path: &RelPath, row: &Row) -> Result<usize> {
    let version = row.remote.version();
    let remote = match &row.remote {
        Remote::Unknown => 0,
        Remote::Absent => 1,
        Remote::File(version) => 2 + u8::from(version.symlink),
    };
    let (local, stamp) = match row.local {
        Local::File { content, stamp } => (Some(content), stamp),
        Local::Absent | Local::Opaque => (None, None),
    };
    let kind = |content: Content| {
        KINDS.iter().zip(0u8..).find(|(kind, _)| **kind == content.kind).map(|(_, n)| n)
    };
    replace.execute(params![
        path.as_str(),
        remote,
        version.map(|version| version.revision.as_str()),
        version.and_then(|version| version.hash).map(|hash| hash.0),
        version.map(|version| version.size.cast_signed()),
        version.and_then(|version| version.mode),
        row.unconfirmed,
        row.base.map(|base| base.hash.0),
        row.base.and_then(kind),
        row.base_revision.as_str(),
        local.map(|local| local.hash.0),
        local.and_then(kind),
        row.local == Local::Opaque,
        stamp.map(|stamp| stamp.inode).or(row.inode()).map(u64::cast_signed),
        stamp.map(|stamp| stamp.size.cast_signed()),
        stamp.map(|stamp| stamp.mtime),
        stamp.map(|stamp| stamp.ctime),
        row.unvouched,
        row.held,
        row.intent.as_ref().map(to_json).transpose()?,
        row.renamed,
        row.awaited.map(|it| it == Awaited::Write),
    ])
}

pub fn decode(columns: &rusqlite::Row<'_>) -> Result<(RelPath, Box<Row>)> {
    let text = |at| columns.get_ref(at)?.as_str().map_err(|error| invalid(at, error));
    let unsigned = |at| columns.get(at).map(i64::cast_unsigned);
    let remote = match columns.get::<_, u8>(1)? {
        0 => Remote::Unknown,
        1 => Remote::Absent,
        kind => Remote::File(Version {
            revision: text(2)?.into(),
            hash: columns.get::<_, Option<_>>(3)?.map(Hash),
            size: unsigned(4)?,
            mode: columns.get(5)?,
            symlink: kind == 3,
        }),
    };
    let stamp = match columns.get::<_, Option<i64>>(15)? {
        Some(mtime) => Some(Stamp {
            inode: unsigned(13)?,
            size: unsigned(14)?,
            mtime,
            ctime: columns.get(16)?,
        }),
        None => None,
    };
    let local = match content(columns, 10)? {
        Some(content) => Local::File { content, stamp },
        None if columns.get(12)? => Local::Opaque,
        None => Local::Absent,
    };
    let row = Row {
        remote,
        unconfirmed: columns.get(6)?,
        base: content(columns, 7)?,
        base_revision: text(9)?.into(),
        local,
        unvouched: columns.get(17)?,
        held: columns.get(18)?,
        intent: json(columns, 19)?,
        inode: columns.get::<_, Option<i64>>(13)?.and_then(|it| it.cast_unsigned().try_into().ok()),
        renamed: columns.get(20)?,
        awaited: columns
            .get::<_, Option<bool>>(21)?
            .map(|own| if own { Awaited::Write } else { Awaited::Read }),
    };
    Ok((RelPath::new(text(0)?).map_err(|error| invalid(0, error))?, Box::new(row)))
}

/// A hash, and the kind in the column after it.
fn content(columns: &rusqlite::Row<'_>, at: usize) -> Result<Option<Content>> {
    let Some(hash) = columns.get::<_, Option<_>>(at)? else { return Ok(None) };
    let kind = KINDS
        .get(usize::from(columns.get::<_, u8>(at + 1)?))
        .ok_or_else(|| invalid(at + 1, "unknown kind"))?;
    Ok(Some(Content { hash: Hash(hash), kind: *kind }))
}

pub fn json<T: DeserializeOwned>(columns: &rusqlite::Row<'_>, at: usize) -> Result<Option<T>> {
    let text: Option<String> = columns.get(at)?;
    text.map(|text| serde_json::from_str(&text).map_err(|error| invalid(at, error))).transpose()
}

pub fn to_json(value: &impl Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(|error| Error::ToSqlConversionFailure(error.into()))
}

pub fn invalid(at: usize, error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Error {
    Error::FromSqlConversionFailure(at, Type::Text, error.into())
}
