//! Sockets. No call blocks, whatever the socket's own mode: Lua waits for readiness, and tries again.

use std::ffi::CString;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::num::NonZero;
use std::os::fd::{OwnedFd, RawFd};
use std::rc::Rc;

use rustix::fs::{OFlags, fcntl_getfl};
use rustix::io::{Errno, ioctl_fionbio};
use rustix::net::{
    self, AddressFamily, Protocol, RecvFlags, SendFlags, Shutdown, SocketAddrAny, SocketAddrUnix,
    SocketFlags, SocketType, sockopt,
};
use serde::{Deserialize, Serialize};

use super::descriptors::{Descriptors, Handle};
use super::raw::{self, Hints};
use super::{await_commits, sharing};
use crate::lua::failure::Result;
use crate::lua::fibers::wait;
use crate::lua::natives::{Bytes, Natives, Timeout, node};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// One call receives no more, which is more than any datagram.
const MAX_RECEIVED: usize = 1 << 20;
/// This stands for the host of a unix socket, whose port is its path.
const UNIX_HOST: &str = "unix/";

/// A family, a type and a protocol.
#[derive(Deserialize)]
struct Kind(u16, u32, u32);

impl Kind {
    fn parts(self) -> (AddressFamily, SocketType, Option<Protocol>) {
        let protocol = NonZero::new(self.2).map(Protocol::from_raw);
        (AddressFamily::from_raw(self.0), SocketType::from_raw(self.1), protocol)
    }
}

/// A host, as digits, and a port.
#[derive(Deserialize)]
struct Endpoint(String, String);

impl Endpoint {
    fn address(&self) -> io::Result<SocketAddrAny> {
        let Self(host, port) = self;
        if host == UNIX_HOST {
            return Ok(SocketAddrUnix::new(port.as_str())?.into());
        }
        let parsed = host.parse::<IpAddr>().ok().zip(port.parse::<u16>().ok());
        Ok(SocketAddr::from(parsed.ok_or(Errno::INVAL)?).into())
    }
}

#[derive(Default, Serialize)]
struct Name {
    family: u16,
    host: Option<String>,
    port: Option<u16>,
    path: Option<Bytes>,
}

impl From<SocketAddrAny> for Name {
    fn from(address: SocketAddrAny) -> Self {
        let name = Self { family: address.address_family().as_raw(), ..Self::default() };
        if let Ok(ip) = SocketAddr::try_from(address.clone()) {
            return Self { host: Some(ip.ip().to_string()), port: Some(ip.port()), ..name };
        }
        let Ok(unix) = SocketAddrUnix::try_from(address) else { return name };
        let path = unix.path_bytes().unwrap_or_default().to_vec().into();
        Self { host: Some(UNIX_HOST.into()), path: Some(path), ..name }
    }
}

