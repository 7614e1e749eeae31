//! Go's flag syntax, respelled for clap.
//!
//! `-x` is `--x`. A flag that takes a value takes the next word, whatever that looks like. A boolean
//! never does, and is turned off by `--x=false`. Of repeats, the last wins.

use std::{
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
};

use clap::{Arg, ArgAction, error::ErrorKind};

use super::values;

/// A command line, sorted by who is to read each word.
#[derive(Debug, Default)]
pub struct Words {
    pub mount_flags: Vec<Flag>,
    command: Option<OsString>,
    command_flags: Vec<Flag>,
    operands: Vec<OsString>,
}

#[derive(Debug)]
pub struct Flag {
    pub name: String,
    value: Value,
}

#[derive(Debug)]
enum Value {
    On,
    Text(OsString),
    /// Left out for clap, but still given: it overrides the flag's variable.
    Off,
}

impl Words {
    pub fn read(
        definition: &clap::Command,
        words: impl IntoIterator<Item = OsString>,
    ) -> Result<Self, clap::Error> {
        let mut words = words.into_iter();
        let mut flags: Vec<Flag> = Vec::new();
        let mut plain = Vec::new();
        while let Some(word) = words.next() {
            if word == "--" {
                plain.extend(words.by_ref());
                break;
            }
            let Some((name, attached)) = split(&word) else {
                if plain.is_empty() {
                    refuse_detached_boolean(&word, flags.last())?;
                }
                plain.push(word);
                // What follows the name of the program to run is that program's.
                if plain.len() > 1 && plain[0] == "run" {
                    plain.extend(words.by_ref());
                }
                continue;
            };
            let command = plain.first().and_then(|name| definition.find_subcommand(name));
            let commands_own = command.and_then(|command| find(command, &name));
            let Some(arg) = commands_own.or(find(definition, &name)) else {
                // `--help`, or a mistake that clap will name: either way nothing after it counts.
                flags.push(Flag { name, value: Value::On });
                break;
            };
            let value = attached.or_else(|| if is_boolean(arg) { None } else { words.next() });
            if !matches!(arg.get_action(), ArgAction::Append) {
                flags.retain(|earlier| earlier.name != name);
            }
            flags.push(Flag::new(arg, value)?);
        }
        Ok(Self::sort(definition, flags, plain))
    }

    /// The first plain word is the command. It gets its own flags, and unknown ones so that clap
    /// suggests from among those.
    fn sort(definition: &clap::Command, flags: Vec<Flag>, plain: Vec<OsString>) -> Self {
        let mut plain = plain.into_iter();
        let command = plain.next();
        let known = command.as_ref().and_then(|name| definition.find_subcommand(name));
        let (command_flags, mount_flags) = flags.into_iter().partition(|flag| {
            known.is_some_and(|command| {
                find(command, &flag.name).is_some() || find(definition, &flag.name).is_none()
            })
        });
        Self { mount_flags, command, command_flags, operands: plain.collect() }
    }

    pub fn has(&self, name: &str) -> bool {
        self.mount_flags.iter().any(|flag| flag.name == name)
    }

    pub fn ask_for_help(&self) -> bool {
        let mut flags = self.mount_flags.iter().chain(&self.command_flags);
        self.names_command("help") || flags.any(|flag| ["help", "h"].contains(&&*flag.name))
    }

    /// Whether the program is only to describe itself, which no variable may prevent.
    pub fn only_describe(&self) -> bool {
        self.ask_for_help()
            || self.has("version")
            || ["version", "completions", "man"].iter().any(|name| self.names_command(name))
    }

    pub fn names_command(&self, name: &str) -> bool {
        self.command.as_ref().is_some_and(|command| command == name)
    }

    pub fn respell(self) -> Vec<OsString> {
        let mut words = vec![crate::NAME.into()];
        words.extend(self.mount_flags.into_iter().filter_map(Flag::respell));
        words.extend(self.command);
        words.extend(self.command_flags.into_iter().filter_map(Flag::respell));
        if self.operands.iter().any(|operand| operand.as_bytes().starts_with(b"-")) {
            words.push("--".into());
        }
        words.extend(self.operands);
        words
    }
}

impl Flag {
    pub fn on(name: &str) -> Self {
        Self { name: name.into(), value: Value::On }
    }

    pub fn new(arg: &Arg, value: Option<OsString>) -> Result<Self, clap::Error> {
        let name = arg.get_long().unwrap_or_default().to_owned();
        let value = match value {
            None if is_boolean(arg) => Value::On,
            None => return Err(invalid(format!("--{name} needs a value"))),
            Some(text) if is_switch(arg) => match values::boolean(&text.to_string_lossy()) {
                Ok(true) => Value::On,
                Ok(false) => Value::Off,
                Err(why) => {
                    return Err(invalid(format!(
                        "invalid value '{}' for '--{name}': {why}",
                        text.display()
                    )));
                }
            },
            // Launchers pass `--flag "$UNSET"`.
            Some(text) if text.as_bytes().trim_ascii().is_empty() && !is_scalar(arg) => Value::Off,
            Some(text) => Value::Text(text),
        };
        Ok(Self { name, value })
    }

    fn respell(self) -> Option<OsString> {
        let dashes = if self.name == "h" { "-" } else { "--" };
        let mut word = OsString::from(format!("{dashes}{}", self.name));
        match self.value {
            Value::On => {}
            Value::Text(text) => word.extend([OsStr::new("="), &text]),
            Value::Off => return None,
        }
        Some(word)
    }
}

/// `--websocket false`, of which clap would only say that there is no command `false`.
fn refuse_detached_boolean(word: &OsStr, previous: Option<&Flag>) -> Result<(), clap::Error> {
    let word = word.to_string_lossy();
    if values::boolean(&word).is_err() {
        return Ok(());
    }
    let name = previous.map_or("FLAG", |flag| &flag.name);
    Err(invalid(format!("unexpected word '{word}'; a boolean is written --{name}={word}")))
}

/// The name and attached value of a word that is a flag.
fn split(word: &OsStr) -> Option<(String, Option<OsString>)> {
    let text = word.as_bytes().strip_prefix(b"-").filter(|text| !text.is_empty())?;
    let mut parts = text.strip_prefix(b"-").unwrap_or(text).splitn(2, |byte| *byte == b'=');
    let name = match parts.next()? {
        b"" => return None,
        b"V" => "version".into(),
        name => String::from_utf8_lossy(name).into_owned(),
    };
    Some((name, parts.next().map(|value| OsStr::from_bytes(value).to_owned())))
}

fn find<'a>(command: &'a clap::Command, name: &str) -> Option<&'a Arg> {
    command.get_arguments().find(|arg| arg.get_long() == Some(name))
}

pub fn is_switch(arg: &Arg) -> bool {
    matches!(arg.get_action(), ArgAction::SetTrue)
}

fn is_boolean(arg: &Arg) -> bool {
    is_switch(arg) || arg.is_require_equals_set()
}

/// A boolean, number or duration, as opposed to a name, path or choice.
pub fn is_scalar(arg: &Arg) -> bool {
    let mut kinds = arg.get_value_names().into_iter().flatten();
    is_boolean(arg) || kinds.any(|kind| ["DURATION", "N", "RATIO"].contains(&kind.as_str()))
}

pub fn invalid(message: String) -> clap::Error {
    clap::Error::raw(ErrorKind::InvalidValue, message + "\n")
}
