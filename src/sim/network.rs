//! TCP, as far as a node can tell: ordered bytes that come late and in pieces, a window, resets, and silence.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::task::Waker;
use std::time::{Duration, Instant};
use std::{io, mem};

use super::agenda::{Agenda, Event, MICROSECOND};
use super::scenario::Host;
use crate::machine::{Slot, Wire, WireState};

/// The two ends of a connection have the numbers `2n` and `2n + 1`. The even one has dialled.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SocketId(usize);

impl SocketId {
    fn peer(self) -> Self {
        Self(self.0 ^ 1)
    }
}

/// A wire holds this. Dropping it closes the socket.
struct Descriptor(SocketId, Slot<Vec<SocketId>>);

impl Drop for Descriptor {
    fn drop(&mut self) {
        self.1.update(|closed| closed.push(self.0));
    }
}

enum Segment {
    Syn,
    SynAck,
    Data(Vec<u8>),
    Fin,
    Reset,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum State {
    Connecting,
    Open,
    /// The peer has sent its FIN.
    Ended,
    Reset,
    Closed,
    /// Its machine has lost power, so nothing answers for it.
    Vanished,
}

struct Socket {
    host: Host,
    state: State,
    /// These are on their way to this socket, each with the time of its arrival.
    incoming: VecDeque<(Instant, Segment)>,
    received: Vec<u8>,
    /// The peer has sent this many bytes that have not been read here.
    unread: usize,
    has_sent_fin: bool,
    waker: Option<Waker>,
}

impl Socket {
    fn wake(&self) {
        if let Some(waker) = &self.waker {
            waker.wake_by_ref();
        }
    }
}

pub struct Network {
    latency: Range<Duration>,
    /// A writer waits while this many of its bytes are unread.
    window: usize,
    sockets: Vec<Socket>,
    closed: Slot<Vec<SocketId>>,
    /// Nothing passes from the first host of such a pair to the second. It is held, as if sent again later.
    cuts: BTreeSet<(Host, Host)>,
    /// This checksum covers every byte that has arrived, and its time.
    pub digest: u32,
}

impl Network {
    pub fn new(max_latency: Duration, window: usize) -> Self {
        let (sockets, closed, cuts) = Default::default();
        Self { latency: 30 * MICROSECOND..max_latency, window, sockets, closed, cuts, digest: 0 }
    }

    pub fn host_of(&self, socket: SocketId) -> Host {
        self.sockets[socket.0].host
    }

    pub fn peer_of(&self, socket: SocketId) -> Host {
        self.host_of(socket.peer())
    }

    fn send(&mut self, from: SocketId, segment: Segment, agenda: &mut Agenda) {
        let incoming = &mut self.sockets[from.peer().0].incoming;
        let time = agenda.time_within(self.latency.clone());
        let time = incoming.back().map_or(time, |(last, _)| time.max(*last));
        incoming.push_back((time, segment));
        agenda.at(time, Event::Arrive(from.peer()));
    }

    /// Does for a simulated socket what `actors::sockets::exchange` does for a real one.
    pub fn exchange(
        &mut self,
        wire: &mut Wire,
        (host, waker): (Host, &Waker),
        agenda: &mut Agenda,
    ) -> bool {
        let descriptor = wire.socket.as_ref().and_then(|it| it.downcast_ref::<Descriptor>());
        let id = match (&wire.state, descriptor) {
            (WireState::Broken(_), _) => return false,
            (_, Some(descriptor)) => descriptor.0,
            (WireState::Connecting(address), None) => {
                let id = self.dial(host, Host::at(address), agenda);
                wire.socket = Some(Box::new(Descriptor(id, self.closed.clone())));
                id
            }
            (_, None) => panic!("a core has shown a wire that has no socket"),
        };
        let socket = &mut self.sockets[id.0];
        if !socket.waker.as_ref().is_some_and(|known| known.will_wake(waker)) {
            socket.waker = Some(waker.clone());
        }
        match (socket.state, &wire.state) {
            (State::Connecting, _) => false,
            // Bytes that came before the reset may still be read.
            (State::Reset, _) if wire.read_size > 0 && !socket.received.is_empty() => {
                self.read(id, wire)
            }
            (State::Reset, _) => {
                wire.state =
                    WireState::Broken(io::Error::from(io::ErrorKind::ConnectionReset).into());
                true
            }
            (_, WireState::Connecting(_)) => {
                let socket = wire.socket.take();
                *wire = Wire::default();
                wire.socket = socket;
                true
            }
            _ => self.write(id, wire, agenda) | self.read(id, wire),
        }
    }

    fn dial(&mut self, from: Host, to: Host, agenda: &mut Agenda) -> SocketId {
        let id = SocketId(self.sockets.len());
        self.sockets.extend([from, to].map(|host| Socket {
            host,
            state: State::Connecting,
            incoming: VecDeque::new(),
            received: Vec::new(),
            unread: 0,
            has_sent_fin: false,
            waker: None,
        }));
        self.send(id, Segment::Syn, agenda);
        id
    }

