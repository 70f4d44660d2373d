//! The test suites of other projects, with lycosa standing in as `tarantool`.
//!
//! They listen on every interface, so each runs in a network namespace that has only loopback.

use std::process::{Command, Stdio};
use std::{env, fs};

use super::*;

/// Runs `program` in a copy of the checkout that `variable` names. Gives whether it has succeeded, and what it has printed.
fn run_isolated(variable: &str, program: &[&str]) -> (bool, String) {
    let (folder, checkout) = (tempfile::tempdir().unwrap(), env::var_os(variable).expect(variable));
    let (bin, copy, log) =
        (folder.path().join("bin"), folder.path().join("checkout"), folder.path().join("log"));
    fs::create_dir(&bin).unwrap();
    link_in(&bin);
    assert!(Command::new("cp").arg("-r").arg(checkout).arg(&copy).status().unwrap().success());
    let python = PathBuf::from(python().get_program()).parent().map(Path::to_owned);
    let path = [bin]
        .into_iter()
        .chain(python)
        .chain(env::split_paths(&env::var_os("PATH").unwrap()).collect::<Vec<_>>());
    let output = fs::File::create(&log).unwrap();
    // The namespace of processes ends whatever the suite leaves running.
    let status = Command::new("unshare")
        .args(["--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"])
        .args(["sh", "-c", "ip link set lo up && timeout 600 \"$@\"", "sh"])
        .args(program)
        .env("PATH", env::join_paths(path).unwrap())
        .env("ENGINE", "memtx")
        .current_dir(copy)
        .stdin(Stdio::null())
        .stdout(output.try_clone().unwrap())
        .stderr(output)
        .status();
    (status.unwrap().success(), String::from_utf8_lossy(&fs::read(log).unwrap()).into_owned())
}

#[test]
#[ignore = "needs QUEUE_DIR, a checkout of tarantool/queue"]
fn every_test_file_of_queue_passes() {
    let files = fs::read_dir(Path::new(&env::var_os("QUEUE_DIR").unwrap()).join("t")).unwrap();
    let files = files
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .filter(|name| name.ends_with(".t"));
    let files = Vec::from_iter(files);
    assert!(files.len() >= 27);
    for file in files {
        let (has_passed, output) = run_isolated("QUEUE_DIR", &["tarantool", &format!("t/{file}")]);
        assert!(has_passed && !output.contains("not ok"), "{file}:\n{output}");
    }
}

#[test]
#[ignore = "needs TARANTOOL_PYTHON_DIR, a checkout of tarantool/tarantool-python"]
fn the_suite_of_tarantool_python_without_crud_fails_only_for_sql() {
    // Its crud server is a router and a storage in one, which is refused, and the suite may then wait for it for ever.
    // `tests/python` calls the same methods on a cluster.
    let script = "import unittest, test.suites as all
all.test_cases = [case for case in all.test_cases if case is not all.TestSuiteCrud]
unittest.main(all)";
    let (_, output) = run_isolated("TARANTOOL_PYTHON_DIR", &["python", "-c", script]);
    let count =
        output.split_once("\nRan ").and_then(|(_, rest)| rest.split(' ').next()?.parse().ok());
    assert!(count > Some(200), "{output}");
    let rule = "=".repeat(70);
    let reports =
        output.split(&rule).filter(|it| it.starts_with("\nERROR") || it.starts_with("\nFAIL"));
    for report in reports {
        assert_has(report, "lycosa does not support SQL");
    }
}

#[test]
#[ignore = "needs TARANTOOL_DIR, a checkout of Tarantool 3.3.0"]
fn the_replication_tests_of_tarantool_fail_only_as_the_manual_says() {
    let runner = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/python/replication/run.py");
    let (has_passed, output) =
        run_isolated("TARANTOOL_DIR", &["python", "-B", runner, "tarantool", "."]);
    assert!(has_passed && output.contains(" of 74 passed"), "{output}");
}
