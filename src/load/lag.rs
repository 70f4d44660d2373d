//! Measuring how far a replica is behind, from the vclocks in ballots. That writes nothing, compares
//! no two machines' clocks, and is the same for lycosa and Tarantool.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use super::report::{Durations, Lag};
use super::{LoadError, Result, Server, Target, space};
use crate::client::Remote;
use crate::proto::{ReplicaId, Vclock};

/// How often the server's position is noted. A slow replica does not make that rarer.
const MARK_INTERVAL: Duration = Duration::from_millis(20);
/// How often a replica that is behind is asked, and so how exact the delays are.
const POLL_INTERVAL: Duration = Duration::from_millis(1);

pub struct Replica<'a> {
    target: &'a Target,
    replica: &'a Server,
    /// The server's positions that the replica has not been seen at, oldest first.
    marks: VecDeque<(Instant, Vclock)>,
    /// The sum of the replica's vclock, and since when it has had that or had nothing to fetch.
    standing: (u64, Instant),
    delays: Durations,
    max_rows: u64,
}

/// A connection to the server, and one to the replica.
struct Probe(Remote, Remote);

impl<'a> Replica<'a> {
    /// Waits until `replica` has caught up, and checks that it follows the server at all.
    pub async fn open(target: &'a Target, replica: &'a Server) -> Result<Self> {
        let fresh = || Self {
            target,
            replica,
            marks: VecDeque::new(),
            standing: (0, Instant::now()),
            delays: Durations::default(),
            max_rows: 0,
        };
        fresh().finish().await?;
        match space::exists(replica, target.space).await? {
            true => Ok(fresh()),
            false => Err(fresh().is_not_following("lacks the space")),
        }
    }

    fn is_not_following(&self, symptom: &str) -> LoadError {
        let (replica, server) = (self.replica.name(), self.target.server.name());
        LoadError::Request(format!("the replica {replica} {symptom}; does it follow {server}?"))
    }

    async fn probe(&self) -> Result<Probe> {
        Ok(Probe(self.target.server.connect().await?, self.replica.connect().await?))
    }

    /// Takes samples until it is dropped.
    pub async fn watch(&mut self) -> Result<Infallible> {
        let mut probe = self.probe().await?;
        loop {
            let next_mark = Instant::now() + MARK_INTERVAL;
            self.mark(&mut probe).await?;
            while !self.poll(&mut probe).await? && Instant::now() < next_mark {
                tokio::time::sleep(POLL_INTERVAL).await;
            }
            tokio::time::sleep_until(next_mark.into()).await;
        }
    }

    pub async fn finish(mut self) -> Result<Lag> {
        let started = Instant::now();
        let mut probe = self.probe().await?;
        self.mark(&mut probe).await?;
        while !self.poll(&mut probe).await? {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        Ok(Lag {
            address: self.replica.name(),
            delay: self.delays.summary(),
            max_rows: self.max_rows,
            catch_up_seconds: started.elapsed().as_secs_f64(),
        })
    }

    async fn mark(&mut self, Probe(server, _): &mut Probe) -> Result<()> {
        let ballot =
            server.ballot().await.map_err(self.target.server.cannot("read its position"))?;
        if self.marks.is_empty() {
            self.standing.1 = Instant::now();
        }
        self.marks.push_back((Instant::now(), ballot.vclock));
        Ok(())
    }

    /// Returns whether the replica has reached every mark.
    async fn poll(&mut self, Probe(_, replica): &mut Probe) -> Result<bool> {
        let held = replica.ballot().await.map_err(self.replica.cannot("read its position"))?.vclock;
        if let Some((_, newest)) = self.marks.back() {
            let lacks = |id| newest.get(id).0.saturating_sub(held.get(id).0);
            self.max_rows = self.max_rows.max(ReplicaId::members().map(lacks).sum());
        }
        while let Some((since, _)) = self.marks.pop_front_if(|(_, mark)| held.covers(mark)) {
            self.delays.record(since.elapsed());
        }
        if held.signature() != self.standing.0 {
            self.standing = (held.signature(), Instant::now());
        }
        let time_limit = self.replica.time_limit;
        if !self.marks.is_empty() && self.standing.1.elapsed() > time_limit {
            return Err(
                self.is_not_following(&format!("is behind, and has not moved for {time_limit:?}"))
            );
        }
        Ok(self.marks.is_empty())
    }
}
