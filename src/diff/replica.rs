//! A copy of a live node's data, taken as an anonymous replica does.

use std::time::{Duration, Instant};

use crate::client::Remote;
use crate::client::log_reader::LogReader;
use crate::config::Address;
use crate::proto::replication::{Attach, Join, Subscribe};
use crate::proto::{Code, InstanceUuid, ReplicasetUuid, Result, Rows, Vclock};
use crate::replication::join::{self, JoinFailure, Tuples};
use crate::storage::{Database, Selection, Visibility};

/// For a node that has the rows, and is searching its log for them.
const TIMEOUT: Duration = Duration::from_secs(60);
/// While no row comes, the wait for one is reviewed this often.
const REVIEW_INTERVAL: Duration = Duration::from_millis(20);

pub struct Replica {
    pub database: Database,
    pub address: Address,
    /// The subscription takes this.
    remote: Option<Remote>,
    instance: InstanceUuid,
}

impl Replica {
    pub async fn fetch(address: &Address) -> Result<Self> {
        Self::fetch_only(address, Selection::default()).await
    }

    /// The tuples of the other spaces still come, but are not kept.
    pub async fn fetch_only(address: &Address, selection: Selection) -> Result<Self> {
        let instance = InstanceUuid::random();
        let mut remote = Remote::logged_in(address, join::TIMEOUT).await?;
        let reply =
            remote.request(|out| Attach::Fetch(Join::by(instance, None)).encode(out)).await?;
        let (mut tuples, inbox) =
            (Tuples::begin(&reply, address, selection)?, &mut remote.connection.inbox);
        while join::read_stage(&mut inbox.buffer, |row| tuples.add(row))
            .map_err(JoinFailure::into_error)?
            .is_continue()
        {
            tuples.show_progress();
            inbox.fill(join::TIMEOUT).await?;
        }
        let database = tuples.finish(instance)?.database;
        Ok(Self { database, address: address.clone(), remote: Some(remote), instance })
    }

    pub fn vclock(&self) -> &Vclock {
        self.database.vclock(Visibility::Latest)
    }

    pub fn replicaset(&self) -> Option<ReplicasetUuid> {
        self.database.membership(Visibility::Latest).replicaset
    }

    /// Applies the node's own log up to `goal` and no further. Stops short if the node itself gets no
    /// nearer for as long as `wait`.
    pub async fn advance_to(&mut self, goal: &Vclock, wait: Duration) -> Result<()> {
        let Some(remote) = self.remote.take().filter(|_| !self.vclock().covers(goal)) else {
            return Ok(());
        };
        let request = Subscribe::of_reader(self.replicaset(), self.instance, self.vclock().clone());
        let dialect = remote.greeting.version.into();
        let (mut log, _) = LogReader::subscribe(remote, &request, TIMEOUT).await?;
        let mut progressed = Instant::now();
        loop {
            let (whole, taken) = log.take(|row| row.lsn <= goal.get(row.origin));
            taken?;
            if !whole.is_empty() {
                self.database.replay(&whole.statements(), dialect, |_, error| Err(error))?;
                self.database.settle();
                progressed = Instant::now();
            }
            if self.vclock().covers(goal)
                || progressed.elapsed() >= wait
                    && !self.is_behind_node(goal, &log.unfinished).await?
            {
                return Ok(());
            }
            if progressed.elapsed() >= wait + TIMEOUT {
                return Err(Code::TIMEOUT.error("the node does not send the rows of its log"));
            }
            log.reach(self.vclock());
            match log.inbox.fill(REVIEW_INTERVAL).await {
                Err(silence) if silence.code == Code::TIMEOUT => {}
                filled => filled?,
            }
        }
    }

    /// On diverged nodes `goal` may lie inside a transaction, whose start is then `unfinished` for good.
    async fn is_behind_node(&self, goal: &Vclock, unfinished: &Rows) -> Result<bool> {
        let node = Remote::greeted(&self.address, TIMEOUT).await?.ballot().await?.vclock;
        let is_behind =
            goal.components().any(|(id, lsn)| lsn.min(node.get(id)) > self.vclock().get(id));
        Ok(is_behind && unfinished.is_empty())
    }
}
