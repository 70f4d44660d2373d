//! `lycosa set`, `checkpoint`, `promote`, `demote`, `switchover`, `resume` and `remove-member`.

use std::time::Duration;

use clap::{ArgMatches, Command, value_parser};
use itertools::Itertools;
use lycosa::Config;
use lycosa::internal::admin::{Target, encode_json};
use serde_json::{Map, Value as Json};

use crate::Outcome;
use crate::arguments::{Given, flag, node, option, required};

pub fn commands() -> [Command; 7] {
    let command = |name, about| Command::new(name).about(about).arg(node());
    [
        command("set", "Change options of a running node, until it restarts").arg(
            required(
                "OPTION=VALUE",
                "Such as read_only=false; nothing after the = restores the default",
            )
            .num_args(1..),
        ),
        command("checkpoint", "Write a snapshot, and wait for it"),
        command("promote", "Make a node the leader, or the owner of the synchronous queue"),
        command("demote", "Make it give that up"),
        command("switchover", "Pass the writes from a master to its replica, losing none; for a set without elections").args([
            required("SUCCESSOR", "The replica. The two must follow each other"),
            option("timeout", "SECONDS", "After which NODE takes writes again, if the replica has not caught up")
                .default_value("10")
                .value_parser(value_parser!(u16).range(1..)),
        ]),
        command("resume", "Try the links again that have stopped, once their cause is removed"),
        command(
            "remove-member",
            "Take a member out of the replica set, which frees its id and its xlogs",
        )
        .args([
            required("MEMBER", "Its id, name or UUID. NODE must be a master"),
            flag("force", "Even if it is connected"),
        ]),
    ]
}

pub async fn call(function: &str, arguments: &ArgMatches) -> Outcome {
    Ok(arguments.session().await?.call_json(function, &[]).await.map(drop)?)
}

pub async fn set(arguments: &ArgMatches) -> Outcome {
    let mut options = Map::new();
    for setting in arguments.all::<String>("OPTION=VALUE") {
        let (name, value) =
            setting.split_once('=').ok_or("write each as OPTION=VALUE, such as read_only=false")?;
        let name = name.trim().replace('-', "_");
        // Tarantool wants each value in its own type.
        let is_list = Config::OPTIONS.iter().any(|option| option.name == name && option.is_list);
        let value = match value.parse::<Json>() {
            Ok(value) => value,
            Err(_) if value.is_empty() => Json::Null,
            // A comma may also be part of a password.
            Err(_) if is_list && value.split(',').map(|part| part.contains('@')).all_equal() => {
                value.split(',').collect()
            }
            Err(_) => value.into(),
        };
        options.insert(name, value);
    }
    Ok(arguments.session().await?.call_json("box.cfg", &[options.into()]).await.map(drop)?)
}

pub async fn switchover(arguments: &ArgMatches) -> Outcome {
    let patience = Duration::from_secs((*arguments.one::<u16>("timeout")).into());
    Ok(arguments
        .target()?
        .switch_over(&Target::parse(arguments.text("SUCCESSOR"))?, patience)
        .await?)
}

pub async fn remove_member(arguments: &ArgMatches) -> Outcome {
    let (mut session, wanted) = (arguments.session().await?, arguments.text("MEMBER"));
    let info = session.call_json("box.info", &[]).await?;
    let listed = &info["replication"];
    let mut members = listed
        .as_array()
        .into_iter()
        .flatten()
        .chain(listed.as_object().into_iter().flat_map(Map::values));
    let is_it = |member: &&Json| {
        member["id"].as_u64().is_some_and(|id| wanted.parse() == Ok(id))
            || member["uuid"] == wanted
            || member["name"] == wanted
    };
    let member = members
        .find(is_it)
        .ok_or_else(|| format!("there is no member {wanted:?}; `lycosa status` lists them"))?;
    if member["id"] == info["id"] {
        return Err(
            "a node cannot remove itself; make another one the master, and name that".into()
        );
    }
    if !arguments.get_flag("force")
        && ["upstream", "downstream"].iter().any(|link| member[link]["status"] == "follow")
    {
        return Err(format!(
            "member {} is connected; stop it first, or give --force",
            member["id"]
        )
        .into());
    }
    Ok(session
        .delete(("_cluster", None), &encode_json(&member["id"].to_string())?)
        .await
        .map(drop)?)
}
