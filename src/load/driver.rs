//! One thread's connections: sending requests when they are due, and timing the replies.
//!
//! It waits in `ppoll` rather than on tokio, whose timers tick in milliseconds: at a fixed rate that
//! lateness would be most of the latency that is reported.

use std::io;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use rustix::event::{PollFlags, Timespec, poll};
use rustix::io::Errno;

use super::report::Tally;
use super::wire::Wire;
use super::workload::{Length, LoadRequest, Requests, Share, Workload};
use super::{Progress, Result, Server};
use crate::proto::{Code, Header, SyncId, frame, reply};

/// No more requests are encoded for a connection that has this many bytes unsent.
const MAX_UNSENT: usize = 4 << 20;
/// How soon a waiting driver notices that it has been stopped.
const MAX_WAIT: Duration = Duration::from_millis(100);

/// At a fixed rate, requests that were due before the end are still sent after it, or a stall would go
/// uncounted for having come last. That may take this long, from when the server answers again.
const MAX_OVERTIME: Duration = Duration::from_secs(2);

pub struct Driver {
    server: Server,
    requests: Requests,
    connections: Vec<Connection>,
    share: Share,
    rate: Option<f64>,
    /// How long after the start the load ends, as far as is known.
    end: Duration,
    overtime_since: Option<Instant>,
    sent: u64,
    tally: Tally,
}

struct Connection {
    wire: Wire,
    /// A request's sync names its slot, since replies may come in any order.
    slots: Vec<Option<InFlight>>,
    free_slots: Vec<usize>,
    /// When it last got bytes, or had nothing to wait for.
    heard: Instant,
}

struct InFlight {
    sync: SyncId,
    request: LoadRequest,
    /// At a fixed rate, when it should have been sent: a stall then counts for all that it delays.
    since: Instant,
}

impl Connection {
    fn is_idle(&self) -> bool {
        self.free_slots.len() == self.slots.len()
    }

    fn has_room(&self) -> bool {
        !self.free_slots.is_empty() && self.wire.output.len() < MAX_UNSENT
    }
}

impl Driver {
    pub async fn connect(
        server: &Server,
        workload: &Workload,
        share: Share,
        requests: Requests,
    ) -> Result<Self> {
        let mut connections = Vec::new();
        for _ in 0..share.of(workload.connections as u64) {
            let socket =
                server.connect().await?.connection.detach().map_err(server.cannot("connect"))?;
            connections.push(Connection {
                wire: socket.into(),
                slots: (0..workload.depth).map(|_| None).collect(),
                free_slots: (0..workload.depth).collect(),
                heard: Instant::now(),
            });
        }
        Ok(Self {
            server: server.clone(),
            requests,
            connections,
            share,
            rate: workload.rate,
            end: if let Length::Time(time) = workload.length { time } else { Duration::MAX },
            overtime_since: None,
            sent: 0,
            tally: Tally::default(),
        })
    }

    /// Blocks until the load has ended and every request is answered.
    pub fn run(mut self, started: Instant, progress: &Progress) -> Result<Tally> {
        loop {
            let elapsed = started.elapsed();
            if progress.is_stopped() {
                self.end = self.end.min(elapsed);
            }
            let is_over = self.is_over(elapsed);
            if is_over && self.connections.iter().all(Connection::is_idle) {
                return Ok(self.tally);
            }
            if !is_over {
                self.issue(started, elapsed);
            }
            let flushed =
                self.connections.iter_mut().try_for_each(|connection| connection.wire.flush());
            flushed.map_err(self.server.cannot("send"))?;

            let may_issue = !is_over
                && self.requests.quota() != Some(self.sent)
                && self.connections.iter().any(Connection::has_room);
            let next = self.due().unwrap_or_default().min(self.end);
            let wait = if may_issue { next.saturating_sub(started.elapsed()) } else { MAX_WAIT };
            for position in self.readable(wait.min(MAX_WAIT))? {
                progress.answered.fetch_add(self.receive(position)?, Ordering::Relaxed);
            }
            self.check_time_limit()?;
        }
    }

