//! Any command line and environment is read or refused, never a panic.
//! Each line of the input is a word, or a variable if it looks like `RELAYFILE_...=value`.

#![no_main]

use std::{ffi::OsString, os::unix::ffi::OsStringExt};

use libfuzzer_sys::fuzz_target;
use relayfile_mount::args;

fuzz_target!(|input: &[u8]| {
    let (variables, words): (Vec<_>, Vec<_>) =
        input.split(|&byte| byte == b'\n').partition(|line| line.starts_with(b"RELAYFILE_"));
    let owned = |bytes: &[u8]| OsString::from_vec(bytes.to_vec());
    let variable = |name: &str| {
        variables
            .iter()
            .find_map(|line| line.strip_prefix(name.as_bytes())?.strip_prefix(b"="))
            .map(owned)
    };
    match args::parse(words.into_iter().map(owned), variable) {
        Ok(invocation) => {
            assert!(invocation.command.is_none() || invocation.flags.one_shot().is_none())
        }
        Err(answer) => assert!(!answer.to_string().is_empty()),
    }
});
