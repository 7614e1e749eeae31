//! What to do about one path, as a pure function of our change, the branch's, and the one that the two
//! last agreed on.

use bytes::Bytes;
use relayfile_state::{
    RelPath,
    row::{Content, Kind, UNKNOWN_REVISION},
};

use crate::engine::{branch::Change, merge, revision_number};

#[derive(Debug, PartialEq)]
pub enum Step {
    Agree,
    Store,
    /// Only the branch has changed, so this can wait until the mirror catches up.
    Follow,
    /// The branch's change takes the place of ours, which has no work of its own.
    Adopt,
    /// The file stays, and is from now on an edit of this change's base.
    Rebase(Change),
    /// Both have edited this version. The result is an edit of the newer base.
    Merge {
        ancestor: Option<Content>,
        newer: Change,
    },
}

pub fn step(agreed: Option<&Change>, ours: Option<&Change>, theirs: Option<&Change>) -> Step {
    let (ours, theirs) = match (ours, theirs) {
        _ if ours == theirs => return Step::Agree,
        _ if theirs == agreed => return Step::Store,
        _ if ours == agreed => return Step::Follow,
        (None, _) => return Step::Adopt,
        (Some(ours), Some(theirs)) => (ours, theirs),
        // What we have edited further was published or dropped. Either way the workspace's version is
        // now a change of it, which the engine merges.
        (Some(ours), None) => {
            return match agreed.filter(|agreed| agreed.base == ours.base) {
                Some(agreed) => Step::Rebase(edit_of(agreed.version, ours.version)),
                None => Step::Store,
            };
        }
    };
    let age = |change: &Change| change.base.map(|_| revision_number(&change.revision));
    let (older, newer) = if age(ours) <= age(theirs) { (ours, theirs) } else { (theirs, ours) };
    match (ours.version, theirs.version) {
        // With too old a base, a peer's change is merged twice. With too new a one, it is undone.
        (one, other) if one == other => Step::Rebase(older.clone()),
        // An edit beats a delete.
        (None, _) => Step::Adopt,
        (_, None) => Step::Store,
        _ => {
            let ancestor = agreed.map_or(older.base, |agreed| agreed.version);
            Step::Merge { ancestor, newer: newer.clone() }
        }
    }
}

pub fn edit_of(base: Option<Content>, version: Option<Content>) -> Change {
    Change { base, revision: UNKNOWN_REVISION.into(), version }
}

/// The kind and bytes that have both sides' changes, unless those collide. It may block for a while.
pub fn merge(
    path: &RelPath,
    ancestor: (Kind, Bytes),
    ours: (Kind, Bytes),
    theirs: (Kind, Bytes),
) -> Option<(Kind, Bytes)> {
    if [ancestor.0, ours.0, theirs.0].contains(&Kind::Symlink) {
        return None;
    }
    let bytes = match () {
        _ if ours.1 == ancestor.1 || ours.1 == theirs.1 => theirs.1,
        _ if theirs.1 == ancestor.1 => ours.1,
        _ => merge::merge_kin(&ancestor.1, &ours.1, &theirs.1)
            .filter(|merged| !merge::is_broken_by_merge(path, [&ours.1, &theirs.1], merged))?
            .into(),
    };
    Some((if ours.0 == ancestor.0 { theirs.0 } else { ours.0 }, bytes))
}

#[cfg(test)]
mod tests {
    use relayfile_state::Hash;

    use super::*;

    /// A base and a version, each a letter or `-`. A later letter is a later revision.
    fn change(text: &str) -> Option<Change> {
        let side = |at: usize| {
            let letter = text.get(at..=at).filter(|it| *it != "-")?;
            Some(Content { hash: Hash::of(letter), kind: Kind::File })
        };
        let revision = format!("rev_{}", text.bytes().next()?).into();
        Some(Change { base: side(0), revision, version: side(1) })
    }

    #[test]
    fn each_case_has_its_step() {
        let rebase = |text| Step::Rebase(change(text).unwrap());
        let merge = |ancestor, newer| Step::Merge {
            ancestor: change(ancestor).unwrap().base,
            newer: change(newer).unwrap(),
        };
        for (case, agreed, ours, theirs, expected) in [
            ("stored", "ax", "ax", "ax", Step::Agree),
            ("published", "ax", "", "", Step::Agree),
            ("a first edit", "", "ax", "", Step::Store),
            ("dropped here", "ax", "", "ax", Step::Store),
            ("a new sandbox", "", "", "ax", Step::Follow),
            ("dropped there", "ax", "ax", "", Step::Follow),
            ("dropped here and edited there", "ax", "", "ay", Step::Adopt),
            ("published there and edited here", "ax", "ay", "", rebase("xy")),
            ("published there and merged here", "ax", "by", "", Step::Store),
            ("adopted just before a crash", "", "bx", "ax", rebase("ax")),
            ("deleted here and edited there", "", "a-", "ax", Step::Adopt),
            ("edited here and deleted there", "", "ax", "a-", Step::Store),
            ("edited twice", "ax", "ay", "bz", merge("x-", "bz")),
            ("edited twice, from two bases", "", "by", "az", merge("a-", "by")),
            ("created twice", "", "-y", "-z", merge("--", "-z")),
        ] {
            let [agreed, ours, theirs] = [agreed, ours, theirs].map(change);
            assert_eq!(step(agreed.as_ref(), ours.as_ref(), theirs.as_ref()), expected, "{case}");
        }
    }
}
