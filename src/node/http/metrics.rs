//! `/metrics`, from `box.info`. A figure that is not known has no sample: an old one would look healthy.

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;
use serde_json::Value as Json;

use crate::actors::meters::DURATION_BOUNDS;
use crate::replication::overview::{Answer, by_id, vclock, works};
use crate::txn::SpaceSize;

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Each with its place in `box.info`. A counter's name ends in `_total`.
const PLAIN: &[(&str, &str, &str)] = &[
    ("uptime_seconds", "/uptime", "Since the node started"),
    ("read_only", "/ro", "Whether it refuses writes"),
    ("connections", "/stat/connections", "Clients' connections that are open"),
    ("memory_used_bytes", "/memtx/used", "Tuples and indexes"),
    ("memory_limit_bytes", "/memtx/limit", "The option memtx_memory"),
    (
        "memory_slab_bytes",
        "/memtx/slabs",
        "Tuples with the room between them, in the whole process",
    ),
    ("wal_written_bytes_total", "/stat/wal_bytes", "Rows written to the WAL, before compression"),
    ("wal_failures_total", "/stat/wal_failures", "Writes to the WAL that failed"),
    ("wal_stalled_seconds", "/wal/stalled", "For how long a write to the WAL has hung, or 0"),
    ("rejoins_unacknowledged", "/set_aside/count", "Rejoins whose old data nobody has seen to"),
    ("wal_held_bytes", "/gc/held_size", "Xlogs that are kept for replicas alone"),
    ("checkpoints_total", "/stat/checkpoints", "Checkpoints that succeeded"),
    ("checkpoint_failures_total", "/stat/checkpoint_failures", "Checkpoints that failed"),
    ("conflicts_total", "/conflicts/count", "Peers' rows whose keys were taken"),
    ("anonymous_replicas", "/replication_anon/count", "Anonymous replicas that it knows of"),
    ("election_term", "/election/term", "The current term"),
    ("election_leader", "/election/leader", "The leader's id, or 0"),
    ("synchro_quorum", "/synchro/quorum", "Members that a synchronous transaction needs"),
    (
        "synchro_queue_transactions",
        "/synchro/queue/len",
        "Synchronous transactions that wait for a quorum",
    ),
];

