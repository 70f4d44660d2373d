//! What one node would hold after the writes of all masters, in the order of their hybrid times.

use std::collections::BTreeMap;

use serde_json::{Value as Json, json};
use tracing::debug;

use crate::proto::msgpack::Preview;
use crate::proto::{
    Dml, Header, HybridTime, IndexId, InstanceUuid, Lead, Lsn, Operations, ReplicaId,
    ReplicasetUuid, RowMeta, RowRole, Rows, SpaceId, Timestamp, UserId, Vclock, Write, msgpack,
};
use crate::storage::schema::system;
use crate::storage::{Database, Loader, Quota, Visibility, Writer};

/// All masters write the same few keys here. A row is `[key, tag, counter, note]`, and `tag` may be unique.
pub const CROSSED: SpaceId = SpaceId(515);

pub const ADMIN: Writer = Writer { user: UserId::ADMIN, quota: Quota::UNLIMITED };

/// Gives the rows of `_space` and `_index` for [`CROSSED`].
pub fn definitions(has_unique_tags: bool) -> [(SpaceId, Json); 3] {
    let field = |name| json!({"name": name, "type": "unsigned"});
    let format = json!([field("key"), field("tag"), field("counter")]);
    let tags = json!({"unique": has_unique_tags});
    [
        (system::SPACE, json!([CROSSED, 1, "crossed", "memtx", 0, {}, format])),
        (system::INDEX, json!([CROSSED, 0, "pk", "tree", {}, [[0, "unsigned"]]])),
        (system::INDEX, json!([CROSSED, 1, "tag", "tree", tags, [[1, "unsigned"]]])),
    ]
}

/// Gives a write of any kind to one of `keys` keys. Without `inserts`, none can meet a duplicate key.
pub fn random_write(random: &mut fastrand::Rng, keys: u64, inserts: bool) -> Dml<'static> {
    let pack = |value: Json| msgpack::serialize(&value).into();
    let (id, tag, note) = (random.u64(..keys), random.u64(..2 * keys), random.u32(..));
    let (index, key, tuple) =
        (IndexId::PRIMARY, pack(json!([id])), pack(json!([id, tag, 2, note])));
    let list = pack(match random.u8(..8) {
        0 => json!([["=", 1, tag]]),
        1 => json!([["=", 3, note], ["+", 2, 1]]),
        // These two fail on some rows, since the counter is unsigned and the note may be gone.
        2 => json!([["-", 2, 2]]),
        3 => json!([["^", 3, note]]),
        4 if random.u8(..4) == 0 => json!([["#", 3, 1]]),
        _ => json!([["+", 2, 1]]),
    });
    let operations = Operations { list, index_base: 0 };
    let write = match random.u8(..40) {
        0 => return Database::truncation(CROSSED),
        1..4 => Write::Delete { index, key },
        4..8 if inserts => Write::Insert { tuple },
        4..12 => Write::Replace { tuple },
        12..18 => Write::Upsert { tuple, operations },
        _ => Write::Update { index, key, operations },
    };
    Dml { space: CROSSED, write }
}

/// Gives a lone node that has [`CROSSED`].
pub fn lone_node(has_unique_tags: bool, instance: InstanceUuid) -> Database {
    let loader = Loader::bootstrap(ReplicasetUuid::default(), instance, None);
    let mut database = loader.finish(instance, Vclock::default()).unwrap();
    for (space, row) in definitions(has_unique_tags) {
        let write = Write::Insert { tuple: msgpack::serialize(&row).into() };
        database.write(&Dml { space, write }, ADMIN, &first_id(), Timestamp::default()).unwrap();
    }
    database.settle();
    database
}

fn first_id() -> crate::proto::Result<ReplicaId> {
    Ok(ReplicaId::new(1).unwrap())
}

pub fn rows_of(database: &Database) -> Vec<Json> {
    let tuples = database.latest_space("crossed").into_iter().flat_map(|space| space.tuples());
    tuples.map(|tuple| msgpack::deserialize(tuple.bytes()).unwrap()).collect()
}

