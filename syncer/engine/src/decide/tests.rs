//! The decision as a table. A case names its three sides by letters, in the order remote, base, local:
//! `-` is absent, and on the remote side `?` is unknown and `#` a file whose hash is not known.

use std::time::Duration;

use jiff::Timestamp;
use relayfile_state::{
    Hash,
    row::{Content, Kind, Row, Sending, Version},
};

use super::*;
use crate::departures::NewName;

const LATER: Duration = Duration::from_secs(1);

struct Given {
    row: Row,
    trust: Trust,
    facts: Facts,
    context: Context,
}

type Change = fn(&mut Given);

fn content(letter: char) -> Option<Content> {
    letter.is_alphabetic().then(|| Content { hash: Hash::of(letter.to_string()), kind: Kind::File })
}

fn new_name() -> RelPath {
    RelPath::new("new").unwrap()
}

fn decided(sides: &str, changes: &[Change], now: Instant) -> Decision {
    let [remote, base, local] = sides.chars().collect::<Vec<_>>()[..] else { panic!("{sides}") };
    let version = |hash| Version {
        revision: remote.to_string().into(),
        hash,
        size: 1,
        symlink: false,
        mode: None,
    };
    let row = Row {
        remote: match remote {
            '?' => Remote::Unknown,
            '-' => Remote::Absent,
            _ => Remote::File(version(content(remote).map(|it| it.hash))),
        },
        base: content(base),
        base_revision: content(base).map(|_| base.to_string().into()).unwrap_or_default(),
        local: content(local).map_or(Local::Absent, |content| Local::File { content, stamp: None }),
        ..Row::default()
    };
    let context = Context {
        now: Now { instant: now, wall: Timestamp::UNIX_EPOCH },
        mode: SyncMode::Mirror,
        review: false,
        listed: true,
        features_due: None,
        awaits_rules: false,
        deletes_paused: None,
        max_upload_bytes: 100,
    };
    let mut given = Given { row, trust: Trust::Agreed, facts: Facts::default(), context };
    changes.iter().for_each(|change| change(&mut given));
    let case = Case::new(given.row, Node::Absent, given.trust);
    decide(&PathView { case: &case, facts: given.facts }, &given.context)
}

/// A write of `letter` over the base has had no reply.
fn in_doubt(given: &mut Given, letter: char) {
    let revision = given.row.base.map(|_| given.row.base_revision.clone());
    let sending = Sending { content: content(letter), revision, ..Sending::default() };
    given.row.intent = Some(Box::new(Intent::Send(sending)));
}

fn pause(given: &Given, kind: Option<ProblemKind>) -> Option<Pause> {
    Some(Pause {
        until: given.context.now.instant + LATER,
        problem: kind.map(|kind| Problem::new(kind, "")),
    })
}

const FETCHED: Change = |it| it.facts.content = Some(Bytes::new());
const UNLISTED: Change = |it| it.context.listed = false;
const WITNESSED: Change = |it| it.facts.witnessed = true;
const UNCONFIRMED: Change = |it| it.row.unconfirmed = true;
const STALE: Change = |it| it.facts.currency = Currency::AskFeed;
const FEEDLESS: Change = |it| it.facts.currency = Currency::AskPath;
const LOOKED: Change = |it| it.facts.looked = true;
const LAZY: Change = |it| it.facts.lazy = true;
const RESET: Change = |it| it.trust = Trust::EarlierHistory;
const LEFTOVER: Change = |it| it.trust = Trust::Leftover;
const PENDING: Change = |it| it.facts.departure = Some(Ruling::Pending);
const CLEARED: Change = |it| it.facts.departure = Some(Ruling::Cleared);
const HELD: Change = |it| (it.facts.departure, it.row.held) = (Some(Ruling::Held), true);
const PROTECTED: Change = |it| (it.facts.departure, it.row.held) = (Some(Ruling::Protected), true);
const REVIEW: Change = |it| it.context.review = true;
const MOVING: Change = |it| it.facts.departure = Some(Ruling::Moved(new_name(), NewName::Unsent));
const MOVED: Change = |it| it.facts.departure = Some(Ruling::Moved(new_name(), NewName::Stored));
const NEW_NAME: Change = |it| it.facts.is_unsent_name = true;
const GAP_COMES: Change = |it| it.facts.awaits_gap = true;
const GAP_DENIED: Change =
    |it| it.facts.gap_obstacle = Some(Problem::new(ProblemKind::ReadDenied, ""));
