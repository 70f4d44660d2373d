//! Bringing a space that exists up to its declaration.
//!
//! Programs of two versions declare in any order, so a declaration only ever adds a field or lets one be absent. Only a
//! migration, which runs once, makes a space stricter.

use itertools::Itertools;
use serde_json::{Value as Json, json};

use super::existing::{field_at, with_field};
use super::plan::{Plan, Purpose, mismatch};
use super::{Field, SpaceSchema};
use crate::proto::IndexId;
use crate::proto::msgpack::{self, Encode, Reader, encoded};
use crate::storage::buckets::ShardIndex;
use crate::storage::schema::{EXPIRE_BY, FieldDef, IndexDef, Scope, SpaceDef, system};
use crate::storage::{FieldType, Part, Tuple};
use crate::typed::{Result, codec};

const OPTIONS_FIELD: usize = 5;
pub(super) const FORMAT_FIELD: usize = 6;
const PARTS_FIELD: usize = 5;

impl SpaceSchema {
    fn means(&self, declared: &Field, found: &FieldDef) -> bool {
        declared.name == found.name
            || self.is_reflected && codec::is_same(&declared.name, &found.name)
    }
}

fn describe(name: &str, kind: FieldType, is_nullable: bool) -> String {
    format!("'{name}' of type {kind}{}", if is_nullable { ", optional" } else { "" })
}

/// Gives `map` with this flag, and without the word that could contradict it.
fn with_flag(map: &[u8], name: &str, flag: bool) -> Vec<u8> {
    let stays = |key: &[u8]| {
        Reader::new(key)
            .text()
            .is_ok_and(|key| key != name && (name, key) != ("is_nullable", "nullable_action"))
    };
    let kept = Vec::from_iter(msgpack::pairs(map).filter(|(key, _)| stays(key)));
    encoded(|out| {
        let out = out.map(kept.len() + 1);
        kept.iter().fold(out, |out, (key, value)| out.raw(key).raw(value)).str(name).bool(flag)
    })
}

impl Plan {
    /// Gives the declaration of a struct with the fields in the places that they have. Its own order means nothing.
    pub(super) fn aligned(&self, space: &SpaceSchema) -> Result<Option<SpaceSchema>> {
        if !space.is_reflected {
            return Ok(None);
        }
        let mut new = space.fields.clone();
        for field in &mut new {
            let parts = space.primary.iter().flat_map(|index| &index.parts);
            field.is_nullable &= !parts.map(|part| &part.field).contains(&field.name);
        }
        let def =
            self.existing.named(system::SPACE, &space.name).map(SpaceDef::parse).transpose()?;
        let (mut fields, mut unknown) = (Vec::new(), None);
        for found in def.iter().flat_map(|def| &def.fields) {
            let declared =
                new.iter().position(|it| space.means(it, found)).map(|at| new.remove(at));
            let FieldDef { name, kind, is_nullable, .. } = found;
            let is_bucket =
                name == self.existing.shard_index.as_deref().unwrap_or(ShardIndex::DEFAULT_NAME);
            if declared.is_none() && !is_nullable && found.default.is_none() && !is_bucket {
                unknown.get_or_insert(name);
            }
            fields.push(match declared {
                Some(it) if kind.contains(it.kind) || it.kind == FieldType::Any => {
                    Field { kind: *kind, ..it }
                }
                Some(it) => it,
                None => Field { name: name.clone(), kind: *kind, is_nullable: *is_nullable },
            });
        }
        if let Some((unknown, added)) = unknown.zip(new.first()) {
            return Err(mismatch(format!(
                "every row has the field '{unknown}', which the struct lacks, and the struct has '{}', which the space lacks; \
                 if they are one field, give it #[serde(rename)]",
                added.name
            )));
        }
        fields.append(&mut new);
        Ok(Some(SpaceSchema { fields, ..space.clone() }))
    }

