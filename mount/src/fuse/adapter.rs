//! Translates the kernel's requests into calls on the [`Tree`], and its answers into replies.
//!
//! What is missing here the kernel does by itself: locks, permission checks, seeking and copying.

use std::{
    cell::RefCell, ffi::OsStr, io, os::unix::ffi::OsStrExt, path::Path, sync::Arc, thread,
    time::SystemTime,
};

use fuser::{
    BsdFileFlags, Errno, FileHandle, Filesystem, FopenFlags, INodeNo, InitFlags, KernelConfig,
    LockOwner, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate, ReplyData, ReplyDirectory,
    ReplyDirectoryPlus, ReplyEmpty, ReplyEntry, ReplyOpen, ReplyStatfs, ReplyWrite, Request,
    RequestId, TimeOrNow, WriteFlags,
};
use nix::fcntl::OFlag;

use super::{
    backing::{Attributes, Blueprint, Shape},
    call::{Call, Calls, Fault, Result},
    nodes::Name,
    reply::{GENERATION, ListReply, Reply, attr, done, entry},
    tree::{Placement, Tree},
};

/// Each is asked for where the kernel has it.
const CAPABILITIES: InitFlags = InitFlags::FUSE_DO_READDIRPLUS
    // Or a gap would be fetched by the open, only to be truncated.
    .union(InitFlags::FUSE_ATOMIC_O_TRUNC)
    // Or one lookup that waits would hold up all others in its directory.
    .union(InitFlags::FUSE_PARALLEL_DIROPS)
    .union(InitFlags::FUSE_NO_OPENDIR_SUPPORT);
/// Releases count against the kernel's limit on background requests, and must not hold up reads.
const MAX_BACKGROUND: u16 = 256;

