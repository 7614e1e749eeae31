-- What format 3 adds to the sample of format 2. Every later build must open it.
PRAGMA user_version = 3;
UPDATE rows SET renamed = 1, awaited = 1, inode = 5 WHERE path = 'odd';
