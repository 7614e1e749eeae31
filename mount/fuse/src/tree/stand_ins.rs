//! Names that a mount of the whole workspace answers to although no file has them: guides, and records
//! by their ids. A real file of the same name always comes first, and nothing here is on the disk.
//!
//! The kernel caches no stand-in, so none needs invalidating.

use std::{
    collections::HashMap,
    ffi::OsStr,
    fs::File,
    io::Write,
    path::Path,
    sync::Arc,
    time::{Duration, Instant, UNIX_EPOCH},
};

use fuser::{FileAttr, FileType, INodeNo, Owner};
use nix::{
    errno::Errno,
    fcntl::{OFlag, RenameFlags},
    sys::memfd::{MFdFlags, memfd_create},
};
use parking_lot::Mutex;
use relayfile_state::RelPath;
use relayfile_syncer::{providers, request::Gap};

use super::{Entry, Opened, Tree};
use crate::{
    backing,
    backing::{Blueprint, Shape, Stat},
    call::{Call, Result},
    guides,
    guides::SKILLS_DIR,
    nodes::{Name, StandIn},
    protocol::ToEngine,
};

/// Ample for the kernel to look a name up again and create it.
const VACANCY: Duration = Duration::from_secs(2);

/// By thread, the id that it is opening for writing, and since when. A lookup does not say what it
/// is for, so such an open is sent back, and its second try finds the name free.
#[derive(Default)]
pub struct Vacancies(Mutex<HashMap<u32, (Name, Instant)>>);

impl Vacancies {
    fn add(&self, call: &Call, at: Name) {
        let mut all = self.0.lock();
        all.retain(|_, (_, since)| since.elapsed() < VACANCY);
        all.insert(call.thread(), (at, Instant::now()));
    }

    fn has(&self, call: &Call, at: &Name) -> bool {
        let all = self.0.lock();
        all.get(&call.thread()).is_some_and(|(name, since)| name == at && since.elapsed() < VACANCY)
    }
}

impl Tree {
    /// Counts a lookup of the stand-in for an absent name, if it has one.
    pub(super) fn enter_stand_in(&self, call: &Call, at: &Name) -> Result<Option<Entry>> {
        let (Some(dir), Some(name)) = (self.workspace_dir(at.parent), at.name.to_str()) else {
            return Ok(None);
        };
        if guides::names_in(&dir).contains(&name) {
            // This puts on the disk the subdirectories that the guide names.
            self.gaps(call, at.parent)?;
            self.enter_guide(at)
        } else if !providers::may_be_id(&dir, name) {
            Ok(None)
        } else if self.vacancies.has(call, at) {
            Ok(Some(Entry { attr: self.blank_attr(), ttl: Duration::ZERO }))
        } else {
            self.enter_by_id(call, &dir, name, at)
        }
    }

