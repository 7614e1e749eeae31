//! Calls and socket events on their way. Calls overtake each other, and either half may be lost or late.

use std::{collections::BTreeMap, time::Duration};

use relayfile_syncer::{
    engine::{CallId, SocketNews},
    remote::{Call, Failure, FailureKind, Fetched, Reply},
};

use super::{MOUNTS, World, scene};
use crate::{
    judge::Motive,
    mount::Socket,
    setup::Given,
    trace::{Fate, Mode, Route},
    verdict::{Branch, Fault, Property, Verdict},
};

/// No request is on its way for longer.
const LONGEST_FLIGHT: Duration = Duration::from_secs(100);
/// How long a service that starts over takes no writes, counted from the last that a mount heard of its
/// old history. No mount can keep a write from crossing a reset that takes no time.
const DOWNTIME: Duration = Duration::from_secs(1);
/// Files in one part of an export.
const PART: usize = 3;

#[derive(Default)]
pub struct Wire {
    messages: Vec<Message>,
    /// Fates that await a request.
    traps: Vec<(usize, Fate, Route)>,
    /// Until when each mount's requests of some kind are lost.
    outages: Vec<(usize, Route, Duration)>,
    down_until: [Duration; MOUNTS],
    strays: [u32; MOUNTS],
    mishaps: u32,
}

struct Message {
    mount: usize,
    /// Missing once the caller has given up or died, which does not stop its request.
    caller: Option<CallId>,
    route: Route,
    sent: Duration,
    fate: Option<Fate>,
    is_stalled: bool,
    leg: Leg,
}

enum Leg {
    Request(Call, BTreeMap<String, Motive>),
    /// With the files that an export has still to stream, and the resets that had been by then.
    Reply(Result<Reply, Failure>, Vec<Fetched>, u32),
}

pub fn lost() -> Failure {
    Failure::new(FailureKind::Unreachable, "lost")
}

impl Route {
    fn of(call: &Call) -> Self {
        match call {
            Call::Health => Self::Health,
            Call::Events { .. } | Call::EventBefore { .. } => Self::Feed,
            Call::Tree { .. } => Self::Tree,
            Call::Export { .. } => Self::Export,
            Call::Read { .. } | Call::BulkRead { .. } => Self::Read,
            Call::Write(_) => Self::Write,
            Call::Delete { .. } => Self::Delete,
        }
    }

    fn changes_files(self) -> bool {
        matches!(self, Self::Write | Self::Delete)
    }
}

impl Message {
    fn is_request(&self) -> bool {
        matches!(self.leg, Leg::Request(..))
    }
}

impl Wire {
    pub fn doom(&mut self, at: usize, fate: Fate, route: Route) {
        let mut requests =
            self.messages.iter_mut().filter(|it| it.is_request() && it.fate.is_none());
        match requests.find(|it| it.mount == at && it.route == route) {
            Some(request) => request.fate = Some(fate),
            None => self.traps.push((at, fate, route)),
        }
    }

    pub fn cut_off(&mut self, at: usize, route: Route, until: Duration) {
        self.outages.push((at, route, until));
    }

    pub fn release(&mut self, at: usize) {
        self.messages.iter_mut().filter(|it| it.mount == at).for_each(|it| it.is_stalled = false);
    }

    /// Nothing more is stalled, and only what is lost already stays lost.
    pub fn calm(&mut self) {
        self.traps.clear();
        self.outages.clear();
        for message in &mut self.messages {
            let is_request = message.is_request();
            message.fate.take_if(|fate| is_request && *fate != Fate::LoseRequest);
            message.is_stalled = false;
        }
    }

    /// The mount's process has ended.
    pub fn orphan(&mut self, at: usize) {
        self.messages.retain(|it| it.mount != at || (it.is_request() && it.route.changes_files()));
        self.messages.iter_mut().filter(|it| it.mount == at).for_each(|it| it.caller = None);
    }

    /// The service has started over.
    pub fn cut(&mut self, now: Duration) {
        self.down_until = [now + DOWNTIME; MOUNTS];
        let writes =
            self.messages.iter_mut().filter(|it| it.is_request() && it.route.changes_files());
        writes.for_each(|write| write.fate = Some(Fate::LoseRequest));
    }

    pub fn is_down(&self, at: usize, now: Duration) -> bool {
        now < self.down_until[at]
    }

    pub fn share_downtime(&mut self, from: usize, to: usize) {
        self.down_until[to] = self.down_until[from];
    }

    /// The calls whose replies the mount awaits.
    pub fn calls(&self, at: usize) -> Vec<CallId> {
        self.messages.iter().filter(|it| it.mount == at).filter_map(|it| it.caller).collect()
    }

