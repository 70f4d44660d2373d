//! A TCP or unix socket, and moving one between threads.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net;

use tokio::net::{TcpStream, UnixStream};
use tokio_util::either::Either;

use crate::config::Endpoint;

pub type Socket = Either<TcpStream, UnixStream>;

pub async fn connect(endpoint: &Endpoint) -> io::Result<Socket> {
    match endpoint {
        Endpoint::Tcp { host, port } => {
            let stream =
                TcpStream::connect((host.as_deref().unwrap_or("127.0.0.1"), *port)).await?;
            // A connection to an unused local port can be given that same port as its own end.
            // It would hear only itself, and keep the peer from binding when it returns.
            if stream.local_addr()? == stream.peer_addr()? {
                stream.set_zero_linger()?;
                return Err(io::ErrorKind::ConnectionRefused.into());
            }
            from_tcp(stream)
        }
        Endpoint::Unix(path) => UnixStream::connect(path).await.map(Either::Right),
    }
}

/// Every writer here sends whole batches, so waiting to fill a packet would only add latency.
pub fn from_tcp(stream: TcpStream) -> io::Result<Socket> {
    stream.set_nodelay(true)?;
    Ok(Either::Left(stream))
}

/// A socket that belongs to no thread's event loop.
pub struct Detached(Either<std::net::TcpStream, net::UnixStream>);

impl Detached {
    pub fn new(socket: Socket) -> io::Result<Self> {
        Ok(Self(match socket {
            Either::Left(stream) => Either::Left(stream.into_std()?),
            Either::Right(stream) => Either::Right(stream.into_std()?),
        }))
    }

    /// Hands the socket to the current thread's event loop.
    pub fn attach(self) -> io::Result<Socket> {
        match self.0 {
            Either::Left(stream) => TcpStream::from_std(stream).map(Either::Left),
            Either::Right(stream) => UnixStream::from_std(stream).map(Either::Right),
        }
    }
}

/// It does not block.
impl AsFd for Detached {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match &self.0 {
            Either::Left(stream) => stream.as_fd(),
            Either::Right(stream) => stream.as_fd(),
        }
    }
}
