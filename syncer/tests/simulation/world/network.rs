//! Calls and socket events on their way. Calls overtake each other, and either half may be lost.

use std::collections::BTreeMap;

use relayfile_syncer::{
    engine::{CallId, SocketNews},
    remote::{Call, Failure, FailureKind, Fetched, Reply},
};

use super::World;
use crate::{
    judge::Verdict,
    mount::{Moment, Socket},
    service::number,
};

pub struct Message {
    mount: usize,
    /// Who awaits the reply. A caller that has timed out or crashed leaves its request on the way.
    caller: Option<(Moment, CallId)>,
    leg: Leg,
}

enum Leg {
    /// With the user's last change to each path, as the call left.
    Request(Call, BTreeMap<String, u64>),
    Reply(Result<Reply, Failure>, Vec<Fetched>),
}

fn lost() -> Failure {
    Failure::new(FailureKind::Unreachable, "lost")
}

impl World {
    pub(super) fn send(&mut self, mount: usize, id: CallId, call: Call) {
        self.log(format_args!("mount {mount} sends {id}: {call:?}"));
        let caller = self.mounts[mount].process.as_ref().map(|process| (process.started, id));
        let is_write = matches!(call, Call::Write(_) | Call::Delete { .. });
        let saves = if is_write { self.mounts[mount].touched.clone() } else { BTreeMap::new() };
        self.messages.push(Message { mount, caller, leg: Leg::Request(call, saves) });
    }

    pub(super) fn move_a_message(&mut self) -> Verdict {
        if self.messages.is_empty() {
            return Ok(());
        }
        let Message { mount, caller, leg } =
            self.messages.remove(self.rng.usize(..self.messages.len()));
        let fails = self.faulty && self.rng.u8(..12) == 0;
        match leg {
            Leg::Request(..) if fails => {
                if self.rng.bool() {
                    self.messages.push(Message { mount, caller: None, leg });
                }
                self.reply(mount, caller, Err(lost()))
            }
            Leg::Request(call, saves) => {
                let before = self.service.history.len();
                let (reply, files) = self.service.answer(&call);
                self.log(format_args!(
                    "the service answers {mount}:{:?}: {reply:?}",
                    caller.map(|(_, id)| id)
                ));
                self.messages.push(Message { mount, caller, leg: Leg::Reply(reply, files) });
                let mut changes = self.service.history[before..].iter();
                changes.try_for_each(|change| {
                    self.judge.applied(mount, change.clone(), saves.get(&change.0).copied())
                })
            }
            Leg::Reply(..) if fails => self.reply(mount, caller, Err(lost())),
            Leg::Reply(reply, files) if files.is_empty() => self.reply(mount, caller, reply),
            Leg::Reply(reply, mut part) => {
                let rest = part.split_off(self.rng.usize(1..=part.len()));
                self.messages.push(Message { mount, caller, leg: Leg::Reply(reply, rest) });
                let Some(id) = self.awaited(mount, caller) else { return Ok(()) };
                self.log(format_args!("mount {mount} gets part of {id}: {part:?}"));
                self.tell(mount, |engine| engine.on_files(id, part))
            }
        }
    }

    fn awaited(&self, mount: usize, caller: Option<(Moment, CallId)>) -> Option<CallId> {
        let process = self.mounts[mount].process.as_ref()?;
        caller.filter(|(started, _)| *started == process.started).map(|(_, id)| id)
    }

    fn reply(
        &mut self,
        mount: usize,
        caller: Option<(Moment, CallId)>,
        reply: Result<Reply, Failure>,
    ) -> Verdict {
        let Some(id) = self.awaited(mount, caller) else { return Ok(()) };
        self.log(format_args!(
            "mount {mount} gets {id}: {:?}",
            reply.as_ref().map(drop).map_err(|failure| failure.kind)
        ));
        self.tell(mount, |engine| engine.on_reply(id, reply))
    }

    pub(super) fn serve_socket(&mut self, at: usize) -> Verdict {
        let Some(process) = &mut self.mounts[at].process else { return Ok(()) };
        let newest = self.service.history.len();
        let news = match &process.socket {
            Socket::Connecting(cursor) => {
                // An unknown cursor replays nothing, and says nothing.
                let known =
                    cursor.as_deref().map(number).filter(|number| *number > self.service.expired);
                process.socket = Socket::Open(known.unwrap_or(newest));
                SocketNews::Opened
            }
            Socket::Open(sent) if *sent < newest => {
                let event = self.service.event(sent + 1, self.rng.u8(..4) > 0);
                process.socket = Socket::Open(sent + 1);
                SocketNews::Event(event)
            }
            Socket::Open(_) | Socket::Closed => return Ok(()),
        };
        self.log(format_args!("mount {at} hears {news:?}"));
        self.tell(at, |engine| engine.on_socket(news))
    }

    pub(super) fn drop_socket(&mut self, at: usize) -> Verdict {
        let Some(process) =
            self.mounts[at].process.as_mut().filter(|process| process.socket != Socket::Closed)
        else {
            return Ok(());
        };
        process.socket = Socket::Closed;
        self.log(format_args!("mount {at} loses its socket"));
        self.tell(at, |engine| engine.on_socket(SocketNews::Closed(lost())))
    }
}
