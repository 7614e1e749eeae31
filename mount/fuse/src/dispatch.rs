//! Gets one request its reply: from the dispatcher that read it, or from elsewhere if it has to wait.

use std::{sync::Arc, thread};

use fuser::{INodeNo, Request};

use super::{
    call::{Call, Calls, Fault, Parked, Result},
    reply::{ListReply, Reply},
    standby::Turn,
    tree::Tree,
};

#[must_use]
pub struct Dispatch<'a, R> {
    tree: &'a Arc<Tree>,
    calls: &'a Arc<Calls>,
    call: Call,
    locks: &'a [INodeNo],
    reply: R,
    /// Last, so that it ends after the call. A call that has left its dispatcher has none.
    _turn: Option<Turn<'a>>,
}

impl<'a, R: Reply> Dispatch<'a, R> {
    pub fn new(
        tree: &'a Arc<Tree>,
        calls: &'a Arc<Calls>,
        request: &Request,
        reply: R,
        turn: Turn<'a>,
    ) -> Self {
        Self { tree, calls, call: Call::new(request, calls), locks: &[], reply, _turn: Some(turn) }
    }

    /// Names the directories that the kernel keeps locked until the reply.
    pub fn locking(self, locks: &'a [INodeNo]) -> Self {
        Self { locks, ..self }
    }

    /// For the calls that can be [`Fault::Outdated`], and so can be the kernel's second try.
    pub fn maybe_retry(mut self) -> Self {
        self.call.is_retry = self.calls.take_retry(&self.call);
        self
    }

    /// Replies to a call that never waits.
    pub fn answer<T>(self, outcome: Result<T>, answer: impl FnOnce(R, T)) {
        match outcome {
            Ok(value) => answer(self.reply, value),
            Err(fault) => self.reply.fail(self.calls.errno(&self.call, fault)),
        }
    }

    /// Replies here if `operation` need not wait, and later if it must.
    pub fn serve<T>(
        self,
        operation: impl Fn(&Tree, &Call) -> Result<T> + Send + 'static,
        answer: impl FnOnce(R, T) + Send + 'static,
    ) {
        self.run(operation, |dispatch, outcome| dispatch.answer(outcome, answer));
    }

    fn run<T>(
        self,
        operation: impl Fn(&Tree, &Call) -> Result<T> + Send + 'static,
        finish: impl FnOnce(Dispatch<'_, R>, Result<T>) + Send + 'static,
    ) {
        match operation(self.tree, &self.call) {
            Err(Fault::WouldWait) => {}
            outcome => return finish(self, outcome),
        }
        let Self { tree, calls, mut call, locks, reply, .. } = self;
        let parked = calls.park(&mut call, locks);
        let (tree, calls) = (Arc::clone(tree), Arc::clone(calls));
        Waiting { tree, calls, _parked: parked, reply, operation, finish }.wait(call);
    }
}

/// A call that has left its dispatcher.
struct Waiting<R, O, F> {
    tree: Arc<Tree>,
    calls: Arc<Calls>,
    _parked: Parked,
    reply: R,
    operation: O,
    finish: F,
}

impl<T, R, O, F> Waiting<R, O, F>
where
    R: Reply,
    O: Fn(&Tree, &Call) -> Result<T> + Send + 'static,
    F: FnOnce(Dispatch<'_, R>, Result<T>) + Send + 'static,
{
    fn wait(self, mut call: Call) {
        if let Some(question) = call.take_question() {
            return Arc::clone(&self.calls).resume_after(call, question, |call| self.rerun(call));
        }
        call.let_block();
        let spawned = thread::Builder::new().name("fuse-wait".into()).spawn(|| self.rerun(call));
        if let Err(error) = spawned {
            // The dropped reply has said EIO.
            tracing::error!(
                "cannot start a thread for a call on the mount: {error}; raise the limit on processes"
            );
        }
    }

    fn rerun(self, call: Call) {
        match (self.operation)(&self.tree, &call) {
            Err(Fault::WouldWait) => self.wait(call),
            outcome => {
                let (tree, calls, reply) = (&self.tree, &self.calls, self.reply);
                (self.finish)(
                    Dispatch { tree, calls, call, locks: &[], reply, _turn: None },
                    outcome,
                );
            }
        }
    }
}

impl<R: ListReply> Dispatch<'_, R> {
    /// Replies with as many of the entries after `offset` as fit.
    pub fn list(self, dir: INodeNo, offset: u64) {
        let listing = move |tree: &Tree, call: &Call| tree.listing(call, dir, offset);
        self.run(listing, move |mut dispatch, listing| {
            let shown = listing.and_then(|entries| {
                dispatch.tree.show(dir, &entries, offset, R::COUNTS, |cookie, name, entry| {
                    dispatch.reply.push(cookie, name, entry)
                })
            });
            dispatch.answer(shown, |reply, ()| reply.finish());
        });
    }
}
