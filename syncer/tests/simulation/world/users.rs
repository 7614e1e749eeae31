//! What users do on a mirror's disk, with ordinary system calls.

use relayfile_syncer::local::Node;

use super::World;
use crate::{
    paths::{self, RULES_FILE, is_private, is_within, parent},
    service::Author,
    text::Text,
    trace::{Act, Edit},
    verdict::Verdict,
};

impl World {
    pub(super) fn act(&mut self, at: usize, act: &Act) -> Verdict {
        // The kernel keeps directories locked while a change in them is under way.
        if self.faces[at].is_changing() {
            return Ok(());
        }
        self.mounts[at].is_used = true;
        let files = self.mounts[at].files.clone();
        match act {
            Act::Write(top, edit) => self.edit_all(at, top, *edit, true),
            Act::Save(top, edit) => self.edit_all(at, top, *edit, false),
            Act::Copy(from, to) => {
                let text = files.borrow().text(from).cloned();
                text.into_iter().for_each(|text| self.put(at, to, text, false));
            }
            Act::Revert(path, versions) => {
                let texts: Vec<_> = self.service.states(path, 0).flatten().cloned().collect();
                if let Some(text) = texts.into_iter().nth_back(*versions) {
                    self.remove(at, path);
                    self.put(at, path, text, true);
                }
            }
            Act::Rename(from, to) => self.rename(at, from, to),
            Act::Remove(top) => self.remove(at, top),
            Act::Mkdir(dir) => drop(files.borrow_mut().make_dirs(dir, Some(self.service.mark()))),
            Act::Enter(dir) => files.borrow_mut().enter(dir),
            Act::Link(path) => {
                let target = Text::link(self.judge.new_line());
                self.put(at, path, target, false);
            }
            Act::Ignore => self.put(at, RULES_FILE, Text::new(b"*.log\n", false), false),
            Act::Open(path) => {
                let mut files = files.borrow_mut();
                if matches!(files.node(path), Node::File(_)) {
                    files.close("");
                    files.writer = files.inode(path).map(|inode| (inode, path.clone()));
                }
            }
            Act::Log => self.append_to_open(at),
            Act::Close => files.borrow_mut().close(""),
            Act::Race => files.borrow_mut().faults.racing = Some(self.judge.new_line()),
        }
        self.judge_disk(at)
    }

    fn files_within(&self, at: usize, top: &str) -> Vec<(String, Text)> {
        let files = self.mounts[at].files.borrow();
        files.within(top).map(|(path, text)| (path.to_owned(), text.clone())).collect()
    }

    pub(super) fn edit_all(&mut self, at: usize, top: &str, edit: Edit, in_place: bool) {
        let mut files: Vec<_> =
            self.files_within(at, top).into_iter().map(|(path, old)| (path, Some(old))).collect();
        if files.is_empty() {
            files.push((top.into(), None));
        }
        for (path, old) in files {
            let new = Text::edited(old.as_ref(), edit, self.judge.new_line());
            self.put(at, &path, new, in_place && !old.is_some_and(|old| old.is_link()));
        }
    }

    fn put(&mut self, at: usize, path: &str, new: Text, in_place: bool) {
        let shared = self.mounts[at].files.clone();
        let mut files = shared.borrow_mut();
        if files.node(path) == Node::Dir
            || !files.make_dirs(parent(path), Some(self.service.mark()))
        {
            return;
        }
        self.log(format_args!("user {at} makes {path} {new:?}"));
        self.judge.saved(Author::Mount(at), path, files.text(path), Some(&new));
        if in_place {
            files.write(path, new);
        } else {
            files.close(path);
            files.replace(path, new);
            files.flush(path);
        }
    }

    pub(super) fn remove(&mut self, at: usize, top: &str) {
        for (path, text) in self.files_within(at, top) {
            self.judge.saved(Author::Mount(at), &path, Some(&text), None);
        }
        let mut files = self.mounts[at].files.borrow_mut();
        files.close(top);
        files.remove(top);
    }

    pub(super) fn can_rename(&self, at: usize, from: &str, to: &str) -> bool {
        let files = self.mounts[at].files.borrow();
        let fits = match (files.node(from), files.node(to)) {
            (Node::Absent | Node::UnderFile, _) | (_, Node::UnderFile) => false,
            (_, Node::Absent) => true,
            (Node::Dir, Node::Dir) => files.children(to).next().is_none(),
            (source, target) => source != Node::Dir && target != Node::Dir,
        };
        fits && !is_within(to, from)
    }

    /// Users flush what they rename.
    pub(super) fn rename(&mut self, at: usize, from: &str, to: &str) {
        if !self.can_rename(at, from, to) {
            return;
        }
        let moving = self.files_within(at, from);
        let mut files = self.mounts[at].files.borrow_mut();
        for (path, text) in moving {
            let new = paths::moved(&path, from, to);
            self.judge.renamed(at, &path, &new, &text, files.text(&new));
        }
        files.make_dirs(parent(to), Some(self.service.mark()));
        files.close(to);
        files.flush(from);
        files.rename(from, to);
        files.redate_dirs(to, self.service.mark());
        let open = files
            .writer
            .as_ref()
            .and_then(|(inode, _)| Some((*inode, files.name_of(*inode)?.to_owned())));
        if let Some(writer) = open.filter(|(_, path)| is_within(path, to)) {
            files.writer = Some(writer);
        }
    }

    /// A line that goes to a displaced file is an edit of the path that the file had.
    fn append_to_open(&mut self, at: usize) {
        let mut files = self.mounts[at].files.borrow_mut();
        let Some((inode, opened_at)) = files.writer.clone() else { return };
        let path = files.name_of(inode).filter(|path| !is_private(path)).unwrap_or(&opened_at);
        let line = self.judge.new_line();
        self.judge.logged(at, path, line);
        let text = Text::edited(files.text_of(inode), Edit::Append, line);
        files.write_open(inode, text);
    }
}
