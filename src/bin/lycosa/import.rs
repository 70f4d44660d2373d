//! `lycosa import`.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::PathBuf;

use clap::{Arg, ArgMatches, Command, value_parser};
use encoding_rs::Encoding;
use lycosa::internal::admin::{DateOrder, DecimalMark, Import, Imported, InputFormat, Zone};
use serde_json::json;

use crate::Outcome;
use crate::arguments::{Given, choice, flag, json, node, note, option, print};

const NOTES: &str = "It reads CSV and TSV with a header, a JSON array, JSON lines, and all that `lycosa export` writes. \
The space must exist. Columns match fields by name, and values become the field's type. An ambiguous number or date is \
an error that names it.

It stops at the first line that fails, and says how many tuples it has written. None after that line is, except up to 511 \
through a router.";

pub fn command() -> Command {
    let marks = [("point", DecimalMark::Point), ("comma", DecimalMark::Comma)];
    let orders = [("dmy", DateOrder::DayFirst), ("mdy", DateOrder::MonthFirst)];
    Command::new("import").about("Write CSV, TSV or JSON into a space").after_help(NOTES).args([
        node(),
        Arg::new("FILE").help("Standard input if left out").value_parser(value_parser!(PathBuf)),
        option("space", "NAME", "Put every row into this space; an export's lines name their own"),
        option("format", "FORMAT", "What the file is [default: by the extension, or JSON]")
            .ignore_case(true)
            .value_parser(choice(InputFormat::NAMES)),
        flag("replace", "Overwrite tuples whose keys are taken"),
        flag(
            "ignore-unknown",
            "Leave out the columns that name no field, even if some field has no column",
        ),
        option(
            "decimal-mark",
            "MARK",
            "What stands before a fraction [default: as the values show]",
        )
        .value_parser(choice(marks)),
        option(
            "date-order",
            "ORDER",
            "How 01/02/2026 or 01/02/26 is meant [default: as the values show]",
        )
        .value_parser(choice(orders)),
        option(
            "timezone",
            "ZONE",
            "Of the times that name none, as Europe/Berlin or +01:00 [default: UTC]",
        )
        .allow_hyphen_values(true)
        .value_parser(Zone::parse),
        option(
            "encoding",
            "NAME",
            "Of a file without a byte-order mark, as windows-1252 [default: UTF-8]",
        )
        .value_parser(|name: &str| {
            Encoding::for_label_no_replacement(name.as_bytes()).ok_or("there is no such encoding")
        }),
        json(),
    ])
}

pub async fn run(arguments: &ArgMatches) -> Outcome {
    let path = arguments.get_one::<PathBuf>("FILE").filter(|path| path.as_os_str() != "-");
    let (input, size): (Box<dyn BufRead>, _) = match path {
        Some(path) => {
            let file = File::open(path)
                .map_err(|error| format!("cannot open {}: {error}", path.display()))?;
            let size = file.metadata().ok().map(|file| file.len()).filter(|size| *size > 0);
            (Box::new(BufReader::with_capacity(1 << 16, file)), size)
        }
        None => (Box::new(io::stdin().lock()), None),
    };
    let format = arguments.get_one("format").copied();
    let options = Import {
        space: arguments.get_one("space").cloned(),
        replaces: arguments.get_flag("replace"),
        format: format.or_else(|| InputFormat::of_file(path?)).unwrap_or_default(),
        encoding: arguments.get_one("encoding").copied(),
        ignores_unknown: arguments.get_flag("ignore-unknown"),
        decimal_mark: arguments.get_one("decimal-mark").copied(),
        date_order: arguments.get_one("date-order").copied(),
        zone: arguments.get_one("timezone").cloned(),
    };
    let Imported { tuples, notes } =
        arguments.session().await?.import(input, &options, size).await?;
    note(notes)?;
    print([match arguments.get_flag("json") {
        true => json!({"tuples": tuples}).to_string(),
        false => format!("imported {tuples} tuples"),
    }])
}