thread_local! {
    static READ_BUFFER: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

pub struct Adapter {
    tree: Arc<Tree>,
    calls: Arc<Calls>,
    capabilities: InitFlags,
}

impl Adapter {
    pub fn new(tree: Arc<Tree>, calls: Arc<Calls>) -> Self {
        Self { tree, calls, capabilities: InitFlags::empty() }
    }

    /// Answers here if `operation` need not wait, and from a thread of its own if it must. `locks`
    /// are the directories that the kernel keeps locked meanwhile.
    fn serve<R: Reply, T>(
        &self,
        mut call: Call,
        locks: &[INodeNo],
        reply: R,
        operation: impl Fn(&Tree, &Call) -> Result<T> + Send + 'static,
        answer: impl FnOnce(R, T) + Send + 'static,
    ) {
        match operation(&self.tree, &call) {
            Err(Fault::WouldWait) => {}
            outcome => {
                return reply.send(outcome.map_err(|fault| self.calls.errno(&call, fault)), answer);
            }
        }
        let parked = self.calls.park(&mut call, locks);
        let (tree, calls) = (Arc::clone(&self.tree), Arc::clone(&self.calls));
        let spawned = thread::Builder::new().name("fuse-wait".into()).spawn(move || {
            reply.send(operation(&tree, &call).map_err(|fault| calls.errno(&call, fault)), answer);
            drop(parked);
        });
        if let Err(error) = spawned {
            // The dropped reply has said EIO.
            tracing::error!(
                "cannot start a thread for a call on the mount: {error}; raise the limit on processes"
            );
        }
    }

    /// Answers a call that never waits.
    fn answer<R: Reply, T>(
        &self,
        request: &Request,
        reply: R,
        outcome: Result<T>,
        answer: impl FnOnce(R, T),
    ) {
        reply.send(
            outcome.map_err(|fault| self.calls.errno(&self.calls.begin(request), fault)),
            answer,
        );
    }

    fn make(&self, request: &Request, at: Name, blueprint: Blueprint, reply: ReplyEntry) {
        self.answer(request, reply, self.tree.make(&at, &blueprint), entry);
    }

    fn sync(
        &self,
        request: &Request,
        ino: INodeNo,
        handle: Option<FileHandle>,
        data_only: bool,
        reply: ReplyEmpty,
    ) {
        self.serve(
            self.calls.begin(request),
            &[],
            reply,
            move |tree, call| tree.sync(call, ino, handle, data_only),
            done,
        );
    }

    fn list<R: ListReply>(&self, request: &Request, dir: INodeNo, offset: u64, reply: R) {
        let (tree, calls, call) =
            (Arc::clone(&self.tree), Arc::clone(&self.calls), self.calls.begin(request));
        let listing = move |tree: &Tree, call: &Call| tree.listing(call, dir, offset);
        self.serve(self.calls.begin(request), &[dir], reply, listing, move |mut reply, entries| {
            let shown = tree.show(dir, &entries, offset, R::COUNTS, |cookie, name, entry| {
                reply.push(cookie, name, entry)
            });
            reply
                .send(shown.map_err(|fault| calls.errno(&call, fault)), |reply, ()| reply.finish());
        });
    }
}

impl Filesystem for Adapter {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        self.capabilities = CAPABILITIES & config.capabilities();
        let accepted = config.add_capabilities(self.capabilities).is_ok()
            && config.set_max_background(MAX_BACKGROUND).is_ok();
        if accepted {
            Ok(())
        } else {
            Err(io::Error::other("the kernel's FUSE settings were refused"))
        }
    }

    fn interrupt(&self, _: &Request, id: RequestId) -> std::result::Result<(), Errno> {
        // On EAGAIN, fuser asks again for as long as the call is unanswered.
        if self.calls.interrupt(id) { Ok(()) } else { Err(Errno::EAGAIN) }
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let at = Name::new(parent, name);
        self.serve(
            self.calls.begin(request),
            &[parent],
            reply,
            move |tree, call| tree.lookup(call, &at),
            entry,
        );
    }

    fn forget(&self, _: &Request, ino: INodeNo, lookups: u64) {
        self.tree.forget(ino, lookups);
    }

    fn getattr(&self, request: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        self.answer(request, reply, self.tree.attributes(ino), attr);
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
        _kill_suid_gid: bool,
        reply: ReplyAttr,
    ) {
        let attributes = Attributes { mode, uid, gid, size, atime, mtime };
        let set =
            move |tree: &Tree, call: &Call| tree.set_attributes(call, ino, handle, attributes);
        self.serve(self.calls.begin_or_retry(request), &[], reply, set, attr);
    }

    fn readlink(&self, request: &Request, ino: INodeNo, reply: ReplyData) {
        let read = move |tree: &Tree, call: &Call| tree.read_link(call, ino);
        self.serve(self.calls.begin_or_retry(request), &[], reply, read, |reply, target| {
            reply.data(target.as_bytes())
        });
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
        self.make(
            request,
            Name::new(parent, name),
            Blueprint { shape: Shape::Node { device }, mode, owner },
            reply,
        );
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
        self.make(
            request,
            Name::new(parent, name),
            Blueprint { shape: Shape::Directory, mode, owner },
            reply,
        );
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
        self.make(request, Name::new(parent, name), Blueprint { shape, mode: 0o777, owner }, reply);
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
        let flags = OFlag::from_bits_retain(flags);
        let blueprint =
            Blueprint { shape: Shape::File { access: flags & OFlag::O_ACCMODE }, mode, owner };
        let created =
            self.tree.create(&Name::new(parent, name), &blueprint, flags.contains(OFlag::O_EXCL));
        self.answer(request, reply, created, |reply, (entry, opened)| {
            reply.created(&entry.ttl, &entry.attr, GENERATION, opened.handle, opened.flags);
        });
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
        self.serve(self.calls.begin_or_retry(request), &[parent], reply, link, entry);
    }

    fn unlink(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let at = Name::new(parent, name);
        self.serve(
            self.calls.begin(request),
            &[parent],
            reply,
            move |tree, call| tree.unlink(call, &at),
            done,
        );
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let at = Name::new(parent, name);
        self.serve(
            self.calls.begin(request),
            &[parent],
            reply,
            move |tree, call| tree.remove_dir(call, &at),
            done,
        );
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
        let rename = move |tree: &Tree, call: &Call| tree.rename(call, &from, &to, flags);
        self.serve(self.calls.begin(request), &[parent, new_parent], reply, rename, done);
    }

    fn open(
        &self,
        request: &Request,
        ino: INodeNo,
        flags: OpenFlags,
        _kill_suid_gid: bool,
        reply: ReplyOpen,
    ) {
        let (flags, privileged) = (OFlag::from_bits_retain(flags.0), request.uid() == Some(0));
        let open = move |tree: &Tree, call: &Call| tree.open(call, ino, flags, privileged);
        self.serve(self.calls.begin_or_retry(request), &[], reply, open, |reply, opened| {
            reply.opened(opened.handle, opened.flags);
        });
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
            self.answer(request, reply, read, |reply, count| reply.data(&buffer[..count]));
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
        self.answer(request, reply, written, |reply, count| reply.written(count as u32));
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
        self.answer(request, reply, self.tree.allocate(ino, handle, mode, offset, length), done);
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
        self.answer(request, reply, self.tree.release(ino, handle), done);
    }

    fn fsync(
        &self,
        request: &Request,
        ino: INodeNo,
        handle: FileHandle,
        data_only: bool,
        reply: ReplyEmpty,
    ) {
        self.sync(request, ino, Some(handle), data_only, reply);
    }

    fn fsyncdir(
        &self,
        request: &Request,
        ino: INodeNo,
        _: FileHandle,
        data_only: bool,
        reply: ReplyEmpty,
    ) {
        self.sync(request, ino, None, data_only, reply);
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
        self.list(request, dir, offset, reply);
    }

    fn readdirplus(
        &self,
        request: &Request,
        dir: INodeNo,
        _: FileHandle,
        offset: u64,
        reply: ReplyDirectoryPlus,
    ) {
        self.list(request, dir, offset, reply);
    }

    fn statfs(&self, request: &Request, _: INodeNo, reply: ReplyStatfs) {
        self.answer(request, reply, self.tree.space(), |reply, space| {
            let (blocks, free, available) =
                (space.blocks(), space.blocks_free(), space.blocks_available());
            let (block, name, fragment) =
                (space.block_size() as u32, space.name_max() as u32, space.fragment_size() as u32);
            reply.statfs(
                blocks,
                free,
                available,
                space.files(),
                space.files_free(),
                block,
                name,
                fragment,
            );
        });
    }
}
