//! Serving JOIN: every tuple of a read view, and then the rows from that view up to the registration.
//! FETCH_SNAPSHOT and REGISTER are its two halves.

use std::task::{Poll, ready};
use std::time::{Duration, Instant};
use std::vec;

use bytes::Bytes;
use tracing::info;

use super::outflow::Outflow;
use super::stream::{Reading, Stream};
use super::{CHUNK_SIZE, Context, Event, ServedRequest, Stop};
use crate::machine::{Pending, Wire};
use crate::proto::replication::{Attach, Join, Lineage, Position};
use crate::proto::{Code, Dml, Header, Kind, Result, Vclock, attach_versions, frame};
use crate::storage::files::{Cursor, Transfer, WalPosition};
use crate::storage::{ReadView, ViewCursor};
use crate::txn::{Answer, Purpose, Question};

/// A join has no heartbeats, and the replica stops reading while it builds indexes or writes its snapshot.
pub const TIMEOUT: Duration = Duration::from_secs(600);

/// A replica that reads a chunk within this time may finish its join, even if writes wait for that.
const STALL: Duration = Duration::from_secs(1);

pub struct Joining {
    join: Join,
    /// The log was here when the files were held.
    held: WalPosition,
    /// The replica has, or is being sent, all rows up to here.
    start: Vclock,
    /// The replica is a member at this position.
    end: WalPosition,
    /// A fetched copy has these transactions as confirmed.
    confirmed: Option<Box<Vclock>>,
    stream: Option<Box<Stream>>,
    stage: Stage,
}

/// It has no frame after the last.
type FileTurn = (Box<Transfer>, Option<Vec<u8>>);

enum Stage {
    /// The files are held before the view is taken, so that no checkpoint can remove the rows that follow it.
    Holding(Pending<()>),
    AwaitingView(Pending<Result<Answer>>),
    /// These parts of the versions are yet to go with the tuples. The last chunk was queued at this time.
    Tuples(Box<ViewCursor>, vec::IntoIter<Bytes>, Instant),
    /// A replica that has gone must not be registered, so the last tuples are sent first.
    TuplesSent,
    Registering(Pending<Result<Answer>>),
    Opening(Pending<Result<Box<Stream>>>),
    Rows,
    Reading(Reading),
    /// A backup's next frame is being read.
    Files(Pending<Result<FileTurn>>),
    Done,
}

impl Joining {
    pub fn begin(join: &Join, request: &ServedRequest, cx: &mut Context) -> Self {
        let held = cx.env.position();
        let start = match &*request.attachment.request {
            Attach::Register(_, from) => from.clone(),
            _ if join.wants_files => Vclock::default(),
            _ => held.vclock.clone(),
        };
        let stage = Stage::Holding(request.await_hold(&start, cx));
        let (end, confirmed, stream) = Default::default();
        Self { join: join.clone(), held, start, end, confirmed, stream, stage }
    }

    /// It is ready when all has been sent. For a fetched copy, it then gives what that has as confirmed.
    pub fn poll(
        &mut self,
        request: &ServedRequest,
        wire: &mut Wire,
        cx: &mut Context,
    ) -> Poll<Result<Option<Box<Vclock>>, Stop>> {
        let (attach, sync) = (&*request.attachment.request, request.attachment.sync);
        loop {
            if wire.poll_flush(TIMEOUT, &mut cx.timer).map_err(Stop::Broken)?.is_pending() {
                self.check_stall(cx)?;
                return Poll::Pending;
            }
            self.stage = match &mut self.stage {
                Stage::Holding(held) => {
                    ready!(held.poll());
                    match attach {
                        Attach::Register(..) => self.register(request, cx)?,
                        _ if self.join.wants_files => Self::read_files(None, request, cx)?,
                        _ => Stage::AwaitingView(cx.ask_store(Question::TakeView(Purpose::Join))),
                    }
                }
                Stage::AwaitingView(answer) => {
                    let view = ready!(answer.poll())?.into_view();
                    request.attachment.authorization.check()?;
                    self.send_start(&view, request, wire, cx);
                    let versions =
                        self.join.is_lycosa.then(|| view.versions.encode(view.replicated_len()));
                    Stage::Tuples(
                        ViewCursor::new(*view).into(),
                        versions.unwrap_or_default(),
                        cx.now(),
                    )
                }
                Stage::Tuples(cursor, versions, queued_at) => {
                    request.attachment.authorization.check()?;
                    *queued_at = cx.now();
                    let (header, out) =
                        (Header { sync, ..Header::of(Kind::INSERT) }, &mut wire.output);
                    out.reserve(CHUNK_SIZE + CHUNK_SIZE / 8);
                    let is_done = cursor.advance(|space, tuple| {
                        frame::put(out, &header, |out| {
                            let body = out.len();
                            Dml::encode_tuple_body(space, tuple, out);
                            if let Some(part) = versions.next() {
                                attach_versions(&part, body, out);
                            }
                        });
                        out.len() < CHUNK_SIZE
                    });
                    if !is_done {
                        continue;
                    }
                    Stage::TuplesSent
                }
                Stage::TuplesSent if attach.is_anonymous() => {
                    // Tarantool 2.6 subscribes from this position, and Tarantool 3 from the first.
                    Position::at(self.start.clone()).encode(sync, &mut wire.output);
                    Stage::Done
                }
                Stage::TuplesSent => self.register(request, cx)?,
                Stage::Registering(answer) => {
                    self.end = ready!(answer.poll())?.into_position();
                    self.open_log(request, wire, cx)
                }
                Stage::Opening(opened) => {
                    self.stream = Some(ready!(opened.poll())?);
                    Stage::Rows
                }
                Stage::Rows => match self.stream.take() {
                    Some(stream) => Stage::Reading(stream.read(self.end.clone(), cx)),
                    None => {
                        Position::at(self.end.vclock.clone()).encode(sync, &mut wire.output);
                        Stage::Done
                    }
                },
                Stage::Reading(reading) => {
                    let (stream, turn) = ready!(reading.poll(wire))?;
                    self.stream = (!turn.is_at_end).then_some(stream);
                    Stage::Rows
                }
                Stage::Files(read) => match ready!(read.poll())? {
                    (transfer, Some(frame)) => {
                        wire.send(frame);
                        Self::read_files(Some(transfer), request, cx)?
                    }
                    (_, None) => {
                        Position::at(self.held.vclock.clone()).encode(sync, &mut wire.output);
                        Stage::Done
                    }
                },
                Stage::Done => return Poll::Ready(Ok(self.finish(request, cx))),
            }
        }
    }