const ANOTHER: Change = |it| it.facts.is_another_file = true;
const REWRITTEN: Change = |it| it.row.base_revision = "older".into();
const SENT_B: Change = |it| in_doubt(it, 'b');
const SENT_C_AFTER_B: Change = |it| {
    in_doubt(it, 'c');
    if let Some(Intent::Send(sending)) = it.row.intent.as_deref_mut() {
        sending.earlier.push(content('b'));
    }
};
const SENT_DELETE: Change = |it| in_doubt(it, '-');
const READ_DENIED: Change = |it| it.facts.pause_in = pause(it, Some(ProblemKind::ReadDenied));
const WRITE_DENIED: Change = |it| it.facts.pause_out = pause(it, Some(ProblemKind::WriteDenied));

#[test]
fn each_case_has_its_step() {
    use Decision::*;
    let now = Instant::now();
    let park = |kind| Park(Problem::new(kind, ""), None);
    let landed = |letter| Landed(super::Landed::Write(content(letter).unwrap()));
    let restore = |denied| Restore { denied };
    #[rustfmt::skip]
    let cases: &[(&str, &str, &[Change], Decision)] = &[
        ("in sync",                            "aaa", &[], Rest),
        ("the same bytes, written again",      "aaa", &[REWRITTEN], Renew),
        ("the same edit on both sides",        "bab", &[], Agree),
        ("a remote edit",                      "baa", &[], Download),
        ("a local edit",                       "aab", &[], Upload),
        ("two edits, one not fetched",         "bac", &[], Merge),
        ("two edits",                          "bac", &[FETCHED], Merge),
        ("a lazy file",                        "a--", &[LAZY], LeaveForDemand),
        ("an ignored file",                    "?-a", &[|it| it.facts.ignored = true], Ignore),
        ("a FIFO",                             "?--", &[|it| it.row.local = Local::Opaque], park(ProblemKind::StaysLocal)),

        ("reports have crossed",               "aaa", &[UNCONFIRMED], Read),
        ("a listing without hashes",           "#aa", &[], Read),
        ("an old file, before the listing",    "?-a", &[UNLISTED], Wait(Gate::Listing)),
        ("a new file, before the listing",     "?-a", &[UNLISTED, WITNESSED], Upload),
        ("an old file in an unlisted place",   "?-a", &[|it| it.facts.unlisted = true], Read),
        ("a new file there",                   "?-a", &[|it| it.facts.unlisted = true, WITNESSED], Upload),
        ("a file that a listing lacks",        "-aa", &[UNCONFIRMED, CLEARED], Read),

        ("an edit, with the feed behind",      "aab", &[STALE], Wait(Gate::Feed)),
        ("an edit, with no feed",              "aab", &[FEEDLESS], Read),
        ("the same, just after a read",        "aab", &[FEEDLESS, LOOKED], Upload),
        ("an edit after a failure",            "aab", &[|it| it.facts.pause_out = pause(it, None)], WaitOut(Pause { until: now + LATER, problem: None })),
        ("an import, before its rules",        "?-a", &[|it| it.context.awaits_rules = true], Wait(Gate::Rules)),

        ("a delete, in its first moment",      "aa-", &[PENDING], Wait(Gate::Ruling)),
        ("a delete",                           "aa-", &[CLEARED], Delete),
        ("a mass delete",                      "aa-", &[HELD], park(ProblemKind::HeldLocal)),
        ("a peer's delete",                    "-aa", &[CLEARED], Remove),
        ("a protected file's delete",          "aa-", &[PROTECTED], park(ProblemKind::HeldLocal)),
        ("an edit under review",               "aab", &[REVIEW, STALE], park(ProblemKind::Unpublished)),
        ("an old name under review",           "aa-", &[REVIEW, MOVING], park(ProblemKind::Unpublished)),
        ("a peer's edit under review",         "bac", &[REVIEW, FETCHED], Merge),
        ("a peer's mass delete",               "-aa", &[HELD], park(ProblemKind::HeldRemote)),
        ("our edit beats a delete",            "-ab", &[CLEARED], Upload),
        ("a peer's edit beats a delete",       "ba-", &[CLEARED], Download),
        ("so do the same bytes, written now",  "aa-", &[CLEARED, REWRITTEN], restore(false)),
        ("but not a delete from before",       "aa-", &[CLEARED, REWRITTEN, |it| it.facts.inherited = true], Delete),
        ("a delete that is denied",            "aa-", &[CLEARED, WRITE_DENIED], restore(true)),
        ("a delete in a pull-only mirror",     "aa-", &[|it| it.context.mode = SyncMode::PullOnly], restore(false)),
        ("a read that is denied",              "aaa", &[READ_DENIED, CLEARED], Withdraw),
        ("but a reset may have come first",    "aaa", &[READ_DENIED, CLEARED, |it| it.facts.is_denial_unchecked = true], Wait(Gate::Feed)),

        ("an old name, before the new one",    "aa-", &[MOVING], Wait(Gate::OtherName)),
        ("an old name, after the new one",     "aa-", &[MOVED], Delete),
        ("an old name that a peer has taken",  "aa-", &[MOVED, REWRITTEN], restore(false)),
        ("the same, with a new file there",    "aab", &[ANOTHER, REWRITTEN], restore(false)),
        ("a new file at an old name",          "aab", &[ANOTHER], Upload),
        ("a new name that a peer has taken",   "aa-", &[|it| it.facts.departure = Some(Ruling::Displaced)], restore(false)),
        ("a new name that the service has",    "aaa", &[NEW_NAME], Upload),
        ("a new name that a peer has deleted", "-aa", &[NEW_NAME, CLEARED], Upload),
        ("a file that a renamed gap replaces", "baa", &[GAP_COMES], Wait(Gate::OtherName)),
        ("the same, if the gap is denied",     "baa", &[GAP_COMES, GAP_DENIED], park(ProblemKind::ReadDenied)),
        ("a peer edits what we renamed",       "ba-", &[MOVED, FETCHED], Download),
        ("an old name, taken while we stopped", "aa-", &[CLEARED, REWRITTEN, |it| (it.facts.inherited, it.row.renamed) = (true, true)], restore(false)),

        ("a reset, before the listing",        "?aa", &[RESET, UNLISTED], Wait(Gate::Listing)),
        ("a reset that lost nothing",          "aab", &[RESET], TrustBase),
        ("a reset that lost the file",         "-aa", &[RESET, HELD], park(ProblemKind::HeldRemote)),
        ("an edit of a file that was lost",    "-ab", &[RESET, CLEARED], Upload),
        ("a leftover is not sent",             "--a", &[LEFTOVER], Remove),
        ("a leftover gives way",               "b-a", &[LEFTOVER], Download),

        ("a lost reply, and the write is there", "bab", &[SENT_B], landed('b')),
        ("the same, with a later edit",        "bac", &[SENT_B], landed('b')),
        ("a lost reply, and it is not",        "aab", &[SENT_B], Upload),
        ("a peer's write may hide ours",       "dac", &[SENT_B, STALE, LOOKED, FETCHED], Wait(Gate::Feed)),
        ("the feed has shown ours",            "dac", &[SENT_B, |it| it.facts.announced_landing = content('b').map(doubt::Landed::Write)], landed('b')),
        ("a peer wrote what we had given up",  "bac", &[SENT_C_AFTER_B, |it| it.facts.announced_landing = content('c').map(doubt::Landed::Write)], landed('c')),
        ("a write in doubt that was undone",   "aaa", &[SENT_B], Linger(now + Duration::from_secs(300))),
        ("a create that the feed saw come and go", "---", &[SENT_B, |it| it.facts.was_undone = true], ForgetWrite),
        ("a delete whose reply was lost",      "-a-", &[SENT_DELETE], Landed(super::Landed::Delete)),
    ];
    for (scenario, sides, changes, expected) in cases {
        let step = match decided(sides, changes, now) {
            Park(problem, _) => park(problem.kind),
            step => step,
        };
        assert_eq!(step, *expected, "{scenario}");
    }
}
