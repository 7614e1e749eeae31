//! Unlinking and renaming files that are not fetched yet. Both are journalled, and need no service.

use super::{Answer, is_unfetched};
use crate::engine::{
    Engine,
    agenda::{Problem, ProblemKind, Standing, Way},
    consider::{Case, News},
    deletes::Side,
    names::link_stays_inside,
};
use crate::{
    bootstrap::Reach,
    local::{NewFile, Node},
};
use relayfile_state::{
    Hash, RelPath,
    row::{Intent, Remote},
};
use std::{io, time::Duration};

/// The face records a rename here and then makes it on disk. No content may land in between.
const RENAME_TIME: Duration = Duration::from_millis(500);

impl Engine {
    /// The user has removed or overwritten a gap, having seen its name: that counts as its base.
    pub fn discard_gap(&mut self, path: &RelPath) -> io::Result<bool> {
        if is_unfetched(self.table.row(path)) {
            self.examine(path)?;
        }
        let Some(source) = self.source(path) else { return Ok(false) };
        self.gaps.moves.remove(path);
        self.claim(&source);
        self.consider_all([source, path.clone()]);
        Ok(true)
    }

    fn claim(&mut self, path: &RelPath) {
        let base = self.table.update(path, |row, _| {
            let Remote::File(version) = &mut row.remote else { return None };
            // Where the listing gave no hash, any value serves that the next revision will not have.
            version.hash.get_or_insert_with(|| {
                Hash::of_parts(&[b"unfetched", version.revision.as_bytes()])
            });
            version.content()
        });
        self.set_base(path, base);
        self.note_row(path);
    }

    pub fn move_gaps(&mut self, from: RelPath, to: RelPath, answer: Answer<bool>) {
        // A file has nothing below it to list.
        let is_dir = matches!(self.disk.stat(from.as_str()), Ok(Node::Dir));
        let (dir, reach) =
            if is_dir { (from.clone(), Reach::Tree) } else { (from.parent(), Reach::Children) };
        self.once_known(dir, reach, answer, move |engine| {
            let renamed =
                |gap: RelPath| Ok((to.join(gap.strip_prefix(&from).unwrap_or_default())?, gap));
            let renames = engine
                .gaps_within(&from)
                .map(renamed)
                .collect::<Result<Vec<_>, relayfile_state::InvalidPath>>();
            let renames =
                renames.map_err(|error| io::Error::new(io::ErrorKind::InvalidFilename, error))?;
            renames.iter().try_for_each(|(to, from)| engine.move_gap(from, to))?;
            Ok(!renames.is_empty())
        });
    }

    fn move_gap(&mut self, from: &RelPath, to: &RelPath) -> io::Result<()> {
        let Some(source) = self.source(from) else { return Ok(()) };
        self.gaps.moves.remove(from);
        let intent = (source != *to).then(|| Box::new(Intent::Move { to: to.clone() }));
        if intent.is_some() {
            self.discard_gap(to)?;
            self.gaps.note_move(source.clone(), to.clone(), self.after(RENAME_TIME));
        }
        self.table.update(&source, |row, _| row.intent = intent);
        self.note_row(&source);
        self.consider_all([source, from.clone()]);
        Ok(())
    }

    /// Places a renamed gap's content at its new path; the old one is then an ordinary local delete.
    pub(in crate::engine) fn finish_move(
        &mut self,
        path: &RelPath,
        case: &Case,
        to: &RelPath,
        news: &News,
    ) -> io::Result<Standing> {
        if let Some((_, due)) = self.gaps.moves.get(to).filter(|(_, due)| *due > self.now.instant) {
            return Ok(Standing::Until(*due));
        }
        let placed = match (case.row.remote.version(), news.bytes_for(&case.row)) {
            (None, _) if !case.row.unconfirmed && case.row.remote == Remote::Absent => false,
            (Some(version), Some(bytes)) if !case.row.unconfirmed => {
                if version.symlink && !link_stays_inside(to, bytes) {
                    self.refuse(
                        path,
                        Way::In,
                        Problem::new(
                            ProblemKind::Unplaceable,
                            "the symlink leads outside the mirror",
                        ),
                    );
                    return Ok(Standing::Wanted);
                }
                let file = NewFile {
                    bytes,
                    symlink: version.symlink,
                    mode: self.new_mode(to, version.mode),
                };
                match self.disk.create(to.as_str(), &file) {
                    // Placed before a crash; or the name was taken since, and the file stays where it was.
                    Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                        Some(self.disk.read(to.as_str())?.content.hash) == version.hash
                    }
                    created => created.map(|_| true)?,
                }
            }
            _ => return Ok(Standing::Wanted),
        };
        self.gaps.moves.remove(to);
        self.table.update(path, |row, _| row.intent = None);
        if let Some(content) = case.remote.filter(|_| placed) {
            self.claim(path);
            self.deletes.note_arrival(Side::Local, to, content.hash, self.now.instant);
        }
        self.table.update(to, |_, sight| (sight.hinted, sight.witnessed) = (true, true));
        self.changed(to);
        self.consider(to);
        // A flush that was waiting for the move now waits for its upload.
        if let Some((since, sent)) =
            self.agenda.outbound.get(path).copied().zip(self.agenda.outbound.get_mut(to))
        {
            *sent = since.min(*sent);
        }
        Ok(Standing::Again)
    }
}
