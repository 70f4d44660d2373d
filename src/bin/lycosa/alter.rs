//! `lycosa alter-space`, `rename-space`, `truncate`, `drop-space` and `drop-index`.

use std::io::{self, IsTerminal, Write};

use clap::{ArgAction, ArgGroup, ArgMatches, Command};
use lycosa::internal::admin::{Alteration, SpaceChange, Target};

use crate::Outcome;
use crate::arguments::{Given, flag, node, option, required, space};
use crate::schema::{field, space_flags};

const ALTER_NOTES: &str = "No tuple is rewritten, so all must fit the new format. To add a field to a space that has tuples, \
add it as optional, fill it in, and then make it required.";
const DELETION_NOTES: &str =
    "If the space has tuples, it asks for the space's name again. A script must give --yes.";

pub fn commands() -> [Command; 5] {
    let command = |name, about| Command::new(name).about(about).args([node(), space()]);
    let repeated = |name, value, help| option(name, value, help).action(ArgAction::Append);
    let deletion = |name, about| {
        command(name, about).after_help(DELETION_NOTES).arg(flag("yes", "Do not ask"))
    };
    let changes = [
        repeated("add", "NAME:TYPE", "Add a last field, with a ? after the type if it is optional")
            .value_parser(field),
        repeated("change", "NAME:TYPE", "Give a field this type, and make it optional or required")
            .value_parser(field),
        repeated("rename-field", "OLD=NEW", "Give a field another name").value_parser(renaming),
        flag("no-expiry", "Let its tuples expire no more").conflicts_with("expire-by"),
    ];
    let changes = changes.into_iter().chain(space_flags()).map(|change| change.group("changes"));
    [
        command("alter-space", "Add, change or rename a space's fields, or change its options")
            .after_help(ALTER_NOTES)
            .group(ArgGroup::new("changes").required(true).multiple(true))
            .args(changes)
            .arg(flag("yes", "With --expire-by, do not ask")),
        command("rename-space", "Give a space another name").arg(required("NEW", "Its new name")),
        deletion("truncate", "Delete all tuples of a space"),
        deletion("drop-space", "Remove a space, with its tuples and the rights on it"),
        command("drop-index", "Remove a secondary index")
            .arg(required("INDEX", "The index's name")),
    ]
}

fn renaming(text: &str) -> Result<(String, String), &'static str> {
    let (old, new) = text.split_once('=').ok_or("write it as OLD=NEW")?;
    Ok((old.into(), new.into()))
}

fn alteration(arguments: &ArgMatches) -> Alteration {
    let fields = |name| {
        Vec::from_iter(
            arguments.all::<(_, lycosa::schema::Type)>(name).into_iter().map(|(spec, _)| spec),
        )
    };
    let mut alteration = Alteration {
        renamed: arguments.all("rename-field"),
        changed: fields("change"),
        added: fields("add"),
        adds_sequence: arguments.get_flag("auto-increment"),
        expiry: Some(arguments.all("expire-by").pop())
            .filter(|it| it.is_some() || arguments.get_flag("no-expiry")),
        ..Alteration::default()
    };
    if arguments.get_flag("sync") || arguments.get_flag("async") {
        alteration.options.insert("is_sync".into(), arguments.get_flag("sync").into());
    }
    alteration
}

/// The question names the node and the count, since the usual slip is the right command on the wrong node.
async fn confirm(target: &Target, space: &str, expiry: Option<&String>) -> Outcome {
    let rows = match target.open().await?.rows_at_stake(space).await? {
        Some(0) => return Ok(()),
        Some(count) => format!("the {count} tuples"),
        None => "all tuples".into(),
    };
    let rows = format!("{rows} of {space:?} on {}", target.label());
    let warning = match expiry {
        Some(field) => format!("this deletes any of {rows} whose {field:?} is in the past"),
        None => format!("this deletes {rows}"),
    };
    if !io::stdin().is_terminal() {
        return Err(format!("{warning}; give --yes to do that").into());
    }
    write!(io::stderr(), "warning: {warning}\nType the space's name to go on: ")?;
    match io::stdin().lines().next().transpose()?.is_some_and(|line| line.trim() == space) {
        true => Ok(()),
        false => Err("that is not its name, so nothing has been deleted".into()),
    }
}

pub async fn run(command: &str, arguments: &ArgMatches) -> Outcome {
    let (target, space) = (arguments.target()?, arguments.text("SPACE"));
    let change = match command {
        "alter-space" => SpaceChange::Alter(&alteration(arguments)),
        "rename-space" => SpaceChange::Rename(arguments.text("NEW")),
        "drop-index" => SpaceChange::DropIndex(arguments.text("INDEX")),
        "truncate" => SpaceChange::Truncate,
        _ => SpaceChange::Drop,
    };
    let expiry = match change {
        SpaceChange::Alter(alteration) => alteration.expiry.as_ref().and_then(Option::as_ref),
        _ => None,
    };
    let deletes = expiry.is_some() || matches!(change, SpaceChange::Truncate | SpaceChange::Drop);
    if deletes && !arguments.get_flag("yes") {
        confirm(&target, space, expiry).await?;
    }
    Ok(target.change_space(space, change).await?)
}
