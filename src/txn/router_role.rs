//! The Store's part in being a router. It has the cluster's spaces without their tuples, so that it can check a
//! request's names and rights before it passes that on.

use std::collections::BTreeMap;

use super::data::{Data, WriteRules};
use crate::client::crud;
use crate::proto::msgpack::{self, Encode, Reader};
use crate::proto::vshard::Values;
use crate::proto::{Code, Dml, Error, IndexId, Result, Select, SpaceId, UserId, Write};
use crate::sharding::schema::{Edit, Kind, SHARDING_FUNCTIONS, SHARDING_KEYS, edits_since};
use crate::storage::schema::{Privileges, system};
use crate::storage::{Change, Database, Savepoint, Space, Tuple, Visibility, Writer};

/// What the Store or a script asks of the node's router. The answer is an array of values.
pub struct RouterCall {
    /// The storages check the rights of the user with this name.
    pub user: String,
    pub is_superuser: bool,
    pub request: RouterRequest,
}

pub enum RouterRequest {
    /// A function of `crud` or of `vshard.router`.
    Function {
        name: String,
        arguments: Values,
    },
    Select {
        space: String,
        index: String,
        select: Box<Select<'static>>,
    },
    Write {
        space: String,
        index: String,
        write: Write<'static>,
    },
    /// The answer has `tuple`, once the cluster has made the change.
    Change {
        edits: Vec<Edit>,
        tuple: Option<Tuple>,
    },
}

#[derive(Default)]
pub struct RouterRole {
    /// The node is no more than a router.
    pub is_on: bool,
    /// Whether each space's tuples are on the storages, for those asked about in this edition of the schema.
    routed: (u64, BTreeMap<SpaceId, bool>),
}

impl RouterCall {
    /// A superuser can have the storages do anything, whether they know its name or not.
    pub fn new(database: &Database, user: UserId, request: RouterRequest) -> Result<Self> {
        let access = database.access(Visibility::Latest);
        let is_superuser = access.check_universe(user, Privileges::EVERYTHING).is_ok();
        let user = access.name_of(if is_superuser { UserId::ADMIN } else { user })?.to_owned();
        Ok(Self { user, is_superuser, request })
    }
}

fn is_declaration(space: &Space) -> bool {
    [SHARDING_KEYS, SHARDING_FUNCTIONS].contains(&&*space.def.name)
}

fn index_name(space: &Space, id: IndexId) -> Result<String> {
    let found = space.index_defs().into_iter().find(|index| index.id == id);
    found.map_or_else(|| space.index(id).map(|_| String::new()), |index| Ok(index.name.clone()))
}

impl Data {
    /// Whether the tuples of `space` are on the storages.
    #[inline]
    pub(super) fn is_routed(&mut self, space: SpaceId) -> bool {
        self.router_role.is_on && self.is_marked(space)
    }

    fn is_marked(&mut self, id: SpaceId) -> bool {
        let (database, (edition, known)) = (&self.database, &mut self.router_role.routed);
        if std::mem::replace(edition, database.schema_edition()) != database.schema_edition() {
            known.clear();
        }
        let Ok(space) = database.space(id) else { return false };
        *known.entry(id).or_insert_with(|| {
            let key = Vec::new().array(1).str(Kind::Space.mark(&space.def.name)).clone();
            let marks = database.space(system::SCHEMA);
            marks.is_ok_and(|marks| marks.get(&key).is_some()) && !is_declaration(space)
        })
    }

    /// Whether a write to `space` is a change of the cluster's schema.
    #[inline]
    pub(super) fn is_cluster_schema(&self, space: SpaceId) -> bool {
        self.router_role.is_on
            && (system::contains(space) && space != system::CLUSTER
                || self.database.space(space).is_ok_and(is_declaration))
    }

    /// The user may well exist, so the client is to try again.
    pub(super) fn explain_refused_login(&self, refusal: Error) -> Error {
        match self.router_role.is_on && !self.env.sharder_state().knows_schema {
            true => Code::LOADING.error(format!(
                "{refusal}, but no storage has told this router the cluster's users yet; try again"
            )),
            false => refusal,
        }
    }

