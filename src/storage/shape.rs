//! What it takes to make sense of a space's tuples and logged rows, without the space.

use std::sync::Arc;

use super::format::Format;
use super::key::KeyDef;
use super::persistent::HashMap;
use super::schema::{IndexDef, Scope, SpaceDef};
use super::space::Space;
use super::tuple::Tuple;
use super::update::{Dialect, OnFailure, Program};
use crate::proto::{Code, Operations, Result, SpaceId};

#[derive(Clone)]
pub struct Shape {
    pub id: SpaceId,
    /// This is `None` if the space is known only by its rows.
    def: Option<(Arc<SpaceDef>, Arc<Format>)>,
    primary: Option<Arc<KeyDef>>,
}

impl From<&Space> for Shape {
    fn from(space: &Space) -> Self {
        let primary = space.primary().ok().map(|primary| primary.order.clone());
        Self { id: space.def.id, def: Some((space.def.clone(), space.format.clone())), primary }
    }
}

impl Shape {
    pub fn unknown(id: SpaceId) -> Self {
        Self { id, def: None, primary: None }
    }

    /// Gives the shape under the definition in this tuple of `_space`.
    pub fn defined_by(&self, tuple: &Tuple) -> Result<Self> {
        let def = SpaceDef::parse(tuple)?;
        let format = Format::new(&def, [].into_iter())?;
        Ok(Self { def: Some((def.into(), format.into())), ..self.clone() })
    }

    /// Gives the shape with the primary index in this tuple of `_index`. Its collations are left out: keys are only
    /// extracted here, never ordered.
    pub fn keyed_by(&self, tuple: &Tuple) -> Self {
        let index = self.def().and_then(|def| IndexDef::parse_uncollated(tuple, def).ok());
        Self {
            primary: index.map(|index| KeyDef::new(&index.parts, true, &[]).into()),
            ..self.clone()
        }
    }

    pub fn def(&self) -> Option<&Arc<SpaceDef>> {
        self.def.as_ref().map(|(def, _)| def)
    }

    /// The name is empty if it is unknown.
    pub fn name(&self) -> &str {
        self.def().map_or("", |def| &def.name)
    }

    pub fn is_replicated(&self) -> bool {
        self.def().is_none_or(|def| def.scope == Scope::Replicated)
    }

    pub fn key_of(&self, tuple: &Tuple) -> Option<Vec<u8>> {
        self.primary.as_ref().map(|order| order.position_of(order.entry(tuple)))
    }

    /// What a logged UPDATE makes of `old`, or with `OnFailure::Skip`, a logged UPSERT.
    pub fn updated(
        &self,
        old: &Tuple,
        operations: &Operations,
        rules: (OnFailure, Dialect),
    ) -> Result<Tuple> {
        let Some((_, format)) = &self.def else {
            return Err(Code::NO_SUCH_SPACE.error(format!("Space '{}' no longer exists", self.id)));
        };
        let new = Tuple::new(
            &Program::parse(operations, format)?.run(old.bytes(), format, rules, false)?.tuple,
        );
        let moves =
            |order: &Arc<KeyDef>| order.compare(order.entry(old), order.entry(&new)).is_ne();
        Ok(if rules.0 == OnFailure::Skip && self.primary.as_ref().is_some_and(moves) {
            old.clone()
        } else {
            new
        })
    }
}

/// The shape of every space. A clone costs one reference count.
#[derive(Default, Clone)]
pub struct Shapes(HashMap<SpaceId, Arc<Shape>>);

impl Shapes {
    pub fn get(&self, id: SpaceId) -> Arc<Shape> {
        self.0.get(&id).cloned().unwrap_or_else(|| Shape::unknown(id).into())
    }

    pub fn named(&self, name: &str) -> Option<&Arc<Shape>> {
        self.0.values().find(|shape| shape.name() == name)
    }

    pub fn set(&mut self, id: SpaceId, shape: Option<Shape>) {
        match shape {
            Some(shape) => self.0.insert_mut(id, shape.into()),
            None => _ = self.0.remove_mut(&id),
        }
    }
}

impl FromIterator<Shape> for Shapes {
    fn from_iter<I: IntoIterator<Item = Shape>>(shapes: I) -> Self {
        Self(shapes.into_iter().map(|shape| (shape.id, shape.into())).collect())
    }
}
