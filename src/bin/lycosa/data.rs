//! `lycosa get`, `put`, `delete`, `select` and `count`.

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{ArgMatches, Command, value_parser};
use lycosa::internal::admin::{self, ITERATORS, OutputFormat, Place, Session, encode_json};
use serde_json::json;

use crate::Outcome;
use crate::arguments::{Given, node, option, output_format, print, required, space};

const VALUES: &str = "Values are JSON, with the tags of `lycosa export` for what JSON lacks. A key of several parts is an array. \
A key that is text, a UUID, a decimal or a datetime needs no quotes or tag.";

pub fn commands() -> [Command; 5] {
    let command =
        |name, about| Command::new(name).about(about).after_help(VALUES).args([node(), space()]);
    let key = || required("KEY", "Such as 7, lycosa or '[7, \"a\"]'").allow_negative_numbers(true);
    let index = || option("index", "NAME", "Use this index instead of the primary one");
    let range = || {
        let help = "How tuples relate to the key: EQ, REQ, GE, GT, LE or LT";
        [key().required(false), index(), option("iterator", "NAME", help).value_parser(iterator)]
    };
    [
        command("get", "Print the tuple with a key; exit with 1 if there is none")
            .args([key(), index()]),
        command("put", "Write a tuple, in place of any with its key")
            .arg(required("TUPLE", "Such as '[7, \"Lycosa\"]'")),
        command("delete", "Delete and print the tuple with a key; exit with 1 if there is none")
            .args([key(), index()]),
        command("select", "Print tuples in the order of an index, as JSON lines or CSV")
            .args(range())
            .arg(output_format())
            .arg(
                option("limit", "COUNT", "The most tuples to print")
                    .default_value("100")
                    .value_parser(value_parser!(u32)),
            ),
        command("count", "Print how many tuples a space has, or how many have a key").args(range()),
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
        Some("datetime") => json!({"$datetime": text}),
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
    let shown = &found[..found.len().min(limit as usize)];
    match *arguments.one("format") {
        OutputFormat::Tuples => print(shown.iter().map(|tuple| admin::show(tuple)))?,
        format => {
            let text = session.format(arguments.text("SPACE"), shown, format).await?;
            print(text.split_terminator('\n'))?
        }
    }
    if found.len() > limit as usize {
        writeln!(io::stderr(), "note: there are more; raise --limit")?;
    }
    Ok(())
}

pub async fn count(arguments: &ArgMatches) -> Outcome {
    let mut session = arguments.session().await?;
    let (key, iterator) = (key(&mut session, arguments).await?, arguments.get_one("iterator"));
    print([session.count(place(arguments), iterator.copied(), &key).await?])
}
