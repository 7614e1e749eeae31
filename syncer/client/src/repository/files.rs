//! Reads, writes and deletes, each of the stored name that is live.

use relayfile_engine::{
    custody::{Permit, Waiver, waive},
    revision_number,
};
use relayfile_state::row::{Revision, Version};

use super::{Repository, names::split_suffix};
use crate::{Call, Failure, FailureKind, Fetched, Reply, Sink, Stored, Upload};

type Items<T> = Vec<Result<T, Failure>>;

impl Repository {
    /// A file with no live copy is asked for all the same, so that only the service says it is gone.
    pub(super) async fn read(
        &self,
        paths: &[String],
        urgent: bool,
        sink: &impl Sink,
    ) -> Result<Items<Fetched>, Failure> {
        self.catch_up_if_allowed(sink).await?;
        let names = self.names(paths);
        let (mut items, vanished) = self.read_stored(&names, urgent, sink).await?;
        // The head may have moved, and its old copies have been cleared away.
        if vanished {
            self.check_head().await?;
            self.catch_up_if_allowed(sink).await?;
        }
        for (((item, real), asked), name) in
            items.iter_mut().zip(paths).zip(names).zip(self.names(paths))
        {
            if is_not_found(item) && name != asked {
                let (mut again, _) = self.read_stored(&[name], urgent, sink).await?;
                *item = again.pop().ok_or_else(Failure::mismatched)?;
            }
            if let Ok(file) = item {
                file.path.clone_from(real);
            }
        }
        Ok(items)
    }

    /// Also says whether a copy has gone that the catalog had.
    async fn read_stored(
        &self,
        names: &[String],
        urgent: bool,
        sink: &impl Sink,
    ) -> Result<(Items<Fetched>, bool), Failure> {
        let call = match names {
            [name] => Call::Read { path: name.clone() },
            _ => Call::BulkRead { paths: names.to_vec() },
        };
        let Reply::Files(items) = self.client.perform(call, urgent, sink).await? else {
            return Err(Failure::mismatched());
        };
        let (mut catalog, mut vanished) = (self.catalog(), false);
        for (name, item) in names.iter().zip(&items) {
            match item {
                Ok(file) => drop(catalog.note_written(name, &file.version)),
                Err(_) => vanished |= is_not_found(item) && catalog.note_missing(name),
            }
        }
        Ok((items, vanished))
    }

    fn names(&self, paths: &[String]) -> Vec<String> {
        let catalog = self.catalog();
        paths.iter().map(|real| catalog.name(real)).collect()
    }

    /// No precondition can cover the head, so it is looked at before and after. A write that a new
    /// head has overtaken is reported as a conflict: the engine then merges, and sends it again.
    pub(super) async fn write(
        &self,
        mut uploads: Vec<Upload>,
        urgent: bool,
        sink: &impl Sink,
    ) -> Result<Items<Stored>, Failure> {
        self.check_head().await?;
        self.catch_up_if_allowed(sink).await?;
        let sent: Vec<_> = uploads.iter_mut().map(|upload| self.address(upload)).collect();
        let Reply::Written(mut items) =
            self.client.perform(Call::Write(uploads), urgent, sink).await?
        else {
            return Err(Failure::mismatched());
        };
        for ((name, version), item) in sent.iter().zip(&items) {
            if let Ok(Stored { revision, .. }) = item {
                let revision = revision.clone().unwrap_or_default();
                self.catalog().note_written(name, &Version { revision, ..version.clone() });
            }
        }
        if items.iter().any(Result::is_ok) {
            // A failure leaves the writes in doubt, and the engine finds out what became of them.
            let in_doubt = |failure| Failure { kind: FailureKind::Unavailable, ..failure };
            self.check_head().await.map_err(in_doubt)?;
            self.catch_up_if_allowed(sink).await.map_err(in_doubt)?;
        }
        let catalog = self.catalog();
        for ((name, _), item) in sent.iter().zip(&mut items) {
            if item.as_ref().is_ok_and(|stored| !stored.remembered) && !catalog.is_live(name) {
                let message = "the repository's head moved during the write; it is sent again";
                *item = Err(Failure::new(FailureKind::Conflict, message));
            }
        }
        Ok(items)
    }

    /// Gives the upload its stored name. Returns that, and what the file will be but for its revision.
    fn address(&self, upload: &mut Upload) -> (String, Version) {
        upload.path = match upload.revision {
            Some(_) => self.catalog().name(&upload.path),
            None => self.catalog().name_to_create(&upload.path),
        };
        // The same bytes under another head are no repeat, and the service must not drop them as one.
        if let Some((_, sha)) = split_suffix(&upload.path) {
            upload.identity.key = format!("{}@{sha}", upload.identity.key);
        }
        let Upload { path, hash, body, symlink, mode, .. } = upload;
        let (hash, size, symlink, mode) = (Some(*hash), body.size(), *symlink, *mode);
        (path.clone(), Version { revision: Revision::default(), hash, size, symlink, mode })
    }

    /// Deletes the other copies first, or one of them would be the file in every new mirror.
    pub(super) async fn delete(
        &self,
        real: &str,
        revision: Permit,
        sink: &impl Sink,
    ) -> Result<Result<Stored, Failure>, Failure> {
        self.catch_up_if_allowed(sink).await?;
        let (name, others) = {
            let catalog = self.catalog();
            let live = catalog.live(real).map(|live| revision_number(&live.version.revision));
            let will_conflict = live.is_some_and(|live| live > revision_number(&revision));
            (catalog.name(real), if will_conflict { Vec::new() } else { catalog.others(real) })
        };
        for other in others {
            let permit = waive(&other.stored, other.version.revision, Waiver::Superseded);
            match self.delete_stored(&other.stored, permit, sink).await? {
                Err(failure) if failure.kind == FailureKind::NotFound => {}
                Err(failure) => {
                    // The next try then has its present revision.
                    self.read_stored(&[other.stored], true, sink).await?;
                    return Ok(Err(failure));
                }
                Ok(_) => {}
            }
        }
        self.delete_stored(&name, revision, sink).await
    }

    async fn delete_stored(
        &self,
        name: &str,
        revision: Permit,
        sink: &impl Sink,
    ) -> Result<Result<Stored, Failure>, Failure> {
        let call = Call::Delete { path: name.into(), revision: revision.clone() };
        let item = self.client.perform(call, true, sink).await?.into_stored()?;
        if let Ok(stored) = &item {
            self.catalog().note_deleted(name, stored.revision.as_ref().unwrap_or(&revision));
        }
        Ok(item)
    }
}

fn is_not_found<T>(item: &Result<T, Failure>) -> bool {
    item.as_ref().is_err_and(|failure| failure.kind == FailureKind::NotFound)
}
