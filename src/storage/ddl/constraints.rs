//! The rules for clients' changes that touch constraints, foreign keys and the functions of defaults.

use super::cannot_alter;
use crate::proto::msgpack::Token;
use crate::proto::{Code, Result};
use crate::storage::catalog::Catalog;
use crate::storage::schema::{FunctionId, Scope, SpaceDef, system};
use crate::storage::space::Space;
use crate::storage::tuple::Tuple;

/// These are fields of `_func`.
const NAME: u32 = 2;
const BODY: u32 = 5;
const IS_DETERMINISTIC: u32 = 11;

fn function(catalog: &Catalog, id: FunctionId) -> Result<(&Tuple, String)> {
    let missing = || Code::NO_SUCH_FUNCTION.error(format!("Function '{}' does not exist", id.0));
    let row = catalog.function(id).ok_or_else(missing)?;
    let name = if let Token::Str(name) = row.field(NAME) { name } else { b"" };
    Ok((row, String::from_utf8_lossy(name).into_owned()))
}

fn has_body(function: &Tuple) -> bool {
    matches!(function.field(BODY), Token::Str([_, ..]))
}

/// Each function and space that `def` names must be there for as long as its tuples are, on every member.
pub fn check_definition(def: &SpaceDef, catalog: &Catalog) -> Result<()> {
    for constraint in &def.constraints {
        let (row, name) = function(catalog, constraint.function)?;
        let problem = match row.field(IS_DETERMINISTIC) {
            _ if !has_body(row) => format!("lua function '{name}' must have persistent body"),
            Token::Bool(true) => continue,
            _ => format!("function '{name}' must be deterministic"),
        };
        return Err(Code::CREATE_CONSTRAINT.error(format!(
            "Failed to create constraint '{}' in space '{}': constraint {problem}",
            constraint.name, def.name
        )));
    }
    for default in &def.default_functions {
        let (row, name) = function(catalog, default.function)?;
        if !has_body(row) {
            return Err(Code::CREATE_DEFAULT_FUNC.error(format!(
                "Failed to create field default function '{name}': Lua function must have persistent body"
            )));
        }
    }
    for key in def.foreign_keys.iter().filter(|key| key.parent != def.id) {
        let is_temporary = |def: &SpaceDef| def.scope == Scope::Temporary;
        let problem = match catalog.find(key.parent).map(|parent| &parent.def) {
            None => format!("foreign space '{}' was not found by id", key.parent),
            Some(parent) if is_temporary(parent) && !is_temporary(def) => {
                "foreign key from non-data-temporary space can't refer to data-temporary space"
                    .into()
            }
            Some(parent) if parent.is_local && !def.is_local => {
                "foreign key from non-local space can't refer to local space".into()
            }
            // The node writes those by itself, and checks no key then.
            Some(parent) if system::contains(parent.id) => {
                "foreign key can't refer to a system space".into()
            }
            Some(_) => continue,
        };
        return Err(Code::CREATE_FOREIGN_KEY.error(format!(
            "Failed to create foreign key '{}' in space '{}': {problem}",
            key.name, def.name
        )));
    }
    let is_lasting = |child: &Space| child.def.id != def.id && child.def.scope != Scope::Temporary;
    match def.scope == Scope::Temporary && catalog.children_of(def.id).any(is_lasting) {
        true => Err(cannot_alter(
            def,
            "foreign key from non-data-temporary space can't refer to data-temporary space",
        )),
        false => Ok(()),
    }
}

/// Holds the tuples of `new` to those of its foreign keys that `old` has not had on the same fields.
pub fn check_tuples(old: &SpaceDef, new: &Space, catalog: &Catalog) -> Result<()> {
    let has_same_names = old.fields.iter().zip(&new.def.fields).all(|(a, b)| a.name == b.name);
    let keys = new.def.foreign_keys.iter();
    keys.filter(|key| !has_same_names || !old.foreign_keys.contains(key)).try_for_each(|key| {
        let parent = if key.parent == new.def.id { Some(new) } else { catalog.find(key.parent) };
        new.tuples().try_for_each(|tuple| key.check_parent(&new.def, tuple.bytes(), parent))
    })
}

/// Fails if another space that `is_in_the_way` has a foreign key to `space`.
pub fn check_unreferenced(
    space: &SpaceDef,
    catalog: &Catalog,
    is_in_the_way: impl Fn(&Space) -> bool,
) -> Result<()> {
    match catalog.children_of(space.id).any(|it| it.def.id != space.id && is_in_the_way(it)) {
        true => Err(cannot_alter(space, "space is referenced by foreign key")),
        false => Ok(()),
    }
}

/// Says what keeps a function from being dropped or changed.
pub fn user_of_function(id: FunctionId, catalog: &Catalog) -> Option<&'static str> {
    catalog.function_users().find_map(|space| match &*space.def {
        def if def.constraints.iter().any(|it| it.function == id) => {
            Some("is referenced by constraint")
        }
        def if def.default_functions.iter().any(|it| it.function == id) => {
            Some("is referenced by field default value")
        }
        _ if space.index_defs().iter().any(|it| it.function == Some(id)) => Some("has references"),
        _ => None,
    })
}