    pub(super) fn guides_in(&self, dir: INodeNo) -> &'static [&'static str] {
        self.workspace_dir(dir).map_or(&[], |dir| guides::names_in(&dir))
    }

    /// Counts a lookup of the guide for an absent name, if it has one.
    pub(super) fn enter_guide(&self, at: &Name) -> Result<Option<Entry>> {
        let is_guide = |dir: &RelPath| guides::names_in(dir).iter().any(|name| *at.name == **name);
        let Some(dir) = self.workspace_dir(at.parent).filter(is_guide) else { return Ok(None) };
        let top = self.with_node(INodeNo::ROOT, |node| node.attr)?;
        let attr = FileAttr { uid: top.uid, gid: top.gid, mtime: UNIX_EPOCH, ..self.blank_attr() };
        if *at.name == *SKILLS_DIR {
            // Like a gap, it becomes the real directory when one arrives.
            let attr = FileAttr { kind: FileType::Directory, perm: top.perm, ..attr };
            return Ok(Some(
                self.entry(self.nodes.lock().enter(at, &Stat { identity: None, attr })),
            ));
        }
        let mut names = self.names_on_disk(at.parent)?;
        names.sort();
        let is_dir = |name: &String| {
            let found = backing::find(&self.engine.root, &dir.as_path().join(name));
            found
                .is_ok_and(|found| found.is_some_and(|it| it.stat.attr.kind == FileType::Directory))
        };
        let names = names.into_iter().filter_map(|name| name.into_string().ok());
        let text = guides::text(&dir, names.filter(is_dir));
        let attr = FileAttr { size: text.len() as u64, perm: 0o444, ..attr };
        Ok(Some(self.entry(self.nodes.lock().enter_stand_in(
            at,
            attr,
            StandIn::Guide(text.into()),
        ))))
    }

    fn enter_by_id(
        &self,
        call: &Call,
        dir: &RelPath,
        short: &str,
        at: &Name,
    ) -> Result<Option<Entry>> {
        for name in self.names_by_id(call, at.parent, short)? {
            let Ok(path) = dir.join(&name) else { continue };
            let find = || backing::find(&self.engine.root, path.as_path());
            if self.engine.has_gaps()
                && find()?.is_none()
                && call
                    .ask(&path, self.engine.ask::<Option<Gap>>(ToEngine::Gap(path.clone())))?
                    .is_some()
            {
                call.ask(&path, self.engine.ask::<()>(ToEngine::Fetch(path.clone())))?;
            }
            let Some(Stat { attr, identity }) = find()?.map(|found| found.stat) else { continue };
            let (attr, stand_in) = match attr.kind {
                FileType::RegularFile => (attr, StandIn::Record(name.into(), identity)),
                FileType::Directory => {
                    let (kind, size) = (FileType::Symlink, name.len() as u64);
                    let attr = FileAttr { kind, size, perm: 0o777, nlink: 1, ..attr };
                    (attr, StandIn::Link(name.into()))
                }
                _ => continue,
            };
            return Ok(Some(self.entry(self.nodes.lock().enter_stand_in(at, attr, stand_in))));
        }
        Ok(None)
    }

    /// In order. Some may be gone.
    fn names_by_id(&self, call: &Call, dir: INodeNo, short: &str) -> Result<Vec<String>> {
        loop {
            let known = self.nodes.lock().directory(dir).ok_or(Errno::ENOTDIR)?.ids.find(short);
            if let Some(names) = known {
                return Ok(names);
            }
            let (gaps, files) = (self.gaps(call, dir)?, self.names_on_disk(dir)?);
            let gaps = gaps.iter().map(|gap| OsStr::new(&gap.name));
            let listing = gaps.chain(files.iter().map(AsRef::as_ref));
            self.nodes.lock().directory(dir).ok_or(Errno::ENOTDIR)?.ids.complete(listing);
        }
    }

    pub(super) fn stand_in(&self, ino: INodeNo) -> Option<Arc<StandIn>> {
        self.nodes.lock().get(ino)?.stand_in.clone()
    }

    /// On `ESTALE` the kernel looks the name up again, and repeats the open.
    pub(super) fn open_stand_in(
        &self,
        call: &Call,
        ino: INodeNo,
        stand_in: &StandIn,
        writes: bool,
    ) -> Result<Opened> {
        let file = match stand_in {
            StandIn::Guide(text) if !writes => {
                let mut file = File::from(memfd_create("guide", MFdFlags::MFD_CLOEXEC)?);
                file.write_all(text.as_bytes())?;
                file
            }
            StandIn::Record(name, identity) => {
                let at = self.nodes.lock().name(ino).cloned().ok_or(Errno::ESTALE)?;
                if writes {
                    self.vacancies.add(call, at);
                    return Err(Errno::ESTALE.into());
                }
                let path = self.path(at.parent)?.join(&**name);
                let flags = OFlag::O_RDONLY | OFlag::O_NONBLOCK;
                let found = backing::find_as(&self.engine.root, &path, flags)?;
                // The kernel has judged the caller by the file that the lookup found.
                found.filter(|it| it.stat.identity == *identity).ok_or(Errno::ESTALE)?.file
            }
            _ => return Err(Errno::EACCES.into()),
        };
        self.with_node(ino, |node| Opened::new(node, file, OFlag::O_RDONLY, false))
    }

    /// Refuses a change to a stand-in, or to the guides' directory while it is not on the disk.
    pub(super) fn check_real(&self, ino: INodeNo) -> Result<()> {
        let is_unreal = self.stand_in(ino).is_some() || self.is_absent_skills_dir(ino)?;
        if is_unreal { Err(Errno::EACCES.into()) } else { Ok(()) }
    }

    pub(super) fn check_real_at(&self, at: &Name) -> Result<()> {
        let child = self.nodes.lock().child(at);
        child.map_or(Ok(()), |ino| self.check_real(ino))
    }

    /// A stand-in can be replaced, but not moved.
    pub fn prepare_rename(&self, from: &Name, to: &Name, flags: RenameFlags) -> Result<()> {
        self.check_real_at(from)?;
        if flags.contains(RenameFlags::RENAME_EXCHANGE) {
            self.check_real_at(to)?;
        }
        self.make_parent(to)
    }

    /// Puts the guides' directory on the disk, if that is where a new name goes.
    pub(super) fn make_parent(&self, at: &Name) -> Result<()> {
        if !self.is_absent_skills_dir(at.parent)? {
            return Ok(());
        }
        self.check_writable(&self.path_at(at)?)?;
        let FileAttr { perm, uid, gid, .. } = self.with_node(at.parent, |node| node.attr)?;
        let owner = Owner { uid, gid };
        let blueprint = Blueprint { shape: Shape::Directory, mode: perm.into(), owner };
        blueprint.build(&self.engine.root, Path::new(SKILLS_DIR))?;
        Ok(())
    }

    pub(super) fn is_absent_skills_dir(&self, ino: INodeNo) -> Result<bool> {
        let is_skills_dir = self.is_directory(ino)
            && self.workspace_dir(ino).is_some_and(|dir| dir.as_str() == SKILLS_DIR);
        Ok(is_skills_dir && backing::find(&self.engine.root, Path::new(SKILLS_DIR))?.is_none())
    }

    /// The directory's path, in a mount of the whole workspace.
    pub(super) fn workspace_dir(&self, dir: INodeNo) -> Option<RelPath> {
        if self.engine.rules().root.as_str() != "/" {
            return None;
        }
        RelPath::from_path(&self.nodes.lock().path(dir)?).ok()
    }
}
