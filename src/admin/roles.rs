//! Changing which member writes, and recording in `_schema` those that are to write no longer.

use std::collections::BTreeSet;

use serde_json::{Map, Value as Json, json};
use tracing::warn;

use super::{Session, Target, invalid};
use crate::proto::msgpack;
use crate::proto::status::{Link, LinkStatus, Member};
use crate::proto::{InstanceUuid, Lsn};
use crate::replication::overview::Answer;
use crate::storage::schema::FORMER_MASTER;
use crate::typed::Result;

const SCHEMA: &str = "_schema";

fn key(uuid: InstanceUuid) -> String {
    format!("{FORMER_MASTER}{uuid}")
}

impl Session {
    /// Such a lycosa node stays read-only, and such a Tarantool is a problem in the status if it takes writes.
    pub(super) async fn record_former_master(&mut self, uuid: InstanceUuid) -> bool {
        let recorded = self.put(SCHEMA, msgpack::serialize(&(key(uuid), uuid)), true).await;
        let complain = |error: &_| {
            warn!(
                "cannot record that {uuid} is the master no longer: {error}; see that it restarts read-only"
            )
        };
        recorded.inspect_err(complain).is_ok()
    }

    /// This follows when a node has just been made writable. A lycosa node does this by itself.
    pub(super) async fn reinstate(&mut self, node: &Answer) {
        let uuid = node.info.uuid;
        if !node.is_lycosa() && self.former_masters().await.contains(&uuid) {
            let key = msgpack::serialize(&key(uuid));
            if let Err(error) = self.delete((SCHEMA, None), &key).await {
                warn!("cannot record that {} is a master again: {error}", node.address);
            }
        }
    }

    /// What lycosa has in its `box.info`. It is empty if the user may not read `_schema`.
    pub(super) async fn former_masters(&mut self) -> BTreeSet<InstanceUuid> {
        let rows = self.select_json((SCHEMA, None), &json!([])).await.unwrap_or_default();
        let is_record =
            |row: &&Json| row[0].as_str().is_some_and(|key| key.starts_with(FORMER_MASTER));
        rows.iter().filter(is_record).filter_map(|row| row[1].as_str()?.parse().ok()).collect()
    }
}

/// The members that have written rows, and that `replica` follows in vain.
fn lost_masters(replica: &Answer) -> impl Iterator<Item = &Member> {
    let is_governed = replica.has_elections() || replica.queue_owner().is_some();
    let takes_over = replica.info.ro && !is_governed && replica.info.sharding.is_none();
    replica.members().filter(move |member| {
        takes_over
            && member.lsn > Lsn(0)
            && member.upstream.as_ref().is_some_and(|link| link.status == LinkStatus::Disconnected)
            && !member.downstream.as_ref().is_some_and(Link::works)
            && !replica.is_former_master(member.uuid)
    })
}

impl Target {
    /// Changes live options. A replica that is made writable takes the place of the masters that it has
    /// lost, whose ids are returned. Tarantool would not record that by itself.
    pub async fn configure(&self, options: Map<String, Json>) -> Result<Vec<u64>> {
        let mut session = self.open().await?;
        let before = match options.get("read_only") {
            Some(Json::Bool(false) | Json::Null) => self.answer().await.ok(),
            _ => None,
        };
        session.call_json("box.cfg", &[options.into()]).await?;
        let mut replaced = Vec::new();
        if let Some(before) = before {
            session.reinstate(&before).await;
            for member in lost_masters(&before) {
                if before.is_lycosa() || session.record_former_master(member.uuid).await {
                    replaced.push(member.id.get().into());
                }
            }
        }
        Ok(replaced)
    }

    /// Tarantool would take the queue even if it is read-only, and then nobody could write.
    pub async fn promote(&self) -> Result<()> {
        let mut session = self.open().await?;
        let ballot = session.remote.ballot().await?;
        if !ballot.is_lycosa && ballot.is_configured_read_only {
            return Err(invalid(format!(
                "{} is read-only, so nobody could write once it is promoted; set read_only=false first",
                self.label
            )));
        }
        session.call_json("box.ctl.promote", &[]).await.map(drop)
    }
}
