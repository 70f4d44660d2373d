//! `lycosa check`: what a Tarantool has that would not work on lycosa.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::atomic::AtomicBool;

use itertools::Itertools;
use serde_json::{Value as Json, json};

use super::{Session, Target, invalid};
use crate::config::CONTROL_SOCKET;
use crate::lua::MISSING_MODULES;
use crate::proto::{self, Kind, msgpack, reply};
use crate::storage::files::recovery::{self, Recovered};
use crate::storage::files::{Directory, FileError};
use crate::typed::{ErrorKind, Result};

const APPLICATION: &str = include_str!("check.lua");
/// Each has the view through which a user sees its own part, if there is one.
const SYSTEM_SPACES: [(&str, &str); 5] = [
    ("_space", "_vspace"),
    ("_func", "_vfunc"),
    ("_trigger", "_trigger"),
    ("_fk_constraint", "_fk_constraint"),
    ("_ck_constraint", "_ck_constraint"),
];

/// What a check has found.
#[derive(Debug, Default, serde::Serialize)]
pub struct Findings {
    /// Each would not work, and has its remedy.
    pub obstacles: Vec<String>,
    /// Each names something that could not be looked at.
    pub unchecked: Vec<String>,
}

/// The rows of each of [`SYSTEM_SPACES`].
type Definitions = BTreeMap<&'static str, Vec<Json>>;

fn obstacles_in(definitions: &Definitions) -> Vec<String> {
    let rows = |space| definitions.get(space).into_iter().flatten();
    let names: BTreeMap<_, _> = rows("_space").map(|row| (row[0].as_u64(), &row[2])).collect();
    let space =
        |id: &Json| names.get(&id.as_u64()).map_or_else(|| id.to_string(), ToString::to_string);
    let views = rows("_space").filter(|row| row[5]["view"] == true);
    let views = views.map(|row| format!("the space {} is an SQL view; drop it", row[2]));
    let functions = rows("_func").filter_map(|row| match &*row[4].as_str()?.to_ascii_uppercase() {
        "C" => Some(format!(
            "the function {} is in C; write it in Lua, or in Rust as a procedure",
            row[2]
        )),
        "SQL_EXPR" => Some(format!("the function {} is in SQL; write it in Lua", row[2])),
        _ => None,
    });
    let triggers = rows("_trigger").map(|row| {
        format!("the trigger {} of the space {} is in SQL; use on_replace", row[0], space(&row[1]))
    });
    let keys = rows("_fk_constraint").map(|row| (&row[0], &row[1]));
    let constraints = keys.chain(rows("_ck_constraint").map(|row| (&row[1], &row[0])));
    let constraints = constraints.map(|(name, id)| format!("the constraint {name} of the space {} is in SQL, and is not enforced; define it in the space's format", space(id)));
    views.chain(functions).chain(triggers).chain(constraints).collect()
}

impl Findings {
    fn note_size(&mut self, size: usize, memory: usize) {
        if size > memory {
            self.obstacles.push(format!(
                "its tuples take {size} bytes, those of vinyl included, and memtx_memory would be {memory}; give lycosa more memory"
            ));
        }
    }

    fn of_directory(path: &Path, memory: usize) -> Result<Self> {
        let mut findings = Self::default();
        findings.unchecked.push(
            "the application's modules and its use of SQL, which only a running Tarantool shows"
                .into(),
        );
        let recover = || {
            recovery::recover(
                &Directory::inspect(path)?,
                recovery::Options::default(),
                &AtomicBool::new(false),
            )
        };
        match recover() {
            Ok(Recovered { database, .. }) => {
                let rows = |name| {
                    database
                        .latest_space(name)
                        .into_iter()
                        .flat_map(|space| space.tuples())
                        .map(|row| proto::loosely(row.bytes()))
                };
                findings.obstacles = obstacles_in(
                    &SYSTEM_SPACES.iter().map(|(name, _)| (*name, rows(name).collect())).collect(),
                );
                findings.note_size(database.spaces().map(|space| space.content().1).sum(), memory);
            }
            Err(error @ FileError::Vinyl { .. }) => {
                findings.obstacles.push(error.to_string());
                findings
                    .unchecked
                    .push("all the rest; give the address of the running Tarantool".into());
            }
            Err(error) => return Err(invalid(error.to_string())),
        }
        Ok(findings)
    }
}

impl Session {
    /// `memory` is what `memtx_memory` would be.
    pub(super) async fn check(&mut self, memory: usize) -> Result<Findings> {
        let (mut findings, mut definitions) = (Findings::default(), Definitions::new());
        let spaces = self.select_json(("_vspace", None), &json!([])).await?;
        // A later release lacks some of SQL's spaces, and a user with few rights does not see them.
        for (name, view) in
            SYSTEM_SPACES.into_iter().filter(|(_, view)| spaces.iter().any(|row| row[2] == *view))
        {
            match self.select_json((view, None), &json!([])).await {
                Err(error) if error.kind() == ErrorKind::AccessDenied => {}
                rows => _ = definitions.insert(name, rows?),
            }
        }
        findings.obstacles = obstacles_in(&definitions);
        if self.status().await?.package.0 == "lycosa" {
            return Ok(findings);
        }
        let arguments = msgpack::serialize(&[MISSING_MODULES]);
        match self.remote.ask(Kind::EVAL, |out| proto::encode_eval(APPLICATION, &arguments, out)).await {
            Ok(row) => {
                let mut texts = msgpack::items(reply::data_of(&row.body)?).map(proto::loosely).filter_map(|it| it.as_str().map(String::from));
                findings.note_size(texts.next().and_then(|size| size.parse().ok()).unwrap_or_default(), memory);
                findings.obstacles.extend(texts.dedup());
            }
            Err(error) => findings.unchecked.push(format!(
                "the application, the size of the data, and what this user cannot see: {error}; check as admin"
            )),
        }
        Ok(findings)
    }
}

impl Target {
    /// Without `memory`, `memtx_memory` is taken to have its default on this machine.
    pub async fn check(&self, memory: Option<usize>) -> Result<Findings> {
        let (memory, path) =
            (memory.unwrap_or_else(crate::node::default_quota), Path::new(&self.label));
        match self.directory.is_some() && !path.join(CONTROL_SOCKET).exists() {
            true => Findings::of_directory(path, memory),
            false => self.open().await?.check(memory).await,
        }
    }
}
