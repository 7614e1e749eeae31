CREATE TABLE meta (id INTEGER PRIMARY KEY CHECK (id = 1), json TEXT NOT NULL);

-- A kind is 0 for a file, 1 for an executable and 2 for a symlink.
CREATE TABLE rows (
    path TEXT PRIMARY KEY,
    remote INTEGER NOT NULL, -- 0 unknown, 1 absent, 2 file, 3 symlink
    revision TEXT,
    remote_hash BLOB,
    remote_size INTEGER,
    remote_mode INTEGER,
    unconfirmed INTEGER NOT NULL,
    base_hash BLOB,
    base_kind INTEGER,
    base_revision TEXT NOT NULL,
    local_hash BLOB,
    local_kind INTEGER,
    opaque INTEGER NOT NULL,
    inode INTEGER,
    size INTEGER,
    mtime INTEGER,
    ctime INTEGER,
    unvouched INTEGER NOT NULL,
    held INTEGER NOT NULL,
    intent TEXT
) WITHOUT ROWID;

CREATE TABLE skipped (remote_path TEXT PRIMARY KEY, reason TEXT NOT NULL) WITHOUT ROWID;

CREATE TABLE aliases (local_name TEXT PRIMARY KEY, remote_name TEXT NOT NULL) WITHOUT ROWID;
