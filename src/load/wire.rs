//! A connection that a driver polls by itself, with no runtime in between.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::os::fd::OwnedFd;

use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags};
use rustix::net::{RecvFlags, recv};
use tokio_rustls::TlsStream;
use tokio_rustls::rustls::ClientConnection;
use tokio_util::either::Either;

use crate::client::socket::Detached;

const READ_SIZE: usize = 64 << 10;

pub struct Wire {
    /// This may be a unix socket, which is read and written with the same calls.
    socket: TcpStream,
    tls: Option<ClientConnection>,
    pub input: Vec<u8>,
    pub output: Vec<u8>,
}

/// Returns `None` if it would have to wait.
fn at_once(outcome: io::Result<usize>) -> io::Result<Option<usize>> {
    match outcome {
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
            Ok(None)
        }
        outcome => outcome.map(Some),
    }
}

impl From<Detached> for Wire {
    fn from(Detached { plain, tls }: Detached) -> Self {
        let socket = match plain {
            Either::Left(socket) => socket,
            Either::Right(socket) => OwnedFd::from(socket).into(),
        };
        let tls = tls.map(|tls| match *tls {
            TlsStream::Client(stream) => stream.into_inner().1,
            TlsStream::Server(_) => unreachable!("a driver connects"),
        });
        Self { socket, tls, input: Vec::new(), output: Vec::new() }
    }
}

impl Wire {
    pub fn interest(&self) -> PollFd<'_> {
        let is_flushed =
            self.output.is_empty() && !self.tls.as_ref().is_some_and(|tls| tls.wants_write());
        PollFd::new(
            &self.socket,
            if is_flushed { PollFlags::IN } else { PollFlags::IN | PollFlags::OUT },
        )
    }

    pub fn flush(&mut self) -> io::Result<()> {
        let taken = match &mut self.tls {
            None if self.output.is_empty() => 0,
            None => at_once(self.socket.write(&self.output))?.unwrap_or(0),
            Some(tls) => {
                let taken = tls.writer().write(&self.output)?;
                while tls.wants_write() && at_once(tls.write_tls(&mut self.socket))?.is_some() {}
                taken
            }
        };
        self.output.drain(..taken);
        Ok(())
    }

    pub fn fill(&mut self) -> io::Result<()> {
        let (closed, full) =
            (|| io::Error::other("the server closed the connection"), self.input.len() + READ_SIZE);
        self.input.reserve(READ_SIZE);
        let Some(tls) = &mut self.tls else {
            let read = recv(&self.socket, spare_capacity(&mut self.input), RecvFlags::empty());
            return match at_once(read.map(|(len, _)| len).map_err(Into::into))? {
                Some(0) => Err(closed()),
                _ => Ok(()),
            };
        };
        while self.input.len() < full
            && let Some(len) = at_once(tls.read_tls(&mut self.socket))?
        {
            if len == 0 {
                return Err(closed());
            }
            tls.process_new_packets().map_err(io::Error::other)?;
            at_once(tls.reader().read_to_end(&mut self.input))?;
        }
        Ok(())
    }
}