    /// Gives the space's tuple as it will be.
    pub(super) fn evolve(&mut self, space: &SpaceSchema, mut tuple: Tuple) -> Result<Tuple> {
        let def = SpaceDef::parse(&tuple)?;
        let old = field_at(&tuple, FORMAT_FIELD).to_vec();
        let mut format = Vec::from_iter(msgpack::items(&old).map(<[u8]>::to_vec));
        let mut is_changed = space.fields.len() > def.fields.len();
        for (at, (found, declared)) in def.fields.iter().zip(&space.fields).enumerate() {
            if !space.means(declared, found) || found.kind != declared.kind {
                let found = describe(&found.name, found.kind, found.is_nullable);
                let declared = describe(&declared.name, declared.kind, declared.is_nullable);
                return Err(mismatch(format!("field {} is {found}, not {declared}", at + 1)));
            }
            match (found.is_nullable, declared.is_nullable) {
                (false, true) => self.allow_null_in_indexes(&def, at)?,
                (true, false) if self.purpose == Purpose::Migration => {}
                _ => continue,
            }
            (format[at], is_changed) =
                (with_flag(&format[at], "is_nullable", declared.is_nullable), true);
        }
        for field in space.fields.iter().skip(def.fields.len()) {
            let is_nullable = field.is_nullable || self.purpose == Purpose::Filling;
            format.push(msgpack::serialize(&Field { is_nullable, ..field.clone() }.describe()));
        }
        let old = def.expiry_field.map(|at| at as usize);
        if let Some(new) = space.expiry_position()?.filter(|new| Some(*new) != old) {
            if let Some(old) = old {
                if self.purpose == Purpose::Declaration {
                    let [old, new] = [&def.fields[old].name, &space.fields[new].name];
                    return Err(mismatch(format!("its rows expire by '{old}', not by '{new}'")));
                }
                format[old] = with_flag(&format[old], EXPIRE_BY, false);
            }
            (format[new], is_changed) = (with_flag(&format[new], EXPIRE_BY, true), true);
        }
        if is_changed {
            let format: Vec<u8> = encoded(|out| out.array(format.len()).raw(&format.concat()));
            tuple = self.update(system::SPACE, &tuple, FORMAT_FIELD, ("=", &format), &format);
        }
        let has_kind = |is_sync| {
            if is_sync {
                def.is_synchronous
            } else {
                def.is_asynchronous || def.scope != Scope::Replicated
            }
        };
        match space.is_synchronous.filter(|is_sync| !has_kind(*is_sync)) {
            None => Ok(tuple),
            Some(_) if self.purpose == Purpose::Filling => Ok(tuple),
            Some(is_sync)
                if self.purpose == Purpose::Migration && def.scope == Scope::Replicated =>
            {
                let options = with_flag(field_at(&tuple, OPTIONS_FIELD), "is_sync", is_sync);
                Ok(self.update(system::SPACE, &tuple, OPTIONS_FIELD, ("=", &options), &options))
            }
            Some(true) => {
                Err(mismatch("it is not synchronous; set is_sync in its row of _space".into()))
            }
            Some(false) => Err(mismatch(
                "it is not asynchronous; set is_sync to false in its row of _space".into(),
            )),
        }
    }

    /// This comes before the change of the format, which tells a later plan that it has been done.
    fn allow_null_in_indexes(&mut self, space: &SpaceDef, field: usize) -> Result<()> {
        for old in Vec::from_iter(self.existing.about(system::INDEX, space.id.0).cloned()) {
            let index = self.existing.index_def(&old, space)?;
            let is_strict = |part: &Part| part.field as usize == field && !part.is_nullable;
            if index.function.is_some() || !index.parts.iter().any(is_strict) {
                continue;
            }
            if index.id == IndexId::PRIMARY {
                let name = &space.fields[field].name;
                return Err(mismatch(format!(
                    "field '{name}' is in the primary key, and so cannot be optional"
                )));
            }
            let parts = msgpack::items(field_at(&old, PARTS_FIELD)).zip(&index.parts).map(
                |(encoded, part)| {
                    // Tarantool writes the parts as pairs while none has an option, and takes no mixture.
                    let pair = || {
                        msgpack::serialize(
                            &json!({"field": part.field, "type": part.kind.to_string()}),
                        )
                    };
                    let map =
                        if Reader::new(encoded).map().is_ok() { encoded.to_vec() } else { pair() };
                    if is_strict(part) { with_flag(&map, "is_nullable", true) } else { map }
                },
            );
            let parts: Vec<u8> = encoded(|out| out.array(index.parts.len()).raw(&parts.concat()));
            self.put(system::INDEX, Some(&old), with_field(&old, PARTS_FIELD, &parts));
        }
        Ok(())
    }

    /// An index that lets a part be null serves a field that must be there, too.
    pub(super) fn compare_indexes(
        &self,
        space: &SpaceDef,
        found: &IndexDef,
        declared: &IndexDef,
    ) -> Result<()> {
        let serves = |(found, declared): (&Part, &Part)| {
            (found.field, &found.path, found.kind, &found.collation)
                == (declared.field, &declared.path, declared.kind, &declared.collation)
                && found.is_nullable >= declared.is_nullable
        };
        if (found.is_unique, found.parts.len()) == (declared.is_unique, declared.parts.len())
            && found.parts.iter().zip(&declared.parts).all(serves)
        {
            return Ok(());
        }
        let [old, new] = [found, declared].map(|index| self.describe_index(space, index));
        let remedy = if found.id == IndexId::PRIMARY {
            ""
        } else {
            "; give it another name, or drop the old one first"
        };
        Err(mismatch(format!("index '{}' is {old}, not {new}{remedy}", found.name)))
    }

    fn describe_index(&self, space: &SpaceDef, index: &IndexDef) -> String {
        let part = |part: &Part| {
            let field = space.fields.get(part.field as usize);
            let mut text =
                field.map_or_else(|| format!("field {}", part.field + 1), |it| it.name.clone());
            text.extend(part.path.iter().map(ToString::to_string));
            text += &format!(": {}{}", if part.is_nullable { "optional " } else { "" }, part.kind);
            let collation = part
                .collation
                .as_ref()
                .and_then(|it| self.existing.about(system::COLLATION, it.id).next());
            text.extend(
                collation.and_then(|it| {
                    Some(format!(" by {}", Reader::new(field_at(it, 1)).text().ok()?))
                }),
            );
            text
        };
        format!(
            "{}on ({})",
            if index.is_unique { "unique " } else { "" },
            index.parts.iter().map(part).join(", ")
        )
    }
}

impl Field {
    pub(super) fn describe(&self) -> Json {
        json!({"name": self.name, "type": self.kind.to_string(), "is_nullable": self.is_nullable})
    }
}
