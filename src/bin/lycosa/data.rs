//! `lycosa get`, `put`, `delete`, `select` and `count`.

use std::process::ExitCode;

use clap::{ArgMatches, Command, value_parser};
use lycosa::internal::admin::{self, ITERATORS, OutputFormat, Place, Session};

use crate::Outcome;
use crate::arguments::{Given, choice, node, note, option, output_format, print, required, space};

const VALUES: &str = "Values are JSON, with the tags of `lycosa export` for what JSON lacks. A UUID, a decimal or a datetime needs no tag \
in a field of its type. A key of several parts is an array, and one of a single part needs no quotes.";

pub fn commands() -> [Command; 5] {
    let command =
        |name, about| Command::new(name).about(about).after_help(VALUES).args([node(), space()]);
    let key = || required("KEY", "Such as 7, lycosa or '[7, \"a\"]'").allow_negative_numbers(true);
    let index = || option("index", "NAME", "Use this index instead of the primary one");
    let range = || {
        let iterator = option("iterator", "NAME", "How tuples relate to the key").ignore_case(true);
        [key().required(false), index(), iterator.value_parser(choice(ITERATORS))]
    };
    [
        command("get", "Print the tuple with a key; exit with 1 if there is none")
            .args([key(), index()]),
        command("put", "Write a tuple, in place of any with its key")
            .arg(required("TUPLE", r#"Such as '[7, "Lycosa"]' or '{"id": 7, "name": "Lycosa"}'"#)),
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

fn noted(admin::Given { encoded, notes }: admin::Given) -> Outcome<Vec<u8>> {
    note(notes).map(|()| encoded)
}

async fn key(session: &mut Session, arguments: &ArgMatches) -> Outcome<Vec<u8>> {
    let text = arguments.get_one::<String>("KEY").map_or("[]", String::as_str);
    noted(session.read_key(place(arguments), text).await?)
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
    let (mut session, space) = (arguments.session().await?, arguments.text("SPACE"));
    let tuple = noted(session.read_tuple(space, arguments.text("TUPLE")).await?)?;
    print_found(session.put(space, tuple, true).await?).map(drop)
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
    note((found.len() > limit as usize).then_some("there are more; raise --limit"))
}

pub async fn count(arguments: &ArgMatches) -> Outcome {
    let mut session = arguments.session().await?;
    let (key, iterator) = (key(&mut session, arguments).await?, arguments.get_one("iterator"));
    print([session.count(place(arguments), iterator.copied(), &key).await?])
}
