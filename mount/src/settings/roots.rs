//! The remote roots that flags and a paths file name.

use std::{collections::BTreeSet, fs::File, path::Path};

use relayfile_state::RemoteRoot;

use crate::{
    args::PlaceFlags,
    disk,
    exit::{Fault, Result},
};

/// Each root has an engine, with threads and an index of its own.
const MAX_ROOTS: usize = 256;

/// Sorted, without those that lie inside another, and never empty.
pub fn roots(flags: &PlaceFlags) -> Result<Vec<RemoteRoot>> {
    let mut named = flags.remote_path.clone();
    if let Some(file) = &flags.paths_file {
        named.extend(read(file).map_err(|why| unusable(file, &why))?);
        // An empty file must not come to mean the whole workspace.
        if named.is_empty() {
            return Err(unusable(file, "it names no remote path"));
        }
    }
    if named.is_empty() {
        named.push(RemoteRoot::default());
    }
    outermost(named)
}

fn read(file: &Path) -> Result<Vec<RemoteRoot>, String> {
    parse(&File::open(file).and_then(disk::read_text).map_err(|error| error.to_string())?)
}

fn unusable(file: &Path, why: &str) -> Fault {
    let expected = "expected UTF-8 text with one path a line, or a JSON array of paths";
    Fault::setting(format!("cannot use --paths-file {}: {why}; {expected}", file.display()))
}

fn parse(text: &str) -> Result<Vec<RemoteRoot>, String> {
    let paths: Vec<String> = if text.trim_start().starts_with(['[', '{']) {
        serde_json::from_str(text).map_err(|error| error.to_string())?
    } else {
        let lines = text.split(['\n', '\r']).map(str::trim).filter(|line| !line.starts_with('#'));
        lines.map(bare_path).collect::<Result<_, _>>()?
    };
    let paths = paths.iter().map(|path| path.trim()).filter(|path| !path.is_empty());
    paths.map(root).collect()
}

fn root(path: &str) -> Result<RemoteRoot, String> {
    if path.split('/').any(|name| name.starts_with('*') || name.ends_with('*')) {
        return Err(format!("{path:?} has a wildcard; name the directory itself"));
    }
    RemoteRoot::new(path).map_err(|error| format!("{path:?}: {error}"))
}

/// Any text is a possible path, so a line of some other syntax would mount an empty directory.
fn bare_path(line: &str) -> Result<String, String> {
    let is_marker = |word: &str| {
        let number = word.strip_suffix(['.', ')']).is_some_and(|it| it.parse::<u32>().is_ok());
        number || ["-", "*", "+"].contains(&word)
    };
    let separates = |(at, _): (usize, &str)| line[at + 1..].trim_start().starts_with('/');
    let fault = match line {
        _ if line.starts_with(['[', '"', '\'', '`']) => "has quotes or brackets around its path",
        _ if line.starts_with("//") || line.contains(" #") => "has a comment",
        _ if line.split_once(' ').is_some_and(|(first, _)| is_marker(first)) => {
            "begins with a list's marker"
        }
        _ if line.ends_with([',', ';', ':']) => "ends in a separator",
        _ if line.match_indices([',', ';', ' ', '\t']).any(separates) => "has more than one path",
        _ => return Ok(line.to_owned()),
    };
    Err(format!("the line {line:?} {fault}"))
}

fn outermost(named: Vec<RemoteRoot>) -> Result<Vec<RemoteRoot>> {
    let mut kept: Vec<RemoteRoot> = Vec::new();
    // In this order a directory comes before everything inside it.
    for root in BTreeSet::from_iter(named) {
        if !kept.iter().any(|outer| outer.strip(root.as_str()).is_some()) {
            kept.push(root);
        }
        if kept.len() > MAX_ROOTS {
            return Err(Fault::setting(format!(
                "more than {MAX_ROOTS} remote paths were named; mount a common parent"
            )));
        }
    }
    Ok(kept)
}

#[cfg(test)]
mod tests {
    use crate::settings::tests::settings;

    fn roots_in(content: impl AsRef<[u8]>) -> Result<Vec<String>, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, content).unwrap();
        let settings =
            settings(&format!("--local-layout scoped --paths-file {}", file.path().display()));
        let settings = settings
            .map_err(|fault| fault.message.replace(file.path().to_str().unwrap(), "FILE"))?;
        Ok(settings.iter().map(|root| root.config.root.as_str().to_owned()).collect())
    }

    #[test]
    fn a_paths_file_means_the_same_however_it_was_saved() {
        for content in [
            "/a\n/a-b\n",
            "\u{feff}# roots\r\n\r\n  a/ \r\n/a-b\r\n/a/nested\r\n/a",
            "/a\r/a-b\r",
            "\u{feff} [\"/a-b\",\r\n \"/a\", \"\"]",
        ] {
            assert_eq!(roots_in(content).unwrap(), ["/a", "/a-b"], "{content:?}");
        }
    }

    #[test]
    fn a_bad_paths_file_is_named_with_the_cause() {
        for (content, cause) in [
            (&b"# nothing\n"[..], "names no remote path"),
            (b"[\"/a\",", "EOF"),
            (b"{\"paths\": []}", "expected a sequence"),
            (b"/a/../b", "`..`"),
            (b"// exported\n[\"/a\"]", "// exported"),
            (b"/a # the first", "a comment"),
            (b"- /a\n- /b", "a list's marker"),
            (b"1. /a", "a list's marker"),
            (b"paths:\n  /a", "ends in a separator"),
            (b"/a,\n/b", "ends in a separator"),
            (b"/a, /b", "more than one path"),
            (b"/a /b", "more than one path"),
            (b"/a/**", "a wildcard"),
            (b"[\"/a/*.md\"]", "a wildcard"),
            (b"\xff\xfe/\0a\0", "valid UTF-8"),
        ] {
            let message = roots_in(content).unwrap_err();
            assert!(message.contains("--paths-file FILE") && message.contains(cause), "{message}");
        }
    }

    #[test]
    fn there_is_a_limit_to_the_roots() {
        let many: String = (0..300).map(|n| format!("/{n}\n")).collect();
        assert!(roots_in(many).unwrap_err().contains("more than 256"));
    }
}
