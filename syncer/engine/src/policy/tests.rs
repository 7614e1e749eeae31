use relayfile_state::kept::Mark::*;

use super::*;

type Fact = fn(&mut Facts);

fn path(text: &str) -> RelPath {
    RelPath::new(text).unwrap()
}

fn found() -> Option<Match> {
    let rule = List::of_words("", ["a"]).unwrap().last_match("a", false, false)?;
    Some(Match { top: path("a"), rule })
}

const BARRED: Fact = |it| it.barrier = Some(Barrier::VersionControl);
const SYNCED: Fact = |it| it.is_synced = true;
const RELEASED: Fact = |it| it.is_released = true;
const OWN_RULE: Fact = |it| it.own_rule = found();
const TRACKED: Fact = |it| it.is_tracked = true;
const GIT_RULE: Fact = |it| it.git_rule = found();
const ONCE_OURS: Fact = |it| it.remembered = Some(ByOwnRule);
const ONCE_GITS: Fact = |it| it.remembered = Some(ByGit);
const CREDENTIAL: Fact = |it| it.is_credential = true;
const DEFAULT: Fact = |it| it.default = found();
const TEMPORARY: Fact = |it| it.is_temporary = true;
const OF_A_CREDENTIAL: Fact =
    |it| it.stem = Some(Box::new(Facts { is_credential: true, ..Facts::default() }));
const UNREADABLE: Fact = |it| it.unknown_rules = Some("why".into());

#[test]
fn the_first_fact_that_applies_decides() {
    #[rustfmt::skip]
    let cases: &[(&[Fact], &str)] = &[
        (&[],                                        "Leaves"),
        (&[BARRED, SYNCED, RELEASED, TRACKED],       "Stays(Barred"),
        (&[SYNCED, OWN_RULE, CREDENTIAL, UNREADABLE], "Leaves"),
        (&[SYNCED, ONCE_OURS, TRACKED],              "Stays(Shadowed"),
        (&[SYNCED, ONCE_GITS],                       "Stays(Shadowed"),
        (&[SYNCED, ONCE_GITS, TRACKED],              "Leaves"),
        (&[RELEASED, OWN_RULE, CREDENTIAL],          "Leaves"),
        (&[OWN_RULE, TRACKED],                       "Stays(OwnRule"),
        (&[TRACKED, ONCE_GITS, CREDENTIAL, DEFAULT], "Leaves"),
        (&[TRACKED, ONCE_OURS],                      "Stays(Remembered"),
        (&[GIT_RULE, ONCE_OURS],                     "Stays(GitRule"),
        (&[ONCE_GITS, CREDENTIAL],                   "Stays(Remembered"),
        (&[CREDENTIAL, DEFAULT],                     "Stays(Credential"),
        (&[DEFAULT, TEMPORARY],                      "Stays(Default"),
        (&[TEMPORARY],                               "Delayed"),
        (&[TEMPORARY, OF_A_CREDENTIAL],              "Stays(Credential"),
        (&[TRACKED, UNREADABLE],                     "Unknown"),
        (&[TEMPORARY, UNREADABLE],                   "Unknown"),
    ];
    for (row, (given, expected)) in cases.iter().enumerate() {
        let mut facts = Facts::default();
        given.iter().for_each(|fact| fact(&mut facts));
        let verdict = format!("{:?}", judge(facts));
        assert!(verdict.starts_with(expected), "row {row}: {verdict}");
    }
}

#[test]
fn a_symlink_may_lead_only_to_the_mirrors_own_files() {
    for target in ["a", "./../a", ".github/x"] {
        assert!(link_may_travel(&path("dir/link"), target.as_bytes()), "{target}");
    }
    for target in ["../../a", "a/../..", "/etc", "../.git/config", "app/.hg", "../.relay/x", ""] {
        assert!(!link_may_travel(&path("dir/link"), target.as_bytes()), "{target}");
    }
}
