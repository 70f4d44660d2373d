//! `lycosa get`, `put`, `delete`, `select` and `import`.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Arg, ArgMatches, Command, value_parser};
use lycosa::internal::admin::{self, Import, encode_json};
use serde_json::json;

use crate::Outcome;
use crate::arguments::{Given, flag, json, node, option, print, required};

const VALUES: &str = "Values are JSON, with the tags of `lycosa export` for what JSON lacks. A key of several parts is an array. \
A key that is not JSON is taken for text.";
const IMPORT_NOTES: &str = "It reads the lines of `lycosa export`, with or without --raw. The spaces must exist. It stops at the first \
line that fails, and names it; a few hundred later lines may have been written too, so go on with --replace.";

pub fn commands() -> [Command; 5] {
    let command = |name, about| {
        Command::new(name)
            .about(about)
            .after_help(VALUES)
            .args([node(), required("SPACE", "The space's name")])
    };
    let key = || required("KEY", "Such as 7, lycosa or '[7, \"a\"]'").allow_negative_numbers(true);
    let index = || option("index", "NAME", "Use this index instead of the primary one");
    [
        command("get", "Print the tuple with a key; exit with 1 if there is none")
            .args([key(), index()]),
        command("put", "Write a tuple, in place of any with its key")
            .arg(required("TUPLE", "Such as '[7, \"Lycosa\"]'")),
        command("delete", "Delete and print the tuple with a key; exit with 1 if there is none")
            .args([key(), index()]),
        command("select", "Print tuples in the order of an index, as JSON lines").args([
            key().required(false),
            index(),
            option("iterator", "NAME", "How tuples relate to the key: EQ, REQ, GE, GT, LE or LT"),
            option("limit", "COUNT", "The most tuples to print")
                .default_value("100")
                .value_parser(value_parser!(u32)),
        ]),
        Command::new("import")
            .about("Write JSON lines into a node's spaces")
            .after_help(IMPORT_NOTES)
            .args([
                node(),
                Arg::new("FILE")
                    .help("Standard input if left out")
                    .value_parser(value_parser!(PathBuf)),
                option(
                    "space",
                    "NAME",
                    "Put every tuple into this space; a line may then be a bare array",
                ),
                flag("replace", "Overwrite tuples whose keys are taken"),
                json(),
            ]),
    ]
}

fn key(text: &str) -> Outcome<Vec<u8>> {
    match encode_json(text) {
        Err(error) if text.starts_with(['[', '{', '"']) => {
            Err(format!("the key is not JSON: {error}").into())
        }
        parsed => Ok(parsed.or_else(|_| encode_json(&json!(text).to_string()))?),
    }
}

async fn call(
    arguments: &ArgMatches,
    method: &str,
    values: &[Vec<u8>],
) -> Outcome<Option<Vec<u8>>> {
    let index = arguments.try_get_one::<String>("index").ok().flatten().map(String::as_str);
    let results =
        arguments.session().await?.method((arguments.text("SPACE"), index), method, values).await?;
    Ok(results.into_iter().next())
}

/// `method` is `get` or `delete`.
pub async fn by_key(method: &str, arguments: &ArgMatches) -> Outcome<ExitCode> {
    let found = call(arguments, method, &[key(arguments.text("KEY"))?]).await?;
    let found = found.map(|tuple| admin::show(&tuple)).filter(|tuple| tuple != "null");
    print(&found).map(|()| u8::from(found.is_none()).into())
}

pub async fn put(arguments: &ArgMatches) -> Outcome {
    let tuple = encode_json(arguments.text("TUPLE"))
        .map_err(|error| format!("the tuple is not JSON: {error}"))?;
    print(call(arguments, "replace", &[tuple]).await?.as_deref().map(admin::show))
}

pub async fn select(arguments: &ArgMatches) -> Outcome {
    let limit = *arguments.one::<u32>("limit");
    let mut options = json!({"limit": limit.saturating_add(1)});
    if let Some(iterator) = arguments.get_one::<String>("iterator") {
        options["iterator"] = iterator.as_str().into();
    }
    let key = key(arguments.get_one::<String>("KEY").map_or("[]", String::as_str))?;
    let found = call(arguments, "select", &[key, encode_json(&options.to_string())?])
        .await?
        .unwrap_or_default();
    let mut tuples = admin::items(&found);
    print(tuples.by_ref().take(limit as usize).map(admin::show))?;
    Ok(tuples
        .next()
        .map_or(Ok(()), |_| writeln!(io::stderr(), "note: there are more; raise --limit"))?)
}

pub async fn import(arguments: &ArgMatches) -> Outcome {
    let (input, size): (Box<dyn BufRead>, _) =
        match arguments.get_one::<PathBuf>("FILE").filter(|path| path.as_os_str() != "-") {
            Some(path) => {
                let file = File::open(path)
                    .map_err(|error| format!("cannot open {}: {error}", path.display()))?;
                let size = file.metadata().ok().map(|file| file.len()).filter(|size| *size > 0);
                (Box::new(BufReader::with_capacity(1 << 16, file)), size)
            }
            None => (Box::new(io::stdin().lock()), None),
        };
    let options = Import {
        space: arguments.get_one("space").cloned(),
        replaces: arguments.get_flag("replace"),
    };
    let tuples = arguments.session().await?.import(input, &options, size).await?;
    print([if arguments.get_flag("json") {
        json!({"tuples": tuples}).to_string()
    } else {
        format!("imported {tuples} tuples")
    }])
}
