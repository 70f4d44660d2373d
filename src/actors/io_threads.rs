//! The threads on which Sessions run. Each is started when a connection first needs it.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::threads::Thread;
use crate::client::socket::{self, Detached, Plain};

/// Its clones have the same threads.
#[derive(Clone)]
pub struct IoThreads {
    pool: Arc<Mutex<Pool>>,
    connections: Arc<AtomicUsize>,
}

struct Pool {
    /// Each has a token, with a clone for each of its connections.
    threads: Vec<(Thread, Arc<()>)>,
    limit: usize,
}

/// A connection is counted for as long as it has this.
pub struct Seat {
    connections: Arc<AtomicUsize>,
    /// There is none on the Store's thread.
    token: Option<Arc<()>>,
}

impl Seat {
    pub fn is_on_io_thread(&self) -> bool {
        self.token.is_some()
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.connections.fetch_sub(1, Ordering::SeqCst);
    }
}

impl IoThreads {
    pub fn up_to(limit: usize) -> Self {
        let pool = Mutex::new(Pool { threads: Vec::new(), limit });
        Self { pool: pool.into(), connections: Arc::default() }
    }

    /// This counts those on the Store's thread too.
    pub fn connections(&self) -> usize {
        self.connections.load(Ordering::SeqCst)
    }

    /// Counts a connection that stays on the Store's thread.
    pub fn seat(&self) -> Seat {
        self.connections.fetch_add(1, Ordering::SeqCst);
        Seat { connections: self.connections.clone(), token: None }
    }

    fn pool(&self) -> MutexGuard<'_, Pool> {
        self.pool.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Moves a socket to the thread with the fewest, and has `serve` take it there. Without threads, it stays on this one.
    pub fn serve(
        &self,
        plain: Plain,
        serve: impl FnOnce(io::Result<Plain>, Seat) + Send + 'static,
    ) {
        let (mut pool, mut seat) = (self.pool(), self.seat());
        let Some((thread, token)) = pool.choose() else {
            drop(pool);
            return serve(Ok(plain), seat);
        };
        seat.token = Some(token.clone());
        let detached = Detached::new(plain.into());
        thread.run(|| serve(detached.and_then(|it| socket::attach(it.plain)), seat));
    }

    /// Ends the threads with their connections, and waits for them.
    pub fn stop(&self) {
        let stopped = std::mem::replace(&mut *self.pool(), Pool { threads: Vec::new(), limit: 0 });
        drop(stopped);
    }
}

impl Pool {
    fn choose(&mut self) -> Option<&(Thread, Arc<()>)> {
        let connections = |(_, token): &&(_, Arc<()>)| Arc::strong_count(token) - 1;
        if self.threads.len() < self.limit && self.threads.iter().all(|it| connections(&it) > 0) {
            // While threads or descriptors are short, the others have to do.
            self.threads.extend(Thread::start("io").map(|thread| (thread, Arc::default())));
        }
        self.threads.iter().min_by_key(connections)
    }
}
