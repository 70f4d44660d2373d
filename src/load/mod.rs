//! Putting load on any IPROTO server, checking its replies and measuring them.

mod driver;
mod lag;
mod report;
mod rows;
mod space;
mod wire;
mod workload;

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;

use crate::client::Remote;
use crate::config::Address;
use crate::proto::{self, Code, SpaceId};
use driver::Driver;
use lag::Replica;
use report::Tally;
use workload::Requests;

pub use report::{Lag, Latency, Report};
pub use rows::{Layout, Rows};
pub use workload::{Length, Mix, Operation, Workload};

/// Why a load ended without a result.
#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    /// What was asked for makes no sense.
    #[error("{0}")]
    Request(String),
    /// The server could not be reached, or refused.
    #[error("{address}: cannot {action}: {source}{}", remedy(source))]
    Server {
        /// The address has no login in it.
        address: String,
        /// What was tried.
        action: &'static str,
        /// What came of it.
        source: proto::Error,
    },
    /// The server answered, but not with what it must.
    #[error("{address}: wrong reply: {problem}")]
    Reply {
        /// The address has no login in it.
        address: String,
        /// What was expected, and what came.
        problem: String,
    },
}

fn remedy(error: &proto::Error) -> &'static str {
    match error.code {
        Code::ACCESS_DENIED | Code::CREDS_MISMATCH | Code::NO_SUCH_USER => {
            "; give user:password@ in the address, for a user who may create, read and write spaces"
        }
        Code::READONLY => "; load a writable member, or only read here, with --no-fill",
        Code::MEMORY_ISSUE => "; raise the server's memtx_memory, or use fewer --rows",
        Code::TIMEOUT => "; raise --timeout if the server is only slow",
        _ => "",
    }
}

type Result<T> = std::result::Result<T, LoadError>;

/// A server, and how long to wait for it at most.
#[derive(Clone)]
struct Server {
    address: Address,
    time_limit: Duration,
}

impl Server {
    fn new(address: &str, time_limit: Duration) -> Result<Self> {
        let invalid = |problem| LoadError::Request(format!("an address is invalid: {problem}"));
        Ok(Self { address: address.parse().map_err(invalid)?, time_limit })
    }

    async fn connect(&self) -> Result<Remote> {
        Remote::logged_in(&self.address, self.time_limit).await.map_err(self.cannot("connect"))
    }

    fn cannot<E: Into<proto::Error>>(&self, action: &'static str) -> impl Fn(E) -> LoadError {
        move |error| LoadError::Server { address: self.name(), action, source: error.into() }
    }

    fn wrong(&self, problem: impl Into<String>) -> LoadError {
        LoadError::Reply { address: self.name(), problem: problem.into() }
    }

    fn name(&self) -> String {
        self.address.endpoint.to_string()
    }
}

/// What another task sees of a run, and how it ends one early.
#[derive(Default)]
pub struct Progress {
    answered: AtomicU64,
    is_stopped: AtomicBool,
}

impl Progress {
    /// How many requests have been answered.
    pub fn answered(&self) -> u64 {
        self.answered.load(Ordering::Relaxed)
    }

    /// No more requests fall due. Those that have still count.
    pub fn stop(&self) {
        self.is_stopped.store(true, Ordering::Relaxed);
    }

    /// Whether [`stop`](Self::stop) has been called.
    pub fn is_stopped(&self) -> bool {
        self.is_stopped.load(Ordering::Relaxed)
    }
}

/// A space on a server, to which loads can be applied.
pub struct Target {
    server: Server,
    replicas: Vec<Server>,
    space: SpaceId,
    rows: Rows,
}

impl Target {
    /// Finds the space `name`, or if `is_fresh` creates it anew. One that no such load made is refused.
    pub async fn open(
        address: &str,
        name: &str,
        rows: Rows,
        is_fresh: bool,
        time_limit: Duration,
    ) -> Result<Self> {
        let server = Server::new(address, time_limit)?;
        let space = space::find_or_create(&server, name, rows.layout, is_fresh).await?;
        Ok(Self { server, replicas: Vec::new(), space, rows })
    }

    /// Reports this replica's lag from now on. Without a login or TLS of its own, it gets the server's.
    pub fn watch_replica(&mut self, address: &str) -> Result<()> {
        let mut replica = Server::new(address, self.server.time_limit)?;
        replica.address.login = replica.address.login.or(self.server.address.login.clone());
        replica.address.tls = replica.address.tls.or(self.server.address.tls.clone());
        self.replicas.push(replica);
        Ok(())
    }

    /// Removes the space.
    pub async fn drop_space(self) -> Result<()> {
        space::remove(&self.server, self.space, self.rows.layout).await
    }

    /// Applies `workload`, and then waits for the replicas to catch up.
    pub async fn run(&self, workload: &Workload, progress: &Arc<Progress>) -> Result<Report> {
        let replicas = self.replicas.iter().map(|replica| Replica::open(self, replica));
        let mut replicas = try_join_all(replicas).await?;
        let (mut drivers, keys) = (Vec::new(), workload.keys_to_check(&self.rows));
        for share in workload.shares() {
            let requests =
                Requests::new(workload, share, self.space, self.rows.clone(), keys.clone());
            drivers.push(Driver::connect(&self.server, workload, share, requests).await?);
        }

        let started = Instant::now();
        let mut load = pin!(try_join_all(drivers.into_iter().map(|driver| {
            let progress = progress.clone();
            let thread = tokio::task::spawn_blocking(move || driver.run(started, &progress));
            async {
                thread.await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
            }
        })));
        let watching = async {
            try_join_all(replicas.iter_mut().map(Replica::watch)).await?;
            std::future::pending().await
        };
        let tallies = tokio::select! {
            tallies = &mut load => tallies,
            failure = watching => failure,
        };
        let tally: Tally = tallies.inspect_err(|_| progress.stop())?.into_iter().sum();
        let elapsed = started.elapsed();
        let lags = try_join_all(replicas.into_iter().map(Replica::finish)).await?;
        Ok(Report::new(tally, elapsed, lags))
    }
}