    fn write(&mut self, id: SocketId, wire: &mut Wire, agenda: &mut Agenda) -> bool {
        let unread = &mut self.sockets[id.peer().0].unread;
        let len = wire.unsent().len().min(self.window - *unread);
        if len > 0 {
            *unread += len;
            let mut bytes = wire.unsent()[..len].to_vec();
            let rest = agenda.one_in(8).then(|| bytes.split_off(agenda.random.usize(..len)));
            for piece in [bytes].into_iter().chain(rest) {
                self.send(id, Segment::Data(piece), agenda);
            }
            wire.note_sent(len);
            if wire.unsent().is_empty() {
                wire.note_flushed();
            }
        }
        if wire.is_closing && wire.output.is_empty() {
            self.send_fin(id, agenda);
        }
        len > 0
    }

    fn send_fin(&mut self, id: SocketId, agenda: &mut Agenda) {
        if !mem::replace(&mut self.sockets[id.0].has_sent_fin, true) {
            self.send(id, Segment::Fin, agenda);
        }
    }

    fn read(&mut self, id: SocketId, wire: &mut Wire) -> bool {
        let socket = &mut self.sockets[id.0];
        if wire.read_size == 0 || wire.state != WireState::Open {
            return false;
        }
        if socket.received.is_empty() {
            if socket.state == State::Ended {
                wire.state = WireState::Ended;
            }
            return socket.state == State::Ended;
        }
        let was_full = socket.unread == self.window;
        socket.unread -= socket.received.len();
        wire.input.extend_from_slice(&mem::take(&mut socket.received));
        wire.note_received();
        if was_full {
            self.sockets[id.peer().0].wake();
        }
        true
    }

    /// Takes the segments that are due. Returns whether one asks for a connection, which must then be
    /// accepted or refused.
    pub fn arrive(&mut self, id: SocketId, agenda: &mut Agenda) -> bool {
        if self.cuts.contains(&(self.peer_of(id), self.host_of(id))) {
            return false;
        }
        let now = agenda.now();
        while let Some((_, segment)) = self.sockets[id.0].incoming.pop_front_if(|it| it.0 <= now) {
            let socket = &mut self.sockets[id.0];
            match (segment, socket.state) {
                (_, State::Vanished | State::Reset) => continue,
                (Segment::Syn, _) => {
                    if !socket.incoming.is_empty() {
                        agenda.at(now, Event::Arrive(id));
                    }
                    return true;
                }
                (Segment::Data(_) | Segment::SynAck, State::Closed) => {
                    self.send(id, Segment::Reset, agenda)
                }
                (_, State::Closed) => continue,
                (Segment::SynAck, _) => socket.state = State::Open,
                (Segment::Fin, _) => socket.state = State::Ended,
                (Segment::Reset, _) => {
                    socket.state = State::Reset;
                    if agenda.one_in(2) {
                        socket.received.clear();
                    }
                }
                (Segment::Data(bytes), _) => {
                    let time = agenda.clock.elapsed().as_nanos().to_le_bytes();
                    self.digest =
                        [&time[..], &bytes].into_iter().fold(self.digest, crc32c::crc32c_append);
                    socket.received.extend(bytes);
                }
            }
            self.sockets[id.0].wake();
        }
        false
    }

    pub fn accept(&mut self, id: SocketId, agenda: &mut Agenda) -> Wire {
        self.sockets[id.0].state = State::Open;
        self.send(id, Segment::SynAck, agenda);
        Wire::accepted(Descriptor(id, self.closed.clone()))
    }

    /// A machine without power does not even refuse.
    pub fn refuse(&mut self, id: SocketId, has_power: bool, agenda: &mut Agenda) {
        self.sockets[id.0].state = if has_power { State::Closed } else { State::Vanished };
        if has_power {
            self.send(id, Segment::Reset, agenda);
        }
    }

    /// Closes the sockets whose wires have been dropped. One that has unread bytes resets its connection.
    pub fn close_dropped(&mut self, agenda: &mut Agenda) {
        for id in self.closed.update(mem::take) {
            let socket = &mut self.sockets[id.0];
            socket.waker = None;
            match mem::replace(&mut socket.state, State::Closed) {
                State::Vanished => socket.state = State::Vanished,
                State::Reset => {}
                _ if socket.received.is_empty() => self.send_fin(id, agenda),
                _ => self.send(id, Segment::Reset, agenda),
            }
        }
    }

    pub fn cut_power(&mut self, host: Host) {
        for socket in &mut self.sockets {
            if socket.host == host {
                socket.state = State::Vanished;
            }
        }
    }

    /// Resets each connection between the two, as a firewall that has lost its table does.
    pub fn reset(&mut self, hosts: (Host, Host), agenda: &mut Agenda) {
        for id in self.sockets_between(hosts) {
            if self.sockets[id.0].state == State::Open {
                self.send(id, Segment::Reset, agenda);
                self.send(id.peer(), Segment::Reset, agenda);
            }
        }
    }

    pub fn cut(&mut self, from: Host, to: Host) {
        self.cuts.insert((from, to));
    }

    pub fn mend(&mut self, from: Host, to: Host, agenda: &mut Agenda) {
        self.cuts.remove(&(from, to));
        for id in self.sockets_between((to, from)) {
            if !self.sockets[id.0].incoming.is_empty() {
                agenda.after(self.latency.clone(), Event::Arrive(id));
            }
        }
    }

    /// Gives the sockets of the first host that lead to the second.
    fn sockets_between(&self, hosts: (Host, Host)) -> Vec<SocketId> {
        let all = (0..self.sockets.len()).map(SocketId);
        all.filter(|id| (self.host_of(*id), self.peer_of(*id)) == hosts).collect()
    }
}
