//! The list of all commands, its help, and `lycosa completions`.

use std::fmt::Write;

use clap::{ArgMatches, Command, value_parser};
use clap_complete::Shell;

use crate::arguments::{Given, print, required};
use crate::{
    Outcome, alter, bench, check, console, control, data, demo, describe, diff, export, files,
    import, lua, repair, router, run, schema, shards, status, tail,
};

const COMPLETIONS_NOTES: &str =
    "For bash, put this into ~/.bashrc: source <(lycosa completions bash)";

/// Each heading of the help, with its commands.
fn groups() -> [(&'static str, Vec<Command>); 7] {
    let [spaces, describe, users, grants] = describe::commands();
    let [create_space, create_index, of_users @ ..] = schema::commands();
    let completions = Command::new("completions")
        .about("Print the script with which a shell completes these commands")
        .after_help(COMPLETIONS_NOTES)
        .arg(required("SHELL", "The shell").value_parser(value_parser!(Shell)));
    let (of_spaces, of_data) = (
        [spaces, describe, create_space, create_index],
        [import::command(), export::command(), tail::command()],
    );
    let of_replication = [status::command(), shards::command(), diff::command(), repair::command()];
    [
        ("Run", vec![run::command(), router::command(), lua::command(), demo::command()]),
        ("Data", data::commands().into_iter().chain(of_data).collect()),
        ("Spaces", of_spaces.into_iter().chain(alter::commands()).collect()),
        ("Users", [users, grants].into_iter().chain(of_users).collect()),
        ("Nodes and replication", of_replication.into_iter().chain(control::commands()).collect()),
        ("Files and backups", files::commands().into()),
        ("Tools", vec![console::command(), check::command(), bench::command(), completions]),
    ]
}

pub fn all() -> Command {
    let (groups, root) = (groups(), Command::new("lycosa"));
    let commands = || groups.iter().flat_map(|(_, commands)| commands);
    let width = commands().map(|command| command.get_name().len()).max().unwrap_or(0);
    // clap lists all subcommands under one heading, so the list is written here.
    let (styles, mut list) = (root.get_styles(), String::new());
    let (header, literal) = (styles.get_header(), styles.get_literal());
    for (heading, commands) in &groups {
        _ = writeln!(list, "{header}{heading}:{header:#}");
        for command in commands {
            let (name, about) =
                (command.get_name(), command.get_about().cloned().unwrap_or_default());
            _ = writeln!(list, "  {literal}{name:width$}{literal:#}  {about}");
        }
        list.push('\n');
    }
    let template = format!(
        "{{about}}\n\n{{usage-heading}} {{usage}}\n\n{list}{header}Options:{header:#}\n{{options}}\n\n\
         `lycosa COMMAND --help` has a command's own arguments."
    );
    root.version(env!("CARGO_PKG_VERSION"))
        .about(env!("CARGO_PKG_DESCRIPTION"))
        .help_template(template)
        .subcommands(groups.into_iter().flat_map(|(_, commands)| commands))
        .subcommand_required(true)
        .arg_required_else_help(true)
}

pub fn completions(arguments: &ArgMatches) -> Outcome {
    // The generator panics if a write fails.
    let mut script = Vec::new();
    clap_complete::generate(*arguments.one::<Shell>("SHELL"), &mut all(), "lycosa", &mut script);
    print([String::from_utf8(script)?.trim_end()])
}
