//! The connections of net.box, as streams of frames.
//!
//! Any fiber may queue a request, which never yields. One fiber for each connection sends the queue and takes the replies.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::{Buf, BytesMut};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWrite};
use tokio_util::io::poll_read_buf;

use super::{MAX_TRANSFER, Registry, await_commits, sharing};
use crate::client::socket::{self, Socket};
use crate::config::{Address, Endpoint, Password, Secret};
use crate::lua::failure::{Failure, Result};
use crate::lua::fibers::wait;
use crate::lua::natives::{Bytes, Natives, Timeout};
use crate::proto::msgpack::{Encode, Reader};
use crate::proto::{Code, Greeting};

const READ_SIZE: usize = 64 << 10;
/// A frame's length takes no more bytes.
const MAX_PREFIX: usize = 9;
/// What is unsent when a connection is closed gets this long to leave.
const LINGER: Duration = Duration::from_secs(1);

struct Connection {
    /// These requests may show data that has not committed.
    queued: RefCell<Vec<u8>>,
    is_closing: Cell<bool>,
    worker: Cell<Option<Waker>>,
    stream: RefCell<Stream>,
}

struct Stream {
    socket: Socket,
    unsent: BytesMut,
    received: BytesMut,
}

impl Stream {
    fn poll_send(&mut self, task: &mut Context) -> Poll<io::Result<()>> {
        while !self.unsent.is_empty() {
            match ready!(Pin::new(&mut self.socket).poll_write(task, &self.unsent))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                len => self.unsent.advance(len),
            }
        }
        Pin::new(&mut self.socket).poll_flush(task)
    }

    /// Gives a header and a body, without their length.
    fn take_frame(&mut self) -> io::Result<Option<Bytes>> {
        let mut reader = Reader::new(&self.received);
        let len = match reader.uint::<u64>() {
            Ok(len) if len <= MAX_TRANSFER as u64 => len as usize,
            Err(_) if self.received.len() < MAX_PREFIX => return Ok(None),
            _ => return Err(io::Error::other("the length of a reply is invalid or too large")),
        };
        let Some(frame) = reader.rest().get(..len).map(<[u8]>::to_vec) else { return Ok(None) };
        let prefix = self.received.len() - reader.rest().len();
        self.received.advance(prefix + len);
        Ok(Some(frame.into()))
    }

    fn poll_frames(&mut self, task: &mut Context) -> Poll<io::Result<Vec<Bytes>>> {
        loop {
            let frames = std::iter::from_fn(|| self.take_frame().transpose());
            let frames = frames.collect::<io::Result<Vec<_>>>()?;
            if !frames.is_empty() {
                return Poll::Ready(Ok(frames));
            }
            self.received.reserve(READ_SIZE);
            if ready!(poll_read_buf(Pin::new(&mut self.socket), task, &mut self.received))? == 0 {
                return Poll::Ready(Err(io::Error::other("Peer closed")));
            }
        }
    }
}

impl Connection {
    fn wake(&self) {
        if let Some(worker) = self.worker.take() {
            worker.wake();
        }
    }

    /// `frame` is a header and a body.
    fn queue(&self, frame: &[u8]) -> Result<()> {
        let mut queued = self.queued.borrow_mut();
        if queued.len() + self.stream.borrow().unsent.len() > MAX_TRANSFER {
            let problem = "the connection has too many unsent requests; wait for some replies";
            return Err(Code::MEMORY_ISSUE.error(problem).into());
        }
        queued.uint(frame.len() as u64).raw(frame);
        self.wake();
        Ok(())
    }

