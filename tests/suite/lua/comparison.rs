//! The scripts of `tests/lua/cases`, which must print the same on lycosa and on Tarantool.

use std::ffi::OsString;
use std::fs;
use std::process::Command;

use super::*;
use crate::support::server::lycosa_command;

const SEEDS: std::ops::Range<u32> = 1..9;

fn printed(mut program: Command, file: &Path, release: u32, seed: u32) -> String {
    let folder = tempfile::tempdir().unwrap();
    program.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/lua/compare.lua")).arg(file);
    let output = program
        .args([release, seed].map(|number| number.to_string()))
        .current_dir(&folder)
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&output.stdout).into_owned();
    let log = || fs::read_to_string(folder.path().join("node.log")).unwrap_or_default();
    assert!(
        text.ends_with("the end\n"),
        "{program:?}:\n{text}{}{}",
        String::from_utf8_lossy(&output.stderr),
        log()
    );
    text
}

fn every_case_gives_what_tarantool_gives(tarantool: OsString, release: u32) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/lua/cases");
    let (mut count, mut differences) = (0, Vec::new());
    for file in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        for seed in if file.ends_with("random.lua") { SEEDS } else { 0..1 } {
            let mut lycosa = lycosa_command();
            lycosa.arg("lua").envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
            let [ours, theirs] =
                [lycosa, Command::new(&tarantool)].map(|it| printed(it, &file, release, seed));
            let pairs =
                ours.lines().zip(theirs.lines()).inspect(|_| count += 1).filter(|(a, b)| a != b);
            differences.extend(pairs.map(|(ours, theirs)| {
                format!("{file:?}, seed {seed}:\n  ours   {ours}\n  theirs {theirs}")
            }));
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
    assert!(count > 300, "only {count} cases have run");
}

#[test]
#[ignore = "needs Tarantool"]
fn every_case_gives_what_tarantool_2_gives() {
    every_case_gives_what_tarantool_gives("tarantool".into(), 2);
}

#[test]
#[ignore = "needs TARANTOOL_BIN"]
fn every_case_gives_what_tarantool_3_gives() {
    every_case_gives_what_tarantool_gives(std::env::var_os("TARANTOOL_BIN").unwrap(), 3);
}
