//! One connection, as a core sees it: two buffers and a state.

use std::any::Any;
use std::task::Poll;
use std::time::{Duration, Instant};

use bytes::BytesMut;

use super::Timer;
use crate::config::Address;
use crate::proto::{Code, Error, Result, Row, frame};

/// Replies and acknowledgements are short.
const SHORT_READ: usize = 8 << 10;

#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub enum WireState {
    Connecting(Box<Address>),
    #[default]
    Open,
    /// The peer will send nothing more, but it may still read.
    Ended,
    Broken(Error),
}

#[derive(Default)]
pub struct Wire {
    pub state: WireState,
    pub input: BytesMut,
    /// About this many bytes are to be read at a time. With 0, nothing is read.
    pub read_size: usize,
    /// The core appends to this. It is empty once the socket has taken everything.
    pub output: Vec<u8>,
    /// The sending half is to be shut down after the last of `output`.
    pub is_closing: bool,
    /// The shell keeps its socket here, so that the socket moves with the wire and closes with it.
    pub socket: Option<Box<dyn Any + Send>>,
    /// The socket has taken this much of `output`.
    sent: usize,
    has_received: bool,
    /// The core has waited in vain since these times, for bytes and for room in the socket.
    silent_since: Option<Instant>,
    blocked_since: Option<Instant>,
}

/// The shell calls these.
impl Wire {
    pub fn accepted(socket: impl Any + Send) -> Self {
        Self { socket: Some(Box::new(socket)), ..Self::default() }
    }

    pub fn unsent(&self) -> &[u8] {
        &self.output[self.sent..]
    }

    pub fn note_sent(&mut self, len: usize) {
        (self.sent, self.blocked_since) = (self.sent + len, None);
    }

    pub fn note_flushed(&mut self) {
        (self.output, self.sent, self.blocked_since) = (Vec::new(), 0, None);
    }

    pub fn note_received(&mut self) {
        (self.has_received, self.silent_since) = (true, None);
    }
}

/// The core calls these.
impl Wire {
    pub fn dial(address: &Address) -> Self {
        Self { state: WireState::Connecting(address.clone().into()), ..Self::default() }
    }

    /// Appends to the output, without a copy where that is empty.
    pub fn send(&mut self, bytes: Vec<u8>) {
        if self.output.is_empty() {
            self.output = bytes;
            return;
        }
        // Some bytes must stay, since an empty buffer means that the socket has been flushed.
        if self.sent > self.output.len() / 2 && !bytes.is_empty() {
            self.output.drain(..std::mem::take(&mut self.sent));
        }
        self.output.extend_from_slice(&bytes);
    }

    /// Whether bytes have come since the last call.
    pub fn take_has_received(&mut self) -> bool {
        std::mem::take(&mut self.has_received)
    }

    /// Stops reading. The time until the next [`wait`](Self::wait) does not count as the peer's silence.
    pub fn pause(&mut self) {
        (self.read_size, self.silent_since) = (0, None);
    }

    /// Asks for more bytes. It fails if none can come, or if none has come for `time_limit`.
    pub fn wait(
        &mut self,
        read_size: usize,
        time_limit: Duration,
        timer: &mut Timer,
    ) -> Result<()> {
        self.read_size = read_size;
        let what = match &self.state {
            WireState::Connecting(_) => "connecting",
            WireState::Open => "waiting for the peer",
            WireState::Ended => {
                return Err(Code::NO_CONNECTION.error("the peer closed the connection"));
            }
            WireState::Broken(error) => return Err(error.clone()),
        };
        match timer.has_passed(*self.silent_since.get_or_insert(timer.now), time_limit) {
            true => Err(Error::timed_out(what, time_limit)),
            false => Ok(()),
        }
    }

    /// Gives the next row, or the error that the peer has sent in its place.
    pub fn poll_row(&mut self, time_limit: Duration, timer: &mut Timer) -> Poll<Result<Row>> {
        match frame::take(&mut self.input, frame::MAX_LEN)? {
            Some(frame) => Poll::Ready(Row::from_frame(frame)?.into_result()),
            None => {
                self.wait(SHORT_READ, time_limit, timer)?;
                Poll::Pending
            }
        }
    }

    /// `time_limit` bounds each wait for room in the socket, not the whole flush.
    pub fn poll_flush(&mut self, time_limit: Duration, timer: &mut Timer) -> Poll<Result<()>> {
        if self.output.is_empty() {
            return Poll::Ready(Ok(()));
        }
        if let WireState::Broken(error) = &self.state {
            return Poll::Ready(Err(error.clone()));
        }
        match timer.has_passed(*self.blocked_since.get_or_insert(timer.now), time_limit) {
            true => Poll::Ready(Err(Error::timed_out("waiting for the peer to read", time_limit))),
            false => Poll::Pending,
        }
    }

    /// Sends the output, and then waits until `deadline` for the peer to close. Closing first, with the
    /// peer's bytes unread, would reset the connection and could take our last frames with it.
    pub fn poll_close(&mut self, deadline: Instant, timer: &mut Timer) -> Poll<()> {
        (self.is_closing, self.read_size) = (true, SHORT_READ);
        self.input.clear();
        let is_over = match self.state {
            WireState::Broken(_) => true,
            WireState::Ended => self.output.is_empty(),
            _ => false,
        };
        if is_over || timer.has_come(deadline) { Poll::Ready(()) } else { Poll::Pending }
    }
}
