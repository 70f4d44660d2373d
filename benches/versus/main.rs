//! lycosa and Tarantool in turn on the same work: `cargo bench --bench versus -- --help`.

mod process;
mod scaling;
mod sharded;
mod stages;
#[path = "../../tests/suite/support/mod.rs"]
#[allow(dead_code, unused_imports, unused_macros, reason = "the tests use more of it")]
mod support;
mod table;
mod valkey;

use std::env;
use std::ffi::OsString;
use std::process::{Command, ExitCode};
use std::time::Duration;

use clap::{Arg, ArgAction, value_parser};

use stages::{STAGES, Trial};
use support::server::Program;
use table::Table;

/// A server program, with its options.
struct Contender {
    name: String,
    program: Program,
    wal_io: Option<&'static str>,
}

fn lycosa(wal_io: Option<&'static str>) -> Contender {
    Contender { name: wal_io.unwrap_or("lycosa").to_owned(), program: Program::Lycosa, wal_io }
}

/// Named by its version, as `Tarantool 2.6.0`.
fn tarantool(binary: OsString) -> Option<Contender> {
    let output = Command::new(&binary).arg("--version").output().ok()?;
    let name = String::from_utf8_lossy(&output.stdout).split(['-', '\n']).next()?.to_owned();
    Some(Contender { name, program: Program::Tarantool(binary), wal_io: None })
}

fn command() -> clap::Command {
    let number = |name: &'static str, default: &'static str, help: &'static str| {
        Arg::new(name)
            .long(name)
            .default_value(default)
            .value_parser(value_parser!(u32).range(1..))
            .help(help)
    };
    clap::Command::new("versus")
        .about("Compares lycosa with the `tarantool` on the PATH, the one in TARANTOOL_BIN, and any Valkey on the PATH")
        .args([
            Arg::new("stage")
                .num_args(0..)
                .help(format!("Run only these of: {}", STAGES.map(|(name, _)| name).join(", "))),
            number("rows", "1000000", "The rows in the space"),
            number("runs", "3", "The runs of which each figure is the median"),
            number("seconds", "3", "The length of each load"),
            Arg::new("against")
                .long("against")
                .default_value("tarantool")
                .value_parser(["tarantool", "wal-io", "nothing"])
                .help(
                    "With wal-io, the peers are lycosa on io_uring alone and on plain calls alone",
                ),
            Arg::new("bench").long("bench").action(ArgAction::SetTrue).hide(true),
        ])
}

fn main() -> ExitCode {
    // `cargo test --all-targets` runs this too, without the flag and without optimisation.
    if !env::args().any(|argument| argument == "--bench") {
        return ExitCode::SUCCESS;
    }
    let arguments = command().get_matches();
    let number = |name| *arguments.get_one::<u32>(name).unwrap();
    let asked: Vec<&String> = arguments.get_many("stage").into_iter().flatten().collect();
    let is_asked = |name: &str| asked.is_empty() || asked.iter().any(|asked| *asked == name);
    let stages: Vec<_> = STAGES.into_iter().filter(|(name, _)| is_asked(name)).collect();
    // `cargo bench NAME` passes the name of a criterion bench here too.
    if stages.is_empty() {
        eprintln!("versus has no such stage; see --help");
        return ExitCode::SUCCESS;
    }

    let mut contenders = vec![lycosa(None)];
    match arguments.get_one::<String>("against").unwrap().as_str() {
        "wal-io" => contenders.extend(["io_uring", "plain"].map(Some).map(lycosa)),
        "tarantool" => {
            contenders.extend(tarantool("tarantool".into()));
            if let Some(binary) = env::var_os("TARANTOOL_BIN") {
                contenders.push(tarantool(binary).expect("TARANTOOL_BIN cannot be run"));
            }
            if contenders.len() == 1 {
                eprintln!(
                    "no Tarantool to compare with: install it, set TARANTOOL_BIN, or pass --against nothing"
                );
                return ExitCode::FAILURE;
            }
        }
        _ => {}
    }
    // The usual place may be in memory, where a sync costs nothing.
    tempfile::env::override_temp_dir(env!("CARGO_TARGET_TMPDIR").as_ref()).unwrap();

    let is_peer = |contender: &&Contender| matches!(contender.program, Program::Tarantool(_));
    let peers = contenders.iter().filter(is_peer).count();
    let valkey = valkey::name().filter(|_| peers > 0);
    let names = contenders.iter().map(|contender| contender.name.clone()).chain(valkey.clone());
    let mut table = Table::new(names.collect(), peers);
    let (rows, duration) = (number("rows"), Duration::from_secs(number("seconds").into()));
    for (run, (name, stage)) in itertools::iproduct!(1..=number("runs"), &stages) {
        for (column, contender) in contenders.iter().enumerate() {
            eprintln!("run {run} of {}, {name}: {}", number("runs"), contender.name);
            let mut trial = Trial {
                contender,
                rows,
                duration,
                record: &mut |figure, value| table.record(figure, column, value),
            };
            stage(&mut trial);
        }
        if let Some(valkey) = &valkey {
            eprintln!("run {run} of {}, {name}: {valkey}", number("runs"));
            let record = |figure, value| table.record(figure, contenders.len(), value);
            valkey::run(name, (rows, duration), record);
        }
    }
    println!("{table}");
    ExitCode::SUCCESS
}