    pub fn carries(&self, at: usize) -> bool {
        self.messages.iter().any(|message| message.mount == at)
    }

    pub fn strays(&self, at: usize) -> u32 {
        self.strays[at]
    }

    /// How many messages have met some fate.
    pub fn mishaps(&self) -> u32 {
        self.mishaps
    }
}

impl World {
    pub(super) fn send(&mut self, at: usize, id: CallId, call: Call) -> Verdict {
        self.log(format_args!("mount {at} sends {id}: {call:?}"));
        let route = Route::of(&call);
        if route.changes_files() && self.mounts[at].mode() == Some(Mode::Fetch) {
            return Property::FetchSent.broken(format!("mount {at} sent a {route:?}"));
        }
        let is_ready = self.mounts[at].process.as_ref().is_some_and(|it| it.was_ready);
        let lists_anyway = self.setup.is(Given::Audits) || self.setup.is(Given::Scoped);
        if route == Route::Tree && is_ready && self.service.resets > 0 && !lists_anyway {
            self.judge.reached.insert(Branch::ResetNoticed);
        }
        let wire = &mut self.wire;
        let is_out =
            wire.outages.iter().any(|it| (it.0, it.1) == (at, route) && self.elapsed < it.2);
        let fate = if is_out || (route.changes_files() && self.elapsed < wire.down_until[at]) {
            Some(Fate::LoseRequest)
        } else {
            let trap = wire.traps.iter().position(|trap| (trap.0, trap.2) == (at, route));
            trap.map(|trap| wire.traps.remove(trap).1)
        };
        let motives = self.judge.motives(scene!(self), at, &call);
        let (caller, sent, leg) = (Some(id), self.elapsed, Leg::Request(call, motives));
        wire.messages.push(Message {
            mount: at,
            caller,
            route,
            sent,
            fate,
            is_stalled: false,
            leg,
        });
        Ok(())
    }

    /// Returns whether the mount had a message that could move.
    pub(super) fn pass_message(&mut self, at: usize, nth: usize) -> Result<bool, Fault> {
        let messages = self.wire.messages.iter().enumerate();
        let moving = messages.filter(|(_, it)| it.mount == at && !it.is_stalled);
        let Some((found, _)) = moving.take(nth + 1).last() else { return Ok(false) };
        let message = self.wire.messages.remove(found);
        self.wire.mishaps += u32::from(message.fate.is_some());
        if message.is_request() { self.pass_request(message) } else { self.pass_reply(message) }?;
        Ok(true)
    }

    fn pass_request(&mut self, message: Message) -> Verdict {
        let Message { mount: at, caller, fate, .. } = message;
        let refusal =
            |kind, status| Failure { status: Some(status), ..Failure::new(kind, "refused") };
        let failure = match fate {
            _ if self.elapsed > message.sent + LONGEST_FLIGHT => lost(),
            Some(Fate::LoseRequest) => lost(),
            Some(Fate::ThrottleLate) if message.route == Route::Write => {
                self.serve(Message { caller: None, ..message })?;
                refusal(FailureKind::Throttled, 429)
            }
            Some(Fate::Throttle | Fate::ThrottleLate) => refusal(FailureKind::Throttled, 429),
            Some(Fate::Stray) => {
                self.wire.strays[at] += 1;
                refusal(FailureKind::Unsupported, 404)
            }
            Some(Fate::TimeOut) => {
                let late = Message { caller: None, fate: None, is_stalled: true, ..message };
                self.wire.messages.extend(late.route.changes_files().then_some(late));
                Failure::new(FailureKind::Deadline, "timed out")
            }
            Some(Fate::StallRequest) => {
                self.wire.messages.push(Message { fate: None, is_stalled: true, ..message });
                return Ok(());
            }
            Some(Fate::LoseReply | Fate::StallReply | Fate::Hang) | None => {
                return self.serve(message);
            }
        };
        self.reply(at, caller, Err(failure))
    }

    fn serve(&mut self, mut message: Message) -> Verdict {
        let Message { mount: at, caller, leg: Leg::Request(call, motives), .. } = &message else {
            unreachable!("only requests are served");
        };
        let mark = self.service.mark();
        let (reply, files) = self.service.answer(call, *at, &self.mounts[*at].grants(self.setup));
        self.log(format_args!("the service answers {at}:{caller:?}: {reply:?}"));
        self.note_refusals(*at, call, &reply);
        self.judge.reached.extend(self.service.reached.drain(..));
        self.judge.service_changed(scene!(self), mark, motives)?;
        if caller.is_none() {
            self.judge.reached.extend((self.service.mark() > mark).then_some(Branch::LateLanding));
            return Ok(());
        }
        message.is_stalled = matches!(message.fate, Some(Fate::StallReply | Fate::Hang));
        message.fate =
            message.fate.filter(|fate| *fate != Fate::StallReply).and(Some(Fate::LoseReply));
        if message.fate.is_none() {
            self.judge.answered(&self.service, message.mount, mark);
        }
        message.leg = Leg::Reply(reply, files, self.service.resets);
        self.wire.messages.push(message);
        Ok(())
    }

