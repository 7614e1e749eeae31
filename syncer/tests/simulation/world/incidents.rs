//! What happens on the service with no mount's doing: a provider's edits, resets and refusals.

use std::collections::BTreeMap;

use super::{MOUNTS, World, scene};
use crate::{
    paths::is_within,
    service::{Author, Refusals},
    text::Text,
    trace::{Edit, Incident},
    verdict::Verdict,
};

impl World {
    pub(super) fn disturb_service(&mut self, incident: Incident) -> Verdict {
        match incident {
            Incident::Write(path, edit) => return self.provide(&path, Some(edit)),
            Incident::Copy(from, to) => {
                let text = self.service.text(&from).cloned();
                return text.map_or(Ok(()), |text| self.provide_text(&to, Some(text)));
            }
            Incident::Fill(dir, count) => {
                let mut paths = (0..count).map(|n| format!("{dir}/f{n:02}"));
                return paths.try_for_each(|path| self.provide(&path, Some(Edit::Append)));
            }
            Incident::Remove(top) => {
                let paths = self.service.files().map(|(path, _)| path.to_owned());
                let doomed: Vec<_> = paths.filter(|path| is_within(path, &top)).collect();
                return doomed.iter().try_for_each(|path| self.provide(path, None));
            }
            Incident::Reset => return self.restore_service(usize::MAX),
            Incident::Restore(lost) => return self.restore_service(lost),
            Incident::Expire(kept) => {
                self.service.expire(kept);
                for at in 0..MOUNTS {
                    self.judge.will_not_hear(at, |event| self.service.has_dropped(event));
                }
            }
            Incident::Blank => self.service.blank_once(true),
            Incident::DenyReads(top) => {
                self.judge.has_withdrawals = true;
                self.service.refusals.reads.push(top);
            }
            Incident::DenyWrites(top) => {
                self.judge.has_denials = true;
                self.service.refusals.writes.push(top);
            }
            Incident::Limit(lines) => self.service.refusals.most_lines = Some(lines),
            Incident::Allow => self.service.refusals = Refusals::default(),
        }
        Ok(())
    }

    /// With no edit, the provider deletes the file.
    fn provide(&mut self, path: &str, edit: Option<Edit>) -> Verdict {
        let old = self.service.text(path);
        let new = edit.map(|edit| Text::edited(old, edit, self.judge.new_line()));
        self.provide_text(path, new)
    }

    fn provide_text(&mut self, path: &str, new: Option<Text>) -> Verdict {
        let (mark, old) = (self.service.mark(), self.service.text(path));
        self.judge.saved(Author::Provider, path, old, new.as_ref());
        self.log(format_args!("the provider makes {path} {new:?}"));
        self.service.change(path, new, Author::Provider);
        self.judge.service_changed(scene!(self), mark, &BTreeMap::new())
    }

    fn restore_service(&mut self, lost: usize) -> Verdict {
        let mark = self.service.mark();
        self.change_forks(true, |world| world.service.forks.clear())?;
        self.service.restore(lost);
        self.judge.service_changed(scene!(self), mark, &BTreeMap::new())?;
        self.judge.service_was_reset(scene!(self), mark);
        self.wire.cut(self.elapsed);
        (0..MOUNTS).try_for_each(|at| self.drop_socket(at))
    }
}
