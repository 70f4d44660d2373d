//! A second thread for a relay, for the reading that may take long.
//!
//! The runtime's own blocking threads would not do. Whoever ends the relay would wait for them, on a
//! hung disk for ever, and a failure to start one is a panic.

use std::sync::mpsc;
use std::{io, thread};

use tokio::sync::oneshot;

type Job = Box<dyn FnOnce() + Send>;

/// Once it is dropped, the thread ends after its present job.
pub struct Worker(mpsc::Sender<Job>);

impl Worker {
    pub fn start() -> io::Result<Self> {
        let (sender, jobs) = mpsc::channel::<Job>();
        let work = move || jobs.into_iter().for_each(|job| job());
        thread::Builder::new().name("relay-reader".into()).spawn(work)?;
        Ok(Self(sender))
    }

    /// A panic in `job` becomes the caller's.
    pub async fn run<T: Send + 'static>(&self, job: impl FnOnce() -> T + Send + 'static) -> T {
        let (reply, result) = oneshot::channel();
        _ = self.0.send(Box::new(move || _ = reply.send(job())));
        result.await.expect("a relay's reading does not panic")
    }
}
