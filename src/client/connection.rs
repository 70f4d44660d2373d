//! A framed connection whose two directions can be used at the same time.

use std::io;
use std::ops::ControlFlow;
use std::time::Duration;

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf};

use super::socket::{Detached, Socket};
use crate::proto::{Code, Error, Header, Result, Row, RowRef, frame};

const READ_SIZE: usize = 256 << 10;
/// The largest frame that a server can send: a reply at its limit, or a row.
pub const MAX_FRAME: usize = (1 << 30) + (1 << 20);

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Code::SYSTEM.error(error.to_string())
    }
}

/// Fails if `work` takes longer than `time_limit`. `what` completes "timed out ...".
pub async fn within<T, E>(
    time_limit: Duration,
    what: &str,
    work: impl Future<Output = Result<T, E>>,
) -> Result<T>
where
    Error: From<E>,
{
    match tokio::time::timeout(time_limit, work).await {
        Ok(done) => Ok(done?),
        Err(_) => Err(Code::TIMEOUT.error(format!("timed out {what} after {time_limit:?}"))),
    }
}

pub struct Connection {
    pub inbox: Inbox,
    pub outbox: Outbox,
}

pub struct Inbox {
    socket: ReadHalf<Socket>,
    buffer: BytesMut,
}

pub struct Outbox {
    socket: WriteHalf<Socket>,
    /// Frames that the next flush sends.
    pub buffer: Vec<u8>,
}

impl Connection {
    /// `input` is what has been read from the socket already.
    pub fn new(socket: Socket, input: BytesMut) -> Self {
        let (reading, writing) = tokio::io::split(socket);
        Self {
            inbox: Inbox { socket: reading, buffer: input },
            outbox: Outbox { socket: writing, buffer: Vec::new() },
        }
    }

    pub fn detach(self) -> io::Result<(Detached, BytesMut)> {
        Ok((Detached::new(self.inbox.socket.unsplit(self.outbox.socket))?, self.inbox.buffer))
    }

    /// Sends what is buffered, then waits for the peer to close. Closing first, with its bytes
    /// unread, would reset the connection and could take our last frames with it.
    pub async fn finish(mut self, time_limit: Duration) {
        let finish = async {
            self.outbox.flush(time_limit).await?;
            self.outbox.socket.shutdown().await?;
            tokio::io::copy(&mut self.inbox.socket, &mut tokio::io::sink()).await?;
            Ok::<_, Error>(())
        };
        _ = tokio::time::timeout(time_limit, finish).await;
    }
}

impl Inbox {
    /// The next row if it has arrived, or the error that the peer sent in its place.
    pub fn buffered(&mut self) -> Result<Option<Row>> {
        self.buffered_reply()?.map(Row::into_result).transpose()
    }

    /// As [`buffered`](Self::buffered), but a row that reports an error is a row like any other.
    pub fn buffered_reply(&mut self) -> Result<Option<Row>> {
        frame::take(&mut self.buffer, MAX_FRAME)?.map(Row::from_frame).transpose()
    }

    /// Shows `visit` each row that has arrived, until it breaks. Unlike [`buffered`](Self::buffered),
    /// this touches no reference count.
    pub fn visit_buffered<T, E: From<Error>>(
        &mut self,
        mut visit: impl FnMut(RowRef) -> Result<ControlFlow<T>, E>,
    ) -> Result<ControlFlow<T>, E> {
        let mut rest = &self.buffer[..];
        let mut visit_all = || {
            while let Some(frame) = frame::next(&mut rest, MAX_FRAME)? {
                let (header, body) = Header::of_frame(frame)?;
                header.check(body)?;
                if let flow @ ControlFlow::Break(_) = visit(RowRef { header: &header, body })? {
                    return Ok(flow);
                }
            }
            Ok(ControlFlow::Continue(()))
        };
        let flow = visit_all();
        self.buffer.advance(self.buffer.len() - rest.len());
        flow
    }

    /// Waits for more bytes.
    pub async fn fill(&mut self, time_limit: Duration) -> Result<()> {
        if self.buffer.capacity() - self.buffer.len() < READ_SIZE / 4 {
            self.buffer.reserve(READ_SIZE);
        }
        match within(time_limit, "waiting for the peer", self.socket.read_buf(&mut self.buffer))
            .await?
        {
            0 => Err(Code::NO_CONNECTION.error("the peer closed the connection")),
            _ => Ok(()),
        }
    }

    pub async fn next(&mut self, time_limit: Duration) -> Result<Row> {
        loop {
            match self.buffered()? {
                Some(row) => return Ok(row),
                None => self.fill(time_limit).await?,
            }
        }
    }
}

impl Outbox {
    /// `time_limit` bounds each wait for room in the socket, not the whole flush.
    pub async fn flush(&mut self, time_limit: Duration) -> Result<()> {
        let mut unsent = &self.buffer[..];
        while !unsent.is_empty() {
            within(time_limit, "waiting for the peer to read", self.socket.write_buf(&mut unsent))
                .await?;
        }
        self.buffer.clear();
        // TLS may have kept the last bytes back. Otherwise this is ready at once, and no timer is set.
        within(time_limit, "waiting for the peer to read", self.socket.flush()).await
    }
}
