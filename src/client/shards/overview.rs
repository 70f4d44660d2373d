//! Asking the masters for all their buckets.

use std::sync::Arc;
use std::time::Duration;

use super::{Cluster, Line, Request, Set};
use crate::proto::msgpack::{self, Malformed};
use crate::proto::vshard::{Bucket, Fault, InfoOptions, Sighting, Values};
use crate::sharding::overview::{Account, Accounts, Overview};

const PATIENCE: Duration = Duration::from_secs(3);

/// From a reply to `buckets_info`. Lua may send a map whose keys run from 1 as an array.
pub fn rows_of(reply: &Values) -> Result<Vec<Bucket>, Malformed> {
    let rows = msgpack::pairs(reply.raw(0)).map(|(_, row)| row).chain(msgpack::items(reply.raw(0)));
    rows.filter(|row| *row != msgpack::NIL).map(|row| Ok(Sighting::decode(row)?.row)).collect()
}

impl Set {
    pub async fn rows(&self, patience: Duration) -> Result<(Vec<Bucket>, Line), Fault> {
        let (reply, line) =
            self.call_master(&Request::storage("buckets_info", &[(); 0]), patience).await?;
        Ok((rows_of(&reply)?, line))
    }

    async fn account(self: Arc<Self>) -> Result<Account, Fault> {
        // What is known of the master may be old, and a replica would answer just as well.
        self.known_master().inspect(|master| self.learn(master, false));
        let master = self.master().await?;
        let info = master
            .info(InfoOptions { with_troubles: true, ..Default::default() }, PATIENCE)
            .await?;
        let (rows, line) = self.rows(PATIENCE).await?;
        match info.is_master {
            true => Ok(Account { master: line.member, rows, troubles: info.troubles }),
            false => Err(Fault::non_master(&master.id, &self.id, None)),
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
