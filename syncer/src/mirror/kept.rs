//! What a mirror remembers having kept local, and `add`, which releases it.
//!
//! A mirror that version 0.1 stored remembers nothing, and its rules kept more than today's do: files
//! that git tracks, temporaries, and what another matcher made of braces and carriage returns. So its
//! memory begins with the files that those rules keep and today's would send.

use std::{collections::BTreeMap, io};

use ignore::gitignore::{Gitignore, GitignoreBuilder};
use relayfile_state::{
    RelPath,
    index::Snapshot,
    kept::{Mark, MarkLog, Marks},
};

use super::{Mirror, unfinished};
use crate::{
    config::{Config, RuleFlags},
    engine::is_synced,
    local::{Directory, Disk},
    policy::{self, GIT_FILE, OWN_FILE},
    providers::is_generated,
    request::Outcome,
    scope::Scope,
};

const FORMER_DEFAULTS: &str = "node_modules *.tmp *.tmp-* *.writer-tmp-* *.swp *.swo *.swx *~ .#* \
    .goutputstream-* .~lock.*# *___jb_tmp___ *___jb_old___ .nfs[0-9a-f]*";

impl Mirror {
    /// A daemon then sends them as it does any file, and otherwise the next flush does.
    pub async fn add(&self, paths: Vec<RelPath>) -> Outcome {
        self.read(move |engine| engine.add(&paths)).await.unwrap_or_else(unfinished)
    }
}

pub(crate) fn load(
    (config, scope): (&Config, &Scope),
    stored: Option<&Snapshot>,
    disk: &mut Directory,
) -> io::Result<Marks> {
    let mut kept = MarkLog::new(&config.state_folder());
    if let Some(marks) = kept.read()? {
        return Ok(marks);
    }
    let marks = stored.map(|stored| first_marks((config, scope), stored, disk));
    let marks = marks.transpose()?.unwrap_or_default();
    kept.create(&marks).map(|()| marks)
}

/// For a mirror that has an index, and no memory.
fn first_marks(
    (config, scope): (&Config, &Scope),
    stored: &Snapshot,
    disk: &mut Directory,
) -> io::Result<Marks> {
    let flags = config.earlier_rules.clone().unwrap_or_else(|| config.rule_flags());
    let rows: BTreeMap<_, _> = stored.rows.iter().map(|(path, row)| (path, row)).collect();
    let is_synced = |path: &RelPath| rows.get(path).is_some_and(|row| is_synced(row));
    let leaving = policy::leaving((config, scope), disk, &is_synced)?;
    let mut former = FormerRules::new(&flags, disk);
    Ok(leaving.into_iter().filter(|it| former.keep(it)).map(|it| (it, Mark::ByOwnRule)).collect())
}

struct FormerRules<'a> {
    disk: &'a mut Directory,
    flags: Gitignore,
    defaults: Gitignore,
    gitignore: bool,
    /// Strongest first.
    files: BTreeMap<RelPath, Vec<Gitignore>>,
}

impl<'a> FormerRules<'a> {
    fn new(flags: &RuleFlags, disk: &'a mut Directory) -> Self {
        Self {
            disk,
            flags: compile(flags.ignore.iter().map(String::as_str)),
            defaults: compile(FORMER_DEFAULTS.split(' ')),
            gitignore: flags.gitignore,
            files: BTreeMap::new(),
        }
    }

    fn keep(&mut self, file: &RelPath) -> bool {
        file.ancestors().any(|dir| self.match_name(&dir, true)) || self.match_name(file, false)
    }

    fn match_name(&mut self, path: &RelPath, is_dir: bool) -> bool {
        let dirs: Vec<_> = path.ancestors().chain([RelPath::root()]).collect();
        dirs.iter().for_each(|dir| self.load(dir));
        let in_files = dirs.iter().flat_map(|dir| {
            self.files[dir].iter().map(move |rules| (rules, path.strip_prefix(dir).unwrap_or("")))
        });
        let all = [(&self.flags, path.as_str())].into_iter().chain(in_files);
        (all.chain([(&self.defaults, path.name())]))
            .map(|(rules, tail)| rules.matched(tail, is_dir))
            .find(|verdict| !verdict.is_none())
            .map_or_else(|| !is_dir && is_generated(path), |verdict| verdict.is_ignore())
    }

    /// A file that cannot be read has today's rules hold new files back too.
    fn load(&mut self, dir: &RelPath) {
        let count = if self.gitignore { 2 + usize::from(dir.is_root()) } else { 1 };
        let read = |name: &&str| {
            let reading = self.disk.read(dir.as_path().join(name).to_str()?).ok()?;
            let text = String::from_utf8_lossy(reading.body.held()?);
            Some(compile(text.trim_start_matches('\u{feff}').split(['\r', '\n'])))
        };
        let names = &[OWN_FILE, GIT_FILE, ".git/info/exclude"][..count];
        self.files.entry(dir.clone()).or_insert_with(|| names.iter().filter_map(read).collect());
    }
}

/// A line that does not compile had no effect.
fn compile<'a>(lines: impl Iterator<Item = &'a str>) -> Gitignore {
    let mut builder = GitignoreBuilder::new(".");
    lines.for_each(|line| drop(builder.add_line(None, line)));
    builder.build().unwrap_or_else(|_| Gitignore::empty())
}
