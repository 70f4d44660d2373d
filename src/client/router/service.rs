//! The functions `vshard.router.*`, with the arguments and results that vshard gives them.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::Router;
use super::calls::{Options, ranked};
use crate::client::shards::{Peer, StorageCall};
use crate::proto::msgpack::{self, Encode, NIL, Reader, Token};
use crate::proto::vshard::Hash;
use crate::proto::vshard::{BucketId, Fault, FaultKind, Mode, Routed, Seconds, Values, misuse};
use crate::proto::{Code, Error, Result};
use crate::sharding::reach;
use crate::sharding::routes::{Favourite, Preference, Route};

const DEFAULT_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Default, Deserialize)]
#[serde(default)]
struct CallOptions {
    timeout: Option<Seconds>,
    request_timeout: Option<Seconds>,
    if_not_bootstrapped: bool,
}

impl CallOptions {
    fn at(position: usize, arguments: &Values) -> Result<Self> {
        Ok(arguments.get::<Option<_>>(position, "a map of options")?.unwrap_or_default())
    }

    fn timeout(&self) -> Duration {
        self.timeout.map_or(DEFAULT_TIMEOUT, |timeout| timeout.0)
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct CallMode {
    mode: String,
    prefer_replica: bool,
    balance: bool,
}

fn manner(mode: Mode, prefer_replica: bool, balance: bool) -> CallMode {
    CallMode { mode: mode.name().into(), prefer_replica, balance }
}

impl Router {
    /// `function` is without its prefix.
    pub(crate) async fn serve(
        &self,
        function: &str,
        arguments: Values,
        is_superuser: bool,
    ) -> Result<Values> {
        let position_of_name = match function {
            "map_callrw" => Some(0),
            "call" => Some(2),
            "call_set" => None,
            _ => function.starts_with("call").then_some(1),
        };
        if let Some(position) = position_of_name.filter(|_| !is_superuser) {
            reach::check_ordinary(arguments.get(position, "a function's name")?)?;
        }
        let bucket_id =
            |hash: Hash| Ok(Values::of(&[hash.bucket(arguments.raw(0), self.bucket_count())?]));
        match function {
            "callrw" => self.serve_call(manner(Mode::Write, false, false), 1, &arguments).await,
            "callro" => self.serve_call(manner(Mode::Read, false, false), 1, &arguments).await,
            "callre" => self.serve_call(manner(Mode::Read, true, false), 1, &arguments).await,
            "callbro" => self.serve_call(manner(Mode::Read, false, true), 1, &arguments).await,
            "callbre" => self.serve_call(manner(Mode::Read, true, true), 1, &arguments).await,
            "call" => {
                let plain =
                    arguments.get(1, "a mode").map(|mode| CallMode { mode, ..CallMode::default() });
                self.serve_call(
                    plain.or_else(|_| arguments.get(1, "a mode, or a map with one"))?,
                    2,
                    &arguments,
                )
                .await
            }
            "map_callrw" => self.serve_map(&arguments).await,
            "bucket_id" | "bucket_id_strcrc32" => bucket_id(Hash::OfText),
            "bucket_id_mpcrc32" => bucket_id(Hash::OfMessagePack),
            "bucket_count" => Ok(Values::of(&[self.bucket_count()])),
            "bootstrap" => {
                let options = CallOptions::at(0, &arguments)?;
                let timeout = options.timeout.map_or(super::DEFAULT_TIMEOUT, |timeout| timeout.0);
                Ok(match self.core.bootstrap(timeout).await {
                    Err(fault)
                        if !(options.if_not_bootstrapped && fault.is(FaultKind::NON_EMPTY)) =>
                    {
                        fault.returned()
                    }
                    _ => Values::yes(),
                })
            }
            "members" => Ok(Values::of(&[self.members(ToString::to_string).await])),
            "hold_buckets" => match arguments.get(0, "a hold's id")? {
                None => Ok(Values::of(&[self.lease_hold().await?])),
                Some(id) => Ok(Values::of(&[self.renew_hold(id, arguments.get(1, "a boolean")?)])),
            },
            "route" => {
                let route =
                    self.core.route(arguments.get(0, "a bucket id")?, Mode::Read, DEFAULT_TIMEOUT);
                Ok(route.await.map_or_else(|fault| fault.returned(), |set| Values::of(&[&set.id])))
            }
            "call_set" if is_superuser => self.serve_set_call(&arguments).await,
            "info" => Ok(Values::of(&[self.info()])),
            "buckets_info" => self.buckets_info(&arguments),
            "shards" => Ok(Values::of(&[self.overview().await])),
            "discovery_wakeup" => {
                self.core.wakeup.notify_one();
                Ok(Values::none())
            }
            _ => Err(Error::no_such_procedure(&format!("vshard.router.{function}"))),
        }
    }

    /// Calls a function on a member of one replica set, as the user of its `uri`.
    async fn serve_set_call(&self, arguments: &Values) -> Result<Values> {
        let (set, mode) =
            (arguments.get(0, "a replica set's id")?, Mode::named(arguments.get(1, "a mode")?)?);
        let request = StorageCall::new(
            arguments.get(2, "a function's name")?,
            &Values(arguments.list(3)?.into()),
        );
        let (cluster, timeout) =
            (self.core.cluster.load_full(), CallOptions::at(4, arguments)?.timeout());
        let call = async {
            Ok(match mode {
                Mode::Write => cluster.set(&set)?.call_master(&request, timeout).await?.0,
                Mode::Read => {
                    self.core.read(cluster.set(&set)?, &request, Options::within(timeout)).await?.0
                }
            })
        };
        Ok(call.await.unwrap_or_else(|fault: Fault| fault.returned()))
    }

    /// The function's name is at `position`, and then come its arguments and the options.
    async fn serve_call(
        &self,
        manner: CallMode,
        position: usize,
        arguments: &Values,
    ) -> Result<Values> {
        let given = CallOptions::at(position + 2, arguments)?;
        let routed = Routed {
            bucket: arguments.get(0, "a bucket id")?,
            mode: Mode::named(&manner.mode)?,
            function: arguments.get(position, "a function's name")?,
            arguments: arguments.list(position + 1)?,
        };
        reach::check_mode(routed.function, routed.mode)?;
        let options = Options {
            timeout: given.timeout(),
            head_start: given.request_timeout.map(|timeout| timeout.0),
            favourite: if manner.prefer_replica { Favourite::Replica } else { Favourite::Nearest },
            is_balanced: manner.balance,
        };
        match self.core.call(&routed, options).await {
            // A function's own nil and error pass through. Otherwise only its first result does.
            Ok(results) if results.raw(0) == NIL && results.raw(1) != NIL => {
                Ok(Values::encoded(results.items().take(2)))
            }
            Ok(results) => Ok(Values::encoded([results.raw(0)])),
            Err(fault) if fault.is_misuse() => Err(Code::PROC_LUA.error(fault.to_error().message)),
            Err(fault) => Ok(fault.returned()),
        }
    }

    async fn serve_map(&self, arguments: &Values) -> Result<Values> {
        let (function, common) =
            (arguments.get(0, "a function's name")?, Values(arguments.list(1)?.to_vec()));
        let named = msgpack::pairs(arguments.raw(2))
            .find(|(key, _)| Reader::new(key).text() == Ok("bucket_ids"));
        let chosen = named.map_or(NIL, |(_, chosen)| chosen);
        // As a map, it gives each bucket a value, and each master gets those of its buckets as a last argument.
        let id = |id| {
            Reader::new(id)
                .uint()
                .map(BucketId)
                .map_err(|_| misuse("bucket_ids must have bucket ids"))
        };
        let values: BTreeMap<_, _> = msgpack::pairs(chosen)
            .map(|(key, value)| Ok((id(key)?, value)))
            .collect::<Result<_>>()?;
        let buckets = match Reader::new(chosen).token()? {
            Token::Nil => None,
            Token::Map(_) => Some(values.keys().copied().collect()),
            Token::Array(_) => Some(msgpack::items(chosen).map(id).collect::<Result<Vec<_>>>()?),
            _ => return Err(misuse("bucket_ids must be an array or a map")),
        };
        let for_master = |buckets: &[BucketId]| {
            let own = (!values.is_empty()).then(|| {
                msgpack::encoded::<Vec<u8>>(|out| {
                    buckets
                        .iter()
                        .fold(out.map(buckets.len()), |out, id| out.uint(id.0).raw(values[id]))
                })
            });
            Values::encoded(common.items().chain(own.as_deref()))
        };
        let timeout = CallOptions::at(2, arguments)?.timeout();
        Ok(match self.core.map(buckets.as_deref(), function, for_master, timeout).await {
            Ok(mut results) => {
                results.retain(|_, results| results.raw(0) != NIL);
                Values(msgpack::encoded(|out| {
                    results.iter().fold(out.array(1).map(results.len()), |out, (set, results)| {
                        out.str(set.as_str()).array(1).raw(results.raw(0))
                    })
                }))
            }
            Err((fault, set)) => Values::encoded([NIL, &fault.encode(), &msgpack::serialize(&set)]),
        })
    }

    pub(crate) fn info(&self) -> Json {
        let (cluster, alerts) = (self.core.cluster.load(), self.core.alerts());
        let mut totals = BTreeMap::from(
            ["available_ro", "available_rw", "unreachable", "unknown", "doubled"]
                .map(|name| (name, 0)),
        );
        let mut counts = BTreeMap::<_, u32>::new();
        for (_, route) in self.core.routes().iter() {
            match route {
                Route::At(set) => *counts.entry(set.clone()).or_default() += 1,
                Route::Unknown => *totals.entry("unknown").or_default() += 1,
                Route::Doubled(_) => *totals.entry("doubled").or_default() += 1,
            }
        }
        let describe = |peer: Option<&Peer>| match peer {
            Some(peer) => json!({
                "uri": peer.address.to_string(),
                cluster.config.identification_mode.field(): peer.id,
                "status": if self.core.is_up(peer) { "available" } else { "unreachable" },
            }),
            None => json!({"status": "missing"}),
        };
        let mut sets = serde_json::Map::new();
        for (id, set) in &cluster.sets {
            let master = describe(set.known_master().as_deref());
            let replica = describe(
                ranked(&cluster.config, set, Preference::default()).first().map(|peer| &**peer),
            );
            let reach = match [&master, &replica].map(|member| member["status"] == "available") {
                [true, _] => "available_rw",
                [_, true] => "available_ro",
                _ => "unreachable",
            };
            let count = counts.get(id).copied().unwrap_or_default();
            *totals.entry(reach).or_default() += count;
            let key = cluster.config.identification_mode.field();
            sets.insert(
                id.as_str().into(),
                json!({key: id, "master": master, "replica": replica, "bucket": {reach: count}}),
            );
        }
        let severity = |alert: &Fault| match () {
            () if alert.is(FaultKind::UNKNOWN_BUCKETS) => 1,
            () if alert.is(FaultKind::UNREACHABLE_MASTER) => 2,
            () => 3,
        };
        json!({
            "replicasets": sets,
            "bucket": totals,
            "alerts": Vec::from_iter(alerts.iter().map(|alert| (alert.name(), alert.to_string()))),
            "status": alerts.iter().map(severity).max().unwrap_or(0),
            "identification_mode": cluster.config.identification_mode.name(),
            "is_enabled": true,
        })
    }

    fn buckets_info(&self, arguments: &Values) -> Result<Values> {
        let offset: Option<usize> = arguments.get(0, "an offset")?;
        let limit: Option<usize> = arguments.get(1, "a limit")?;
        let key = self.core.cluster.load().config.identification_mode.field();
        let routes = self.core.routes();
        let page = routes.iter().skip(offset.unwrap_or(0)).take(limit.unwrap_or(usize::MAX));
        let describe = |route: &Route| match route {
            Route::Unknown => json!({"status": "unknown"}),
            Route::At(set) => json!({key: set, "status": "known"}),
            Route::Doubled(sets) => json!({key: sets[0], "status": "doubled"}),
        };
        Ok(Values::of(&[BTreeMap::from_iter(
            page.map(|(bucket, route)| (bucket, describe(route))),
        )]))
    }
}
