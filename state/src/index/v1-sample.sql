-- An index as format 1 wrote it. Every later build must open it.
PRAGMA user_version = 1;
INSERT INTO meta VALUES (1, '{"epoch":{"indexId":7,"generation":3},"syncMode":"","following":true,
    "cursor":{"id":"evt_9","timestamp":"then"},"listed":false,"listing":null,"listedAt":null,
    "bootstrapped":true,"reconciledAt":null,"suspicion":null}');
INSERT INTO rows VALUES ('a/edited',
    2, 'rev_2', x'0202020202020202020202020202020202020202020202020202020202020202', 7, 493, 1,
    x'0101010101010101010101010101010101010101010101010101010101010101', 1, 'rev_1',
    x'0303030303030303030303030303030303030303030303030303030303030303', 2, 0, -1, 9, -1, 4,
    1, 1, '{"send":{"content":null,"revision":"rev_1","key":"key","sent_at":"2026-01-01T00:00:00Z"}}');
INSERT INTO rows VALUES ('odd',
    1, NULL, NULL, NULL, NULL, 0, NULL, NULL, '', NULL, NULL, 1, NULL, NULL, NULL, NULL, 0, 0, NULL);
INSERT INTO skipped VALUES ('/..', 'reason');
INSERT INTO aliases VALUES ('short', 'long');
