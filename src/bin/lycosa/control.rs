//! `lycosa set`, `checkpoint`, `promote`, `demote`, `switchover`, `resume`, `rejoin`, `acknowledge` and `remove-member`.

use std::time::Duration;

use clap::{Arg, ArgMatches, Command, value_parser};
use itertools::Itertools;
use lycosa::Config;
use lycosa::internal::admin::Target;
use serde_json::{Map, Value as Json, json};
use tokio::signal::unix::{SignalKind, signal};

use crate::Outcome;
use crate::arguments::{Given, flag, node, option, print, required};

pub fn commands() -> [Command; 9] {
    let command = |name, about| Command::new(name).about(about).arg(node());
    [
        command("set", "Change options of a running node. Only read_only outlasts a restart").arg(
            required(
                "OPTION=VALUE",
                "Such as read_only=false; nothing after the = restores the default",
            )
            .num_args(1..),
        ),
        command("checkpoint", "Write a snapshot, and wait for it"),
        command("promote", "Make a node the leader, or the owner of the synchronous queue"),
        command("demote", "Make the leader, or the owner of the queue, step down"),
        command("switchover", "Pass the writes from a master to its replica, losing none; for a set without elections").args([
            required("SUCCESSOR", "The replica. The two must follow each other"),
            flag("force", "Even if a Tarantool has what 'lycosa check' lists"),
            option("timeout", "SECONDS", "After which NODE takes writes again, if the replica has not caught up")
                .default_value("10")
                .value_parser(value_parser!(u16).range(1..)),
        ]),
        command("resume", "Try the links again that have stopped, once their cause is removed")
            .arg(flag("accept-divergence", "Also stop comparing the rows so far, once two nodes have been made equal by hand")),
        command("rejoin", "Replace a node's data with a peer's; its old files are set aside")
            .arg(Arg::new("SOURCE").help("The address, UUID or name of a peer that it follows [default: one that it cannot follow]")),
        command("acknowledge", "Say that the data which a rejoin has set aside has been seen to. No file is deleted"),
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

/// Runs `checkpoint`, `demote`, `resume`, `rejoin` and `acknowledge`.
pub async fn call(command: &str, arguments: &ArgMatches) -> Outcome {
    let function =
        if command == "checkpoint" { "box.snapshot".into() } else { format!("box.ctl.{command}") };
    let argument = match command {
        "resume" => Some(json!({"accept_divergence": arguments.get_flag("accept-divergence")})),
        "rejoin" => arguments.get_one::<String>("SOURCE").map(|source| json!(source)),
        _ => None,
    };
    Ok(arguments.session().await?.call_json(&function, argument.as_slice()).await.map(drop)?)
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
    let replaced = arguments.target()?.configure(options).await?;
    print(replaced.iter().map(|id| {
        format!("member {id} cannot be reached, and is now on record as a former master; to let it write beside this node, set read_only=false on it too")
    }))
}

pub async fn promote(arguments: &ArgMatches) -> Outcome {
    Ok(arguments.target()?.promote().await?)
}

pub async fn switchover(arguments: &ArgMatches) -> Outcome {
    let time_limit = Duration::from_secs((*arguments.one::<u16>("timeout")).into());
    // A terminal that closes must not leave the replica set without a master either.
    let (stop, mut hangup) = (crate::catch_stop_signals()?, signal(SignalKind::hangup())?);
    let interruption = async {
        tokio::select! { _ = stop => {} _ = hangup.recv() => {} }
    };
    let successor = Target::parse(arguments.text("SUCCESSOR"))?;
    Ok(arguments
        .target()?
        .switch_over(&successor, (time_limit, arguments.get_flag("force")), interruption)
        .await?)
}

pub async fn remove_member(arguments: &ArgMatches) -> Outcome {
    Ok(arguments
        .target()?
        .remove_member(arguments.text("MEMBER"), arguments.get_flag("force"))
        .await?)
}
