//! Where the buckets are, and how far from where they should be: the content of `lycosa shards`.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::balance::{self, Holdings};
use super::layout;
use super::routes::{self, Route};
use super::schema::journal::{self, SchemaState};
use crate::config::Config;
use crate::proto::vshard::{Bucket, BucketId, Fault, Holding, MemberId, SetId, Status};
use crate::storage::Space;

/// Further ones are only counted.
const MAX_LISTED: usize = 10;

/// What one replica set's master has said.
pub(crate) struct Account {
    pub master: MemberId,
    /// The other members that take themselves for the master.
    pub rivals: Vec<MemberId>,
    /// The members that have not answered, and why.
    pub absent: Vec<(MemberId, Fault)>,
    /// vshard does not tell.
    pub schema: Option<SchemaState>,
    pub rows: Vec<Bucket>,
    /// These have no tuples.
    pub spaces: Vec<Space>,
    /// See [`Config::balance_plan`]. vshard does not tell.
    pub plan: Option<String>,
    pub troubles: Vec<String>,
}

pub(crate) type Accounts = BTreeMap<SetId, Result<Account, Fault>>;

/// The state of a sharded cluster.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Overview {
    /// The option.
    pub bucket_count: u32,
    /// These are in the order of their ids.
    pub replicasets: Vec<SetOverview>,
    /// The transfers under way, in words.
    pub transfers: Vec<String>,
    /// The buckets that a rebalance has yet to move.
    pub to_move: u32,
    /// Each with its remedy.
    pub problems: Vec<String>,
    /// Nothing is wrong, under way or left to collect.
    pub is_settled: bool,
}

/// One row of an [`Overview`].
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SetOverview {
    /// Its key in `sharding`.
    pub id: String,
    /// This is `None` if none has answered.
    pub master: Option<String>,
    /// The configuration gives this.
    pub weight: f64,
    /// The configuration gives this.
    pub lock: bool,
    /// How many rows have each status.
    pub buckets: BTreeMap<String, u32>,
    /// This is `None` unless every master has answered.
    pub target: Option<u32>,
}

/// Each bucket's rows on all sets.
type Rows = BTreeMap<BucketId, Vec<(SetId, Bucket)>>;

fn by_bucket(accounts: &Accounts) -> Rows {
    let mut rows = BTreeMap::<_, Vec<_>>::new();
    for (set, account) in accounts {
        for row in account.iter().flat_map(|account| &account.rows) {
            rows.entry(row.id).or_default().push((set.clone(), row.clone()));
        }
    }
    rows
}

/// A bucket in transfer counts for its sender, until that has let go of it.
fn holdings(rows: &Rows) -> Holdings {
    let mut holdings = Holdings::new();
    for rows in rows.values() {
        let held = rows.iter().filter(|(_, row)| !row.status.is_gone());
        if let Some((set, row)) =
            held.max_by_key(|(_, row)| (row.status.is_readable(), row.generation))
        {
            let Holding { active, pinned } = holdings.entry(set.clone()).or_default();
            *if row.status == Status::Pinned { pinned } else { active } += 1;
        }
    }
    holdings
}

impl Overview {
    /// The masters are asked twice, since a bucket on the move can be in both or neither of two answers.
    pub(crate) fn new(config: &Config, earlier: &Accounts, accounts: &Accounts) -> Self {
        let (before, rows) = (by_bucket(earlier), by_bucket(accounts));
        let (holdings, is_whole) = (holdings(&rows), accounts.values().all(Result::is_ok));
        let targets = balance::targets(&config.sharding, &holdings);
        let moves =
            balance::moves(&config.sharding, &holdings, config.rebalancer_disbalance_threshold);
        let to_move = moves.values().flat_map(BTreeMap::values).filter(|_| is_whole).sum();

        let mut problems = problems_of_sets(config, accounts);
        problems.extend(problems_of_spaces(config, accounts));
        // A change that is just spreading is in one of the two answers only.
        let before_too = problems_of_schema(earlier);
        problems
            .extend(problems_of_schema(accounts).into_iter().filter(|it| before_too.contains(it)));
        problems.extend(problems_of_buckets(config, &before, &rows, is_whole));
        if to_move > 0 && config.rebalancer().is_none() {
            problems.push("the buckets are out of balance, and nobody rebalances; set rebalancer_mode = \"auto\"".into());
        }

        let sending = rows.values().flatten().filter(|(_, row)| row.status == Status::Sending);
        let transfers = sending.filter_map(|(from, row)| {
            Some(format!("bucket {} from {from} to {}", row.id, row.peer.as_ref()?))
        });
        let replicasets = config.sharding.sets.iter().map(|(id, set)| {
            let account = accounts.get(id).and_then(|account| account.as_ref().ok());
            let count = |account: &Account, status| {
                account.rows.iter().filter(|row| row.status == status).count() as u32
            };
            let counts = account.map(|account| {
                Status::ALL.map(|status| (status.name().to_owned(), count(account, status)))
            });
            SetOverview {
                id: id.to_string(),
                master: account.map(|account| account.master.to_string()),
                weight: set.weight,
                lock: set.is_locked,
                buckets: counts.into_iter().flatten().collect(),
                target: targets.get(id).copied().filter(|_| is_whole),
            }
        });
        let is_at_rest =
            rows == before && rows.values().flatten().all(|(_, row)| row.status.is_writable());
        Self {
            bucket_count: config.bucket_count,
            replicasets: replicasets.collect(),
            transfers: transfers.collect(),
            to_move,
            is_settled: is_at_rest && to_move == 0 && problems.is_empty(),
            problems,
        }
    }
}