    /// Gives the next replies, or nothing once the connection has been told to close.
    fn exchange(&self, Timeout(timeout): Timeout) -> Result<Option<Vec<Bytes>>> {
        loop {
            let (batch, is_last) = (self.queued.take(), self.is_closing.get());
            if !batch.is_empty() {
                await_commits()?;
                self.stream.borrow_mut().unsent.extend_from_slice(&batch);
            }
            if is_last {
                let flush = poll_fn(|task| self.stream.borrow_mut().poll_send(task));
                return wait(flush, Some(LINGER)).map(|_| None);
            }
            let turn = poll_fn(|task| {
                self.worker.set(Some(task.waker().clone()));
                let mut stream = self.stream.borrow_mut();
                let sent = stream.poll_send(task);
                // Replies that came before a failure to send still count.
                match (stream.poll_frames(task), sent) {
                    (Poll::Ready(frames), _) => Poll::Ready(frames.map(Some)),
                    (_, Poll::Ready(Err(error))) => Poll::Ready(Err(error)),
                    _ if self.is_closing.get() || !self.queued.borrow().is_empty() => {
                        Poll::Ready(Ok(None))
                    }
                    _ => Poll::Pending,
                }
            });
            if let Some(frames) = wait(turn, timeout)?.ok_or(Errno::TIMEDOUT)?? {
                return Ok(Some(frames));
            }
        }
    }
}

/// The user and the password replace those in the address.
#[derive(Deserialize)]
struct Destination {
    address: String,
    user: Option<String>,
    password: Option<String>,
}

impl Destination {
    fn address(self) -> Result<Address> {
        let mut address: Address = self.address.parse()?;
        let (user, password) = address.login.take().unzip();
        let password = self.password.map(|it| Password::Given(Secret::new(&it))).or(password);
        let password = password.unwrap_or_else(|| Password::Given(Secret::new("")));
        Ok(Address { login: self.user.or(user).zip(Some(password)), ..address })
    }
}

#[derive(Serialize)]
struct Greeted {
    id: u64,
    version: String,
    uuid: String,
    /// This is the AUTH request, after its length.
    login: Option<Bytes>,
}

fn connect(all: &Registry<Connection>, address: &Address, timeout: Timeout) -> Result<Greeted> {
    let greet = async {
        let (mut socket, mut greeting) = (socket::connect(address).await?, [0; Greeting::LEN]);
        socket.read_exact(&mut greeting).await.map(|_| (socket, greeting))
    };
    let (socket, greeting) = wait(Box::pin(greet), timeout.0)?.ok_or(Errno::TIMEDOUT)??;
    let Greeting { version, instance, salt } = Greeting::decode(&greeting)?;
    let login = address.encode_login(&salt)?.map(|request| {
        let mut reader = Reader::new(&request);
        reader.uint::<u64>().expect("it has just been encoded");
        reader.rest().to_vec().into()
    });
    let id = all.add(Connection {
        queued: RefCell::default(),
        is_closing: false.into(),
        worker: None.into(),
        stream: Stream { socket, unsent: BytesMut::new(), received: BytesMut::new() }.into(),
    });
    Ok(Greeted { id, version: version.to_string(), uuid: instance.to_string(), login })
}

pub fn register(natives: &mut Natives) {
    let all = Registry::<Connection>::new();
    // It gives the host, which may be nil, and the port.
    natives.plain("split_address", |text: String| {
        Ok(match text.parse::<Address>().map_err(Failure::Text)?.endpoint {
            Endpoint::Tcp { host, port } => (host, port.to_string()),
            Endpoint::Unix(path) => (Some("unix/".into()), path.display().to_string()),
        })
    });
    natives.plain(
        "remote_connect",
        sharing!(all, move |to: Destination, timeout: Timeout| {
            connect(&all, &to.address()?, timeout)
        }),
    );
    natives.plain(
        "remote_queue",
        sharing!(all, move |id: u64, frame: Bytes| all.get(id)?.queue(&frame)),
    );
    natives.plain(
        "remote_exchange",
        sharing!(all, move |id: u64, timeout: Timeout| all.get(id)?.exchange(timeout)),
    );
    natives.plain(
        "remote_finish",
        sharing!(all, move |id: u64| {
            let connection = all.get(id)?;
            connection.is_closing.set(true);
            connection.wake();
            Ok(())
        }),
    );
    natives.plain("remote_release", move |id: u64| {
        all.remove(id);
        Ok(())
    });
}
