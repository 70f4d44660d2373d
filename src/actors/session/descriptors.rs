//! Keeping the last of the process's file descriptors for the node itself.
//!
//! The kernel always gives out the lowest free number, so a high one shows that the table is full below it.
//! That counts all that is open, other nodes' and the host's files included, without keeping any books.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use rustix::process::{Resource, getrlimit};
use tokio::net::{TcpStream, UnixStream};
use tokio_util::either::Either;

use crate::client::socket::{Detached, Plain};
use crate::config::Config;

/// This many descriptors are kept for xlogs, snapshots, links to peers, relays and the control socket.
const RESERVE: usize = 128;
/// The part of it that no relay may begin in. Each takes a few.
const RESERVE_FOR_FILES: usize = 48;
/// Further ones wait in the socket's backlog.
pub const MAX_HTTP_CONNECTIONS: usize = 256;

/// It is read each time, since an operator may raise it on a running process.
pub fn limit() -> usize {
    getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize)
}

/// The first number that a client's connection may not have.
fn first_reserved(limit: usize, config: &Config) -> usize {
    let http = if config.http_listen.is_some() { MAX_HTTP_CONNECTIONS } else { 0 };
    limit - RESERVE.min(limit / 4) - http.min(limit / 4)
}

fn number(plain: &Plain) -> usize {
    match plain {
        Either::Left(stream) => stream.as_raw_fd() as usize,
        Either::Right(stream) => stream.as_raw_fd() as usize,
    }
}

pub fn is_reserved(plain: &Plain, config: &Config) -> bool {
    number(plain) >= first_reserved(limit(), config)
}

/// Moves a socket to the lowest free number.
pub fn renumber(plain: Plain) -> io::Result<Plain> {
    Ok(match plain {
        Either::Left(stream) => Either::Left(TcpStream::from_std(stream.into_std()?.try_clone()?)?),
        Either::Right(stream) => {
            Either::Right(UnixStream::from_std(stream.into_std()?.try_clone()?)?)
        }
    })
}

pub fn has_room_for_relay(socket: &Detached) -> bool {
    let lowest = match &socket.plain {
        Either::Left(stream) => stream.as_fd().try_clone_to_owned(),
        Either::Right(stream) => stream.as_fd().try_clone_to_owned(),
    };
    let limit = limit();
    lowest.is_ok_and(|lowest| {
        (lowest.as_raw_fd() as usize) < limit - RESERVE_FOR_FILES.min(limit / 8)
    })
}
