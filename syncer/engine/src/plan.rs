//! The decision for one path, as a pure function of its three trees.
//!
//! Hashes decide. Bootstrap, live sync, audit and recovery differ only in how they learn the inputs.

use relayfile_state::row::Content;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Nothing,
    /// Both sides came to the same state: make it the base.
    Agree,
    Download,
    /// Remove the local file.
    Remove,
    /// Give the local file the remote one's mode.
    Chmod,
    Upload,
    /// Delete the remote file.
    Delete,
    /// Both sides changed: merge them, or keep the local bytes as a conflict copy.
    Merge,
}

/// An empty input means that the path is known to be absent there. A side that is unknown or
/// unreadable has no plan.
pub fn plan(remote: Option<Content>, base: Option<Content>, local: Option<Content>) -> Action {
    if remote == local {
        return if base == local { Action::Nothing } else { Action::Agree };
    }
    let (remote_changed, local_changed) = (!same_bytes(remote, base), !same_bytes(local, base));
    match (remote, local) {
        (Some(remote), Some(local)) if remote.same_bytes(&local) => {
            if base.is_some_and(|base| base.kind == remote.kind) {
                Action::Upload
            } else {
                Action::Chmod
            }
        }
        (Some(_), Some(_)) if remote_changed && local_changed => Action::Merge,
        // An edit beats a delete, on either side.
        (Some(_), _) if remote_changed => Action::Download,
        (_, Some(_)) if local_changed => Action::Upload,
        (Some(_), _) => Action::Delete,
        (None, _) => Action::Remove,
    }
}

pub fn same_bytes(one: Option<Content>, other: Option<Content>) -> bool {
    match (one, other) {
        (Some(one), Some(other)) => one.same_bytes(&other),
        _ => one == other,
    }
}

#[cfg(test)]
mod tests {
    use relayfile_state::{Hash, row::Kind};

    use super::{Action::*, *};

    /// `-` is absent; a letter is content, with `*` if executable and `@` if a symlink.
    fn side(text: &str) -> Option<Content> {
        let kind = match &text[1..] {
            "*" => Kind::Executable,
            "@" => Kind::Symlink,
            _ => Kind::File,
        };
        (text != "-").then(|| Content { hash: Hash::of(&text[..1]), kind })
    }

    #[test]
    fn each_case_has_its_action() {
        for (case, remote, base, local, action) in [
            ("in sync", "a", "a", "a", Nothing),
            ("nowhere", "-", "-", "-", Nothing),
            ("already on disk", "a", "-", "a", Agree),
            ("the same edit on both sides", "b", "a", "b", Agree),
            ("deleted on both sides", "-", "a", "-", Agree),
            ("new on the service", "a", "-", "-", Download),
            ("edited on the service", "b", "a", "a", Download),
            ("deleted on the service", "-", "a", "a", Remove),
            ("new on disk", "-", "-", "a", Upload),
            ("edited on disk", "a", "a", "b", Upload),
            ("deleted on disk", "a", "a", "-", Delete),
            ("a remote edit beats a local delete", "b", "a", "-", Download),
            ("a local edit beats a remote delete", "-", "a", "b", Upload),
            ("edited on both sides", "b", "a", "c", Merge),
            ("created on both sides", "a", "-", "b", Merge),
            ("made executable on disk", "a", "a", "a*", Upload),
            ("made executable on the service", "a*", "a", "a", Chmod),
            ("adopted with another mode", "a*", "-", "a", Chmod),
            ("a mode does not stop a remote edit", "b", "a", "a*", Download),
            ("a symlink is not the file that spells its target", "a", "a", "a@", Upload),
        ] {
            assert_eq!(plan(side(remote), side(base), side(local)), action, "{case}");
        }
    }

    #[test]
    fn no_action_destroys_bytes_that_differ_from_the_base() {
        let sides = ["-", "a", "a*", "a@", "b", "b*", "c"].map(side);
        for remote in sides {
            for base in sides {
                for local in sides {
                    let doomed = match plan(remote, base, local) {
                        Download | Remove => local,
                        Upload | Delete if !same_bytes(remote, local) => remote,
                        _ => None,
                    };
                    assert!(
                        doomed.is_none() || same_bytes(doomed, base),
                        "{remote:?} {base:?} {local:?}"
                    );
                }
            }
        }
    }
}
