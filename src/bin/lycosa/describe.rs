//! `lycosa spaces`, `describe`, `users` and `grants`.

use clap::{Arg, ArgMatches, Command};
use itertools::Itertools;
use lycosa::internal::admin::{FieldReport, IndexReport, Session, SpaceReport};
use serde_json::json;

use crate::arguments::{Given, json, node, note, print, space};
use crate::{Outcome, table};

pub fn commands() -> [Command; 4] {
    let command = |name, about| Command::new(name).about(about).args([node(), json()]);
    [
        command("spaces", "List the spaces, with their sizes and indexes"),
        command("describe", "Show a space's fields and indexes").arg(space()),
        command("users", "List the users and roles"),
        command("grants", "List the rights of a user or a role, or of all")
            .arg(Arg::new("USER").help("Only this one's")),
    ]
}

fn report(arguments: &ArgMatches, json: serde_json::Value, lines: Vec<String>) -> Outcome {
    if arguments.get_flag("json") { print([json]) } else { print(lines) }
}

/// Without a login a list is short or empty, which must not pass for all there is.
async fn listing_session(arguments: &ArgMatches) -> Outcome<Session> {
    let session = arguments.session().await?;
    note(session.note_for_guest()).map(|()| session)
}

fn yes_or_no(is_so: bool) -> String {
    if is_so { "yes" } else { "no" }.into()
}

fn rows(space: &SpaceReport) -> String {
    space.rows.map_or("?".into(), |rows| rows.to_string())
}

pub async fn spaces(arguments: &ArgMatches) -> Outcome {
    let spaces = listing_session(arguments).await?.spaces().await?;
    let row = |space: &SpaceReport| {
        let indexes = space.indexes.iter().map(|index| &index.name).join(", ");
        let (id, properties) = (space.id.to_string(), space.properties.join(", "));
        [space.name.clone(), id, rows(space), indexes, properties]
    };
    let head = ["NAME", "ID", "ROWS", "INDEXES", "PROPERTIES"];
    let lines = table::lines(head, spaces.iter().map(row), |column| [1, 2].contains(&column));
    report(arguments, json!({"spaces": spaces}), lines)
}

pub async fn describe(arguments: &ArgMatches) -> Outcome {
    let space = arguments.session().await?.describe(arguments.text("SPACE")).await?;
    let field = |FieldReport { name, kind, optional, auto_increment, default }: &FieldReport| {
        let default = auto_increment.then(|| "auto-increment".into()).or(default.clone());
        [name.clone(), kind.clone(), yes_or_no(*optional), default.unwrap_or_default()]
    };
    let index = |IndexReport { name, kind, unique, parts }: &IndexReport| {
        [name.clone(), kind.clone(), yes_or_no(*unique), parts.join(", ")]
    };
    let title = format!("{}: id {}, {} rows", space.name, space.id, rows(&space));
    let title = [&title].into_iter().chain(&space.properties).join(", ");
    let (fields, indexes) = (space.fields.iter().map(field), space.indexes.iter().map(index));
    let fields = table::lines(["FIELD", "TYPE", "OPTIONAL", "DEFAULT"], fields, |_| false);
    let indexes = table::lines(["INDEX", "TYPE", "UNIQUE", "KEY"], indexes, |_| false);
    report(arguments, json!(space), [vec![title], fields, indexes].join(&String::new()))
}

pub async fn users(arguments: &ArgMatches) -> Outcome {
    let users = listing_session(arguments).await?.users().await?;
    let rows = users.iter().map(|user| {
        [user.name.clone(), user.kind.clone(), yes_or_no(user.has_password), user.roles.join(", ")]
    });
    let lines = table::lines(["NAME", "TYPE", "PASSWORD", "ROLES"], rows, |_| false);
    report(arguments, json!({"users": users}), lines)
}

pub async fn grants(arguments: &ArgMatches) -> Outcome {
    let user = arguments.get_one::<String>("USER").map(String::as_str);
    let grants = listing_session(arguments).await?.grants(user).await?;
    let rows = grants.iter().map(|grant| {
        let name = grant.name.clone().unwrap_or("*".into());
        [grant.user.clone(), grant.kind.clone(), name, grant.rights.join(", ")]
    });
    let lines = table::lines(["USER", "ON", "NAME", "RIGHTS"], rows, |_| false);
    report(arguments, json!({"grants": grants}), lines)
}
