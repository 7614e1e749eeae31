-- How format 2 spelled a file that has gone, one with no stamp, and a new name that is not stored yet.
INSERT INTO rows (path, remote, unconfirmed, base_revision, local_hash, local_kind, opaque, inode, size, mtime, ctime, unvouched, held)
VALUES ('x/gone', 1, 0, '', zeroblob(32), 0, 0, 11, -1, 0, 0, 0, 0),
       ('x/new', 1, 0, '', zeroblob(32), 0, 0, 12, -3, 0, 0, 0, 0),
       ('x/unread', 1, 0, '', zeroblob(32), 0, 0, 13, -2, 0, 0, 0, 0);
