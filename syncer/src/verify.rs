//! Compares every hash on disk with the service's. It trusts no index and changes nothing.

use std::{collections::BTreeMap, io};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use relayfile_state::{
    Code, Hash, InvalidPath, RelPath,
    kept::MarkLog,
    report::{LIST_CAP, PathNote},
    row::Version,
};

use crate::{
    config::Config,
    local::{Directory, Disk, Node, Root},
    policy::{self, LEADS_OUTSIDE, Memory, Rules, Subject, link_may_travel},
    remote::{
        Client, Failure, off_runtime, survey,
        survey::{Locator, Survey},
    },
    request::{Outcome, Verdict, counted},
    scope::Scope,
};

/// A file on the service, or why the service would not show it.
type Shown = Result<RemoteFile, Failure>;

struct RemoteFile {
    hash: Hash,
    link_target: Option<Bytes>,
}

/// Done only if both sides have the same files. What cannot be mirrored at all is a warning.
/// A lazy file may be missing from the disk, and an excluded one is not looked at.
pub async fn verify((config, scope): (&Config, &Scope), root: &Root, client: &Client) -> Outcome {
    let (remote, left_out) = match remote_files((config, scope), root, client).await {
        Ok(found) => found,
        Err(failure) => {
            return failure.outcome(format!("cannot list the workspace: {failure}"));
        }
    };
    let (config, scope, root) = (config.clone(), scope.clone(), root.clone());
    let compared = off_runtime(move || {
        Comparison::new(config, scope, root).map(|it| it.run(remote, left_out))
    });
    compared.await.unwrap_or_else(|error| {
        Outcome::new(Verdict::Failed, format!("cannot read the mirror: {error}"))
            .because(Code::Disk)
    })
}

/// By the paths that a mirror shows them as; and the stored names that it leaves out.
async fn remote_files(
    (config, scope): (&Config, &Scope),
    root: &Root,
    client: &Client,
) -> Result<(BTreeMap<String, Shown>, Vec<PathNote>), Failure> {
    let survey = Survey::take(config, client).await?;
    let files: Vec<_> = (survey.files.iter())
        .filter_map(|(path, listed)| {
            Some((survey.shown_as(path)?.into(), path.clone(), listed.clone()))
        })
        .collect();
    let (top, scope, root) = (config.root.clone(), scope.clone(), root.clone());
    let is_held = move |(real, ..): &(String, _, _)| {
        let path = top.strip(real).and_then(|tail| RelPath::new(tail).ok());
        path.is_none_or(|path| !scope.leaves_out(&path, || root.lacks(&path)))
    };
    let files: Vec<_> = off_runtime(move || files.into_iter().filter(is_held).collect()).await;
    let show = |(real, path, listed): (String, String, Version)| async move {
        let shown = match listed.hash {
            Some(hash) if !listed.symlink => Ok(RemoteFile { hash, link_target: None }),
            _ => read(client, &path).await?,
        };
        Ok::<_, Failure>((real, shown))
    };
    let shown = stream::iter(files).map(show).buffer_unordered(config.concurrency.max(1));
    let left_out =
        survey.left_out.into_iter().map(|(path, reason)| PathNote::new(path, reason)).collect();
    Ok((shown.try_collect().await?, left_out))
}

async fn read(client: &Client, path: &str) -> Result<Shown, Failure> {
    Ok(survey::read(client, path).await?.map(|file| RemoteFile {
        hash: Hash::of(&file.bytes),
        link_target: file.version.symlink.then_some(file.bytes),
    }))
}

struct Comparison {
    config: Config,
    scope: Scope,
    disk: Directory,
    rules: Rules,
    /// The service's files, by their place on disk.
    expected: BTreeMap<RelPath, Shown>,
    matching: usize,
    differing: Vec<PathNote>,
    warnings: Vec<PathNote>,
}

/// What became of one of the service's files.
enum Finding {
    Matches,
    /// The settings keep it off the disk.
    NotWanted,
    NoPlace(&'static str),
    Differs(String),
}

impl Comparison {
    fn new(config: Config, scope: Scope, root: Root) -> io::Result<Self> {
        let marks = MarkLog::new(&config.state_folder()).read()?.unwrap_or_default();
        Ok(Self {
            disk: Directory::new(root, config.permissions, None)?,
            rules: Rules::new(&config, &scope, Memory::new(marks)).map_err(io::Error::other)?,
            scope,
            config,
            expected: BTreeMap::new(),
            matching: 0,
            differing: Vec::new(),
            warnings: Vec::new(),
        })
    }

