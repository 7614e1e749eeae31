//! The tables of format 2. An index gets them only when something is first to be kept there, so
//! that builds which know only format 1 go on opening every other.

use rusqlite::{Connection, OptionalExtension, Result, Transaction};

use super::columns::{invalid, json, to_json};
use crate::{RelPath, coverage::Supplement};

pub fn read(connection: &Connection) -> Result<Supplement> {
    let terms =
        connection.query_row("SELECT json FROM terms", [], |row| json(row, 0)).optional()?;
    let file = |row: &rusqlite::Row<'_>| {
        let path = RelPath::new(&row.get::<_, String>(0)?).map_err(|error| invalid(0, error))?;
        Ok((path, json(row, 1)?))
    };
    let mut select = connection.prepare("SELECT path, json FROM cache")?;
    let files = select.query_map([], file)?.collect::<Result<_>>()?;
    Ok(Supplement { terms: terms.flatten(), files })
}

pub fn write(transaction: &Transaction<'_>, changes: &Supplement) -> Result<()> {
    if let Some(terms) = &changes.terms {
        transaction.execute("REPLACE INTO terms VALUES (1, ?)", [to_json(terms)?])?;
    }
    for (path, record) in &changes.files {
        match record {
            Some(record) => transaction
                .prepare_cached("REPLACE INTO cache VALUES (?, ?)")?
                .execute([path.as_str(), &to_json(record)?])?,
            None => transaction
                .prepare_cached("DELETE FROM cache WHERE path = ?")?
                .execute([path.as_str()])?,
        };
    }
    Ok(())
}