type Labels = Vec<(&'static str, String)>;

#[derive(Debug)]
struct Family {
    name: &'static str,
    help: &'static str,
    samples: Vec<(Labels, f64)>,
}

#[derive(Debug)]
struct Scrape {
    families: Vec<Family>,
    wal_writes: Json,
}

fn number(value: &Json) -> Option<f64> {
    value.as_f64().or(value.as_bool().map(f64::from))
}

fn label(value: &Json) -> String {
    match value {
        Json::Null => String::new(),
        Json::String(text) => text.clone(),
        other => other.to_string(),
    }
}

fn family(
    name: &'static str,
    help: &'static str,
    samples: impl IntoIterator<Item = (Labels, Option<f64>)>,
) -> Family {
    Family {
        name,
        help,
        samples: samples.into_iter().filter_map(|(labels, value)| Some((labels, value?))).collect(),
    }
}

pub fn encode(info: Json, spaces: Vec<SpaceSize>, is_ready: bool) -> String {
    let answer = Answer { address: String::new(), info };
    let info = &answer.info;
    let plain = PLAIN.iter().map(|(name, place, help)| {
        family(name, help, [(vec![], info.pointer(place).and_then(number))])
    });
    let identity = ["version", "id", "uuid", "name"].map(|key| (key, label(&info[key])));
    let identity =
        identity.into_iter().chain([("replicaset", label(&info["replicaset"]["uuid"]))]).collect();
    let requests = info["stat"]["requests"].as_object().into_iter().flatten();
    let lsns = by_id(&info["vclock"])
        .into_iter()
        .map(|(id, lsn)| (vec![("origin", id.to_string())], number(lsn)));
    let by_space = |figure: fn(&SpaceSize) -> usize| {
        spaces
            .iter()
            .map(move |space| (vec![("space", space.name.clone())], Some(figure(space) as f64)))
    };
    let buckets = info["vshard"]["bucket"].as_object().into_iter().flatten();
    let alerts = info["vshard"]["alerts"].as_array().map(|alerts| alerts.len() as f64);
    let own = [
        family("node_info", "Who the node is", [(identity, Some(1.0))]),
        family("ready", "Whether /health/ready succeeds", [(vec![], Some(is_ready.into()))]),
        family(
            "requests_total",
            "Clients' requests",
            requests.map(|(kind, count)| (vec![("kind", kind.clone())], number(count))),
        ),
        family("lsn", "The last row of each origin that is in the log", lsns),
        family("space_tuples", "Tuples in a space", by_space(|space| space.tuples)),
        family("space_bytes", "A space's tuples and indexes", by_space(|space| space.bytes)),
        family("sharding_alerts", "The alerts of this router or storage", [(vec![], alerts)]),
        family(
            "sharding_buckets",
            "Its buckets, as vshard counts them",
            buckets.map(|(state, count)| (vec![("state", state.clone())], number(count))),
        ),
    ];
    let families =
        own.into_iter().chain(plain).chain(upstreams(&answer)).chain(downstreams(info)).collect();
    let (mut registry, mut out) = (Registry::with_prefix("lycosa"), String::new());
    registry.register_collector(Box::new(Scrape {
        families,
        wal_writes: info["stat"]["wal_writes"].clone(),
    }));
    text::encode(&mut out, &registry).expect("a string takes any text");
    out
}

fn upstreams(answer: &Answer) -> [Family; 4] {
    let each = |figure: fn(&Json) -> Option<f64>| {
        answer
            .upstreams()
            .map(move |(_, link)| (vec![("peer", label(&link["peer"]))], figure(link)))
    };
    let states = answer.upstreams().map(|(_, link)| {
        (vec![("peer", label(&link["peer"])), ("state", label(&link["status"]))], Some(1.0))
    });
    [
        family(
            "upstream_up",
            "Whether the link to a peer that it follows works",
            each(|link| Some(works(link).into())),
        ),
        family("upstream_state", "That link's status in box.info", states),
        family(
            "upstream_lag_seconds",
            "How late rows arrive, while the link works",
            each(|link| link["lag"].as_f64()),
        ),
        family(
            "upstream_idle_seconds",
            "Since the peer last sent anything",
            each(|link| link["idle"].as_f64()),
        ),
    ]
}

fn downstreams(info: &Json) -> [Family; 3] {
    let each = |figure: &dyn Fn(u64, &Json) -> Option<f64>| {
        let members = by_id(&info["replication"]).into_iter().filter(|(id, _)| info["id"] != *id);
        Vec::from_iter(members.map(|(id, member)| {
            (
                vec![("member", id.to_string()), ("name", label(&member["name"]))],
                figure(id, &member["downstream"]),
            )
        }))
    };
    // A member has its own rows, whether its last acknowledgement says so or not.
    let rows_behind = |member, link: &Json| {
        let (own, acknowledged) = (vclock(&info["vclock"]), vclock(&link["vclock"]));
        let others = own.into_iter().filter(|(origin, _)| *origin != member);
        let behind = others.map(|(origin, lsn)| {
            lsn.saturating_sub(acknowledged.get(&origin).copied().unwrap_or(0))
        });
        works(link).then(|| behind.sum::<u64>() as f64)
    };
    [
        family(
            "downstream_up",
            "Whether another member follows it",
            each(&|_, link| Some(works(link).into())),
        ),
        family(
            "downstream_lag_rows",
            "Rows that this member has not acknowledged, while it follows",
            each(&rows_behind),
        ),
        family(
            "downstream_lag_seconds",
            "How late its acknowledgements come, while it follows",
            each(&|_, link| link["lag"].as_f64()),
        ),
    ]
}

impl Collector for Scrape {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for Family { name, help, samples } in &self.families {
            let counter = name.strip_suffix("_total");
            let kind = if counter.is_some() { MetricType::Counter } else { MetricType::Gauge };
            let mut family =
                encoder.encode_descriptor(counter.unwrap_or(name), help, None, kind)?;
            for (labels, value) in samples {
                let write = |sample: &mut MetricEncoder| match counter {
                    Some(_) => sample.encode_counter::<NoLabelSet, _, f64>(value, None),
                    None => sample.encode_gauge(value),
                };
                if labels.is_empty() {
                    write(&mut family)
                } else {
                    write(&mut family.encode_family(labels)?)
                }?;
            }
        }
        let counts =
            self.wal_writes["counts"].as_array().into_iter().flatten().filter_map(Json::as_u64);
        let bounds = DURATION_BOUNDS
            .iter()
            .map(|bound| bound.as_micros() as f64 / 1e6)
            .chain([f64::INFINITY]);
        let buckets = Vec::from_iter(bounds.zip(counts.clone()));
        let seconds = self.wal_writes["nanoseconds"].as_f64().unwrap_or(0.0) / 1e9;
        encoder
            .encode_descriptor(
                "wal_write_seconds",
                "One group commit, with its sync if there is one",
                None,
                MetricType::Histogram,
            )?
            .encode_histogram::<NoLabelSet>(seconds, counts.sum(), &buckets, None)
    }
}