    fn run(mut self, remote: BTreeMap<String, Shown>, left_out: Vec<PathNote>) -> Outcome {
        self.warnings = left_out;
        self.locate(remote);
        for path in self.expected.keys().cloned().collect::<Vec<_>>() {
            match self.compare(&path) {
                Finding::Matches => self.matching += 1,
                Finding::NotWanted => {}
                Finding::NoPlace(reason) => self.warnings.push(PathNote::new(path, reason)),
                Finding::Differs(reason) => self.differing.push(PathNote::new(path, reason)),
            }
        }
        let mut dirs = vec![RelPath::root()];
        while let Some(dir) = dirs.pop() {
            match self.find_extra(&dir) {
                Ok(subdirs) => dirs.extend(subdirs),
                Err(error) => {
                    self.differing.push(PathNote::new(dir, format!("it cannot be listed: {error}")))
                }
            }
        }
        self.into_outcome()
    }

    fn locate(&mut self, remote: BTreeMap<String, Shown>) {
        let mut locator = Locator::new(&self.config);
        for (remote_path, shown) in remote {
            match locator.locate(&mut self.disk, &remote_path) {
                Some(Ok(path)) => {
                    self.expected.insert(path, shown);
                }
                Some(Err(reason)) => self.warnings.push(PathNote::new(remote_path, reason)),
                None => {}
            }
        }
    }

    fn compare(&mut self, path: &RelPath) -> Finding {
        let hash = match &self.expected[path] {
            Ok(RemoteFile { link_target: Some(target), .. }) if !link_may_travel(path, target) => {
                return Finding::NoPlace(LEADS_OUTSIDE);
            }
            Ok(file) => file.hash,
            Err(failure) => return Finding::Differs(format!("it cannot be compared: {failure}")),
        };
        match self.disk.read(path.as_str()) {
            Ok(reading) if reading.content.hash == hash => Finding::Matches,
            Ok(_) => Finding::Differs("its bytes differ".into()),
            Err(_) if self.clashes(path) => {
                Finding::NoPlace("the service has a file and a directory at one path")
            }
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                Finding::Differs(format!("it cannot be read: {error}"))
            }
            Err(_) if self.scope.is_lazy(path) || !self.config.sync_mode.pulls() => {
                Finding::NotWanted
            }
            Err(_) => Finding::Differs("it is missing from the disk".into()),
        }
    }

    /// Whether the service has another file above or below this one.
    fn clashes(&self, path: &RelPath) -> bool {
        path.ancestors().any(|dir| self.expected.contains_key(&dir))
            || self.expected.range(path.below()).next().is_some()
    }

    /// Names what `dir` holds that the service lacks, and returns its subdirectories.
    fn find_extra(&mut self, dir: &RelPath) -> io::Result<Vec<RelPath>> {
        let entries = self.disk.list(dir.as_str())?;
        self.rules.refresh(&mut self.disk, (dir, Some(&entries)), &|_| false);
        let mut subdirs = Vec::new();
        for (name, node) in entries {
            let path = match name.to_str().ok_or(InvalidPath::NotUtf8).and_then(|it| dir.join(it)) {
                Ok(path) if node != Node::Dir && self.expected.contains_key(&path) => continue,
                Ok(path) => path,
                Err(InvalidPath::Reserved) => continue,
                Err(error) => {
                    self.differing.push(PathNote::new(dir.as_path().join(name).display(), error));
                    continue;
                }
            };
            match self.keeps(&path, node) {
                Some(reason) if reason.fails_flush() => {
                    self.differing.push(PathNote::new(path, reason))
                }
                Some(reason) if reason.is_named() => {
                    self.warnings.push(PathNote::new(path, reason))
                }
                Some(_) => {}
                None if node == Node::Dir => subdirs.push(path),
                None if matches!(node, Node::File(_)) => {
                    self.differing.push(PathNote::new(path, "it is missing from the service"));
                }
                None => self
                    .warnings
                    .push(PathNote::new(path, "the service does not hold this kind of file")),
            }
        }
        Ok(subdirs)
    }

    /// Why the entry stays local. A file that cannot be read is judged by its name.
    fn keeps(&mut self, path: &RelPath, node: Node) -> Option<policy::Reason> {
        if node == Node::Dir {
            return self.rules.closes(path);
        }
        let subject = Subject::read(&mut self.disk, path, node).unwrap_or(Subject::UNREAD);
        self.rules.verdict(path, subject).reason().cloned()
    }

    fn into_outcome(mut self) -> Outcome {
        let (verdict, message) = if self.differing.is_empty() {
            (
                Verdict::Done,
                format!("the mirror matches the service: {}", counted(self.matching, "file")),
            )
        } else {
            let refusals = self.expected.values().filter_map(|shown| shown.as_ref().err());
            let verdict = refusals.map(Failure::verdict).fold(Verdict::Failed, Verdict::max);
            let differing = counted(self.differing.len(), "path");
            (
                verdict,
                format!("the mirror and the service differ at {differing}; `status PATH` says why"),
            )
        };
        self.differing.truncate(LIST_CAP);
        self.warnings.truncate(LIST_CAP);
        let outcome = Outcome::new(verdict, message).because(Code::Differs);
        Outcome { paths: self.differing, warnings: self.warnings, ..outcome }
    }
}
