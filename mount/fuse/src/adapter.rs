//! Translates the kernel's requests into calls on the [`Tree`].
//!
//! What is missing here the kernel does by itself: locks, permission checks, seeking and copying.

use std::{
    cell::RefCell,
    ffi::OsStr,
    io,
    path::Path,
    sync::{Arc, atomic::Ordering},
    time::SystemTime,
};

use fuser::{
    BsdFileFlags, Errno, FileHandle, Filesystem, FopenFlags, INodeNo, InitFlags, KernelConfig,
    LockOwner, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate, ReplyData, ReplyDirectory,
    ReplyDirectoryPlus, ReplyEmpty, ReplyEntry, ReplyOpen, ReplyStatfs, ReplyWrite, ReplyXattr,
    Request, RequestId, TimeOrNow, WriteFlags,
};
use nix::fcntl::OFlag;

use super::{
    announcer::{Announcer, Pretence},
    backing::{Attributes, Blueprint, Shape},
    call::{Call, Calls},
    dispatch::Dispatch,
    nodes::Name,
    passthrough,
    reply::{Reply, attr, created, done, entry, fitted, opened, space, target},
    standby::Standby,
    tree::{Placement, Tree},
};

/// Each is asked for where the kernel has it.
const CAPABILITIES: InitFlags = InitFlags::FUSE_DO_READDIRPLUS
    // Or a gap would be fetched by the open, only to be truncated.
    .union(InitFlags::FUSE_ATOMIC_O_TRUNC)
    // Or one lookup that waits would hold up all others in its directory.
    .union(InitFlags::FUSE_PARALLEL_DIROPS)
    // Or each write would first ask for the file's capabilities.
    .union(InitFlags::FUSE_HANDLE_KILLPRIV_V2)
    .union(InitFlags::FUSE_PASSTHROUGH)
    .union(InitFlags::FUSE_NO_OPENDIR_SUPPORT);
/// Releases count against the kernel's limit on background requests, and must not hold up reads.
const MAX_BACKGROUND: u16 = 256;

thread_local! {
    static READ_BUFFER: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

pub struct Adapter {
    tree: Arc<Tree>,
    calls: Arc<Calls>,
    announcer: Arc<Announcer>,
    capabilities: InitFlags,
    standby: Arc<Standby>,
}

impl Adapter {
    pub fn new(
        tree: Arc<Tree>,
        calls: Arc<Calls>,
        announcer: Arc<Announcer>,
        standby: Arc<Standby>,
    ) -> Self {
        Self { tree, calls, announcer, capabilities: InitFlags::empty(), standby }
    }

    fn dispatch<R: Reply>(&self, request: &Request, reply: R) -> Dispatch<'_, R> {
        Dispatch::new(&self.tree, &self.calls, request, reply, self.standby.turn())
    }
}

