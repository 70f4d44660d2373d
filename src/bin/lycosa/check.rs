//! `lycosa check`.

use std::process::ExitCode;

use clap::{ArgMatches, Command, value_parser};

use crate::Outcome;
use crate::arguments::{Given, json, node, option, print};

pub fn command() -> Command {
    Command::new("check")
        .about("List what a Tarantool, or its data directory, has that would not work on lycosa")
        .after_help(
            "The status is 0 if there is nothing, 1 if there is, and 2 if the check has failed.",
        )
        .args([
            node(),
            option(
                "memtx-memory",
                "BYTES",
                "What lycosa would have [default: half of this machine's memory]",
            )
            .value_parser(value_parser!(usize)),
            json(),
        ])
}

pub async fn run(arguments: &ArgMatches) -> Outcome<ExitCode> {
    let findings = arguments.target()?.check(arguments.get_one("memtx-memory").copied()).await?;
    if arguments.get_flag("json") {
        print([serde_json::to_string(&findings)?])?;
    } else {
        // The texts have names and paths from the node.
        let line =
            |title, text: &String| format!("{title}: {}", text.replace(char::is_control, "?"));
        print(findings.obstacles.iter().map(|text| line("would not work", text)))?;
        print(findings.obstacles.is_empty().then_some("nothing was found that would not work"))?;
        print(findings.unchecked.iter().map(|text| line("not checked", text)))?;
    }
    Ok(u8::from(!findings.obstacles.is_empty()).into())
}
