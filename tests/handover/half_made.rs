//! A file that is being written goes out only if it is a growing log, or on a flush.

use std::{fs::File, io::Write};

use crate::scene::{Scene, require_kept};

#[test]
fn only_a_log_that_grows_by_whole_lines_is_sent_before_its_close() {
    if !require_kept(&["leases"]) {
        return;
    }
    let mut scene = Scene::with(&[]);
    scene.mirror.root = "/".into();
    ["rewritten.md", "linear/issues/notes.md"].iter().for_each(|name| scene.put(name, "old\n"));
    let _daemon = scene.daemon(&[]);
    let begun = [
        ("empty.md", ""),
        ("torn.md", "half a li"),
        ("report.json", "{\n"),
        ("rewritten.md", "new\n"),
        ("linear/issues/notes.md", "old\nmore\n"),
        ("z.log", "one\n"),
    ];
    let mut files = begun.map(|(name, text)| {
        let mut file = File::create(scene.path(name)).unwrap();
        file.write_all(text.as_bytes()).map(|()| file).unwrap()
    });
    scene.wait_remote("z.log", "one\n");
    files[5].write_all(b"two\n").unwrap();
    scene.wait_remote("z.log", "one\ntwo\n");
    let written: Vec<_> = scene.service.writes().into_iter().map(|it| it.path).collect();
    assert_eq!(written, ["/z.log", "/z.log"]);

    let [_empty, mut torn, _report, ..] = files;
    torn.write_all(b"ne").unwrap();
    drop(torn);
    scene.wait_remote("torn.md", "half a line");
    scene.run(&["flush"]).exits(0);
    scene.assert_mirrored();
}
