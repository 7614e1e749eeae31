//! An export reads the same however it is cut, and one that is accepted says what serde_json reads in it.

#![no_main]

use libfuzzer_sys::fuzz_target;
use relayfile_state::Hash;
use relayfile_syncer::remote::ExportParser;
use serde_json::Value;

/// The files' paths and bytes, and whether the export was accepted.
fn parse(json: &[u8], piece_len: usize) -> (Vec<(String, Vec<u8>)>, bool) {
    let (mut parser, mut files) = (ExportParser::default(), Vec::new());
    let fed = json.chunks(piece_len).try_for_each(|piece| parser.feed(piece, &mut files));
    assert!(files.iter().all(|file| file.version.hash == Some(Hash::of(&file.bytes))));
    (
        files.into_iter().map(|file| (file.path, file.bytes.into())).collect(),
        fed.and(parser.finish()).is_ok(),
    )
}

fuzz_target!(|json: &[u8]| {
    let whole = parse(json, usize::MAX);
    assert_eq!(parse(json, 1), whole);
    assert_eq!(parse(json, 2 + json.len() % 61), whole);
    // We take content that serde_json does not: raw control bytes, bad UTF-8 and half a surrogate pair.
    let ((files, true), Ok(items)) = (whole, serde_json::from_slice::<Vec<Value>>(json)) else {
        return;
    };
    assert_eq!(files.len(), items.len());
    for ((path, bytes), item) in files.iter().zip(items) {
        assert_eq!(item["path"], *path);
        if item["encoding"].is_null() && item["target"].is_null() {
            assert_eq!(item["content"].as_str().unwrap_or_default().as_bytes(), bytes);
        }
    }
});
