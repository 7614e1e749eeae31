ALTER TABLE rows ADD COLUMN renamed INTEGER NOT NULL DEFAULT 0;
ALTER TABLE rows ADD COLUMN awaited INTEGER; -- 0 a version that was read, 1 our own write

-- Format 2 kept an inode with no stamp as a stamp of an impossible size: -1 for a file that had gone,
-- and -3 for a new name that was not stored yet.
UPDATE rows SET local_hash = NULL, local_kind = NULL WHERE size = -1;
UPDATE rows SET renamed = (size = -3), size = NULL, mtime = NULL, ctime = NULL WHERE size < 0;
