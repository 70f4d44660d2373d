//! `/metrics`, from the status. A figure that is not known has no sample: an old one would look healthy.

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

use crate::proto::status::{Comparison, Histogram, Link, Member, Status, Text};
use crate::replication::overview::Answer;
use crate::txn::SpaceSize;
use crate::txn::meters::DURATION_BOUNDS;

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type Figure = fn(&Status) -> Option<f64>;

/// These have no labels. A counter's name ends in `_total`.
const PLAIN: &[(&str, Figure, &str)] = &[
    ("uptime_seconds", |it| Some(it.uptime as f64), "Since the node started"),
    ("read_only", |it| Some(it.ro.into()), "Whether it refuses writes"),
    ("connections", |it| Some(it.stat.connections as f64), "Clients' connections that are open"),
    (
        "request_failures_total",
        |it| Some(it.stat.request_failures as f64),
        "Clients' requests that were answered with an error",
    ),
    ("memory_used_bytes", |it| Some(it.memtx.used as f64), "Tuples and indexes"),
    ("memory_limit_bytes", |it| Some(it.memtx.limit as f64), "The option memtx_memory"),
    (
        "memory_slab_bytes",
        |it| Some(it.memtx.slabs as f64),
        "Tuples with the room between them, in the whole process",
    ),
    (
        "wal_written_bytes_total",
        |it| Some(it.stat.wal_bytes as f64),
        "Rows written to the WAL, before compression",
    ),
    ("wal_failures_total", |it| Some(it.stat.wal_failures as f64), "Writes to the WAL that failed"),
    (
        "wal_stalled_seconds",
        |it| Some(it.wal.as_ref()?.stalled),
        "For how long a write to the WAL has hung, or 0",
    ),
    (
        "rejoins_unacknowledged",
        |it| Some(it.set_aside.count as f64),
        "Rejoins whose old data nobody has seen to",
    ),
    (
        "wal_held_bytes",
        |it| Some(it.gc.held_size? as f64),
        "Xlogs that are kept for replicas alone",
    ),
    ("checkpoints_total", |it| Some(it.stat.checkpoints as f64), "Checkpoints that succeeded"),
    (
        "checkpoint_failures_total",
        |it| Some(it.stat.checkpoint_failures as f64),
        "Checkpoints that failed",
    ),
    (
        "conflicts_total",
        |it| Some(it.conflicts.count as f64),
        "Lines of the conflict journal, apart from repairs",
    ),
    (
        "versions_bytes",
        |it| Some(it.convergence.versions_size as f64),
        "Versions of writes that a member has not seen",
    ),
    (
        "unordered_rows_total",
        |it| Some(it.convergence.unordered as f64),
        "Rows that came after the versions that order them were dropped",
    ),
    (
        "clocks_ahead",
        |it| Some(it.convergence.clocks_ahead.0.len() as f64),
        "Masters whose clocks are far ahead of this node's",
    ),
    (
        "anonymous_replicas",
        |it| Some(it.replication_anon.count as f64),
        "Anonymous replicas that it knows of",
    ),
    ("election_term", |it| Some(it.election.as_ref()?.term.0 as f64), "The current term"),
    (
        "election_leader",
        |it| Some(it.election.as_ref()?.leader.get().into()),
        "The leader's id, or 0",
    ),
    (
        "synchro_quorum",
        |it| Some(it.synchro.as_ref()?.quorum as f64),
        "Members that a synchronous transaction needs",
    ),
    (
        "synchro_queue_transactions",
        |it| Some(it.synchro.as_ref()?.queue.len as f64),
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
    /// Each has its name and its help.
    histograms: [(&'static str, &'static str, Histogram); 2],
}

fn label(text: &Option<Text>) -> String {
    text.clone().unwrap_or_default().0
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

pub fn encode(answer: &Answer, spaces: Vec<SpaceSize>, is_ready: bool) -> String {
    let info = &answer.info;
    let plain =
        PLAIN.iter().map(|(name, figure, help)| family(name, help, [(vec![], figure(info))]));
    let identity = vec![
        ("version", info.version.0.clone()),
        ("id", label(&info.id.map(Text::of))),
        ("uuid", info.uuid.to_string()),
        ("name", label(&info.name)),
        ("replicaset", label(&info.replicaset.uuid.map(Text::of))),
    ];
    let requests = info.stat.requests.iter();
    let lsns = info
        .vclock
        .components()
        .map(|(id, lsn)| (vec![("origin", id.to_string())], Some(lsn.0 as f64)));
    let by_space = |figure: fn(&SpaceSize) -> usize| {
        spaces
            .iter()
            .map(move |space| (vec![("space", space.name.clone())], Some(figure(space) as f64)))
    };
    let buckets = answer.vshard["bucket"].as_object().into_iter().flatten();
    let alerts = answer.vshard["alerts"].as_array().map(|alerts| alerts.len() as f64);
    let own = [
        family("node_info", "Who the node is", [(identity, Some(1.0))]),
        family("ready", "Whether /health/ready succeeds", [(vec![], Some(is_ready.into()))]),
        family(
            "requests_total",
            "Clients' requests",
            requests.map(|(kind, count)| (vec![("kind", kind.clone())], Some(*count as f64))),
        ),
        family("lsn", "The last row of each origin that is in the log", lsns),
        family("space_tuples", "Tuples in a space", by_space(|space| space.tuples)),
        family("space_bytes", "A space's tuples and indexes", by_space(|space| space.bytes)),
        family("sharding_alerts", "The alerts of this router or storage", [(vec![], alerts)]),
        family(
            "sharding_buckets",
            "Its buckets, as vshard counts them",
            buckets.map(|(state, count)| (vec![("state", state.clone())], count.as_f64())),
        ),
    ];
    let families = own
        .into_iter()
        .chain(plain)
        .chain(upstreams(answer))
        .chain(downstreams(answer))
        .chain(comparisons(answer))
        .collect();
    let (mut registry, mut out) = (Registry::with_prefix("lycosa"), String::new());
    let histograms = [
        (
            "request_seconds",
            "From the read of a request until its reply is ready",
            info.stat.request_times.clone(),
        ),
        (
            "wal_write_seconds",
            "One group commit, with its sync if there is one",
            info.stat.wal_writes.clone(),
        ),
    ];
    registry.register_collector(Box::new(Scrape { families, histograms }));
    text::encode(&mut out, &registry).expect("a string takes any text");
    out
}

fn upstreams(answer: &Answer) -> [Family; 4] {
    let each = |figure: fn(&Link) -> Option<f64>| {
        answer.upstreams().map(move |(_, link)| (vec![("peer", label(&link.peer))], figure(link)))
    };
    let states = answer.upstreams().map(|(_, link)| {
        (vec![("peer", label(&link.peer)), ("state", link.status.to_string())], Some(1.0))
    });
    [
        family(
            "upstream_up",
            "Whether the link to a peer that it follows works",
            each(|link| Some(link.works().into())),
        ),
        family("upstream_state", "That link's status in box.info", states),
        family(
            "upstream_lag_seconds",
            "How late rows arrive, while the link works",
            each(|link| link.lag),
        ),
        family(
            "upstream_idle_seconds",
            "Since the peer last sent anything",
            each(|link| link.idle),
        ),
    ]
}

fn member_labels(member: &Member) -> Labels {
    vec![("member", member.id.to_string()), ("name", label(&member.name))]
}

fn comparisons(answer: &Answer) -> [Family; 2] {
    let each = |figure: fn(&Comparison) -> Option<f64>| {
        answer.members().map(move |it| (member_labels(it), it.comparison.as_ref().and_then(figure)))
    };
    [
        family(
            "comparison_agreed_timestamp_seconds",
            "When its data and this member's were last found to be the same",
            each(|it| it.agreed_at),
        ),
        family(
            "comparison_differences",
            "Keys that are known to differ from this member's",
            each(|it| Some(it.differences as f64)),
        ),
    ]
}

fn downstreams(answer: &Answer) -> [Family; 3] {
    let each = |figure: &dyn Fn(&Member) -> Option<f64>| {
        let others = answer.members().filter(|member| answer.info.id != Some(member.id));
        Vec::from_iter(others.map(|member| (member_labels(member), figure(member))))
    };
    // A member has its own rows, whether its last acknowledgement says so or not.
    let rows_behind = |member: &Member| {
        let (own, acknowledged) =
            (answer.info.vclock.replicated(), member.downstream.as_ref()?.vclock.as_ref()?);
        // Rows that come to it from their author are acknowledged here late, and are no lag.
        let is_behind = member.downstream.as_ref()?.lag != Some(0.0);
        let others = own.components().filter(|(origin, _)| is_behind && *origin != member.id);
        Some(
            others
                .map(|(origin, lsn)| lsn.0.saturating_sub(acknowledged.get(origin).0))
                .sum::<u64>() as f64,
        )
    };
    [
        family(
            "downstream_up",
            "Whether another member follows it",
            each(&|member| Some(member.downstream.as_ref().is_some_and(Link::works).into())),
        ),
        family(
            "downstream_lag_rows",
            "Rows that this member has not acknowledged, while it follows",
            each(&rows_behind),
        ),
        family(
            "downstream_lag_seconds",
            "How late its acknowledgements come, while it follows",
            each(&|member| member.downstream.as_ref()?.lag),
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
        for (name, help, Histogram { counts, nanoseconds }) in &self.histograms {
            let bounds = DURATION_BOUNDS.iter().map(|bound| bound.as_micros() as f64 / 1e6);
            let buckets = Vec::from_iter(bounds.chain([f64::INFINITY]).zip(counts.iter().copied()));
            let (seconds, count) = (*nanoseconds as f64 / 1e9, counts.iter().sum());
            encoder
                .encode_descriptor(name, help, None, MetricType::Histogram)?
                .encode_histogram::<NoLabelSet>(seconds, count, &buckets, None)?;
        }
        Ok(())
    }
}
