//! Listings. Only a whole listing shows which copy of a file is live, so each is answered in one page.

use super::Repository;
use crate::{Entry, Failure, Page, Sink};

impl Repository {
    /// The whole tree is listed afresh. A part of it is answered from the catalog.
    pub(super) async fn page(
        &self,
        dir: &str,
        depth: u32,
        sink: &impl Sink,
    ) -> Result<Page, Failure> {
        if depth > 1 && dir == self.contents.root().as_str() {
            let _turn = self.listing.lock().await;
            self.list(sink).await?;
            self.check_count(sink).await?;
            let known = &mut *self.known.lock();
            known.shown = Some(known.catalog.manifest().cloned());
        } else {
            self.catch_up(sink).await?;
            self.check_count(sink).await?;
        }
        let (prefix, mut entries, mut files) = (format!("{dir}/"), Vec::<Entry>::new(), 0);
        for (real, copy) in self.catalog().below(&prefix) {
            files += 1;
            let subdir = real[prefix.len()..].find('/').map(|end| &real[..prefix.len() + end]);
            match subdir.filter(|_| depth == 1) {
                Some(subdir)
                    if entries
                        .last()
                        .is_some_and(|last| last.version.is_none() && last.path == subdir) => {}
                Some(subdir) => entries.push(Entry { path: subdir.into(), version: None }),
                None => {
                    entries.push(Entry { path: real.clone(), version: Some(copy.version.clone()) });
                }
            }
        }
        Ok(Page { entries, next_cursor: None, total_files: Some(files) })
    }
}
