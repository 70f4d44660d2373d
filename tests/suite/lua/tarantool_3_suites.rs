//! The test suites of other projects, with lycosa standing in as `tarantool`.
//!
//! They listen on every interface, so each runs in a network namespace that has only loopback.

use std::process::{Command, Stdio};
use std::{env, fs};

use super::*;

/// The suite of tarantool-python has these beyond SQL, crud and Enterprise TLS.
const PYTHON_SUITES: &str = "connection datetime decimal dml encoding error_ext interval mesh package pool protocol push \
                             reconnect schema socket_fd uuid";

/// Runs `program` in a copy of the checkout that `variable` names. Gives whether it has succeeded, and what it has printed.
fn run_isolated(variable: &str, program: &[&str]) -> (bool, String) {
    let (folder, checkout) = (tempfile::tempdir().unwrap(), env::var_os(variable).expect(variable));
    let (bin, copy, log) = (folder.path().join("bin"), folder.path().join("checkout"), folder.path().join("log"));
    fs::create_dir(&bin).unwrap();
    link_in(&bin);
    assert!(Command::new("cp").arg("-r").arg(checkout).arg(&copy).status().unwrap().success());
    let python = PathBuf::from(python().get_program()).parent().map(Path::to_owned);
    let path = [bin].into_iter().chain(python).chain(env::split_paths(&env::var_os("PATH").unwrap()).collect::<Vec<_>>());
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
    let files = files.map(|entry| entry.unwrap().file_name().into_string().unwrap()).filter(|name| name.ends_with(".t"));
    let files = Vec::from_iter(files);
    assert!(files.len() >= 27);
    for file in files {
        let (has_passed, output) = run_isolated("QUEUE_DIR", &["tarantool", &format!("t/{file}")]);
        assert!(has_passed && !output.contains("not ok"), "{file}:\n{output}");
    }
}

#[test]
#[ignore = "needs TARANTOOL_PYTHON_DIR, a checkout of tarantool/tarantool-python"]
fn the_suite_of_tarantool_python_passes() {
    let modules = Vec::from_iter(PYTHON_SUITES.split_whitespace().map(|name| format!("test.suites.test_{name}")));
    let program = Vec::from_iter(["python", "-m", "unittest"].into_iter().chain(modules.iter().map(String::as_str)));
    let (has_passed, output) = run_isolated("TARANTOOL_PYTHON_DIR", &program);
    assert!(has_passed, "{output}");
}
