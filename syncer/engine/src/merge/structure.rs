//! Files whose lines mean something only together, so that a merge which is clean by lines can break them.

use std::{collections::HashSet, fmt};

use quick_xml::events::Event as Xml;
use relayfile_state::RelPath;
use saphyr_parser::{Event as Yaml, Parser};
use serde::{
    Deserialize, Deserializer,
    de::{Error, MapAccess, SeqAccess, Visitor},
};

/// Tells a sound file of the kind that the name says, if it says one.
fn grammar(path: &RelPath) -> Option<fn(&str) -> bool> {
    let extension = path.name().rsplit_once('.')?.1.to_ascii_lowercase();
    Some(match (&*extension, path.name()) {
        ("json" | "ipynb" | "geojson" | "webmanifest", _)
        | (_, "composer.lock" | "Pipfile.lock") => {
            |text| serde_json::from_str::<Json>(text).is_ok()
        }
        ("toml", _) | (_, "Cargo.lock" | "poetry.lock" | "uv.lock") => {
            |text| toml::de::DeTable::parse(text).is_ok()
        }
        ("yaml" | "yml", _) => is_yaml,
        ("xml" | "svg" | "xsd" | "xsl" | "plist" | "csproj", _) => is_xml,
        _ => return None,
    })
}

pub fn is_structured(path: &RelPath) -> bool {
    grammar(path).is_some()
}

/// Whether two sound versions have made one that is not. A dialect, such as JSON with comments, has
/// no sound versions, and is merged as text.
pub fn is_broken_by_merge(path: &RelPath, sides: [&[u8]; 2], merged: &[u8]) -> bool {
    let Some(is_sound) = grammar(path) else { return false };
    let is_sound = |bytes: &[u8]| {
        str::from_utf8(bytes).is_ok_and(|text| is_sound(text.trim_start_matches('\u{feff}')))
    };
    !is_sound(merged) && sides.into_iter().all(is_sound)
}

/// Any value in which no object has a key twice.
struct Json;

impl<'de> Deserialize<'de> for Json {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(Self)
    }
}

macro_rules! accept {
    ($($visit:ident($($kind:ty)?)),*) => {
        $(fn $visit<E>(self $(, _: $kind)?) -> Result<Self, E> { Ok(self) })*
    };
}

impl<'de> Visitor<'de> for Json {
    type Value = Self;

    accept!(
        visit_unit(),
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_f64(f64),
        visit_str(&str)
    );

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self, A::Error> {
        while items.next_element::<Self>()?.is_some() {}
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Self, A::Error> {
        let mut keys = HashSet::new();
        while let Some((key, Self)) = entries.next_entry::<String, _>()? {
            keys.insert(key).then_some(()).ok_or_else(|| A::Error::custom("a key is repeated"))?;
        }
        Ok(self)
    }
}

/// By its events alone, so that no alias is expanded.
fn is_yaml(text: &str) -> bool {
    // For each open mapping, its keys and whether the next node is one.
    let mut open: Vec<Option<(HashSet<String>, bool)>> = Vec::new();
    for event in Parser::new_from_str(text) {
        let Ok((event, _)) = event else { return false };
        let is_node = matches!(
            event,
            Yaml::Scalar(..) | Yaml::Alias(_) | Yaml::MappingStart(..) | Yaml::SequenceStart(..)
        );
        if let Some(Some((keys, is_key))) = open.last_mut().filter(|_| is_node) {
            if let Yaml::Scalar(key, ..) = &event
                && *is_key
                && !keys.insert(key.to_string())
            {
                return false;
            }
            *is_key = !*is_key;
        }
        match event {
            Yaml::MappingStart(..) => open.push(Some((HashSet::new(), true))),
            Yaml::SequenceStart(..) => open.push(None),
            Yaml::MappingEnd | Yaml::SequenceEnd => drop(open.pop()),
            _ => {}
        }
    }
    true
}

fn is_xml(text: &str) -> bool {
    let (mut reader, mut depth, mut roots) = (quick_xml::Reader::from_str(text), 0, 0);
    reader.config_mut().expand_empty_elements = true;
    loop {
        match reader.read_event() {
            Ok(Xml::Start(tag)) if tag.attributes().all(|it| it.is_ok()) => {
                roots += usize::from(depth == 0);
                depth += 1;
            }
            Ok(Xml::End(_)) => depth -= 1,
            Ok(Xml::Eof) => return depth == 0 && roots == 1,
            Ok(Xml::Start(_)) | Err(_) => return false,
            Ok(_) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::merge::merge;

    #[test]
    fn a_merge_that_is_clean_by_lines_may_still_break_the_file() {
        let object = "{\n\"a\": 1,\n\"b\": 1,\n\"c\": 1,\n\"z\": 1\n}\n";
        let with =
            |before: &str, key: &str| object.replace(before, &format!("\"{key}\": 2,\n{before}"));
        for (name, base, local, remote, is_broken) in [
            ("r.json", "", "{\"by\": 1}\n", "{\"by\": 2}\n", true),
            ("r.json", object, &with("\"a\"", "k"), &with("\"z\"", "k"), true),
            ("r.json", object, &with("\"a\"", "k"), &with("\"z\"", "l"), false),
            ("r.jsonl", "", "{\"by\": 1}\n", "{\"by\": 2}\n", false),
            ("r.json", "// a\n", "// a\n// b\n", "// a\n// c\n", false),
            ("Cargo.toml", "[a]\n", "[a]\nk = 1\n", "[a]\nk = 2\n", true),
            ("Cargo.toml", "[a]\n", "[a]\nk = 1\n", "[a]\nl = 2\n", false),
            ("c.YML", "a: [k]\n", "a: [k]\nk: 1\n", "a: [k]\nk: {k: 2}\n", true),
            ("c.yml", "a: [k]\n", "a: [k]\nk: k\n", "a: [k]\nl: {k: 2}\n", false),
            ("p.xml", "", "<a/>\n", "<b>1</b>\n", true),
            ("p.xml", "<a/>\n", "<a/>\n<!-- 1 -->\n", "<a/>\n<!-- 2 -->\n", false),
        ] {
            let sides = [local, remote].map(str::as_bytes);
            let merged = merge(base.as_bytes(), sides[0], sides[1]).unwrap();
            let found = is_broken_by_merge(&RelPath::new(name).unwrap(), sides, &merged);
            assert_eq!(found, is_broken, "{name}: {}", String::from_utf8_lossy(&merged));
        }
    }
}
