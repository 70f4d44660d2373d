//! Listing users and their rights. No password hash is shown.

use std::collections::HashMap;

use itertools::Itertools;
use serde::Serialize;
use serde_json::{Value as Json, json};

use super::{Session, invalid};
use crate::typed::Result;

/// These are in the order of their bits.
const PRIVILEGES: [&str; 8] =
    ["read", "write", "execute", "session", "usage", "create", "drop", "alter"];
/// Each kind of object that has ids, and the view that names them.
const NAMES: [(&str, &str); 5] = [
    ("space", "_vspace"),
    ("function", "_vfunc"),
    ("sequence", "_vsequence"),
    ("user", "_vuser"),
    ("role", "_vuser"),
];

/// What `lycosa users` shows.
#[derive(Debug, Serialize)]
pub struct UserReport {
    /// Its name.
    pub name: String,
    /// It is "user" or "role".
    #[serde(rename = "type")]
    pub kind: String,
    /// One is set.
    pub has_password: bool,
    /// These are granted to it directly.
    pub roles: Vec<String>,
}

/// What `lycosa grants` shows.
#[derive(Debug, Serialize)]
pub struct GrantReport {
    /// The user or role that has the rights.
    pub user: String,
    /// Such as "read". Holding a role is "execute" on it.
    pub rights: Vec<&'static str>,
    /// The object's kind, such as "space" or "universe".
    #[serde(rename = "type")]
    pub kind: String,
    /// The object's name. There is none if the rights are on all of its kind.
    pub name: Option<String>,
}

fn text(value: &Json) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

impl Session {
    async fn view(&mut self, name: &str) -> Result<Vec<Json>> {
        self.select_json((name, None), &json!([])).await
    }

    /// Gives the users and roles that this user may see.
    pub async fn users(&mut self) -> Result<Vec<UserReport>> {
        let grants = self.grants(None).await?;
        let report = |row: Json| {
            let name = text(&row[2]);
            let roles = grants.iter().filter(|it| it.user == name && it.kind == "role");
            let roles = roles.filter(|it| it.rights.contains(&"execute"));
            let roles = roles.filter_map(|grant| grant.name.clone()).collect();
            // That of guest is the hash of no password.
            let has_password = row[0] != 0 && row[4].as_object().is_some_and(|it| !it.is_empty());
            UserReport { name, kind: text(&row[3]), has_password, roles }
        };
        Ok(self.view("_vuser").await?.into_iter().map(report).collect())
    }

    /// Gives the rights of one user or role, or of all, as far as this user may see them.
    pub async fn grants(&mut self, user: Option<&str>) -> Result<Vec<GrantReport>> {
        let mut names = HashMap::new();
        for (kind, view) in NAMES {
            let rows = self.view(view).await?.into_iter();
            names.extend(rows.map(|row| ((kind.to_owned(), row[0].as_u64()), text(&row[2]))));
        }
        let is_user =
            |wanted| names.iter().any(|((kind, _), name)| kind == "user" && name == wanted);
        if let Some(user) = user.filter(|user| !is_user(*user)) {
            return Err(invalid(format!("there is no user {user:?}; `lycosa users` lists them")));
        }
        let name = |kind: &str, id: &Json| {
            names.get(&(kind.to_owned(), id.as_u64())).cloned().unwrap_or_else(|| text(id))
        };
        let report = |row: Json| {
            let (kind, bits) = (text(&row[2]), row[4].as_u64().unwrap_or_default());
            let rights = (0..).zip(PRIVILEGES).filter(|(bit, _)| bits >> bit & 1 == 1);
            let is_one = row[3] != "" && !["universe", "lua_eval", "sql"].contains(&&*kind);
            GrantReport {
                user: name("user", &row[1]),
                rights: rights.map(|(_, right)| right).collect(),
                name: is_one.then(|| name(&kind, &row[3])),
                kind,
            }
        };
        let grants = self.view("_vpriv").await?.into_iter().map(report);
        Ok(grants.filter(|grant| user.is_none_or(|user| grant.user == user)).collect_vec())
    }
}