    fn read_files(
        transfer: Option<Box<Transfer>>,
        request: &ServedRequest,
        cx: &mut Context,
    ) -> Result<Stage> {
        request.attachment.authorization.check()?;
        let sync = request.attachment.sync;
        Ok(Stage::Files(cx.work(move |env| {
            let directory = env.directory()?;
            let open = || Transfer::open(directory, || env.position()).map(Box::new);
            let mut transfer = transfer.map_or_else(open, Ok)?;
            let frame = transfer.next(directory, sync)?;
            Ok((transfer, frame))
        })))
    }

    fn check_stall(&self, cx: &mut Context) -> Result<(), Stop> {
        if let Stage::Tuples(cursor, _, queued_at) = &self.stage
            && cx.timer.has_passed(*queued_at, STALL)
        {
            if cursor.view.is_revoked() {
                let text =
                    "the join held too much old data while writes waited; raise memtx_memory";
                return Err(Stop::Broken(Code::MEMORY_ISSUE.error(text)));
            }
            cx.timer.wake_at(cx.now() + STALL / 10);
        }
        Ok(())
    }

    fn send_start(
        &mut self,
        view: &ReadView,
        request: &ServedRequest,
        wire: &mut Wire,
        cx: &Context,
    ) {
        let (sync, &Join { is_lycosa, version, .. }) = (request.attachment.sync, &self.join);
        cx.env.resources().shipped.raise(view.vclock.replicated().get(request.own));
        self.start = view.vclock.clone();
        if request.attachment.request.is_anonymous() {
            let confirmed =
                view.consensus_meta.summary.clone().and_then(|summary| summary.confirmed);
            self.confirmed = Some(confirmed.unwrap_or_default());
        }
        let lineage =
            Lineage { stamps: view.stamps.clone(), holes: request.admission.holes.clone() };
        let (lineage, tuple_count) =
            is_lycosa.then(|| (lineage, view.replicated_len() as u64)).unzip();
        Position { lineage, tuple_count, ..Position::at(view.vclock.clone()) }
            .encode(sync, &mut wire.output);
        let consensus_meta = view.consensus_meta.rows();
        if !consensus_meta.is_empty() && version.has_elections() {
            let marker = |kind| [(Header::of(kind), Vec::new())];
            let rows = marker(Kind::JOIN_META).into_iter().chain(consensus_meta);
            for (header, body) in rows.chain(marker(Kind::JOIN_SNAPSHOT)) {
                frame::put(&mut wire.output, &Header { sync, ..header }, |out| out.extend(body));
            }
        }
    }

    fn register(&self, request: &ServedRequest, cx: &mut Context) -> Result<Stage> {
        request.attachment.authorization.check()?;
        Ok(Stage::Registering(cx.ask_store(Question::Register(self.join.clone().into()))))
    }

    fn open_log(&self, request: &ServedRequest, wire: &mut Wire, cx: &mut Context) -> Stage {
        let (sync, end) = (request.attachment.sync, self.end.clone());
        if let Attach::Join(_) = *request.attachment.request {
            Position::at(end.vclock.clone()).encode(sync, &mut wire.output);
        }
        let (outflow, held) =
            (Outflow::after(&self.start, self.join.is_lycosa, sync), self.held.clone());
        let open = move |directory, from: &Vclock| match from.covers(&held.vclock) {
            true => Cursor::at(directory, &held),
            false => Cursor::open(directory, from, &end),
        };
        Stage::Opening(Stream::open(request.own, outflow, open, cx))
    }

    fn finish(&mut self, request: &ServedRequest, cx: &mut Context) -> Option<Box<Vclock>> {
        match *request.attachment.request {
            Attach::Join(_) => {
                info!(peer = %request.peer, vclock = %self.end.vclock.replicated(), "a replica has joined");
                request.report(Event::Joined, cx);
            }
            Attach::Register(..) => info!(peer = %request.peer, "a replica has registered"),
            _ => {}
        }
        self.confirmed.take()
    }
}
