//! What a storage tells of itself and of its buckets.

use std::collections::BTreeMap;

use serde_json::{Value as Json, json};
use std::time::Duration;
use tokio::time::timeout;

use super::master::Master;
use super::{Storage, rows};
use crate::actors::manager::DescribeUpstream;
use crate::proto::Code;
use crate::proto::msgpack::{self, Encode, NIL};
use crate::proto::vshard::{
    BucketId, BucketStat, ChunkBuilder, Fault, Health, Info, InfoOptions, Mode, Page, Status,
    Upstream, Values,
};
use crate::sharding::{access, layout};
use crate::storage::Space;
use crate::storage::buckets::{self, Buckets, ShardIndex};
use crate::txn::Environment;

/// The reply to `bucket_collect` is built whole in memory.
const MAX_COLLECTED_SIZE: usize = 1 << 30;

/// A report does not wait for a missing quorum.
const SCHEMA_TIMEOUT: Duration = Duration::from_millis(500);

impl Storage {
    /// An outdated copy is reported as it is, so that routers find out.
    pub(super) fn stat(&self, bucket: BucketId) -> Result<Values, Fault> {
        let row = self.row(bucket)?;
        let error = access::check_status(&row, Mode::Read)
            .map_or_else(|fault| fault.encode(), |()| NIL.to_vec());
        Ok(Values::encoded([
            &BucketStat { row, is_transferring: self.is_marked(bucket) }.encode_stat()[..],
            &error,
        ]))
    }

    pub(super) fn list(&self, only: Option<BucketId>) -> Result<Values, Fault> {
        let bucket_view = self.bucket_view();
        let rows = bucket_view.buckets()?.from(only.unwrap_or(BucketId(0)));
        let rows: Vec<_> = rows.take_while(|row| only.is_none_or(|only| row.id == only)).collect();
        Ok(Values(msgpack::encoded(|out| {
            out.array(1).map(rows.len());
            rows.into_iter().fold(out, |out, row| {
                out.uint(row.id.0).raw(&BucketStat { row, is_transferring: false }.encode_info())
            })
        })))
    }

    pub(super) fn page(&self, from: BucketId, len: usize) -> Result<Page, Fault> {
        let rows: Vec<_> = self.bucket_view().buckets()?.from(from).take(len).collect();
        let next_from = rows
            .last()
            .filter(|_| rows.len() == len)
            .and_then(|last| last.id.0.checked_add(1))
            .map(BucketId);
        Ok(Page {
            buckets: rows.iter().filter(|row| row.status.is_writable()).map(|row| row.id).collect(),
            next_from,
        })
    }

    pub(super) async fn tuples_of(&self, bucket: BucketId) -> Result<Values, Fault> {
        let (row, config) = (self.row(bucket)?, self.node.config());
        access::check_status(&row, Mode::Read)?;
        let index = config.shard_index.clone();
        let spaces = self.transact(move |atomic| {
            rows::expect(atomic, bucket, Some(&row)).map(|()| rows::sharded_spaces(atomic, &index))
        });
        let mut tuples = ChunkBuilder::default();
        for space in spaces.await? {
            tuples.begin_space(&space.def.name);
            for tuple in config.shard_index.tuples(&space, bucket) {
                tuples.push(tuple.bytes());
                if tuples.size() > MAX_COLLECTED_SIZE {
                    return Err(Fault::thrown(
                        Code::MEMORY_ISSUE.error("The bucket has over 1 GiB; select it in pages"),
                    ));
                }
            }
        }
        Ok(Values::encoded([&tuples.take_data()[..]]))
    }

    pub(super) async fn sharded_spaces(&self) -> Result<impl serde::Serialize, Fault> {
        let config = self.node.config();
        let spaces = self
            .transact(move |atomic| Ok(rows::sharded_spaces(atomic, &config.shard_index)))
            .await?;
        Ok(BTreeMap::from_iter(
            spaces
                .iter()
                .map(|space| (space.def.id, json!({"id": space.def.id, "name": space.def.name}))),
        ))
    }

    async fn master_upstream(&self) -> Option<Upstream> {
        let bucket_view = self.bucket_view();
        if bucket_view.is_master {
            return Some(Upstream { status: "follow".into(), idle: 0.0, lag: 0.0 });
        }
        let appointed =
            bucket_view.shard_identity?.master.and_then(|master| self.instance_of(&master));
        let events = self.node.events.borrow().clone();
        let elected = events
            .state
            .election_state
            .leader
            .and_then(|id| events.membership.members.get(&id))
            .map(|member| member.uuid);
        let link = self.manager.send(DescribeUpstream(appointed.or(elected))).await.ok()??;
        let [idle, lag] = [link.idle, link.lag].map(Option::unwrap_or_default);
        Some(Upstream { status: link.status.to_string(), idle, lag })
    }

    /// Answers `_call info`.
    pub(super) async fn introduce(&self, options: InfoOptions) -> Result<Info, Fault> {
        let health = match options.with_health {
            true => Some(Health {
                master_upstream: Some(
                    self.master_upstream().await.unwrap_or_else(Upstream::missing),
                ),
            }),
            false => None,
        };
        let known =
            self.node.events.borrow().membership.name_of(self.node.instance()).map(str::to_owned);
        Ok(Info {
            is_master: self.bucket_view().is_master,
            name: known.or(self.node.config().instance_name.clone()),
            health,
            troubles: if options.with_troubles { self.troubles().await } else { Vec::new() },
            plan: options.with_troubles.then(|| self.node.config().balance_plan()),
        })
    }

