//! Binding addresses, and starting a Session for each connection.

mod handshakes;
mod set;

use std::fs::{self, Permissions};
use std::io;
use std::net::TcpListener;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use actix::Actor;
use futures_util::future::OptionFuture;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use tokio::sync::{Semaphore, watch};
use tokio_util::either::Either;
use tracing::{debug, warn};

use super::io_threads::Seat;
use super::session::unauthenticated::{self, Shortage, Unauthenticated};
use super::session::{Handles, Session, descriptors};
use crate::client::Connection;
use crate::client::socket::{self, Plain, Socket};
use crate::config::{Address, CONTROL_SOCKET, Endpoint};
use crate::proto::reply::Reply;
use crate::proto::{Code, Greeting, Salt, SyncId, Version};
use crate::storage::files::Directory;
use crate::txn::Environment;
use handshakes::{Handshake, Handshakes};

pub use set::Listeners;

const BACKLOG: i32 = 4096;
/// The listener pauses this long after a failed `accept`, which would fail again at once while descriptors are short.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// The connections that may be in the middle of being told why they are refused. Each has a descriptor.
const MAX_TURNED_AWAY: usize = 16;

pub struct Listener {
    socket: Either<TcpListener, UnixListener>,
    /// This has the port that the system chose, if 0 was asked for.
    pub endpoint: Endpoint,
    /// It is bound for this address of `listen`. The control socket has none.
    address: Option<Address>,
    is_control: bool,
    file: Option<SocketFile>,
    handshakes: Option<Handshakes>,
}

/// Removes a unix socket's file when dropped.
struct SocketFile(PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.0);
    }
}

impl Listener {
    pub fn bind(address: &Address) -> io::Result<Self> {
        let handshakes = address.tls.as_ref().map(Handshakes::load).transpose()?;
        Ok(Self {
            handshakes,
            address: Some(address.clone()),
            ..Self::bind_plain(&address.endpoint)?
        })
    }

    fn bind_plain(endpoint: &Endpoint) -> io::Result<Self> {
        match endpoint {
            Endpoint::Unix(path) => Self::bind_unix(path, path, false),
            Endpoint::Tcp { host, port } => {
                let listener = TcpListener::bind((host.as_deref().unwrap_or("0.0.0.0"), *port))?;
                listener.set_nonblocking(true)?;
                rustix::net::listen(&listener, BACKLOG)?;
                let bound = listener.local_addr()?;
                let endpoint =
                    Endpoint::Tcp { host: Some(bound.ip().to_string()), port: bound.port() };
                Ok(Self {
                    socket: Either::Left(listener),
                    endpoint,
                    address: None,
                    is_control: false,
                    file: None,
                    handshakes: None,
                })
            }
        }
    }

    /// Whoever can connect to it is `admin`, and only the node's own user can.
    pub fn bind_control(directory: &Directory) -> io::Result<Self> {
        let path = directory.path().join(CONTROL_SOCKET);
        // A socket's path may have about 100 bytes, and a data directory's may have more.
        let short = PathBuf::from(format!(
            "/proc/self/fd/{}/{CONTROL_SOCKET}",
            directory.handle().descriptor().as_raw_fd()
        ));
        Self::bind_unix(
            &path,
            if SocketAddrUnix::new(&path).is_ok() { &path } else { &short },
            true,
        )
    }

    /// `alias` is a name of `path` that is short enough to bind.
    fn bind_unix(path: &Path, alias: &Path, is_control: bool) -> io::Result<Self> {
        // A killed node leaves its socket's file behind, and `mktemp` reserves a name with an empty file.
        let is_spare = fs::symlink_metadata(path)
            .is_ok_and(|file| file.file_type().is_socket() || file.is_file() && file.len() == 0);
        if is_spare
            && UnixStream::connect(alias)
                .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
        {
            fs::remove_file(path)?;
        }
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket =
            rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        rustix::net::bind(&socket, &SocketAddrUnix::new(alias)?)?;
        let file = Some(SocketFile(path.to_owned()));
        // The mode is set before the socket listens, so that there is no moment at which others can connect.
        if is_control {
            fs::set_permissions(path, Permissions::from_mode(0o600))?;
        }
        rustix::net::listen(&socket, BACKLOG)?;
        Ok(Self {
            socket: Either::Right(socket.into()),
            endpoint: Endpoint::Unix(path.to_owned()),
            address: None,
            is_control,
            file,
            handshakes: None,
        })
    }

