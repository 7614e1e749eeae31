//! Variables, which stand in for the flags that were not given.
//!
//! A blank one is unset. A malformed boolean, number or duration costs a warning and the default
//! applies, as launchers expect. Any other bad value is an error: a misspelt `pull-only`, or
//! `RELAYFILE_MOUNT_REVIEW=yes`, must not upload.

use std::{
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
};

use clap::Arg;

use super::{Flag, Words, syntax};

/// Flags with a second variable, read when the first is unset.
const SECOND_NAMES: [(&str, &str); 2] =
    [("token", "RELAYFILE_MOUNT_TOKEN"), ("lazy-repos", "RELAYFILE_MOUNT_LAZY_GITHUB_REPOS")];

/// Adds a flag to `words` for each variable that applies, and gives the warnings.
pub fn add(
    definition: &clap::Command,
    words: &mut Words,
    variable: impl Fn(&str) -> Option<OsString>,
) -> Result<Vec<String>, clap::Error> {
    let mut warnings = Vec::new();
    let mut root = None;
    for arg in definition.get_arguments() {
        let flag = arg.get_long().unwrap_or_default();
        let Some((name, value)) = look_up(arg, &variable).filter(|_| !words.has(flag)) else {
            continue;
        };
        let problem = || format!("{name}={value:?} is not a valid value for --{flag}");
        match accept(arg, &value) {
            Some(given) if flag == "remote-path" => root = Some(given),
            Some(given) => words.mount_flags.push(given),
            None if syntax::is_scalar(arg) && !["review", "gitignore"].contains(&flag) => {
                warnings.push(format!("{}; using the default", problem()))
            }
            None => return Err(syntax::invalid(format!("{}; see --help", problem()))),
        }
    }
    // An inherited root must not be added to a list that was meant to be complete.
    if !words.has("paths-file") {
        words.mount_flags.extend(root);
    }
    Ok(warnings)
}

/// The name and trimmed value of the first of `arg`'s variables that is not blank.
fn look_up(arg: &Arg, variable: impl Fn(&str) -> Option<OsString>) -> Option<(&str, OsString)> {
    let second =
        SECOND_NAMES.iter().filter(|(flag, _)| arg.get_long() == Some(flag)).map(|(_, name)| *name);
    arg.get_env()?.to_str().into_iter().chain(second).find_map(|name| {
        let value = OsStr::from_bytes(variable(name)?.as_bytes().trim_ascii()).to_owned();
        (!value.is_empty()).then_some((name, value))
    })
}

/// `value` as a flag, if it is valid. It is parsed alone, so that a bad one can be left out.
fn accept(arg: &Arg, value: &OsStr) -> Option<Flag> {
    if !syntax::is_switch(arg) {
        let alone =
            Arg::new("value").value_parser(arg.get_value_parser().clone()).ignore_case(true);
        clap::Command::new("")
            .arg(alone)
            .try_get_matches_from(["".as_ref(), "--".as_ref(), value])
            .ok()?;
    }
    Flag::new(arg, Some(value.to_owned())).ok()
}
