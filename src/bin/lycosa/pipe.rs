//! Knowing what the reader of standard output has taken, when that is a pipe.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::fs::{FileType, fstat};
use tokio::io::Interest;
use tokio::net::unix::pipe::Sender;

/// For a pipe that could not be made small, and so gives no sign when it runs empty.
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// It is only waited on, and so stays blocking for the writes to standard output.
pub struct Pipe(Sender);

impl Pipe {
    /// `None` if standard output is something else.
    pub fn of_stdout() -> io::Result<Option<Self>> {
        if FileType::from_raw_mode(fstat(io::stdout())?.st_mode) != FileType::Fifo {
            return Ok(None);
        }
        // With room for one page, it turns writable just when it runs empty.
        _ = rustix::pipe::fcntl_setpipe_size(io::stdout(), 1);
        Sender::from_owned_fd_unchecked(io::stdout().as_fd().try_clone_to_owned()?)
            .map(Self)
            .map(Some)
    }

    fn is_empty(&self) -> io::Result<bool> {
        Ok(rustix::io::ioctl_fionread(io::stdout())? == 0)
    }

    /// Fails if the reader leaves before it has taken everything.
    pub async fn drain(&self) -> io::Result<()> {
        while !self.is_empty()? {
            let ready = tokio::time::timeout(POLL_INTERVAL, self.0.ready(Interest::WRITABLE)).await;
            if ready.is_ok_and(|ready| ready.is_ok_and(|it| it.is_write_closed()))
                && !self.is_empty()?
            {
                return Err(io::ErrorKind::BrokenPipe.into());
            }
            // This makes the next wait last until the pipe changes.
            _ = self.0.try_io(|| Err::<(), _>(io::ErrorKind::WouldBlock.into()));
        }
        Ok(())
    }
}
