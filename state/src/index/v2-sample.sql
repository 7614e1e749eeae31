-- What format 2 adds to the sample of format 1. Every later build must open it.
PRAGMA user_version = 2;
INSERT INTO terms VALUES (1, '{"lazy":["data/**"],"exclude":["*.iso"],"pins":["data/keep"]}');
INSERT INTO cache VALUES ('data/a', '{"mayGo":true,"isBinary":true,"likeness":{"revision":"rev_4",
    "hash":"0404040404040404040404040404040404040404040404040404040404040404",
    "inode":5,"size":6,"mode":420,"uid":7,"gid":8,"mtime":-9,"ctime":10}}');