    fn note_refusals(&mut self, at: usize, call: &Call, reply: &Result<Reply, Failure>) {
        let (paths, files) = match (call, reply) {
            (Call::Read { path }, Ok(Reply::Files(files))) => (std::slice::from_ref(path), files),
            (Call::BulkRead { paths }, Ok(Reply::Files(files))) => (&paths[..], files),
            _ => return,
        };
        for (path, file) in paths.iter().zip(files) {
            let (path, refused) = (self.setup.local(path), &mut self.mounts[at].refused);
            match file {
                Err(Failure { kind: FailureKind::Forbidden, .. }) => refused.insert(path.into()),
                _ => refused.remove(path),
            };
        }
    }

    fn pass_reply(&mut self, message: Message) -> Verdict {
        let Message {
            mount: at, caller: Some(id), leg: Leg::Reply(reply, mut part, resets), ..
        } = message
        else {
            unreachable!("a reply travels only to a caller");
        };
        if resets < self.service.resets {
            self.wire.down_until[at] = self.elapsed + DOWNTIME;
            self.judge.reached.insert(Branch::ReplyOutlivedReset);
        }
        let is_lost = message.fate == Some(Fate::LoseReply);
        if part.is_empty() {
            return self.reply(at, Some(id), if is_lost { Err(lost()) } else { reply });
        }
        let mut rest = part.split_off(PART.min(part.len()));
        rest.retain(|_| !is_lost);
        self.wire.messages.push(Message { leg: Leg::Reply(reply, rest, resets), ..message });
        self.log(format_args!("mount {at} gets part of {id}: {part:?}"));
        self.tell(at, |engine| engine.on_files(id, part))
    }

    pub(super) fn reply(
        &mut self,
        at: usize,
        caller: Option<CallId>,
        reply: Result<Reply, Failure>,
    ) -> Verdict {
        let Some(id) = caller else { return Ok(()) };
        let summary = reply.as_ref().map(drop).map_err(|failure| failure.kind);
        self.log(format_args!("mount {at} gets {id}: {summary:?}"));
        match &reply {
            Ok(Reply::Events { events, .. }) => {
                events.iter().for_each(|event| self.judge.heard(at, &event.id))
            }
            Err(Failure { kind: FailureKind::CursorExpired, .. }) => {
                self.judge.will_not_hear(at, |_| true)
            }
            _ => {}
        }
        let Some(reply) = self.publications.intercept(id, reply) else { return Ok(()) };
        self.tell(at, |engine| engine.on_reply(id, reply))
    }

    /// Returns whether the socket had anything to tell.
    pub(super) fn serve_socket(&mut self, at: usize) -> Result<bool, Fault> {
        let Some(process) = &mut self.mounts[at].process else { return Ok(false) };
        let (sent, news) = match &process.socket {
            Socket::Open(_) if process.is_socket_stalled => return Ok(false),
            Socket::Connecting(cursor) => {
                (self.service.socket_start(cursor.as_deref()), SocketNews::Opened)
            }
            Socket::Open(sent) if let Some(event) = self.service.socket_event(*sent) => {
                self.judge.heard(at, &event.id);
                (sent + 1, SocketNews::Event(event))
            }
            Socket::Open(_) | Socket::Closed => return Ok(false),
        };
        process.socket = Socket::Open(sent);
        self.log(format_args!("mount {at} hears {news:?}"));
        self.tell(at, |engine| engine.on_socket(news)).map(|()| true)
    }

    pub(super) fn drop_socket(&mut self, at: usize) -> Verdict {
        let Some(process) = &mut self.mounts[at].process else { return Ok(()) };
        process.is_socket_stalled = false;
        if std::mem::replace(&mut process.socket, Socket::Closed) == Socket::Closed {
            return Ok(());
        }
        self.tell(at, |engine| engine.on_socket(SocketNews::Closed(lost())))
    }

    /// A process has resumed from a snapshot, and finds its connections dead.
    pub(super) fn drop_connections(&mut self, at: usize, calls: Vec<CallId>) -> Verdict {
        self.drop_socket(at)?;
        calls.into_iter().try_for_each(|id| self.reply(at, Some(id), Err(lost())))
    }
}