impl Filesystem for Adapter {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        self.capabilities = CAPABILITIES & config.capabilities();
        let passes_through = self.capabilities.contains(InitFlags::FUSE_PASSTHROUGH);
        passthrough::IS_ALLOWED.store(passes_through, Ordering::Relaxed);
        // A depth of one leaves room for an overlay on top of the mount.
        let accepted = config.add_capabilities(self.capabilities).is_ok()
            && config.set_max_stack_depth(passes_through.into()).is_ok()
            && config.set_max_background(MAX_BACKGROUND).is_ok();
        if accepted {
            Ok(())
        } else {
            Err(io::Error::other("the kernel's FUSE settings were refused"))
        }
    }

    fn interrupt(&self, _: &Request, id: RequestId) -> Result<(), Errno> {
        // On EAGAIN, fuser asks again for as long as the call is unanswered.
        if self.calls.interrupt(id) { Ok(()) } else { Err(Errno::EAGAIN) }
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let at = Name::new(parent, name);
        match self.announcer.pretence(request) {
            Some(Pretence::Free) => return reply.error(fuser::Errno::ENOENT),
            Some(Pretence::Ghost(kind)) => {
                return self.dispatch(request, reply).answer(self.tree.ghost(&at, kind), entry);
            }
            Some(Pretence::Alias(ino)) => {
                return self.dispatch(request, reply).answer(self.tree.alias(ino), entry);
            }
            None => {}
        }
        let lookup = move |tree: &Tree, call: &Call| tree.lookup(call, &at);
        self.dispatch(request, reply).locking(&[parent]).serve(lookup, entry);
    }

    fn forget(&self, _: &Request, ino: INodeNo, lookups: u64) {
        self.tree.forget(ino, lookups);
    }

    fn getattr(&self, request: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        self.dispatch(request, reply)
            .serve(move |tree, call| tree.exact_attributes(call, ino), attr);
    }

    fn setattr(
        &self,
        request: &Request,
        ino: INodeNo,
        mode: Option<u32>,
        uid: Option<u32>,
        gid: Option<u32>,
        size: Option<u64>,
        atime: Option<TimeOrNow>,
        mtime: Option<TimeOrNow>,
        _ctime: Option<SystemTime>,
        handle: Option<FileHandle>,
        _crtime: Option<SystemTime>,
        _chgtime: Option<SystemTime>,
        _bkuptime: Option<SystemTime>,
        _flags: Option<BsdFileFlags>,
        kill_suid_gid: bool,
        reply: ReplyAttr,
    ) {
        if self.announcer.is_caller(request) {
            return self.dispatch(request, reply).answer(self.tree.attributes(ino), attr);
        }
        // Before it writes to a file that has such bits, the kernel sets nothing.
        let is_empty = (mode, uid, gid, size, atime, mtime) == Default::default();
        let drops_privileges = kill_suid_gid || is_empty;
        let attributes = Attributes { mode, uid, gid, size, atime, mtime, drops_privileges };
        let set =
            move |tree: &Tree, call: &Call| tree.set_attributes(call, ino, handle, attributes);
        self.dispatch(request, reply).maybe_retry().serve(set, attr);
    }

    fn readlink(&self, request: &Request, ino: INodeNo, reply: ReplyData) {
        let read = move |tree: &Tree, call: &Call| tree.read_link(call, ino);
        self.dispatch(request, reply).maybe_retry().serve(read, target);
    }

    fn mknod(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _umask: u32,
        device: u32,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        if self.announcer.is_caller(request) {
            return self
                .dispatch(request, reply)
                .answer(self.tree.existing(&Name::new(parent, name)), entry);
        }
        let blueprint = Blueprint { shape: Shape::Node { device }, mode, owner };
        let made = self.tree.make(&Name::new(parent, name), &blueprint);
        self.dispatch(request, reply).answer(made, entry);
    }

    fn mkdir(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _: u32,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        if self.announcer.is_caller(request) {
            return self
                .dispatch(request, reply)
                .answer(self.tree.existing(&Name::new(parent, name)), entry);
        }
        let blueprint = Blueprint { shape: Shape::Directory, mode, owner };
        let made = self.tree.make(&Name::new(parent, name), &blueprint);
        self.dispatch(request, reply).answer(made, entry);
    }

    fn symlink(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        target: &Path,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        let shape = Shape::Symlink { target: target.to_owned() };
        let made =
            self.tree.make(&Name::new(parent, name), &Blueprint { shape, mode: 0o777, owner });
        self.dispatch(request, reply).answer(made, entry);
    }

    fn create(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _umask: u32,
        flags: i32,
        _kill_suid_gid: bool,
        owner: Owner,
        reply: ReplyCreate,
    ) {
        self.standby.note_opener(request.pid());
        let flags = OFlag::from_bits_retain(flags);
        let blueprint =
            Blueprint { shape: Shape::File { access: flags & OFlag::O_ACCMODE }, mode, owner };
        let made =
            self.tree.create(&Name::new(parent, name), &blueprint, flags.contains(OFlag::O_EXCL));
        self.dispatch(request, reply).answer(made, created);
    }

    fn tmpfile(
        &self,
        request: &Request,
        dir: INodeNo,
        mode: u32,
        _umask: u32,
        flags: i32,
        _kill_suid_gid: bool,
        owner: Owner,
        reply: ReplyCreate,
    ) {
        let flags = OFlag::from_bits_retain(flags) & (OFlag::O_ACCMODE | OFlag::O_EXCL);
        let blueprint = Blueprint { shape: Shape::Nameless { flags }, mode, owner };
        self.dispatch(request, reply).answer(self.tree.create_nameless(dir, &blueprint), created);
    }

    fn link(
        &self,
        request: &Request,
        ino: INodeNo,
        parent: INodeNo,
        name: &OsStr,
        reply: ReplyEntry,
    ) {
        let at = Name::new(parent, name);
        let link = move |tree: &Tree, call: &Call| tree.link(call, ino, &at);
        self.dispatch(request, reply).maybe_retry().locking(&[parent]).serve(link, entry);
    }

    fn unlink(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let at = Name::new(parent, name);
        if self.announcer.is_caller(request) {
            return self.dispatch(request, reply).answer(self.tree.remove_ghost(&at), done);
        }
        let unlink = move |tree: &Tree, call: &Call| tree.unlink(call, &at);
        self.dispatch(request, reply).locking(&[parent]).serve(unlink, done);
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let at = Name::new(parent, name);
        if self.announcer.is_caller(request) {
            return self.dispatch(request, reply).answer(self.tree.remove_ghost(&at), done);
        }
        let remove_dir = move |tree: &Tree, call: &Call| tree.remove_dir(call, &at);
        self.dispatch(request, reply).locking(&[parent]).serve(remove_dir, done);
    }

    fn rename(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        let (from, to) = (Name::new(parent, name), Name::new(new_parent, new_name));
        let flags = nix::fcntl::RenameFlags::from_bits_retain(flags.bits());
        let rename = move |tree: &Tree, call: &Call| {
            tree.prepare_rename(&from, &to, flags)?;
            tree.rename(call, &from, &to, flags)
        };
        self.dispatch(request, reply).locking(&[parent, new_parent]).serve(rename, done);
    }

    fn open(
        &self,
        request: &Request,
        ino: INodeNo,
        flags: OpenFlags,
        _kill_suid_gid: bool,
        reply: ReplyOpen,
    ) {
        self.standby.note_opener(request.pid());
        let (flags, privileged) = (OFlag::from_bits_retain(flags.0), request.uid() == Some(0));
        let open = move |tree: &Tree, call: &Call| tree.open(call, ino, flags, privileged);
        self.dispatch(request, reply).maybe_retry().serve(open, opened);
    }

    fn read(
        &self,
        request: &Request,
        ino: INodeNo,
        handle: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        READ_BUFFER.with_borrow_mut(|buffer| {
            buffer.resize(buffer.len().max(size as usize), 0);
            let read = self.tree.read(ino, handle, offset, &mut buffer[..size as usize]);
            self.dispatch(request, reply).answer(read, |reply, count| reply.data(&buffer[..count]));
        });
    }

    fn write(
        &self,
        request: &Request,
        ino: INodeNo,
        handle: FileHandle,
        offset: u64,
        data: &[u8],
        origin: WriteFlags,
        flags: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        // A mapped page goes to its own offset, whichever handle the kernel picks to carry it.
        let appends =
            flags.0 & libc::O_APPEND != 0 && !origin.contains(WriteFlags::FUSE_WRITE_CACHE);
        let placement = if appends { Placement::Append(offset) } else { Placement::At(offset) };
        let written = self.tree.write(ino, handle, placement, data);
        self.dispatch(request, reply).answer(written, |reply, count| reply.written(count as u32));
    }

    fn fallocate(
        &self,
        request: &Request,
        ino: INodeNo,
        handle: FileHandle,
        offset: u64,
        length: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        let allocated = self.tree.allocate(ino, handle, mode, offset, length);
        self.dispatch(request, reply).answer(allocated, done);
    }

    fn release(
        &self,
        request: &Request,
        ino: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _flush: bool,
        reply: ReplyEmpty,
    ) {
        self.dispatch(request, reply).answer(self.tree.release(ino, handle), done);
        self.standby.offer();
    }

    fn fsync(
        &self,
        request: &Request,
        ino: INodeNo,
        handle: FileHandle,
        data_only: bool,
        reply: ReplyEmpty,
    ) {
        let sync = move |tree: &Tree, call: &Call| tree.sync(call, ino, Some(handle), data_only);
        self.dispatch(request, reply).serve(sync, done);
    }

    fn fsyncdir(
        &self,
        request: &Request,
        ino: INodeNo,
        _: FileHandle,
        data_only: bool,
        reply: ReplyEmpty,
    ) {
        let sync = move |tree: &Tree, call: &Call| tree.sync(call, ino, None, data_only);
        self.dispatch(request, reply).serve(sync, done);
    }

    fn opendir(&self, _: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        if self.capabilities.contains(InitFlags::FUSE_NO_OPENDIR_SUPPORT) {
            // From now on the kernel opens directories by itself, and caches their listings.
            reply.error(Errno::ENOSYS);
        } else {
            reply.opened(FileHandle(0), FopenFlags::empty());
        }
    }

    fn readdir(
        &self,
        request: &Request,
        dir: INodeNo,
        _: FileHandle,
        offset: u64,
        reply: ReplyDirectory,
    ) {
        self.dispatch(request, reply).locking(&[dir]).list(dir, offset);
    }

    fn readdirplus(
        &self,
        request: &Request,
        dir: INodeNo,
        _: FileHandle,
        offset: u64,
        reply: ReplyDirectoryPlus,
    ) {
        self.dispatch(request, reply).locking(&[dir]).list(dir, offset);
    }

    fn getxattr(
        &self,
        request: &Request,
        ino: INodeNo,
        name: &OsStr,
        room: u32,
        reply: ReplyXattr,
    ) {
        self.dispatch(request, reply).answer(self.tree.xattr(ino, name), fitted(room));
    }

    fn listxattr(&self, request: &Request, ino: INodeNo, room: u32, reply: ReplyXattr) {
        self.dispatch(request, reply).answer(self.tree.xattr_names(ino), fitted(room));
    }

    fn setxattr(
        &self,
        request: &Request,
        ino: INodeNo,
        name: &OsStr,
        value: &[u8],
        flags: i32,
        _position: u32,
        reply: ReplyEmpty,
    ) {
        let (name, value) = (name.to_owned(), value.to_owned());
        let set =
            move |tree: &Tree, call: &Call| tree.set_xattr(call, ino, &name, Some((&value, flags)));
        self.dispatch(request, reply).maybe_retry().serve(set, done);
    }

    fn removexattr(&self, request: &Request, ino: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let name = name.to_owned();
        let remove = move |tree: &Tree, call: &Call| tree.set_xattr(call, ino, &name, None);
        self.dispatch(request, reply).maybe_retry().serve(remove, done);
    }

    fn statfs(&self, request: &Request, _: INodeNo, reply: ReplyStatfs) {
        self.dispatch(request, reply).answer(self.tree.space(), space);
    }
}
