//! Copying a cluster's schema: to a router, which has its spaces without their tuples, and to a new replica set.

use std::collections::{HashMap, HashSet};

use super::tables::granted_kind;
use super::{Description, Edit, Kind, Object, apply_what_fits, edits_since, text};
use crate::proto::{
    Dml, InstanceUuid, ReplicaId, ReplicasetUuid, Result, Timestamp, UserId, Vclock,
};
use crate::storage::{Atomic, Database, Loader, Quota, Visibility, Writer};

type ByKey<'a> = HashMap<(Kind, [&'a [u8]; 3]), &'a Object>;

fn by_key<'a>(objects: impl IntoIterator<Item = &'a Object>) -> ByKey<'a> {
    objects.into_iter().map(|object| (object.key(), object)).collect()
}

/// The users that were made through a router, and the roles that those hold. Others may log in to storages only.
fn shared_users(cluster: &Description) -> HashSet<&str> {
    let users = cluster.0.iter().filter(|object| object.kind == Kind::User).map(Object::subject);
    let mut shared: HashSet<_> =
        users.filter(|user| cluster.is_marked(*user)).map(|(_, name)| name).collect();
    loop {
        let grants =
            cluster.0.iter().filter(|it| it.kind == Kind::Grant && text(&it.row, 2) == "role");
        let held = grants.filter(|grant| shared.contains(grant.subject().1));
        let mut roles = held.map(|grant| text(&grant.row, 3));
        match roles.find(|role| !shared.contains(role) && cluster.has((Kind::User, role))) {
            Some(role) => _ = shared.insert(role),
            None => return shared,
        }
    }
}

/// The edits with which a router that has `local` gets `cluster`. What the router has made itself stays.
pub fn mirror(cluster: &Description, local: &Description) -> Vec<Edit> {
    let (users, existing) = (shared_users(cluster), by_key(&local.0));
    let named = local.0.iter().filter(|object| object.kind.is_named()).map(Object::subject);
    let (marked, own): (HashSet<_>, HashSet<_>) =
        named.partition(|subject| existing.contains_key(&Object::mark_of(*subject).key()));
    let is_wanted = |object: &&Object| match object.subject() {
        (Kind::User, name) => users.contains(name),
        (Kind::Function, name) if name.starts_with("vshard.storage.") => false,
        (Kind::Mark, _) => false,
        subject => !own.contains(&subject),
    };
    let wanted: Vec<_> = cluster.0.iter().filter(is_wanted).collect();
    let marks =
        wanted.iter().filter(|it| it.kind.is_named()).map(|it| Object::mark_of(it.subject()));
    let marks: Vec<_> = marks.collect();
    let goal = by_key(wanted.iter().copied().chain(&marks));
    let copies =
        local.0.iter().filter(|it| it.kind == Kind::Mark || marked.contains(&it.subject()));
    let differs = |object: &Object, others: &ByKey| {
        others.get(&object.key()).is_none_or(|other| !other.is_like(object))
    };
    // The spaces are empty, and a format changes most easily while no index depends on it.
    let changed = wanted.iter().copied().filter(|it| differs(it, &existing));
    let redone: HashSet<_> = changed
        .chain(copies.clone().filter(|it| differs(it, &goal)))
        .filter(|object| (Kind::Space..=Kind::SpaceSequence).contains(&object.kind))
        .map(Object::subject)
        .collect();
    let is_redone = |object: &Object| match object.kind {
        Kind::Index | Kind::IndexFunction | Kind::SpaceSequence => {
            redone.contains(&object.subject())
        }
        // A function cannot be altered, and its grants go with it.
        Kind::Function => differs(object, &goal) || differs(object, &existing),
        Kind::Grant => granted_kind(&object.row) == Some(Kind::Function),
        _ => false,
    };
    let removals = copies
        .rev()
        .filter(|it| !goal.contains_key(&it.key()) || it.kind != Kind::Grant && is_redone(it));
    let puts =
        wanted.iter().copied().chain(&marks).filter(|it| is_redone(it) || differs(it, &existing));
    let puts = puts.map(|object| Edit::put(object, existing.get(&object.key()).copied()));
    removals.map(Edit::removal).chain(puts).collect()
}

/// The edits with which a replica set that has `local` gets what it lacks of `cluster`. They remove nothing.
pub fn catch_up(cluster: &Description, local: &Description) -> Vec<Edit> {
    let (users, existing) = (shared_users(cluster), by_key(&local.0));
    let edit = |object: &Object| {
        let old = existing.get(&object.key()).copied();
        // Each storage's own user has the password of its own address.
        let is_own = matches!(object.subject(), (Kind::User, name) if !users.contains(name));
        old.is_none_or(|old| !is_own && !old.is_like(object)).then(|| Edit::put(object, old))
    };
    cluster.0.iter().filter_map(edit).collect()
}

/// A cluster's schema in a database that nobody else sees, in which definitions are parsed and tried out.
pub struct Scratch(Database);

impl Scratch {
    pub fn new() -> Result<Self> {
        let instance = InstanceUuid::random();
        let loader = Loader::bootstrap(ReplicasetUuid::random(), instance, None);
        loader.finish(instance, Vclock::default()).map(Self)
    }

    pub fn database(&self) -> &Database {
        &self.0
    }

    fn transact<T>(
        database: &mut Database,
        work: impl FnOnce(&mut Atomic) -> Result<T>,
    ) -> Result<T> {
        let writer = Writer { user: UserId::ADMIN, quota: Quota::UNLIMITED };
        let origin = Ok(ReplicaId::members().next().expect("there are some"));
        work(&mut database.atomic(writer, &origin, Timestamp::default()))
    }

    pub fn follow(&mut self, cluster: &Description) -> Result<()> {
        let edits = mirror(cluster, &super::Tables::of(&self.0).describe());
        let applied = Self::transact(&mut self.0, |atomic| apply_what_fits(atomic, edits));
        self.0.settle();
        applied.map(drop)
    }

    /// Gives a copy with those of the edits that can be made.
    pub fn after(&self, edits: &[Edit]) -> Result<Database> {
        let mut copy = self.0.fork(Visibility::Latest);
        Self::transact(&mut copy, |atomic| apply_what_fits(atomic, edits.to_vec())).map(|_| copy)
    }

    /// What `writes` would change.
    pub fn try_out(&self, writes: &[Dml]) -> Result<Vec<Edit>> {
        let mut copy = self.0.fork(Visibility::Latest);
        let start = copy.savepoint();
        Self::transact(&mut copy, |atomic| {
            writes.iter().try_for_each(|dml| atomic.write(dml).map(drop))
        })?;
        edits_since(&copy, &start)
    }
}
