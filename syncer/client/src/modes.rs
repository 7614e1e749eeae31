//! Execute bits and symlinks on a service without `symlink-v1`, where they ride in a file's metadata.
//!
//! The execute bit is a property, because a write that knows nothing of properties keeps them. It is
//! repeated in the content type, which is all that an event shows. A symlink is a small file with a
//! content type of its own, so any other client's write makes it a file again.
//!
//! Metadata that says nothing leaves the mode unknown, and so never takes a bit away.

mod finder;

use relayfile_state::row::{Kind, Version};
use serde_json::{Value, json, value::RawValue};

pub use self::finder::Finder;
use super::{content_type, refusal::quote};

const MODE: &str = "relayfile.mode";
/// A query matches whole values, so it needs a property that has only one.
const MARK: (&str, &str) = ("relayfile.hasMode", "1");
const LINK_TYPE: &str = "application/x-symlink";
const PARAMETER: &str = "; mode=";

fn octal(kind: Kind) -> &'static str {
    if kind == Kind::Executable { "755" } else { "644" }
}

/// A plain file has the usual type, unless it was something else before.
pub fn content_type(path: &str, kind: Kind, is_news: bool) -> String {
    match kind {
        Kind::Symlink => LINK_TYPE.into(),
        Kind::File if !is_news => content_type::of(path).into(),
        _ => [content_type::of(path), PARAMETER, octal(kind)].concat(),
    }
}

/// A write replaces all of a file's semantics, so it sends back those that the file `had`.
pub fn semantics(had: Value, kind: Kind) -> Value {
    let mut semantics = if had.is_object() { had } else { json!({}) };
    let properties = &mut semantics["properties"];
    if !properties.is_object() {
        *properties = json!({});
    }
    (properties[MODE], properties[MARK.0]) = (octal(kind).into(), MARK.1.into());
    semantics
}

/// The properties among a file's semantics, if its mode may be one of them.
pub fn properties(semantics: Option<&RawValue>) -> Value {
    let semantics = semantics.map(RawValue::get).filter(|text| text.contains(MODE));
    let mut semantics: Value =
        semantics.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
    semantics.get_mut("properties").map(Value::take).unwrap_or_default()
}

/// What a file's metadata says that it is.
pub fn kind(path: &str, content_type: Option<&str>, properties: &Value) -> Option<Kind> {
    if content_type == Some(LINK_TYPE) {
        return Some(Kind::Symlink);
    }
    let said = match &properties[MODE] {
        Value::Null => content_type?.split_once(PARAMETER)?.1,
        property => property.as_str().unwrap_or_default(),
    };
    let bits = u32::from_str_radix(said, 8).ok().filter(|bits| *bits <= 0o7777);
    if bits.is_none() {
        let (path, said) = (quote(path, ""), quote(said, ""));
        tracing::warn!("the mode of {path} is ignored, since `{said}` is no octal mode");
    }
    bits.map(Kind::of_file)
}

/// Adds `kind` to a version of which the service itself says nothing. The umask does the rest.
pub fn complete(version: Version, kind: Option<Kind>) -> Version {
    match kind.filter(|_| version.omits_mode()) {
        None => version,
        Some(Kind::Symlink) => Version { symlink: true, ..version },
        Some(Kind::Executable) => Version { mode: Some(0o777), ..version },
        Some(Kind::File) => Version { mode: Some(0o666), ..version },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_is_read_back_from_an_event_and_from_a_file() {
        for written in [Kind::File, Kind::Executable, Kind::Symlink] {
            let content_type = content_type("/a", written, true);
            for properties in [Value::Null, semantics(Value::Null, written)["properties"].take()] {
                assert_eq!(kind("/a", Some(&content_type), &properties), Some(written));
            }
        }
    }

    #[test]
    fn another_clients_write_keeps_an_execute_bit_and_ends_a_symlink() {
        for (written, read) in [(Kind::Executable, Kind::Executable), (Kind::Symlink, Kind::File)] {
            let properties = &semantics(Value::Null, written)["properties"];
            assert_eq!(kind("/a", Some("text/plain"), properties), Some(read));
        }
    }

    #[test]
    fn a_malformed_mode_says_nothing() {
        for mode in [json!("rwx"), json!(""), json!("-755"), json!("77777"), json!(755), json!([])]
        {
            assert_eq!(kind("/a", None, &json!({ MODE: mode })), None, "{mode}");
        }
        assert_eq!(kind("/a", Some("text/plain; mode=x"), &json!("no map")), None);
    }
}
