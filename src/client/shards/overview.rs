//! Asking the masters for all their buckets.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join_all, select_ok};
use tokio::time::Instant;

use super::{Cluster, Peer, Set, StorageCall};
use crate::proto::msgpack::{self, Malformed};
use crate::proto::vshard::{Bucket, BucketStat, Fault, InfoOptions, MemberId, Values};
use crate::sharding::overview::{Account, Accounts, Overview};

const TIMEOUT: Duration = Duration::from_secs(3);
const REPLICA_TIMEOUT: Duration = Duration::from_secs(1);

/// Parses a reply to `buckets_info`. Lua may send a map whose keys run from 1 as an array.
pub fn rows_of(reply: &Values) -> Result<Vec<Bucket>, Malformed> {
    let rows = msgpack::pairs(reply.raw(0)).map(|(_, row)| row).chain(msgpack::items(reply.raw(0)));
    rows.filter(|row| *row != msgpack::NIL).map(|row| Ok(BucketStat::decode(row)?.row)).collect()
}

fn all_rows() -> StorageCall {
    StorageCall::storage("buckets_info", &[(); 0])
}

impl Set {
    /// Asks the master, or while there is none, any member.
    pub async fn rows(&self, time_limit: Duration) -> Result<Vec<Bucket>, Fault> {
        let (request, deadline) = (&all_rows(), Instant::now() + time_limit);
        let reply = match self.call_master(request, time_limit / 2).await {
            Ok((reply, _)) => reply,
            Err(_) => {
                let calls = self
                    .peers
                    .iter()
                    .map(|peer| Box::pin(peer.call(request, deadline - Instant::now())));
                select_ok(calls).await?.0
            }
        };
        Ok(rows_of(&reply)?)
    }

    /// Gives the other members that take themselves for the master, and those that do not answer.
    async fn look_at_others(&self, master: &Peer) -> (Vec<MemberId>, Vec<(MemberId, Fault)>) {
        let others: Vec<_> = self.peers.iter().filter(|peer| peer.id != master.id).collect();
        let answers: Vec<_> =
            others.iter().map(|peer| peer.info(InfoOptions::default(), REPLICA_TIMEOUT)).collect();
        let (mut rivals, mut absent) = (Vec::new(), Vec::new());
        for (peer, answer) in others.iter().zip(join_all(answers).await) {
            match answer {
                Ok(info) => rivals.extend(info.is_master.then(|| peer.id.clone())),
                Err(fault) => absent.push((peer.id.clone(), fault)),
            }
        }
        (rivals, absent)
    }

    async fn account(self: Arc<Self>) -> Result<Account, Fault> {
        let (mut master, mut has_retried) = (self.master().await?, false);
        loop {
            let info = master
                .info(InfoOptions { with_troubles: true, ..Default::default() }, TIMEOUT)
                .await;
            // What was known of the master may be old, and a replica would answer just as well.
            self.learn(&master, info.as_ref().ok().map(|info| info.is_master));
            let fault = match info {
                Ok(info) if info.is_master => {
                    let rows = rows_of(&master.call(&all_rows(), TIMEOUT).await?)?;
                    let spaces = master.line().await?.spaces(TIMEOUT).await?;
                    let (rivals, absent) = self.look_at_others(&master).await;
                    let schema = match info.plan {
                        Some(_) => self.schema_state(false).await.ok(),
                        None => None,
                    };
                    return Ok(Account {
                        master: master.id.clone(),
                        rivals,
                        absent,
                        schema,
                        rows,
                        spaces,
                        plan: info.plan,
                        troubles: info.troubles,
                    });
                }
                Ok(_) => Fault::non_master(&master.id, &self.id, None),
                Err(fault) => fault,
            };
            let tried = std::mem::replace(&mut master, self.master().await?);
            if tried.id == master.id || std::mem::replace(&mut has_retried, true) {
                return Err(fault);
            }
        }
    }
}

impl Cluster {
    pub async fn overview(&self) -> Overview {
        let earlier: Accounts = self.for_each(None, Set::account).await;
        let again = |set: Arc<Set>| {
            let failure = earlier.get(&set.id).and_then(|account| account.as_ref().err()).cloned();
            async { if let Some(fault) = failure { Err(fault) } else { set.account().await } }
        };
        Overview::new(&self.config, &earlier, &self.for_each(None, again).await)
    }
}
