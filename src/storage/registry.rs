//! The system tuples that requests consult, in parsed form.

use std::sync::Arc;

use super::catalog::Catalog;
use super::persistent::OrderedMap;
use super::schema::{Access, Binding, Membership, Sequence, system};
use super::tuple::Tuple;
use crate::proto::{Code, InstanceUuid, MemberSet, ReplicaId, Result, SequenceId, SpaceId};

/// A change makes a new one, which shares all that grows with the schema.
#[derive(Default, Clone)]
pub struct Registry {
    pub access: Access,
    pub membership: Membership,
    /// This is `None` once this node has been deleted from `_cluster`.
    pub own_id: Option<ReplicaId>,
    pub member_ids: MemberSet,
    sequences: OrderedMap<SequenceId, Sequence>,
    bindings: OrderedMap<SpaceId, Binding>,
}

impl Registry {
    pub fn depends_on(space: SpaceId) -> bool {
        use system::{CLUSTER, FUNC, PRIV, SCHEMA, SEQUENCE, SPACE_SEQUENCE, USER};
        matches!(space, USER | PRIV | FUNC | SCHEMA | CLUSTER | SEQUENCE | SPACE_SEQUENCE)
    }

    pub fn sequence(&self, id: SequenceId) -> Result<&Sequence> {
        self.sequences
            .get(&id)
            .ok_or_else(|| Code::NO_SUCH_SEQUENCE.error(format!("Sequence '{id}' does not exist")))
    }

    #[inline]
    pub fn binding(&self, space: SpaceId) -> Option<&Binding> {
        self.bindings.get(&space)
    }

    /// `earlier` has the users that connections may have logged in as.
    pub fn read(catalog: &Catalog, instance: InstanceUuid, earlier: &Access) -> Result<Arc<Self>> {
        let [users, grants, functions] =
            [system::USER, system::PRIV, system::FUNC].map(|space| catalog.tuples(space));
        let mut registry =
            Self { access: Access::parse(earlier, users, grants, functions)?, ..Self::default() };
        registry.read_membership(catalog, instance)?;
        for tuple in catalog.tuples(system::SEQUENCE) {
            registry.exchange_sequence(None, Some(tuple))?;
        }
        for tuple in catalog.tuples(system::SPACE_SEQUENCE) {
            registry.exchange_binding(None, Some(tuple))?;
        }
        Ok(registry.into())
    }

    /// Gives the registry of `catalog`, in which `new` has just taken the place of `old`.
    pub fn after(
        &self,
        (space, old, new): (SpaceId, Option<&Tuple>, Option<&Tuple>),
        catalog: &Catalog,
        instance: InstanceUuid,
    ) -> Result<Arc<Self>> {
        let mut next = self.clone();
        match space {
            system::USER => next.access.set_users(catalog.tuples(space))?,
            system::PRIV => next.access.exchange_grant(old, new),
            system::FUNC => next.access.exchange_function(old, new)?,
            system::SEQUENCE => next.exchange_sequence(old, new)?,
            system::SPACE_SEQUENCE => next.exchange_binding(old, new)?,
            _ => next.read_membership(catalog, instance)?,
        }
        Ok(next.into())
    }

    fn read_membership(&mut self, catalog: &Catalog, instance: InstanceUuid) -> Result<()> {
        let schema = catalog.find(system::SCHEMA).into_iter().flat_map(|schema| {
            Membership::KEY_PREFIXES.into_iter().flat_map(|it| schema.tuples_starting_with(it))
        });
        self.membership = Membership::parse(schema, catalog.tuples(system::CLUSTER))?;
        self.own_id = self.membership.id_of(instance);
        self.member_ids = self.membership.members.keys().copied().collect();
        Ok(())
    }

    fn exchange_sequence(&mut self, old: Option<&Tuple>, new: Option<&Tuple>) -> Result<()> {
        if let Some(old) = old {
            self.sequences.remove_mut(&Sequence::parse(old)?.id);
        }
        if let Some(new) = new.map(Sequence::parse).transpose()? {
            self.sequences.insert_mut(new.id, new);
        }
        Ok(())
    }

    fn exchange_binding(&mut self, old: Option<&Tuple>, new: Option<&Tuple>) -> Result<()> {
        if let Some(old) = old {
            self.bindings.remove_mut(&Binding::parse(old)?.space);
        }
        if let Some(new) = new.map(Binding::parse).transpose()? {
            self.bindings.insert_mut(new.space, new);
        }
        Ok(())
    }
}
