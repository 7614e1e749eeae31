//! Paths in a mirror, as plain text. The top directory is the empty path.

pub const COPIES: &str = ".relay/conflicts";
pub const SETTLED_COPIES: &str = ".relay/conflicts/resolved";
pub const RULES_FILE: &str = ".relayignore";

/// Whether `path` is `top`, or below it.
pub fn is_within(path: &str, top: &str) -> bool {
    let tail = path.strip_prefix(top);
    top.is_empty() || tail.is_some_and(|tail| tail.is_empty() || tail.starts_with('/'))
}

/// Whether one is below the other, so that no disk can hold both as files.
pub fn are_nested(one: &str, other: &str) -> bool {
    one != other && (is_within(one, other) || is_within(other, one))
}

/// From the outermost, and without the top.
pub fn ancestors(path: &str) -> impl Iterator<Item = &str> {
    path.match_indices('/').map(|(end, _)| &path[..end])
}

pub fn parent(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(parent, _)| parent)
}

pub fn join(dir: &str, name: &str) -> String {
    if dir.is_empty() { name.into() } else { format!("{dir}/{name}") }
}

/// Where `path` is once `from` has been renamed to `to`.
pub fn moved(path: &str, from: &str, to: &str) -> String {
    format!("{to}{}", &path[from.len()..])
}

/// Whether it is the engine's own, and no part of the mirrored tree.
pub fn is_private(path: &str) -> bool {
    is_within(path, ".relay")
}

pub fn is_open_conflict(path: &str) -> bool {
    is_within(path, COPIES) && !is_within(path, SETTLED_COPIES)
}

/// By a default rule, or by the one that users write.
pub fn is_ignored(path: &str, with_rules_file: bool) -> bool {
    path.split('/')
        .any(|name| name.ends_with(".swp") || (with_rules_file && name.ends_with(".log")))
}
