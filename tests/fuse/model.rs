//! Random calls and crashes on a mount full of gaps, each call compared with the same call on a plain directory.

use std::fs;
use std::io;
use std::path::Path;

use fastrand::Rng;
use nix::fcntl::{AT_FDCWD, RenameFlags, renameat2};

use super::{mount, needs_fuse, unfetched};

const FILES: [&str; 8] = ["a/a/a", "a/a/b", "a/b", "b/a/a", "b/a/c", "b/b/a", "b/c", "c"];
const SEEDS: u64 = 8;
const STEPS: usize = 80;
/// Early ones too, while most files are still gaps and the index has none of them.
const CRASH_AFTER: [usize; 3] = [8, 24, 60];

/// None of them needs a file's content.
#[derive(Debug)]
enum Step {
    Rename(String, String, RenameFlags),
    Overwrite(String, String),
    Unlink(String),
    MakeDir(String),
    RemoveDir(String),
}

impl Step {
    fn random(rng: &mut Rng) -> Self {
        let path = random_path(rng);
        match rng.u8(..10) {
            0..4 => Self::Rename(path, random_path(rng), RenameFlags::empty()),
            4 => Self::Rename(path, random_path(rng), RenameFlags::RENAME_NOREPLACE),
            5 => Self::Rename(path, random_path(rng), RenameFlags::RENAME_EXCHANGE),
            6 => Self::Overwrite(path, rng.u32(..).to_string()),
            7 => Self::Unlink(path),
            8 => Self::MakeDir(path),
            _ => Self::RemoveDir(path),
        }
    }

    fn take(&self, dir: &Path) -> Result<(), io::ErrorKind> {
        let outcome = match self {
            Self::Rename(from, to, flags) => {
                renameat2(AT_FDCWD, &dir.join(from), AT_FDCWD, &dir.join(to), *flags)
                    .map_err(Into::into)
            }
            Self::Overwrite(path, text) => fs::write(dir.join(path), text),
            Self::Unlink(path) => fs::remove_file(dir.join(path)),
            Self::MakeDir(path) => fs::create_dir(dir.join(path)),
            Self::RemoveDir(path) => fs::remove_dir(dir.join(path)),
        };
        outcome.map_err(|error| error.kind())
    }
}

/// From so few names that most calls meet something.
fn random_path(rng: &mut Rng) -> String {
    let names: Vec<_> = (0..rng.u8(1..=3)).map(|_| rng.char('a'..='c').to_string()).collect();
    names.join("/")
}

fn compare(seed: u64) {
    let (scene, gate) = unfetched(&FILES.map(|name| (name, name)));
    let plain = scene.peer("plain");
    FILES.iter().for_each(|name| plain.write(name, name));
    let mut daemon = mount(&scene, &[]);
    let mut rng = Rng::with_seed(seed);
    for number in 0..STEPS {
        let step = Step::random(&mut rng);
        assert_eq!(step.take(&scene.dir), step.take(&plain.dir), "seed {seed}, {step:?}");
        if CRASH_AFTER.contains(&number) {
            daemon.crash();
            daemon = mount(&scene, &[]);
        }
        assert_eq!(scene.files(), plain.files(), "seed {seed}, after {step:?}");
    }
    gate.open();
    for name in plain.files() {
        assert_eq!(scene.read(&name), plain.read(&name), "seed {seed}, {name}");
    }
    scene.run(&["flush"]).exits(0);
    plain.assert_mirrored();
}

#[test]
fn changing_names_among_gaps_ends_as_on_a_plain_directory() {
    if !crate::scene::require_abilities(&["exchange", "no-replace", "links"]) {
        return;
    }
    needs_fuse!();
    (0..SEEDS).for_each(compare);
}
