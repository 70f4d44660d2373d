//! Knowing what the reader of standard output has taken, when that is a pipe or a socket.

#![allow(
    unsafe_code,
    reason = "no crate in use wraps the ioctl that tells what a socket has not delivered"
)]

use std::ffi::c_int;
use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::fs::{FileType, fstat};
use rustix::ioctl::{Getter, Opcode, ioctl};
use tokio::io::Interest;
use tokio::net::unix::pipe::Sender;

/// A pipe that could not be made small gives no sign when it runs empty, so it is polled this often.
const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// A socket gives no such sign either. A reader that keeps up needs about this long, which no timer of tokio's can wait.
const SHORT_PAUSE: Duration = Duration::from_micros(50);
const SHORT_PAUSES: usize = 20;
const SIOCOUTQ: Opcode = 0x5411;

pub enum Pipe {
    /// It is only waited on, and so stays blocking for the writes to standard output.
    Fifo(Sender),
    /// Node.js and ksh connect their children with socket pairs.
    Socket,
}

impl Pipe {
    /// Returns `None` if standard output is something else.
    pub fn of_stdout() -> io::Result<Option<Self>> {
        Ok(match FileType::from_raw_mode(fstat(io::stdout())?.st_mode) {
            FileType::Fifo => {
                // With room for one page, it turns writable just when it runs empty.
                _ = rustix::pipe::fcntl_setpipe_size(io::stdout(), 1);
                let copy = io::stdout().as_fd().try_clone_to_owned()?;
                Some(Self::Fifo(Sender::from_owned_fd_unchecked(copy)?))
            }
            FileType::Socket => Some(Self::Socket),
            _ => None,
        })
    }

    /// Fails if the reader leaves before it has taken everything.
    pub async fn drain(&self) -> io::Result<()> {
        match self {
            Self::Fifo(fifo) => drain_fifo(fifo).await,
            Self::Socket => drain_socket().await,
        }
    }
}

async fn drain_fifo(fifo: &Sender) -> io::Result<()> {
    let is_empty = || rustix::io::ioctl_fionread(io::stdout()).map(|unread| unread == 0);
    while !is_empty()? {
        let ready = tokio::time::timeout(POLL_INTERVAL, fifo.ready(Interest::WRITABLE)).await;
        if ready.is_ok_and(|ready| ready.is_ok_and(|it| it.is_write_closed())) && !is_empty()? {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        // This makes the next wait last until the pipe changes.
        _ = fifo.try_io(|| Err::<(), _>(io::ErrorKind::WouldBlock.into()));
    }
    Ok(())
}

async fn drain_socket() -> io::Result<()> {
    for pauses in 0.. {
        // SAFETY: On a socket, SIOCOUTQ writes one `int` and does nothing else.
        let unread = unsafe { ioctl(io::stdout(), Getter::<SIOCOUTQ, c_int>::new()) }?;
        match unread {
            0 => break,
            _ if pauses < SHORT_PAUSES => std::thread::sleep(SHORT_PAUSE),
            _ => tokio::time::sleep(POLL_INTERVAL).await,
        }
    }
    // A reader that leaves empties the queue too, and resets the connection.
    rustix::net::sockopt::socket_error(io::stdout())?.map_err(|_| io::ErrorKind::BrokenPipe.into())
}
