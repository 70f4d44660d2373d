//! Binding addresses, and starting a Session for each connection.

use std::fs::{self, Permissions};
use std::io;
use std::net::TcpListener;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use actix::Actor;
use bytes::BytesMut;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use tokio::sync::watch;
use tokio_util::either::Either;
use tracing::warn;

use super::Core;
use super::session::Session;
use crate::client::Connection;
use crate::client::socket::{self, Socket};
use crate::config::Endpoint;
use crate::proto::reply::Reply;
use crate::proto::{Code, Greeting, Salt, SyncId, Version};
use crate::storage::files::Directory;

pub const CONTROL_SOCKET: &str = "control.sock";

const BACKLOG: i32 = 4096;
/// After a failed `accept`, which would fail again at once while descriptors are short.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub struct Listener {
    socket: Either<TcpListener, UnixListener>,
    /// With the port that the system chose, if it was 0.
    pub endpoint: Endpoint,
    is_control: bool,
    file: Option<SocketFile>,
}

/// Removes a unix socket's file when dropped.
struct SocketFile(PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.0);
    }
}

impl Listener {
    pub fn bind(endpoint: &Endpoint) -> io::Result<Self> {
        match endpoint {
            Endpoint::Unix(path) => Self::bind_unix(path, path, false),
            Endpoint::Tcp { host, port } => {
                let listener = TcpListener::bind((host.as_deref().unwrap_or("0.0.0.0"), *port))?;
                listener.set_nonblocking(true)?;
                rustix::net::listen(&listener, BACKLOG)?;
                let bound = listener.local_addr()?;
                let endpoint =
                    Endpoint::Tcp { host: Some(bound.ip().to_string()), port: bound.port() };
                Ok(Self { socket: Either::Left(listener), endpoint, is_control: false, file: None })
            }
        }
    }

    /// Whoever can connect to it is `admin`, and only the node's own user can.
    pub fn bind_control(directory: &Directory) -> io::Result<Self> {
        let path = directory.path().join(CONTROL_SOCKET);
        // A socket's path may have about 100 bytes, and a data directory's may have more.
        let short = PathBuf::from(format!(
            "/proc/self/fd/{}/{CONTROL_SOCKET}",
            directory.handle().as_raw_fd()
        ));
        Self::bind_unix(
            &path,
            if SocketAddrUnix::new(&path).is_ok() { &path } else { &short },
            true,
        )
    }

    /// `alias` is a name of `path` that is short enough to bind.
    fn bind_unix(path: &Path, alias: &Path, is_control: bool) -> io::Result<Self> {
        let is_socket = fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket());
        // A killed node leaves its socket's file behind.
        if is_socket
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
        // Before it listens, so that there is no moment at which others can connect.
        if is_control {
            fs::set_permissions(path, Permissions::from_mode(0o600))?;
        }
        rustix::net::listen(&socket, BACKLOG)?;
        Ok(Self {
            socket: Either::Right(socket.into()),
            endpoint: Endpoint::Unix(path.to_owned()),
            is_control,
            file,
        })
    }

    /// Accepts connections until `stop` turns true. Each session holds a receiver of `stop`.
    pub async fn serve(self, core: Core, stop: watch::Sender<bool>) -> io::Result<()> {
        let Self { socket, endpoint, is_control, file: _file } = self;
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
            // The listeners hold a receiver each, and the control socket is exempt so that an operator can always get in.
            let config = core.config();
            let is_full =
                !is_control && stop.receiver_count() > config.max_connections + config.listen.len();
            let trouble = match accepted {
                Ok((socket, _)) if is_full => {
                    Some(turn_away(socket, &core, config.max_connections))
                }
                accepted => match accepted.and_then(|(socket, peer)| {
                    Session::new(core.clone(), socket, peer, is_control, stop.subscribe())
                }) {
                    Ok(session) => {
                        session.start();
                        None
                    }
                    Err(error) => {
                        tokio::time::sleep(ACCEPT_PAUSE).await;
                        Some(format!("{error}; close some, or raise the open file limit"))
                    }
                },
            };
            if let (Some(trouble), false) = (&trouble, was_troubled) {
                warn!("cannot take a connection on {endpoint}: {trouble}");
            }
            was_troubled = trouble.is_some();
        }
    }
}

/// Greets, gives the reason as the reply to whatever comes first, and closes. Returns the reason.
fn turn_away(socket: Socket, core: &Core, limit: usize) -> String {
    let reason = format!("Too many connections: max_connections is {limit}");
    let mut connection = Connection::new(socket, BytesMut::new());
    connection.outbox.buffer =
        Greeting { version: Version::OURS, instance: core.instance, salt: Salt([0; 32]) }.encode();
    Reply { sync: SyncId(0), schema_version: 0 }
        .error(&Code::SYSTEM.error(reason.as_str()), &mut connection.outbox.buffer);
    actix_rt::spawn(connection.finish(ACCEPT_PAUSE));
    reason
}

async fn accept(
    listener: &Either<tokio::net::TcpListener, tokio::net::UnixListener>,
    endpoint: &Endpoint,
) -> io::Result<(Socket, String)> {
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
