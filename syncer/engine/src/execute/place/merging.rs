//! Merging a file that both sides have edited: finding the base's text, and doubling no line.

use std::{io, task::Poll};

use bytes::Bytes;
use relayfile_state::{Hash, RelPath, bases::MAX_BASE_BYTES, row::Kind};

use super::{Copy, Keep};
use crate::{
    Engine,
    chores::Texts,
    clock::LOADED,
    local::Node,
    merge::{has_additions, is_broken_by_merge, leading_lines, repeats_a_line},
    paths::{Case, Trust},
    plan::same_bytes,
    schedule::agenda::{Gate, Queue, Standing},
};

impl Engine {
    pub(crate) fn merge(
        &mut self,
        path: &RelPath,
        case: &Case,
        remote: Option<&Bytes>,
    ) -> io::Result<Standing> {
        if let Some(standing) = self.await_writer(path, case) {
            return Ok(standing);
        }
        let Some(remote) = remote else { return Ok(Standing::Queued(Queue::Read)) };
        let has_link = [case.remote, case.base, case.local]
            .iter()
            .flatten()
            .any(|it| it.kind == Kind::Symlink);
        let base = case.base.filter(|_| case.trust == Trust::Agreed && !has_link);
        let local = if base.is_some() { self.read_text(path.as_str())? } else { None };
        let Some((base, local)) = base.zip(local) else {
            return self.place(path, case, (remote, None), Keep::As(Copy::Conflict));
        };
        if case.local.is_none_or(|planned| planned.hash != Hash::of(&local)) {
            return Ok(self.look_again(path));
        }
        let mut merged = None;
        if let Some(base) = self.base_text(path, base.hash, [remote, &local]) {
            let kept = |hash| self.ledger.load_base(path, hash).map(Bytes::from);
            let base = newest_base(case, base, [&local, remote], kept);
            let is_on_branch = self.rights.is_on_branch();
            let texts = Texts { base, local: local.clone(), remote: remote.clone(), is_on_branch };
            let Poll::Ready(result) = self.chores.merge(path, texts) else {
                return Ok(Standing::Behind(Gate::Chore));
            };
            merged = result;
        }
        // The service may have our lines already: a reply was lost, a power cut took the journal, or a peer
        // has made the same rename.
        let sight = self.paths.sight(path);
        let may_be_stored = case.row.sending().is_some()
            || sight.inherited
            || self.departures.is_unsent_name(path)
            || sight.reply_lost > LOADED;
        merged.take_if(|merged| is_broken_by_merge(path, [&local, remote], merged));
        merged.take_if(|merged| may_be_stored && repeats_a_line(&local, remote, merged));
        let keep = match merged {
            Some(_) => self.keep_for(path, case, None),
            None => Keep::As(Copy::Conflict),
        };
        self.outlet.count().merges += u64::from(merged.is_some());
        self.place(path, case, (remote, merged), keep)
    }

    /// A base that was not kept can still be found at the start of a file that was appended to.
    fn base_text(&mut self, path: &RelPath, hash: Hash, sides: [&Bytes; 2]) -> Option<Bytes> {
        let kept = self.ledger.load_base(path, hash).map(Bytes::from);
        kept.or_else(|| {
            sides.iter().find_map(|side| Some(side.slice_ref(leading_lines(side, hash)?)))
        })
    }

    /// Nothing, for what is no file or is too large to merge.
    pub(crate) fn read_text(&mut self, file: &str) -> io::Result<Option<Bytes>> {
        if !matches!(self.disk.stat(file)?, Node::File(stamp) if stamp.size <= MAX_BASE_BYTES as u64)
        {
            return Ok(None);
        }
        match self.disk.read(file) {
            Ok(reading) => {
                Ok(reading.body.held().filter(|_| reading.content.kind != Kind::Symlink).cloned())
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }
}

/// We append a line and lose the reply; a peer edits the result; we append again. Merged from the old
/// base, the first line would be added twice. So a write whose lines the service has is the base.
fn newest_base(
    case: &Case,
    base: Bytes,
    [local, remote]: [&Bytes; 2],
    mut kept: impl FnMut(Hash) -> Option<Bytes>,
) -> Bytes {
    let candidates =
        case.row.sending().into_iter().flat_map(|sending| sending.candidates().flatten());
    let mut texts = candidates.filter_map(|sent| {
        let whole = same_bytes(Some(sent), case.local).then(|| local.clone());
        whole
            .or_else(|| kept(sent.hash))
            .or_else(|| Some(local.slice_ref(leading_lines(local, sent.hash)?)))
    });
    texts.find(|sent| has_additions(&base, sent, remote)).unwrap_or(base)
}
