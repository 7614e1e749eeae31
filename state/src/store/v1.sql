-- Each row keeps `size` bytes, from `start` in a pack, for one reason. Times are in milliseconds.
CREATE TABLE IF NOT EXISTS pins (
    path TEXT NOT NULL,
    pin TEXT NOT NULL,
    hash BLOB NOT NULL,
    pack INTEGER NOT NULL,
    start INTEGER NOT NULL,
    size INTEGER NOT NULL,
    is_link INTEGER NOT NULL DEFAULT 0,
    mode INTEGER,
    time INTEGER,
    -- What it counts against the history's size. Only the newest row of a hash counts.
    weight INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX IF NOT EXISTS pins_by_path ON pins (path, pin);
CREATE INDEX IF NOT EXISTS pins_by_hash ON pins (substr(hash, 1, 6));
CREATE INDEX IF NOT EXISTS pins_by_pack ON pins (pack);
CREATE INDEX IF NOT EXISTS pins_by_time ON pins (time, weight) WHERE time IS NOT NULL;

-- The modes with which a path's agreed bytes, and its latest ones, were last seen on disk.
CREATE TABLE IF NOT EXISTS modes (
    path TEXT NOT NULL,
    hash BLOB NOT NULL,
    mode INTEGER NOT NULL,
    deleted_at INTEGER,
    PRIMARY KEY (path, hash)
) WITHOUT ROWID;

CREATE TABLE IF NOT EXISTS marks (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    name TEXT NOT NULL UNIQUE,
    time TEXT NOT NULL
);
-- A file of the marks from number `since` on, and before `until`. So a mark adds only what has changed.
CREATE TABLE IF NOT EXISTS marked (
    path TEXT NOT NULL,
    since INTEGER NOT NULL,
    until INTEGER,
    hash BLOB NOT NULL,
    mode INTEGER, -- None, for a symlink.
    PRIMARY KEY (path, since)
) WITHOUT ROWID;
