//! What a command has made that ends with its sandbox, though the flush has passed: ignored files, and
//! commits and stashes. Everything here blocks, and passes over what it cannot read.

use std::{collections::BTreeSet, fs::File, io::Read, path::Path};

use relayfile_state::RelPath;
use relayfile_syncer::{local::Root, request::counted};

use crate::output::some_of;

/// Names of what tools make again by themselves. Other tools mark their directories.
const CACHES: &str = "node_modules target __pycache__ .pytest_cache .mypy_cache .ruff_cache .cache .tox .nox \
    .gradle .next .nuxt .turbo .parcel-cache .eslintcache .DS_Store";
const CACHE_ENDINGS: [&str; 6] = [".pyc", ".o", ".class", ".swp", ".egg-info", ".tsbuildinfo"];
const CACHE_MARKS: [&str; 2] = ["CACHEDIR.TAG", "pyvenv.cfg"];
/// How a reflog's entry begins when it has made a commit.
const COMMITTING: [&str; 7] = ["commit", "merge", "rebase", "cherry-pick", "revert", "am", "pull"];
/// Hundreds of thousands of a reflog's lines.
const MAX_LOG_BYTES: u64 = 64 << 20;

/// The lines to log. `kept` are the topmost paths that stay local and that a flush does not name, and
/// `since` is when the command began, in seconds and nanoseconds on the file system's clock.
pub fn describe(root: &Root, kept: &[RelPath], since: (i64, i64)) -> Vec<String> {
    let (repositories, ignored): (Vec<_>, Vec<_>) = kept.iter().partition(|it| it.name() == ".git");
    let made = ignored.into_iter().filter(|it| is_work(root, it, since));
    let made: Vec<_> = made.map(RelPath::as_str).collect();
    let files = format!("{}: ignored, and so only in this sandbox", some_of(&made));
    let commits = repositories.into_iter().filter_map(|folder| {
        let found = unpushed(root, folder.as_path(), since.0);
        (!found.is_empty()).then(|| format!("{folder}: no remote has {}", found.join(", or ")))
    });
    (!made.is_empty()).then_some(files).into_iter().chain(commits).collect()
}

/// Whether a file at or below `top` that is in no cache has changed `since`.
fn is_work(root: &Root, top: &RelPath, since: (i64, i64)) -> bool {
    let is_cache = |path: &Path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        CACHES.split(' ').any(|cache| cache == name)
            || CACHE_ENDINGS.iter().any(|ending| name.ends_with(ending))
            || CACHE_MARKS.iter().any(|mark| root.stat(&path.join(mark)).is_ok())
    };
    let is_new =
        |file: &Path| root.stat(file).is_ok_and(|it| (it.st_ctime, it.st_ctime_nsec) >= since);
    // A virtual environment has a rule of its own for each thing in it.
    !top.ancestors().any(|dir| is_cache(dir.as_path()))
        && any_file(root, top.as_path(), &is_cache, &mut |it| is_new(it))
}

/// By git's reflogs: the branches with a commit `since` that end where no remote's branch has ever been,
/// and the stashes since then.
fn unpushed(root: &Root, folder: &Path, since: i64) -> Vec<String> {
    let (logs, mut pushed, mut found) = (folder.join("logs/refs"), BTreeSet::new(), Vec::new());
    any_file(root, &logs.join("remotes"), &|_| false, &mut |log| {
        pushed.extend(entries(&text(root, log)).map(|(commit, ..)| commit.to_owned()));
        false
    });
    let is_unpushed = |log: &Path| {
        let log = text(root, log);
        let commits = |what: &str| {
            COMMITTING.iter().any(|it| what.starts_with(it)) && !what.ends_with("Fast-forward")
        };
        entries(&log).any(|(_, second, what)| second >= since && commits(what))
            && entries(&log).last().is_some_and(|(tip, ..)| !pushed.contains(tip))
    };
    let heads = logs.join("heads");
    any_file(root, &heads, &|_| false, &mut |log| {
        let branch = log.strip_prefix(&heads).ok().filter(|_| is_unpushed(log));
        found.extend(branch.map(|name| format!("the commits on {}", name.display())));
        false
    });
    if !text(root, &folder.join("HEAD")).starts_with("ref:")
        && is_unpushed(&folder.join("logs/HEAD"))
    {
        found.push("the commits on a detached HEAD".into());
    }
    let stashes = entries(&text(root, &logs.join("stash"))).filter(|it| it.1 >= since).count();
    found.extend((stashes > 0).then(|| counted(stashes, "stash entry")));
    found
}

/// The commit, the second and the words of each line, which reads `OLD NEW NAME <MAIL> SECOND ZONE\tWORDS`.
fn entries(log: &str) -> impl Iterator<Item = (&str, i64, &str)> {
    log.lines().filter_map(|line| {
        let (fields, words) = line.split_once('\t').unwrap_or((line, ""));
        Some((fields.split(' ').nth(1)?, fields.rsplit(' ').nth(1)?.parse().ok()?, words))
    })
}

fn any_file(
    root: &Root,
    top: &Path,
    skips: &dyn Fn(&Path) -> bool,
    holds: &mut dyn FnMut(&Path) -> bool,
) -> bool {
    let mut todo = vec![top.to_owned()];
    while let Some(path) = todo.pop() {
        match root.stat(&path).ok().filter(|_| !skips(&path)) {
            Some(found) if found.st_mode & libc::S_IFMT == libc::S_IFDIR => {
                todo.extend(root.names(&path).into_iter().flatten().map(|name| path.join(name)));
            }
            Some(_) if holds(&path) => return true,
            _ => {}
        }
    }
    false
}

fn text(root: &Root, file: &Path) -> String {
    let (opened, mut bytes) = (root.open_to_read(file), Vec::new());
    opened.ok().and_then(|it| File::from(it).take(MAX_LOG_BYTES).read_to_end(&mut bytes).ok());
    String::from_utf8_lossy(&bytes).into_owned()
}