struct Logged {
    timestamp: Timestamp,
    lead: Option<Lead>,
    /// Only a write to [`CROSSED`] has this.
    request: Option<Dml<'static>>,
    /// Its author's log was here before it.
    seen: Vclock,
    /// A second node has logged it.
    has_spread: bool,
}

pub struct Model {
    empty: Database,
    rows: BTreeMap<(ReplicaId, Lsn), Logged>,
    /// Their LSNs have been given again. One whose write has failed may be on its author's disk all the same.
    displaced: BTreeMap<((ReplicaId, Lsn), HybridTime), Logged>,
    /// Two nodes may have different rows under one LSN, and this knows only one of them.
    pub is_forked: bool,
}

impl Model {
    pub fn new(has_unique_tags: bool) -> Self {
        Self {
            empty: lone_node(has_unique_tags, InstanceUuid::default()),
            rows: BTreeMap::new(),
            displaced: BTreeMap::new(),
            is_forked: false,
        }
    }

    pub fn empty_node(&self) -> Database {
        self.empty.fork(Visibility::Latest)
    }

    /// A node whose log is at `position` appends `rows`. The first to log a row is its author.
    pub fn note(&mut self, rows: &Rows, position: &Vclock) {
        for statement in rows.statements().iter().filter(|it| !it.row.header.is_local) {
            let header = statement.row.header;
            let meta = statement.meta.map(RowMeta::decode).unwrap_or_default();
            let is_crossed = |dml: &&Dml| match dml.space {
                system::TRUNCATE => Database::subject_of(dml) == Some(CROSSED),
                space => space == CROSSED && meta.role != RowRole::Fixup,
            };
            if meta.original.iter().chain(statement.write()).any(|dml| is_crossed(&dml)) {
                let Header { origin, lsn, kind, timestamp, .. } = header;
                debug!(
                    "logs {origin}:{lsn} {timestamp:?} {kind:?} {}",
                    Preview(statement.row.body)
                );
            }
            let (place, timestamp) = ((header.origin, header.lsn), header.timestamp.unwrap());
            match self.rows.get_mut(&place) {
                Some(known) if known.timestamp == timestamp => {
                    known.has_spread = true;
                    continue;
                }
                known => self.is_forked |= known.is_some_and(|it| it.has_spread),
            }
            let request = meta.original.as_ref().or(statement.write());
            let request = request.filter(is_crossed).map(|dml| dml.detached().0);
            let (lead, seen) = (meta.context.as_ref().map(|it| it.lead), position.replicated());
            let fresh = Logged { timestamp, lead, request, seen, has_spread: false };
            let row = self
                .displaced
                .remove(&(place, HybridTime::at(timestamp, Lead(0))))
                .unwrap_or(fresh);
            if let Some(old) = self.rows.insert(place, row) {
                self.displaced.insert((place, HybridTime::at(old.timestamp, Lead(0))), old);
            }
        }
    }

    /// Gives the rows at `position`. It panics if a write does not come after one that its author had seen.
    pub fn rows_at(&self, position: &Vclock) -> Vec<Json> {
        let (mut leads, mut writes) = (BTreeMap::new(), BTreeMap::new());
        for (&(origin, lsn), row) in
            self.rows.iter().filter(|((id, lsn), _)| *lsn <= position.get(*id))
        {
            let lead = leads.entry(origin).or_insert(Lead(0));
            *lead = row.lead.unwrap_or(*lead);
            if let Some(request) = &row.request {
                writes.insert(
                    (HybridTime::at(row.timestamp, *lead), origin, lsn),
                    (request, &row.seen),
                );
            }
        }
        let mut database = self.empty_node();
        let mut seen_so_far = Vclock::default();
        for (&(_, origin, lsn), (request, seen)) in &writes {
            debug!("the model runs {origin}:{lsn}, which has seen {seen}");
            let is_seen = lsn <= seen_so_far.get(origin);
            assert!(!is_seen, "{origin}:{lsn} comes after a write that has seen it");
            seen_so_far.merge(seen);
            seen_so_far.set(origin, lsn);
            // One node would refuse some of them.
            _ = database.write(request, ADMIN, &first_id(), Timestamp::default());
        }
        rows_of(&database)
    }
}
