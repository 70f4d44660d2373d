//! Changing the options of a running node: CALL `box.cfg`, `vshard.storage.cfg`, `vshard.router.cfg`, and a reload of the file.

use std::collections::BTreeMap;

use toml::Value;

use super::{Config, ConfigError, Identification};
use crate::proto::msgpack::{self, Reader, Token};
use crate::proto::{Code, Error, InstanceUuid, ReplicasetUuid, Result};

const MAX_DEPTH: usize = 8;
/// vshard's options that mean nothing here.
const IGNORED: [&str; 4] = [
    "collect_bucket_garbage_interval",
    "collect_lua_garbage",
    "connection_fetch_schema",
    "connection_outdate_delay",
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Form {
    /// The options that change.
    Box,
    /// All of vshard's options, any others that change, and this node's id.
    Storage,
    /// The same without an id.
    Router,
}

/// Who a running node is.
#[derive(Clone)]
pub struct Identity {
    pub instance: InstanceUuid,
    pub name: Option<String>,
    pub replicaset: Option<ReplicasetUuid>,
    pub replicaset_name: Option<String>,
}

/// Returns `None` for nil. An entry whose value is nil is left out.
fn value(encoded: &[u8], depth: usize) -> Result<Option<Value>, msgpack::Malformed> {
    let inner = |encoded| value(encoded, depth.checked_sub(1).ok_or(msgpack::Malformed)?);
    Ok(Some(match Reader::new(encoded).token()? {
        Token::Nil => return Ok(None),
        Token::Array(_) => Value::Array(
            msgpack::items(encoded)
                .filter_map(|item| inner(item).transpose())
                .collect::<Result<_, _>>()?,
        ),
        Token::Map(_) => {
            let mut table = toml::Table::new();
            for (key, item) in msgpack::pairs(encoded) {
                let key = Reader::new(key)
                    .text()
                    .map_or_else(|_| msgpack::Preview(key).to_string(), str::to_owned);
                table.extend(inner(item)?.map(|item| (key, item)));
            }
            Value::Table(table)
        }
        _ => msgpack::deserialize(encoded).map_err(|_| msgpack::Malformed)?,
    }))
}

pub(super) fn changes(map: &[u8]) -> Option<BTreeMap<String, Option<Value>>> {
    match Reader::new(map).token().ok()? {
        // Lua has no empty map: `{}` arrives as an array.
        Token::Nil | Token::Array(0) | Token::Map(_) => msgpack::pairs(map)
            .map(|(name, item)| {
                Some((Reader::new(name).text().ok()?.to_owned(), value(item, MAX_DEPTH).ok()?))
            })
            .collect(),
        _ => None,
    }
}

pub(super) fn refusal(error: ConfigError) -> Error {
    Code::CFG.error(error.to_string())
}

fn incorrect(name: &str, problem: impl Into<String>) -> Error {
    refusal(ConfigError::Invalid { name: name.into(), problem: problem.into() })
}

impl Config {
    /// The options after a call with `arguments`, and the names that it gave or has changed in consequence.
    pub(crate) fn changed_by_call(
        &self,
        form: Form,
        arguments: &[u8],
        identity: &Identity,
    ) -> Result<(Self, Vec<String>)> {
        let argument = |position| msgpack::items(arguments).nth(position).unwrap_or(msgpack::NIL);
        let mut changes = changes(argument(0)).ok_or_else(|| {
            Code::ILLEGAL_PARAMS
                .error("box.cfg takes one map of option names to text, numbers, booleans or lists")
        })?;
        // Whoever may call box.cfg could otherwise give any right to anybody.
        if changes.contains_key("credentials") {
            return Err(incorrect(
                "credentials",
                "no call can set it; change the file, and reload that",
            ));
        }
        let mut config = self.clone();
        match form {
            Form::Router if self.shard_identity().is_some() => {
                return Err(incorrect(
                    "sharding",
                    "this node is a storage; CALL vshard.storage.cfg",
                ));
            }
            Form::Storage if self.is_router => {
                return Err(incorrect("sharding", "this node is a router; CALL vshard.router.cfg"));
            }
            _ => config.is_router |= form == Form::Router,
        }
        if form != Form::Box {
            changes.retain(|name, _| !IGNORED.contains(&name.as_str()));
            Self::vshard_options()
                .try_for_each(|name| config.set_value(name, None).map(drop))
                .map_err(refusal)?;
        }
        for (name, value) in &changes {
            let has_changed = config.set_value(name, value.as_ref()).map_err(refusal)?;
            if has_changed
                && Self::OPTIONS.iter().any(|option| option.name == name && !option.is_live)
            {
                return Err(
                    Code::RELOAD_CFG.error(format!("Can't set option '{name}' dynamically"))
                );
            }
        }
        if form != Form::Box && config.sharding.sets.is_empty() {
            return Err(incorrect("sharding", "it must be given, with at least one replica set"));
        }
        if form != Form::Box || changes.contains_key("sharding") {
            let id = (form == Form::Storage).then(|| argument(1));
            config.take_shard_identity(id, identity)?;
            if let Some(shard_identity) = config.shard_identity().filter(|_| form == Form::Storage)
            {
                // As in vshard, the call decides these whatever they were. An elective set's role is not its to decide.
                let decided = if shard_identity.is_elective {
                    &["replication"][..]
                } else {
                    &["replication", "read_only"]
                };
                config.given.retain(|name| !decided.contains(name) || changes.contains_key(*name));
            }
            config.derive_from_shard_identity(false).map_err(refusal)?;
        }
        // A Tarantool that takes this node's place goes by the file alone, and could be a second master.
        if self.has_cluster_file() && config.read_only != self.read_only {
            return Err(incorrect(
                "read_only",
                "the YAML file decides it; change leader or database.mode there, and reload each instance",
            ));
        }
        self.check_successor(&config)?;
        let mut names: Vec<_> = changes.into_keys().collect();
        if config.replication != self.replication && !config.is_given("replication") {
            names.push("replication".into());
        }
        Ok((config, names))
    }

    /// The options after their sources have changed from `before` to `after`. What a call has set stays,
    /// unless the sources have changed that very option.
    pub(crate) fn reloaded(
        &self,
        [mut before, mut after]: [Self; 2],
        identity: &Identity,
    ) -> Result<(Self, Vec<String>)> {
        before.complete().and_then(|()| after.complete()).map_err(refusal)?;
        let mut config = self.clone();
        let names = config.adopt_changes(&before, &after);
        if let Some(fixed) =
            Self::OPTIONS.iter().find(|option| !option.is_live && names.contains(&option.name))
        {
            return Err(Code::RELOAD_CFG.error(format!(
                "Can't set option '{}' dynamically; restart the node for that",
                fixed.name
            )));
        }
        if before.is_router != after.is_router {
            return Err(Code::RELOAD_CFG
                .error("A node cannot become a router, or cease to be one; restart it for that"));
        }
        #[cfg(feature = "lua")]
        config.follow_cluster(&after)?;
        config.given.retain(|name| !before.is_given(name));
        config.given.extend(&after.given);
        config.check_set_name(identity.replicaset_name.as_deref()).map_err(refusal)?;
        self.check_successor(&config)?;
        Ok((config, names.into_iter().map(String::from).collect()))
    }

    /// The live options that `sources` give, and that have other values here.
    #[doc(hidden)]
    pub fn overrides_of(&self, sources: &Self) -> Vec<&'static str> {
        let is_live =
            |name: &str| Self::OPTIONS.iter().any(|option| option.name == name && option.is_live);
        let mut names = self.clone().adopt_changes(self, sources);
        names.retain(|name| sources.is_given(name) && is_live(name));
        names
    }

    /// `id` is what the caller takes this node for.
    fn take_shard_identity(&mut self, id: Option<&[u8]>, identity: &Identity) -> Result<()> {
        if self.is_router || self.sharding.sets.is_empty() {
            return Ok(());
        }
        let id = id.map(|id| Reader::new(id).text()).transpose();
        let id = id.map_err(|_| {
            Code::ILLEGAL_PARAMS.error("Usage: cfg(configuration, this_replica_id)")
        })?;
        (self.instance_uuid, self.replicaset_uuid) =
            (Some(identity.instance), identity.replicaset.or(self.replicaset_uuid));
        self.instance_name = identity.name.clone().or(self.instance_name.take());
        let mismatch = |what, own: &dyn std::fmt::Display, id: &str| {
            Err(Code::CFG.error(format!(
                "Instance {what} mismatch: already set \"{own}\" but {id:?} in arguments"
            )))
        };
        match (self.identification_mode, id, &self.instance_name) {
            (Identification::Uuid, Some(id), _) if id.parse() != Ok(identity.instance) => {
                return mismatch("UUID", &identity.instance, id);
            }
            (Identification::Name, Some(id), Some(own)) if own != id => {
                return mismatch("name", own, id);
            }
            (Identification::Name, Some(id), None) => {
                self.set("instance_name", id).map_err(refusal)?
            }
            _ => {}
        }
        self.check_set_name(identity.replicaset_name.as_deref()).map_err(refusal)
    }

    fn check_successor(&self, new: &Self) -> Result<()> {
        let is_sharded = !self.sharding.sets.is_empty();
        match () {
            () if new.replication_anon && !self.replication_anon => {
                Err(incorrect("replication_anon", "cannot be turned on after bootstrap"))
            }
            () if is_sharded && new.bucket_count != self.bucket_count => Err(incorrect(
                "bucket_count",
                format!("it is {} for the life of the cluster", self.bucket_count),
            )),
            () if is_sharded && new.shard_index != self.shard_index => {
                Err(incorrect("shard_index", "it cannot change while the node runs"))
            }
            () => new
                .check_sharding()
                .and_then(|()| new.check_combinations())
                .and_then(|()| new.check_peer_files(&self.replication))
                .map_err(refusal),
        }
    }
}
