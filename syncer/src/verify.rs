//! Compares every hash on disk with the service's. It trusts no index and changes nothing.

use std::{collections::BTreeMap, io};

use futures_util::{StreamExt, TryStreamExt, stream};
use relayfile_state::{
    Hash, InvalidPath, RelPath,
    report::{LIST_CAP, PathNote},
    row::Version,
};

use crate::{
    config::Config,
    engine::is_lazy,
    local::{Directory, Disk, Node, Root, Rules},
    remote::{Call, Client, Failure, Reply},
    request::{Outcome, Verdict},
    survey::{self, Locator},
};

/// Done only if both sides have the same files. What cannot be mirrored at all is a warning.
pub async fn verify(config: &Config, root: &Root, client: &Client) -> Outcome {
    let remote = match remote_hashes(config, client).await {
        Ok(remote) => remote,
        Err(failure) => {
            return Outcome::new(
                failure.verdict(),
                format!("cannot list the workspace: {failure}"),
            );
        }
    };
    let (config, root) = (config.clone(), root.clone());
    let compared =
        tokio::task::spawn_blocking(move || Comparison::new(config, root)?.run(remote)).await;
    compared.unwrap_or_else(|error| Err(error.into())).unwrap_or_else(|error| {
        Outcome::new(Verdict::Failed, format!("cannot read the mirror: {error}"))
    })
}

async fn remote_hashes(
    config: &Config,
    client: &Client,
) -> Result<BTreeMap<String, Hash>, Failure> {
    let files = survey::list(config, client).await?;
    let hash = |(path, listed): (String, Version)| async move {
        let hash = match listed.hash {
            Some(hash) => hash,
            None => match survey::perform(client, Call::Read { path: path.clone() }).await? {
                Reply::Files(mut items) => {
                    Hash::of(items.pop().ok_or_else(Failure::mismatched)??.bytes)
                }
                _ => return Err(Failure::mismatched()),
            },
        };
        Ok((path, hash))
    };
    stream::iter(files).map(hash).buffer_unordered(config.concurrency.max(1)).try_collect().await
}

struct Comparison {
    config: Config,
    disk: Directory,
    rules: Rules,
    outcome: Outcome,
}

impl Comparison {
    fn new(config: Config, root: Root) -> io::Result<Self> {
        let rules = Rules::new(&config.ignore, config.gitignore).map_err(io::Error::other)?;
        Ok(Self {
            disk: Directory::new(root, config.permissions, None)?,
            config,
            rules,
            outcome: Outcome::new(Verdict::Done, String::new()),
        })
    }

    fn run(mut self, remote: BTreeMap<String, Hash>) -> io::Result<Outcome> {
        let mut locator = Locator::new(&self.config.root);
        let mut expected = BTreeMap::new();
        for (remote_path, hash) in remote {
            match locator.locate(&mut self.disk, &remote_path) {
                Some(Ok(path)) => drop(expected.insert(path, hash)),
                Some(Err(reason)) => {
                    self.outcome.warnings.push(PathNote { path: remote_path, reason })
                }
                None => {}
            }
        }
        expected.iter().for_each(|(path, hash)| self.compare(path, *hash, &expected));
        let mut dirs = vec![RelPath::root()];
        while let Some(dir) = dirs.pop() {
            dirs.extend(self.find_extra(&dir, &expected)?);
        }
        let (files, differing) = (expected.len(), self.outcome.paths.len());
        self.outcome.message = format!("all {files} files match the service");
        if differing > 0 {
            self.outcome.fail(Verdict::Failed, format!("{differing} paths differ from the service's {files} files; `status PATH` says why"));
        }
        self.outcome.paths.truncate(LIST_CAP);
        self.outcome.warnings.truncate(LIST_CAP);
        Ok(self.outcome)
    }

    fn compare(&mut self, path: &RelPath, hash: Hash, expected: &BTreeMap<RelPath, Hash>) {
        let note = |reason: &str| PathNote { path: path.to_string(), reason: reason.into() };
        let clashes = || {
            path.ancestors().any(|dir| expected.contains_key(&dir))
                || expected.range(path.below()).next().is_some()
        };
        match self.disk.read(path.as_str()) {
            Ok(reading) if reading.content.hash == hash => {}
            Ok(_) => self.outcome.paths.push(note("its bytes differ")),
            Err(_) if clashes() => self
                .outcome
                .warnings
                .push(note("the service has a file and a directory at one path")),
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                self.outcome.paths.push(note(&format!("it cannot be read: {error}")))
            }
            Err(_) if is_lazy(&self.config, path) || !self.config.sync_mode.pulls() => {}
            Err(_) => self.outcome.paths.push(note("it is missing from the disk")),
        }
    }

    /// Names what `dir` holds that the service lacks, and returns its subdirectories.
    fn find_extra(
        &mut self,
        dir: &RelPath,
        expected: &BTreeMap<RelPath, Hash>,
    ) -> io::Result<Vec<RelPath>> {
        for rank in 0..self.rules.file_names(dir).len() {
            self.rules.reload(&mut self.disk, dir, rank, true);
        }
        let mut subdirs = Vec::new();
        for (name, node) in self.disk.list(dir.as_str())? {
            let note = |reason: String| PathNote {
                path: dir.as_path().join(&name).to_string_lossy().into(),
                reason,
            };
            match name.to_str().ok_or(InvalidPath::NotUtf8).and_then(|name| dir.join(name)) {
                Err(InvalidPath::Reserved) => {}
                Err(error) => self.outcome.paths.push(note(error.to_string())),
                Ok(path) if self.rules.ignores_name(&path, node == Node::Dir) => {}
                Ok(path) if node == Node::Dir => subdirs.push(path),
                Ok(path) if expected.contains_key(&path) => {}
                Ok(_) if matches!(node, Node::File(_)) => {
                    self.outcome.paths.push(note("it is missing from the service".into()))
                }
                Ok(_) => self
                    .outcome
                    .warnings
                    .push(note("the service does not hold this kind of file".into())),
            }
        }
        Ok(subdirs)
    }
}