    async fn troubles(&self) -> Vec<String> {
        let config = self.node.config();
        let spaces = timeout(SCHEMA_TIMEOUT, self.spaces()).await.into_iter().flatten().next();
        let spaces = spaces.unwrap_or_default();
        let misfits = layout::misfits(&spaces, &config.shard_index).into_iter();
        let misfits = misfits.chain(strays(&spaces, &config.shard_index));
        let reason =
            self.node.events.borrow().reason.clone().filter(|_| self.bucket_view().is_master);
        let read_only = reason.map(|reason| format!("it is the master, but read-only: {reason}"));
        read_only.into_iter().chain(self.services.troubles()).chain(misfits).collect()
    }

    /// Answers `vshard.storage.info`.
    pub(super) async fn describe(&self, with_services: bool) -> Result<Json, Fault> {
        let (bucket_view, config) = (self.bucket_view(), self.node.config());
        let (shard_identity, key) =
            (bucket_view.shard_identity()?, config.identification_mode.field());
        let count =
            |status| bucket_view.buckets().map_or(0, |buckets| buckets.with_status(status).count());
        let mut alerts: Vec<_> = self
            .troubles()
            .await
            .into_iter()
            .map(|trouble| ("SERVICE_IS_STUCK".to_owned(), trouble))
            .collect();
        let replication = match self.master_upstream().await.unwrap_or_else(Upstream::missing) {
            _ if bucket_view.is_master => json!({"status": "master"}),
            Upstream { status, lag, .. } if status == "follow" => {
                json!({"status": status, "lag": lag})
            }
            Upstream { status, idle, .. } => {
                let fault = Fault::unreachable_master(&shard_identity.set, &status);
                alerts.push((fault.name().into(), fault.to_string()));
                json!({"status": status, "idle": idle})
            }
        };
        let disabled =
            bucket_view.buckets().and_then(|_| self.sharder_state.borrow().check_enabled()).err();
        alerts.extend(disabled.iter().map(|fault| (fault.name().into(), fault.to_string())));
        let sets = config.sharding.sets.iter().map(|(id, set)| {
            let master = match set.master() {
                Some(master) => {
                    json!({"uri": set.members[master].address.to_string(), key: master})
                }
                None => json!(if set.is_elective { "auto" } else { "missing" }),
            };
            (id.as_str().to_owned(), json!({key: id, "master": master}))
        });
        let own = config.sharding.members().find(|(_, id, _)| **id == shard_identity.member);
        let mut info = json!({
            "replicasets": serde_json::Map::from_iter(sets),
            "bucket": {
                "total": bucket_view.buckets().map_or(0, |buckets| buckets.len()),
                "active": count(Status::Active) + count(Status::Pinned),
                "pinned": count(Status::Pinned),
                "readonly": count(Status::Readonly),
                "sending": count(Status::Sending),
                "receiving": count(Status::Receiving),
                "garbage": count(Status::Sent) + count(Status::Garbage),
            },
            "replication": replication,
            "status": if alerts.is_empty() { 0 } else { 2 },
            "alerts": alerts,
            "uri": own.map(|(.., member)| member.address.to_string()),
            "identification_mode": config.identification_mode.name(),
            "is_enabled": disabled.is_none(),
        });
        if config.sharding.sets.get(&shard_identity.set).is_some_and(|set| set.is_locked) {
            info["bucket"]["lock"] = true.into();
        }
        if with_services {
            info["services"] = json!(self.services.running());
        }
        Ok(info)
    }
}

/// A problem for each space with tuples that no router can reach, since their bucket is elsewhere.
fn strays(spaces: &[Space], index: &ShardIndex) -> Vec<String> {
    let buckets = spaces.iter().find(|space| space.def.name == buckets::NAME).and_then(Buckets::of);
    // Before the bootstrap no tuple has its bucket yet.
    let Some(buckets) = buckets.filter(|buckets| buckets.len() > 0) else { return Vec::new() };
    let describe = |space: &Space| {
        let is_here = |id: &Vec<u8>| {
            msgpack::deserialize::<f64>(id)
                .is_ok_and(|id| id.fract() == 0.0 && buckets.get(BucketId(id as u32)).is_some())
        };
        let mut absent = index.buckets_in(space).filter(|id| !is_here(id));
        let first = absent.next()?;
        Some(format!(
            "the space {:?} has tuples of {} buckets that are not here, such as {}; write them through a router with the right bucket id, then delete them here",
            space.def.name,
            1 + absent.count(),
            msgpack::Preview(&first)
        ))
    };
    spaces.iter().filter_map(describe).collect()
}

impl Master {
    /// Answers `recovery_bucket_stat`. A transfer that has just given up may have left a change of the row pending.
    pub(super) async fn bucket_stat(&self, bucket: BucketId) -> Result<Values, Fault> {
        let was_marked = self.is_marked(bucket);
        self.while_master(self.flush()).await?;
        let is_transferring = was_marked || self.is_marked(bucket);
        let seen = self
            .bucket_view()
            .buckets()?
            .get(bucket)
            .map(|row| BucketStat { row, is_transferring }.encode_brief());
        Ok(Values::encoded(seen.as_deref()))
    }
}