    fn is_over(&mut self, elapsed: Duration) -> bool {
        if elapsed >= self.end && self.connections.iter().any(Connection::has_room) {
            self.overtime_since.get_or_insert_with(Instant::now);
        }
        let owes = self.due().is_some_and(|due| due < self.end)
            && self.overtime_since.is_none_or(|since| since.elapsed() < MAX_OVERTIME);
        elapsed >= self.end && !owes || self.requests.quota() == Some(self.sent)
    }

    /// At a fixed rate, this tells how long after the start the next request is to go.
    fn due(&self) -> Option<Duration> {
        let seconds = self.share.number(self.sent) as f64 / self.rate?;
        Some(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
    }

    /// Deals out the requests that are due among the connections that have room.
    fn issue(&mut self, started: Instant, elapsed: Duration) {
        let (count, now) = (self.connections.len(), started + elapsed);
        let mut open: Vec<_> = (0..count)
            .map(|offset| (self.sent as usize + offset) % count)
            .filter(|position| self.connections[*position].has_room())
            .collect();
        while !open.is_empty() {
            open.retain(|position| {
                let due = self.due().unwrap_or(elapsed);
                let connection = &mut self.connections[*position];
                if due > elapsed.min(self.end) || self.requests.quota() == Some(self.sent) {
                    return false;
                }
                if connection.is_idle() {
                    connection.heard = now;
                }
                let slot = connection.free_slots.pop().expect("it has room");
                let sync = SyncId(self.sent * Workload::MAX_DEPTH as u64 + slot as u64);
                let request = self.requests.draw();
                self.requests.encode(request, sync, &mut connection.wire.output);
                connection.slots[slot] = Some(InFlight { sync, request, since: started + due });
                self.sent += 1;
                connection.has_room()
            });
        }
    }

    /// Waits until a connection can go on, and returns the positions of those with something to read.
    fn readable(&self, wait: Duration) -> Result<Vec<usize>> {
        let mut sockets =
            Vec::from_iter(self.connections.iter().map(|connection| connection.wire.interest()));
        match poll(&mut sockets, Timespec::try_from(wait).ok().as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => return Err(self.server.cannot("wait")(io::Error::from(errno))),
        }
        let is_readable = |at: &usize| !(sockets[*at].revents() - PollFlags::OUT).is_empty();
        Ok((0..sockets.len()).filter(is_readable).collect())
    }

    /// Reads, checks and times what has come on one connection. Returns how many replies that was.
    fn receive(&mut self, position: usize) -> Result<u64> {
        let (server, connection) = (&self.server, &mut self.connections[position]);
        connection.wire.fill().map_err(server.cannot("read a reply"))?;
        connection.heard = Instant::now();
        let (mut input, mut count) = (&connection.wire.input[..], 0);
        let unreadable = server.cannot("read a reply");
        while let Some(frame) = frame::next(&mut input, frame::MAX_LEN).map_err(&unreadable)? {
            let (header, body) = Header::of_frame(frame).map_err(&unreadable)?;
            header.check(body).map_err(server.cannot("have a request carried out"))?;
            let slot = header.sync.0 as usize % Workload::MAX_DEPTH;
            let InFlight { request, since, .. } = (connection.slots.get_mut(slot))
                .and_then(|slot| slot.take_if(|sent| sent.sync == header.sync))
                .ok_or_else(|| {
                    server.wrong(format!("no request has the sync {}", header.sync.0))
                })?;
            let tuples = reply::data_of(body).map_err(&unreadable)?;
            self.requests.check(request, tuples).map_err(|problem| server.wrong(problem))?;
            self.tally.record(request.operation, connection.heard - since);
            connection.free_slots.push(slot);
            count += 1;
        }
        connection.wire.input.drain(..connection.wire.input.len() - input.len());
        Ok(count)
    }

    fn check_time_limit(&self) -> Result<()> {
        let (time_limit, waiting) = (
            self.server.time_limit,
            self.connections.iter().filter(|connection| !connection.is_idle()),
        );
        match waiting.map(|connection| connection.heard).min() {
            Some(heard) if heard.elapsed() > time_limit => Err(self.server.cannot("read a reply")(
                Code::TIMEOUT.error(format!("none has come for {time_limit:?}")),
            )),
            _ => Ok(()),
        }
    }
}
