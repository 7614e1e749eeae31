//! A run as data: its steps, and their text, one to a line.
//!
//! A step names what happens, and leaves nothing to chance. One that does not apply, such as the
//! rename of a file that is not there, does nothing. So any part of a trace is a trace too, and a
//! kept one means the same whatever the generator has become.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    cover::Cover,
    setup::{Given, Safeguard},
    verdict::{Branch, Property},
};

/// Mounts are numbered from 0, and times are in milliseconds.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Step {
    /// These four hold for the whole run, wherever they stand.
    Given(Given),
    Without(Safeguard),
    Expect(Branch),
    /// A kept trace may fail in this lesser way.
    Tolerate(Property),
    User(usize, Act),
    Face(usize, FaceCall),
    Mount(usize, Event),
    /// Decides what becomes of the mount's oldest request of that kind, or else of its next.
    Wire(usize, Fate, Route),
    Service(Incident),
    /// Time passes, and nothing is delivered.
    Wait(u64),
    /// One mount works undisturbed for this long, while the others stand still.
    Run(usize, u64),
    /// All mounts work undisturbed for this long.
    Sync(u64),
}

/// What a user does in a mirror. A directory's path stands for all that is in it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Act {
    /// In place.
    Write(String, Edit),
    /// By renaming a new file over it, as editors do.
    Save(String, Edit),
    Copy(String, String),
    /// Puts back, as a checkout does, what the service had there so many versions ago.
    Revert(String, usize),
    Rename(String, String),
    Remove(String),
    Mkdir(String),
    /// Makes it the working directory.
    Enter(String),
    /// Puts a symlink at the path.
    Link(String),
    /// Writes a `.relayignore` that names `*.log`.
    Ignore,
    /// Holds a file open, appends to it without flushing, and lets it go.
    Open(String),
    Log,
    Close,
    /// Saves a line in the instant before the engine next changes a path.
    Race,
}

/// Each but `Empty` adds one line that no file has had.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Edit {
    Append,
    Prepend,
    /// Replaces the first line.
    Amend,
    Rewrite,
    Empty,
}

/// What a user does through FUSE while some files are not fetched yet. The top directory is `.`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum FaceCall {
    Lookup(String),
    List(String),
    Fetch(String),
    Unlink(String),
    /// Unlinks every file in a directory.
    Clear(String),
    /// Opens with `O_TRUNC`, and writes a line.
    Overwrite(String),
    Rename(String, String),
    /// Keeps the face from acting on the engine's answer to a rename, until it resumes.
    Pause,
    Resume,
    /// A signal ends the call under way.
    Cancel,
}

/// What happens to a sandbox, or to its process.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Event {
    Start(Mode),
    /// The flags of its next starts.
    Cover(Cover),
    Stop,
    Crash,
    /// The process dies after this many more writes, to the mirror or the journal.
    DieAfter(u32),
    /// Whether unflushed data is lost, and how many of the journal's notes survive.
    PowerCut(bool, usize),
    Wipe,
    /// A snapshot, memory included, resumes as that other mount.
    CloneTo(usize),
    /// After so many more calls of the disk, so many fail.
    DiskFails(u32, u32),
    DiskFull(bool),
    /// So many of the next notes are not written, as when the state folder is full.
    LoseNotes(u32),
    /// A power cut that also takes the last commit, of which nothing had waited for the disk.
    LoseCommit,
    /// Whether the token may write only below `d`.
    NarrowToken(bool),
    Ask(Question),
    AskPath(String),
    Resolve(Choice),
    /// Begins to publish this path, or with `.` all. It goes on whenever the mount works.
    Publish(String),
    /// Decides what becomes of the next such request about a fork.
    SpoilFork(Fate, ForkCall),
    Branch(BranchEvent),
    /// The mount looks at every file.
    Scan,
    /// Makes the path as it was so many steps ago, or as the service has it.
    Restore(String, usize),
    Discard(String),
    /// The watcher's hints arrive, or are dropped.
    Hear,
    Miss,
    /// The commit under way takes effect, or one try of it fails.
    Commit,
    CommitFails,
    /// Its flush fails, and the disk has lost the data of the files that were just placed.
    FlushFails,
    /// The worker does its next chore, or the engine hears of one that is done.
    Chore,
    Done,
    /// The worker does nothing more, until it is released.
    StallWorker,
    /// The socket opens, or brings one event.
    Socket,
    /// The open socket brings nothing more, until it is released or dropped.
    StallSocket,
    DropSocket,
    /// Its requests of that kind are lost, for so long.
    Outage(Route, u64),
    /// Takes the mount's `n`th message one leg further.
    Pass(usize),
    /// Lets its stalled messages, socket and worker go on.
    Release,
}

