//! The processes below the command. A shell passes no signal on, so a stop must reach them itself.
//! Everything here blocks.

use std::{
    fs,
    path::Path,
    process, thread,
    time::{Duration, Instant},
};

use libc::pid_t;

/// For their last saves, before the flush.
const GRACE: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(20);

/// None, where `/proc` is missing or has the ids of another namespace.
pub fn of(top: pid_t) -> Vec<pid_t> {
    let own_id = process::id().to_string();
    if !fs::read_link("/proc/self").is_ok_and(|it| it == Path::new(&own_id)) {
        return Vec::new();
    }
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let ids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let mut others: Vec<_> = ids.filter_map(|id| Some((id, parent_of_living(id)?))).collect();
    let (mut found, mut parents) = (Vec::new(), vec![top]);
    while let Some(parent) = parents.pop() {
        for (id, _) in others.extract_if(.., |(_, its_parent)| *its_parent == parent) {
            found.push(id);
            parents.push(id);
        }
    }
    found
}

pub fn await_end(mut ids: Vec<pid_t>) {
    let deadline = Instant::now() + GRACE;
    while !ids.is_empty() && Instant::now() < deadline {
        thread::sleep(POLL);
        ids.retain(|id| parent_of_living(*id).is_some());
    }
}

fn parent_of_living(id: pid_t) -> Option<pid_t> {
    let stat = fs::read(format!("/proc/{id}/stat")).ok()?;
    // The program's name comes before these, and may hold anything.
    let tail = str::from_utf8(stat.rsplit(|byte| *byte == b')').next()?).ok()?;
    let mut fields = tail.split_whitespace();
    fields.next().filter(|state| *state != "Z").and(fields.next())?.parse().ok()
}
