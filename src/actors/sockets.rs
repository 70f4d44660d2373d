//! Moving bytes between a core's [`Wire`] and a real socket.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::io::AsyncWrite;
use tokio_util::io::poll_read_buf;

use crate::client::socket::{self, Detached, Socket};
use crate::machine::{Wire, WireState};

/// A wire's socket is one that is connecting, an [`Attached`] one, or a [`Detached`] one.
type Connecting = BoxFuture<'static, io::Result<Socket>>;

struct Attached {
    socket: Socket,
    is_shut_down: bool,
}

pub fn accepted(socket: Socket) -> Wire {
    Wire::accepted(Attached { socket, is_shut_down: false })
}

fn take<T: 'static>(wire: &mut Wire) -> Option<T> {
    wire.socket.take_if(|socket| socket.is::<T>())?.downcast().ok().map(|socket| *socket)
}

/// Takes the socket out of this thread's event loop. The next [`exchange`] puts it into that of its own thread.
pub fn detach(wire: &mut Wire) -> io::Result<&Detached> {
    let Attached { socket, .. } = take(wire).ok_or(io::ErrorKind::NotConnected)?;
    let socket = wire.socket.insert(Box::new(Detached::new(socket)?));
    Ok(socket.downcast_ref().expect("it has just been put there"))
}

/// Connects, writes and reads as far as that needs no waiting. Returns whether the core has anything new to see.
pub fn exchange(wire: &mut Wire, task: &mut Context) -> bool {
    if matches!(wire.state, WireState::Broken(_)) {
        return false;
    }
    try_exchange(wire, task).unwrap_or_else(|error| {
        wire.state = WireState::Broken(error.into());
        true
    })
}

fn try_exchange(wire: &mut Wire, task: &mut Context) -> io::Result<bool> {
    if let WireState::Connecting(address) = &wire.state {
        let address = address.clone();
        let connect = async move { socket::connect(&address).await };
        let mut connecting = take::<Connecting>(wire).unwrap_or_else(|| connect.boxed());
        let Poll::Ready(socket) = connecting.poll_unpin(task)? else {
            wire.socket = Some(Box::new(connecting));
            return Ok(false);
        };
        *wire = accepted(socket);
        return Ok(true);
    }
    if let Some(detached) = take::<Detached>(wire) {
        wire.socket = accepted(detached.attach()?).socket;
    }
    let mut attached = wire.socket.take().ok_or(io::ErrorKind::NotConnected)?;
    let moved = attached
        .downcast_mut::<Attached>()
        .map(|it| Ok(it.write(wire, task)? | it.read(wire, task)?));
    wire.socket = Some(attached);
    moved.unwrap_or(Ok(false))
}

impl Attached {
    fn write(&mut self, wire: &mut Wire, task: &mut Context) -> io::Result<bool> {
        let (mut socket, mut has_written) = (Pin::new(&mut self.socket), false);
        while !wire.unsent().is_empty() {
            match socket.as_mut().poll_write(task, wire.unsent())? {
                Poll::Ready(0) => return Err(io::ErrorKind::WriteZero.into()),
                Poll::Ready(len) => wire.note_sent(len),
                Poll::Pending => return Ok(has_written),
            }
            has_written = true;
        }
        // TLS may have kept the last bytes back.
        if !wire.output.is_empty() && socket.as_mut().poll_flush(task)?.is_ready() {
            wire.note_flushed();
            has_written = true;
        }
        if wire.is_closing && wire.output.is_empty() && !self.is_shut_down {
            self.is_shut_down = socket.poll_shutdown(task)?.is_ready();
        }
        Ok(has_written)
    }

    fn read(&mut self, wire: &mut Wire, task: &mut Context) -> io::Result<bool> {
        let Wire { input, read_size: size @ 1.., state: WireState::Open, .. } = wire else {
            return Ok(false);
        };
        // Going back to the buffer's start keeps it in the cache.
        _ = input.try_reclaim(size.saturating_sub(input.len()));
        if input.capacity() - input.len() < *size / 4 {
            input.reserve(*size);
        }
        match poll_read_buf(Pin::new(&mut self.socket), task, input)? {
            Poll::Ready(0) => wire.state = WireState::Ended,
            Poll::Ready(_) => wire.note_received(),
            Poll::Pending => return Ok(false),
        }
        Ok(true)
    }
}