#[derive(Serialize)]
struct Received {
    bytes: Bytes,
    from: Option<Name>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Lookup {
    /// Each has a type and a protocol too.
    Found(Vec<(Name, i32, i32)>),
    Problem(String),
}

fn is_nonblocking(socket: &OwnedFd) -> rustix::io::Result<bool> {
    Ok(fcntl_getfl(socket)?.contains(OFlags::NONBLOCK))
}

/// This is for the calls that have no flag to that effect.
fn without_blocking<T>(
    socket: &OwnedFd,
    call: impl FnOnce(&OwnedFd) -> rustix::io::Result<T>,
) -> Result<T> {
    if is_nonblocking(socket)? {
        return Ok(call(socket)?);
    }
    ioctl_fionbio(socket, true)?;
    let outcome = call(socket);
    ioctl_fionbio(socket, false)?;
    Ok(outcome?)
}

fn receive(socket: &OwnedFd, size: usize, flags: u32) -> Result<Received> {
    let mut bytes = Vec::with_capacity(size.min(MAX_RECEIVED));
    let room = &mut bytes.spare_capacity_mut()[..size.min(MAX_RECEIVED)];
    let flags = RecvFlags::from_bits_retain(flags) | RecvFlags::DONTWAIT;
    let ((filled, _), _, from) = net::recvfrom(socket, room, flags)?;
    Ok(Received { bytes: filled.to_vec().into(), from: from.map(Name::from) })
}

fn send(socket: &OwnedFd, bytes: &[u8], flags: u32, to: Option<Endpoint>) -> Result<usize> {
    let flags = SendFlags::from_bits_retain(flags) | SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    Ok(match to {
        Some(to) => net::sendto(socket, bytes, flags, &to.address()?)?,
        None => net::send(socket, bytes, flags)?,
    })
}

fn resolve(
    host: Option<Bytes>,
    service: Option<Bytes>,
    hints: Hints,
    Timeout(timeout): Timeout,
) -> Result<Lookup> {
    let c_string = |text: Option<Bytes>| {
        text.map(|text| CString::new(text.into_vec())).transpose().map_err(|_| Errno::INVAL)
    };
    let (host, service) = (c_string(host)?, c_string(service)?);
    let lookup = tokio::task::spawn_blocking(move || {
        let describe = |it: raw::Resolved| (it.address.into(), it.kind, it.protocol);
        raw::resolve(host.as_deref(), service.as_deref(), &hints)
            .map_or_else(Lookup::Problem, |all| {
                Lookup::Found(all.into_iter().map(describe).collect())
            })
    });
    Ok(wait(lookup, timeout)?.ok_or(Errno::TIMEDOUT)?.map_err(io::Error::from)?)
}

/// The script keeps its descriptor if the node refuses it.
fn adopt(all: &Descriptors, number: RawFd, user: Option<&str>) -> Result<()> {
    let socket = raw::duplicate(number).ok();
    let is_stream = |fd: &OwnedFd| sockopt::socket_type(fd) == Ok(SocketType::STREAM);
    node::adopt(socket.filter(is_stream).ok_or("fd must be a stream socket that is open")?, user)?;
    Ok(all.claim(number).map(drop)?)
}

pub fn register(natives: &mut Natives, all: &Rc<Descriptors>) {
    natives.plain(
        "socket_open",
        sharing!(all, move |kind: Kind| {
            let (family, kind, protocol) = kind.parts();
            Ok(all.add(net::socket_with(family, kind, FLAGS, protocol)?))
        }),
    );
    natives.plain(
        "socket_pair",
        sharing!(all, move |kind: Kind| {
            let (family, kind, protocol) = kind.parts();
            let (first, second) = net::socketpair(family, kind, FLAGS, protocol)?;
            Ok((all.add(first), all.add(second)))
        }),
    );
    natives.plain(
        "socket_bind",
        sharing!(all, move |it: Handle, at: Endpoint| Ok(net::bind(all.get(it)?, &at.address()?)?)),
    );
    natives.plain(
        "socket_listen",
        sharing!(all, move |it: Handle, backlog: i32| Ok(net::listen(all.get(it)?, backlog)?)),
    );
    natives.plain(
        "socket_connect",
        sharing!(all, move |it: Handle, to: Endpoint| {
            let address = to.address()?;
            without_blocking(&*all.get(it)?, |socket| net::connect(socket, &address))
        }),
    );
    natives.plain(
        "socket_accept",
        sharing!(all, move |it: Handle| {
            let (client, from) =
                without_blocking(&*all.get(it)?, |socket| net::acceptfrom_with(socket, FLAGS))?;
            Ok((all.add(client), from.map(Name::from)))
        }),
    );
    natives.plain(
        "socket_receive",
        sharing!(all, move |it: Handle, size: usize, flags: u32| {
            receive(&*all.get(it)?, size, flags)
        }),
    );
    natives.plain(
        "socket_send",
        sharing!(all, move |it: Handle, bytes: Bytes, flags: u32, to: Option<Endpoint>| {
            await_commits()?;
            send(&*all.get(it)?, &bytes, flags, to)
        }),
    );
    natives.plain(
        "socket_shutdown",
        sharing!(all, move |it: Handle, how: usize| {
            let ways = [Shutdown::Read, Shutdown::Write, Shutdown::Both];
            Ok(net::shutdown(all.get(it)?, *ways.get(how).ok_or(Errno::INVAL)?)?)
        }),
    );
    natives.plain(
        "socket_name",
        sharing!(all, move |it: Handle| Ok(Name::from(net::getsockname(all.get(it)?)?))),
    );
    natives.plain(
        "socket_peer",
        sharing!(all, move |it: Handle| Ok(net::getpeername(all.get(it)?)?.map(Name::from))),
    );
    natives.plain(
        "socket_nonblock",
        sharing!(all, move |it: Handle, wanted: Option<bool>| {
            let socket = all.get(it)?;
            wanted.map(|wanted| ioctl_fionbio(&socket, wanted)).transpose()?;
            Ok(is_nonblocking(&socket)?)
        }),
    );
    natives.plain(
        "socket_option",
        sharing!(all, move |it: Handle, level: i32, name: i32| {
            Ok(Bytes::from(raw::socket_option(&*all.get(it)?, level, name)?))
        }),
    );
    natives.plain(
        "socket_set_option",
        sharing!(all, move |it: Handle, level: i32, name: i32, value: Bytes| {
            Ok(raw::set_socket_option(&*all.get(it)?, level, name, &value)?)
        }),
    );
    natives.plain("resolve", resolve);
    natives.plain(
        "adopt_session",
        sharing!(all, move |number: RawFd, user: Option<String>| {
            adopt(&all, number, user.as_deref())
        }),
    );
}
