//! The gate alone, against a caller that asks at random for files to be destroyed.
//!
//! The caller sets any file aside, and hands in stale readings, those of other files, and backups that are
//! none. Users write meanwhile, also through files that they hold open. Each run is repeated with a
//! death, a failing disk and a full one at every call, and ends with a power cut.

use std::{cell::RefCell, collections::BTreeSet, io, rc::Rc};

use fastrand::Rng;
use relayfile_state::{
    Hash, RelPath,
    row::{Content, Kind, Version},
};
use relayfile_syncer::{
    engine::custody::{self, Backup, Hashed, Kept, Store, Unlinked, Waiver},
    local::{Disk, NewFile, NewMode, Reading},
};

use crate::{
    disk::{Faults, Files, MemoryDisk},
    ledger::MemoryLedger,
    setup::{Given, Setup},
    text::Text,
    trace::{Edit, Step},
};

const NAMES: [&str; 6] = ["a", "b", ".relay/tmp/1", ".relay/tmp/2", ".relay/tmp/3", ".relay/tmp/4"];
const REQUESTS: u32 = 60;

/// Returns how many files were unlinked, or else the line that was lost.
fn run(seed: u64, faults: Faults) -> Result<usize, usize> {
    let mut rng = Rng::with_seed(seed);
    let setup =
        Setup::of(&Vec::from_iter((rng.u8(..4) == 0).then_some(Step::Given(Given::HiddenWriters))));
    let files = Rc::new(RefCell::new(Files::default()));
    files.borrow_mut().faults = faults;
    let mut disk = MemoryDisk { files: files.clone(), setup, has_watcher: false };
    let mut store = MemoryLedger::alone(files.clone(), setup);
    let (mut readings, mut lines, mut unlinked) = (Vec::<Reading>::new(), 0, 0);
    for _ in 0..REQUESTS {
        let [name, other] = [(); 2].map(|()| NAMES[rng.usize(..NAMES.len())]);
        match (rng.u8(..12), rng.choice(readings.iter().rev().take(3).cloned().collect::<Vec<_>>()))
        {
            (0 | 1, _) => lines += usize::from(save(&mut files.borrow_mut(), &mut rng, lines)),
            (2 | 3, _) => drop(disk.rename(name, other)),
            (4 | 5, _) => readings.extend(disk.read(name)),
            (6, Some(reading)) => drop(store.keep(&RelPath::root(), &reading, rng.bool())),
            (7, Some(Reading { body, .. })) => {
                let bytes = body.held().expect("it is small");
                drop(
                    disk.create(name, &NewFile { bytes, symlink: false, mode: NewMode::default() }),
                );
            }
            (_, Some(reading)) => {
                let backup =
                    if rng.bool() { Backup::Store(&mut store) } else { Backup::File(other) };
                let outcome = custody::unlink(&mut disk, name, Hashed::of(&reading), backup);
                unlinked += usize::from(matches!(outcome, Ok(Unlinked::Gone)));
            }
            (_, None) => {}
        }
    }
    files.borrow_mut().tear();
    let mut stored = store.stored.borrow_mut();
    stored.cut_power(0);
    let files = files.borrow();
    let texts = files.within("").map(|(_, text)| text).chain(stored.versions());
    let found: BTreeSet<_> = texts.flat_map(Text::lines).collect();
    (0..lines).find(|line| !found.contains(line)).map_or(Ok(unlinked), Err)
}

/// A user appends a line and flushes it: by name, or through the file that it keeps open.
fn save(files: &mut Files, rng: &mut Rng, line: usize) -> bool {
    let name = NAMES[rng.usize(..2)];
    match (rng.u8(..4), files.writer.clone()) {
        (0, Some((inode, _))) => {
            files.write_open(inode, Text::edited(files.text_of(inode), Edit::Append, line));
            files.name_of(inode).map(String::from).inspect(|name| files.flush(name));
        }
        (1, _) => {
            files.writer = files.inode(name).filter(|_| rng.bool()).map(|it| (it, name.into()));
            return false;
        }
        _ => files.write(name, Text::edited(files.text(name), Edit::Append, line)),
    }
    true
}

#[test]
fn no_request_destroys_the_only_copy_whichever_call_fails() {
    let mut unlinked = 0;
    for seed in 0..100 {
        for call in 0..REQUESTS {
            let faults = [
                Faults { life: Some(call), ..Faults::default() },
                Faults { failing: (call, 1), ..Faults::default() },
                Faults { full_after: Some(call), ..Faults::default() },
            ];
            for (kind, faults) in faults.into_iter().enumerate() {
                let lost =
                    |line| panic!("seed {seed} lost line {line}, with fault {kind} at call {call}");
                unlinked += run(seed, faults).unwrap_or_else(lost);
            }
        }
    }
    assert!(unlinked > 300, "only {unlinked} files were let go");
}

/// Has room only for small versions, and keeps their hashes.
#[derive(Default)]
struct SmallStore(Vec<Hash>);

impl Store for SmallStore {
    fn keep(&mut self, _: &RelPath, _: &Reading, _: bool) -> io::Result<()> {
        Ok(())
    }

    fn kept(&mut self, _: Hash) -> Kept {
        Kept::NoRoom
    }

    fn wait(&mut self) {}

    fn keep_remote(
        &mut self,
        _: &RelPath,
        _: String,
        Content { hash, .. }: Content,
        size: u64,
        _: bool,
    ) -> bool {
        self.0.extend((size < 10).then_some(hash));
        size < 10
    }
}

#[test]
fn a_permit_has_the_old_bytes_kept_or_names_a_waiver() {
    let (old, new) = (Hash::of("old"), Hash::of("new"));
    for (hash, size, written, waiver, kept) in [
        (Some(old), 3, Some(new), None, vec![old]),
        (Some(old), 3, None, None, vec![old]),
        (Some(old), 3, Some(old), None, vec![]),
        (Some(old), 30, None, Some(Waiver::NoRoom), vec![]),
        (None, 3, None, Some(Waiver::Unread), vec![]),
    ] {
        let version = Version { revision: "rev_1".into(), hash, size, symlink: false, mode: None };
        let written = written.map(|hash| Content { hash, kind: Kind::File });
        let mut store = SmallStore::default();
        let (permit, waived) =
            custody::permit(&mut store, (&RelPath::root(), "/a".into()), &version, written);
        assert_eq!((&*permit, waived, store.0), (&version.revision, waiver, kept));
    }
}

#[test]
fn a_file_that_the_history_has_no_room_for_goes_by_a_waiver() {
    let files = Rc::new(RefCell::new(Files::default()));
    files.borrow_mut().write("a", Text::of(&[0]));
    let mut disk = MemoryDisk { files, setup: Setup::default(), has_watcher: false };
    disk.rename("a", NAMES[2]).unwrap();
    let hashed = Hashed::of(&disk.read(NAMES[2]).unwrap());
    let outcome =
        custody::unlink(&mut disk, NAMES[2], hashed, Backup::Store(&mut SmallStore::default()));
    assert_eq!(outcome.unwrap(), Unlinked::Waived(Waiver::NoRoom));
}
