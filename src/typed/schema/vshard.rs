//! What a storage's master creates, in the form that vshard gives it.

use super::{Grant, IndexSchema, Schema, SpaceSchema, Subject, Type, User};
use crate::config::{Config, Identification, ShardIdentity};
use crate::proto::msgpack::{self, Encode, encoded};
use crate::proto::{Code, Dml, Write};
use crate::storage::buckets;
use crate::storage::schema::{Privileges, is_instance_name, system};
use crate::typed::{Result, Transaction};

const VERSION_KEY: &str = "vshard_version";
const VERSION: [u8; 4] = [0, 1, 41, 0];
/// Those that routers and other storages call.
const FUNCTIONS: [&str; 14] = [
    "_call",
    "bucket_collect",
    "bucket_force_create",
    "bucket_force_drop",
    "bucket_recv",
    "bucket_send",
    "bucket_stat",
    "buckets_count",
    "buckets_discovery",
    "buckets_info",
    "call",
    "rebalancer_apply_routes",
    "rebalancer_request_state",
    "sync",
];

impl Transaction<'_> {
    /// Writes nothing if all is there. The user of `uri` gets the password that stands there, or nobody
    /// with this configuration could log in.
    pub(crate) fn declare_storage(
        &mut self,
        config: &Config,
        shard_identity: &ShardIdentity,
    ) -> Result<()> {
        let existing = self.existing()?;
        let space = SpaceSchema {
            primary: Some(IndexSchema::new("pk", true, ["id"])),
            ..SpaceSchema::new(buckets::NAME)
        };
        let space = space.field("id", Type::Unsigned).field("status", Type::String);
        let space = space.optional("destination", Type::String).optional("opts", Type::Map);
        let mut schema = Schema::new().space(space.index(buckets::STATUS_INDEX, ["status"]));
        if let Some((name, password)) = config
            .entries_of(shard_identity)
            .1
            .address
            .login
            .as_ref()
            .filter(|_| config.manages_access())
        {
            let call = |name| Grant {
                subject: Subject::Function {
                    name: format!("vshard.storage.{name}"),
                    is_setuid: true,
                },
                privileges: Privileges::EXECUTE,
            };
            let password = (name != "guest").then(|| password.get());
            let password = password.transpose().map_err(|problem| Code::CFG.error(problem))?;
            let grants =
                FUNCTIONS.map(call).into_iter().chain([Grant::role("replication")]).collect();
            schema = schema.user(User { name: name.clone(), password, grants });
        }
        self.carry_out(schema.plan(&existing)?)?;

        let put = |tuple| Dml { space: system::SCHEMA, write: Write::Replace { tuple } };
        let is_named = config.identification_mode == Identification::Name
            && is_instance_name(shard_identity.set.as_str());
        if is_named && existing.named(system::SCHEMA, "replicaset_name").is_none() {
            self.carry_out([put(encoded(|out| {
                out.array(2).str("replicaset_name").str(shard_identity.set.as_str())
            }))])?;
        }
        // This goes last, since vshard's replicas take it for the sign that the rest is there.
        let found = existing
            .named(system::SCHEMA, VERSION_KEY)
            .map(|tuple| msgpack::deserialize::<(&str, u8, u8, u8, u8)>(tuple.bytes()));
        if found.and_then(Result::ok).is_none_or(|(_, a, b, c, d)| [a, b, c, d] < VERSION) {
            self.carry_out([put(encoded(|out| out.array(5).str(VERSION_KEY).raw(&VERSION)))])?;
        }
        Ok(())
    }
}