fn problems_of_sets(config: &Config, accounts: &Accounts) -> Vec<String> {
    let (mut problems, own_plan) = (Vec::new(), config.balance_plan());
    for (set, account) in accounts {
        let Account { master, rivals, absent, plan, troubles, .. } = match account {
            Ok(account) => account,
            Err(fault) => {
                problems.push(format!("replica set {set} has no master that answers ({fault}); check its uri, start it, or make another member the master"));
                continue;
            }
        };
        problems.extend(rivals.iter().map(|rival| {
            format!("both {master} and {rival} are masters of {set}; give both the same sharding, and with master = \"auto\" set election_mode or read_only")
        }));
        problems.extend(absent.iter().map(|(member, fault)| {
            format!("{member}, a replica of {set}, does not answer ({fault}); bring it back, or take it out of sharding")
        }));
        problems.extend(plan.iter().filter(|plan| **plan != own_plan).map(|plan| {
            format!("{master} is configured with {plan}, not with {own_plan}; give every node the same sharding")
        }));
        problems.extend(troubles.iter().map(|trouble| format!("{master}: {trouble}")));
    }
    problems
}

fn problems_of_schema(accounts: &Accounts) -> Vec<String> {
    let states = accounts
        .iter()
        .filter_map(|(id, it)| Some((id.clone(), it.as_ref().ok()?.schema.clone()?)));
    journal::problems(&states.collect())
}

/// Each set is compared with the first.
fn problems_of_spaces(config: &Config, accounts: &Accounts) -> Vec<String> {
    let mut sets =
        accounts.iter().filter_map(|(id, it)| Some((id.as_str(), &it.as_ref().ok()?.spaces[..])));
    let Some(first) = sets.next() else { return Vec::new() };
    sets.flat_map(|other| layout::differences([first, other], &config.shard_index)).collect()
}

/// `is_whole`: every set has answered.
fn problems_of_buckets(config: &Config, before: &Rows, rows: &Rows, is_whole: bool) -> Vec<String> {
    let mut problems = Vec::new();
    let route = |(id, rows): (&BucketId, &Vec<_>)| {
        (*id, Route::of(before.get(id).map_or(&[], Vec::as_slice), rows))
    };
    let mut doubled = rows.iter().map(route).filter_map(|(id, route)| match route {
        Route::Doubled(sets) => Some(routes::doubled(id, &sets).to_string()),
        _ => None,
    });
    problems.extend(doubled.by_ref().take(MAX_LISTED));
    problems.extend(
        Some(doubled.count())
            .filter(|more| *more > 0)
            .map(|more| format!("{more} more buckets are active twice")),
    );
    let is_held = |id: &BucketId| {
        [before, rows]
            .iter()
            .filter_map(|rows| rows.get(id))
            .flatten()
            .any(|(_, row)| !row.status.is_gone())
    };
    let missing: Vec<_> =
        (1..=config.bucket_count).map(BucketId).filter(|id| is_whole && !is_held(id)).collect();
    match missing.len() {
            0 => {}
            _ if rows.is_empty() => problems.push("there are no buckets yet; run `lycosa shards --bootstrap`".into()),
            count => problems.push(format!(
                "no replica set holds {count} buckets, among them {}; after a bootstrap that was cut short, run `lycosa shards --bootstrap` again, or else check that bucket_count and sharding are the storages' own",
                missing.iter().take(MAX_LISTED).join(", ")
            )),
        }
    if let Some((highest, _)) = rows.last_key_value().filter(|(id, _)| id.0 > config.bucket_count) {
        problems.push(format!(
            "there is a bucket {highest}, though bucket_count is {}; correct that option",
            config.bucket_count
        ));
    }
    problems
}