    /// Accepts connections until the node stops.
    async fn serve(self, handles: Handles) -> io::Result<()> {
        let Self { socket, endpoint, is_control, file: _file, mut handshakes, .. } = self;
        let stop = handles.stop.clone();
        let listener = match socket {
            Either::Left(listener) => Either::Left(tokio::net::TcpListener::from_std(listener)?),
            Either::Right(listener) => Either::Right(tokio::net::UnixListener::from_std(listener)?),
        };
        let (mut stopping, mut was_troubled) = (stop.subscribe(), false);
        loop {
            let accepted = tokio::select! {
                _ = stopping.wait_for(|stop| *stop) => return Ok(()),
                accepted = accept(&listener, &endpoint) => accepted,
            };
            let admitted = match accepted {
                // The control socket is exempt, so that an operator can always get in.
                Ok((plain, peer)) if is_control => Ok((plain, peer, None)),
                Ok((plain, peer)) => {
                    let admitted = make_room(plain, &handles).await;
                    admitted.map(|(plain, refusal)| (plain, peer, refusal))
                }
                Err(error) => Err(error),
            };
            let trouble = match (admitted, &mut handshakes) {
                (Ok((plain, _, Some(reason))), handshakes) => {
                    // Telling it over TLS would take a handshake, and those must be bounded too.
                    if handshakes.is_none() {
                        turn_away(plain, &handles, &reason).await;
                    }
                    Some(reason)
                }
                (Ok((plain, peer, None)), handshakes) => {
                    let newcomer = Newcomer {
                        handshake: handshakes.as_mut().map(Handshakes::next),
                        unauthenticated: (!is_control)
                            .then(|| Unauthenticated::new(handles.node.instance())),
                        handles: handles.clone(),
                        stop: stop.subscribe(),
                        peer,
                    };
                    handles.io_threads.serve(plain, |plain, seat| newcomer.greet(plain, seat));
                    None
                }
                (Err(error), _) => {
                    if !unauthenticated::evict(Shortage::Descriptors).await {
                        tokio::time::sleep(ACCEPT_PAUSE).await;
                    }
                    Some(format!("{error}; close some, or raise the open file limit"))
                }
            };
            if let (Some(trouble), false) = (&trouble, was_troubled) {
                warn!("cannot take a connection on {endpoint}: {trouble}");
            }
            was_troubled = trouble.is_some();
        }
    }
}

/// Closes connections that have not logged in until this one fits. Returns it with the reason if it does not.
async fn make_room(mut plain: Plain, handles: &Handles) -> io::Result<(Plain, Option<String>)> {
    let config = handles.node.config();
    while handles.io_threads.connections() >= config.max_connections {
        if !unauthenticated::evict(Shortage::Connections(handles.node.instance())).await {
            let limit = config.max_connections;
            return Ok((plain, Some(format!("Too many connections: max_connections is {limit}"))));
        }
    }
    while descriptors::is_reserved(&plain, &config) {
        if !unauthenticated::evict(Shortage::Descriptors).await {
            let reason = format!(
                "Too many connections: the rest of the open file limit of {} is kept for the node's own files; raise it with ulimit -n",
                descriptors::limit()
            );
            return Ok((plain, Some(reason)));
        }
        plain = descriptors::renumber(plain)?;
    }
    Ok((plain, None))
}

/// A connection on its way to a Session.
struct Newcomer {
    handles: Handles,
    peer: String,
    handshake: Option<Handshake>,
    /// The operator's connection has none.
    unauthenticated: Option<Unauthenticated>,
    stop: watch::Receiver<bool>,
}

impl Newcomer {
    fn greet(mut self, plain: io::Result<Plain>, seat: Seat) {
        match (plain, self.handshake.take()) {
            (Err(error), _) => debug!(peer = self.peer, "a connection broke: {error}"),
            (Ok(plain), None) => self.start_session(plain.into(), seat),
            (Ok(plain), Some(handshake)) => {
                _ = actix_rt::spawn(async move {
                    let evicted = OptionFuture::from(
                        self.unauthenticated.as_ref().map(Unauthenticated::evicted),
                    );
                    let socket = tokio::select! {
                        _ = self.stop.wait_for(|stop| *stop) => None,
                        Some(()) = evicted => None,
                        socket = handshake.run(plain, &self.peer) => socket,
                    };
                    match socket {
                        Some(socket) => self.start_session(socket, seat),
                        // Whoever waits for an eviction must find the place free.
                        None => drop(seat),
                    }
                })
            }
        }
    }

    fn start_session(self, socket: Socket, seat: Seat) {
        let Self { handles, peer, unauthenticated, stop, .. } = self;
        match Session::new(handles, (socket, seat), peer, (unauthenticated, None), stop) {
            Ok(session) => _ = session.start(),
            Err(error) => warn!("cannot start a session: {error}"),
        }
    }
}

/// Greets, gives the reason as the reply to whatever comes first, and closes.
async fn turn_away(plain: Plain, handles: &Handles, reason: &str) {
    static PLACES: Semaphore = Semaphore::const_new(MAX_TURNED_AWAY);
    let place = PLACES.acquire().await;
    let mut connection = Connection::new(plain.into());
    connection.outbox.buffer =
        Greeting { version: Version::OURS, instance: handles.node.instance(), salt: Salt([0; 32]) }
            .encode();
    Reply { sync: SyncId(0), schema_version: 0 }
        .error(&Code::SYSTEM.error(reason), &mut connection.outbox.buffer);
    actix_rt::spawn(async move {
        connection.finish(ACCEPT_PAUSE).await;
        drop(place);
    });
}

async fn accept(
    listener: &Either<tokio::net::TcpListener, tokio::net::UnixListener>,
    endpoint: &Endpoint,
) -> io::Result<(Plain, String)> {
    match listener {
        Either::Left(listener) => {
            let (stream, peer) = listener.accept().await?;
            Ok((socket::from_tcp(stream)?, peer.to_string()))
        }
        Either::Right(listener) => {
            Ok((Either::Right(listener.accept().await?.0), endpoint.to_string()))
        }
    }
}
