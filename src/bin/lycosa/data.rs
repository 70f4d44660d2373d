//! `lycosa get`, `put`, `delete`, `select` and `import`.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Arg, ArgMatches, Command, value_parser};
use lycosa::internal::admin::{self, ITERATORS, Import, Place, Session, encode_json};
use serde_json::json;

use crate::Outcome;
use crate::arguments::{Given, flag, json, node, option, print, required};

const VALUES: &str = "Values are JSON, with the tags of `lycosa export` for what JSON lacks. A key of several parts is an array. \
A key that is text, a UUID or a decimal needs no quotes or tag.";
const IMPORT_NOTES: &str = "It reads the lines of `lycosa export`, with or without --raw. The spaces must exist. It stops at the first \
line that fails, and names it. The lines before that are written, and none after it, except up to 511 through a router.";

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
            option("iterator", "NAME", "How tuples relate to the key: EQ, REQ, GE, GT, LE or LT")
                .value_parser(iterator),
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

/// A bare word is read as the index would have it, so that 007 finds the string "007".
async fn key(session: &mut Session, arguments: &ArgMatches) -> Outcome<Vec<u8>> {
    let text = arguments.get_one::<String>("KEY").map_or("[]", String::as_str);
    if text.starts_with(['[', '{', '"']) {
        return Ok(encode_json(text).map_err(|error| format!("the key is not JSON: {error}"))?);
    }
    let value = match session.key_type(place(arguments)).await?.as_deref() {
        Some("string" | "str") => json!(text),
        Some("uuid") => json!({"$uuid": text}),
        Some("decimal") => json!({"$dec": text}),
        Some("double") => json!({"$f64": text}),
        _ => match serde_json::from_str::<serde_json::Value>(text) {
            // Only a decimal can have all of these digits.
            Ok(number) if number.is_f64() && significant_digits(text) > 17 => json!({"$dec": text}),
            parsed => parsed.unwrap_or_else(|_| json!(text)),
        },
    };
    Ok(encode_json(&value.to_string()).map_err(|_| format!("{text:?} is not of the key's type"))?)
}

fn significant_digits(number: &str) -> usize {
    let mantissa = number.split(['e', 'E']).next().unwrap_or_default();
    mantissa.trim_start_matches(['-', '0', '.']).bytes().filter(u8::is_ascii_digit).count()
}

fn place(arguments: &ArgMatches) -> Place<'_> {
    (arguments.text("SPACE"), arguments.get_one::<String>("index").map(String::as_str))
}

fn print_found(tuple: Option<Vec<u8>>) -> Outcome<ExitCode> {
    print(tuple.as_deref().map(admin::show)).map(|()| u8::from(tuple.is_none()).into())
}

pub async fn get(arguments: &ArgMatches) -> Outcome<ExitCode> {
    let mut session = arguments.session().await?;
    let key = key(&mut session, arguments).await?;
    let mut found = session.select(place(arguments), None, &key, 2).await?;
    match found.len() {
        0 | 1 => print_found(found.pop()),
        _ => Err("several tuples have that key; use `lycosa select`".into()),
    }
}

pub async fn delete(arguments: &ArgMatches) -> Outcome<ExitCode> {
    let mut session = arguments.session().await?;
    let key = key(&mut session, arguments).await?;
    print_found(session.delete(place(arguments), &key).await?)
}

pub async fn put(arguments: &ArgMatches) -> Outcome {
    let text = Some(arguments.text("TUPLE").trim()).filter(|text| text.starts_with('['));
    let tuple =
        encode_json(text.ok_or("the tuple must be a JSON array, such as '[7, \"Lycosa\"]'")?)
            .map_err(|error| format!("the tuple is not JSON: {error}"))?;
    print_found(arguments.session().await?.put(arguments.text("SPACE"), tuple, true).await?)
        .map(drop)
}

fn iterator(name: &str) -> Result<u8, String> {
    let found = ITERATORS.iter().find(|(known, _)| known.eq_ignore_ascii_case(name));
    found
        .map(|(_, number)| *number)
        .ok_or_else(|| format!("it must be one of {}", ITERATORS.map(|(name, _)| name).join(", ")))
}

pub async fn select(arguments: &ArgMatches) -> Outcome {
    let (limit, iterator) =
        (*arguments.one::<u32>("limit"), arguments.get_one("iterator").copied());
    let mut session = arguments.session().await?;
    let key = key(&mut session, arguments).await?;
    let found = session.select(place(arguments), iterator, &key, limit.saturating_add(1)).await?;
    print(found.iter().take(limit as usize).map(|tuple| admin::show(tuple)))?;
    if found.len() > limit as usize {
        writeln!(io::stderr(), "note: there are more; raise --limit")?;
    }
    Ok(())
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
