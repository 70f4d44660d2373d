//! A TCP or unix socket, with or without TLS, and moving one between threads.

use std::os::fd::AsFd;
use std::os::unix::net;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;
use std::{io, mem};

use rustix::net::sockopt;
use tokio::io::{AsyncRead, AsyncWrite, Empty, ReadBuf};
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};
use tokio_util::either::Either;

use super::tls::explain;
use crate::config::{Address, Endpoint};

/// A peer whose host has vanished is found out after the idle time and all the probes: in two minutes.
const KEEPALIVE_IDLE: Duration = Duration::from_secs(60);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(10);
const KEEPALIVE_PROBES: u32 = 6;

pub type Plain = Either<TcpStream, UnixStream>;
/// The socket under it is taken out for a move to another thread.
type Encrypted = Box<TlsStream<Either<Plain, Empty>>>;

/// What is written must be flushed.
pub struct Socket(Either<Plain, Encrypted>);

pub async fn connect(address: &Address) -> io::Result<Socket> {
    let tls = address.tls.as_ref().map(|tls| tls.for_client(&address.endpoint));
    let tls = tls.transpose().map_err(io::Error::other)?;
    let plain = match &address.endpoint {
        Endpoint::Tcp { host, port } => {
            let stream =
                TcpStream::connect((host.as_deref().unwrap_or("127.0.0.1"), *port)).await?;
            // A connection to an unused local port can be given that same port as its own end.
            // It would hear only itself, and keep the peer from binding when it returns.
            if stream.local_addr()? == stream.peer_addr()? {
                stream.set_zero_linger()?;
                return Err(io::ErrorKind::ConnectionRefused.into());
            }
            from_tcp(stream)?
        }
        Endpoint::Unix(path) => Either::Right(UnixStream::connect(path).await?),
    };
    let Some((config, name)) = tls else { return Ok(plain.into()) };
    // Boxed, or every future that connects would be kilobytes larger.
    let handshake =
        Box::pin(TlsConnector::from(Arc::new(config)).connect(name, Either::Left(plain)));
    Ok(Socket(Either::Right(Box::new(handshake.await.map_err(explain)?.into()))))
}

pub async fn accept_tls(acceptor: &TlsAcceptor, plain: Plain) -> io::Result<Socket> {
    let stream = acceptor.accept(Either::Left(plain)).await.map_err(explain)?;
    Ok(Socket(Either::Right(Box::new(stream.into()))))
}

/// Every writer here sends whole batches, so waiting to fill a packet would only add latency.
pub fn from_tcp(stream: TcpStream) -> io::Result<Plain> {
    stream.set_nodelay(true)?;
    keep_alive(&stream)?;
    Ok(Either::Left(stream))
}

/// The sockets that a listener accepts inherit it.
pub fn keep_alive(socket: impl AsFd) -> io::Result<()> {
    sockopt::set_tcp_keepidle(&socket, KEEPALIVE_IDLE)?;
    sockopt::set_tcp_keepintvl(&socket, KEEPALIVE_INTERVAL)?;
    sockopt::set_tcp_keepcnt(&socket, KEEPALIVE_PROBES)?;
    Ok(sockopt::set_socket_keepalive(&socket, true)?)
}

impl From<Plain> for Socket {
    fn from(plain: Plain) -> Self {
        Self(Either::Left(plain))
    }
}

impl AsyncRead for Socket {
    #[inline]
    fn poll_read(
        mut self: Pin<&mut Self>,
        task: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(task, buffer).map(|read| match read {
            // TLS reports an end without a farewell. Frames have lengths, so none can be cut short unnoticed.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(()),
            read => read.map_err(explain),
        })
    }
}

impl AsyncWrite for Socket {
    #[inline]
    fn poll_write(
        mut self: Pin<&mut Self>,
        task: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(task, bytes)
    }

    #[inline]
    fn poll_flush(mut self: Pin<&mut Self>, task: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(task)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, task: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(task)
    }
}

/// A socket that belongs to no thread's event loop. It does not block.
pub struct Detached {
    pub plain: Either<std::net::TcpStream, net::UnixStream>,
    pub tls: Option<Encrypted>,
}

impl Detached {
    pub fn new(Socket(socket): Socket) -> io::Result<Self> {
        let (plain, tls) = match socket {
            Either::Left(plain) => (plain, None),
            Either::Right(mut tls) => {
                match mem::replace(tls.get_mut().0, Either::Right(tokio::io::empty())) {
                    Either::Left(plain) => (plain, Some(tls)),
                    Either::Right(_) => unreachable!("only a detached one has no socket"),
                }
            }
        };
        let plain = match plain {
            Either::Left(stream) => Either::Left(stream.into_std()?),
            Either::Right(stream) => Either::Right(stream.into_std()?),
        };
        Ok(Self { plain, tls })
    }

    /// Hands the socket to the current thread's event loop.
    pub fn attach(self) -> io::Result<Socket> {
        let plain = attach(self.plain)?;
        let Some(mut tls) = self.tls else { return Ok(plain.into()) };
        *tls.get_mut().0 = Either::Left(plain);
        Ok(Socket(Either::Right(tls)))
    }
}

pub fn attach(plain: Either<std::net::TcpStream, net::UnixStream>) -> io::Result<Plain> {
    Ok(match plain {
        Either::Left(stream) => Either::Left(TcpStream::from_std(stream)?),
        Either::Right(stream) => Either::Right(UnixStream::from_std(stream)?),
    })
}