/// On a branch, `Ask` and `Publish` go through it too.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum BranchEvent {
    /// A daemon begins a round of its own.
    Keep,
    /// The caller's deadline passes.
    GiveUp,
    /// Decides what becomes of the request about a fork that follows so many. `Throttle` stores half a batch.
    Spoil(Fate, usize),
    /// The branch's work goes so many small steps further, while all else stands still.
    Advance(usize),
    /// Each conflict copy gets a name of its own.
    KeepBoth,
    /// A user discards the branch, or the service loses its fork.
    Discard,
    Lose,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    Daemon,
    Fuse,
    Once,
    /// A single run that is asked for nothing but paths.
    Fetch,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Question {
    Flush,
    LenientFlush,
    Drain,
    Reconcile,
    FullReconcile,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Choice {
    KeepLocal,
    KeepRemote,
    ConfirmDeletes,
    RestoreDeletes,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fate {
    LoseRequest,
    LoseReply,
    StallRequest,
    StallReply,
    /// The reply is stalled, and then lost.
    Hang,
    /// The caller gives up, while the request is stalled and may yet land.
    TimeOut,
    Throttle,
    /// The same, for a batch of writes that has been stored.
    ThrottleLate,
    /// A proxy answers 404.
    Stray,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Route {
    Health,
    Feed,
    Tree,
    Export,
    Read,
    Write,
    Delete,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ForkCall {
    Write,
    Commit,
    Discard,
}

/// What happens on the service with no mount's doing.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Incident {
    Write(String, Edit),
    Copy(String, String),
    /// Creates so many files in a directory.
    Fill(String, usize),
    Remove(String),
    /// It starts over, empty.
    Reset,
    /// It goes back to a backup that lacks the last so many changes.
    Restore(usize),
    /// The feed drops all but the last so many events.
    Expire(usize),
    /// The next listing of the top, and the next export, are wrongly empty.
    Blank,
    /// From now on, 403 for this path and below, or 413 for a file of more lines.
    DenyReads(String),
    DenyWrites(String),
    Limit(usize),
    /// Ends those three.
    Allow,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Trace(pub Vec<Step>);

impl fmt::Display for Step {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&spell(&json!(self)))
    }
}

impl fmt::Display for Trace {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|step| writeln!(out, "{step}"))
    }
}

impl FromStr for Trace {
    type Err = String;

    /// Lines that begin with `#` are comments.
    fn from_str(text: &str) -> Result<Self, String> {
        let lines = text.lines().filter(|line| !line.trim().is_empty() && !line.starts_with('#'));
        let step = |line: &str| {
            let words: Vec<_> = line.split_whitespace().collect();
            serde_json::from_value(read(&words)).map_err(|error| format!("{line}: {error}"))
        };
        lines.map(step).collect::<Result<_, _>>().map(Self)
    }
}

fn spell(value: &Value) -> String {
    let words: Vec<_> = match value {
        Value::Object(verb) => {
            verb.iter().flat_map(|(it, rest)| [it.clone(), spell(rest)]).collect()
        }
        Value::Array(items) => items.iter().map(spell).collect(),
        Value::String(word) => vec![word.clone()],
        other => vec![other.to_string()],
    };
    words.join(" ")
}

fn read(words: &[&str]) -> Value {
    match *words {
        [] => Value::Null,
        [word] => word.parse().unwrap_or_else(|_| json!(word)),
        [who @ ("user" | "face" | "mount"), at, ref rest @ ..] => {
            json!({ who: [read(&[at]), read(rest)] })
        }
        [verb @ ("service" | "cover" | "branch"), ref rest @ ..] => json!({ verb: read(rest) }),
        [verb, only] => json!({ verb: read(&[only]) }),
        [verb, ref rest @ ..] => json!({ verb: rest.chunks(1).map(read).collect::<Value>() }),
    }
}
