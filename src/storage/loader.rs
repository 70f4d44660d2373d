//! Building a database from the tuples of a snapshot, a join or a bootstrap.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::catalog::{Catalog, Selection};
use super::database::Database;
use super::ddl;
use super::read_view::ConsensusMeta;
use super::schema::{FunctionId, IndexDef, SpaceDef, bootstrap, integer, system};
use super::space::Space;
use super::tuple::Tuple;
use super::versions::Image;
use crate::proto::msgpack::Token;
use crate::proto::{
    Code, Decision, Dml, Error, InstanceUuid, Kind, ReplicasetUuid, Result, RowRef, Rows,
    SequenceId, SpaceId, Vclock, Vote, Write, versions_in,
};

/// Collects tuples in any order, then sorts each index once and builds it from full nodes.
#[derive(Default)]
pub struct Loader {
    tuples: BTreeMap<SpaceId, Vec<Tuple>>,
    selection: Selection,
    /// The spaces that have turned out to be outside it.
    left_out: BTreeSet<SpaceId>,
    consensus_meta: ConsensusMeta,
    /// These are the parts of the encoded versions so far.
    versions: Vec<u8>,
}

impl Loader {
    /// The content of a new replica set whose only member is `founder`.
    pub fn bootstrap(
        replicaset: ReplicasetUuid,
        founder: InstanceUuid,
        admin_password: Option<&str>,
    ) -> Self {
        let mut loader = Self::default();
        for (space, tuple) in bootstrap::Tuples::new(replicaset, founder, admin_password).0 {
            loader.add(space, &tuple);
        }
        loader
    }

    /// Each space's definition must come before its tuples.
    pub fn selecting(selection: Selection) -> Self {
        Self { selection, ..Self::default() }
    }

    /// Takes rows that were parsed from a file's block.
    pub fn of_block(rows: &Rows) -> Result<Self> {
        let mut loader = Self::default();
        for row in rows.iter() {
            match Dml::split_checked_insert(row.body).filter(|_| row.header.kind == Kind::INSERT) {
                Some((space, tuple)) => loader.add(space, tuple),
                None => loader.add_row(row)?,
            }
        }
        Ok(loader)
    }

    pub fn add_row(&mut self, row: RowRef) -> Result<()> {
        match row.header.kind {
            Kind::INSERT => {
                if let (Dml { space, write: Write::Insert { tuple } }, meta) =
                    Dml::decode_logged(Kind::INSERT, row.body)?
                {
                    self.add(space, &tuple);
                    if let Some(part) = meta.and_then(versions_in) {
                        self.versions.extend(part);
                    }
                }
                Ok(())
            }
            Kind::RAFT => Vote::decode(row.body).map(|vote| self.consensus_meta.vote = vote),
            Kind::PROMOTE => Decision::decode(Kind::PROMOTE, row.body)
                .transpose()
                .map(|summary| self.consensus_meta.summary = summary),
            // The markers around those two in a join.
            Kind::JOIN_META | Kind::JOIN_SNAPSHOT => Ok(()),
            kind => Err(kind.unknown()),
        }
    }

    /// Takes over what another loader has collected.
    pub fn append(&mut self, part: Self) {
        let ConsensusMeta { vote, summary } = part.consensus_meta;
        if vote != Vote::default() {
            self.consensus_meta.vote = vote;
        }
        self.consensus_meta.summary = summary.or(self.consensus_meta.summary.take());
        self.versions.extend(part.versions);
        for (space, tuples) in part.tuples {
            self.tuples.entry(space).or_default().extend(tuples);
        }
    }

    #[inline]
    pub fn add(&mut self, space: SpaceId, tuple: &[u8]) {
        if self.selection.is_partial() {
            if self.left_out.contains(&space) {
                return;
            }
            let def = (space == system::SPACE)
                .then(|| SpaceDef::parse(&Tuple::new(tuple)).ok())
                .flatten();
            self.left_out.extend(def.filter(|def| !self.selection.has(def)).map(|def| def.id));
        }
        self.tuples.entry(space).or_default().push(Tuple::new(tuple));
    }

    /// Before 1.7.5 the system spaces did not keep to their own formats.
    fn check_version(&self) -> Result<()> {
        let row = self
            .tuples
            .get(&system::SCHEMA)
            .into_iter()
            .flatten()
            .find(|tuple| tuple.field(0) == Token::Str(b"version"));
        match row.map(|row| [1, 2, 3].map(|field| integer(row.field(field)).unwrap_or(0))) {
            Some(version @ [major, minor, patch]) if version < [1, 7, 5] => {
                Err(Error::unsupported(format_args!(
                    "the schema of Tarantool {major}.{minor}.{patch}: run box.schema.upgrade() and box.snapshot() in a later Tarantool first"
                )))
            }
            _ => Ok(()),
        }
    }

    /// `vclock` is the position that the tuples stand for.
    pub fn finish(mut self, instance: InstanceUuid, vclock: Vclock) -> Result<Database> {
        let mut index_tuples: BTreeMap<SpaceId, Vec<Tuple>> = BTreeMap::new();
        for tuple in self.tuples.get(&system::INDEX).into_iter().flatten() {
            index_tuples.entry(ddl::subject(tuple.bytes())?).or_default().push(tuple.clone());
        }
        self.check_version()?;
        let mut catalog = Catalog::default();
        for tuple in self.tuples.get(&system::SEQUENCE_DATA).into_iter().flatten() {
            catalog.set_sequence_value(
                SequenceId(ddl::subject(tuple.bytes())?.0),
                Some(integer(tuple.field(1))?),
            );
        }
        let collations = self.tuples.get(&system::COLLATION).cloned().unwrap_or_default();
        let collation =
            |id: u32| collations.iter().find(|tuple| tuple.field(0) == Token::Uint(id.into()));
        let functions = self.tuples.get(&system::FUNC).cloned().unwrap_or_default();
        let function =
            |FunctionId(id)| functions.iter().find(|it| it.field(0) == Token::Uint(id.into()));
        for tuple in self.tuples.get(&system::SPACE).cloned().unwrap_or_default() {
            let def = Arc::new(SpaceDef::parse(&tuple)?);
            let indexes = index_tuples.remove(&def.id).unwrap_or_default();
            let indexes = indexes.iter().map(|tuple| {
                Ok(IndexDef::parse(tuple, &def, collation)?.with_function(function).into())
            });
            let tuples = self.tuples.remove(&def.id).unwrap_or_default();
            let space = Space::build(def.clone(), indexes.collect::<Result<_>>()?, tuples)
                .map_err(|Error { code, message, .. }| {
                    code.error(format!("space '{}': {message}", def.name))
                })?;
            catalog.install(def.id, Some(space));
        }
        if let Some(id) = self.tuples.keys().next() {
            return Err(
                Code::NO_SUCH_SPACE.error(format!("Space '{id}' has tuples but no definition"))
            );
        }
        catalog.selection = self.selection;
        // Parts are missing only if `force_recovery` has passed over a block.
        let versions = Image::decode(&self.versions).unwrap_or_default();
        Database::new(catalog, instance, vclock, (&self.consensus_meta, &versions))
    }
}