    /// The router's own copy of the space is empty, and must not pass for the real one.
    #[inline]
    pub(super) fn check_unrouted(&mut self, space: SpaceId) -> Result<()> {
        if !self.is_routed(space) {
            return Ok(());
        }
        Err(Code::UNSUPPORTED.error(format!(
            "The tuples of space '{}' are on the storages, which no transaction or script of a router reaches directly; use a plain request, crud, or vshard.router.callrw",
            self.database.space(space)?.def.name
        )))
    }

    pub(super) fn routed_select(&self, user: UserId, select: &Select) -> Result<RouterCall> {
        let space = self.database.space(select.space)?;
        self.database.access(Visibility::Committed).check_space(
            user,
            Privileges::READ,
            &space.def,
        )?;
        let (index, select) = (index_name(space, select.index)?, select.detached().into());
        let request = RouterRequest::Select { space: space.def.name.clone(), index, select };
        RouterCall::new(&self.database, user, request)
    }

    pub(super) fn routed_write(&self, user: UserId, dml: &Dml) -> Result<RouterCall> {
        let space = self.database.space(dml.space)?;
        self.database.access(Visibility::Latest).check_space(
            user,
            Privileges::WRITE,
            &space.def,
        )?;
        let index = match dml.write {
            Write::Update { index, .. } | Write::Delete { index, .. }
                if index != IndexId::PRIMARY =>
            {
                index_name(space, index)?
            }
            _ => String::new(),
        };
        let (space, write) = (space.def.name.clone(), dml.detached().0.write);
        RouterCall::new(&self.database, user, RouterRequest::Write { space, index, write })
    }

    /// Runs `work` on a copy of the router's schema, which checks it as any node would, and the user's rights too.
    pub(super) fn try_change(
        &self,
        user: UserId,
        work: impl FnOnce(&mut Database, &WriteRules) -> Result<Option<Tuple>>,
    ) -> Result<RouterCall> {
        let mut copy = self.database.fork(Visibility::Latest);
        let start = copy.savepoint();
        let tuple = work(&mut copy, &WriteRules::of(self))?;
        let edits = edits_since(&copy, &start)?;
        RouterCall::new(&self.database, user, RouterRequest::Change { edits, tuple })
    }

    /// Undoes a script's transaction if it has changed the schema of a router, and gives it as a change for the cluster.
    #[inline]
    pub(super) fn take_change_since(&mut self, start: &Savepoint) -> Option<Result<RouterCall>> {
        let is_definition = |it: &Change| matches!(it, Change::Tuple { space, .. } if self.is_cluster_schema(*space));
        if !self.router_role.is_on || !self.database.changes_since(start).any(is_definition) {
            return None;
        }
        let edits = edits_since(&self.database, start);
        self.database.abort(start);
        // Each statement has been held to its own user's rights, and that may have been any.
        let (user, is_superuser) = (String::new(), false);
        Some(edits.map(|edits| RouterCall {
            user,
            is_superuser,
            request: RouterRequest::Change { edits, tuple: None },
        }))
    }

    pub(super) fn try_definition(&self, user: UserId, dml: &Dml) -> Result<RouterCall> {
        self.try_change(user, |copy, WriteRules { origin, quota, now }| {
            copy.atomic(Writer { user, quota: *quota }, origin, *now).write(dml)
        })
    }
}

/// Gives the user as whom a function of `crud` or `vshard.router` runs. The right that its work needs is as good as the right to call it.
pub fn router_user(
    database: &Database,
    user: UserId,
    function: &str,
    arguments: &[u8],
) -> Result<UserId> {
    let access = database.access(Visibility::Committed);
    access.check_call(user, function).or_else(|denial| {
        let name = msgpack::items(arguments).next();
        let name = name.and_then(|name| Reader::new(name).text().ok());
        let space = name.and_then(|name| database.latest_space(name));
        match (function, crud::privilege_for(function).zip(space)) {
            ("vshard.router.members" | "vshard.router.hold_buckets", _) => {
                access.check_universe(user, Privileges::READ).map_err(|denial| {
                    denial.code.error(format!(
                        "{denial}; a cluster's backup and stream take the role 'replication'"
                    ))
                })
            }
            (_, Some((needed, space))) => access.check_space(user, needed, &space.def),
            _ => Err(denial),
        }
        .map(|()| user)
    })
}
